//! Rows, templates, tokenizers and configs, against what transformers makes of them.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

const EVAL: &str = "--model model --devices plain --data";

/// Applies a JSON merge patch.
fn merge(old: &mut Value, patch: &Value) {
    let Value::Object(patch) = patch else {
        return old.clone_from(patch);
    };
    if !old.is_object() {
        *old = json!({});
    }
    for (key, value) in patch {
        match value {
            Value::Null => drop(old.as_object_mut().unwrap().shift_remove(key)),
            _ => merge(&mut old[key], value),
        }
    }
}

fn edit_model(scratch: &Scratch, edits: &Value) {
    for (name, change) in edits.as_object().into_iter().flatten() {
        let name = format!("model/{name}");
        let path = scratch.path(&name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match change {
            Value::Null => fs::remove_file(path).unwrap(),
            Value::String(content) => scratch.write(&name, content),
            patch => {
                let mut content = json!(path.exists().then(|| scratch.json(&name)));
                merge(&mut content, patch);
                scratch.write(&name, content.to_string());
            }
        }
    }
}

fn jsonl(rows: &Value) -> String {
    let rows = rows.as_array().unwrap().iter();
    rows.map(|row| format!("{row}\n")).collect()
}

fn csv(rows: &Value) -> String {
    let line = |cells: Vec<&str>| {
        let quoted = cells.iter().map(|cell| cell.replace('"', "\"\""));
        format!("\"{}\"\n", Vec::from_iter(quoted).join("\",\""))
    };
    let columns = Vec::from_iter(rows[0].as_object().unwrap().keys().map(String::as_str));
    let mut text = line(columns.clone());
    for row in rows.as_array().unwrap() {
        text += &line(columns.iter().map(|c| row[c].as_str().unwrap()).collect());
    }
    text
}

#[track_caller]
fn assert_same_loss(got: &Value, want: &Value, tolerance: f64) {
    assert_eq!(got["tokens"], want["tokens"]);
    let [got, want] = [got, want].map(|result| [result["loss"].as_f64().unwrap()]);
    assert_near(&got, &want, tolerance);
}

fn check(spelling: &Value) {
    let (scratch, want) = (Scratch::new(), &spelling["want"]);
    let [name, model, file] = ["name", "model", "file"].map(|key| spelling[key].as_str().unwrap());
    println!("{name}: {}", spelling["right"]);
    scratch.copy_model(model, "model", |_| ());
    edit_model(&scratch, &spelling["edits"]);
    let content = match file {
        "parquet" => fs::read(case(&format!("spellings/{name}.parquet"))).unwrap(),
        "csv" => csv(&spelling["rows"]).into(),
        _ => jsonl(&spelling["rows"]).into(),
    };
    scratch.write(&format!("rows.{file}"), content);
    let args = format!("{EVAL} rows.{file}");

    if let Some(cause) = want["or_refusal"].as_str() {
        scratch.refuses(&format!("eval {args}"), cause);
    } else if want["loss"].is_number() {
        assert_same_loss(&scratch.eval(&args), want, 2e-5);
    } else if want["rows"].is_array() {
        scratch.write("recorded.jsonl", jsonl(&want["rows"]));
        let recorded = scratch.eval(&format!("{EVAL} recorded.jsonl"));
        let flags = spelling["flags"].as_str().unwrap_or_default();
        assert_same_loss(&scratch.eval(&format!("{args} {flags}")), &recorded, 1e-6);
    } else if let Some(warning) = want["warning"].as_str() {
        scratch.refuses(&format!("eval {args}"), "--allow-dropped");
        let count = || {
            scratch
                .run(&format!("eval {args} --allow-dropped"))
                .1
                .matches(warning)
                .count()
        };
        assert_eq!(count(), 1);
        edit_model(&scratch, &want["quiet_edits"]);
        assert_eq!(count(), 0);
    } else {
        scratch.run(&format!("finetune {args} --steps 1 --out out"));
        let exported = scratch.json("out/model/generation_config.json");
        assert_eq!(exported["eos_token_id"], want["stop"]);
    }
}

#[test]
fn every_spelling_means_what_it_does_to_transformers() {
    let cases = fs::read(case("spellings/cases.json")).unwrap();
    let cases: Vec<Value> = serde_json::from_slice(&cases).unwrap();
    assert!(!cases.is_empty());
    cases.iter().for_each(check);
}
