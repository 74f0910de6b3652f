//! The parts of FLUX's blocks. Their fields have diffusers' names, so no weight needs renaming.

use burn::{
    nn::{Gelu, Linear, LinearConfig, RmsNorm, RmsNormConfig},
    prelude::*,
    tensor::activation::silu,
};
use burn_shard::ops;

use crate::config::FluxConfig;

const EPSILON: f64 = 1e-6;
/// The longest period of the sinusoids that encode positions and times, over 2π.
pub const MAX_PERIOD: f64 = 10_000.0;

pub fn dense(inputs: usize, outputs: usize, device: &Device) -> Linear {
    LinearConfig::new(inputs, outputs).init(device)
}

/// The layer of an adaptive layer norm, which turns the conditioning into shifts, scales and gates.
#[derive(Module, Debug)]
pub struct Modulation {
    linear: Linear,
}

impl Modulation {
    pub fn new(width: usize, count: usize, device: &Device) -> Self {
        let linear = dense(width, count * width, device);
        Self { linear }
    }

    /// Each is `[rows, 1, width]`.
    pub fn forward<const COUNT: usize>(&self, conditioning: Tensor<2>) -> [Tensor<3>; COUNT] {
        let all = ops::linear(silu(conditioning), &self.linear).unsqueeze_dim(1);
        let parts = all.chunk(COUNT, 2);
        parts.try_into().expect("the layer was made for this count")
    }
}

/// A layer norm whose scale and shift differ from row to row.
pub fn adaptive_norm(x: Tensor<3>, shift: Tensor<3>, scale: Tensor<3>) -> Tensor<3> {
    let ones = Tensor::ones([x.dims()[2]], &x.device());
    ops::layer_norm(x, ones, None, EPSILON) * (scale + 1.0) + shift
}

#[derive(Module, Debug)]
pub struct FeedForward {
    net: (Expansion, Gelu, Linear),
}

#[derive(Module, Debug)]
struct Expansion {
    proj: Linear,
}

impl FeedForward {
    pub fn new(width: usize, device: &Device) -> Self {
        let proj = dense(width, 4 * width, device);
        let output = dense(4 * width, width, device);
        let net = (Expansion { proj }, Gelu::new_approximate(), output);
        Self { net }
    }

    pub fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let (expansion, gelu, output) = &self.net;
        ops::linear(gelu.forward(ops::linear(x, &expansion.proj)), output)
    }
}

/// The cosines and sines of the rotary embedding, each `[tokens, head width / 2]`.
pub type Rotary = [Tensor<2>; 2];

/// Each axis of a token's position turns its own share of a head's pairs.
pub fn rotary_tables(config: &FluxConfig, positions: &[[f32; 3]], device: &Device) -> Rotary {
    let mut angles = Vec::new();
    for position in positions {
        for (coordinate, dim) in position.iter().zip(config.axes_dims_rope) {
            let frequency = |pair| MAX_PERIOD.powf(-2.0 * pair as f64 / dim as f64);
            angles.extend((0..dim / 2).map(|pair| f64::from(*coordinate) * frequency(pair)));
        }
    }
    let shape = [positions.len(), config.attention_head_dim / 2];
    [f64::cos, f64::sin].map(|function| {
        let values = angles.iter().map(|angle| function(*angle) as f32).collect();
        Tensor::from_data(TensorData::new(values, shape), device)
    })
}

/// Attention over the text's tokens followed by the image's, in a single-stream block.
#[derive(Module, Debug)]
pub struct Attention {
    to_q: Linear,
    to_k: Linear,
    to_v: Linear,
    norm_q: RmsNorm,
    norm_k: RmsNorm,
}

impl Attention {
    pub fn new(config: &FluxConfig, device: &Device) -> Self {
        let square = || dense(config.width(), config.width(), device);
        Self {
            to_q: square(),
            to_k: square(),
            to_v: square(),
            norm_q: head_norm(config, device),
            norm_k: head_norm(config, device),
        }
    }

    pub fn forward(&self, x: Tensor<3>, rotary: &Rotary) -> Tensor<3> {
        let layers = [&self.to_q, &self.to_k, &self.to_v];
        attend(heads(x, layers, [&self.norm_q, &self.norm_k]), rotary)
    }
}

/// The same in a double-stream block, where the text has weights of its own.
#[derive(Module, Debug)]
pub struct JointAttention {
    to_q: Linear,
    to_k: Linear,
    to_v: Linear,
    to_out: [Linear; 1],
    norm_q: RmsNorm,
    norm_k: RmsNorm,
    add_q_proj: Linear,
    add_k_proj: Linear,
    add_v_proj: Linear,
    to_add_out: Linear,
    norm_added_q: RmsNorm,
    norm_added_k: RmsNorm,
}

impl JointAttention {
    pub fn new(config: &FluxConfig, device: &Device) -> Self {
        let square = || dense(config.width(), config.width(), device);
        Self {
            to_q: square(),
            to_k: square(),
            to_v: square(),
            to_out: [square()],
            norm_q: head_norm(config, device),
            norm_k: head_norm(config, device),
            add_q_proj: square(),
            add_k_proj: square(),
            add_v_proj: square(),
            to_add_out: square(),
            norm_added_q: head_norm(config, device),
            norm_added_k: head_norm(config, device),
        }
    }

    pub fn forward(&self, text: Tensor<3>, image: Tensor<3>, rotary: &Rotary) -> [Tensor<3>; 2] {
        let text_tokens = text.dims()[1];
        let layers = [&self.add_q_proj, &self.add_k_proj, &self.add_v_proj];
        let text = heads(text, layers, [&self.norm_added_q, &self.norm_added_k]);
        let layers = [&self.to_q, &self.to_k, &self.to_v];
        let image = heads(image, layers, [&self.norm_q, &self.norm_k]);

        let joined = [0, 1, 2].map(|i| Tensor::cat(vec![text[i].clone(), image[i].clone()], 1));
        let both = attend(joined, rotary);
        [
            ops::linear(both.clone().slice_dim(1, ..text_tokens), &self.to_add_out),
            ops::linear(both.slice_dim(1, text_tokens..), &self.to_out[0]),
        ]
    }
}

fn head_norm(config: &FluxConfig, device: &Device) -> RmsNorm {
    let norm = RmsNormConfig::new(config.attention_head_dim);
    norm.with_epsilon(EPSILON).init(device)
}

/// Returns queries, keys and values, each `[rows, tokens, heads, head width]`. The first two are normed.
fn heads(x: Tensor<3>, layers: [&Linear; 3], norms: [&RmsNorm; 2]) -> [Tensor<4>; 3] {
    let [rows, tokens, width] = x.dims();
    let [head_width] = norms[0].gamma.dims();
    let shape = [rows, tokens, width / head_width, head_width];
    let [query, key, value] = layers.map(|layer| ops::linear(x.clone(), layer).reshape(shape));
    let normed = |x, norm: &RmsNorm| ops::rms_norm(x, norm.gamma.val(), norm.epsilon);
    [normed(query, norms[0]), normed(key, norms[1]), value]
}

fn attend([query, key, value]: [Tensor<4>; 3], [cos, sin]: &Rotary) -> Tensor<3> {
    let [rows, tokens, heads, width] = query.dims();
    // FLUX turns neighbours together, and `ops::rotary` the two halves of a head. So the even elements
    // go first. Scores do not depend on an order that queries and keys share.
    let turned = |x: Tensor<4>| {
        let pairs = x.reshape([rows, tokens, heads, width / 2, 2]);
        ops::rotary(
            pairs.swap_dims(3, 4).flatten(3, 4),
            cos.clone(),
            sin.clone(),
        )
    };
    let [query, key, value] = [turned(query), turned(key), value].map(|x| x.swap_dims(1, 2));
    let mixed = ops::attention(query, key, value, None, None, Default::default());
    mixed.swap_dims(1, 2).flatten(2, 3)
}
