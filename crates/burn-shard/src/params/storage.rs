//! The ways to hold a frozen weight, and the conversion of host data to each.

use burn::tensor::{DType, Device, TensorData};
use burn_shard_format::nf4;

use crate::tensor::AnyTensor;

/// How [`freeze_as`](crate::NamedParams::freeze_as) holds frozen `f32` weights in less memory. That call
/// has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Storage {
    /// Rounded to `bf16`.
    Bf16,
    /// Rounded to `f16`. A value that is too large for it is an error.
    F16,
    /// Never rounded: in `bf16` or `f16` if one of them has every value of the weight, and else in `f32`.
    Lossless,
    /// QLoRA's 4-bit NormalFloat, in blocks of 64 with an `f32` scale each: 4.5 bits a weight. The blocks
    /// are those of bitsandbytes: they run down the columns in a module whose type is called `Linear`, as
    /// Burn's is, and along the rows elsewhere.
    Nf4,
    /// NF4 with blocks along the rows, as suits a weight that is `[outputs, inputs]`.
    Nf4Rows,
    /// NF4 with blocks down the columns of a matrix, as suits one that is `[inputs, outputs]`.
    Nf4Columns,
}

impl Storage {
    /// Whether it is one of the forms of NF4.
    pub fn is_nf4(self) -> bool {
        matches!(self, Self::Nf4 | Self::Nf4Rows | Self::Nf4Columns)
    }

    /// Refuses finite values that it would make infinite.
    pub(crate) fn check_range(self, data: &TensorData) -> Result<(), String> {
        // Halfway from the largest value to the next power of two.
        let overflow = match self {
            Self::F16 => 65520.0,
            Self::Bf16 => f32::from_bits(0x7f7f_8000),
            _ => return Ok(()),
        };
        let overflows = |value: &f32| value.is_finite() && value.abs() >= overflow;
        let found = match data.as_slice::<f32>() {
            Ok(values) => values.iter().copied().find(overflows),
            Err(_) => data.iter().find(overflows),
        };
        found.map_or(Ok(()), |value| {
            Err(format!(
                "it has the value {value}, which {self:?} cannot hold"
            ))
        })
    }

    /// The dtypes in which a device may hold it, best first.
    pub(super) fn dtypes(self) -> &'static [DType] {
        match self {
            Self::Bf16 => &[DType::BF16],
            Self::F16 => &[DType::F16],
            Self::Lossless => &[DType::BF16, DType::F16],
            Self::Nf4 | Self::Nf4Rows | Self::Nf4Columns => &[DType::U32],
        }
    }
}

/// Whether values may change on their way into a storage.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rounding {
    AsAsked,
    /// A weight that the storage would change stays `f32`.
    Never,
}

/// A storage as it applies to one weight.
#[derive(Clone, Copy, Debug)]
pub(super) struct Packing {
    pub storage: Storage,
    /// Whether files have the weight's transpose.
    pub is_saved_transposed: bool,
    /// Whether the packed values are those of the weight's transpose.
    pub is_transposed: bool,
}

impl Packing {
    /// Whether the packed values are those of the transpose of what files have.
    pub fn transposes_files(self) -> bool {
        self.is_transposed != self.is_saved_transposed
    }

    /// Converts floats in the layout of files to what is held, and passes on what is so already. Returns
    /// them as `f32` if they are not to be packed after all.
    pub fn pack(
        self,
        data: TensorData,
        rounding: Rounding,
        device: &Device,
    ) -> Result<TensorData, String> {
        let is_usable = |dtype: &&DType| AnyTensor::check_dtype(**dtype, device).is_ok();
        let mut dtypes = self.storage.dtypes().iter().filter(is_usable);
        if dtypes.clone().any(|dtype| *dtype == data.dtype()) {
            return Ok(data);
        }
        let data = data.convert::<f32>();
        let pack = |dtype: &DType| match dtype {
            DType::U32 => self.quantized(&data),
            half => data.clone().convert_dtype(*half),
        };
        if rounding == Rounding::Never || self.storage == Storage::Lossless {
            let is_exact = |packed: &TensorData| {
                self.unpack(packed.clone(), data.shape()).as_bytes() == data.as_bytes()
            };
            let exact = dtypes.map(pack).find(is_exact);
            return Ok(exact.unwrap_or(data));
        }
        self.storage.check_range(&data)?;
        Ok(dtypes.next().map(pack).unwrap_or(data))
    }

    /// The inverse of [`Packing::pack`], for a weight that has this shape in files.
    fn unpack(self, packed: TensorData, shape: &[usize]) -> TensorData {
        if packed.dtype() != DType::U32 {
            return packed.convert::<f32>();
        }
        let mut values = nf4::expand(packed.as_bytes(), shape.iter().product());
        if self.transposes_files() {
            values = nf4::transposed(&values, shape[0]);
        }
        TensorData::new(values, shape.to_vec())
    }

    fn quantized(self, data: &TensorData) -> TensorData {
        let values = floats(data);
        let words = match self.transposes_files() {
            true => nf4::quantize(&nf4::transposed(values, data.shape()[1])),
            false => nf4::quantize(values),
        };
        TensorData::from_bytes_vec(words, nf4::packed_shape(values.len()), DType::U32)
    }
}

fn floats(data: &TensorData) -> &[f32] {
    data.as_slice().expect("the data is `f32`")
}
