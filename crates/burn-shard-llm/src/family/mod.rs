//! How to add a family of models: implement [`Family`] for its config, and [`register`] it.
//!
//! [`Pretrained`](crate::Pretrained), fine-tuning, evaluation and generation then take its folders like
//! any other. A family describes the *backbone*, from token ids to the last hidden states, as an
//! ordinary Burn module whose fields have the names that transformers gives them. The output layer and
//! the loss are added for it. Built from the [`Pass`] and the layers here, it also gets sharding, LoRA,
//! recomputation, packing and a cache for generation.
//!
//! ```
//! use burn::prelude::*;
//! use burn_shard_llm::family::{
//!     self, Activation, Architecture, BlockPass, ConfigError, ConfigJson, Family, Linear, Norm, Pass,
//!     RotaryConfig, Table,
//! };
//!
//! #[derive(Clone, Debug, PartialEq)]
//! struct TinyConfig {
//!     head_dim: usize,
//!     rotary: RotaryConfig,
//!     activation: Activation,
//! }
//!
//! #[derive(Module, Debug)]
//! struct Tiny {
//!     embed_tokens: Table,
//!     layers: Vec<Block>,
//!     norm: Norm,
//! }
//!
//! #[derive(Module, Debug)]
//! struct Block {
//!     qkv: Linear,
//!     out: Linear,
//! }
//!
//! impl Family for TinyConfig {
//!     const MODEL_TYPES: &[&str] = &["tiny"];
//!     type Backbone = Tiny;
//!
//!     fn read(json: ConfigJson<'_>) -> Result<(Architecture, Self), ConfigError> {
//!         let mut architecture = Architecture::new(
//!             "model.embed_tokens.weight",
//!             json.size("vocab_size", 1000)?,
//!             json.size("hidden_size", 64)?,
//!             json.size("num_hidden_layers", 2)?,
//!             json.size("max_position_embeddings", 512)?,
//!         );
//!         architecture.tied = json.flag("tie_word_embeddings", true)?;
//!         if json.number("logit_cap")?.is_some() {
//!             return Err(ConfigError::new("`logit_cap` is not supported"));
//!         }
//!         let config = Self {
//!             head_dim: json.size("head_dim", 16)?,
//!             rotary: RotaryConfig::read(json, architecture.context, 10_000.0)?,
//!             activation: json.activation("hidden_act", "gelu")?,
//!         };
//!         Ok((architecture, config))
//!     }
//!
//!     fn init(&self, architecture: &Architecture, device: &Device) -> Tiny {
//!         let width = architecture.width;
//!         let block = |_| Block {
//!             qkv: Linear::new(width, 3 * width, false, device),
//!             out: Linear::new(width, width, true, device),
//!         };
//!         Tiny {
//!             embed_tokens: Table::new(architecture.vocab_size, width, device),
//!             layers: (0..architecture.layers).map(block).collect(),
//!             norm: Norm::rms(width, 1e-6, device),
//!         }
//!     }
//!
//!     fn forward(&self, model: &Tiny, pass: Pass<'_>) -> Tensor<2> {
//!         let Self { head_dim, activation, .. } = *self;
//!         let rotary = pass.rotary(&self.rotary, head_dim);
//!         let embedded = pass.embed(&model.embed_tokens);
//!         let block = move |block: &Block, x: Tensor<2>, pass: BlockPass<'_>| {
//!             let qkv = block.qkv.forward(x.clone()).chunk(3, 1);
//!             let [q, k, v] = [0, 1, 2].map(|i| pass.split_heads(qkv[i].clone(), head_dim));
//!             let scale = (head_dim as f64).powf(-0.5);
//!             let attended = pass.attend(rotary.apply(q), rotary.apply(k), v, scale);
//!             x + activation.apply(block.out.forward(attended))
//!         };
//!         model.norm.forward(pass.blocks(&model.layers, embedded, block))
//!     }
//!
//!     // The rest is optional.
//!
//!     fn has_class(_model_type: &str, class: &str) -> bool {
//!         class == "TinyChatModel"
//!     }
//!
//!     fn ignores(tensor: &str) -> bool {
//!         tensor.ends_with(".causal_mask")
//!     }
//! }
//!
//! family::register::<TinyConfig>()?;
//! # Ok::<(), burn_shard_llm::Error>(())
//! ```
//!
//! The repository's `examples/new_family.rs` adds OLMo 2, and checks it against transformers.

mod built_in;
mod config;
mod erased;
mod inputs;
mod layers;
mod pass;
mod registry;
mod rotary;
mod visit;
mod weight;
mod yarn;

use std::{fmt::Debug, panic::RefUnwindSafe};

use burn::{module::ModuleDisplay, prelude::*};
use serde_json::{Map, Value};

pub use config::{ConfigError, ConfigJson};
pub(crate) use erased::{AnyFamily, Backbone, Change};
pub(crate) use inputs::{Inputs, Packing};
pub(crate) use layers::WeightLayout;
pub use layers::{Activation, Conv1D, Linear, Norm, Table};
pub use pass::{BlockPass, Pass};
pub(crate) use pass::{Cache, Mode};
pub(crate) use registry::read_config;
pub use registry::register;
pub use rotary::{Rotary, RotaryConfig};
pub(crate) use visit::{Mapper, Visitor, call_mapper, call_visitor};
pub(crate) use weight::TableWeight;

/// A family of decoder-only language models, implemented for the type that holds its config. The
/// [module](self) has an example.
pub trait Family: Clone + Debug + PartialEq + Send + Sync + RefUnwindSafe + 'static {
    /// The values of `model_type` in `config.json` that it serves.
    const MODEL_TYPES: &'static [&'static str];

    /// The model without its output layer. Its parameters are all float weights, and their paths follow
    /// the first part of [`Architecture::embedding`].
    type Backbone: Module + ModuleDisplay + Sync + 'static;

    /// Reads `config.json`. Refuse any setting that would change the arithmetic and is not implemented.
    fn read(json: ConfigJson<'_>) -> Result<(Architecture, Self), ConfigError>;

    /// Makes the backbone with lazy parameters, which a load then replaces.
    fn init(&self, architecture: &Architecture, device: &Device) -> Self::Backbone;

    /// The last hidden states of a pass's tokens, as `[rows × tokens, width]`.
    ///
    /// Positions and attention must come from the pass, which keeps packed rows apart and holds the
    /// cache. Under mixed precision the weights arrive cast, so make any constant in their dtype.
    fn forward(&self, backbone: &Self::Backbone, pass: Pass<'_>) -> Tensor<2>;

    /// Whether `architectures` in `config.json` names a class whose weights this family can use. By
    /// default, that is the model type followed by `ForCausalLM`, `LMHeadModel` or `Model`.
    fn has_class(model_type: &str, class: &str) -> bool {
        let stem = model_type.replace(['_', '-'], "");
        let mut known = ["ForCausalLM", "LMHeadModel", "Model"].into_iter();
        known.any(|end| class.eq_ignore_ascii_case(&format!("{stem}{end}")))
    }

    /// Whether a tensor in a model's files is no weight, and is to be passed over. By default, any
    /// tensor that the backbone lacks is an error.
    fn ignores(_tensor: &str) -> bool {
        false
    }

    /// Amends the `config.json` of an export. By default it stays as it was read.
    fn export(&self, _json: &mut Map<String, Value>) {}
}

/// What the rest of the crate must know of any model. The [module](self) has an example.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Architecture {
    /// The name of the input embedding's weight, such as `model.embed_tokens.weight`. Its first part is
    /// the name of the backbone.
    pub embedding: &'static str,
    /// The name of the output layer, which has no bias. By default, `lm_head`.
    pub head: &'static str,
    /// Whether the output layer's weight is the embedding's. By default it is not.
    pub tied: bool,
    /// The number of rows of both.
    pub vocab_size: usize,
    /// The length of a hidden state.
    pub width: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The most tokens in a row that the model was made for.
    pub context: usize,
    /// The window of sliding attention, if there is one. Rows that are longer are refused, unless the
    /// family applies it.
    pub window: Option<usize>,
    /// Whether the blocks that slide give that window to [`BlockPass::with_window`]. By default they do not.
    pub applies_window: bool,
    /// About how many values a block keeps for each token until the backward pass, from which a run
    /// estimates its memory. By default, 20 times the width.
    pub activations: usize,
    /// The length of a token's queries, over all heads, for the same estimate. By default, the width.
    pub attention_width: usize,
}

impl Architecture {
    /// Makes one with the defaults for all other fields, which can then be changed.
    pub fn new(
        embedding: &'static str,
        vocab_size: usize,
        width: usize,
        layers: usize,
        context: usize,
    ) -> Self {
        Self {
            embedding,
            head: "lm_head",
            tied: false,
            vocab_size,
            width,
            layers,
            context,
            window: None,
            applies_window: false,
            activations: 20 * width,
            attention_width: width,
        }
    }

    /// The most tokens in a row, if a window that is not applied limits them.
    pub(crate) fn window_limit(&self) -> Option<usize> {
        self.window.filter(|_| !self.applies_window)
    }

    /// The name of the backbone.
    pub(crate) fn backbone(&self) -> &'static str {
        self.embedding.split('.').next().unwrap_or_default()
    }

    /// The names of the embedding's weight and the output layer's, which may be tied.
    pub(crate) fn tables(&self) -> [String; 2] {
        [self.embedding.to_owned(), format!("{}.weight", self.head)]
    }
}
