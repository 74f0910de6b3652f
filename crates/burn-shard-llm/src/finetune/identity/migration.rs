//! From the identity that any release has stored to the current one.
//!
//! An identity without a version maps flags and phrases to texts. The names and the defaults here are
//! those of such files, so they must not follow any renaming or any new default.

use std::str::Chars;

use serde_json::{Value, json};

use super::{VERSION, sorted};

/// Returns the identity in its current form, or `None` if it has no known form.
pub(super) fn to_current(stored: Value) -> Option<Value> {
    match stored.get("version") {
        None => from_unversioned(&stored),
        Some(version) => (*version == VERSION).then_some(stored),
    }
}

fn from_unversioned(stored: &Value) -> Option<Value> {
    let parts = ["fixed", "read", "tunable"].map(|part| &stored[part]);
    let text = |name: &str| parts.iter().find_map(|part| part[name].as_str());
    let word = |name: &str| text(name).filter(|text| *text != "none");
    let scalar = |name: &str| serde_json::from_str::<Value>(word(name)?).ok();
    let list = |name: &str| parse_list(text(name).unwrap_or_default());

    let has_choices = stored["choices"].is_object();
    let mut choices = match has_choices {
        true => stored["choices"].clone(),
        false => json!({
            "long_rows": "truncate",
            "allow_dropped": true,
            "hold_out": "rows",
            "has_fixed_eps": true,
            "stop_rows": [],
        }),
    };
    choices["default_lr"] = json!({"full": 5e-5, "adapters": 2e-4, "mezo": 1e-6});
    choices["warmup_share"] = json!(0.03);

    // A run without an origin is in checkpoint format 1, which read some rotary settings differently.
    let origin = stored["origin"].as_object();
    let config = text("the model's config");
    let targets = text("--lora-targets").unwrap_or_default();
    let targets = sorted(targets.split_terminator(','));
    Some(json!({
        "version": 1,
        "fixed": {
            "model_config": origin.and(config),
            "model_weights": text("the model's weights' hash"),
            "adapter_weights": word("the adapter's hash"),
            "loss": text("the loss").unwrap_or("cross-entropy"),
            "add_tokens": list("--add-tokens")?,
            "batch_size": scalar("--batch-size"),
            "seed": scalar("--seed"),
            "no_shuffle": text("--no-shuffle")? != "false",
            "lora_rank": scalar("--lora-rank"),
            "lora_alpha": word("--lora-rank").and(scalar("--lora-alpha")),
            "lora_targets": word("--lora-rank").map(|_| targets),
            "quantize": word("--quantize"),
            "eval_fraction": scalar("--eval-fraction"),
            "keep_best": scalar("--keep-best").or((!has_choices).then_some(json!(false))),
        },
        "read": {
            "data": text("the data's tokens"),
            "eval_data": text("the evaluation data's tokens"),
            "model_config": config.filter(|_| origin.is_none()),
        },
        "tunable": {
            "lr": scalar("--lr"),
            "schedule": text("--schedule"),
            "warmup": scalar("--warmup"),
            "lr_scales": list("--lr-scale")?,
            "weight_decay": scalar("--weight-decay"),
            "clip": scalar("--clip"),
            "precision": text("--precision"),
            "perturb": word("--perturb"),
            "perturb_alpha": scalar("--perturb-alpha"),
            "perturb_eps": scalar("--perturb-eps"),
            "perturb_init": scalar("--perturb-init"),
            "perturb_params": word("--perturb-params"),
            "perturb_steps": scalar("--perturb-steps"),
            "freeze_slices": text("the list of frozen slices").and_then(parse_list),
        },
        "has_only_eps": text("--perturb-steps").is_none(),
        "origin": origin.cloned().unwrap_or_default(),
        "choices": choices,
    }))
}

/// Reads a list of strings as `Debug` prints it. A text without a quotation mark is an empty list.
fn parse_list(text: &str) -> Option<Vec<String>> {
    let mut items = Vec::new();
    let mut chars = text.chars();
    while chars.any(|c| c == '"') {
        let mut item = String::new();
        loop {
            match chars.next()? {
                '"' => break,
                '\\' => item.push(unescape(&mut chars)?),
                c => item.push(c),
            }
        }
        items.push(item);
    }
    Some(items)
}

/// Reads what follows a backslash.
fn unescape(chars: &mut Chars<'_>) -> Option<char> {
    match chars.next()? {
        '0' => Some('\0'),
        'n' => Some('\n'),
        'r' => Some('\r'),
        't' => Some('\t'),
        'u' => {
            let digits: String = chars.skip(1).take_while(|c| *c != '}').collect();
            char::from_u32(u32::from_str_radix(&digits, 16).ok()?)
        }
        c => Some(c),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_is_read_back_with_every_escape() {
        let items = ["", "a\", \"b", "\\u{41}", "\0\n\r\t'", "\u{200b}▁\u{301}"];
        assert_eq!(super::parse_list(&format!("{items:?}")).unwrap(), items);
    }
}
