use burn::prelude::*;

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

/// Keeps the rows of a sequence apart. Its tensors are shaped like the ids.
#[derive(Clone, Debug)]
pub(crate) struct Packing {
    /// Each token's position in its row.
    pub positions: Tensor<2, Int>,
    /// Where that row begins in the sequence, in `f32`.
    pub starts: Tensor<2>,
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
