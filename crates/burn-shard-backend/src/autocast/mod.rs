//! Mixed precision for a program that is written in `f32`: which ops run in half precision, and which
//! results are held in it. The [engine](crate::engine) makes the casts.
//!
//! An id that Burn declares `f32` may name a tensor that is held in half precision. Products take such
//! operands, and ops that only move elements keep them. Every other op widens them and computes in `f32`.
//!
//! Autodiff takes norms and softmax apart, and saves their intermediate results. So these are rounded too,
//! but only in a batch that a product has rounded already. Inputs, targets, tables, weights, sums of two
//! tensors and whatever an optimizer computes keep every bit.
//!
//! A result is rounded when it is first used, and if that use only leads to another rounding or to a sum, it
//! gets the unrounded result. A value that is rounded and then multiplied by 1.001 would round back to
//! itself, so a norm's scale and a bias could otherwise not leave 1 and 0 in small steps.

mod class;

use burn_backend::{DType, TensorData};
use burn_ir::{OperationIr, TensorIr};
use burn_shard_kernels::Kernel;

use crate::{layout::Placement, observe::Role, wide::is_half};
use class::{Class, is_matmul, is_multilinear, size};

/// Where a tensor comes from, which says whether it may be rounded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Provenance {
    /// No product has rounded it, or it is no part of the batch.
    #[default]
    Unrounded,
    /// It was placed as a weight, or is a view or an update of one.
    Parameter,
    /// It follows from a product.
    Rounded,
    /// Its mean or its maximum has just been subtracted.
    Centered,
    /// It is the result of a product or a norm, to which a bias may yet be added.
    BeforeBias,
    /// It is a sum or a maximum of a rounded tensor, or follows from such alone. Their logarithm is none, so
    /// that log-probabilities stay in `f32`.
    Statistic,
    /// All zeros, to which a gradient may be added.
    Zeros,
    /// It is proportional to a tensor of ones, as is all that a backward pass makes. It may be tiny, so only
    /// products round it. To mistake another tensor for a gradient costs only memory and time.
    Gradient,
}

impl Provenance {
    /// A gradient from another device arrives like any input. So data that is small enough to underflow in
    /// `f16` is taken for one.
    pub fn of_data(data: &TensorData, autocast: Option<DType>) -> Self {
        const SMALL: f32 = 0.125;
        let is_small = |values: &[f32]| values.iter().all(|value| value.abs() < SMALL);
        match autocast {
            Some(DType::F16) if data.as_slice().is_ok_and(is_small) => Self::Gradient,
            _ => Self::Unrounded,
        }
    }

    fn is_rounded(self) -> bool {
        matches!(
            self,
            Self::Rounded | Self::Centered | Self::BeforeBias | Self::Statistic
        )
    }

    /// Returns the provenance of a result that has this placement.
    pub fn at(self, placement: &Placement) -> Self {
        match (self, placement) {
            (Self::Parameter, Placement::Split(_)) => Self::Unrounded,
            (_, Placement::Split(_)) | (Self::Parameter | Self::Zeros | Self::Gradient, _) => self,
            _ => Self::Unrounded,
        }
    }
}

/// A float input whose values an op reads.
pub(crate) struct Operand<'a> {
    /// Its place among all the inputs.
    pub index: usize,
    pub ir: &'a TensorIr,
    /// The dtype that it is held in, or is yet to be rounded to.
    pub held: DType,
    pub placement: &'a Placement,
    pub provenance: Provenance,
    pub role: Role,
}

/// How the results that an op declares `f32` are held.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Results {
    Wide,
    /// In the dtypes that the op gives them.
    AsMade,
    /// So too if they are part of the batch. A weight's gradient is wide.
    AsMadeInBatch,
    /// In `f32`, and then rounded to this if they are part of the batch.
    RoundedInBatch(DType),
}

/// How one op is to run.
#[derive(Debug)]
pub(crate) struct Treatment {
    /// The half precision in which it runs, if any. A kernel takes only its activations in that.
    pub runs_in: Option<DType>,
    pub results: Results,
    /// Whether it takes an input that is yet to be rounded as it is.
    pub takes_unrounded: bool,
    /// The inputs that are scaled into the range of `f16`. The result is scaled back.
    pub scaled: Vec<usize>,
    pub provenance: Provenance,
}

impl Treatment {
    /// Without `autocast`, nothing is rounded.
    pub fn of(
        op: &OperationIr,
        kernel: Option<&Kernel>,
        operands: &[Operand<'_>],
        autocast: Option<DType>,
    ) -> Self {
        let class = Class::of(op, kernel);
        let is_activation = |own: &&Operand<'_>| {
            kernel.is_none_or(|kernel| kernel.activations().contains(&own.index))
        };
        let activations: Vec<_> = operands.iter().filter(is_activation).collect();
        let provenance = provenance(class, op, operands);
        let is_gradient = provenance == Provenance::Gradient;
        let mut treatment = Self {
            runs_in: None,
            results: Results::Wide,
            takes_unrounded: class == Class::Sum || is_gradient && class != Class::Product,
            scaled: Vec::new(),
            provenance,
        };
        // An op that the program has put in another dtype stays in it.
        let is_f32 = |own: &&Operand<'_>| own.ir.dtype == DType::F32;
        let Some(first) = activations.first().copied().filter(is_f32) else {
            return treatment;
        };
        let shared = Some(first.held).filter(|dtype| is_half(*dtype));
        let shared = shared.filter(|dtype| activations.iter().all(|own| own.held == *dtype));
        let needs_scaling = is_gradient && autocast == Some(DType::F16);
        let is_state = |own: &&Operand<'_>| {
            matches!(own.placement, Placement::Stored(_)) || own.is_parameter()
        };

        match class {
            // A product of weights alone is an edit, a merge or an optimizer's work.
            Class::Product if activations.iter().all(is_state) => {}
            // Nothing could undo the scaling.
            Class::Product if needs_scaling && !is_multilinear(op) => {}
            Class::Product if needs_scaling => {
                treatment.runs_in = autocast;
                let gradients = operands.iter().filter(|own| own.is(Provenance::Gradient));
                treatment.scaled = gradients.map(|own| own.index).collect();
            }
            Class::Product
                if let Some(half) = autocast
                    && is_matmul(op)
                    && !is_gradient =>
            {
                treatment.runs_in = autocast;
                treatment.results = Results::RoundedInBatch(half);
            }
            Class::Product => {
                treatment.runs_in = autocast;
                treatment.results = Results::AsMadeInBatch;
            }
            Class::Exact | Class::Maximum | Class::Relu if shared.is_some() => {
                treatment.runs_in = shared;
                treatment.results = Results::AsMade;
            }
            Class::Layer if kernel.is_some() && shared.is_some() && shared == autocast => {
                treatment.runs_in = shared;
                treatment.results = Results::AsMadeInBatch;
            }
            _ if let Some(half) = autocast
                && !is_gradient
                && may_round(class, op, operands, half) =>
            {
                treatment.results = Results::RoundedInBatch(half);
                // Their statistics are those of the rounded tensor.
                treatment.takes_unrounded = !matches!(class, Class::Centering | Class::Normalizing);
            }
            _ => {}
        }
        treatment
    }
}

impl Operand<'_> {
    /// Provenance is followed only under autocast, and roles not through Burn's optimizers.
    fn is_parameter(&self) -> bool {
        self.is(Provenance::Parameter) || self.role == Role::Weights
    }

    fn is(&self, provenance: Provenance) -> bool {
        self.provenance == provenance
    }
}

/// Whether rounding the result of an op that is no product loses about as little as was lost already.
fn may_round(class: Class, op: &OperationIr, operands: &[Operand<'_>], half: DType) -> bool {
    let first = &operands[0];
    let elements = op.outputs().next().map_or(0, size);
    let is_rounded_factor = |own: &Operand<'_>| {
        let is_broadcast = operands.len() > 1 && size(own.ir) < elements;
        is_half(own.held) && own.provenance.is_rounded() && !is_broadcast
    };
    match class {
        // Small probabilities and large negative scores are beyond its range.
        Class::Centering | Class::Normalizing | Class::Exp if half == DType::F16 => false,
        Class::Relu | Class::Layer => first.provenance.is_rounded(),
        Class::Centering | Class::Normalizing => {
            first.provenance.is_rounded() && operands[1].is(Provenance::Statistic)
        }
        Class::Scaling => operands.iter().any(is_rounded_factor),
        // Any other vector may be far larger than what it is added to.
        Class::Bias => {
            first.is(Provenance::BeforeBias) && is_half(first.held) && operands[1].is_parameter()
        }
        Class::Exp => first.is(Provenance::Centered),
        _ => false,
    }
}

fn provenance(class: Class, op: &OperationIr, operands: &[Operand<'_>]) -> Provenance {
    use Provenance::*;
    let any = |provenance| operands.iter().any(|own| own.is(provenance));
    let all = |provenance| operands.iter().all(|own| own.is(provenance));
    // A gradient may be added to zeros, which a recipe may hide. Added to anything else, it is an update.
    let is_term = |own: &Operand<'_>| {
        own.is(Gradient) || own.is(Zeros) || *own.placement == Placement::Deferred
    };
    let is_sum = matches!(class, Class::Sum | Class::Bias | Class::Centering);
    let is_linear = is_sum || matches!(class, Class::Exact | Class::Scaling | Class::Total);
    let first = operands.first().map_or(Unrounded, |own| own.provenance);
    let keeps_size = |own: &Operand<'_>| op.outputs().all(|output| size(output) == size(own.ir));
    let is_parameter = operands
        .first()
        .is_some_and(|own| own.is_parameter() && keeps_size(own));
    match class {
        Class::Update if is_parameter => Parameter,
        Class::Update => Unrounded,
        Class::Zeros => Zeros,
        Class::Ones => Gradient,
        _ if any(Gradient) && (!is_sum || operands.iter().all(is_term)) => Gradient,
        _ if is_linear && all(Zeros) => Zeros,
        Class::Product => BeforeBias,
        _ if is_parameter => Parameter,
        Class::Exact if operands.len() == 1 && first != Parameter => first,
        _ if !operands.iter().any(|own| own.provenance.is_rounded()) => Unrounded,
        Class::Log => Rounded,
        Class::Maximum | Class::Total => Statistic,
        _ if all(Statistic) => Statistic,
        Class::Centering if any(Statistic) => Centered,
        Class::Normalizing if any(Statistic) => BeforeBias,
        Class::Scaling if matches!(first, Centered | BeforeBias) => BeforeBias,
        _ => Rounded,
    }
}
