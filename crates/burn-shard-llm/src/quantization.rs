use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

/// How the frozen weights of the linear layers in a model's blocks are held in fewer bits.
///
/// ```
/// use burn_shard_llm::{Finetune, Lora, Quantization};
///
/// let mut settings = Finetune::new("HuggingFaceTB/SmolLM2-360M", "train.jsonl", "runs/qlora");
/// settings.lora = Some(Lora::new(8));
/// settings.quantize = Some(Quantization::Nf4);
/// ```
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Quantization {
    /// QLoRA's 4-bit NormalFloat (Dettmers et al., 2023), in blocks of 64 with an `f32` scale each.
    Nf4,
    /// Not at all, even under an adapter that was trained on quantized weights.
    #[strum(serialize = "none")]
    #[serde(rename = "none")]
    Off,
}
