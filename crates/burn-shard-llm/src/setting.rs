use std::{fmt, sync::OnceLock};

static SPELLING: OnceLock<fn(Setting) -> String> = OnceLock::new();

/// A field of [`Finetune`](crate::Finetune) or of its siblings, as errors, warnings and model cards
/// name it. It prints as the field's name, unless the program has a [spelling](Setting::spell_with) of
/// its own.
///
/// ```
/// use burn_shard_llm::{Error, Finetune, Setting};
///
/// let mut settings = Finetune::new("model", "train.jsonl", "runs/first");
/// settings.keep_best = true;
/// let error = settings.plan(|_| ()).unwrap_err();
/// assert!(matches!(error, Error::Unused { setting: Setting::KeepBest, .. }));
/// assert_eq!(error.to_string(), "`keep_best` does nothing without `eval_data` or `eval_fraction`");
///
/// Setting::spell_with(|setting| setting.field().to_uppercase());
/// assert_eq!(Setting::KeepBest.to_string(), "KEEP_BEST");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is documented at its field")]
pub enum Setting {
    Adapter,
    AddTokens,
    AllowChangedData,
    AllowDropped,
    BatchSize,
    ChatTemplate,
    Clip,
    Columns,
    Data,
    DataFormat,
    Devices,
    Epochs,
    EvalData,
    EvalEvery,
    EvalFraction,
    ExportDtype,
    Freeze,
    FreezeSlices,
    Hybrid,
    Keep,
    KeepBest,
    LongRows,
    #[strum(serialize = "lora.alpha")]
    LoraAlpha,
    #[strum(serialize = "lora.rank")]
    LoraRank,
    #[strum(serialize = "lora.targets")]
    LoraTargets,
    Lr,
    LrScales,
    MemoryLimit,
    MicroBatch,
    Model,
    Mpi,
    #[strum(serialize = "!shuffle")]
    NoShuffle,
    Offload,
    Perturb,
    PerturbAlpha,
    PerturbEps,
    PerturbInit,
    PerturbParams,
    PerturbSteps,
    Precision,
    Profile,
    Prompt,
    Quantize,
    Raw,
    Recompute,
    Resume,
    Revision,
    SaveEvery,
    SaveMinutes,
    Schedule,
    Seed,
    SeqLen,
    Steps,
    System,
    Temperature,
    TopP,
    Warmup,
    WeightDecay,
}

impl Setting {
    /// Returns the name of its field, such as `batch_size` or `lora.rank`.
    pub fn field(self) -> &'static str {
        self.into()
    }

    /// Has every setting print as the program's users know it, such as by its flag. Only the first call
    /// counts. Like a logger, it holds for the process, because messages also reach the log, other ranks
    /// and model cards, where no caller could amend them.
    pub fn spell_with(spelling: fn(Self) -> String) {
        SPELLING.get_or_init(|| spelling);
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match SPELLING.get() {
            Some(spell) => f.write_str(&spell(*self)),
            None => write!(f, "`{}`", self.field()),
        }
    }
}
