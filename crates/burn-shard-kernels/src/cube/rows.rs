//! Reductions over a cube that works on one row.

use cubecl::prelude::*;

/// The units of such a cube: a power of two.
pub(super) const UNITS: usize = 128;

/// The sum or the largest of all the units' values, for every unit. The order is fixed.
#[cube]
pub(super) fn over_cube(value: f32, #[comptime] largest: bool) -> f32 {
    let mut shared = Shared::<[f32]>::new_slice(UNITS);
    let unit = UNIT_POS as usize;
    shared[unit] = value;
    sync_cube();
    #[unroll]
    for level in 0..comptime![UNITS.ilog2() as usize] {
        let half = comptime![UNITS >> (level + 1)];
        if unit < half {
            let (own, other) = (shared[unit], shared[unit + half]);
            if comptime![largest] {
                shared[unit] = max(own, other);
            } else {
                shared[unit] = own + other;
            }
        }
        sync_cube();
    }
    let result = shared[0];
    // The compiler may give this memory to the next reduction.
    sync_cube();
    result
}

#[cube]
pub(super) fn widen<E: Float, N: Size>(vector: Vector<E, N>) -> Vector<f32, N> {
    Vector::<f32, N>::cast_from(vector)
}

#[cube]
pub(super) fn lane_sum<N: Size>(vector: Vector<f32, N>) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for lane in 0..vector.vector_size() {
        sum += vector.extract(lane);
    }
    sum
}
