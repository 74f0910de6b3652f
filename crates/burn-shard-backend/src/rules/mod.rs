//! Sharding rules: how the dimensions of an op's operands correspond.
//!
//! Picture an op as nested loops. Each loop that members could share is a [`Factor`], and a rule
//! lists an op's factors. Rules say what is legal; the planner chooses.

mod factors;
mod notation;
mod table;

use std::fmt;

use burn_shard_kernels::KernelKind;
use serde::{Deserialize, Serialize};

pub(crate) use factors::Factor;
pub(crate) use table::lookup;

/// How the members' partial results make the result, when the shared loop is a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Combine {
    /// For booleans, any.
    Sum,
    /// Weighted by the length of each member's slice.
    Mean,
    Prod,
    /// For booleans, any.
    Max,
    /// For booleans, all.
    Min,
    LogSumExp,
}

/// The rule of a family of ops. Several take the dimensions that the op names, its [`Call::axes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Rule {
    /// Any dimension may be divided. Operands broadcast.
    Pointwise,
    /// Any dimension but the axes.
    Along,
    /// Any dimension, with partial results along the axes.
    Reduce(Combine),
    /// Any dimension. The axes are the order of the output's.
    Permute,
    /// Dimensions that start at the same row-major offset in the input and the output.
    Reshape,
    /// Any dimension but the axis, or the list of indices.
    Select,
    /// Any dimension but the axis, or, when the update is a sum, the list of indices.
    SelectAssign,
    /// The factors are spelled out; see [`notation`].
    Factors(&'static str),
    /// Like `Factors`, for an op that applies a weight or makes a weight's gradient. It is worth
    /// dividing even when no input is split.
    Contraction(&'static str),
    /// Like `Factors`, for the output layer, whose second operand is its weight. That is usually
    /// larger than the batch, so the batch may go to it. The first output is combined as given.
    Head(&'static str, Combine),
    /// Pointwise in the placement of the optimizer state. The first operand is a weight, and
    /// returns to the placement it had.
    Update,
    /// Drawn from a counter, wherever it is needed.
    Random,
    /// Gathers its inputs, runs whole on every member, and is counted.
    Fallback,
    /// Fails, for this reason.
    Refused(&'static str),
}

/// A rule with the details of one call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Call {
    pub name: &'static str,
    pub rule: Rule,
    pub axes: Vec<usize>,
    /// Whether the op's options leave its conditional factors usable: the channels of a convolution
    /// without groups, or the indices of an update that adds.
    pub unrestricted: bool,
}

impl Call {
    pub fn combine(&self, output: usize) -> Combine {
        match self.rule {
            Rule::Reduce(combine) | Rule::Head(_, combine) if output == 0 => combine,
            _ => Combine::Sum,
        }
    }

    /// Whether the op reads nothing of this input but its shape.
    pub fn ignores_values_of(&self, input: usize) -> bool {
        match self.rule {
            Rule::Factors(spec) | Rule::Contraction(spec) => notation::is_shape_only(spec, input),
            _ => false,
        }
    }

    pub fn applies_weight(&self) -> bool {
        matches!(self.rule, Rule::Contraction(_) | Rule::Select)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Factors(spec) => write!(f, "Factors `{spec}`"),
            Self::Contraction(spec) => write!(f, "Contraction `{spec}`"),
            Self::Head(spec, _) => write!(f, "Head `{spec}`"),
            Self::Refused(reason) => write!(f, "Refused: {reason}"),
            other => write!(f, "{other:?}"),
        }
    }
}

/// Every op of Burn's IR as its family, its name and its rule.
pub fn rule_table() -> impl Iterator<Item = (&'static str, &'static str, String)> {
    let ops = table::ROWS
        .iter()
        .flat_map(|(family, rows)| rows.iter().map(move |(name, rule)| (*family, *name, *rule)));
    let kernels = KernelKind::ALL.iter();
    let kernels = kernels.map(|kind| ("Kernel", kind.name(), table::of_kernel(*kind)));
    ops.chain(kernels)
        .map(|(family, name, rule)| (family, name, rule.to_string()))
}
