//! The CubeCL kernels. They load `f32`, `f16` or `bf16`, and compute in `f32`.

#[cfg(all(test, feature = "cuda-source"))]
mod cuda_source;
mod launch;
mod layers;
mod matmul;
mod rows;
mod softmax;
mod strides;
mod transfer;
mod weights;

use burn_backend::{DType, TensorMetadata};
use burn_cubecl::{CubeBackend, CubeDevice, kernel::into_contiguous, tensor::CubeTensor};
use burn_ir::HandleKind;

use crate::{Buffer, Kernel, Kernels, MemberBackend, blocked, kernel::fixed, reference};
use launch::dense_copy;
use softmax::Fused;
use transfer::Sending;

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
            Kernel::SumSquares => wide(inputs, &|x| vec![weights::sum_squares(fixed(x))]),
            Kernel::Perturb { scale, floor } => {
                wide(inputs, &|x| vec![weights::perturb(scale, floor, fixed(x))])
            }
            Kernel::AddNoise(noise) => {
                wide(inputs, &|x| vec![weights::add_noise(&noise, fixed(x))])
            }
            Kernel::RmsNorm { epsilon } => vec![layers::rms_norm(epsilon, fixed(dense(inputs)))],
            Kernel::RmsNormBackward { epsilon } => {
                layers::rms_norm_backward(epsilon, fixed(dense(inputs))).into()
            }
            Kernel::Rotary { inverse } => vec![layers::rotary(inverse, fixed(dense(inputs)))],
            Kernel::SwiGlu => vec![layers::swiglu(fixed(dense(inputs)))],
            Kernel::SwiGluBackward => layers::swiglu_backward(fixed(dense(inputs))).into(),
            Kernel::Attention(causal) => {
                vec![blocked::attention::<Self, Fused>(causal, fixed(inputs))]
            }
            Kernel::AttentionBackward(causal) => {
                blocked::attention_backward::<Self, Fused>(causal, fixed(inputs)).into()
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

    type Sending = Sending;

    fn send(tensor: HandleKind<Self>, to: &CubeDevice) -> (HandleKind<Self>, Option<Sending>) {
        let (tensor, kind) = unwrap(tensor);
        let (copy, sending) = transfer::send(tensor, to);
        (kind(copy), sending)
    }

    fn buffer(tensor: &HandleKind<Self>) -> Buffer {
        let (HandleKind::Float(tensor)
        | HandleKind::Int(tensor)
        | HandleKind::Bool(tensor)
        | HandleKind::Quantized(tensor)) = tensor;
        Buffer {
            id: tensor.handle.memory.descriptor().id.value,
            bytes: tensor.handle.size(),
        }
    }

    fn copy(tensor: HandleKind<Self>) -> HandleKind<Self> {
        let (tensor, kind) = unwrap(tensor);
        kind(dense_copy(tensor))
    }

    fn repair(tensor: HandleKind<Self>) -> HandleKind<Self> {
        let (tensor, kind) = unwrap(tensor);
        kind(strides::cover_padding(tensor))
    }

    fn sum_shards(shards: Vec<CubeTensor>) -> CubeTensor {
        if shards.iter().all(has_kernel) {
            weights::sum_shards(shards.into_iter().map(into_contiguous).collect())
        } else {
            reference::sum_shards::<Self>(shards)
        }
    }

    fn member_matmul(lhs: CubeTensor, rhs: CubeTensor) -> CubeTensor {
        matmul::matmul(lhs, rhs)
    }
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
    matches!(tensor.dtype, DType::F32 | DType::F16 | DType::BF16)
        && tensor.shape().num_elements() > 0
}
