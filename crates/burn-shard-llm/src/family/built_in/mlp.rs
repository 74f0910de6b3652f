use burn::prelude::*;

use crate::family::{Activation, Linear};

/// The feed-forward layers of Llama and Gemma.
#[derive(Module, Debug)]
pub(super) struct GatedMlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl GatedMlp {
    pub fn new(width: usize, inner_width: usize, bias: bool, device: &Device) -> Self {
        Self {
            gate_proj: Linear::new(width, inner_width, bias, device),
            up_proj: Linear::new(width, inner_width, bias, device),
            down_proj: Linear::new(inner_width, width, bias, device),
        }
    }

    pub fn forward(&self, x: Tensor<2>, activation: Activation) -> Tensor<2> {
        let (gate, up) = (self.gate_proj.forward(x.clone()), self.up_proj.forward(x));
        match activation {
            Activation::Silu => self.down_proj.forward_gated(gate, up),
            other => self.down_proj.forward(other.apply(gate) * up),
        }
    }
}
