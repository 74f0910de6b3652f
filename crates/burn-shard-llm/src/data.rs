//! Training rows from a JSONL file.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
};

use serde_json::{Map, Value};
use tokenizers::Tokenizer;

use crate::{Error, Pretrained, error::InFile, hf::TOKENIZER_FILE};

/// The label of a token that is not to be predicted.
const IGNORED: i64 = -100;

/// A row as the model sees it: `targets[i]` should follow `inputs[..=i]`. It ends at its last target.
#[derive(Debug, Default)]
pub(crate) struct Row {
    pub inputs: Vec<u32>,
    pub targets: Vec<Option<u32>>,
}

impl Row {
    fn new(ids: &[u32], labels: &[Option<u32>]) -> Self {
        match labels.iter().rposition(Option::is_some) {
            Some(last) => Self {
                inputs: ids[..last].to_vec(),
                targets: labels[1..=last].to_vec(),
            },
            None => Self::default(),
        }
    }

    pub fn target_count(&self) -> usize {
        self.targets.iter().flatten().count()
    }
}

pub(crate) struct Dataset {
    /// In file order. Rows without a target keep their place, so that batches do not shift.
    pub rows: Vec<Row>,
    /// How many rows were cut.
    pub truncated: usize,
}

impl Dataset {
    /// Reads and checks every row, and cuts it to `max_tokens`.
    pub fn read(path: &Path, model: &Pretrained, max_tokens: usize) -> Result<Self, Error> {
        let mut parser = Parser {
            model,
            tokenizer: None,
        };
        let (mut rows, mut truncated) = (Vec::new(), 0);
        let lines = BufReader::new(File::open(path).in_file(path)?).split(b'\n');
        for (line, number) in lines.zip(1..) {
            let row = parser
                .parse(&line.in_file(path)?)
                .map_err(|problem| Error::File {
                    path: path.to_owned(),
                    line: Some(number),
                    problem,
                })?;
            if let Some(Tokens { ids, labels }) = row {
                truncated += usize::from(ids.len() > max_tokens);
                let len = ids.len().min(max_tokens);
                rows.push(Row::new(&ids[..len], &labels[..len]));
            }
        }
        if rows.is_empty() {
            return Err(Error::file(path, "has no rows"));
        }
        if rows.iter().all(|row| row.targets.is_empty()) {
            let problem = format!("no row has a token to predict within its first {max_tokens}");
            return Err(Error::file(path, problem));
        }
        Ok(Self { rows, truncated })
    }
}

/// A row as the file has it, with unshifted labels.
struct Tokens {
    ids: Vec<u32>,
    labels: Vec<Option<u32>>,
}

struct Parser<'a> {
    model: &'a Pretrained,
    /// Loaded at the first row of text.
    tokenizer: Option<Tokenizer>,
}

impl Parser<'_> {
    /// Returns `None` for a blank line.
    fn parse(&mut self, line: &[u8]) -> Result<Option<Tokens>, String> {
        let line = str::from_utf8(line).map_err(|_| "is not UTF-8: save the file as UTF-8")?;
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() {
            return Ok(None);
        }
        let mut row: Map<String, Value> = serde_json::from_str(line).map_err(|error| {
            // The parser sees one line, so its own line number would mislead.
            let error = error.to_string().replace("line 1 ", "");
            format!("expected one JSON object on each line: {error}")
        })?;
        row.retain(|_, value| !value.is_null());
        match (row.contains_key("input_ids"), row.get("text")) {
            (true, _) => self.tokenized(&row).map(Some),
            (false, Some(Value::String(text))) => self.text(text).map(Some),
            (false, Some(_)) => Err("`text` is not a string".into()),
            (false, None) => {
                let fields: Vec<_> = row.keys().collect();
                Err(format!(
                    "a row needs `input_ids` or `text`, but this has {fields:?}"
                ))
            }
        }
    }

    fn tokenized(&self, row: &Map<String, Value>) -> Result<Tokens, String> {
        let ids = integers(row, "input_ids")?.unwrap_or_default();
        let beside_ids = |key| match integers(row, key)? {
            Some(list) if list.len() != ids.len() => Err(format!(
                "there are {} `input_ids`, but `{key}` has {}",
                ids.len(),
                list.len()
            )),
            list => Ok(list),
        };
        let labels = beside_ids("labels")?.unwrap_or_else(|| ids.clone());
        let mask = beside_ids("attention_mask")?.unwrap_or_default();
        let len = mask.iter().position(|seen| *seen == 0).unwrap_or(ids.len());
        if mask.iter().skip(len).any(|seen| *seen != 0) {
            return Err("`attention_mask` may hide only padding on the right".into());
        }
        let label = |label: &i64| {
            (*label != IGNORED)
                .then(|| self.token("label", *label))
                .transpose()
        };
        Ok(Tokens {
            ids: (ids[..len].iter().map(|id| self.token("token id", *id)))
                .collect::<Result<_, _>>()?,
            labels: labels[..len].iter().map(label).collect::<Result<_, _>>()?,
        })
    }

    /// The text with the tokenizer's special tokens, and the model's end-of-text token after it.
    fn text(&mut self, text: &str) -> Result<Tokens, String> {
        let tokenizer = match &mut self.tokenizer {
            Some(tokenizer) => tokenizer,
            none => none.insert(load_tokenizer(&self.model.folder().join(TOKENIZER_FILE))?),
        };
        let encoding = tokenizer
            .encode_fast(text, true)
            .map_err(|error| error.to_string())?;
        let mut ids: Vec<i64> = encoding.get_ids().iter().map(|id| i64::from(*id)).collect();
        let eos = self.model.config.eos_token.map(|id| id as i64);
        ids.extend(eos.filter(|eos| !text.is_empty() && ids.last() != Some(eos)));

        let ids = ids
            .into_iter()
            .map(|id| self.token("the tokenizer's id", id));
        let ids: Vec<_> = ids.collect::<Result<_, _>>()?;
        let labels = ids.iter().copied().map(Some).collect();
        Ok(Tokens { ids, labels })
    }

    fn token(&self, what: &str, id: i64) -> Result<u32, String> {
        let size = self.model.config.model.vocab_size;
        let token = u32::try_from(id).ok().filter(|id| (*id as usize) < size);
        token.ok_or_else(|| format!("{what} {id} is outside the vocabulary of {size} tokens"))
    }
}

fn integers(row: &Map<String, Value>, key: &str) -> Result<Option<Vec<i64>>, String> {
    let integer = |value: &Value| {
        // Tables with missing values are often written with `7.0` for 7.
        let whole = || {
            value
                .as_f64()
                .filter(|n| n.fract() == 0.0)
                .map(|n| n as i64)
        };
        let integer = value.as_i64().or_else(whole);
        integer.ok_or_else(|| format!("`{key}` holds {value}, which is not a whole number"))
    };
    match row.get(key) {
        None => Ok(None),
        Some(Value::Array(list)) => list.iter().map(integer).collect::<Result<_, _>>().map(Some),
        Some(_) => Err(format!("`{key}` is not a list")),
    }
}

fn load_tokenizer(path: &Path) -> Result<Tokenizer, String> {
    let failed = |error| format!("text needs the tokenizer {}: {error}", path.display());
    let mut tokenizer = Tokenizer::from_file(path).map_err(failed)?;
    // A saved tokenizer may pad and truncate, which would change rows without a word.
    tokenizer
        .with_padding(None)
        .with_truncation(None)
        .map_err(failed)?;
    Ok(tokenizer)
}
