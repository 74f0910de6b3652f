use std::{ops::ControlFlow, path::PathBuf};

use burn::prelude::*;
use burn_shard::download;
use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};
use serde_json::json;

use crate::{
    Devices, Error, Offload, Precision, Pretrained, Quantization, Setting,
    devices::{Hardware, Ranks},
    error::InFile,
    family::Cache,
    hf::{self, Conversation, Omission, Tokenizer},
};

/// The settings of a reply. [`Generate::run`] writes it, with a cache of keys and values.
///
/// ```no_run
/// use std::ops::ControlFlow;
///
/// let mut settings = burn_shard_llm::Generate::new("runs/first/model", "What is a mesh?");
/// settings.temperature = 0.7;
/// settings.run(|text| ControlFlow::Continue(print!("{text}")))?;
/// # Ok::<(), burn_shard_llm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Generate {
    /// A model's folder or hub id.
    pub model: PathBuf,
    /// The branch, tag or commit of a model on the hub. By default, `main`.
    pub revision: Option<String>,
    /// The folder of a LoRA adapter from PEFT or from a run, which is applied to the model.
    pub adapter: Option<PathBuf>,
    /// Whether to hold the linear layers in the blocks in fewer bits. By default, as the adapter was trained.
    pub quantize: Option<Quantization>,
    /// A file with a chat template to use in place of the model's.
    pub chat_template: Option<PathBuf>,
    /// The user's message, or for a model without a chat template, a text to continue.
    pub prompt: String,
    /// A system message.
    pub system: Option<String>,
    /// Whether to continue the prompt as it is, even if the model has a chat template.
    pub raw: bool,
    /// Where to compute.
    pub devices: Devices,
    /// Whether to make one mesh of the `devices` of every rank that `mpirun` or `srun` has started. Only
    /// rank 0 then returns. It needs the `mpi` feature.
    pub mpi: bool,
    /// With `mpi`, whether to use [hybrid sharding](burn_shard::Mesh::with_hybrid_sharding).
    pub hybrid: bool,
    /// The dtype to compute in.
    pub precision: Precision,
    /// Where the weights go that do not stay on the members. No result changes.
    pub offload: Option<Offload>,
    /// The most bytes of tensors on all members together. With `offload` and without a limit, no
    /// weight stays.
    pub memory_limit: Option<u64>,
    /// The most tokens to add. The model's context may end the reply sooner.
    pub max_tokens: usize,
    /// Divides the logits before a token is drawn. With 0, the likeliest is taken.
    pub temperature: f64,
    /// Draws only from the likeliest tokens that together have this probability.
    pub top_p: f64,
    /// Decides the draws.
    pub seed: u64,
}

impl Generate {
    /// The default settings, whose fields can then be changed.
    pub fn new(model: impl Into<PathBuf>, prompt: impl Into<String>) -> Self {
        Self {
            model: model.into(),
            revision: None,
            adapter: None,
            quantize: None,
            chat_template: None,
            prompt: prompt.into(),
            system: None,
            raw: false,
            devices: Devices::Cpu(1),
            mpi: false,
            hybrid: false,
            precision: Precision::F32,
            offload: None,
            memory_limit: None,
            max_tokens: 128,
            temperature: 0.0,
            top_p: 1.0,
            seed: 0,
        }
    }

    /// Gives `write` each piece of the reply as it comes, until that breaks off. It returns the ids of
    /// the reply's tokens.
    pub fn run(&self, mut write: impl FnMut(&str) -> ControlFlow<()>) -> Result<Vec<u32>, Error> {
        use Setting::{ChatTemplate, Raw};
        if !(0.0..f64::INFINITY).contains(&self.temperature) {
            return Err(Setting::Temperature.refuse(format!(
                "the temperature must be finite and not negative, not {}",
                self.temperature
            )));
        } else if !(f64::MIN_POSITIVE..=1.0).contains(&self.top_p) {
            return Err(Setting::TopP.refuse(format!(
                "top-p must be above 0 and at most 1, not {}",
                self.top_p
            )));
        } else if self.raw && self.chat_template.is_some() {
            return Err(ChatTemplate.refuse(format!("{ChatTemplate} does nothing with {Raw}")));
        }
        let ranks = Ranks::new(self.mpi, self.hybrid)?;
        let hardware = Hardware::new(&self.devices, ranks, self.precision)?;
        hardware.set_residency(self.offload.as_ref(), self.memory_limit)?;
        let pretrained = Pretrained::open_at(&self.model, self.revision.as_deref())?
            .with_adapter(self.adapter.as_deref())?
            .with_chat_template(self.chat_template.as_deref())?;
        let tokenizer = pretrained.tokenizer()?;
        let config = pretrained.architecture();
        let (text, adds_special) = self.text(&pretrained, &tokenizer)?;
        let encoded = tokenizer.inner.encode_fast(text, adds_special);
        let mut pending = encoded.in_file(pretrained.folder())?.get_ids().to_vec();
        let window = config.window_limit().unwrap_or(usize::MAX);
        let limit = config.context.min(window);
        if !(1..=limit).contains(&pending.len()) {
            return Err(Setting::Prompt.refuse(format!(
                "the prompt has {} tokens, but the model takes 1 to {limit}",
                pending.len()
            )));
        } else if let Some(id) = pending.iter().find(|id| **id as usize >= config.vocab_size) {
            return Err(Setting::Prompt.refuse(format!(
                "the tokenizer's id {id} is outside the vocabulary of {} tokens",
                config.vocab_size
            )));
        }

        let stops = pretrained.stop_tokens(&tokenizer)?;
        let model = match (pretrained.quantization(self.quantize), self.precision) {
            // Widening every weight for every token would take longer than the products.
            (None, Precision::F32) => pretrained.load(&hardware.device)?,
            (quantization, _) => {
                pretrained.load_compact(&hardware.device, quantization, &mut |_| ())?
            }
        };
        let model = hardware.view(&model)?;
        let mut cache = Cache::default();
        let mut draws = Xoshiro256PlusPlus::seed_from_u64(self.seed);
        let mut reply = Vec::new();
        // How a token is spelled can depend on those before it, so the prompt's last ones lead in.
        let mut stream = tokenizer.inner.decode_stream(true);
        for id in &pending[pending.len().saturating_sub(8)..] {
            let _ = stream.step(*id);
        }
        // The stream holds back bytes that make no character, which are still part of the reply.
        let held_back = |ids: &[u32]| tokenizer.inner.decode(ids, true).unwrap_or_default();
        let mut shown = 0;
        while reply.len() < self.max_tokens && cache.tokens + pending.len() <= limit {
            let ids = TensorData::new(pending.clone(), [1, pending.len()]);
            let logits = model.next_logits(Tensor::from_data(ids, &hardware.device), &mut cache);
            let logits: Vec<f64> = download(&logits)?.iter().collect();
            if !logits.iter().all(|logit| logit.is_finite()) {
                return Err(Error::NonFinite("the model's logits are not finite".into()));
            }
            let draw = (draws.next_u64() >> 11) as f64 / (1u64 << 53) as f64;
            let token = self.choose(&logits, draw);
            if stops.contains(&token) {
                break;
            }
            reply.push(token);
            pending = vec![token];
            let piece = stream.step(token).unwrap_or_else(|_| {
                stream = tokenizer.inner.decode_stream(true);
                Some(held_back(&reply[shown..]))
            });
            if piece.is_some() {
                shown = reply.len();
            }
            if write(&piece.unwrap_or_default()).is_break() {
                return Ok(reply);
            }
        }
        let _ = write(&held_back(&reply[shown..]));
        Ok(reply)
    }

    /// The text to continue, and whether the tokenizer is to add its special tokens.
    fn text(
        &self,
        pretrained: &Pretrained,
        tokenizer: &Tokenizer,
    ) -> Result<(String, bool), Error> {
        let template = match self.raw {
            true => None,
            false => pretrained.chat_template(Some(hf::now()))?,
        };
        let Some(template) = template else {
            return match self.system {
                Some(_) => {
                    Err(Setting::System.refuse("a system message needs the model's chat template"))
                }
                None => Ok((tokenizer.without_bos(&self.prompt).to_owned(), true)),
            };
        };
        let system = self.system.iter();
        let system = system.map(|text| json!({"role": "system", "content": text}));
        let user = json!({"role": "user", "content": self.prompt});
        let conversation = Conversation {
            messages: system.chain([user]).collect(),
            ..Conversation::default()
        };
        let rendered = template
            .render(&conversation, true)
            .map_err(|problem| Setting::ChatTemplate.refuse(problem))?;
        let omissions = template.omissions(&conversation, true);
        if omissions.iter().any(|(_, part)| *part == Omission::System) {
            return Err(Setting::System.refuse(format!(
                "the model's chat template leaves the system message out: put it into {}, or give \
                 another {}",
                Setting::Prompt,
                Setting::ChatTemplate
            )));
        }
        Ok((rendered.text, false))
    }

    /// `draw` is uniform in `[0, 1)`.
    fn choose(&self, logits: &[f64], draw: f64) -> u32 {
        let mut ranked: Vec<_> = (0..).zip(logits.iter().copied()).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        if self.temperature == 0.0 {
            return ranked[0].0;
        }
        let mut sums = Vec::new();
        let mut sum = 0.0;
        for (_, logit) in &ranked {
            sum += ((logit - ranked[0].1) / self.temperature).exp();
            sums.push(sum);
        }
        let last = sums.partition_point(|sum| *sum < self.top_p * sums[sums.len() - 1]);
        let drawn = sums.partition_point(|sum| *sum <= draw * sums[last]);
        ranked[drawn.min(last)].0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_tempered_and_trimmed_probabilities() {
        let mut settings = Generate::new("", "");
        let logits = [0.1, 0.6, 0.3].map(|probability: f64| 2.0 * probability.ln());
        assert_eq!(settings.choose(&logits, 0.99), 1);
        settings.temperature = 2.0;
        assert_eq!(
            [0.0, 0.59, 0.61, 0.89, 0.91].map(|draw| settings.choose(&logits, draw)),
            [1, 1, 2, 2, 0]
        );
        settings.top_p = 0.8;
        assert_eq!(
            [0.66, 0.67, 0.999].map(|draw| settings.choose(&logits, draw)),
            [1, 2, 2]
        );
    }
}
