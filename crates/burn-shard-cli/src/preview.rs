use burn_shard_llm::{Error, PreviewRow};
use serde_json::json;

use crate::{
    args::PreviewArgs,
    terminal::{note, say, warn},
};

const USUAL_ROWS: usize = 3;
const MARKS: [char; 2] = ['⟦', '⟧'];

pub fn run(args: PreviewArgs) -> Result<(), Error> {
    let as_json = args.json;
    let by_default = if as_json { usize::MAX } else { USUAL_ROWS };
    let shown = args.rows.unwrap_or(by_default);
    let show = |row: &PreviewRow<'_>| match as_json {
        _ if row.number > shown => {}
        true => say(json!({"input_ids": row.input_ids, "labels": row.labels})),
        false => {
            say(marked(row));
            say("");
        }
    };
    let counts = args.into_settings().run(show, warn)?;
    let split = match counts.split {
        0 => String::new(),
        count => format!(", once {count} long ones are split"),
    };
    let totals = format!(
        "{} rows{split}: {} cut to {} tokens, {} dropped for having no trained token",
        counts.rows, counts.cut, counts.seq_len, counts.dropped
    );
    let trained = counts.trained_tokens;
    let totals = format!(
        "{totals}; {trained} of {} tokens are trained",
        counts.tokens
    );
    let [open, close] = MARKS;
    match as_json {
        true => note(&totals),
        false => say(format!(
            "{totals}, and are shown between {open} and {close}"
        )),
    }
    Ok(())
}

/// A heading, and the text from the next line on.
fn marked(row: &PreviewRow<'_>) -> String {
    let is_dropped = row.trained_tokens == 0;
    let mut text = format!(
        "row {}: {} tokens, {} trained{}{}\n",
        row.number,
        row.input_ids.len(),
        row.trained_tokens,
        if row.is_cut { ", cut" } else { "" },
        if is_dropped { ", dropped" } else { "" },
    );
    for (mut run, is_trained) in row.text() {
        // The row's own text must not pass for a mark.
        for mark in MARKS {
            run = run.replace(mark, &format!("\\u{:04x}", u32::from(mark)));
        }
        text.extend(is_trained.then_some(MARKS[0]));
        text.push_str(&run);
        text.extend(is_trained.then_some(MARKS[1]));
    }
    text
}
