//! Language models for burn-shard: Llama 2 and 3, SmolLM2, Mistral, Qwen2, Qwen3, Gemma 3 and GPT-2 as
//! ordinary Burn modules, Hugging Face folders, datasets, and what the `burn-shard` command runs.
//!
//! For examples, see [`Finetune`] for a whole run, [`Objective`] for a run with a loss of your own,
//! [`CausalLm`] for a loop of your own, and [`family`] for a further kind of model.

mod data;
mod devices;
mod error;
mod evaluate;
pub mod family;
mod finetune;
mod generate;
mod hf;
mod lora;
mod model;
mod objective;
mod quantization;
mod rows;
mod setting;

pub use burn_shard::{Offload, Precision as ExportDtype};
pub use data::{Column, LongRows, Preview, PreviewRow, RowCounts, RowFormat};
pub use devices::{Devices, Precision};
pub use error::Error;
pub use evaluate::{Evaluate, Evaluation};
pub use finetune::{
    Event, Finetune, FrozenSlice, LrScale, MemberSummary, Method, OffloadPlan, Outcome, Plan,
    Schedule, Shard, StepMetrics, Summary, Warning,
};
pub use generate::Generate;
pub use hf::Pretrained;
pub use lora::Lora;
pub use model::CausalLm;
pub use objective::{Example, Mean, MicroBatch, Objective};
pub use quantization::Quantization;
pub use setting::Setting;
