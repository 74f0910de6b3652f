//! OLMo 2 (Ai2, 2024) as a family from outside `burn-shard-llm`. Unlike a Llama, it normalises what
//! each sublayer returns, and its queries and keys over all heads together.

mod recorded;

use burn::prelude::*;
use burn_shard_llm::{
    Generate,
    family::{
        self, Activation, Architecture, BlockPass, ConfigError, ConfigJson, Family, Linear, Norm,
        Pass, Rotary, RotaryConfig, Table,
    },
};
use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
struct Olmo2Config {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    inner_width: usize,
    bias: bool,
    epsilon: f64,
    activation: Activation,
    rotary: RotaryConfig,
}

#[derive(Module, Debug)]
struct Olmo2 {
    embed_tokens: Table,
    layers: Vec<Block>,
    norm: Norm,
}

#[derive(Module, Debug)]
struct Block {
    self_attn: Attention,
    post_attention_layernorm: Norm,
    mlp: Mlp,
    post_feedforward_layernorm: Norm,
}

#[derive(Module, Debug)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_norm: Norm,
    k_norm: Norm,
}

#[derive(Module, Debug)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl Family for Olmo2Config {
    const MODEL_TYPES: &[&str] = &["olmo2"];
    type Backbone = Olmo2;

    fn read(json: ConfigJson<'_>) -> Result<(Architecture, Self), ConfigError> {
        let mut architecture = Architecture::new(
            "model.embed_tokens.weight",
            json.size("vocab_size", 50304)?,
            json.size("hidden_size", 4096)?,
            json.size("num_hidden_layers", 32)?,
            json.size("max_position_embeddings", 2048)?,
        );
        architecture.tied = json.flag("tie_word_embeddings", false)?;
        let heads = json.size("num_attention_heads", 32)?;
        let config = Self {
            heads,
            kv_heads: json.size("num_key_value_heads", heads)?,
            head_dim: json.size("head_dim", architecture.width / heads)?,
            inner_width: json.size("intermediate_size", 11008)?,
            bias: json.flag("attention_bias", false)?,
            epsilon: json.number("rms_norm_eps")?.unwrap_or(1e-5),
            activation: json.activation("hidden_act", "silu")?,
            rotary: RotaryConfig::read(json, architecture.context, 10_000.0)?,
        };
        if !heads.is_multiple_of(config.kv_heads) {
            return Err(ConfigError::new(
                "`num_key_value_heads` does not divide the heads",
            ));
        }
        Ok((architecture, config))
    }

    fn init(&self, architecture: &Architecture, device: &Device) -> Olmo2 {
        let (width, inner) = (architecture.width, self.inner_width);
        let (queries, keys) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let norm = |width| Norm::rms(width, self.epsilon, device);
        let block = |_| Block {
            self_attn: Attention {
                q_proj: Linear::new(width, queries, self.bias, device),
                k_proj: Linear::new(width, keys, self.bias, device),
                v_proj: Linear::new(width, keys, self.bias, device),
                o_proj: Linear::new(queries, width, self.bias, device),
                q_norm: norm(queries),
                k_norm: norm(keys),
            },
            post_attention_layernorm: norm(width),
            mlp: Mlp {
                gate_proj: Linear::new(width, inner, false, device),
                up_proj: Linear::new(width, inner, false, device),
                down_proj: Linear::new(inner, width, false, device),
            },
            post_feedforward_layernorm: norm(width),
        };
        Olmo2 {
            embed_tokens: Table::new(architecture.vocab_size, width, device),
            layers: (0..architecture.layers).map(block).collect(),
            norm: norm(width),
        }
    }

    fn forward(&self, model: &Olmo2, pass: Pass<'_>) -> Tensor<2> {
        let config = *self;
        let embedded = pass.embed(&model.embed_tokens);
        let rotary = pass.rotary(&config.rotary, config.head_dim);
        let forward = move |block: &Block, x: Tensor<2>, pass: BlockPass<'_>| {
            let attended = block
                .self_attn
                .forward(x.clone(), config.head_dim, &rotary, pass);
            let x = x + block.post_attention_layernorm.forward(attended);
            let transformed = block.mlp.forward(x.clone(), config.activation);
            x + block.post_feedforward_layernorm.forward(transformed)
        };
        model
            .norm
            .forward(pass.blocks(&model.layers, embedded, forward))
    }

    fn export(&self, json: &mut Map<String, Value>) {
        self.rotary.export(json);
    }
}

impl Attention {
    fn forward(
        &self,
        x: Tensor<2>,
        head_dim: usize,
        rotary: &Rotary,
        pass: BlockPass<'_>,
    ) -> Tensor<2> {
        let q = self.q_norm.forward(self.q_proj.forward(x.clone()));
        let k = self.k_norm.forward(self.k_proj.forward(x.clone()));
        let [q, k, v] = [q, k, self.v_proj.forward(x)].map(|x| pass.split_heads(x, head_dim));
        let scale = (head_dim as f64).powf(-0.5);
        self.o_proj
            .forward(pass.attend(rotary.apply(q), rotary.apply(k), v, scale))
    }
}

impl Mlp {
    fn forward(&self, x: Tensor<2>, activation: Activation) -> Tensor<2> {
        let gate = activation.apply(self.gate_proj.forward(x.clone()));
        self.down_proj.forward(gate * self.up_proj.forward(x))
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    family::register::<Olmo2Config>()?;
    let runs = tempfile::tempdir()?;
    for (how, saves_memory) in [("padded", false), ("packed and recomputed", true)] {
        let mut settings = recorded::settings("olmo2", "data/train.jsonl", &runs.path().join(how));
        settings.pack = saves_memory;
        settings.recompute = saves_memory;
        let mut steps = recorded::Steps::default();
        settings.run(|event| steps.record(event))?;
        steps.check("olmo2", how)?;
    }

    let mut generate = Generate::new(runs.path().join("padded/model"), "What is a mesh?");
    generate.max_tokens = 12;
    let reply = generate.run(|_| std::ops::ControlFlow::Continue(()))?;
    let recorded: Value =
        serde_json::from_slice(&std::fs::read(recorded::path("data/pytorch.json"))?)?;
    let is_equal = recorded["olmo2_reply"] == serde_json::json!(reply);
    println!(
        "the exported model replies with transformers' {} tokens: {is_equal}",
        reply.len()
    );
    assert!(is_equal);
    Ok(())
}
