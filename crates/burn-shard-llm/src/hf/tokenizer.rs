//! A model's tokenizer as transformers 5 loads it: `tokenizer.json`, amended by the files beside it.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use tokenizers::{
    AddedToken, Encoding, NormalizerWrapper, PreTokenizerWrapper,
    normalizers::NFC,
    pre_tokenizers::metaspace::{Metaspace, PrependScheme},
};

use super::{Pretrained, TOKENIZER_FILE, optional_json};
use crate::{Error, error::InFile};

/// The order in which those that the vocabulary lacks get their ids.
const USUAL_TOKENS: [&str; 7] = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"];

/// `tokenizer_config.json`, with what older folders keep in other files.
pub(super) struct TokenizerConfig {
    keys: Map<String, Value>,
    /// By id.
    added: BTreeMap<u64, AddedToken>,
    class: Class,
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
        let name = keys
            .get("tokenizer_class")
            .unwrap_or(&config["tokenizer_class"]);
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
        Ok(Self { keys, added, class })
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
        let keys = keys.as_object().into_iter().flatten();
        keys.filter_map(|(key, token)| {
            Some((key.clone(), json!(added_token(token, true)?.content)))
        })
        .collect()
    }

    /// The tokens that are declared without an id.
    fn special_tokens(&self) -> Vec<AddedToken> {
        let named = self.named_tokens();
        let usual = USUAL_TOKENS.map(|name| format!("{name}_token"));
        let names = usual.iter().chain(named.keys());
        let named = names.filter_map(|name| self.keys.get(name).or(named.get(name)));
        let lists = ["extra_special_tokens", "additional_special_tokens"].into_iter();
        let listed = lists
            .filter_map(|key| self.keys.get(key)?.as_array())
            .next();
        let all = named.chain(listed.into_iter().flatten());
        all.filter_map(|token| added_token(token, true)).collect()
    }

    fn flag(&self, key: &str) -> Option<bool> {
        self.keys.get(key)?.as_bool()
    }

    /// Returns whether that may change any ids.
    fn amend(&self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<bool> {
        let mut is_changed = self.amend_steps(tokenizer)?;
        is_changed |= tokenizer.add_tokens(self.added.values().cloned())? > 0;
        for token in self.special_tokens() {
            let known = tokenizer.get_added_vocabulary().get_vocab();
            if !known.contains_key(&token.content) {
                is_changed |= tokenizer.add_tokens([token])? > 0;
            }
        }
        if self.flag("split_special_tokens") == Some(true) {
            tokenizer.set_encode_special_tokens(true);
            is_changed = true;
        }
        Ok(is_changed)
    }

    /// transformers replaces every step by its class's. Here a byte-level tokenizer keeps its way of
    /// splitting words, with which the model was trained.
    fn amend_steps(&self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<bool> {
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
            (Class::Gpt2, Some(PreTokenizerWrapper::ByteLevel(own)))
                if own.add_prefix_space != adds_space.unwrap_or(false) =>
            {
                let amended = own.add_prefix_space(adds_space.unwrap_or(false));
                tokenizer.with_pre_tokenizer(Some(amended));
            }
            (Class::Qwen2, _) if tokenizer.get_normalizer().is_none() => {
                tokenizer.with_normalizer(Some(NFC))?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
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

pub(crate) struct Tokenizer {
    pub inner: tokenizers::Tokenizer,
    /// Its `eos_token`.
    pub eos: Option<u32>,
    /// The text of the tokens that it puts before any text.
    bos: String,
    /// Whether it may give other ids than `tokenizer.json` alone.
    pub is_amended: bool,
}

impl Tokenizer {
    /// The text without the tokens that will be put before it in any case.
    pub fn without_bos<'a>(&self, text: &'a str) -> &'a str {
        text.strip_prefix(&self.bos).unwrap_or(text)
    }

    /// Its first `count` tokens are those of the whole text. It has more unless the text has no more.
    ///
    /// Tokenizing takes some 200 times a text's size, so ever longer starts of the text are tried,
    /// until two agree.
    pub fn encode_start(
        &self,
        text: &str,
        adds_special: bool,
        count: usize,
    ) -> Result<Encoding, String> {
        const MARGIN: usize = 1 << 12;
        let encode = |bytes: usize| {
            let start = &text[..text.floor_char_boundary(bytes)];
            (self.inner.encode(start, adds_special)).map_err(|error| error.to_string())
        };
        let mut bytes = 2 * count + MARGIN;
        while 2 * bytes < text.len() {
            let shorter = encode(bytes)?.get_ids().get(..=count).map(<[u32]>::to_vec);
            if let Some(shorter) = shorter {
                let longer = encode(bytes + MARGIN.max(bytes / 8))?;
                if longer.get_ids().starts_with(&shorter) {
                    return Ok(longer);
                }
            }
            bytes *= 2;
        }
        encode(text.len())
    }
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
        let failed = |error| Error::file(&path, format!("text needs this tokenizer: {error}"));
        let mut inner = tokenizers::Tokenizer::from_file(&path).map_err(failed)?;
        // A saved tokenizer may pad and truncate, which would change rows without a word.
        inner.with_padding(None);
        inner.with_truncation(None).map_err(failed)?;

        let config = TokenizerConfig::read(self)?;
        let is_amended = config.amend(&mut inner).map_err(failed)?;
        inner
            .add_tokens(self.added_tokens.tokens())
            .map_err(failed)?;
        let named = config.named_tokens();
        let eos = named.get("eos_token").and_then(Value::as_str);
        let sample = inner.encode("a", true).map_err(failed)?;
        let added = sample.get_special_tokens_mask().iter();
        let added = added.take_while(|is_added| **is_added == 1).count();
        Ok(Tokenizer {
            eos: eos.and_then(|token| inner.token_to_id(token)),
            bos: sample.get_tokens()[..added].concat(),
            inner,
            is_amended,
        })
    }
}
