//! The processor's highest rate in `f32`: multiply-adds on all cores that never leave the registers.

use std::{array, hint::black_box, thread, time::Instant};

use pulp::{Arch, Simd, WithSimd};
use serde_json::{Value, json};

use crate::Outcome;

/// Independent sums, which are enough to hide each one's latency.
const SUMS: usize = 12;
const STEPS: usize = 20_000_000;

/// Returns the number of floating-point operations that it has done.
struct MultiplyAdds;

impl WithSimd for MultiplyAdds {
    type Output = usize;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> usize {
        let factor = simd.splat_f32s(black_box(0.5));
        let mut sums: [_; SUMS] = array::from_fn(|_| black_box(factor));
        for _ in 0..STEPS {
            for sum in &mut sums {
                *sum = simd.mul_add_e_f32s(factor, factor, *sum);
            }
        }
        black_box(sums);
        2 * STEPS * SUMS * size_of::<S::f32s>() / size_of::<f32>()
    }
}

/// The best of several tries.
pub fn rate() -> Outcome<Value> {
    let threads = thread::available_parallelism()?.get();
    let try_once = |_| {
        let start = Instant::now();
        let each = thread::scope(|scope| {
            for _ in 1..threads {
                scope.spawn(|| Arch::new().dispatch(MultiplyAdds));
            }
            Arch::new().dispatch(MultiplyAdds)
        });
        (threads * each) as f64 / start.elapsed().as_secs_f64()
    };
    Ok(json!({"threads": threads, "flops": (0..15).map(try_once).fold(0.0, f64::max)}))
}
