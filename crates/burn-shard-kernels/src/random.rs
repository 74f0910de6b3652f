//! The counter-based generator that the host and the devices share.

pub(crate) const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// The `index`th value of SplitMix64 (Steele, Lea and Flood, 2014).
pub fn split_mix(seed: u64, index: u64) -> u64 {
    let state = seed.wrapping_add(index.wrapping_mul(STEP));
    let state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ (state >> 31)
}

/// Part of a tensor of ones and zeros. The element at `index` of the whole tensor is 1 if the first
/// value from the seed `split_mix(key, index)`, as a fraction of 53 bits, is below the chance.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mask {
    /// Chooses the tensor.
    pub key: u64,
    /// The probability of a 1.
    pub chance: f64,
    /// The part is runs of this many elements.
    pub run: usize,
    /// The distance from one run to the next in the whole tensor.
    pub stride: usize,
    /// The index of the first run in the whole tensor.
    pub start: usize,
}

/// A bijection with the constants of Chris Wellons's `lowbias32`.
#[inline(always)]
pub(crate) fn mix(bits: u32) -> u32 {
    let bits = (bits ^ (bits >> 16)).wrapping_mul(0x7feb_352d);
    let bits = (bits ^ (bits >> 15)).wrapping_mul(0x846c_a68b);
    bits ^ (bits >> 16)
}
