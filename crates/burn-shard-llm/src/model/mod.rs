//! A language model: a family's backbone and an output layer. It knows nothing of sharding.
//!
//! [`CausalLm`] holds the family's module behind a `dyn`, so the loader, the trainer, LoRA and the export
//! have no type parameter and are compiled once.

mod config;
mod module;

use std::collections::HashMap;

use burn::{module::ModuleVisitor, prelude::*};
use burn_shard::NamedParams;

use crate::family::{
    Architecture, Backbone, Cache, Inputs, Mode, Pass, Table, TableWeight, WeightLayout,
};
pub(crate) use config::ModelConfig;

/// A decoder-only language model of any [family](crate::family). Those of this crate have no dropout.
///
/// A parameter's path and shape are those that transformers gives it. Get one from
/// [`Pretrained::load`](crate::Pretrained::load). It computes on the device of its input, and fetches
/// any weight that is elsewhere.
///
/// ```no_run
/// use burn::prelude::*;
/// use burn_shard::{Gradients, Mesh};
/// use burn_shard_llm::Pretrained;
///
/// let mesh = Mesh::cpu(2)?;
/// let device = mesh.device().autodiff();
/// let model = Pretrained::open("HuggingFaceTB/SmolLM2-135M")?.load(&device)?.with_recompute(true);
///
/// let ids = Tensor::<2, Int>::from_ints([[504, 2644, 2643, 335]], &device);
/// assert_eq!(model.forward(ids.clone()).dims(), [1, 4, model.architecture().vocab_size]);
/// let grads = Gradients::of(&model, model.loss(ids.clone()).backward());
///
/// let only_the_last = Tensor::from_ints([[-100, -100, -100, 260]], &device);
/// let losses = model.token_losses(ids, only_the_last);
/// # Ok::<(), burn_shard_llm::Error>(())
/// ```
///
/// # Panics
///
/// A forward pass panics on rows that are longer than GPT-2's positions, or than a sliding window that
/// the family does not apply. It also panics if one of Burn's own calls has unfrozen a weight that was
/// [loaded frozen](crate::Pretrained::load_frozen) in half precision.
#[derive(Clone, Debug)]
pub struct CausalLm {
    backbone: Backbone,
    head: Table,
    pub(crate) config: ModelConfig,
    recompute: bool,
}

impl CausalLm {
    /// Keeps only each block's input for the backward pass, which runs the block again.
    #[must_use]
    pub fn with_recompute(self, recompute: bool) -> Self {
        Self { recompute, ..self }
    }

    /// Its sizes, as its config gives them.
    pub fn architecture(&self) -> &Architecture {
        &self.config.architecture
    }

    /// The logits `[rows, tokens, vocabulary]` of the token after each of `ids`. Attention is causal,
    /// so padding on the right changes nothing before it.
    pub fn forward(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let [rows, tokens] = ids.dims();
        let (hidden, head) = self.hidden(ids.into(), None);
        let logits = head.logits(hidden);
        let [_, vocabulary] = logits.dims();
        logits.reshape([rows, tokens, vocabulary])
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
        let shape = ids.dims();
        self.losses(ids.into(), targets).reshape(shape)
    }

    /// Like [`CausalLm::token_losses`], with the rows laid end to end.
    pub(crate) fn losses(&self, inputs: Inputs, targets: Tensor<2, Int>) -> Tensor<1> {
        let (hidden, head) = self.hidden(inputs, None);
        head.cross_entropy(hidden, targets.flatten(0, 1))
    }

    /// The logits `[1, vocabulary]` after one row of tokens that follow those in the cache.
    pub(crate) fn next_logits(&self, ids: Tensor<2, Int>, cache: &mut Cache) -> Tensor<2> {
        let tokens = ids.dims()[1];
        let (hidden, head) = self.hidden(ids.into(), Some(cache));
        cache.tokens += tokens;
        head.logits(hidden.narrow(0, tokens - 1, 1))
    }

    /// The final hidden states, and the output layer's weight.
    pub(crate) fn hidden(
        &self,
        inputs: Inputs,
        cache: Option<&mut Cache>,
    ) -> (Tensor<2>, TableWeight) {
        let device = inputs.ids.device();
        let mode = match cache {
            Some(cache) => Mode::Cached(cache),
            None if self.recompute => Mode::Recompute,
            None => Mode::Plain,
        };
        let pass = Pass::new(inputs, mode);
        if let Some(window) = self.architecture().window_limit() {
            pass.check_length(window);
        }
        let is_elsewhere = self.devices().iter().any(|own| *own != device);
        let view = is_elsewhere.then(|| {
            self.on_device(&device)
                .expect("the model has only float weights")
        });
        let this = view.as_deref().unwrap_or(self);
        (this.backbone.forward(pass), TableWeight::of(&this.head))
    }

    /// The layout of each linear layer's weight, by its name.
    pub(crate) fn linear_weights(&self) -> HashMap<String, WeightLayout> {
        #[derive(Default)]
        struct Finder {
            path: Vec<String>,
            found: HashMap<String, WeightLayout>,
        }
        impl ModuleVisitor for Finder {
            fn enter_module(&mut self, name: &str, container: &str) {
                self.path.push(name.to_owned());
                if let ("weight", Some(layout)) = (name, WeightLayout::of_container(container)) {
                    self.found.insert(self.path.join("."), layout);
                }
            }

            fn exit_module(&mut self, _name: &str, _container: &str) {
                self.path.pop();
            }
        }
        let mut finder = Finder::default();
        self.visit(&mut finder);
        finder.found
    }
}
