//! A table's weight, for one use.

use burn::prelude::*;
use burn_shard::{__private::CompactWeight, ops};

use super::Table;

pub(crate) enum TableWeight {
    Plain(Tensor<2>),
    /// It is never widened whole for a lookup or a loss.
    Compact(CompactWeight),
}

impl TableWeight {
    pub fn of(Table { weight }: &Table) -> Self {
        match CompactWeight::of(weight) {
            Some(compact) if weight.adapter().is_none() => Self::Compact(compact),
            _ => Self::Plain(weight.val()),
        }
    }

    pub fn embed(self, ids: Tensor<2, Int>) -> Tensor<3> {
        match self {
            Self::Plain(table) => ops::embedding(table, ids),
            Self::Compact(table) => table.embed(ids),
        }
    }

    pub fn logits(self, hidden: Tensor<2>) -> Tensor<2> {
        match self {
            Self::Plain(head) => ops::project(hidden, head),
            Self::Compact(head) => head.multiply(hidden, true),
        }
    }

    pub fn cross_entropy(self, hidden: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        match self {
            Self::Plain(head) => ops::linear_cross_entropy(hidden, head, targets),
            Self::Compact(head) => head.cross_entropy(hidden, targets),
        }
    }
}
