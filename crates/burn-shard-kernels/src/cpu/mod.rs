//! What the kernels for Flex share. They are `f32` loops, spread by rayon and compiled by `pulp` for the
//! vector instructions found at run time.

pub(crate) mod casts;
pub(crate) mod lanes;
pub(crate) mod matmul;
pub(crate) mod shards;
pub(crate) mod sums;

use burn_backend::{Bytes, DType, Element, Shape, bf16};
use burn_flex::{Flex, FlexTensor, Layout};

use crate::descriptor::{Descriptor, TensorSpec, run_plain};
use casts::cast;

/// What a kernel's `cpu.rs` needs.
pub(crate) mod prelude {
    pub(crate) use burn_backend::{DType, Shape, TensorMetadata};
    pub(crate) use burn_flex::FlexTensor;
    pub(crate) use rayon::prelude::*;

    pub(crate) use super::{CHUNK, OnCpu, Value, casts::cast, dense, from_values, lanes::*};
    pub(crate) use crate::descriptor::fixed;
}

/// Elements in one rayon task. Fixed, so that sums do not depend on the number of threads.
pub(crate) const CHUNK: usize = 1 << 15;

/// A dtype that the loops read and write as it is.
pub(crate) trait Value: burn_shard_matmul::Element + Element + bytemuck::Pod {}

impl Value for f32 {}
impl Value for bf16 {}

/// A kernel's version for Flex. Calls in `f64` or without elements take the plain version.
pub(crate) trait OnCpu: Descriptor {
    /// Returns an input in the form that [`Self::on_cpu`] reads: by default dense, and in `dtype`.
    fn prepare(_index: usize, input: FlexTensor, dtype: DType) -> FlexTensor {
        match input.dtype() {
            DType::U32 => dense(input),
            _ => dense(cast(input, dtype)),
        }
    }

    /// Computes the outputs, in any dtype, from activations of type `T`. It may write to an input:
    /// `storage_mut` copies one that is shared, so no clone sees that.
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        run_plain::<Flex, _>(self, inputs)
    }
}

pub(crate) fn run<K: OnCpu>(kernel: &K, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
    let has_kernel = |x: &FlexTensor| x.dtype() != DType::F64 && x.layout().num_elements() > 0;
    if !inputs.iter().all(has_kernel) {
        return run_plain::<Flex, _>(kernel, inputs);
    }
    let declared = kernel.outputs(&TensorSpec::of(&inputs));
    let is_bf16 = |index: &usize| inputs[*index].dtype() == DType::BF16;
    let in_bf16 = !K::ACTIVATIONS.is_empty() && K::ACTIVATIONS.iter().all(is_bf16);
    let prepare = |(index, input)| {
        let stays = in_bf16 && K::ACTIVATIONS.contains(&index);
        K::prepare(index, input, if stays { DType::BF16 } else { DType::F32 })
    };
    let inputs = inputs.into_iter().enumerate().map(prepare).collect();
    let outputs = if in_bf16 {
        kernel.on_cpu::<bf16>(inputs)
    } else {
        kernel.on_cpu::<f32>(inputs)
    };
    let outputs = outputs.into_iter().zip(declared);
    outputs.map(|(x, spec)| cast(x, spec.dtype)).collect()
}

/// The tensor with a buffer that holds exactly its elements, in row-major order.
pub(crate) fn dense(tensor: FlexTensor) -> FlexTensor {
    // Consumes the tensor, so that the buffer is left unshared if it was.
    tensor.to_contiguous()
}

pub(crate) fn from_values<T: Value>(values: Vec<T>, shape: Shape) -> FlexTensor {
    let layout = Layout::contiguous(shape);
    FlexTensor::new(Bytes::from_elems(values), layout, T::dtype())
}
