//! Where a model's folder keeps its chat templates.

use std::{fs, path::Path};

use jiff::civil::DateTime;
use serde_json::Value;

use super::{ChatTemplate, DEFAULT, TOOL_USE};
use crate::{
    Error,
    error::InFile,
    hf::{optional_json, tokenizer::TokenizerConfig},
};

/// Holds a file for each template but the default one.
pub(in crate::hf) const TEMPLATE_FOLDER: &str = "additional_chat_templates";

impl ChatTemplate {
    /// `date` is what `strftime_now` gives.
    pub fn read(folder: &Path, date: Option<DateTime>) -> Result<Option<Self>, Error> {
        let mut template = Self::new(TokenizerConfig::read(folder)?.named_tokens(), date);
        let mut is_found = false;
        for (name, path) in [
            (DEFAULT, folder.join("chat_template.jinja")),
            (
                TOOL_USE,
                folder.join(TEMPLATE_FOLDER).join("tool_use.jinja"),
            ),
        ] {
            if path.exists() {
                let source = fs::read_to_string(&path).in_file(&path)?;
                template.add(name, &source).in_file(&path)?;
                is_found = true;
            }
        }
        for path in ["chat_template.json", "tokenizer_config.json"].map(|file| folder.join(file)) {
            if is_found {
                break;
            }
            let listed = &optional_json(&path)?["chat_template"];
            for name in [DEFAULT, TOOL_USE] {
                if let Some(source) = named(listed, name) {
                    template.add(name, source).in_file(&path)?;
                }
            }
            is_found = !listed.is_null();
        }
        Ok(is_found.then_some(template))
    }
}

fn named<'a>(templates: &'a Value, name: &str) -> Option<&'a str> {
    match templates {
        Value::String(only) if name == DEFAULT => Some(only),
        Value::Array(all) => all.iter().find(|one| one["name"] == name)?["template"].as_str(),
        Value::Object(all) => all.get(name)?.as_str(),
        _ => None,
    }
}
