//! Where a model's chat templates come from: its folder, or a file that replaces them.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use jiff::civil::DateTime;
use serde_json::{Map, Value};

use super::{ChatTemplate, DEFAULT, TOOL_USE};
use crate::{
    Error,
    error::InFile,
    hf::{Pretrained, optional_json, tokenizer::TokenizerConfig},
};

/// Holds a file for each template but the default one.
pub(in crate::hf) const TEMPLATE_FOLDER: &str = "additional_chat_templates";
pub(in crate::hf) const TEMPLATE_FILE: &str = "chat_template.jinja";

const MAX_TEMPLATE_BYTES: u64 = 1 << 20;

impl Pretrained {
    /// Replaces all the model's templates by the one in a file: Jinja, or JSON with a `chat_template`.
    pub(crate) fn with_chat_template(mut self, path: Option<&Path>) -> Result<Self, Error> {
        let Some(path) = path else {
            return Ok(self);
        };
        let mut bytes = Vec::new();
        let file = File::open(path).in_file(path)?;
        file.take(MAX_TEMPLATE_BYTES + 1)
            .read_to_end(&mut bytes)
            .in_file(path)?;
        if bytes.len() as u64 > MAX_TEMPLATE_BYTES {
            return Err(Error::file(path, "a chat template may have at most 1 MiB"));
        }
        let text = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(&bytes[..]);
        let mut source = io::read_to_string(text).in_file(path)?;
        if let Ok(json) = serde_json::from_str::<Map<String, Value>>(&source) {
            let templates = json.get("chat_template");
            let Some(found) = templates.and_then(|all| named(all, DEFAULT)) else {
                return Err(Error::file(path, "is JSON without a `chat_template`"));
            };
            source = found.to_owned();
        }
        ChatTemplate::new(Map::new(), None)
            .add(DEFAULT, &source)
            .in_file(path)?;
        if !source.contains("messages") {
            let problem = "is no chat template: it never reads `messages`";
            return Err(Error::file(path, problem));
        }
        self.own_template = Some(source);
        Ok(self)
    }

    /// `date` is what `strftime_now` gives.
    pub(crate) fn chat_template(
        &self,
        date: Option<DateTime>,
    ) -> Result<Option<ChatTemplate>, Error> {
        let folder = &self.tokenizer_folder;
        let mut template = ChatTemplate::new(TokenizerConfig::read(self)?.named_tokens(), date);
        if let Some(source) = &self.own_template {
            template.add(DEFAULT, source).expect("it was checked");
            return Ok(Some(template));
        }
        let mut is_found = false;
        let tool_use = folder.join(TEMPLATE_FOLDER).join("tool_use.jinja");
        for (name, path) in [(DEFAULT, folder.join(TEMPLATE_FILE)), (TOOL_USE, tool_use)] {
            if path.exists() {
                let source = fs::read_to_string(&path).in_file(&path)?;
                template.add(name, &source).in_file(&path)?;
                is_found = true;
            }
        }
        // The second is a processor's file, which transformers' tokenizers never read.
        for path in ["tokenizer_config.json", "chat_template.json"].map(|file| folder.join(file)) {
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
