//! What the caller asks for. [`Finetune`] has a field for each of the command's flags, and so can
//! contradict itself. It is checked once, into a [`RunRecipe`], through which the run reads it.

mod check;
mod frozen_slice;
mod lr_scale;
mod perturb;
mod recipe;
mod schedule;
mod shard;

use std::path::PathBuf;

pub use frozen_slice::FrozenSlice;
pub use lr_scale::LrScale;
pub use perturb::Method;
pub(crate) use recipe::{EvalRows, Length, Passes, RunRecipe, Tuning};
pub use schedule::Schedule;
pub use shard::Shard;

use crate::{
    Column, Devices, ExportDtype, LongRows, Lora, Offload, Precision, Quantization, RowFormat,
};

/// The settings of a fine-tuning run. [`Finetune::run`] carries it out.
///
/// A step minimises the mean cross-entropy over all the target tokens of its rows, with AdamW and a
/// global clip. Its result does not depend on the devices, the sharding, the micro-batch or packing,
/// beyond rounding. Tensor names and layouts are Hugging Face's.
///
/// ```no_run
/// use std::sync::atomic::AtomicBool;
///
/// use burn_shard_llm::{
///     Devices, Event, Finetune, FrozenSlice, Method, Outcome, Precision, RowFormat, Schedule, Shard,
/// };
///
/// let mut settings = Finetune::new("HuggingFaceTB/SmolLM2-135M-Instruct", "train.jsonl", "runs/first");
/// settings.data_format = Some(RowFormat::Messages);
/// settings.devices = Devices::Cpu(2);
/// settings.shard = Shard::Full;
/// settings.precision = Precision::Bf16;
/// settings.schedule = Schedule::Linear;
/// settings.perturb = Some(Method::Sam);
/// settings.freeze_slices = vec![FrozenSlice::new("model.embed_tokens.weight", 0, 0..100)];
/// settings.resume = true;
///
/// let plan = settings.plan(|_| ())?;
/// println!("{} bytes of state a member; offloading: {:?}", plan.state_bytes, plan.offload);
///
/// let show = |event: Event<'_>| match event {
///     Event::Step(metrics) => println!("step {}: loss {:?}", metrics.step, metrics.loss),
///     Event::Warning(text) => eprintln!("{text}"),
///     _ => {}
/// };
/// if let Outcome::Finished(summary) = settings.run(show)? {
///     println!("the first member's peak was {} bytes", summary.members[0].peak_bytes);
/// }
///
/// // The same run goes on, until another thread or a signal handler sets the flag.
/// settings.epochs = Some(2);
/// settings.run_until(&AtomicBool::new(false), show)?;
/// # Ok::<(), burn_shard_llm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Finetune {
    /// A model's folder or hub id.
    pub model: PathBuf,
    /// The branch, tag or commit of a model on the hub. By default `main`, or at a resume, the commit
    /// that the run began with.
    pub revision: Option<String>,
    /// A file with a chat template to use and export in place of the model's.
    pub chat_template: Option<PathBuf>,
    /// Files of JSON, CSV, Parquet or text, which may be gzipped. They are read one after another.
    pub data: Vec<PathBuf>,
    /// The kind of its rows, if their fields leave that open.
    pub data_format: Option<RowFormat>,
    /// Fields that are in columns of other names.
    pub columns: Vec<Column>,
    /// The folder for the results, which must hold no other run.
    pub out: PathBuf,
    /// Where to train.
    pub devices: Devices,
    /// Whether to make one mesh of the `devices` of every rank that `mpirun` or `srun` has started. Only
    /// rank 0 then returns. It needs the `mpi` feature.
    pub mpi: bool,
    /// With `mpi`, whether to use [hybrid sharding](burn_shard::Mesh::with_hybrid_sharding).
    pub hybrid: bool,
    /// What is in slices.
    pub shard: Shard,
    /// The dtype of the passes. Trained weights and moments are `f32` in any case.
    pub precision: Precision,
    /// Where the weights, gradients and moments go that do not stay on the members. No result changes.
    pub offload: Option<Offload>,
    /// The most bytes of tensors on all members together. With `offload` and without a limit, no
    /// state stays.
    pub memory_limit: Option<u64>,
    /// Whether the backward pass runs each block again, in place of keeping its activations.
    pub recompute: bool,
    /// The number of steps, in all. The rows wrap round.
    pub steps: Option<usize>,
    /// The number of passes over the data, in place of `steps`. With neither, there is one.
    pub epochs: Option<usize>,
    /// Rows a step, over all members.
    pub batch_size: usize,
    /// Rows a pass, over all members. By default the whole batch, unless that would not fit the
    /// memory of CPU members. The run then chooses this and `recompute`.
    pub micro_batch: Option<usize>,
    /// The most tokens in a row. By default, the model's number of positions.
    pub seq_len: Option<usize>,
    /// What becomes of a longer row.
    pub long_rows: Option<LongRows>,
    /// Whether to train on rows from which the chat template leaves something out. Each conversation is
    /// then rendered once, whole.
    pub allow_dropped: bool,
    /// Whether rows share sequences in place of being padded. They never see each other, so the loss
    /// and the update stay the same.
    pub pack: bool,
    /// The peak learning rate. By default 5e-5, or 2e-4 with LoRA, or 1e-6 with MeZO.
    pub lr: Option<f64>,
    /// Factors on it for some weights. No weight may match two of them.
    pub lr_scales: Vec<LrScale>,
    /// How the learning rate falls after the warm-up.
    pub schedule: Schedule,
    /// Steps of linear warm-up. By default 3% of the steps, or none if the schedule is constant.
    pub warmup: Option<usize>,
    /// The decoupled decay of weights with two or more dimensions.
    pub weight_decay: f64,
    /// The limit of the gradient's global norm, or 0 for none.
    pub clip: f64,
    /// Decides the order of the rows, the adapters' start, and any noise.
    pub seed: u64,
    /// Whether each pass over the data takes a new order, rather than the file's.
    pub shuffle: bool,
    /// Regular expressions. A weight is frozen if one is found in any of its names.
    pub freeze: Vec<String>,
    /// Parts of weights to freeze.
    pub freeze_slices: Vec<FrozenSlice>,
    /// Tokens to [add](crate::Pretrained::with_added_tokens) to the model. With LoRA, their rows of the
    /// embedding and the output layer are trained beside the adapters.
    pub add_tokens: Vec<String>,
    /// Adapters to train in place of the model.
    pub lora: Option<Lora>,
    /// In place of `lora`, the folder of an adapter from PEFT or from a run, to go on training.
    pub adapter: Option<PathBuf>,
    /// With either, whether to hold the linear layers in the blocks in fewer bits. The exported model
    /// then has those layers as they were trained with, expanded again. By default, as `adapter` was trained.
    pub quantize: Option<Quantization>,
    /// A perturbation for each step.
    pub perturb: Option<Method>,
    /// A regular expression for the weights that it moves. By default, FGM and PGD move the input
    /// embedding and the others everything.
    pub perturb_params: Option<String>,
    /// Its size. By default, the method's own. FGM and PGD halve theirs whenever it would raise the loss
    /// by half.
    pub perturb_eps: Option<f64>,
    /// The length of a step of PGD or FreeLB.
    pub perturb_alpha: Option<f64>,
    /// The number of those steps.
    pub perturb_steps: Option<usize>,
    /// The size of FreeLB's random start.
    pub perturb_init: Option<f64>,
    /// Data to evaluate before the first step and after the last.
    pub eval_data: Vec<PathBuf>,
    /// In place of those files, the share of the rows of `data` to hold out. The seed decides which,
    /// and copies of a row stay together.
    pub eval_fraction: Option<f64>,
    /// Steps between further evaluations.
    pub eval_every: Option<usize>,
    /// Whether to export the step with the lowest evaluation loss, and not the last.
    pub keep_best: bool,
    /// The dtype of the exported model.
    pub export_dtype: ExportDtype,
    /// Steps between checkpoints. With this or with `resume`, the last step is saved too.
    pub save_every: Option<usize>,
    /// The most minutes without a checkpoint, or 0 for no limit. Only the latest checkpoint that is made
    /// for this reason is kept.
    pub save_minutes: f64,
    /// How many checkpoints to keep. By default, all.
    pub keep: Option<usize>,
    /// Whether to go on from the latest intact checkpoint in `out`, if there is one.
    pub resume: bool,
    /// Whether to go on even if the data has other tokens than the run has had so far.
    pub allow_changed_data: bool,
    /// Whether to [profile](burn_shard::Mesh::set_profiling) the last step. It needs a mesh.
    pub profile: bool,
}

impl Finetune {
    /// The default settings, whose fields can then be changed.
    pub fn new(
        model: impl Into<PathBuf>,
        data: impl Into<PathBuf>,
        out: impl Into<PathBuf>,
    ) -> Self {
        Self {
            model: model.into(),
            revision: None,
            chat_template: None,
            data: vec![data.into()],
            data_format: None,
            columns: Vec::new(),
            out: out.into(),
            devices: Devices::Cpu(1),
            mpi: false,
            hybrid: false,
            shard: Shard::Full,
            precision: Precision::F32,
            offload: None,
            memory_limit: None,
            recompute: false,
            steps: None,
            epochs: None,
            batch_size: 8,
            micro_batch: None,
            seq_len: None,
            long_rows: None,
            allow_dropped: false,
            pack: false,
            lr: None,
            lr_scales: Vec::new(),
            schedule: Schedule::Cosine,
            warmup: None,
            weight_decay: 0.0,
            clip: 1.0,
            seed: 0,
            shuffle: true,
            freeze: Vec::new(),
            freeze_slices: Vec::new(),
            add_tokens: Vec::new(),
            lora: None,
            adapter: None,
            quantize: None,
            perturb: None,
            perturb_params: None,
            perturb_eps: None,
            perturb_alpha: None,
            perturb_steps: None,
            perturb_init: None,
            eval_data: Vec::new(),
            eval_fraction: None,
            eval_every: None,
            keep_best: false,
            export_dtype: ExportDtype::F32,
            save_every: None,
            save_minutes: 10.0,
            keep: None,
            resume: false,
            allow_changed_data: false,
            profile: false,
        }
    }
}
