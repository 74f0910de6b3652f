use std::path::PathBuf;

use burn_shard_llm::{ExportDtype, Finetune, FrozenSlice, Lora, LrScale, Method, Schedule, Shard};
use clap::Args;

use super::{BatchArgs, DataArgs, DeviceArgs, ModelArgs, apply, choice, defaults, path, trimmed};

#[derive(Args)]
pub struct FinetuneArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    data: DataArgs,
    #[command(flatten)]
    devices: DeviceArgs,
    #[command(flatten)]
    batch: BatchArgs,
    /// The folder for the metrics, the checkpoints and the model
    #[arg(long, value_name = "DIR", value_parser = path())]
    out: PathBuf,
    /// Check everything, say what would be trained and in how much memory, and stop
    #[arg(long)]
    pub dry_run: bool,
    /// Add these tokens to the tokenizer, with rows that start at the mean of the old ones
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    add_tokens: Vec<String>,
    /// Print where the last step's time and memory went
    #[arg(long, help_heading = "Profiling")]
    profile: bool,
    /// Like --profile, and write that step as a trace for Perfetto
    #[arg(long, value_name = "FILE", help_heading = "Profiling", value_parser = path())]
    pub trace: Option<PathBuf>,

    /// full shards weights, gradients and moments; optimizer keeps the weights whole
    #[arg(long, value_name = "WHAT", default_value_t = defaults().shard, help_heading = "Devices", value_parser = choice::<Shard>)]
    shard: Shard,
    /// Run each block again in the backward pass, in place of keeping its activations
    #[arg(long, help_heading = "Devices")]
    recompute: bool,

    /// The number of steps in all; the rows wrap round
    #[arg(
        long,
        value_name = "N",
        conflicts_with = "epochs",
        help_heading = "Length"
    )]
    steps: Option<usize>,
    /// The number of passes over the data [default: 1]
    #[arg(long, value_name = "N", help_heading = "Length")]
    epochs: Option<usize>,
    /// Rows a pass, over all members; fewer take less memory [default: the batch size, or as many as fit]
    #[arg(long, value_name = "ROWS", help_heading = "Length")]
    micro_batch: Option<usize>,

    /// AdamW's peak learning rate [default: 5e-5; 2e-4 with LoRA; 1e-6 with MeZO]
    #[arg(long, help_heading = "Optimizer")]
    lr: Option<f64>,
    /// Multiply the learning rate of the weights whose name contains this; repeatable
    #[arg(long, value_name = "REGEX=FACTOR", help_heading = "Optimizer")]
    lr_scale: Vec<LrScale>,
    /// How the rate falls after the warm-up: constant, linear or cosine
    #[arg(long, default_value_t = defaults().schedule, help_heading = "Optimizer", value_parser = choice::<Schedule>)]
    schedule: Schedule,
    /// Steps of linear warm-up [default: 3% of the steps, or 0 when constant]
    #[arg(long, value_name = "STEPS", help_heading = "Optimizer")]
    warmup: Option<usize>,
    /// Decoupled decay of weights with two or more dimensions
    #[arg(long, value_name = "DECAY", default_value_t = defaults().weight_decay, help_heading = "Optimizer")]
    weight_decay: f64,
    /// The limit of the gradient's global norm; 0 for none
    #[arg(long, value_name = "NORM", default_value_t = defaults().clip, help_heading = "Optimizer")]
    clip: f64,

    /// Decides the order of the rows, the adapters' start, and any noise
    #[arg(long, default_value_t = defaults().seed, help_heading = "Order")]
    seed: u64,
    /// Take the rows in file order
    #[arg(long, help_heading = "Order")]
    no_shuffle: bool,

    /// Freeze the weights whose Hugging Face name contains this; repeatable
    #[arg(long, value_name = "REGEX", help_heading = "Freezing")]
    freeze: Vec<String>,
    /// Freeze indices of one dimension of a weight, up to but without END; repeatable
    #[arg(long, value_name = "NAME:DIM:START..END", help_heading = "Freezing")]
    freeze_slice: Vec<FrozenSlice>,
    /// Freeze the model, and train LoRA adapters of this rank
    #[arg(long, value_name = "RANK", help_heading = "Freezing")]
    lora_rank: Option<usize>,
    /// The adapters are scaled by this over the rank [default: twice the rank]
    #[arg(long, value_name = "ALPHA", help_heading = "Freezing")]
    lora_alpha: Option<f64>,
    /// The layers to adapt, such as q_proj,v_proj [default: every linear layer in the blocks]
    #[arg(
        long,
        value_name = "NAMES",
        value_delimiter = ',',
        help_heading = "Freezing"
    )]
    lora_targets: Vec<String>,

    /// fgm, pgd, awp, sam, asam, freelb or mezo
    #[arg(long, value_name = "METHOD", help_heading = "Perturbation", value_parser = choice::<Method>)]
    perturb: Option<Method>,
    /// The weights to move [default: the input embedding for fgm and pgd, otherwise all]
    #[arg(long, value_name = "REGEX", help_heading = "Perturbation")]
    perturb_params: Option<String>,
    /// The size of the move [default: fgm and pgd 1, halved while it raises the loss by half; awp 0.01, sam 0.05, asam 0.5, freelb 0.7, mezo 0.001]
    #[arg(long, value_name = "EPS", help_heading = "Perturbation")]
    perturb_eps: Option<f64>,
    /// The length of each inner step [default: pgd 0.3 of the default size, freelb 0.2]
    #[arg(long, value_name = "ALPHA", help_heading = "Perturbation")]
    perturb_alpha: Option<f64>,
    /// The number of inner steps of pgd and freelb [default: 3]
    #[arg(long, value_name = "N", help_heading = "Perturbation")]
    perturb_steps: Option<usize>,
    /// The size of freelb's random start [default: 0.32]
    #[arg(long, value_name = "SIZE", help_heading = "Perturbation")]
    perturb_init: Option<f64>,

    /// Data to evaluate before the first step and after the last; repeatable
    #[arg(long, value_name = "FILE", num_args = 1.., help_heading = "Evaluation", value_parser = path())]
    eval_data: Vec<PathBuf>,
    /// In place of --eval-data, hold this share of the rows of --data out, such as 0.05
    #[arg(long, value_name = "F", help_heading = "Evaluation")]
    eval_fraction: Option<f64>,
    /// Evaluate every N steps too
    #[arg(long, value_name = "N", help_heading = "Evaluation")]
    eval_every: Option<usize>,
    /// Export the evaluated step with the lowest loss, and not the last
    #[arg(long, help_heading = "Evaluation")]
    keep_best: bool,

    /// Save a checkpoint every N steps and at the end; Ctrl-C, SIGTERM, SIGHUP and SIGUSR1 always save one
    #[arg(long, value_name = "N", help_heading = "Saving")]
    save_every: Option<usize>,
    /// Save at least this often, and keep the latest of these saves; 0 for never
    #[arg(long, value_name = "M", default_value_t = defaults().save_minutes, help_heading = "Saving")]
    save_minutes: f64,
    /// Keep only the last K checkpoints [default: all]
    #[arg(long, value_name = "K", help_heading = "Saving")]
    keep: Option<usize>,
    /// Go on from the latest intact checkpoint in --out, or else from the start
    #[arg(long, help_heading = "Saving")]
    resume: bool,
    /// Resume even if the data has other tokens than the run has had so far
    #[arg(long, help_heading = "Saving")]
    allow_changed_data: bool,
    /// The dtype of the exported model: f32, bf16 or f16
    #[arg(
        long,
        value_name = "DTYPE",
        default_value = "f32",
        help_heading = "Saving"
    )]
    export_dtype: ExportDtype,
}

impl FinetuneArgs {
    pub fn into_settings(self) -> Result<Finetune, String> {
        // clap's `requires` would overlook a rank from the config file.
        let has_lora_options = self.lora_alpha.is_some() || !self.lora_targets.is_empty();
        if has_lora_options && self.lora_rank.is_none() {
            return Err("--lora-alpha and --lora-targets do nothing without --lora-rank".into());
        }
        let mut settings = Finetune::new(self.model.model, "", self.out);
        apply!(settings, model: self.model);
        apply!(settings, devices: self.devices);
        apply!(settings, data: self.data);
        apply!(settings, batch: self.batch);
        settings.shard = self.shard;
        settings.recompute = self.recompute;
        settings.steps = self.steps;
        settings.epochs = self.epochs;
        settings.micro_batch = self.micro_batch;
        settings.seed = self.seed;
        settings.freeze = self.freeze;
        settings.lr = self.lr;
        settings.schedule = self.schedule;
        settings.warmup = self.warmup;
        settings.weight_decay = self.weight_decay;
        settings.clip = self.clip;
        settings.perturb = self.perturb;
        settings.perturb_params = self.perturb_params;
        settings.perturb_eps = self.perturb_eps;
        settings.perturb_alpha = self.perturb_alpha;
        settings.perturb_steps = self.perturb_steps;
        settings.perturb_init = self.perturb_init;
        settings.eval_data = self.eval_data;
        settings.eval_fraction = self.eval_fraction;
        settings.eval_every = self.eval_every;
        settings.keep_best = self.keep_best;
        settings.save_every = self.save_every;
        settings.save_minutes = self.save_minutes;
        settings.keep = self.keep;
        settings.resume = self.resume;
        settings.allow_changed_data = self.allow_changed_data;
        settings.export_dtype = self.export_dtype;
        settings.shuffle = !self.no_shuffle;
        settings.profile = self.profile || self.trace.is_some();
        settings.lr_scales = self.lr_scale;
        settings.add_tokens = trimmed(&self.add_tokens);
        settings.freeze_slices = self.freeze_slice;
        settings.lora = self.lora_rank.map(|rank| {
            let mut lora = Lora::new(rank);
            lora.alpha = self.lora_alpha.unwrap_or(lora.alpha);
            lora.targets = trimmed(&self.lora_targets);
            lora
        });
        Ok(settings)
    }
}
