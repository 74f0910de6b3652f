//! Burn's types and the format's.

use burn::tensor::{BoolStore, Bytes, DType, TensorData};
use burn_pack::Scalar;
use burn_shard_format::{Dtype, ScalarRecord as Saved};

const DTYPES: [(DType, Dtype); 13] = [
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::I16, Dtype::I16),
    (DType::I8, Dtype::I8),
    (DType::U64, Dtype::U64),
    (DType::U32, Dtype::U32),
    (DType::U16, Dtype::U16),
    (DType::U8, Dtype::U8),
    (DType::Bool(BoolStore::Native), Dtype::BOOL),
];

/// Returns `None` for a quantized tensor.
pub(super) fn saved_dtype(dtype: DType) -> Option<Dtype> {
    match dtype {
        DType::Bool(_) => Some(Dtype::BOOL),
        DType::Flex32 => Some(Dtype::F32),
        _ => Some(DTYPES.iter().find(|(own, _)| *own == dtype)?.1),
    }
}

pub(super) fn loaded_dtype(dtype: Dtype) -> DType {
    known_dtype(dtype).expect("a manifest has only these")
}

pub(crate) fn known_dtype(dtype: Dtype) -> Option<DType> {
    let known = DTYPES.iter().find(|(_, saved)| *saved == dtype);
    known.map(|(own, _)| *own)
}

pub(crate) fn loaded_data(bytes: Bytes, shape: &[usize], dtype: DType) -> TensorData {
    if dtype.is_bool() {
        // Not every byte is a `bool`.
        let flags = bytes.iter().map(|byte| *byte != 0);
        return TensorData::new(flags.collect(), shape.to_vec());
    }
    TensorData::from_bytes(bytes, shape.to_vec(), dtype)
}

pub(super) fn saved_scalar(scalar: Scalar) -> Saved {
    match scalar {
        Scalar::Int(value) => Saved::Int(value),
        Scalar::UInt(value) => Saved::Uint(value),
        Scalar::Float(value) => Saved::Float(value),
        Scalar::Bool(value) => Saved::Bool(value),
    }
}

pub(super) fn loaded_scalar(scalar: Saved) -> Scalar {
    match scalar {
        Saved::Int(value) => Scalar::Int(value),
        Saved::Uint(value) => Scalar::UInt(value),
        Saved::Float(value) => Scalar::Float(value),
        Saved::Bool(value) => Scalar::Bool(value),
    }
}
