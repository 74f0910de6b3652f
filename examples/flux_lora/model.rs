//! The FLUX transformer, as diffusers' `FluxTransformer2DModel` defines it.

use burn::{
    nn::Linear,
    prelude::*,
    tensor::activation::{gelu_approximate, silu},
};
use burn_shard::ops;

use crate::{
    config::FluxConfig,
    layers::{
        Attention, FeedForward, JointAttention, MAX_PERIOD, Modulation, Rotary, adaptive_norm,
        dense,
    },
};

/// How many sinusoids encode a time or a guidance scale.
const SINUSOIDS: usize = 256;

/// What the model is told beside the noisy image.
pub struct Conditions {
    /// `[rows, tokens, joint_attention_dim]`, from T5.
    pub text: Tensor<3>,
    /// `[rows, pooled_projection_dim]`, from CLIP.
    pub pooled_text: Tensor<2>,
    /// From 0 for a clean image to 1 for pure noise.
    pub time: Tensor<1>,
    /// Only a model with `guidance_embeds` takes it.
    pub guidance: Option<Tensor<1>>,
    /// For the text's tokens, and then the image's.
    pub rotary: Rotary,
}

#[derive(Module, Debug)]
pub struct Flux {
    x_embedder: Linear,
    context_embedder: Linear,
    time_text_embed: Conditioner,
    transformer_blocks: Vec<DoubleBlock>,
    single_transformer_blocks: Vec<SingleBlock>,
    norm_out: Modulation,
    proj_out: Linear,
}

impl Flux {
    pub fn new(config: &FluxConfig, device: &Device) -> Self {
        let width = config.width();
        let channels = config.out_channels.unwrap_or(config.in_channels);
        let double = (0..config.num_layers).map(|_| DoubleBlock::new(config, device));
        let single = (0..config.num_single_layers).map(|_| SingleBlock::new(config, device));
        Self {
            x_embedder: dense(config.in_channels, width, device),
            context_embedder: dense(config.joint_attention_dim, width, device),
            time_text_embed: Conditioner::new(config, device),
            transformer_blocks: double.collect(),
            single_transformer_blocks: single.collect(),
            norm_out: Modulation::new(width, 2, device),
            proj_out: dense(width, config.patch_size.pow(2) * channels, device),
        }
    }

    /// Predicts the velocity of each token of `image`, which is `[rows, tokens, in_channels]`.
    pub fn forward(&self, image: Tensor<3>, conditions: Conditions) -> Tensor<3> {
        let conditioning = self.time_text_embed.forward(&conditions);
        let text_tokens = conditions.text.dims()[1];
        let mut streams = [
            ops::linear(conditions.text, &self.context_embedder),
            ops::linear(image, &self.x_embedder),
        ];
        for block in &self.transformer_blocks {
            let input = (streams, conditioning.clone(), conditions.rotary.clone());
            streams = ops::recompute(block, input, DoubleBlock::forward);
        }
        let mut both = Tensor::cat(streams.into(), 1);
        for block in &self.single_transformer_blocks {
            let input = (both, conditioning.clone(), conditions.rotary.clone());
            both = ops::recompute(block, input, SingleBlock::forward);
        }
        let image = both.slice_dim(1, text_tokens..);
        let [scale, shift] = self.norm_out.forward(conditioning);
        ops::linear(adaptive_norm(image, shift, scale), &self.proj_out)
    }
}

/// A block in which the text and the image have separate weights, and meet only in attention.
#[derive(Module, Debug)]
struct DoubleBlock {
    norm1: Modulation,
    norm1_context: Modulation,
    attn: JointAttention,
    ff: FeedForward,
    ff_context: FeedForward,
}

impl DoubleBlock {
    fn new(config: &FluxConfig, device: &Device) -> Self {
        Self {
            norm1: Modulation::new(config.width(), 6, device),
            norm1_context: Modulation::new(config.width(), 6, device),
            attn: JointAttention::new(config, device),
            ff: FeedForward::new(config.width(), device),
            ff_context: FeedForward::new(config.width(), device),
        }
    }

    fn forward(&self, input: ([Tensor<3>; 2], Tensor<2>, Rotary)) -> [Tensor<3>; 2] {
        let ([text, image], conditioning, rotary) = input;
        let before_attention = |x: &Tensor<3>, modulation: &Modulation| {
            let [shift, scale, rest @ ..] = modulation.forward::<6>(conditioning.clone());
            (adaptive_norm(x.clone(), shift, scale), rest)
        };
        let after_attention =
            |x: Tensor<3>, mixed: Tensor<3>, rest: [Tensor<3>; 4], ff: &FeedForward| {
                let [attention_gate, shift, scale, gate] = rest;
                let x = x + attention_gate * mixed;
                x.clone() + gate * ff.forward(adaptive_norm(x, shift, scale))
            };
        let (normed_text, text_rest) = before_attention(&text, &self.norm1_context);
        let (normed_image, image_rest) = before_attention(&image, &self.norm1);
        let [mixed_text, mixed_image] = self.attn.forward(normed_text, normed_image, &rotary);
        [
            after_attention(text, mixed_text, text_rest, &self.ff_context),
            after_attention(image, mixed_image, image_rest, &self.ff),
        ]
    }
}

/// A block over all the tokens, with attention and the feed-forward layer side by side.
#[derive(Module, Debug)]
struct SingleBlock {
    norm: Modulation,
    attn: Attention,
    proj_mlp: Linear,
    proj_out: Linear,
}

impl SingleBlock {
    fn new(config: &FluxConfig, device: &Device) -> Self {
        let width = config.width();
        Self {
            norm: Modulation::new(width, 3, device),
            attn: Attention::new(config, device),
            proj_mlp: dense(width, 4 * width, device),
            proj_out: dense(5 * width, width, device),
        }
    }

    fn forward(&self, (x, conditioning, rotary): (Tensor<3>, Tensor<2>, Rotary)) -> Tensor<3> {
        let [shift, scale, gate] = self.norm.forward(conditioning);
        let normed = adaptive_norm(x.clone(), shift, scale);
        let mixed = self.attn.forward(normed.clone(), &rotary);
        let expanded = gelu_approximate(ops::linear(normed, &self.proj_mlp));
        x + gate * ops::linear(Tensor::cat(vec![mixed, expanded], 2), &self.proj_out)
    }
}

/// Makes the one vector for each row that modulates every block.
#[derive(Module, Debug)]
struct Conditioner {
    timestep_embedder: Embedder,
    guidance_embedder: Option<Embedder>,
    text_embedder: Embedder,
}

impl Conditioner {
    fn new(config: &FluxConfig, device: &Device) -> Self {
        let embedder = |inputs| Embedder {
            linear_1: dense(inputs, config.width(), device),
            linear_2: dense(config.width(), config.width(), device),
        };
        Self {
            timestep_embedder: embedder(SINUSOIDS),
            guidance_embedder: config.guidance_embeds.then(|| embedder(SINUSOIDS)),
            text_embedder: embedder(config.pooled_projection_dim),
        }
    }

    fn forward(&self, conditions: &Conditions) -> Tensor<2> {
        let time = self.timestep_embedder.forward(sinusoids(&conditions.time));
        let text = self.text_embedder.forward(conditions.pooled_text.clone());
        match (&self.guidance_embedder, &conditions.guidance) {
            (Some(embedder), Some(guidance)) => time + embedder.forward(sinusoids(guidance)) + text,
            (None, None) => time + text,
            _ => panic!("a model takes `guidance` if and only if it has `guidance_embeds`"),
        }
    }
}

#[derive(Module, Debug)]
struct Embedder {
    linear_1: Linear,
    linear_2: Linear,
}

impl Embedder {
    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        ops::linear(silu(ops::linear(x, &self.linear_1)), &self.linear_2)
    }
}

/// The cosines and then the sines of 1,000 times each value, at frequencies from 1 down.
fn sinusoids(values: &Tensor<1>) -> Tensor<2> {
    let count = SINUSOIDS / 2;
    let steps = Tensor::arange(0..count as i64, &values.device()).float();
    let frequencies = (steps * -MAX_PERIOD.ln() / count as f64).exp();
    let angles = (values.clone() * 1000.0).unsqueeze_dim::<2>(1) * frequencies.unsqueeze();
    Tensor::cat(vec![angles.clone().cos(), angles.sin()], 1)
}
