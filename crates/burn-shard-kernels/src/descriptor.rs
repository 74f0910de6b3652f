//! What a fused operation says about itself.

use std::{fmt::Debug, ops::Range};

use burn_backend::{Backend, DType, Shape, TensorData, TensorMetadata, tensor::FloatTensor};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    floats::{accumulator, cast},
    rule::Rule,
};

/// What a kernel's `mod.rs` needs.
pub(crate) mod prelude {
    pub(crate) use burn_backend::{Backend, Scalar, Shape, TensorMetadata, tensor::FloatTensor};
    pub(crate) use serde::{Deserialize, Serialize};

    pub(crate) use super::{Descriptor, InputSlice, TensorSpec, fixed};
    pub(crate) use crate::rule::{Combine, Rule};
    #[cfg(test)]
    pub(crate) use {
        super::Samples,
        crate::{Kernels, tests::Maker},
    };
}

/// Describes a fused operation. The type that implements it holds the options of one call.
///
/// The inputs and outputs are floats, a [mask](crate::Kernels::mask), or the [words](crate::Kernels::words)
/// of a weight in four bits. The arithmetic is in at least `f32` whatever their dtype.
pub(crate) trait Descriptor: Copy + Debug + Serialize + DeserializeOwned {
    /// How members may divide the work.
    const RULE: Rule;
    /// The inputs that have one dtype, which may be half precision while the others are `f32`. On the CPU
    /// they stay in `bf16`, and autocast narrows only these.
    const ACTIVATIONS: &[usize] = &[];
    /// Whether it multiplies matrices. The plain version then gets the inputs in their own dtypes, in
    /// which products are fastest, and not in at least `f32`.
    const HAS_PRODUCTS: bool = false;

    /// Returns the shape and dtype of each output. By default there is one, like the first input.
    fn outputs(&self, inputs: &[TensorSpec]) -> Vec<TensorSpec> {
        inputs[..1].to_vec()
    }

    /// Returns the rule of this call, for options that change it.
    fn rule(&self) -> Rule {
        Self::RULE
    }

    /// Returns whether a result depends on its element's index in the whole tensor.
    fn uses_indices(&self) -> bool {
        false
    }

    /// Returns whether a profile counts the first output as a weight.
    fn returns_weight(&self) -> bool {
        Self::RULE == Rule::Update
    }

    /// Adapts the options to a member that has only a slice of one input.
    fn narrow(&mut self, _slice: &InputSlice<'_>) {}

    /// Returns the shape of the `f32` scratch space for which a memory limit must leave room.
    fn scratch(&self) -> Option<Shape> {
        None
    }

    /// For an optimizer, returns a call on `f32` vectors. Offloaded state is updated on the CPU only if
    /// that gives the device's bits for this call.
    fn rounding_probe() -> Option<(Self, Vec<TensorData>)> {
        None
    }

    /// Computes it in plain tensor operations: the fallback for any backend, and the oracle of the tests.
    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>>;

    /// Returns the calls on which every other version is compared with the plain one.
    #[cfg(test)]
    fn samples<B: crate::Kernels>(make: &crate::tests::Maker<B>) -> Samples<Self, B>;
}

/// Calls of a kernel: the options and the inputs of each.
#[cfg(test)]
pub(crate) type Samples<K, B> = Vec<(K, Vec<FloatTensor<B>>)>;

/// The shape and dtype of a tensor.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TensorSpec {
    pub shape: Shape,
    pub dtype: DType,
}

impl TensorSpec {
    pub fn of(tensors: &[impl TensorMetadata]) -> Vec<Self> {
        let specs = tensors.iter().map(|tensor| Self {
            shape: tensor.shape(),
            dtype: tensor.dtype(),
        });
        specs.collect()
    }

    /// Returns a tensor of this shape for sums of these values.
    pub fn sums(&self, shape: &[usize]) -> Self {
        Self {
            shape: shape.to_vec().into(),
            dtype: accumulator(self.dtype).into(),
        }
    }
}

/// The slice of one of a kernel's inputs that a member has.
#[derive(Debug)]
pub struct InputSlice<'a> {
    /// The input's place among the inputs.
    pub input: usize,
    /// The shape of the whole input.
    pub whole: &'a [usize],
    /// The dimension that is cut.
    pub dim: usize,
    /// The member's indices along that dimension.
    pub range: Range<usize>,
}

/// Runs the plain version of a kernel.
pub(crate) fn run_plain<B: Backend, K: Descriptor>(
    kernel: &K,
    inputs: Vec<FloatTensor<B>>,
) -> Vec<FloatTensor<B>> {
    if K::HAS_PRODUCTS || !inputs[0].dtype().is_float() {
        kernel.plain::<B>(inputs)
    } else {
        widened::<B>(kernel, inputs, |inputs| kernel.plain::<B>(inputs))
    }
}

/// Computes in at least `f32`, and gives the outputs the dtypes that the kernel declares.
pub(crate) fn widened<B: Backend>(
    kernel: &impl Descriptor,
    inputs: Vec<FloatTensor<B>>,
    compute: impl FnOnce(Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>>,
) -> Vec<FloatTensor<B>> {
    let declared = kernel.outputs(&TensorSpec::of(&inputs));
    let wide = accumulator(inputs[0].dtype()).into();
    let inputs = inputs.into_iter().map(|x| cast::<B>(x, wide));
    let outputs = compute(inputs.collect()).into_iter().zip(declared);
    outputs.map(|(x, spec)| cast::<B>(x, spec.dtype)).collect()
}

/// Returns the inputs of a kernel as an array.
pub(crate) fn fixed<T, const N: usize>(inputs: Vec<T>) -> [T; N] {
    inputs.try_into().unwrap_or_else(|inputs: Vec<T>| {
        panic!("the kernel takes {N} tensors, not {}", inputs.len())
    })
}
