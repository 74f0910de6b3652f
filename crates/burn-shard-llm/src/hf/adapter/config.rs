//! `adapter_config.json`, read as PEFT reads it.

use fancy_regex::{Regex, RegexBuilder};
use serde_json::{Map, Value};

use crate::{
    family::{ConfigError, ConfigJson},
    hf::config::one_or_more,
};

/// The keys that are read below.
const HONOURED: [&str; 15] = [
    "peft_type",
    "task_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "modules_to_save",
    "ensure_weight_tying",
    "init_lora_weights",
    "lora_dropout",
];
/// The keys that change nothing in a saved adapter, or only go with a setting that is refused.
const WITHOUT_EFFECT: [&str; 11] = [
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "peft_version",
    "inference_mode",
    "runtime_config",
    // PEFT corrects it from the kind of layer.
    "fan_in_fan_out",
    "eva_config",
    "megatron_core",
    "qalora_group_size",
    "modules_to_tie",
];
/// The ways to start an adapter that leave the base model's weights as they are.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "orthogonal", "eva"];

/// The only modules that `ensure_weight_tying` acts on.
const TIED_NAMES: [&str; 2] = ["embed_tokens", "lm_head"];
/// The most patterns under one key, and the bytes that they may take together once they are compiled.
const MAX_PATTERNS: usize = 10_000;
const PATTERN_BYTES: usize = 32 << 20;

#[derive(Debug)]
pub(super) struct AdapterConfig {
    rank: usize,
    alpha: f64,
    is_rank_stabilised: bool,
    ranks: Vec<(Regex, usize)>,
    alphas: Vec<(Regex, f64)>,
    targets: Modules,
    excluded: Modules,
    /// The only blocks in which a target's short name counts, unless there are none.
    blocks: Vec<u64>,
    /// Each finds a block's number in a path.
    block_patterns: Vec<Regex>,
    saved: Vec<String>,
    /// Whether a tied output layer stays tied when the adapter trains it.
    pub keeps_ties: bool,
    pub has_dropout: bool,
}

#[derive(Debug)]
enum Modules {
    /// Whole paths, or their last parts.
    Names(Vec<String>),
    Pattern(Regex),
    AllLinear,
}

impl AdapterConfig {
    pub fn parse(source: &Map<String, Value>) -> Result<Self, ConfigError> {
        let json = ConfigJson(source);
        check_supported(json)?;
        if json.get("target_modules").is_none() {
            return Err(ConfigError::new("has no `target_modules`"));
        }
        let numbers = |value| one_or_more(value).iter().map(Value::as_u64).collect();
        let blocks = json.typed("layers_to_transform", "a list of whole numbers", numbers)?;
        let mut block_patterns = Vec::new();
        let lists = names(json, "layers_pattern")?;
        for list in lists.iter().filter(|list| !list.is_empty()) {
            let pattern = format!(r"(?:^|\.){list}\.(?P<block>\d+)\.");
            block_patterns.push(regex("layers_pattern", &pattern, lists.len())?);
        }
        if block_patterns.is_empty() {
            block_patterns.push(regex("layers_pattern", r"\.[^.]*\.(?P<block>\d+)\.", 1)?);
        }
        let saved = names(json, "modules_to_save")?;
        let targets = Modules::read(json, "target_modules")?;
        let is_tied_name =
            |name: &String| TIED_NAMES.contains(&name.rsplit('.').next().unwrap_or(name));
        let names_tied = saved.iter().any(is_tied_name)
            || match &targets {
                Modules::Names(names) => names.iter().any(is_tied_name),
                other => TIED_NAMES.iter().any(|name| other.has(name)),
            };
        Ok(Self {
            rank: json.size("r", 8)?,
            alpha: json.number("lora_alpha")?.unwrap_or(8.0),
            is_rank_stabilised: json.flag("use_rslora", false)?,
            ranks: by_pattern(json, "rank_pattern", |all, key| all.size(key, 0))?,
            alphas: by_pattern(json, "alpha_pattern", |all, key| {
                Ok(all.number(key)?.unwrap_or_default())
            })?,
            targets,
            excluded: Modules::read(json, "exclude_modules")?,
            blocks: blocks.unwrap_or_default(),
            block_patterns,
            saved,
            keeps_ties: json.flag("ensure_weight_tying", false)? && names_tied,
            has_dropout: json.get("lora_dropout").is_some_and(is_set),
        })
    }

    /// Whether the module with this path gets factors. `is_in_block` is false for the two tables.
    pub fn targets(&self, module: &str, is_in_block: bool) -> bool {
        if self.excluded.has(module) || self.saves(module) {
            return false;
        }
        match &self.targets {
            Modules::AllLinear => is_in_block,
            Modules::Names(names) if !names.iter().any(|name| name == module) => {
                self.targets.has(module) && self.is_in_chosen_block(module)
            }
            targets => targets.has(module),
        }
    }

    /// Whether the module is trained whole, by itself or as a part of another.
    pub fn saves(&self, module: &str) -> bool {
        let path = format!(".{module}.");
        let is_in_path = |name| path.contains(&format!(".{name}."));
        self.saved.iter().any(is_in_path)
    }

    pub fn rank(&self, module: &str) -> usize {
        first_match(&self.ranks, module).unwrap_or(self.rank)
    }

    pub fn scale(&self, module: &str) -> f64 {
        let rank = self.rank(module) as f64;
        let alpha = first_match(&self.alphas, module).unwrap_or(self.alpha);
        match self.is_rank_stabilised {
            true => alpha / rank.sqrt(),
            false => alpha / rank,
        }
    }

    fn is_in_chosen_block(&self, module: &str) -> bool {
        let block = self.block_patterns.iter().find_map(|pattern| {
            let found = pattern.captures(module).ok()??;
            found.name("block")?.as_str().parse().ok()
        });
        self.blocks.is_empty() || block.is_some_and(|block| self.blocks.contains(&block))
    }
}

impl Modules {
    fn read(json: ConfigJson<'_>, key: &str) -> Result<Self, ConfigError> {
        Ok(match json.get(key).and_then(Value::as_str) {
            Some(text) if text.eq_ignore_ascii_case("all-linear") => Self::AllLinear,
            Some(pattern) => Self::Pattern(regex(key, &format!("^(?:{pattern})$"), 1)?),
            None => Self::Names(names(json, key)?),
        })
    }

    fn has(&self, module: &str) -> bool {
        match self {
            Self::Names(names) => {
                let path = format!(".{module}");
                names.iter().any(|name| path.ends_with(&format!(".{name}")))
            }
            Self::Pattern(pattern) => pattern.is_match(module).unwrap_or(false),
            Self::AllLinear => false,
        }
    }
}

/// Every setting that we do not know must be off, since PEFT keeps adding kinds of adapter.
fn check_supported(json: ConfigJson<'_>) -> Result<(), ConfigError> {
    for (key, value) in json.object().iter().filter(|(_, value)| is_set(value)) {
        let text = value.as_str().unwrap_or_default();
        let is_one_of = |known: &[&str]| known.iter().any(|own| text.eq_ignore_ascii_case(own));
        let is_supported = match key.as_str() {
            "peft_type" => is_one_of(&["lora"]),
            "task_type" => is_one_of(&["causal_lm"]),
            "bias" => is_one_of(&["none"]),
            "init_lora_weights" => value.is_boolean() || is_one_of(&PLAIN_STARTS),
            key => HONOURED.contains(&key) || WITHOUT_EFFECT.contains(&key),
        };
        if !is_supported {
            return Err(ConfigError::new(format!(
                "`{key}` is {value}, which is not supported"
            )));
        }
    }
    Ok(())
}

/// What Python takes for true.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
    }
}

fn names(json: ConfigJson<'_>, key: &str) -> Result<Vec<String>, ConfigError> {
    let name = |name: &Value| name.as_str().map(str::to_owned);
    let names = json.typed(key, "a list of names", |all| {
        one_or_more(all).iter().map(name).collect()
    })?;
    Ok(names.unwrap_or_default())
}

/// Compiles one of the `count` patterns under a key, within its share of their memory.
fn regex(key: &str, pattern: &str, count: usize) -> Result<Regex, ConfigError> {
    if count > MAX_PATTERNS {
        return Err(ConfigError::new(format!(
            "`{key}` has {count} patterns, but may have at most {MAX_PATTERNS}"
        )));
    }
    // Modules have ASCII names, and Unicode's classes of characters are a thousand times as large.
    let pattern = pattern
        .replace(r"\d", "[0-9]")
        .replace(r"\w", "[0-9A-Za-z_]");
    let bytes = (PATTERN_BYTES / count).max(8 << 10);
    let invalid = |error| format!("`{key}` has an invalid pattern, or too large a one: {error}");
    RegexBuilder::new(&pattern)
        .delegate_size_limit(bytes)
        .delegate_dfa_size_limit(bytes)
        .build()
        .map_err(|error| ConfigError::new(invalid(error)))
}

/// An object's values, each for the modules whose path ends with its key, which is a pattern.
fn by_pattern<T>(
    json: ConfigJson<'_>,
    key: &str,
    value: impl Fn(ConfigJson<'_>, &str) -> Result<T, ConfigError>,
) -> Result<Vec<(Regex, T)>, ConfigError> {
    let Some(all) = json.typed(key, "an object", Value::as_object)? else {
        return Ok(Vec::new());
    };
    let mut values = Vec::new();
    for (pattern, given) in all {
        let in_key = |problem: String| ConfigError::new(format!("in `{key}`, {problem}"));
        if given.is_null() {
            return Err(in_key(format!("`{pattern}` is null")));
        }
        let value = value(ConfigJson(all), pattern).map_err(|error| in_key(error.to_string()))?;
        let modules = regex(key, &format!(r"^(.*\.)?({pattern})$"), all.len())?;
        values.push((modules, value));
    }
    Ok(values)
}

fn first_match<T: Copy>(values: &[(Regex, T)], module: &str) -> Option<T> {
    let mut values = values.iter();
    let (_, value) = values.find(|(pattern, _)| pattern.is_match(module).unwrap_or(false))?;
    Some(*value)
}
