//! What the engine asks of a [`Kernel`], and its form as a custom op of Burn's IR.

use burn_backend::{Shape, TensorData};
use burn_ir::{CustomOpIr, ScalarIr, TensorId, TensorIr};
use strum::VariantNames;

use crate::{
    descriptor::{Descriptor, InputSlice, TensorSpec},
    kernels::{Kernel, for_each_kernel, with_options},
    rule::Rule,
};

impl Kernel {
    /// The name of every kernel.
    pub const NAMES: &[&str] = Self::VARIANTS;

    /// The name of [`Nf4Expansion`](crate::Nf4Expansion), which a mesh runs anew for each use of its result.
    pub const EXPANSION: &str = "Nf4Expansion";

    /// Returns the name of every kernel, with the rule that it has unless an option changes that.
    pub fn rules() -> impl Iterator<Item = (&'static str, Rule)> {
        fn rule<K: Descriptor>() -> Rule {
            K::RULE
        }
        let rules = for_each_kernel!(rule).map(|rule| rule());
        Self::NAMES.iter().copied().zip(rules)
    }

    /// Returns the id of its custom op, which is also its name in a report.
    pub fn name(&self) -> &'static str {
        self.into()
    }

    /// Returns how members may divide this call.
    pub fn rule(&self) -> Rule {
        with_options!(self, |options| options.rule())
    }

    /// Returns the inputs that have one dtype, which may be half precision while the others are `f32`.
    pub fn activations(&self) -> &'static [usize] {
        fn of<K: Descriptor>(_: &K) -> &'static [usize] {
            K::ACTIVATIONS
        }
        with_options!(self, |options| of(options))
    }

    /// Returns whether it multiplies matrices.
    pub fn has_products(&self) -> bool {
        fn of<K: Descriptor>(_: &K) -> bool {
            K::HAS_PRODUCTS
        }
        with_options!(self, |options| of(options))
    }

    /// Returns whether a result depends on its element's index in the whole tensor.
    pub fn uses_indices(&self) -> bool {
        with_options!(self, |options| options.uses_indices())
    }

    /// Returns whether a profile counts the first output as a weight.
    pub fn returns_weight(&self) -> bool {
        with_options!(self, |options| options.returns_weight())
    }

    /// Adapts the call to a member that has only a slice of one input.
    pub fn narrow(&mut self, slice: &InputSlice<'_>) {
        with_options!(self, |options| options.narrow(slice));
    }

    /// Returns the shape of the `f32` scratch space for which a memory limit must leave room.
    pub fn scratch(&self) -> Option<Shape> {
        with_options!(self, |options| options.scratch())
    }

    /// Returns a call of each optimizer, with inputs that show whether two devices round alike.
    pub fn rounding_probes() -> impl Iterator<Item = (Self, Vec<TensorData>)> {
        fn probe<K: Descriptor + Into<Kernel>>() -> Option<(Kernel, Vec<TensorData>)> {
            K::rounding_probe().map(|(options, inputs)| (options.into(), inputs))
        }
        let probes = for_each_kernel!(probe).into_iter();
        probes.filter_map(|probe| probe())
    }

    pub(crate) fn outputs(&self, inputs: &[TensorSpec]) -> Vec<TensorSpec> {
        with_options!(self, |options| options.outputs(inputs))
    }

    /// Describes the call, taking an id for each output from `new_id`.
    pub fn to_ir(&self, inputs: &[TensorIr], mut new_id: impl FnMut() -> TensorId) -> CustomOpIr {
        let specs = inputs.iter().map(|ir| TensorSpec {
            shape: ir.shape.clone(),
            dtype: ir.dtype,
        });
        let outputs = self.outputs(&specs.collect::<Vec<_>>()).into_iter();
        let outputs = outputs.map(|spec| TensorIr::uninit(new_id(), spec.shape, spec.dtype));
        let outputs: Vec<_> = outputs.collect();
        CustomOpIr::with_scalars(self.name(), inputs, &outputs, self.scalars())
    }

    /// Encodes the options as the scalars of the custom op: MessagePack, in words of eight bytes.
    pub(crate) fn scalars(&self) -> Vec<ScalarIr> {
        let mut bytes = with_options!(self, |options| rmp_serde::to_vec(options))
            .expect("options are plain data");
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        let scalar = |word: &[u8; 8]| ScalarIr::UInt(u64::from_le_bytes(*word));
        bytes.as_chunks().0.iter().map(scalar).collect()
    }

    /// Returns the call that `op` describes, if it is one of ours.
    pub fn from_ir(op: &CustomOpIr) -> Option<Self> {
        fn decode<K: Descriptor + Into<Kernel>>(bytes: &[u8]) -> Option<Kernel> {
            rmp_serde::from_slice(bytes).ok().map(K::into)
        }
        let index = Self::NAMES.iter().position(|name| *name == op.id)?;
        let mut bytes = Vec::with_capacity(8 * op.scalars.len());
        for scalar in &op.scalars {
            let ScalarIr::UInt(word) = scalar else {
                return None;
            };
            bytes.extend(word.to_le_bytes());
        }
        for_each_kernel!(decode)[index](&bytes)
    }
}
