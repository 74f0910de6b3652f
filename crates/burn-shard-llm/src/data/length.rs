//! Rows that are longer than the sequence.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use super::{
    encode::LabelledRow,
    remarks::{Remark, Remarks},
    sample::IGNORED,
};
use crate::Setting;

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

#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub tokens: usize,
    pub long_rows: LongRows,
}

impl Limit {
    /// More tokens than this need not be known.
    pub fn needed_tokens(self) -> usize {
        match self.long_rows {
            LongRows::Split => usize::MAX,
            _ => self.tokens,
        }
    }

    /// The rows that a row becomes.
    pub fn apply(
        self,
        mut row: LabelledRow,
        remarks: &mut Remarks,
    ) -> Result<Vec<LabelledRow>, String> {
        if row.ids.len() <= self.tokens {
            return Ok(vec![row]);
        }
        remarks.note(Remark::Long(self.long_rows), true);
        match self.long_rows {
            LongRows::Split => Ok(split(&row, self.tokens)),
            LongRows::Truncate => {
                row.ids.truncate(self.tokens);
                row.labels.truncate(self.tokens);
                row.is_cut = true;
                Ok(vec![row])
            }
            LongRows::Drop => Ok(Vec::new()),
            LongRows::Refuse => Err(format!(
                "it is longer than the sequence of {} tokens: choose {} truncate, drop or split",
                self.tokens,
                Setting::LongRows
            )),
        }
    }
}

/// Each later piece begins with the row's BOS token, and with the last token of the piece before, from
/// which its first target is predicted.
fn split(row: &LabelledRow, max_tokens: usize) -> Vec<LabelledRow> {
    let bos = &row.ids[..row.bos.min(max_tokens - 2)];
    let mut pieces = vec![LabelledRow::new(
        row.ids[..max_tokens].to_vec(),
        row.labels[..max_tokens].to_vec(),
    )];
    let room = max_tokens - bos.len() - 1;
    for start in (max_tokens..row.ids.len()).step_by(room) {
        let end = row.ids.len().min(start + room);
        let context = vec![IGNORED; bos.len() + 1];
        pieces.push(LabelledRow::new(
            [bos, &row.ids[start - 1..end]].concat(),
            [&context, &row.labels[start..end]].concat(),
        ));
    }
    pieces.retain(LabelledRow::has_target);
    pieces
}
