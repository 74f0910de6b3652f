//! The models. They know nothing of sharding, and their parameters have Hugging Face's names and
//! layouts.
//!
//! Between blocks, activations are `[rows × tokens, width]`. With three dimensions, Burn may compute
//! a whole weight gradient for every row before it adds them up.

mod blocks;
mod gpt2;
mod inputs;
mod layers;
mod llama;
mod rotary;

use burn::{
    module::Param,
    prelude::*,
    tensor::activation::{gelu, gelu_approximate, relu, silu},
};
use burn_shard::{NamedParams, ops};

pub(crate) use blocks::Cache;
use blocks::Mode;
use gpt2::Gpt2;
pub(crate) use gpt2::Gpt2Config;
pub(crate) use inputs::{Inputs, Packing};
pub(crate) use layers::Layout;
use llama::Llama;
pub(crate) use llama::LlamaConfig;
pub(crate) use rotary::{RotaryConfig, RotaryScaling};

/// A decoder-only language model of the Llama family or of GPT-2's. It has no dropout.
///
/// A parameter's path and shape are those that transformers gives it. Get one from
/// [`Pretrained::load`](crate::Pretrained::load). It computes on the device of its input, and fetches
/// any weight that is elsewhere.
///
/// # Panics
///
/// A forward pass panics on rows that are longer than GPT-2's positions, or than a sliding window.
#[derive(Module, Debug)]
pub struct CausalLm {
    // Exactly one is present. An enum would put its variant's name into every path.
    model: Option<Llama>,
    transformer: Option<Gpt2>,
    lm_head: Table,
    #[module(skip)]
    config: ModelConfig,
    recompute: bool,
}

/// An embedding or the output layer, which have one layout so that they can be one weight.
#[derive(Module, Debug)]
struct Table {
    weight: Param<Tensor<2>>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ModelConfig {
    pub vocab_size: usize,
    pub width: usize,
    pub layers: usize,
    /// The most tokens in a row that the model was made for.
    pub context: usize,
    /// The window of sliding attention, which equals full attention only on rows that fit into it.
    pub window: Option<usize>,
    pub tied: bool,
    pub family: Family,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Family {
    Llama(LlamaConfig),
    Gpt2(Gpt2Config),
}

impl ModelConfig {
    /// The model with lazy parameters, which hold no memory yet.
    pub fn init(&self, device: &Device) -> CausalLm {
        let table = || Table {
            weight: layers::matrix([self.vocab_size, self.width], device),
        };
        let (model, transformer) = match self.family {
            Family::Llama(llama) => (Some(llama.init(self, table(), device)), None),
            Family::Gpt2(gpt2) => (None, Some(gpt2.init(self, table(), device))),
        };
        let mut model = CausalLm {
            model,
            transformer,
            lm_head: table(),
            config: self.clone(),
            recompute: false,
        };
        if self.tied {
            let tied = model.tie(self.embedding(), "lm_head.weight");
            tied.expect("the two tables are alike");
        }
        model
    }

    /// The name of the input embedding's weight.
    pub fn embedding(&self) -> &'static str {
        match self.family {
            Family::Llama(_) => "model.embed_tokens.weight",
            Family::Gpt2(_) => "transformer.wte.weight",
        }
    }

    pub fn layout(&self) -> Layout {
        match self.family {
            Family::Llama(_) => Layout::OutIn,
            Family::Gpt2(_) => Layout::InOut,
        }
    }

    /// About how many values a block keeps for each token until the backward pass.
    pub fn activations(&self) -> usize {
        match self.family {
            Family::Llama(llama) => {
                4 * self.width
                    + 2 * (llama.heads + llama.kv_heads) * llama.head_dim
                    + 3 * llama.inner_width
            }
            Family::Gpt2(gpt2) => 12 * self.width + 6 * gpt2.inner_width,
        }
    }
}

impl CausalLm {
    /// Keeps only each block's input for the backward pass, which runs the block again.
    #[must_use]
    pub fn with_recompute(self, recompute: bool) -> Self {
        Self { recompute, ..self }
    }

    pub(crate) fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// The logits `[rows, tokens, vocabulary]` of the token after each of `ids`. Attention is causal,
    /// so padding on the right changes nothing before it.
    pub fn forward(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let [rows, tokens] = ids.dims();
        let (hidden, head) = self.hidden(ids.into(), None);
        ops::project(hidden, head).reshape([rows, tokens, self.config.vocab_size])
    }

    /// The mean cross-entropy of each token after the first, given those before it.
    pub fn loss(&self, ids: Tensor<2, Int>) -> Tensor<1> {
        let len = ids.dims()[1] - 1;
        self.token_losses(ids.clone().narrow(1, 0, len), ids.narrow(1, 1, len))
            .mean()
    }

    /// The cross-entropy of `targets`, the token that should follow each of `ids`, without ever
    /// holding all the logits. All are `[rows, tokens]`, and a negative target has a loss of 0.
    pub fn token_losses(&self, ids: Tensor<2, Int>, targets: Tensor<2, Int>) -> Tensor<2> {
        self.losses(ids.into(), targets)
    }

    /// Like [`CausalLm::token_losses`].
    pub(crate) fn losses(&self, inputs: Inputs, targets: Tensor<2, Int>) -> Tensor<2> {
        let (shape, (hidden, head)) = (inputs.ids.dims(), self.hidden(inputs, None));
        ops::linear_cross_entropy(hidden, head, targets.flatten(0, 1)).reshape(shape)
    }

    /// The logits `[1, vocabulary]` after one row of tokens that follow those in the cache.
    pub(crate) fn next_logits(&self, ids: Tensor<2, Int>, cache: &mut Cache) -> Tensor<2> {
        let (tokens, (hidden, head)) = (ids.dims()[1], self.hidden(ids.into(), Some(cache)));
        cache.tokens += tokens;
        ops::project(hidden.narrow(0, tokens - 1, 1), head)
    }

    /// The final hidden states, and the output layer's weight.
    fn hidden(&self, inputs: Inputs, cache: Option<&mut Cache>) -> (Tensor<2>, Tensor<2>) {
        let Inputs {
            ids,
            offset,
            packing,
        } = inputs;
        let mode = match cache {
            Some(cache) => Mode::Cached(cache),
            None if self.recompute => Mode::Recompute,
            None => Mode::Plain,
        };
        let longest = packing
            .as_ref()
            .map_or(ids.dims()[1], |packing| packing.longest);
        let (end, device) = (mode.start() + longest, ids.device());
        let limit = self
            .transformer
            .as_ref()
            .map(|_| self.config.context)
            .or(self.config.window);
        assert!(
            limit.is_none_or(|limit| end <= limit),
            "a row has {end} tokens, but the model takes {limit:?}"
        );

        let is_elsewhere = self.devices().iter().any(|own| *own != device);
        let view = is_elsewhere.then(|| {
            self.on_device(&device)
                .expect("the model has only float weights")
        });
        let this = view.as_deref().unwrap_or(self);
        let embed = |table: &Table| {
            let embedded = ops::embedding(table.weight.val(), ids);
            match offset {
                Some(offset) => offset.cast(embedded.dtype()) + embedded,
                None => embedded,
            }
        };
        let hidden = match (&this.model, &this.transformer) {
            (Some(llama), _) => llama.forward(embed(&llama.embed_tokens), packing, mode),
            (_, Some(gpt2)) => gpt2.forward(embed(&gpt2.wte), packing, mode),
            (None, None) => unreachable!("a model has a backbone"),
        };
        (hidden, this.lm_head.weight.val())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    Relu,
}

impl Activation {
    fn apply(self, x: Tensor<2>) -> Tensor<2> {
        match self {
            Self::Silu => silu(x),
            Self::Gelu => gelu(x),
            Self::GeluTanh => gelu_approximate(x),
            Self::Relu => relu(x),
        }
    }
}
