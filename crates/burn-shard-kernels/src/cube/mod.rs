//! The CubeCL kernels. They load `f32`, `f16` or `bf16`, and compute in `f32`.

mod compat;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(all(test, feature = "cuda-source"))]
mod cuda_source;
mod embedding;
mod fault;
mod launch;
mod layers;
mod matmul;
mod memory;
mod nf4;
mod probe;
mod random;
mod rows;
mod softmax;
mod strides;
mod sums;
mod transfer;
mod weights;

use std::sync::Arc;

use burn_backend::{Backend, Bytes, DType, Shape, TensorMetadata};
use burn_cubecl::{CubeBackend, CubeDevice, kernel::into_contiguous, tensor::CubeTensor};
use burn_ir::HandleKind;
use cubecl::{future::block_on, server::Handle};

use crate::{
    Buffer, Fault, Kernel, Kernels, Mask, MemberBackend, Strided, blocked,
    kernel::{fixed, with_starts},
    reference,
};
#[cfg(feature = "cuda")]
pub use cuda::cublas::observe_products;
#[cfg(feature = "cuda")]
use cuda::{cublas, flash};
use launch::dense_copy;
pub use probe::open_gpu;
use softmax::Fused;

impl Kernels for CubeBackend {
    fn run_kernel(kernel: &Kernel, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        if !inputs.iter().all(has_kernel) {
            return reference::run::<Self>(kernel, inputs);
        }
        let dense = |inputs: Vec<CubeTensor>| inputs.into_iter().map(into_contiguous).collect();
        // The kernels that walk weights are for `f32`, in which weights are kept.
        let wide = |inputs, run: &dyn Fn(Vec<CubeTensor>) -> Vec<CubeTensor>| {
            reference::widened::<Self>(kernel, inputs, |inputs| run(dense(inputs)))
        };
        match *kernel {
            Kernel::AdamW(step) => wide(inputs, &|x| weights::adamw(&step, fixed(x)).into()),
            Kernel::SumSquares => vec![sums::sum_squares(fixed(inputs))],
            Kernel::Perturb { scale, floor } => {
                wide(inputs, &|x| vec![weights::perturb(scale, floor, fixed(x))])
            }
            Kernel::AddNoise(noise) => {
                wide(inputs, &|x| vec![weights::add_noise(&noise, fixed(x))])
            }
            Kernel::RmsNorm { epsilon } => vec![layers::rms_norm(epsilon, fixed(dense(inputs)))],
            Kernel::RmsNormBackward { epsilon, frozen } => {
                layers::rms_norm_backward(epsilon, frozen, fixed(dense(inputs)))
            }
            Kernel::Rotary { inverse } => vec![layers::rotary(inverse, fixed(dense(inputs)))],
            Kernel::AddProduct => vec![matmul::add_product(fixed(inputs))],
            Kernel::Nf4Product(product) => {
                let [x, packed] = fixed(inputs);
                let dtype = x.dtype;
                let weight = nf4::expand(&into_contiguous(packed), product.shape, dtype);
                vec![matmul::matmul(x, product.operand::<Self>(weight), dtype)]
            }
            Kernel::SwiGlu => vec![layers::swiglu(fixed(dense(inputs)))],
            Kernel::SwiGluBackward => layers::swiglu_backward(fixed(dense(inputs))).into(),
            #[cfg(feature = "cuda")]
            Kernel::Attention(causal) if flash::takes(&inputs[0]) => {
                flash::attention(causal, inputs).into()
            }
            #[cfg(feature = "cuda")]
            Kernel::AttentionBackward(causal) if flash::takes(&inputs[0]) => {
                flash::attention_backward(causal, inputs).into()
            }
            Kernel::Attention(causal) => {
                blocked::attention::<Self, Fused>(causal, with_starts(inputs)).into()
            }
            Kernel::AttentionBackward(causal) => {
                blocked::attention_backward::<Self, Fused>(causal, with_starts(inputs)).into()
            }
            Kernel::CrossEntropy { first_class } => {
                blocked::cross_entropy::<Self, Fused>(first_class, fixed(inputs)).into()
            }
            Kernel::CrossEntropyBackward {
                first_class,
                wanted,
            } => blocked::cross_entropy_backward::<Self, Fused>(first_class, wanted, fixed(inputs)),
        }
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
        strided.handle(memory::put_together(memory, strided, device))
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
    fn attention_name(queries: &CubeTensor) -> &'static str {
        if flash::takes(queries) {
            "flash"
        } else {
            "blocked"
        }
    }
}

fn inner(tensor: &HandleKind<CubeBackend>) -> &CubeTensor {
    let (HandleKind::Float(tensor)
    | HandleKind::Int(tensor)
    | HandleKind::Bool(tensor)
    | HandleKind::Quantized(tensor)) = tensor;
    tensor
}

/// The tensor, and what gives another its kind.
fn unwrap(
    tensor: HandleKind<CubeBackend>,
) -> (CubeTensor, fn(CubeTensor) -> HandleKind<CubeBackend>) {
    match tensor {
        HandleKind::Float(tensor) => (tensor, HandleKind::Float),
        HandleKind::Int(tensor) => (tensor, HandleKind::Int),
        HandleKind::Bool(tensor) => (tensor, HandleKind::Bool),
        HandleKind::Quantized(_) => unreachable!("a mesh holds no quantized tensors"),
    }
}

fn has_kernel(tensor: &CubeTensor) -> bool {
    is_computed_in_f32(tensor.dtype) && tensor.shape().num_elements() > 0
}

fn is_computed_in_f32(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
}
