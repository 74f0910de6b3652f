//! A table's weight, for one use.

use burn::{module::Param, prelude::*};
use burn_shard::ops::{self, Weight};

use super::Table;

pub(crate) struct TableWeight(Param<Tensor<2>>);

impl TableWeight {
    pub fn of(table: &Table) -> Self {
        Self(table.weight.clone())
    }

    pub fn embed(self, ids: Tensor<2, Int>) -> Tensor<3> {
        Weight::of(&self.0).embedding(ids)
    }

    pub fn logits(self, hidden: Tensor<2>) -> Tensor<2> {
        match self.0.adapter() {
            // The loss merges it too, so the two agree to the bit.
            Some(_) => ops::project(hidden, self.0.val()),
            None => Weight::of(&self.0).transposed().linear(hidden),
        }
    }

    pub fn cross_entropy(self, hidden: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        Weight::of(&self.0).cross_entropy(hidden, targets)
    }
}
