//! Sharding rules: how the dimensions of an op's operands correspond.
//!
//! Picture an op as nested loops. Each loop that members could share is a [`Factor`], and a rule
//! lists an op's factors. Rules say what is legal; the planner chooses.

mod factors;
mod notation;
mod table;

use burn_shard_kernels::Kernel;
pub(crate) use burn_shard_kernels::{Combine, Rule};

pub(crate) use factors::Factor;
pub(crate) use table::{MATMUL, is_convolution, lookup, of_kernel};

/// A rule with the details of one call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BoundRule {
    pub name: &'static str,
    pub rule: Rule,
    pub axes: Vec<usize>,
    /// Whether the op's options leave its conditional factors usable: the channels of a convolution
    /// without groups, or the indices of an update that adds.
    pub unrestricted: bool,
}

impl BoundRule {
    /// Binds a rule that names no axes, and whose factors are all usable.
    pub fn new(name: &'static str, rule: Rule) -> Self {
        Self {
            name,
            rule,
            axes: Vec::new(),
            unrestricted: true,
        }
    }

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

/// Every op of Burn's IR as its family, its name and its rule.
pub fn rule_table() -> impl Iterator<Item = (&'static str, &'static str, String)> {
    let ops = table::ROWS
        .iter()
        .flat_map(|(family, rows)| rows.iter().map(move |(name, rule)| (*family, *name, *rule)));
    let kernels = Kernel::rules().map(|(name, rule)| ("Kernel", name, rule));
    ops.chain(kernels)
        .map(|(family, name, rule)| (family, name, rule.to_string()))
}
