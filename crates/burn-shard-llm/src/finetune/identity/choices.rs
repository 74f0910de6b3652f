//! What a run decides where its settings are silent. A resume keeps these, whatever the defaults are by then.

use serde::{Deserialize, Serialize};

use crate::{LongRows, data::HoldOut, finetune::settings::Passes};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Choices {
    pub default_lr: DefaultLr,
    /// The share of the steps that the warm-up takes.
    pub warmup_share: f64,
    pub long_rows: Option<LongRows>,
    pub allow_dropped: bool,
    pub hold_out: HoldOut,
    /// Whether a perturbation's default size counts as given, and so never shrinks.
    pub has_fixed_eps: bool,
    /// The stop tokens whose rows of the output layer are trained beside the adapters, once that is known.
    pub stop_rows: Option<Vec<u32>>,
    /// How the batch was divided, if it did not fit whole.
    pub passes: Option<Passes>,
}

impl Default for Choices {
    fn default() -> Self {
        Self {
            default_lr: DefaultLr {
                full: 5e-5,
                adapters: 2e-4,
                mezo: 1e-6,
            },
            warmup_share: 0.03,
            long_rows: None,
            allow_dropped: false,
            hold_out: HoldOut::Groups,
            has_fixed_eps: false,
            stop_rows: None,
            passes: None,
        }
    }
}

/// The peak learning rate of each kind of run, since a resume may change its perturbation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct DefaultLr {
    pub full: f64,
    pub adapters: f64,
    pub mezo: f64,
}
