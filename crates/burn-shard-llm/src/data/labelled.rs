//! A row of tokens with their labels, and how it is made to fit the sequence.

use super::{
    LongRows,
    remarks::{Remark, Remarks},
};
use crate::{
    Setting,
    rows::{IGNORED, Row},
};

/// Each label stands beside its own token, as in transformers.
#[derive(Debug, Default)]
pub(super) struct LabelledRow {
    pub ids: Vec<i32>,
    pub labels: Vec<i32>,
    /// How many of the first ids the tokenizer puts before every text.
    pub bos: usize,
    pub is_cut: bool,
}

impl LabelledRow {
    pub fn new(ids: Vec<i32>, labels: Vec<i32>) -> Self {
        Self {
            ids,
            labels,
            ..Self::default()
        }
    }

    pub fn has_target(&self) -> bool {
        self.labels.iter().skip(1).any(|label| *label != IGNORED)
    }

    /// Returns it as the model sees it, with each label beside the token before its own.
    pub fn shifted(&self) -> Row {
        let last = self.labels.iter().rposition(|label| *label != IGNORED);
        let last = last.unwrap_or(0);
        Row {
            inputs: self.ids[..last].to_vec(),
            targets: self.labels.get(1..=last).unwrap_or_default().to_vec(),
        }
    }

    /// Returns the rows that it becomes, none of which has more than `max_tokens`.
    pub fn fit(
        mut self,
        max_tokens: usize,
        long_rows: LongRows,
        remarks: &mut Remarks,
    ) -> Result<Vec<Self>, String> {
        if self.ids.len() <= max_tokens {
            return Ok(vec![self]);
        }
        remarks.note(Remark::Long(long_rows), true);
        match long_rows {
            LongRows::Split => Ok(split(&self, max_tokens)),
            LongRows::Truncate => {
                self.ids.truncate(max_tokens);
                self.labels.truncate(max_tokens);
                self.is_cut = true;
                Ok(vec![self])
            }
            LongRows::Drop => Ok(Vec::new()),
            LongRows::Refuse => Err(format!(
                "it is longer than the sequence of {max_tokens} tokens: choose {} truncate, drop or split",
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
