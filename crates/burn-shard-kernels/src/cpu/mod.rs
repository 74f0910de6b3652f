//! The kernels for Flex: `f32` loops, spread by rayon and compiled by `pulp` for the vector
//! instructions found at run time. Half-precision values are widened, and `f64` takes the reference path.

mod attention;
mod casts;
mod cross_entropy;
mod lanes;
mod layers;
mod matmul;
mod shards;
mod sums;
mod weights;

use std::sync::Arc;

use burn_backend::{
    Bytes, DType, Element, Shape, TensorData, TensorMetadata, bf16, ops::FloatTensorOps,
};
use burn_flex::{Flex, FlexDevice, FlexTensor, Layout};
use burn_ir::HandleKind;

pub use matmul::side_by_side;
pub use weights::adamw_on_host;

use crate::{
    Buffer, Fault, Kernel, Kernels, MemberBackend, Strided,
    kernel::{fixed, with_starts},
    lent::lent,
    reference,
};
use casts::cast;

/// Elements in one rayon task. Fixed, so that sums do not depend on the number of threads.
const CHUNK: usize = 1 << 15;

/// A dtype that the loops read and write as it is.
trait Value: burn_shard_matmul::Element + Element + bytemuck::Pod {}

impl Value for f32 {}
impl Value for bf16 {}

impl Kernels for Flex {
    fn run_kernel(kernel: &Kernel, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let has_kernel = |x: &FlexTensor| x.dtype() != DType::F64 && x.layout().num_elements() > 0;
        if !inputs.iter().all(has_kernel) {
            return reference::run::<Self>(kernel, inputs);
        }
        let described: Vec<_> = inputs.iter().map(|x| (x.shape(), x.dtype())).collect();
        let is_bf16 = |index: &usize| inputs[*index].dtype() == DType::BF16;
        let outputs = match activations(kernel) {
            indices @ [_, ..] if indices.iter().all(is_bf16) => run::<bf16>(kernel, inputs),
            _ => run::<f32>(kernel, inputs),
        };
        let declared = outputs.into_iter().zip(kernel.outputs(&described));
        declared.map(|(x, (_, dtype))| cast(x, dtype)).collect()
    }
}

/// The inputs that stay in `bf16` if they all are. A kernel gets the others in `f32`.
fn activations(kernel: &Kernel) -> &'static [usize] {
    match kernel {
        Kernel::AdamW(_) | Kernel::SumSquares | Kernel::Perturb { .. } | Kernel::AddNoise(_) => &[],
        Kernel::RmsNorm { .. } | Kernel::Rotary { .. } | Kernel::Nf4Product(_) => &[0],
        Kernel::RmsNormBackward { .. } => &[0, 2],
        Kernel::SwiGlu | Kernel::CrossEntropy { .. } | Kernel::CrossEntropyBackward { .. } => {
            &[0, 1]
        }
        Kernel::AddProduct | Kernel::SwiGluBackward | Kernel::Attention(_) => &[0, 1, 2],
        Kernel::AttentionBackward(_) => &[0, 1, 2, 3, 5],
    }
}

/// Most kernels write to an input. `storage_mut` copies one that is shared, so no clone sees that.
fn run<T: Value>(kernel: &Kernel, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
    let is_head = matches!(
        kernel,
        Kernel::CrossEntropy { .. } | Kernel::CrossEntropyBackward { .. }
    );
    let prepare = |(index, input)| match index {
        // The output layer's weight is large, so it is widened a tile at a time.
        1 if is_head => dense(input),
        // A product reads transposed operands where they lie.
        1 | 2 if *kernel == Kernel::AddProduct => cast(input, T::dtype()),
        _ if activations(kernel).contains(&index) => dense(cast(input, T::dtype())),
        _ => dense(cast(input, DType::F32)),
    };
    let x: Vec<_> = inputs.into_iter().enumerate().map(prepare).collect();
    match *kernel {
        Kernel::AdamW(step) => weights::adamw(&step, fixed(x)).into(),
        Kernel::SumSquares => vec![sums::sum_squares(fixed(x))],
        Kernel::Perturb { scale, floor } => vec![weights::perturb(scale, floor, fixed(x))],
        Kernel::AddNoise(noise) => vec![weights::add_noise(&noise, fixed(x))],
        Kernel::RmsNorm { epsilon } => vec![layers::rms_norm::<T>(epsilon, fixed(x))],
        Kernel::RmsNormBackward { epsilon, .. } => {
            layers::rms_norm_backward::<T>(epsilon, fixed(x)).into()
        }
        Kernel::Rotary { inverse } => vec![layers::rotary::<T>(inverse, fixed(x))],
        Kernel::AddProduct => {
            let [sum, lhs, rhs] = fixed(x);
            let product = Flex::member_matmul(lhs, rhs, sum.dtype());
            vec![Flex::member_add(sum, product)]
        }
        Kernel::Nf4Product(product) => vec![matmul::nf4_product(product, fixed(x))],
        Kernel::SwiGlu => vec![layers::swiglu::<T>(fixed(x))],
        Kernel::SwiGluBackward => layers::swiglu_backward::<T>(fixed(x)).into(),
        Kernel::Attention(causal) => attention::attention::<T>(causal, with_starts(x)).into(),
        Kernel::AttentionBackward(causal) => {
            attention::attention_backward::<T>(causal, with_starts(x)).into()
        }
        Kernel::CrossEntropy { first_class } => {
            cross_entropy::cross_entropy::<T>(first_class, fixed(x)).into()
        }
        Kernel::CrossEntropyBackward {
            first_class,
            wanted,
        } => cross_entropy::cross_entropy_backward::<T>(first_class, wanted, fixed(x)),
    }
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
        strided.handle(FlexTensor::from_arc(
            memory,
            strided.layout(),
            strided.dtype,
        ))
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
        let copy = |tensor: FlexTensor| FlexTensor::from_data(tensor.clone().into_data());
        match tensor {
            HandleKind::Float(tensor) => HandleKind::Float(copy(tensor)),
            HandleKind::Int(tensor) => HandleKind::Int(copy(tensor)),
            HandleKind::Bool(tensor) => HandleKind::Bool(copy(tensor)),
            HandleKind::Quantized(_) => unreachable!("a mesh holds no quantized tensors"),
        }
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
        let is_like_lhs = |x: &FlexTensor| (x.dtype(), x.shape()) == (DType::BF16, lhs.shape());
        // Flex adds `bf16` one element at a time.
        if [&lhs, &rhs].into_iter().all(is_like_lhs) {
            shards::sum::<bf16>(vec![lhs, rhs])
        } else {
            Self::float_add(lhs, rhs)
        }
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

/// The tensor with a buffer that holds exactly its elements, in row-major order.
fn dense(tensor: FlexTensor) -> FlexTensor {
    // Consumes the tensor, so that the buffer is left unshared if it was.
    tensor.to_contiguous()
}

fn from_values<T: Value>(values: Vec<T>, shape: Shape) -> FlexTensor {
    FlexTensor::new(
        Bytes::from_elems(values),
        Layout::contiguous(shape),
        T::dtype(),
    )
}
