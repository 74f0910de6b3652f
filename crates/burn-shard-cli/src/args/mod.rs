mod finetune;

use std::{path::PathBuf, str::FromStr};

use burn_shard_llm::{
    Column, Devices, Evaluate, Finetune, Generate, LongRows, Offload, Precision, Preview,
    Quantization, RowFormat, Setting,
};
use bytesize::ByteSize;
use clap::{
    Args, Parser, Subcommand,
    builder::{PathBufValueParser, TypedValueParser},
};
use strum::VariantNames;

pub use finetune::FinetuneArgs;

/// Sharded fine-tuning of language models on Burn
#[derive(Parser)]
#[command(name = "burn-shard", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Train a model, then write it as a Hugging Face folder
    #[command(args_override_self = true, allow_negative_numbers = true)]
    Finetune(Box<FinetuneArgs>),
    /// Print a model's loss and perplexity on a data file, as JSON
    #[command(args_override_self = true)]
    Eval(EvalArgs),
    /// Stream a model's reply to a prompt
    #[command(args_override_self = true, allow_negative_numbers = true)]
    Generate(GenerateArgs),
    /// Show rows as the model will see them, with the trained tokens marked
    #[command(args_override_self = true)]
    Preview(PreviewArgs),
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
    /// A Llama, SmolLM2, Mistral, Qwen2, Qwen3, Gemma 3 or GPT-2 model: its folder or its hub id
    #[arg(long, value_name = "ID|DIR", value_parser = path())]
    model: PathBuf,
    /// The branch, tag or commit of a model on the hub [default: main]
    #[arg(long, value_name = "NAME")]
    revision: Option<String>,
    /// A LoRA adapter from PEFT or from a run; finetune goes on training it
    #[arg(long, value_name = "DIR", value_parser = path())]
    adapter: Option<PathBuf>,
    /// A Jinja template to use in place of the model's; finetune exports it too
    #[arg(long, value_name = "FILE", value_parser = path())]
    chat_template: Option<PathBuf>,
    /// A TOML file of flags, such as `batch-size = 4`; those given here override it
    #[arg(long, value_name = "FILE", value_parser = path())]
    config: Option<PathBuf>,
}

#[derive(Args)]
struct DeviceArgs {
    /// cpu:N for N members; cuda:0,1 or wgpu:0,0 by index, which may repeat; plain for no mesh
    #[arg(long, default_value_t = defaults().devices, help_heading = "Devices")]
    devices: Devices,
    /// Under mpirun or srun: one mesh of every rank's --devices, which rank 0 leads
    #[arg(long, help_heading = "Devices")]
    mpi: bool,
    /// With --mpi, for slow links: shard weights within each host, and replicate them between hosts
    #[arg(long, help_heading = "Devices")]
    hybrid: bool,
    /// Compute in f32 or bf16; trained weights stay f32
    #[arg(long, value_name = "DTYPE", default_value_t = defaults().precision, help_heading = "Devices", value_parser = choice::<Precision>)]
    precision: Precision,
    /// nf4 holds the frozen linear layers in 4 bits, as QLoRA does; none does not [default: as --adapter was trained]
    #[arg(long, value_name = "FORMAT", help_heading = "Devices", value_parser = choice::<Quantization>)]
    quantize: Option<Quantization>,
    /// Keep weights, gradients and moments in host memory, or in a file in this folder
    #[arg(long, value_name = "host|DIR", value_parser = path().try_map(parse_offload), help_heading = "Devices")]
    offload: Option<Offload>,
    /// The most that all members may hold, such as 1.5GiB [default: with --offload, no state stays]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "Devices")]
    memory_limit: Option<u64>,
}

#[derive(Args)]
struct DataArgs {
    /// Texts, prompts and completions, Alpaca, ShareGPT, messages or token ids, in JSONL, JSON, CSV,
    /// Parquet or plain text, which may be gzipped; repeatable
    #[arg(long, value_name = "FILE", required = true, num_args = 1.., value_parser = path())]
    data: Vec<PathBuf>,
    /// For rows with the fields of several: text, completion, alpaca, sharegpt, messages or tokens
    #[arg(long, value_name = "FORMAT", value_parser = choice::<RowFormat>)]
    data_format: Option<RowFormat>,
    /// Read a field from a column of another name, such as prompt=question; repeatable
    #[arg(long = "column", value_name = "FIELD=NAME")]
    columns: Vec<Column>,
    /// The most tokens in a row [default: the model's number of positions]
    #[arg(long, value_name = "TOKENS", help_heading = "Length")]
    seq_len: Option<usize>,
    /// split, truncate, drop or refuse a longer row [default: split a text; truncate others if --seq-len is given, else refuse]
    #[arg(long, value_name = "WHAT", help_heading = "Length", value_parser = choice::<LongRows>)]
    long_rows: Option<LongRows>,
    /// Accept rows from which the chat template leaves something out, and render each once, whole
    #[arg(long)]
    allow_dropped: bool,
}

#[derive(Args)]
struct BatchArgs {
    /// Rows a step, over all members
    #[arg(long, value_name = "ROWS", default_value_t = defaults().batch_size, help_heading = "Length")]
    batch_size: usize,
    /// Put several rows into one sequence in place of padding them; they never see each other
    #[arg(long, help_heading = "Length")]
    pack: bool,
}

#[derive(Args)]
pub struct EvalArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    data: DataArgs,
    #[command(flatten)]
    devices: DeviceArgs,
    #[command(flatten)]
    batch: BatchArgs,
}

#[derive(Args)]
pub struct PreviewArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    data: DataArgs,
    /// Add these tokens to the tokenizer first
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    add_tokens: Vec<String>,
    /// How many rows to show; all are counted [default: 3, or with --json, all]
    #[arg(long, value_name = "N")]
    pub rows: Option<usize>,
    /// Print a line of input_ids and labels for each row
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct GenerateArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    devices: DeviceArgs,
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

/// Gives a command's settings a group of shared flags. This is a macro because the settings are of
/// unrelated types, which only have fields of the same names.
macro_rules! apply {
    ($settings:ident, model: $args:expr) => {
        $settings.revision = $args.revision;
        $settings.adapter = $args.adapter;
        $settings.chat_template = $args.chat_template;
    };
    ($settings:ident, devices: $args:expr) => {
        $settings.devices = $args.devices;
        $settings.mpi = $args.mpi;
        $settings.hybrid = $args.hybrid;
        $settings.precision = $args.precision;
        $settings.quantize = $args.quantize;
        $settings.offload = $args.offload;
        $settings.memory_limit = $args.memory_limit;
    };
    ($settings:ident, data: $args:expr) => {
        $settings.data = $args.data;
        $settings.data_format = $args.data_format;
        $settings.columns = $args.columns;
        $settings.seq_len = $args.seq_len;
        $settings.long_rows = $args.long_rows;
        $settings.allow_dropped = $args.allow_dropped;
    };
    ($settings:ident, batch: $args:expr) => {
        $settings.batch_size = $args.batch_size;
        $settings.pack = $args.pack;
    };
}
use apply;

fn defaults() -> Finetune {
    Finetune::new("", "", "")
}

fn reply() -> Generate {
    Generate::new("", "")
}

impl EvalArgs {
    pub fn into_settings(self) -> Evaluate {
        let mut settings = Evaluate::new(self.model.model, "");
        apply!(settings, model: self.model);
        apply!(settings, devices: self.devices);
        apply!(settings, data: self.data);
        apply!(settings, batch: self.batch);
        settings
    }
}

impl PreviewArgs {
    pub fn into_settings(self) -> Preview {
        let mut settings = Preview::new(self.model.model, "");
        apply!(settings, model: self.model);
        apply!(settings, data: self.data);
        settings.add_tokens = trimmed(&self.add_tokens);
        settings
    }
}

impl GenerateArgs {
    pub fn into_settings(self) -> Generate {
        let mut settings = Generate::new(self.model.model, self.prompt);
        apply!(settings, model: self.model);
        apply!(settings, devices: self.devices);
        settings.system = self.system;
        settings.raw = self.raw;
        settings.max_tokens = self.max_tokens;
        settings.temperature = self.temperature;
        settings.top_p = self.top_p;
        settings.seed = self.seed;
        settings
    }
}

/// Returns the flag that gives a setting.
pub fn flag(setting: Setting) -> String {
    let name = match setting {
        Setting::Columns => "column",
        Setting::FreezeSlices => "freeze-slice",
        Setting::LrScales => "lr-scale",
        Setting::NoShuffle => "no-shuffle",
        _ => setting.field(),
    };
    format!("--{}", name.replace(['_', '.'], "-"))
}

/// Parses the name of a variant, and lists them all if it is none.
fn choice<T: FromStr + VariantNames>(text: &str) -> Result<T, String> {
    let refuse = |_| format!("`{text}` is not one of {}", T::VARIANTS.join(", "));
    text.trim().parse().map_err(refuse)
}

/// Parses a path, and expands a leading `~`. No shell does that in a config file, or after `--flag=`.
fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| {
        let Some(text) = path.to_str() else {
            return Ok(path);
        };
        match shellexpand::tilde(text) {
            unknown if unknown.starts_with('~') && !path.exists() => {
                Err("write this home folder out, or ./ before a name with ~")
            }
            expanded => Ok(PathBuf::from(&*expanded)),
        }
    })
}

/// Returns the items of a list that may have spaces after its commas.
fn trimmed(items: &[String]) -> Vec<String> {
    items.iter().map(|item| item.trim().to_owned()).collect()
}

/// Parses a size such as `5GB`, `500 MiB` or `1000`.
fn parse_size(text: &str) -> Result<u64, String> {
    match text.trim().trim_start_matches('+').parse() {
        Ok(ByteSize(bytes @ 1..)) => Ok(bytes),
        _ => Err("write a size such as 5GB or 500MiB".to_owned()),
    }
}

/// Parses `host` or a folder. Other libraries' names for such places are not taken for folders.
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
