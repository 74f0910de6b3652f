//! Burn's CPU backend as a member.

use std::sync::Arc;

use burn_backend::{Bytes, DType, Shape, TensorData, bf16, ops::FloatTensorOps};
use burn_flex::{Flex, FlexDevice, FlexTensor, Layout};
use burn_ir::HandleKind;

use super::{Buffer, Kernels, MemberBackend, reference};
use crate::{
    Fault, Strided,
    cpu::{self, CHUNK, casts::cast, dense, matmul, shards, sums},
    kernels::{Kernel, with_options},
    lent::lent,
    strided::as_handle,
};

impl Kernels for Flex {
    fn run_kernel(kernel: &Kernel, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        with_options!(kernel, |options| cpu::run(options, inputs))
    }

    fn words(words: FlexTensor) -> FlexTensor {
        words
    }

    fn mask(mask: FlexTensor) -> FlexTensor {
        mask
    }
}

/// Runs a fused optimizer on runs of `f32`. It writes over those that are not shared.
pub fn update_on_host(optimizer: &Kernel, runs: Vec<Arc<Bytes>>) -> Vec<Arc<Bytes>> {
    let tensors = runs.into_iter().map(|bytes| {
        let shape = Shape::new([bytes.len() / DType::F32.size()]);
        FlexTensor::from_arc(bytes, Layout::contiguous(shape), DType::F32)
    });
    let outputs = Flex::run_kernel(optimizer, tensors.collect());
    outputs.iter().map(FlexTensor::data_arc).collect()
}

impl MemberBackend for Flex {
    const SYNCHRONOUS: bool = true;

    type Memory = Arc<Bytes>;

    fn send(tensor: HandleKind<Self>, _: &FlexDevice) -> Result<HandleKind<Self>, Fault> {
        Ok(tensor)
    }

    fn buffer(tensor: &HandleKind<Self>) -> Buffer {
        buffer(inner(tensor).bytes())
    }

    fn buffer_of(memory: &Arc<Bytes>) -> Buffer {
        buffer(memory)
    }

    fn take_apart(tensor: HandleKind<Self>) -> (Arc<Bytes>, Strided) {
        let tensor = inner(&tensor);
        let layout = tensor.layout();
        let strided = Strided {
            shape: layout.shape().clone(),
            dtype: tensor.dtype(),
            strides: layout.strides().to_vec(),
            window: layout.start_offset() * tensor.dtype().size()..tensor.bytes().len(),
        };
        (tensor.data_arc(), strided)
    }

    fn put_together(memory: Arc<Bytes>, strided: &Strided, _: &FlexDevice) -> HandleKind<Self> {
        let tensor = FlexTensor::from_arc(memory, strided.layout(), strided.dtype);
        as_handle(tensor)
    }

    fn to_host(memory: Arc<Bytes>, _: &FlexDevice) -> Result<Arc<Bytes>, Fault> {
        Ok(memory)
    }

    fn from_host(bytes: Arc<Bytes>, _: &FlexDevice) -> Result<Arc<Bytes>, Fault> {
        Ok(bytes)
    }

    fn lend(tensor: &HandleKind<Self>) -> Option<TensorData> {
        let (memory, strided) = Self::take_apart(tensor.clone());
        let is_dense = strided.fills(memory.len());
        is_dense.then(|| TensorData::from_bytes(lent(memory), strided.shape, strided.dtype))
    }

    fn copy(tensor: HandleKind<Self>) -> HandleKind<Self> {
        // `into_data` copies when the buffer is shared, which the clone ensures.
        as_handle(FlexTensor::from_data(inner(&tensor).clone().into_data()))
    }

    fn sum_shards(shards: Vec<FlexTensor>) -> FlexTensor {
        if shards.iter().all(is_f32) {
            shards::sum::<f32>(shards)
        } else if shards.iter().all(|shard| shard.dtype() == DType::BF16) {
            shards::sum::<bf16>(shards)
        } else {
            reference::sum_shards::<Self>(shards)
        }
    }

    fn join_shards(shards: Vec<FlexTensor>, dim: usize) -> FlexTensor {
        shards::join(shards, dim)
    }

    fn member_sum(tensor: FlexTensor) -> FlexTensor {
        if is_f32(&tensor) && tensor.layout().num_elements() > CHUNK {
            sums::sum(dense(tensor))
        } else {
            Self::float_sum(tensor)
        }
    }

    fn member_matmul(lhs: FlexTensor, rhs: FlexTensor, dtype: DType) -> FlexTensor {
        cast(matmul::matmul(lhs, rhs), dtype)
    }

    fn matmul_in_place(
        lhs: &FlexTensor,
        slices: &[FlexTensor],
        dim: usize,
        dtype: DType,
    ) -> Option<FlexTensor> {
        Some(cast(matmul::matmul_in_place(lhs, slices, dim)?, dtype))
    }

    fn member_cast(tensor: FlexTensor, dtype: DType) -> FlexTensor {
        cast(tensor, dtype)
    }

    fn member_add(lhs: FlexTensor, rhs: FlexTensor) -> FlexTensor {
        shards::add(lhs, rhs)
    }

    fn matmul_name(_: &FlexTensor, _: &FlexTensor) -> &'static str {
        "cpu"
    }
}

fn inner(tensor: &HandleKind<Flex>) -> &FlexTensor {
    match tensor {
        HandleKind::Float(tensor) | HandleKind::Int(tensor) | HandleKind::Bool(tensor) => tensor,
        HandleKind::Quantized(_) => unreachable!("a mesh holds no quantized tensors"),
    }
}

fn buffer(bytes: &[u8]) -> Buffer {
    Buffer {
        id: bytes.as_ptr().addr(),
        bytes: bytes.len() as u64,
    }
}

fn is_f32(tensor: &FlexTensor) -> bool {
    tensor.dtype() == DType::F32
}
