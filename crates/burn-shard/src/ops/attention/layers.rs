//! The forward passes of Burn's attention layers, with fused ops. Burn keeps the fields of those layers'
//! inputs private, so these take the tensors and the masks themselves.

use burn::{
    nn::{
        Dropout, LayerNorm, Linear,
        attention::MultiHeadAttention,
        transformer::{
            TransformerDecoder, TransformerDecoderLayer, TransformerEncoder,
            TransformerEncoderLayer,
        },
    },
    tensor::{Bool, Tensor},
};

use super::{Attention, call::with_zeros};
use crate::{
    compat::modules::layer_norm_epsilon,
    ops::{layer_norm, linear},
};

/// The masks that Burn's attention layers take, for [`ForwardFused`]. True hides a key.
///
/// ```
/// use burn::{nn::attention::generate_autoregressive_mask, prelude::*};
/// use burn_shard::ops::AttentionMasks;
///
/// let device = Device::flex();
/// let masks = AttentionMasks::default()
///     .mask_pad(Tensor::from_data([[false, false, true]], &device))
///     .mask_attn(generate_autoregressive_mask(1, 3, &device));
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionMasks {
    pad: Option<Tensor<4, Bool>>,
    attn: Option<Tensor<4, Bool>>,
}

impl AttentionMasks {
    /// Sets the padding mask, which is `[batch, keys]`.
    pub fn mask_pad(mut self, mask: Tensor<2, Bool>) -> Self {
        let [rows, keys] = mask.dims();
        self.pad = Some(mask.reshape([rows, 1, 1, keys]));
        self
    }

    /// Sets the attention mask, which is `[batch, queries, keys]`.
    pub fn mask_attn(mut self, mask: Tensor<3, Bool>) -> Self {
        self.attn = Some(mask.unsqueeze_dim(1));
        self
    }

    /// Returns the same masks as one, so that the layers of a stack can share it.
    fn merged(self) -> Self {
        let attn = match (self.pad, self.attn) {
            (Some(pad), Some(attn)) => Some(attn.bool_or(pad)),
            (pad, attn) => pad.or(attn),
        };
        Self { pad: None, attn }
    }
}

/// Runs one of Burn's attention layers with the same weights and results, but keeps no matrix of scores.
///
/// | Layer | `Input` | `Masks` |
/// |---|---|---|
/// | `MultiHeadAttention` | `[query, key, value]` | [`AttentionMasks`] |
/// | `TransformerEncoder`, and one of its layers | The tokens | [`AttentionMasks`] |
/// | `TransformerDecoder`, and one of its layers | `[target, memory]` | One for each of those |
///
/// Dropout has the same probability and the same places as in `forward`, but draws other numbers.
///
/// ```
/// use burn::{nn::transformer::TransformerEncoderConfig, prelude::*, tensor::Distribution};
/// use burn_shard::ops::{AttentionMasks, ForwardFused};
///
/// let device = Device::flex().autodiff();
/// let encoder = TransformerEncoderConfig::new(8, 16, 2, 2).init(&device);
/// let x = Tensor::random([1, 3, 8], Distribution::Default, &device);
/// let padding = Tensor::from_data([[false, false, true]], &device);
///
/// let y = encoder.forward_fused(x, AttentionMasks::default().mask_pad(padding));
/// assert_eq!(y.dims(), [1, 3, 8]);
/// ```
pub trait ForwardFused {
    /// The layer's tensors, each `[batch, tokens, d_model]`.
    type Input;
    /// The masks of its attention.
    type Masks;

    /// Returns what `forward` does. Of `MultiHeadAttention`'s output, that is the `context`.
    fn forward_fused(&self, input: Self::Input, masks: Self::Masks) -> Tensor<3>;
}

impl ForwardFused for MultiHeadAttention {
    type Input = [Tensor<3>; 3];
    type Masks = AttentionMasks;

    fn forward_fused(&self, [query, key, value]: Self::Input, masks: Self::Masks) -> Tensor<3> {
        let dims @ [rows, ..] = query.dims();
        let keys = key.dims()[1];
        assert!(
            dims[2] == self.d_model
                && [key.dims(), value.dims()] == [[rows, keys, self.d_model]; 2],
            "forward_fused: queries of {dims:?}, keys of {:?} and values of {:?} do not fit a d_model of {}",
            key.dims(),
            value.dims(),
            self.d_model,
        );
        let heads = |layer: &Linear, x: Tensor<3>| {
            let shape = [rows, x.dims()[1], self.n_heads, self.d_k];
            linear(x, layer).reshape(shape)
        };
        let q = heads(&self.query, query);
        let mut k = heads(&self.key, key);
        let mut v = heads(&self.value, value);
        let mut mask = masks.merged().attn;
        if self.quiet_softmax {
            // The 1 in its denominator is the weight of a key and a value of zeros.
            [k, v] = [k, v].map(|x| with_zeros(x, 1, keys + 1));
            mask = mask.map(|mask| {
                let [rows, _, queries, _] = mask.dims();
                let open = Tensor::zeros([rows, 1, queries, 1], (&mask.device(), mask.dtype()));
                Tensor::cat(vec![mask.expand([rows, 1, queries, keys]), open], 3)
            });
        }
        let attention = Attention {
            mask,
            masked_score: self.min_float,
            ..Attention::new(Default::default()).with_dropout(&self.dropout)
        };
        let context = attention.forward_by_token(q, k, v);
        linear(context.reshape(dims), &self.output)
    }
}

impl ForwardFused for TransformerEncoderLayer {
    type Input = Tensor<3>;
    type Masks = AttentionMasks;

    fn forward_fused(&self, x: Self::Input, masks: Self::Masks) -> Tensor<3> {
        // Burn's order, which depends on where the norms are.
        let [first, second] = match self.norm_first {
            true => [&self.norm_2, &self.norm_1],
            false => [&self.norm_1, &self.norm_2],
        };
        let residual = Residual {
            dropout: &self.dropout,
            norm_first: self.norm_first,
        };
        let x = residual.add(x, first, |x| attend_to_itself(&self.mha, x, masks));
        residual.add(x, second, |x| self.pwff.forward(x))
    }
}

impl ForwardFused for TransformerEncoder {
    type Input = Tensor<3>;
    type Masks = AttentionMasks;

    fn forward_fused(&self, x: Self::Input, masks: Self::Masks) -> Tensor<3> {
        let masks = masks.merged();
        let layers = self.layers.iter();
        layers.fold(x, |x, layer| layer.forward_fused(x, masks.clone()))
    }
}

impl ForwardFused for TransformerDecoderLayer {
    type Input = [Tensor<3>; 2];
    type Masks = [AttentionMasks; 2];

    fn forward_fused(&self, [x, memory]: Self::Input, masks: Self::Masks) -> Tensor<3> {
        let [own_masks, memory_masks] = masks;
        // Burn's order, which depends on where the norms are.
        let [first, second, third] = match self.norm_first {
            true => [&self.norm_3, &self.norm_1, &self.norm_2],
            false => [&self.norm_1, &self.norm_2, &self.norm_3],
        };
        let residual = Residual {
            dropout: &self.dropout,
            norm_first: self.norm_first,
        };
        let x = residual.add(x, first, |x| {
            attend_to_itself(&self.self_attn, x, own_masks)
        });
        let x = residual.add(x, second, |x| {
            let input = [x, memory.clone(), memory];
            self.cross_attn.forward_fused(input, memory_masks)
        });
        residual.add(x, third, |x| self.pwff.forward(x))
    }
}

impl ForwardFused for TransformerDecoder {
    type Input = [Tensor<3>; 2];
    type Masks = [AttentionMasks; 2];

    fn forward_fused(&self, [target, memory]: Self::Input, masks: Self::Masks) -> Tensor<3> {
        let masks = masks.map(AttentionMasks::merged);
        self.layers.iter().fold(target, |x, layer| {
            layer.forward_fused([x, memory.clone()], masks.clone())
        })
    }
}

fn attend_to_itself(layer: &MultiHeadAttention, x: Tensor<3>, masks: AttentionMasks) -> Tensor<3> {
    layer.forward_fused([x.clone(), x.clone(), x], masks)
}

/// How a transformer's layer adds a branch to its stream.
struct Residual<'a> {
    dropout: &'a Dropout,
    norm_first: bool,
}

impl Residual<'_> {
    fn add(
        &self,
        x: Tensor<3>,
        norm: &LayerNorm,
        branch: impl FnOnce(Tensor<3>) -> Tensor<3>,
    ) -> Tensor<3> {
        match self.norm_first {
            true => x.clone() + self.dropout.forward(branch(normalize(norm, x))),
            false => normalize(norm, x.clone() + self.dropout.forward(branch(x))),
        }
    }
}

fn normalize(norm: &LayerNorm, x: Tensor<3>) -> Tensor<3> {
    let beta = norm.beta.as_ref().map(|beta| beta.val());
    layer_norm(x, norm.gamma.val(), beta, layer_norm_epsilon(norm))
}
