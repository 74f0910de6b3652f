//! Attention that keeps no matrix of scores.

mod bounds;
mod call;
mod layers;

use burn::{
    nn::Dropout,
    tensor::{Bool, Tensor, ops::AttentionModuleOptions},
};

pub use bounds::PackedRows;
pub use layers::{AttentionMasks, ForwardFused};

/// Burn's [`attention`](burn::tensor::module::attention), with the same arguments and results, that
/// keeps no matrix of scores for the backward pass.
///
/// The tensors are `[batch, heads, tokens, width]`. The keys and values may have fewer heads, each of
/// which serves a group of consecutive query heads. Any dimension of the mask and of the bias may be 1.
/// A query that sees no key gives zeros. [`Attention`] has more options.
///
/// ```
/// use burn::{prelude::*, tensor::Distribution};
/// use burn_shard::ops;
///
/// let device = Device::flex();
/// let [q, k, v] = [5, 3, 3].map(|tokens| Tensor::random([1, 2, tokens, 8], Distribution::Default, &device));
/// let padding = Tensor::from_data([[[[false, false, true]]]], &device);
/// let y = ops::attention(q, k, v, Some(padding), None, Default::default());
/// assert_eq!(y.dims(), [1, 2, 5, 8]);
/// ```
pub fn attention(
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
    mask: Option<Tensor<4, Bool>>,
    attn_bias: Option<Tensor<4>>,
    options: AttentionModuleOptions,
) -> Tensor<4> {
    let attention = Attention {
        mask,
        bias: attn_bias,
        ..Attention::new(options)
    };
    attention.forward(query, key, value)
}

/// Causal attention that keeps no matrix of scores for the backward pass.
///
/// All are `[rows, tokens, heads, width]`. `k` and `v` may have fewer heads, each of which serves a
/// group of consecutive query heads, and more tokens, of which the queries are then the last.
///
/// The [module](crate::ops) has an example.
pub fn causal_attention(q: Tensor<4>, k: Tensor<4>, v: Tensor<4>, scale: f64) -> Tensor<4> {
    assert!(
        k.dims()[1] >= q.dims()[1],
        "causal_attention: keys of {:?} are fewer than queries of {:?}",
        k.dims(),
        q.dims(),
    );
    Attention::causal(scale).forward_by_token(q, k, v)
}

/// The options of one call of [`attention`], and those that Burn's op lacks: a sliding window, packed
/// rows and dropout. A query sees the keys that all of them allow.
///
/// If there are more keys than queries, the queries are the last of those tokens.
///
/// ```
/// use burn::{prelude::*, tensor::Distribution};
/// use burn_shard::ops::{Attention, PackedRows};
///
/// let device = Device::flex();
/// let x = Tensor::<4>::random([2, 4, 9, 8], Distribution::Default, &device);
/// let rows = PackedRows::new(&[vec![4, 5], vec![2, 6, 1]], &device)?;
/// let attention = Attention::new(Default::default()).with_packed_rows(&rows).with_window(3);
/// let y = attention.forward(x.clone(), x.clone(), x);
/// assert_eq!(y.dims(), [2, 4, 9, 8]);
/// # Ok::<(), burn_shard::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Attention {
    options: AttentionModuleOptions,
    mask: Option<Tensor<4, Bool>>,
    /// Burn's op gives a masked key minus infinity, and its layers their `min_float`.
    masked_score: f64,
    bias: Option<Tensor<4>>,
    window: Option<usize>,
    packed: Option<PackedRows>,
    dropout: f64,
}

impl Attention {
    /// Attention with Burn's options: the scale, a soft cap, and whether it is causal.
    ///
    /// # Panics
    ///
    /// If the soft cap is not positive.
    pub fn new(options: AttentionModuleOptions) -> Self {
        if let Some(softcap) = options.softcap {
            assert!(
                softcap > 0.0,
                "attention: the softcap must be positive, not {softcap}"
            );
        }
        Self {
            options,
            mask: None,
            masked_score: f64::NEG_INFINITY,
            bias: None,
            window: None,
            packed: None,
            dropout: 0.0,
        }
    }

    /// Causal attention whose scores are multiplied by `scale`.
    pub fn causal(scale: f64) -> Self {
        Self::new(AttentionModuleOptions {
            scale: Some(scale),
            softcap: None,
            is_causal: true,
        })
    }

    /// Hides the keys where the mask is true. It is `[batch, heads, queries, keys]`, and any of those
    /// may be 1.
    pub fn with_mask(mut self, mask: Tensor<4, Bool>) -> Self {
        self.mask = Some(mask);
        self
    }

    /// Adds a bias, which is shaped like a [mask](Self::with_mask), to the scores. It gets a gradient.
    pub fn with_bias(mut self, bias: Tensor<4>) -> Self {
        self.bias = Some(bias);
        self
    }

    /// Lets a query see only the keys that are fewer than `window` tokens away from it. In causal
    /// attention, those are `window` keys, its own among them.
    ///
    /// # Panics
    ///
    /// If the window is 0.
    pub fn with_window(mut self, window: usize) -> Self {
        assert_ne!(window, 0, "attention: a window of 0 has no keys");
        self.window = Some(window);
        self
    }

    /// Lets a query see only the keys of its own row.
    pub fn with_packed_rows(mut self, rows: &PackedRows) -> Self {
        self.packed = Some(rows.clone());
        self
    }

    /// Drops weights after the softmax. Like the layer itself, it does so only on a device with
    /// autodiff, and not if the layer is frozen.
    ///
    /// # Panics
    ///
    /// If the layer's probability is negative, or not below 1.
    pub fn with_dropout(mut self, dropout: &Dropout) -> Self {
        assert!(
            (0.0..1.0).contains(&dropout.prob),
            "attention: the probability of dropout must be in [0, 1), not {}",
            dropout.prob
        );
        self.dropout = match dropout.training.is_enabled() {
            true => dropout.prob,
            false => 0.0,
        };
        self
    }

    /// Attends in Burn's layout, `[batch, heads, tokens, width]`.
    ///
    /// # Panics
    ///
    /// If the shapes, the dtypes or the devices do not fit. A window and packed rows need at least as
    /// many keys as queries.
    pub fn forward(self, query: Tensor<4>, key: Tensor<4>, value: Tensor<4>) -> Tensor<4> {
        let [q, k, v] = [query, key, value].map(|x| x.swap_dims(1, 2));
        self.forward_by_token(q, k, v).swap_dims(1, 2)
    }

    /// Like [`forward`](Self::forward), in the layout that a linear layer gives:
    /// `[batch, tokens, heads, width]`. The mask and the bias keep their layout.
    pub fn forward_by_token(self, query: Tensor<4>, key: Tensor<4>, value: Tensor<4>) -> Tensor<4> {
        self.attend([query, key, value])
    }
}
