//! The models. They know nothing of sharding, and their fields have Hugging Face's names.
//!
//! Between blocks, activations are `[rows × tokens, width]`. With three dimensions, Burn's `Linear`
//! may compute a whole weight gradient for every row before it adds them up.

mod attention;
mod gpt2;
mod llama;
mod rotary;

use burn::{
    module::Param,
    nn::EmbeddingConfig,
    prelude::*,
    tensor::activation::{gelu, gelu_approximate, relu, silu},
};

use gpt2::Gpt2;
pub(crate) use gpt2::Gpt2Config;
use llama::Llama;
pub(crate) use llama::LlamaConfig;
pub(crate) use rotary::{RotaryConfig, RotaryScaling};

/// A decoder-only language model of the Llama family or of GPT-2's. It has no dropout.
///
/// A parameter's path is its Hugging Face name, except that Burn's norms call their weight `gamma`
/// and their bias `beta`. Get one from [`Pretrained::load`](crate::Pretrained::load).
#[derive(Module, Debug)]
pub struct CausalLm {
    // Exactly one is present. An enum would put its variant's name into every path.
    model: Option<Llama>,
    transformer: Option<Gpt2>,
    lm_head: Head,
}

/// The output layer, in an embedding's layout, so that the two can be one weight.
#[derive(Module, Debug)]
struct Head {
    weight: Param<Tensor<2>>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ModelConfig {
    pub vocab_size: usize,
    pub width: usize,
    pub layers: usize,
    /// The most tokens in a row that the model was made for.
    pub context: usize,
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
        let table = || EmbeddingConfig::new(self.vocab_size, self.width).init(device);
        let embedding = table();
        let weight = if self.tied {
            embedding.weight.clone()
        } else {
            table().weight
        };
        let (model, transformer) = match &self.family {
            Family::Llama(llama) => (Some(llama.init(self, embedding, device)), None),
            Family::Gpt2(gpt2) => (None, Some(gpt2.init(self, embedding, device))),
        };
        CausalLm {
            model,
            transformer,
            lm_head: Head { weight },
        }
    }
}

impl CausalLm {
    /// The logits `[rows, tokens, vocabulary]` of the token after each of `ids`. Attention is causal,
    /// so padding on the right changes nothing before it.
    pub fn forward(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let [rows, tokens] = ids.dims();
        let logits = self.flat_logits(ids);
        let [_, vocabulary] = logits.dims();
        logits.reshape([rows, tokens, vocabulary])
    }

    /// The sum of `weights` times the cross-entropy of `targets`, the token that should follow each
    /// of `ids`. All three are `[rows, tokens]`, and a target with no weight may be any valid token.
    pub fn loss(
        &self,
        ids: Tensor<2, Int>,
        targets: Tensor<2, Int>,
        weights: Tensor<2>,
    ) -> Tensor<1> {
        let logits = self.flat_logits(ids);
        let [count, _] = logits.dims();
        // Only the targets' log-probabilities are formed, which spares passes over all the logits.
        let max = logits.clone().detach().max_dim(1);
        let target = logits.clone().gather(1, targets.reshape([count, 1])) - max.clone();
        let entropy = (logits - max).exp().sum_dim(1).log() - target;
        (entropy * weights.reshape([count, 1])).sum()
    }

    fn flat_logits(&self, ids: Tensor<2, Int>) -> Tensor<2> {
        let hidden = match (&self.model, &self.transformer) {
            (Some(llama), _) => llama.forward(ids),
            (_, Some(gpt2)) => gpt2.forward(ids),
            (None, None) => unreachable!("a model has a backbone"),
        };
        hidden.matmul(self.lm_head.weight.val().transpose())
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
