//! Normal noise that is the same however a tensor is sharded.

mod cpu;
#[cfg(feature = "cube")]
mod cube;

use std::f64::consts::PI;

use crate::{
    descriptor::prelude::*,
    floats::{constant, times},
    random::mix,
};

/// A tensor to `shrink × tensor + scale × z`.
///
/// `z` is standard normal, and a function of the key and of the element's index in the whole tensor.
/// It takes only 32-bit integers, which every GPU has, so it repeats after 2³² elements.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AddNoise {
    key: u64,
    scale: f64,
    shrink: f64,
    /// The input's elements are runs of this length, `stride` apart, of which the first is at
    /// `start` in the whole tensor.
    run: usize,
    stride: usize,
    start: usize,
}

impl AddNoise {
    /// Returns the call for a whole tensor.
    pub fn new(key: u64, scale: f64, shrink: f64) -> Self {
        Self {
            key,
            scale,
            shrink,
            run: u32::MAX as usize,
            stride: u32::MAX as usize,
            start: 0,
        }
    }

    /// Returns the index in the whole tensor of an element of the input.
    fn index(&self, local: usize) -> u32 {
        (self.start + local / self.run * self.stride + local % self.run) as u32
    }

    /// The inputs of the Box-Muller transform, `z = √(-2 ln u) sin(π v)`: `u` in `(0, 1]` and `v`
    /// in `(-½, ½)`.
    #[inline(always)]
    fn uniforms(&self, index: u32) -> (f32, f32) {
        let low = self.key as u32;
        let high = (self.key >> 32) as u32;
        let first = mix(mix(index ^ low).wrapping_add(high));
        let second = mix(first ^ low ^ 0x9e37_79b9);
        let unit = |bits: u32| (bits >> 9) as i32 as f32 / 8_388_608.0;
        (1.0 - unit(first), unit(second) - 0.499_999_94)
    }
}

impl Descriptor for AddNoise {
    const RULE: Rule = Rule::Along;

    fn uses_indices(&self) -> bool {
        true
    }

    fn narrow(&mut self, slice: &InputSlice<'_>) {
        let inner: usize = slice.whole[slice.dim + 1..].iter().product();
        self.run = slice.range.len() * inner;
        self.stride = slice.whole[slice.dim] * inner;
        self.start = slice.range.start * inner;
    }

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        let [x] = fixed(inputs);
        let normal = |local| {
            let (u, v) = self.uniforms(self.index(local));
            self.scale * (-2.0 * f64::from(u).ln()).sqrt() * (PI * f64::from(v)).sin()
        };
        let values = (0..x.shape().num_elements()).map(normal).collect();
        let z = constant::<B>(values, x.shape(), &x);
        vec![B::float_add(times::<B>(x, self.shrink), z)]
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        let whole = Self::new(0x1234_5678_9abc_def0, 0.3, 0.9);
        make.for_shapes(|[rows, columns]| {
            let mut narrowed = whole;
            narrowed.narrow(&InputSlice {
                input: 0,
                whole: &[rows, columns + 5],
                dim: 1,
                range: 2..2 + columns,
            });
            [whole, narrowed].map(|call| (call, vec![make.wave(&[rows, columns], 0)]))
        })
    }
}
