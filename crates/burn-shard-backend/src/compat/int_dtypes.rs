//! Seen in Burn 0.22.1. It ends with the first version whose interpreter casts between integer types,
//! and gives indices the dtype that the op declares.

use burn_backend::{DType, TensorMetadata};
use burn_ir::HandleKind;
use burn_shard_kernels::MemberBackend;

/// Gives an integer tensor the dtype that the IR declares. A backend may choose its own for indices,
/// and slices of different dtypes could not be joined.
pub(crate) fn as_declared<B: MemberBackend>(tensor: HandleKind<B>, dtype: DType) -> HandleKind<B> {
    match tensor {
        HandleKind::Int(tensor) if tensor.dtype() != dtype => {
            HandleKind::Int(B::int_cast(tensor, dtype.into()))
        }
        other => other,
    }
}
