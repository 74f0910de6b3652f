//! Which weights dropout keeps. That is a function of the query's seed and the key's index, so no mask
//! is stored, and it does not matter how the queries are divided.

use burn_backend::{
    Backend, IntDType, Scalar, TensorMetadata,
    tensor::{BoolTensor, FloatTensor, IntTensor},
};

use super::FusedAttention;
use crate::{floats::bool_dtype, random::mix};

#[derive(Clone, Copy)]
pub(super) struct Dropout {
    /// A weight is dropped if its draw of 24 bits is below this.
    pub threshold: u32,
    /// Multiplies the other weights.
    pub boost: f64,
}

impl Dropout {
    /// Without dropout, it keeps every weight as it is.
    pub fn of(call: &FusedAttention) -> Self {
        let chance = call.dropout.unwrap_or(0.0);
        Self {
            threshold: (chance * f64::from(1u32 << 24)).round() as u32,
            boost: (1.0 - chance).recip(),
        }
    }

    /// Returns the factor of a weight.
    #[inline(always)]
    pub fn factor(self, seed: u32, key: u32) -> f32 {
        let draw = mix(mix(seed) ^ key) >> 8;
        f32::from(draw >= self.threshold) * self.boost as f32
    }

    /// Returns where [`Self::factor`] is 0, for seeds and keys that broadcast.
    pub fn dropped<B: Backend>(self, seeds: FloatTensor<B>, keys: FloatTensor<B>) -> BoolTensor<B> {
        let flag = bool_dtype(&seeds);
        let [seeds, keys] = [seeds, keys].map(|x| B::float_into_int(x, IntDType::I32));
        let shape = seeds.shape().broadcast(&keys.shape());
        let shape = shape.expect("one is a column, and the other a row");
        let [seeds, keys] = [mixed::<B>(seeds), keys].map(|x| B::int_expand(x, shape.clone()));
        let draws = shifted::<B>(mixed::<B>(B::bitwise_xor(seeds, keys)), 8);
        B::int_lower_elem(draws, Scalar::Int(self.threshold.into()), flag)
    }
}

/// [`mix`], on the bits of signed integers, which every backend has.
fn mixed<B: Backend>(bits: IntTensor<B>) -> IntTensor<B> {
    let fold = |bits: IntTensor<B>, by| B::bitwise_xor(bits.clone(), shifted::<B>(bits, by));
    let times = |bits, factor: u32| B::int_mul_scalar(bits, Scalar::Int((factor as i32).into()));
    let bits = times(fold(bits, 16), 0x7feb_352d);
    fold(times(fold(bits, 15), 0x846c_a68b), 16)
}

/// Shifts to the right, with zeros in place of the sign.
fn shifted<B: Backend>(bits: IntTensor<B>, by: u32) -> IntTensor<B> {
    let bits = B::bitwise_right_shift_scalar(bits, Scalar::Int(by.into()));
    B::bitwise_and_scalar(bits, Scalar::Int((u32::MAX >> by).into()))
}
