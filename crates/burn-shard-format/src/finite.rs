//! Keeps a run that has diverged from replacing its good checkpoints.

use std::collections::HashMap;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::Manifest;

/// The values that a tensor may have.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Finite {
    dtype: Dtype,
    /// For a frozen weight, which may be a mask that is added to attention scores.
    or_minus_infinity: bool,
}

impl Finite {
    /// Returns the check for each tensor of the module and the optimizer, by its key.
    pub fn all_in(manifest: &Manifest) -> HashMap<String, Self> {
        let params = manifest.params.iter();
        let values = params.filter_map(|param| Some((param.value.as_ref()?, param.frozen)));
        let states = manifest.optimizer.iter().flat_map(|own| own.state.values());
        let states = states.flat_map(|state| state.tensors.values().map(|key| (key, false)));
        let of_tensor = |(key, or_minus_infinity): (&String, bool)| {
            let finite = Self {
                dtype: manifest.tensors.get(key)?.dtype,
                or_minus_infinity,
            };
            Some((key.clone(), finite))
        };
        values.chain(states).filter_map(of_tensor).collect()
    }

    pub fn holds_for(self, bytes: &[u8]) -> bool {
        /// A float is not finite if its exponent is all ones, as that of `$infinity` is.
        macro_rules! scan {
            ($bits:ty, $infinity:expr) => {{
                let minus_infinity = $infinity | 1 << (<$bits>::BITS - 1);
                let is_refused = |bits: $bits| {
                    bits & $infinity == $infinity
                        && !(self.or_minus_infinity && bits == minus_infinity)
                };
                let elements = bytes.as_chunks().0.iter();
                let elements = elements.map(|own| <$bits>::from_le_bytes(*own));
                // Without an early exit, the loop is vectorised.
                !elements.fold(false, |any, bits| any | is_refused(bits))
            }};
        }
        match self.dtype {
            Dtype::F16 => scan!(u16, 0x7c00),
            Dtype::BF16 => scan!(u16, 0x7f80),
            Dtype::F32 => scan!(u32, f32::INFINITY.to_bits()),
            Dtype::F64 => scan!(u64, f64::INFINITY.to_bits()),
            _ => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn only_nan_and_infinities_are_refused_in_each_dtype() {
        let values = [
            -0.0,
            65504.0,
            -1e-7,
            f64::INFINITY,
            f64::NEG_INFINITY,
            f64::NAN,
            -f64::NAN,
        ];
        for (value, or_minus_infinity) in values.into_iter().flat_map(|v| [(v, false), (v, true)]) {
            let encodings = [
                (Dtype::F16, f16::from_f64(value).to_le_bytes().to_vec()),
                (Dtype::BF16, bf16::from_f64(value).to_le_bytes().to_vec()),
                (Dtype::F32, (value as f32).to_le_bytes().to_vec()),
                (Dtype::F64, value.to_le_bytes().to_vec()),
            ];
            let expected = value.is_finite() || or_minus_infinity && value == f64::NEG_INFINITY;
            for (dtype, last) in encodings {
                let finite = Finite {
                    dtype,
                    or_minus_infinity,
                };
                let bytes = [vec![0; 1000], last].concat();
                assert_eq!(finite.holds_for(&bytes), expected, "{value} in {finite:?}");
            }
        }
    }
}
