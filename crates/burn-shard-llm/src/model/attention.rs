use burn::{prelude::*, tensor::activation::softmax};

/// Causal attention over rows of one length.
pub(super) struct CausalAttention {
    pub rows: usize,
    pub tokens: usize,
    /// Added to the scores: minus infinity where a token would see a later one.
    mask: Tensor<5>,
}

impl CausalAttention {
    pub fn new([rows, tokens]: [usize; 2], device: &Device) -> Self {
        let entry = |index| match index % tokens > index / tokens {
            true => f32::NEG_INFINITY,
            false => 0.0,
        };
        let mask = (0..tokens * tokens).map(entry).collect();
        let mask = Tensor::from_data(TensorData::new(mask, [1, 1, 1, tokens, tokens]), device);
        Self { rows, tokens, mask }
    }

    /// Takes and returns `[rows × tokens, heads × head_dim]`. Keys and values may have fewer heads,
    /// each of which serves a group of query heads.
    pub fn forward(&self, [q, k, v]: [Tensor<2>; 3], head_dim: usize, scale: f64) -> Tensor<2> {
        let shape = q.dims();
        let groups = k.dims()[1] / head_dim;
        let by_head = |x: Tensor<2>| {
            let group = x.dims()[1] / head_dim / groups;
            x.reshape([self.rows, self.tokens, groups, group, head_dim])
                .permute([0, 2, 3, 1, 4])
        };
        let scores = by_head(q * scale).matmul(by_head(k).transpose());
        let mixed = softmax(scores + self.mask.clone(), 4).matmul(by_head(v));
        mixed.permute([0, 3, 1, 2, 4]).reshape(shape)
    }
}
