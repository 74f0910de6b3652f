use std::path::PathBuf;

use burn_shard_llm::{Devices, Finetune, Schedule};
use clap::{Args, Parser, Subcommand};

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
    Finetune(FinetuneArgs),
}

#[derive(Args)]
pub struct FinetuneArgs {
    /// A Llama, SmolLM2, Qwen2 or GPT-2 model: its folder or its hub id
    #[arg(long, value_name = "ID|DIR")]
    model: PathBuf,
    /// A JSONL file with rows of `text`, or of `input_ids` and optionally `labels`
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The folder for metrics.jsonl, summary.json and the model
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// cpu:N for N members; cuda:0,1 or wgpu:0,0 by index, which may repeat; plain for no mesh
    #[arg(long, default_value_t = defaults().devices)]
    devices: Devices,

    /// The number of steps; the rows wrap round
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
    /// Rows a step, over all members
    #[arg(long, value_name = "ROWS", default_value_t = defaults().batch_size, help_heading = "Length")]
    batch_size: usize,
    /// Rows a pass, over all members; fewer take less memory [default: the batch size]
    #[arg(long, value_name = "ROWS", help_heading = "Length")]
    micro_batch: Option<usize>,
    /// Cut longer rows to this length [default: the model's number of positions]
    #[arg(long, value_name = "TOKENS", help_heading = "Length")]
    seq_len: Option<usize>,

    /// AdamW's peak learning rate
    #[arg(long, default_value_t = defaults().lr, help_heading = "Optimizer")]
    lr: f64,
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

    /// Decides the order of the rows
    #[arg(long, default_value_t = defaults().seed, help_heading = "Order")]
    seed: u64,
    /// Take the rows in file order
    #[arg(long, help_heading = "Order")]
    no_shuffle: bool,
}

fn defaults() -> Finetune {
    Finetune::new("", "", "")
}

impl FinetuneArgs {
    pub fn into_settings(self) -> Finetune {
        let mut settings = Finetune::new(self.model, self.data, self.out);
        settings.devices = self.devices;
        settings.steps = self.steps;
        settings.epochs = self.epochs;
        settings.batch_size = self.batch_size;
        settings.micro_batch = self.micro_batch;
        settings.seq_len = self.seq_len;
        settings.lr = self.lr;
        settings.schedule = self.schedule;
        settings.warmup = self.warmup;
        settings.weight_decay = self.weight_decay;
        settings.clip = self.clip;
        settings.seed = self.seed;
        settings.shuffle = !self.no_shuffle;
        settings
    }
}
