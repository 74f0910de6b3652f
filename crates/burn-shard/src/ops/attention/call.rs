//! From any shapes that Burn's op takes to the kernel's, and the kernel's backward pass.

use burn::tensor::{DType, Distribution, Tensor, kind::Basic};
use burn_shard_kernels::{FusedAttention, FusedAttentionBackward};

use super::{Attention, bounds::Bounds};
use crate::{
    autodiff::context,
    ops::{first, fused},
    tensor::{AnyTensor, run},
};

impl Attention {
    /// Takes and returns `[batch, tokens, heads, width]`.
    pub(super) fn attend(mut self, qkv: [Tensor<4>; 3]) -> Tensor<4> {
        let [q, k, v] = self.broadcast(qkv);
        let [_, queries, _, key_width] = q.dims();
        let [_, keys, _, value_width] = v.dims();
        let scale = self.options.scale;
        let scale = scale.unwrap_or_else(|| (key_width as f64).sqrt().recip());
        // The kernel takes one width. Zeros change no product.
        let width = key_width.max(value_width);
        let [q, k, v] = [q, k, v].map(|x| with_zeros(x, 3, width));

        let y = if [&q, &k].iter().any(|x| x.dims().contains(&0)) {
            q * 0.0
        } else {
            let bounds = self.bounds(&q, keys);
            if self.options.is_causal && queries > keys {
                // The last query is at the last key, so the first ones see none.
                let blind = queries - keys;
                let has_lines = |dims: [usize; 4]| dims[2] > 1;
                if let Some(mask) = self.mask.take_if(|mask| has_lines(mask.dims())) {
                    self.mask = Some(mask.narrow(2, blind, keys));
                }
                if let Some(bias) = self.bias.take_if(|bias| has_lines(bias.dims())) {
                    self.bias = Some(bias.narrow(2, blind, keys));
                }
                let y = self.run([q.narrow(1, blind, keys), k, v], scale, bounds);
                Tensor::cat(vec![zeros_beside(&y, 1, blind), y], 1)
            } else {
                self.run([q, k, v], scale, bounds)
            }
        };
        match value_width < width {
            true => y.narrow(3, 0, value_width),
            false => y,
        }
    }

    /// Checks the inputs, and expands the batches and the heads that Burn's products would broadcast.
    fn broadcast(&self, [q, k, v]: [Tensor<4>; 3]) -> [Tensor<4>; 3] {
        assert_eq!(
            [k.dtype(), v.dtype()],
            [q.dtype(); 2],
            "attention: the keys and values must have the dtype of the queries"
        );
        let by_head = |[rows, tokens, heads, width]: [usize; 4]| [rows, heads, tokens, width];
        let [q_dims, k_dims, v_dims] = [&q, &k, &v].map(|x| by_head(x.dims()));
        let tables = [
            ("mask", self.mask.as_ref().map(Tensor::dims)),
            ("bias", self.bias.as_ref().map(Tensor::dims)),
        ];
        let table_dims = tables.iter().filter_map(|(_, dims)| *dims);
        let common = |dim: usize, all: &[[usize; 4]]| {
            let mut lens = all.iter().map(|dims| dims[dim]);
            lens.find(|len| *len != 1).unwrap_or(1)
        };
        let all = Vec::from_iter([q_dims, k_dims, v_dims].into_iter().chain(table_dims));
        let rows = common(0, &all);
        let heads = common(1, &all);
        let groups = common(1, &[k_dims, v_dims]);
        let [_, _, queries, width] = q_dims;
        let keys = k_dims[2];

        let fits = |dims: &[usize], to: &[usize]| {
            let mut lens = dims.iter().zip(to);
            lens.all(|(len, to)| len == to || *len == 1)
        };
        assert!(
            fits(&q_dims, &[rows, heads])
                && fits(&k_dims, &[rows, groups])
                && fits(&v_dims, &[rows, groups])
                && heads.is_multiple_of(groups)
                && k_dims[3] == width
                && v_dims[2] == keys,
            "attention: keys of {k_dims:?} and values of {v_dims:?} do not fit queries of {q_dims:?}, \
             all as [batch, heads, tokens, width]"
        );
        let scores = [rows, heads, queries, keys];
        for (name, dims) in tables {
            if let Some(dims) = dims {
                assert!(
                    fits(&dims, &scores),
                    "attention: a {name} of {dims:?} does not fit scores of {scores:?}"
                );
            }
        }
        [(q, heads), (k, groups), (v, groups)].map(|(x, heads)| {
            let [own_rows, tokens, own_heads, width] = x.dims();
            match [own_rows, own_heads] == [rows, heads] {
                true => x,
                false => x.expand([rows, tokens, heads, width]),
            }
        })
    }

    fn run(self, qkv: [Tensor<4>; 3], scale: f64, bounds: Option<Bounds>) -> Tensor<4> {
        let [rows, queries, heads, _] = qkv[0].dims();
        let keys = qkv[1].dims()[1];
        let mut inputs = Vec::from(qkv.map(AnyTensor::from));
        let device = context(&inputs);
        let forward = FusedAttention {
            scale,
            offset: keys.saturating_sub(queries),
            is_causal: self.options.is_causal,
            reach: bounds.as_ref().map(|bounds| bounds.reach),
            softcap: self.options.softcap,
            masked_score: self.mask.is_some().then_some(self.masked_score),
            has_bias: self.bias.is_some(),
            dropout: (self.dropout > 0.0 && device.is_autodiff()).then_some(self.dropout),
        };

        let bounds = bounds.into_iter().flat_map(|bounds| bounds.tensors);
        inputs.extend(bounds.map(AnyTensor::from));
        inputs.extend(self.mask.map(|mask| as_table(mask, keys)));
        let bias_at = inputs.len();
        inputs.extend(self.bias.map(|bias| as_table(bias, keys)));
        if forward.dropout.is_some() {
            let seeds = Distribution::Uniform(0.0, FusedAttention::SEEDS.into());
            let options = (&device.without_autodiff(), DType::F32);
            inputs.push(Tensor::<4>::random([rows, queries, heads, 1], seeds, options).into());
        }

        fused(forward, inputs, first, |inputs, outputs| {
            let (qkv, extras) = inputs.split_at(3);
            let saved = [qkv, outputs].concat();
            let extras = extras.to_vec();
            move |dy, tracked: &[bool]| {
                let kernel = FusedAttentionBackward {
                    forward,
                    wants_bias: forward.has_bias && tracked[bias_at],
                };
                let inputs = saved.into_iter().chain([dy]).chain(extras);
                let mut grads = run(kernel, inputs).into_iter();
                let grad = |index| (index < 3 || index == bias_at).then(|| grads.next());
                (0..tracked.len()).map(grad).map(Option::flatten).collect()
            }
        })
        .typed()
    }
}

/// Returns a mask or a bias in the kernel's layout, with a value for every key.
fn as_table<K: Basic>(mut table: Tensor<4, K>, keys: usize) -> AnyTensor {
    let [rows, heads, queries, own_keys] = table.dims();
    if own_keys != keys {
        table = table.expand([rows, heads, queries, keys]);
    }
    table.swap_dims(1, 2).into()
}

/// Appends zeros along a dimension, up to this length.
pub(super) fn with_zeros(x: Tensor<4>, dim: usize, len: usize) -> Tensor<4> {
    match len - x.dims()[dim] {
        0 => x,
        missing => Tensor::cat(vec![x.clone(), zeros_beside(&x, dim, missing)], dim),
    }
}

/// Returns zeros like `x`, but with this length in one dimension.
fn zeros_beside(x: &Tensor<4>, dim: usize, len: usize) -> Tensor<4> {
    let mut dims = x.dims();
    dims[dim] = len;
    Tensor::zeros(dims, (&x.device(), x.dtype()))
}
