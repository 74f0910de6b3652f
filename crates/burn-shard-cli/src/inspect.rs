//! The tensors of a checkpoint or of a model's files.

use std::{
    error::Error,
    fs,
    path::{Path, PathBuf},
};

use burn_shard_format::{Checkpoint, INDEX_FILE, Manifest, ParamRecord, WEIGHTS_FILE, Weights};
use serde_json::{Value, json};

use crate::terminal::say;

pub fn run(path: &Path, as_json: bool) -> Result<(), Box<dyn Error>> {
    let (source, step, params) = match weights_at(path) {
        Some(source) => (source.clone(), None, weights(&source)?),
        None => {
            let checkpoint = Checkpoint::open(path)?;
            let manifest = checkpoint.manifest();
            let source = checkpoint.folder().to_owned();
            (source, Some(manifest.step), with_parts(manifest))
        }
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
    let mut rows = vec![titles];
    rows.extend(params.iter().map(as_cells));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths = Vec::from_iter((0..rows[0].len()).filter_map(width));
    for row in &rows {
        let padded = |(cell, width): (&String, &usize)| format!("{cell:width$}  ");
        say(String::from_iter(row.iter().zip(&widths).map(padded)).trim_end());
    }
    say(format_args!(
        "{}: {parameters} parameters, {frozen} of them frozen",
        source.display()
    ));
    Ok(())
}

/// Returns the safetensors file or the model's folder that a path means, unless it means a checkpoint.
fn weights_at(path: &Path) -> Option<PathBuf> {
    let has_weights = |own: &Path| own.join(WEIGHTS_FILE).exists() || own.join(INDEX_FILE).exists();
    let adapter = path.join("adapter_model.safetensors");
    let model = path.join("model");
    if has_weights(path) || path.extension().is_some_and(|e| e == "safetensors") {
        Some(path.to_owned())
    } else if adapter.exists() {
        Some(adapter)
    } else {
        (has_weights(&model) && !path.join("checkpoints").exists()).then_some(model)
    }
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
    let config = fs::read(path.join("config.json")).unwrap_or_default();
    let config: Value = serde_json::from_slice(&config).unwrap_or_default();
    let ties = config["tie_word_embeddings"].as_bool();
    let ties = ties.unwrap_or(config["model_type"] == "gpt2");
    // A model with a head that its files lack has tied it to the embedding.
    let is_tied = ties && weights.dtype("lm_head.weight").is_none();
    let record = |(name, shape): (&str, &[usize])| {
        let dtype = weights.dtype(name).expect("it is listed");
        let mut record = ParamRecord::new(name, shape.to_vec(), dtype);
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
    [
        param.name.clone(),
        format!("{:?}", param.shape),
        dtype(param),
        param.placement.clone(),
        frozen,
        param.aliases.join(", "),
    ]
}
