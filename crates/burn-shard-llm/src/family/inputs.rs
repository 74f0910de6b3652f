use burn::prelude::*;
use burn_shard::ops::PackedRows;

/// What a forward pass takes.
#[derive(Debug)]
pub(crate) struct Inputs {
    /// `[sequences, tokens]`.
    pub ids: Tensor<2, Int>,
    /// Added to the embedded tokens.
    pub offset: Option<Tensor<3>>,
    /// Without it, each sequence is one row.
    pub packing: Option<Packing>,
}

/// Keeps the rows of a sequence apart.
#[derive(Clone, Debug)]
pub(crate) struct Packing {
    /// Each token's position in its row, shaped like the ids.
    pub positions: Tensor<2, Int>,
    pub rows: PackedRows,
    /// The most tokens in a row.
    pub longest: usize,
}

impl From<Tensor<2, Int>> for Inputs {
    fn from(ids: Tensor<2, Int>) -> Self {
        Self {
            ids,
            offset: None,
            packing: None,
        }
    }
}
