use burn_shard_llm::{Error, PreviewRow, RowCounts};
use serde_json::json;

use crate::{
    args::PreviewArgs,
    terminal::{note, say, warn},
};

const USUAL_ROWS: usize = 3;
const MARKS: [char; 2] = ['⟦', '⟧'];

pub fn run(args: PreviewArgs) -> Result<(), Error> {
    let as_json = args.json;
    let shown = args
        .rows
        .unwrap_or(if as_json { usize::MAX } else { USUAL_ROWS });
    let show = |row: &PreviewRow<'_>| match as_json {
        _ if row.number > shown => {}
        true => say(json!({"input_ids": row.input_ids, "labels": row.labels})),
        false => {
            say(marked(row));
            say("");
        }
    };
    let RowCounts {
        rows,
        cut,
        split,
        dropped,
        seq_len,
        tokens,
        trained_tokens,
        ..
    } = args.into_settings().run(show, warn)?;
    let split = match split {
        0 => String::new(),
        count => format!(", once {count} long ones are split"),
    };
    let counts = format!(
        "{rows} rows{split}: {cut} cut to {seq_len} tokens, {dropped} dropped for having no trained token; \
         {trained_tokens} of {tokens} tokens are trained"
    );
    if as_json {
        note(&counts);
    } else {
        say(format_args!(
            "{counts}, and are shown between {} and {}",
            MARKS[0], MARKS[1]
        ));
    }
    Ok(())
}

/// A heading, and the text from the next line on.
fn marked(row: &PreviewRow<'_>) -> String {
    let mut text = format!(
        "row {}: {} tokens, {} trained{}{}\n",
        row.number,
        row.input_ids.len(),
        row.trained_tokens,
        if row.is_cut { ", cut" } else { "" },
        if row.trained_tokens == 0 {
            ", dropped"
        } else {
            ""
        },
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
