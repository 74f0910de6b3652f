//! Rows that are longer than the sequence.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

/// What becomes of a row that is longer than the sequence.
///
/// By default a text is split. Any other row is truncated if a sequence length was given, and else refused.
///
/// ```
/// use burn_shard_llm::{Finetune, LongRows};
///
/// let mut settings = Finetune::new("HuggingFaceTB/SmolLM2-360M", "train.jsonl", "runs/short");
/// settings.seq_len = Some(512);
/// settings.long_rows = Some(LongRows::Drop);
/// ```
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum LongRows {
    /// It becomes several rows, which predict each of its targets once.
    Split,
    /// It loses its end.
    Truncate,
    /// It is left out.
    Drop,
    /// It is an error.
    Refuse,
}
