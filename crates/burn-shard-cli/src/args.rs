use std::path::PathBuf;

use burn_shard_llm::{
    Devices, Evaluate, Finetune, FrozenSlice, Generate, Lora, LrScale, Method, Offload, Precision,
    RowFormat, Schedule, Shard,
};
use bytesize::ByteSize;
use clap::{
    Args, Parser, Subcommand,
    builder::{PathBufValueParser, TypedValueParser},
};

/// Sharded fine-tuning of language models on Burn
#[derive(Parser)]
#[command(name = "burn-shard", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Train a model, then write it as a Hugging Face folder in fp32
    #[command(args_override_self = true, allow_negative_numbers = true)]
    Finetune(Box<FinetuneArgs>),
    /// Print a model's loss and perplexity on a data file, as JSON
    #[command(args_override_self = true)]
    Eval(EvalArgs),
    /// Stream a model's reply to a prompt
    #[command(args_override_self = true, allow_negative_numbers = true)]
    Generate(GenerateArgs),
    /// List the tensors of a checkpoint or a model
    Inspect {
        /// A step-N folder, a run's folder, a model's folder or a safetensors file
        path: PathBuf,
        /// Print JSON in place of a table
        #[arg(long)]
        json: bool,
    },
    /// Check every file of a checkpoint against its manifest
    Verify {
        /// A step-N folder, or a run's folder for its latest
        checkpoint: PathBuf,
    },
    /// Write a checkpoint's weights as plain safetensors, without a device
    Consolidate(ConsolidateArgs),
}

#[derive(Args)]
struct ModelArgs {
    /// A Llama, SmolLM2, Mistral, Qwen2, Qwen3 or GPT-2 model: its folder or its hub id
    #[arg(long, value_name = "ID|DIR")]
    model: PathBuf,
    /// The branch, tag or commit of a model on the hub [default: main]
    #[arg(long, value_name = "NAME")]
    revision: Option<String>,
    /// A TOML file of flags, such as `batch-size = 4`; those given here override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// cpu:N for N members; cuda:0,1 or wgpu:0,0 by index, which may repeat; plain for no mesh
    #[arg(long, default_value_t = defaults().devices, help_heading = "Devices")]
    devices: Devices,
    /// Under mpirun or srun: one mesh of every rank's --devices, which rank 0 leads
    #[arg(long, help_heading = "Devices")]
    mpi: bool,
    /// With --mpi, for slow links: shard weights within each host, and replicate them between hosts
    #[arg(long, help_heading = "Devices")]
    hybrid: bool,
    /// Compute in f32 or bf16; weights stay f32
    #[arg(long, value_name = "DTYPE", default_value_t = defaults().precision, help_heading = "Devices")]
    precision: Precision,
    /// Keep weights, gradients and moments in host memory, or in a file in this folder
    #[arg(long, value_name = "host|DIR", value_parser = PathBufValueParser::new().try_map(parse_offload), help_heading = "Devices")]
    offload: Option<Offload>,
    /// The most that all members may hold, such as 1.5GiB [default: with --offload, no state stays]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "Devices")]
    memory_limit: Option<u64>,
}

#[derive(Args)]
struct DataArgs {
    /// Texts, prompts and completions, Alpaca, ShareGPT, messages or token ids, in JSONL, JSON, CSV,
    /// Parquet or plain text, which may be gzipped; repeatable
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    data: Vec<PathBuf>,
    /// For rows with the fields of several: text, completion, alpaca, sharegpt, messages or tokens
    #[arg(long, value_name = "FORMAT")]
    data_format: Option<RowFormat>,
    /// Rows a step, over all members
    #[arg(long, value_name = "ROWS", default_value_t = defaults().batch_size, help_heading = "Length")]
    batch_size: usize,
    /// Cut longer rows to this length [default: the model's number of positions]
    #[arg(long, value_name = "TOKENS", help_heading = "Length")]
    seq_len: Option<usize>,
    /// Put several rows into one sequence in place of padding them; they never see each other
    #[arg(long, help_heading = "Length")]
    pack: bool,
}

#[derive(Args)]
pub struct FinetuneArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    data: DataArgs,
    /// The folder for the metrics, the checkpoints and the model
    #[arg(long, value_name = "DIR")]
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
    #[arg(long, value_name = "FILE", help_heading = "Profiling")]
    pub trace: Option<PathBuf>,

    /// full shards weights, gradients and moments; optimizer keeps the weights whole
    #[arg(long, value_name = "WHAT", default_value_t = defaults().shard, help_heading = "Devices")]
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
    /// Rows a pass, over all members; fewer take less memory [default: the batch size]
    #[arg(long, value_name = "ROWS", help_heading = "Length")]
    micro_batch: Option<usize>,

    /// AdamW's peak learning rate [default: 5e-5; 2e-4 with LoRA; 1e-6 with MeZO]
    #[arg(long, help_heading = "Optimizer")]
    lr: Option<f64>,
    /// Multiply the learning rate of the weights whose name contains this; repeatable
    #[arg(long, value_name = "REGEX=FACTOR", help_heading = "Optimizer")]
    lr_scale: Vec<LrScale>,
    /// How the rate falls after the warm-up: constant, linear or cosine
    #[arg(long, default_value_t = defaults().schedule, help_heading = "Optimizer")]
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
    #[arg(
        long,
        value_name = "ALPHA",
        requires = "lora_rank",
        help_heading = "Freezing"
    )]
    lora_alpha: Option<f64>,
    /// The layers to adapt, such as q_proj,v_proj [default: every linear layer in the blocks]
    #[arg(
        long,
        value_name = "NAMES",
        value_delimiter = ',',
        requires = "lora_rank",
        help_heading = "Freezing"
    )]
    lora_targets: Vec<String>,

    /// fgm, pgd, awp, sam, asam, freelb or mezo
    #[arg(long, value_name = "METHOD", help_heading = "Perturbation")]
    perturb: Option<Method>,
    /// The weights to move [default: the input embedding for fgm and pgd, otherwise all]
    #[arg(long, value_name = "REGEX", help_heading = "Perturbation")]
    perturb_params: Option<String>,
    /// The size of the move [default: fgm and pgd 1, awp 0.01, sam 0.05, asam 0.5, freelb 0.7, mezo 0.001]
    #[arg(long, value_name = "EPS", help_heading = "Perturbation")]
    perturb_eps: Option<f64>,
    /// The length of each inner step [default: pgd 0.3, freelb 0.2]
    #[arg(long, value_name = "ALPHA", help_heading = "Perturbation")]
    perturb_alpha: Option<f64>,
    /// The number of inner steps of pgd and freelb [default: 3]
    #[arg(long, value_name = "N", help_heading = "Perturbation")]
    perturb_steps: Option<usize>,
    /// The size of freelb's random start [default: 0.32]
    #[arg(long, value_name = "SIZE", help_heading = "Perturbation")]
    perturb_init: Option<f64>,

    /// Data to evaluate before the first step and after the last; repeatable
    #[arg(long, value_name = "FILE", num_args = 1.., help_heading = "Evaluation")]
    eval_data: Vec<PathBuf>,
    /// Evaluate every N steps too
    #[arg(long, value_name = "N", help_heading = "Evaluation")]
    eval_every: Option<usize>,

    /// Save a checkpoint every N steps and at the end; Ctrl-C, SIGTERM, SIGHUP and SIGUSR1 always save one
    #[arg(long, value_name = "N", help_heading = "Saving")]
    save_every: Option<usize>,
    /// Keep only the last K checkpoints [default: all]
    #[arg(long, value_name = "K", help_heading = "Saving")]
    keep: Option<usize>,
    /// Go on from the latest intact checkpoint in --out, or else from the start
    #[arg(long, help_heading = "Saving")]
    resume: bool,
}

#[derive(Args)]
pub struct EvalArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    data: DataArgs,
}

#[derive(Args)]
pub struct GenerateArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// The user's message, or for a model without a chat template, a text to continue
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// A system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens to add
    #[arg(long, value_name = "N", alias = "max-new-tokens", default_value_t = reply().max_tokens, help_heading = "Sampling")]
    max_tokens: usize,
    /// 0 takes the likeliest token each time
    #[arg(long, value_name = "T", default_value_t = reply().temperature, help_heading = "Sampling")]
    temperature: f64,
    /// Draw only from the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", default_value_t = reply().top_p, help_heading = "Sampling")]
    top_p: f64,
    /// Decides the draws
    #[arg(long, default_value_t = reply().seed, help_heading = "Sampling")]
    seed: u64,
}

#[derive(Args)]
pub struct ConsolidateArgs {
    /// A step-N folder, or a run's folder for its latest
    pub checkpoint: PathBuf,
    /// A new folder; for a finetune checkpoint, it becomes a Hugging Face folder
    pub out: PathBuf,
    /// Of a checkpoint with several parts, the one to write
    #[arg(long, value_name = "NAME")]
    pub part: Option<String>,
    /// f32, bf16 or f16; integers stay integers
    #[arg(long, default_value = "f32")]
    pub dtype: burn_shard_format::Precision,
    /// Write several files of at most this size, such as 5GB, with an index [default: one file]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_shard_size: Option<u64>,
}

fn defaults() -> Finetune {
    Finetune::new("", "", "")
}

fn reply() -> Generate {
    Generate::new("", "")
}

/// Moves fields of the arguments to the fields of the settings that have the same names.
macro_rules! copy {
    ($settings:ident <- $args:expr; $($field:ident),+) => {
        $($settings.$field = $args.$field;)+
    };
}

impl FinetuneArgs {
    pub fn into_settings(mut self) -> Finetune {
        let mut settings = Finetune::new(self.model.model, self.data.data.remove(0), self.out);
        settings.more_data = self.data.data;
        let mut eval_data = self.eval_data.into_iter();
        settings.eval_data = eval_data.next();
        settings.more_eval_data = eval_data.collect();
        copy!(settings <- self.model; revision, devices, mpi, hybrid, precision, offload, memory_limit);
        copy!(settings <- self.data; data_format, batch_size, seq_len, pack);
        copy!(settings <- self; shard, recompute, steps, epochs, micro_batch, seed, freeze);
        copy!(settings <- self; lr, schedule, warmup, weight_decay, clip);
        copy!(settings <- self; perturb, perturb_params, perturb_eps, perturb_alpha, perturb_steps);
        copy!(settings <- self; perturb_init, eval_every, save_every, keep, resume);
        settings.shuffle = !self.no_shuffle;
        settings.profile = self.profile || self.trace.is_some();
        settings.lr_scales = self.lr_scale;
        let tokens = self.add_tokens.iter();
        settings.add_tokens = tokens.map(|token| token.trim().to_owned()).collect();
        settings.freeze_slices = self.freeze_slice;
        settings.lora = self.lora_rank.map(|rank| {
            let mut lora = Lora::new(rank);
            lora.alpha = self.lora_alpha.unwrap_or(lora.alpha);
            lora.targets = self
                .lora_targets
                .iter()
                .map(|target| target.trim().to_owned())
                .collect();
            lora
        });
        settings
    }
}

impl EvalArgs {
    pub fn into_settings(mut self) -> Evaluate {
        let mut settings = Evaluate::new(self.model.model, self.data.data.remove(0));
        settings.more_data = self.data.data;
        copy!(settings <- self.model; revision, devices, mpi, hybrid, precision, offload, memory_limit);
        copy!(settings <- self.data; data_format, batch_size, seq_len, pack);
        settings
    }
}

impl GenerateArgs {
    pub fn into_settings(self) -> Generate {
        let mut settings = Generate::new(self.model.model, self.prompt);
        copy!(settings <- self.model; revision, devices, mpi, hybrid, precision, offload, memory_limit);
        copy!(settings <- self; system, raw, max_tokens, temperature, top_p, seed);
        settings
    }
}

/// A size such as `5GB`, `500 MiB` or `1000`.
fn parse_size(text: &str) -> Result<u64, String> {
    match text.trim().trim_start_matches('+').parse() {
        Ok(ByteSize(bytes @ 1..)) => Ok(bytes),
        _ => Err("write a size such as 5GB or 500MiB".to_owned()),
    }
}

/// Other libraries' names for these places are not taken for folders.
fn parse_offload(path: PathBuf) -> Result<Offload, String> {
    match path.to_string_lossy().trim().to_lowercase().as_str() {
        "host" => Ok(Offload::Host),
        "" | "cpu" | "ram" | "nvme" | "none" | "true" | "false" => Err(
            "write host for the host's memory, or a folder; one of this name needs ./ before it"
                .to_owned(),
        ),
        _ => Ok(Offload::Folder(path)),
    }
}
