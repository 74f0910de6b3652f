//! The tensors of a checkpoint or of a model's files.

use std::{error::Error, fs, path::Path};

use burn_shard_format::{Checkpoint, INDEX_FILE, Manifest, ParamRecord, WEIGHTS_FILE, Weights};
use serde_json::{Value, json};

use crate::terminal::say;

pub fn run(path: &Path, as_json: bool) -> Result<(), Box<dyn Error>> {
    let has_weights = |folder: &Path| {
        [WEIGHTS_FILE, INDEX_FILE]
            .iter()
            .any(|file| folder.join(file).exists())
    };
    let adapter = path.join("adapter_model.safetensors");
    let model = path.join("model");
    let (source, step, params) =
        if has_weights(path) || path.extension().is_some_and(|e| e == "safetensors") {
            (path.to_owned(), None, weights(path)?)
        } else if adapter.exists() {
            (adapter.clone(), None, weights(&adapter)?)
        } else if has_weights(&model) && !path.join("checkpoints").exists() {
            (model.clone(), None, weights(&model)?)
        } else {
            let checkpoint = Checkpoint::open(path)?;
            (
                checkpoint.folder().to_owned(),
                Some(checkpoint.manifest().step),
                with_parts(checkpoint.manifest()),
            )
        };

    let elements = |param: &ParamRecord| param.shape.iter().product::<usize>() as u64;
    let weights = || params.iter().filter(|param| !param.buffer);
    let parameters: u64 = weights().map(elements).fold(0, u64::saturating_add);
    let frozen: u64 = weights()
        .map(|param| param.frozen_elements)
        .fold(0, u64::saturating_add);
    if as_json {
        let tensors: Vec<_> = params.iter().map(as_object).collect();
        let source = source.to_string_lossy();
        let all = json!({"path": source, "step": step, "parameters": parameters, "frozen": frozen, "tensors": tensors});
        format!("{all:#}").lines().for_each(say);
        return Ok(());
    }
    let titles = ["name", "shape", "dtype", "placement", "frozen", "tied to"].map(str::to_owned);
    let rows: Vec<_> = [titles]
        .into_iter()
        .chain(params.iter().map(as_cells))
        .collect();
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    for row in &rows {
        say(row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect::<String>()
            .trim_end());
    }
    say(format_args!(
        "{}: {parameters} parameters, {frozen} of them frozen",
        source.display()
    ));
    Ok(())
}

/// A part's parameters are named `PART/NAME`.
fn with_parts(manifest: &Manifest) -> Vec<ParamRecord> {
    let mut params = manifest.params.clone();
    for (part, contents) in &manifest.parts {
        for mut param in contents.params.iter().cloned() {
            for name in [&mut param.name].into_iter().chain(&mut param.aliases) {
                *name = format!("{part}/{name}");
            }
            params.push(param);
        }
    }
    params
}

fn weights(path: &Path) -> Result<Vec<ParamRecord>, burn_shard_format::Error> {
    let weights = Weights::open(path)?;
    let config = fs::read(path.join("config.json"))
        .ok()
        .and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok());
    // A model with a head that its files lack has tied it to the embedding.
    let is_tied = config.is_some_and(|config| {
        config["tie_word_embeddings"]
            .as_bool()
            .unwrap_or(config["model_type"] == "gpt2")
    }) && weights.dtype("lm_head.weight").is_none();
    let record = |(name, shape): (&str, &[usize])| {
        let mut record = ParamRecord::new(
            name,
            shape.to_vec(),
            weights.dtype(name).expect("it is listed"),
        );
        record.placement = "whole".to_owned();
        if is_tied && (name.ends_with("embed_tokens.weight") || name.ends_with("wte.weight")) {
            record.aliases.push("lm_head.weight".to_owned());
        }
        record
    };
    Ok(weights.shapes().map(record).collect())
}

fn dtype(param: &ParamRecord) -> String {
    match param.is_quantized() {
        true => "NF4".to_owned(),
        false => format!("{:?}", param.dtype),
    }
}

fn as_object(param: &ParamRecord) -> Value {
    json!({
        "name": param.name,
        "shape": param.shape,
        "dtype": dtype(param),
        "placement": param.placement,
        "frozen": param.frozen,
        "frozen_elements": param.frozen_elements,
        "buffer": param.buffer,
        "ties": param.aliases,
    })
}

fn as_cells(param: &ParamRecord) -> [String; 6] {
    let frozen = match param.frozen_elements {
        _ if param.buffer => "buffer".to_owned(),
        _ if param.frozen && param.value.is_none() => "all, and left out".to_owned(),
        _ if param.frozen => "all".to_owned(),
        0 => "no".to_owned(),
        count => format!("{count} elements"),
    };
    let shape = format!("{:?}", param.shape);
    let dtype = dtype(param);
    [
        param.name.clone(),
        shape,
        dtype,
        param.placement.clone(),
        frozen,
        param.aliases.join(", "),
    ]
}
