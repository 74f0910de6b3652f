use std::ops::Range;

/// The scalars of `shrink × tensor + scale × z`.
///
/// `z` is standard normal, and a function of the key and of the element's index in the whole tensor.
/// It takes only 32-bit integers, which every GPU has, so it repeats after 2³² elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Noise {
    pub(crate) key: u64,
    pub(crate) scale: f64,
    pub(crate) shrink: f64,
    /// The elements at hand are runs of this length, `stride` apart, of which the first is at
    /// `start` in the whole tensor.
    pub(crate) run: usize,
    pub(crate) stride: usize,
    pub(crate) start: usize,
}

impl Noise {
    /// The noise for a whole tensor.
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

    pub(crate) fn narrow(&mut self, whole: &[usize], dim: usize, rows: Range<usize>) {
        let inner: usize = whole[dim + 1..].iter().product();
        (self.run, self.stride) = (rows.len() * inner, whole[dim] * inner);
        self.start = rows.start * inner;
    }

    /// The index in the whole tensor of an element at hand.
    pub(crate) fn index(&self, local: usize) -> u32 {
        (self.start + local / self.run * self.stride + local % self.run) as u32
    }

    /// The inputs of the Box-Muller transform, `z = √(-2 ln u) sin(π v)`: `u` in `(0, 1]` and `v`
    /// in `(-½, ½)`.
    #[inline(always)]
    pub(crate) fn uniforms(&self, index: u32) -> (f32, f32) {
        let (low, high) = (self.key as u32, (self.key >> 32) as u32);
        let first = mix(mix(index ^ low).wrapping_add(high));
        let second = mix(first ^ low ^ 0x9e37_79b9);
        let unit = |bits: u32| (bits >> 9) as i32 as f32 / 8_388_608.0;
        (1.0 - unit(first), unit(second) - 0.499_999_94)
    }
}

/// A bijection with the constants of Chris Wellons's `lowbias32`.
#[inline(always)]
pub(crate) fn mix(bits: u32) -> u32 {
    let bits = (bits ^ (bits >> 16)).wrapping_mul(0x7feb_352d);
    let bits = (bits ^ (bits >> 15)).wrapping_mul(0x846c_a68b);
    bits ^ (bits >> 16)
}
