//! The part of PEFT's `LoraConfig` that decides what an adapter computes.

use std::cell::OnceCell;

use regex::{Regex, escape};
use serde_json::{Map, Value, json};

/// The settings like `use_X` or `X_config` that are understood or change nothing. PEFT names each new
/// variant so, and with one the same factors may give another function.
const HARMLESS: [&str; 3] = ["use_rslora", "eva_config", "megatron_config"];
/// The variants with other names.
const VARIANTS: [&str; 3] = [
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
];
/// The initialisations that leave the base model as it is, unlike PiSSA or LoftQ.
const PLAIN_INITS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

pub(super) struct LayerConfig {
    pub name: String,
    pub rank: usize,
    pub scale: f64,
}

impl LayerConfig {
    fn alpha(&self) -> Value {
        let alpha = self.scale * self.rank as f64;
        // Burn keeps only alpha over rank, which has been rounded.
        match (alpha - alpha.round()).abs() <= 1e-12 * alpha.abs() {
            true => json!(alpha.round() as i64),
            false => json!(alpha),
        }
    }
}

#[derive(Default)]
pub(super) struct Config {
    pub settings: Map<String, Value>,
    /// Made at the first use, so that a component which is not loaded causes no error.
    alpha_patterns: OnceCell<Result<Vec<(Regex, Value)>, String>>,
}

impl Config {
    pub fn new(settings: Map<String, Value>) -> Self {
        Self {
            settings,
            ..Self::default()
        }
    }

    /// Takes at least one layer.
    pub fn of(layers: &[LayerConfig]) -> Self {
        let first = &layers[0];
        let mut ranks = Map::new();
        let mut alphas = Map::new();
        for layer in layers {
            let pattern = format!("^{}", escape(&layer.name));
            if layer.rank != first.rank {
                ranks.insert(pattern.clone(), json!(layer.rank));
            }
            if layer.alpha() != first.alpha() {
                alphas.insert(pattern, layer.alpha());
            }
        }
        // A pattern, since a name in a list also selects every layer whose name ends with it.
        let targets: Vec<_> = layers.iter().map(|layer| escape(&layer.name)).collect();
        let settings = [
            ("peft_type", json!("LORA")),
            ("r", json!(first.rank)),
            ("lora_alpha", first.alpha()),
            ("rank_pattern", ranks.into()),
            ("alpha_pattern", alphas.into()),
            ("target_modules", targets.join("|").into()),
        ];
        Self::new(
            settings
                .into_iter()
                .map(|(key, value)| (key.to_owned(), value))
                .collect(),
        )
    }

    /// Refuses what is not plain LoRA on an unchanged base.
    pub fn check(&self) -> Result<(), String> {
        let text = |key| self.settings.get(key).and_then(Value::as_str);
        if let Some(kind) = text("peft_type").filter(|kind| *kind != "LORA") {
            return Err(format!("is of the type {kind}, not LORA"));
        }
        let is_variant = |key: &str| {
            let is_named_so = key.starts_with("use_") || key.ends_with("_config");
            is_named_so && !HARMLESS.contains(&key) || VARIANTS.contains(&key)
        };
        if let Some(variant) = self
            .settings
            .keys()
            .find(|key| is_variant(key) && self.is_set(key))
        {
            return Err(format!("has `{variant}`, which Burn's LoRA lacks"));
        }
        match text("init_lora_weights") {
            Some(init) if !PLAIN_INITS.contains(&init) => Err(format!(
                "was initialised with `{init}`, which may change the base model: convert it to \
                 plain LoRA in PEFT"
            )),
            _ => Ok(()),
        }
    }

    /// Returns the scale of a layer's adapter, whose factors have this rank.
    pub fn scale(&self, layer: &str, rank: usize) -> Result<f64, String> {
        let mut patterns = self.alpha_patterns()?.iter();
        let own = patterns.find(|(pattern, _)| pattern.is_match(layer));
        let alpha = own
            .map(|(_, alpha)| alpha)
            .or(self.settings.get("lora_alpha"));
        let alpha = alpha.and_then(Value::as_f64);
        let alpha = alpha.ok_or_else(|| format!("has no number as the alpha of `{layer}`"))?;
        match self.is_set("use_rslora") {
            true => Ok(alpha / (rank as f64).sqrt()),
            false => Ok(alpha / rank as f64),
        }
    }

    fn alpha_patterns(&self) -> Result<&[(Regex, Value)], String> {
        let compile = |(pattern, alpha): (&String, &Value)| {
            let whole = Regex::new(&format!(r"^(.*\.)?({pattern})$"));
            let whole = whole.map_err(|error| format!("has a bad `alpha_pattern`: {error}"))?;
            Ok((whole, alpha.clone()))
        };
        let compiled = self.alpha_patterns.get_or_init(|| {
            let patterns = self
                .settings
                .get("alpha_pattern")
                .and_then(Value::as_object);
            patterns.into_iter().flatten().map(compile).collect()
        });
        compiled.as_deref().map_err(String::clone)
    }

    fn is_set(&self, key: &str) -> bool {
        match self.settings.get(key) {
            None | Some(Value::Null | Value::Bool(false)) => false,
            Some(Value::Array(items)) => !items.is_empty(),
            Some(Value::Object(entries)) => !entries.is_empty(),
            Some(_) => true,
        }
    }
}
