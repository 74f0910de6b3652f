//! A model's tokenizer as transformers 5 loads it: `tokenizer.json`, amended by the files beside it.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizedString, Normalizer, NormalizerWrapper,
    PreTokenizerWrapper,
    decoders::sequence::Sequence,
    normalizers::{ByteLevel, NFC, Replace, replace::ReplacePattern},
    pre_tokenizers::metaspace::{Metaspace, PrependScheme},
};

use super::{Pretrained, TOKENIZER_FILE, Tokenizer, optional_json};
use crate::{Error, error::InFile};

/// The usual special tokens, in the order in which they get ids if the vocabulary lacks them.
const USUAL_TOKENS: [&str; 7] = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"];

/// How transformers' `Qwen2Tokenizer` splits a text into words.
const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// `tokenizer_config.json`, with what older folders keep in other files.
pub(super) struct TokenizerConfig {
    keys: Map<String, Value>,
    /// By id.
    added: BTreeMap<u64, AddedToken>,
    class: Class,
    /// Whether transformers takes that class for this type of model, whatever the files say.
    is_class_forced: bool,
}

/// transformers' tokenizers that have defaults or steps of their own.
#[derive(Clone, Copy, PartialEq)]
enum Class {
    Llama,
    Gpt2,
    Qwen2,
    Other,
}

impl TokenizerConfig {
    pub fn read(model: &Pretrained) -> Result<Self, Error> {
        let object = |file| {
            let content = optional_json(&model.tokenizer_folder.join(file))?;
            Ok::<_, Error>(content.as_object().cloned().unwrap_or_default())
        };
        let mut keys = object("tokenizer_config.json")?;
        let mut added = BTreeMap::new();
        if let Some(Value::Object(listed)) = keys.get("added_tokens_decoder") {
            for (id, token) in listed {
                added.extend(id.parse().ok().zip(added_token(token, false)));
            }
        } else {
            keys.extend(object("special_tokens_map.json")?);
            for (content, id) in object("added_tokens.json")? {
                added.extend(id.as_u64().zip(Some(AddedToken::from(content, false))));
            }
        }
        if let Some(Value::Object(named)) = keys.get("extra_special_tokens") {
            keys.extend(named.clone());
        }

        let config = model.config.exported();
        let own_class = keys.get("tokenizer_class");
        let name = own_class.unwrap_or(&config["tokenizer_class"]);
        let name = name.as_str().map(|name| name.trim_end_matches("Fast"));
        let class = match (config["model_type"].as_str(), name) {
            (Some("mistral"), _) => Class::Other,
            (Some("qwen2"), _) | (Some("qwen3"), None) | (_, Some("Qwen2Tokenizer")) => {
                Class::Qwen2
            }
            (Some("gpt2"), None) | (_, Some("GPT2Tokenizer")) => Class::Gpt2,
            (_, Some("LlamaTokenizer")) => Class::Llama,
            _ => Class::Other,
        };
        let is_class_forced = config["model_type"] == "qwen2";
        Ok(Self {
            keys,
            added,
            class,
            is_class_forced,
        })
    }

    /// The text of `bos_token`, `eos_token` and the like.
    pub fn named_tokens(&self) -> Map<String, Value> {
        const END: &str = "<|endoftext|>";
        let mut keys = match self.class {
            Class::Llama => json!({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}),
            Class::Gpt2 => json!({"bos_token": END, "eos_token": END, "unk_token": END}),
            Class::Qwen2 => json!({"eos_token": END, "unk_token": END, "pad_token": END}),
            Class::Other => json!({}),
        };
        for (key, value) in self.keys.iter().filter(|(key, _)| key.ends_with("_token")) {
            keys[key] = value.clone();
        }
        let entry = |(key, token): (&String, &Value)| {
            Some((key.clone(), json!(added_token(token, true)?.content)))
        };
        let keys = keys.as_object().into_iter().flatten();
        keys.filter_map(entry).collect()
    }

    /// The tokens that are declared without an id.
    fn special_tokens(&self) -> Vec<AddedToken> {
        let named = self.named_tokens();
        let usual = USUAL_TOKENS.map(|name| format!("{name}_token"));
        let names = usual.iter().chain(named.keys());
        let named = names.filter_map(|name| self.keys.get(name).or(named.get(name)));
        let list = |key: &str| self.keys.get(key)?.as_array();
        let listed = list("extra_special_tokens").or(list("additional_special_tokens"));
        let all = named.chain(listed.into_iter().flatten());
        all.filter_map(|token| added_token(token, true)).collect()
    }

    fn flag(&self, key: &str) -> Option<bool> {
        self.keys.get(key)?.as_bool()
    }

    fn amend(&self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        self.amend_steps(tokenizer)?;
        tokenizer.add_tokens(self.added.values().cloned())?;
        for token in self.special_tokens() {
            let known = tokenizer.get_added_vocabulary().get_vocab();
            if !known.contains_key(&token.content) {
                tokenizer.add_tokens([token])?;
            }
        }
        if self.flag("split_special_tokens") == Some(true) {
            tokenizer.set_encode_special_tokens(true);
        }
        Ok(())
    }

    /// transformers replaces every step by its class's. Here a byte-level tokenizer keeps its way of
    /// splitting words, with which the model was trained, if an export can keep it too.
    fn amend_steps(&self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        let adds_space = self.flag("add_prefix_space");
        match (self.class, tokenizer.get_pre_tokenizer()) {
            (Class::Llama, _) if tokenizer.token_to_id("▁").is_some() => {
                let scheme = match (adds_space, self.flag("legacy")) {
                    (Some(false), _) => PrependScheme::Never,
                    (_, Some(true)) => PrependScheme::Always,
                    _ => PrependScheme::First,
                };
                tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
                tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
            }
            (Class::Gpt2, Some(PreTokenizerWrapper::ByteLevel(own))) => {
                let amended = own.add_prefix_space(adds_space.unwrap_or(false));
                tokenizer.with_pre_tokenizer(Some(amended));
            }
            (Class::Qwen2, _) if self.is_class_forced => {
                let (_, splitting) = self.steps_of_class().expect("the class is byte-level");
                tokenizer.with_normalizer(Some(NFC))?;
                tokenizer.with_pre_tokenizer(Some(PreTokenizerWrapper::deserialize(splitting)?));
            }
            (Class::Qwen2, _) if tokenizer.get_normalizer().is_none() => {
                tokenizer.with_normalizer(Some(NFC))?;
            }
            _ => {}
        }
        Ok(())
    }

    /// The normalizer and the pre-tokenizer that a byte-level class puts in place of the file's.
    fn steps_of_class(&self) -> Option<(Value, Value)> {
        let bytes = |splits: bool| {
            let adds_space = self.flag("add_prefix_space").unwrap_or(false);
            json!({"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": false, "use_regex": splits})
        };
        let words = json!({"type": "Split", "pattern": {"Regex": QWEN2_WORDS}, "behavior": "Isolated", "invert": false});
        match self.class {
            Class::Gpt2 => Some((Value::Null, bytes(true))),
            Class::Qwen2 => Some((
                json!({"type": "NFC"}),
                json!({"type": "Sequence", "pretokenizers": [words, bytes(false)]}),
            )),
            Class::Llama | Class::Other => None,
        }
    }

    /// Whether transformers would encode or decode otherwise than this tokenizer, for its class's sake.
    pub fn class_would_change(&self, tokenizer: &tokenizers::Tokenizer) -> bool {
        let Some((normalizer, splitting)) = self.steps_of_class() else {
            return false;
        };
        // Offsets change no id.
        let own_splitting = json!(tokenizer.get_pre_tokenizer()).to_string();
        let own_splitting =
            own_splitting.replace("\"trim_offsets\":true", "\"trim_offsets\":false");
        let is_same = json!(tokenizer.get_normalizer()) == normalizer
            && serde_json::from_str(&own_splitting).is_ok_and(|own: Value| own == splitting)
            && matches!(tokenizer.get_decoder(), Some(DecoderWrapper::ByteLevel(_)));
        !is_same && !self.is_class_forced
    }
}

/// A byte-level decoder takes each letter of a token for a byte, so it would garble an added `café`.
/// Such a token is first respelled in that decoder's alphabet.
fn respell_for_decoder(
    tokenizer: &mut tokenizers::Tokenizer,
    text: &str,
) -> tokenizers::Result<()> {
    let id = tokenizer.token_to_id(text).expect("it was added");
    let is_right = tokenizer.decode(&[id], false)?.trim() == text.trim();
    let Some(decoder) = tokenizer.get_decoder().filter(|_| !is_right).cloned() else {
        return Ok(());
    };
    let mut spelling = NormalizedString::from(text);
    ByteLevel::new().normalize(&mut spelling)?;
    let whole = ReplacePattern::Regex(format!("^{}$", fancy_regex::escape(text)));
    let respell = DecoderWrapper::Replace(Replace::new(whole, spelling.get())?);
    let rest = match decoder {
        DecoderWrapper::Sequence(steps) => steps.get_decoders().to_vec(),
        only => vec![only],
    };
    tokenizer.with_decoder(Some(Sequence::new([vec![respell], rest].concat())));
    Ok(())
}

/// From its text, or from an object with its `content`.
fn added_token(token: &Value, is_special: bool) -> Option<AddedToken> {
    let content = token.as_str().or(token["content"].as_str())?;
    let flag = |key: &str| token[key].as_bool();
    let is_special = is_special || flag("special") == Some(true);
    let token = AddedToken::from(content, is_special)
        .single_word(flag("single_word") == Some(true))
        .lstrip(flag("lstrip") == Some(true))
        .rstrip(flag("rstrip") == Some(true));
    Some(token.normalized(flag("normalized").unwrap_or(!is_special)))
}

impl Pretrained {
    /// The token ids of a text, with any special tokens that the tokenizer adds. It reads the
    /// tokenizer anew each time.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>, Error> {
        let encoding = self.tokenizer()?.inner.encode_fast(text, true);
        let encoding = encoding.in_file(&self.tokenizer_folder.join(TOKENIZER_FILE))?;
        Ok(encoding.get_ids().to_vec())
    }

    pub(crate) fn tokenizer(&self) -> Result<Tokenizer, Error> {
        let path = self.tokenizer_folder.join(TOKENIZER_FILE);
        let failed =
            |error| Error::caused(&path, format!("text needs this tokenizer: {error}"), error);
        let mut inner = tokenizers::Tokenizer::from_file(&path).map_err(failed)?;
        // A saved tokenizer may pad and truncate, which would change rows without a word.
        inner.with_padding(None);
        inner.with_truncation(None).map_err(failed)?;

        let config = TokenizerConfig::read(self)?;
        config.amend(&mut inner).map_err(failed)?;
        // They are matched in the text as it is, and are kept when ids are decoded.
        let token = |text| AddedToken::from(text, false).normalized(false);
        let added = self.added_tokens.texts.iter().map(token);
        inner.add_tokens(added).map_err(failed)?;
        if !config.is_class_forced {
            for text in &self.added_tokens.texts {
                respell_for_decoder(&mut inner, text).map_err(failed)?;
            }
        }
        let named = config.named_tokens();
        let eos = named.get("eos_token").and_then(Value::as_str);
        Tokenizer::new(inner, eos).map_err(failed)
    }
}
