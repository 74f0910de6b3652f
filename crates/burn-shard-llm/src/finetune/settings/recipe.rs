//! A run's settings once they are checked. Choices that exclude each other are enums, and an option
//! lives in the variant that reads it. A field means what its namesake in
//! [`Finetune`](super::Finetune) does.

use std::path::{Path, PathBuf};

use super::{FrozenSlice, LrScale, Method, Perturb, Schedule, Shard};
use crate::{
    Column, Devices, ExportDtype, LongRows, Lora, Offload, Precision, Quantization, RowFormat,
    devices::Ranks,
};

pub(crate) struct RunRecipe {
    pub model: PathBuf,
    pub revision: Option<String>,
    pub chat_template: Option<PathBuf>,
    pub out: PathBuf,
    pub seed: u64,
    pub data: Data,
    pub compute: Compute,
    pub batching: Batching,
    pub length: Length,
    pub tuning: Tuning,
    pub freeze: Vec<String>,
    pub freeze_slices: Vec<FrozenSlice>,
    pub update: UpdateRule,
    pub validation: Option<Validation>,
    pub saving: SavePolicy,
}

pub(crate) struct Data {
    pub files: Vec<PathBuf>,
    pub format: Option<RowFormat>,
    pub columns: Vec<Column>,
    pub seq_len: Option<usize>,
    pub long_rows: Option<LongRows>,
    pub allow_dropped: bool,
    pub shuffle: bool,
}

pub(crate) struct Compute {
    pub devices: Devices,
    pub ranks: Ranks,
    pub shard: Shard,
    pub precision: Precision,
    pub offload: Option<Offload>,
    pub memory_limit: Option<u64>,
    pub profile: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Batching {
    pub batch_size: usize,
    pub micro_batch: Option<usize>,
    pub recompute: bool,
    pub pack: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Length {
    Steps(usize),
    Epochs(usize),
}

/// What is trained.
pub(crate) enum Tuning {
    Full {
        add_tokens: Vec<String>,
    },
    Lora {
        lora: Lora,
        add_tokens: Vec<String>,
        quantize: Option<Quantization>,
    },
    Adapter {
        folder: PathBuf,
        quantize: Option<Quantization>,
    },
}

/// How a step changes the weights.
pub(crate) struct UpdateRule {
    pub lr: Option<f64>,
    pub lr_scales: Vec<LrScale>,
    pub schedule: Schedule,
    pub warmup: Option<usize>,
    pub weight_decay: f64,
    pub clip: f64,
    pub perturb: Option<Perturb>,
}

/// The evaluations during a run.
pub(crate) struct Validation {
    pub rows: EvalRows,
    pub every: Option<usize>,
    pub keep_best: bool,
}

pub(crate) enum EvalRows {
    Files(Vec<PathBuf>),
    /// This share of the training data.
    HeldOut(f64),
}

pub(crate) struct SavePolicy {
    pub every: Option<usize>,
    pub minutes: f64,
    pub keep: Option<usize>,
    pub resume: Resume,
    pub export_dtype: ExportDtype,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Resume {
    Never,
    WithSameData,
    WithAnyData,
}

impl RunRecipe {
    pub fn has_adapters(&self) -> bool {
        !matches!(self.tuning, Tuning::Full { .. })
    }

    pub fn keeps_best(&self) -> bool {
        matches!(
            self.validation,
            Some(Validation {
                keep_best: true,
                ..
            })
        )
    }

    pub fn eval_every(&self) -> Option<usize> {
        self.validation.as_ref()?.every
    }

    pub fn eval_fraction(&self) -> Option<f64> {
        match self.validation.as_ref()?.rows {
            EvalRows::HeldOut(fraction) => Some(fraction),
            EvalRows::Files(_) => None,
        }
    }

    pub fn method(&self) -> Option<Method> {
        self.update.perturb.as_ref().map(Perturb::method)
    }
}

impl Batching {
    pub fn rows_per_pass(self) -> usize {
        self.micro_batch
            .map_or(self.batch_size, |rows| rows.min(self.batch_size))
    }
}

impl Tuning {
    pub fn lora(&self) -> Option<&Lora> {
        match self {
            Self::Lora { lora, .. } => Some(lora),
            _ => None,
        }
    }

    pub fn adapter(&self) -> Option<&Path> {
        match self {
            Self::Adapter { folder, .. } => Some(folder),
            _ => None,
        }
    }

    pub fn add_tokens(&self) -> &[String] {
        match self {
            Self::Full { add_tokens } | Self::Lora { add_tokens, .. } => add_tokens,
            Self::Adapter { .. } => &[],
        }
    }
}

impl SavePolicy {
    /// Whether the last step is saved too, and its checkpoint outlasts the export.
    pub fn keeps_checkpoints(&self) -> bool {
        self.every.is_some() || self.resume != Resume::Never
    }
}
