//! From a text of any length to its tokens. Tokenizing takes some 200 times a text's size, so a long one
//! is taken in windows.

/// The bytes of a window, and those at its edges whose tokens may depend on what lies beyond.
const WINDOW: usize = if cfg!(test) { 256 } else { 1 << 18 };
const MARGIN: usize = if cfg!(test) { 16 } else { 1 << 11 };

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Token {
    pub id: u32,
    /// The byte of the text at which it ends.
    pub end: usize,
}

pub(crate) struct Tokenizer {
    pub inner: tokenizers::Tokenizer,
    /// Its `eos_token`.
    pub eos: Option<u32>,
    /// The tokens that it puts before any text, and after it.
    pub prefix: Vec<u32>,
    pub suffix: Vec<u32>,
    /// The text of the prefix.
    bos: String,
}

impl Tokenizer {
    pub(super) fn new(inner: tokenizers::Tokenizer, eos: Option<&str>) -> tokenizers::Result<Self> {
        let sample = inner.encode("a", true)?;
        let (ids, is_added) = (sample.get_ids(), sample.get_special_tokens_mask());
        let start = is_added.iter().take_while(|flag| **flag == 1).count();
        let end = is_added.iter().rposition(|flag| *flag == 0);
        Ok(Self {
            eos: eos.and_then(|token| inner.token_to_id(token)),
            prefix: ids[..start].to_vec(),
            suffix: ids[end.map_or(start, |last| last + 1)..].to_vec(),
            bos: sample.get_tokens()[..start].concat(),
            inner,
        })
    }

    /// The text without the tokens that will be put before it in any case.
    pub fn without_bos<'a>(&self, text: &'a str) -> &'a str {
        text.strip_prefix(&self.bos).unwrap_or(text)
    }

    pub fn is_special(&self, id: u32) -> bool {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&id).is_some_and(|token| token.special)
    }

    /// The tokens of a text, without prefix or suffix. It may stop once it has more than `count`.
    pub fn encode(&self, text: &str, count: usize) -> Result<Vec<Token>, String> {
        let mut width = count
            .saturating_mul(8)
            .saturating_add(8 * MARGIN)
            .min(WINDOW);
        let (mut tokens, mut end) = self.window(text, 0, width)?;
        while end < text.len() {
            // Two windows overlap, and are joined where they agree.
            let after =
                |tokens: &[Token], byte: usize| tokens.partition_point(|own| own.end <= byte);
            let overlap = width / 2;
            let before = tokens[..after(&tokens, end - overlap.min(4 * MARGIN))].last();
            let start = before.map_or(0, |token| token.end);
            let (next, next_end) = self.window(text, start, width)?;
            let shared =
                |tokens: &[Token]| after(tokens, start + MARGIN)..after(tokens, end - MARGIN);
            let (own, theirs) = (shared(&tokens), shared(&next));
            if next_end > end && !own.is_empty() && tokens[own.clone()] == next[theirs.clone()] {
                tokens.truncate(own.end);
                if tokens.len() > count {
                    break;
                }
                tokens.extend(&next[theirs.end..]);
                end = next_end;
            } else {
                // A word is longer than the overlap.
                width = 2 * next_end;
                (tokens, end) = self.window(text, 0, width)?;
            }
        }
        Ok(tokens)
    }

    /// The tokens of about this many bytes, and where those end.
    fn window(
        &self,
        text: &str,
        start: usize,
        bytes: usize,
    ) -> Result<(Vec<Token>, usize), String> {
        let start = text.floor_char_boundary(start);
        let end = text.floor_char_boundary(start + bytes);
        let encoding = self.inner.encode(&text[start..end], false);
        let encoding = encoding.map_err(|error| error.to_string())?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        let token = |(id, (_, end)): (&u32, &(usize, usize))| Token {
            id: *id,
            end: start + end,
        };
        Ok((tokens.map(token).collect(), end))
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};
    use serde_json::json;

    use super::*;

    #[test]
    fn windows_give_the_tokens_of_the_whole_text() {
        let vocab = ["a", "b", "▁", "é", "aa", "aaaa", "ab", "▁a", "▁▁", "abé"];
        let vocab = serde_json::Map::from_iter(
            (vocab.into_iter().zip(0..)).map(|(text, id)| (text.into(), json!(id))),
        );
        let merges = [
            ["▁", "▁"],
            ["a", "a"],
            ["aa", "aa"],
            ["a", "b"],
            ["▁", "a"],
            ["ab", "é"],
        ];
        let mut draws = Xoshiro256PlusPlus::seed_from_u64(0);
        for splits in [false, true] {
            let file = json!({
                "model": {"type": "BPE", "vocab": vocab, "merges": merges},
                "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": splits},
            });
            let tokenizer = Tokenizer::new(file.to_string().parse().unwrap(), None).unwrap();
            for _ in 0..60 {
                let mut draw = |below: u64| (draws.next_u64() % below) as usize;
                let mut text = String::new();
                for _ in 0..draw(900) {
                    let run = if draw(150) == 0 { draw(400) } else { 1 };
                    text += &["a", "b", " ", "é", "ab"][draw(5)].repeat(run);
                }
                let whole = tokenizer.window(&text, 0, text.len()).unwrap().0;
                assert_eq!(tokenizer.encode(&text, usize::MAX).unwrap(), whole);
                let count = draw(300);
                let start = tokenizer.encode(&text, count).unwrap();
                assert!(whole.starts_with(&start) && start.len() >= whole.len().min(count + 1));
            }
        }
    }
}
