//! The kinds of rows, and the fields that each reads.

use strum::{Display, EnumString, VariantNames};

/// Lists beside `input_ids`. A token is learnt only if all of them keep it.
pub(super) const MASKS: [&str; 4] = [
    "assistant_masks",
    "assistant_tokens_mask",
    "completion_mask",
    "loss_mask",
];

/// A kind of row. Each row's is recognised by its fields, unless it has those of several.
///
/// [`Finetune`](crate::Finetune) has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum RowFormat {
    /// `input_ids`, and optionally `labels`, `attention_mask`, `position_ids` and masks of what is learnt.
    Tokens,
    /// `text`.
    Text,
    /// `prompt` and `completion`, each a string or a list of messages.
    Completion,
    /// `instruction` and `output`, and optionally `input`, `system` and `history`.
    Alpaca,
    /// `conversations`, a list of `from` and `value`.
    ShareGpt,
    /// `messages`, a list of `role` and `content`.
    Messages,
}

const REQUIRED: [(RowFormat, &[&str]); 6] = [
    (RowFormat::Tokens, &["input_ids"]),
    (RowFormat::Text, &["text"]),
    (RowFormat::Completion, &["prompt", "completion"]),
    (RowFormat::Alpaca, &["instruction", "output"]),
    (RowFormat::ShareGpt, &["conversations"]),
    (RowFormat::Messages, &["messages"]),
];

const OPTIONAL: [&str; 11] = [
    "input",
    "system",
    "history",
    "tools",
    "functions",
    "chat_template_kwargs",
    "labels",
    "attention_mask",
    "position_ids",
    "seq_lengths",
    "weight",
];

/// Whether some kind of row reads it.
pub(super) fn is_known_field(name: &str) -> bool {
    let required = REQUIRED.iter().any(|(_, fields)| fields.contains(&name));
    required || OPTIONAL.contains(&name) || MASKS.contains(&name)
}

impl RowFormat {
    /// The kinds of which a row has all the required fields.
    pub(super) fn matching(has: impl Fn(&str) -> bool) -> impl Iterator<Item = Self> {
        let kinds = REQUIRED
            .into_iter()
            .filter(move |(_, fields)| fields.iter().all(|field| has(field)));
        kinds.map(|(kind, _)| kind)
    }
}
