//! What a run decides where its settings are silent. A resume keeps these, whatever the defaults are by then.

use serde::{Deserialize, Serialize};

use crate::{LongRows, data::HoldOut};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Choices {
    pub long_rows: Option<LongRows>,
    pub allow_dropped: bool,
    pub hold_out: HoldOut,
    /// Whether a perturbation's default size counts as given, and so never shrinks.
    pub has_fixed_eps: bool,
    /// The stop tokens whose rows of the output layer are trained beside the adapters, once that is known.
    pub stop_rows: Option<Vec<u32>>,
    /// If the whole batch did not fit.
    pub passes: Option<Passes>,
}

impl Default for Choices {
    fn default() -> Self {
        Self {
            long_rows: None,
            allow_dropped: false,
            hold_out: HoldOut::Groups,
            has_fixed_eps: false,
            stop_rows: None,
            passes: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Passes {
    pub micro_batch: usize,
    pub recompute: bool,
}
