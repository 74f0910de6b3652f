//! Language models for burn-shard: Llama 2 and 3, SmolLM2, Qwen2 and GPT-2 as ordinary Burn modules,
//! Hugging Face folders, datasets, and the training loop of `burn-shard finetune`.

mod data;
mod devices;
mod error;
mod finetune;
mod hf;
mod model;

pub use devices::Devices;
pub use error::Error;
pub use finetune::{Event, Finetune, MemberSummary, Schedule, StepMetrics, Summary};
pub use hf::Pretrained;
pub use model::CausalLm;
