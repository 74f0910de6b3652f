//! CubeCL's backends as members.

use std::sync::Arc;

use burn_backend::{Backend, Bytes, DType, Shape};
use burn_cubecl::{CubeBackend, CubeDevice, kernel::into_contiguous, tensor::CubeTensor};
use burn_ir::HandleKind;
use cubecl::{future::block_on, server::Handle};

use super::{Buffer, Kernels, MemberBackend, reference};
use crate::{
    Fault, Mask, Strided,
    cube::{
        self, compat, embedding, fault, has_kernel, inner, is_computed_in_f32, launch::dense_copy,
        matmul, memory, random, strides, sums, transfer, unwrap,
    },
    kernels::{Kernel, with_options},
    strided::as_handle,
};
#[cfg(feature = "cuda")]
use crate::{
    FusedAttention,
    cube::cuda::{self, cublas},
    kernels::attention::flash,
};

impl Kernels for CubeBackend {
    fn run_kernel(kernel: &Kernel, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        with_options!(kernel, |options| cube::run(options, inputs))
    }

    fn words(words: CubeTensor) -> CubeTensor {
        words
    }

    fn mask(mask: CubeTensor) -> CubeTensor {
        mask
    }
}

impl MemberBackend for CubeBackend {
    const SYNCHRONOUS: bool = false;

    type Memory = Handle;

    fn send(tensor: HandleKind<Self>, to: &CubeDevice) -> Result<HandleKind<Self>, Fault> {
        let (tensor, kind) = unwrap(tensor);
        transfer::send(tensor, to).map(kind)
    }

    #[cfg(feature = "cuda")]
    fn collectives(
        devices: &[CubeDevice],
        peers: Option<&dyn crate::Peers>,
    ) -> Option<Box<dyn crate::Collectives<Self>>> {
        Some(Box::new(cuda::nccl::Group::new(devices, peers)?))
    }

    fn check(tensor: &HandleKind<Self>) -> Result<(), Fault> {
        fault::check(inner(tensor))
    }

    #[cfg(feature = "cuda")]
    fn start_queued(device: &CubeDevice) {
        if let CubeDevice::Cuda(_) = device {
            cuda::flush(&device.client());
        }
    }

    fn wait(device: &CubeDevice) -> Result<(), Fault> {
        let client = device.client();
        block_on(client.sync()).map_err(|error| fault::of(&client, &error))
    }

    fn prefers_flat(inputs: &[HandleKind<Self>]) -> bool {
        strides::prefers_flat(&inputs.iter().map(inner).collect::<Vec<_>>())
    }

    fn allocated_bytes(shape: &[usize], dtype: DType) -> u64 {
        strides::padded_bytes(shape, dtype)
    }

    fn buffer(tensor: &HandleKind<Self>) -> Buffer {
        Self::buffer_of(&inner(tensor).handle)
    }

    fn buffer_of(handle: &Handle) -> Buffer {
        Buffer {
            id: handle.memory.descriptor().id.value,
            bytes: handle.size(),
        }
    }

    fn take_apart(tensor: HandleKind<Self>) -> (Handle, Strided) {
        memory::take_apart(unwrap(tensor).0)
    }

    fn put_together(memory: Handle, strided: &Strided, device: &CubeDevice) -> HandleKind<Self> {
        as_handle(memory::put_together(memory, strided, device))
    }

    fn to_host(memory: Handle, device: &CubeDevice) -> Result<Arc<Bytes>, Fault> {
        memory::to_host(memory, device)
    }

    fn from_host(bytes: Arc<Bytes>, device: &CubeDevice) -> Result<Handle, Fault> {
        memory::from_host(bytes, device)
    }

    fn copy(tensor: HandleKind<Self>) -> HandleKind<Self> {
        let (tensor, kind) = unwrap(tensor);
        kind(dense_copy(tensor))
    }

    fn repair(tensor: HandleKind<Self>) -> HandleKind<Self> {
        let (tensor, kind) = unwrap(tensor);
        kind(compat::cover_padding(tensor))
    }

    fn sum_shards(shards: Vec<CubeTensor>) -> CubeTensor {
        if shards.iter().all(has_kernel) {
            sums::sum_shards(shards.into_iter().map(into_contiguous).collect())
        } else {
            reference::sum_shards::<Self>(shards)
        }
    }

    fn member_sum(tensor: CubeTensor) -> CubeTensor {
        sums::sum(tensor)
    }

    fn member_matmul(lhs: CubeTensor, rhs: CubeTensor, dtype: DType) -> CubeTensor {
        matmul::matmul(lhs, rhs, dtype)
    }

    #[cfg(feature = "cuda")]
    fn convolve_on_tensor_cores(
        op: &burn_ir::ModuleOperationIr,
        inputs: &[CubeTensor],
    ) -> Option<CubeTensor> {
        cuda::convolution::run(op, inputs)
    }

    fn embedding_gradient(rows: usize, grad: CubeTensor, ids: CubeTensor) -> CubeTensor {
        if has_kernel(&grad) && rows > 0 {
            embedding::gradient(rows, grad, ids)
        } else {
            reference::embedding_gradient::<Self>(rows, grad, ids)
        }
    }

    #[cfg(feature = "cuda")]
    fn has_wide_matmul(device: &CubeDevice, dtype: DType) -> bool {
        cublas::serves(device, dtype)
    }

    fn draw_mask(
        mask: &Mask,
        shape: Shape,
        dtype: DType,
        device: &CubeDevice,
    ) -> Option<CubeTensor> {
        let has_kernel = is_computed_in_f32(dtype) && Self::supports_dtype(device, DType::U64);
        (has_kernel && shape.num_elements() > 0).then(|| random::draw(mask, shape, dtype, device))
    }

    fn matmul_name(_lhs: &CubeTensor, _rhs: &CubeTensor) -> &'static str {
        #[cfg(feature = "cuda")]
        if cublas::takes(_lhs, _rhs) {
            return "cublas";
        }
        "cubecl"
    }

    #[cfg(feature = "cuda")]
    fn attention_name(call: &FusedAttention, inputs: &[CubeTensor]) -> &'static str {
        if flash::takes(call, inputs) {
            "flash"
        } else {
            "blocked"
        }
    }
}
