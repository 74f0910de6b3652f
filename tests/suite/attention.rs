//! Fused attention, against Burn's own autodiff of its definition.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::{
    nn::{
        DropoutConfig,
        attention::{MhaInput, MultiHeadAttentionConfig},
        transformer::{
            TransformerDecoderConfig, TransformerDecoderInput, TransformerEncoder,
            TransformerEncoderConfig, TransformerEncoderInput,
        },
    },
    prelude::*,
    tensor::{DType, activation::softmax, module, ops::AttentionModuleOptions},
};
use burn_shard::{
    Gradients, Mesh, download,
    ops::{self, Attention, AttentionMasks, ForwardFused, PackedRows},
};

use crate::{fused_ops::assert_alike, support::*};

type Shape4 = [usize; 4];
type Op = fn(
    Tensor<4>,
    Tensor<4>,
    Tensor<4>,
    Option<Tensor<4, Bool>>,
    Option<Tensor<4>>,
    AttentionModuleOptions,
) -> Tensor<4>;

fn options(is_causal: bool, scale: Option<f64>, softcap: Option<f64>) -> AttentionModuleOptions {
    AttentionModuleOptions {
        scale,
        softcap,
        is_causal,
    }
}

fn len(shape: Shape4) -> usize {
    shape.iter().product()
}

/// Hides a third of the keys, and all of them in its second line.
fn mask<const D: usize>(shape: [usize; D], device: &Device) -> Tensor<D, Bool> {
    let is_hidden = |at: usize| at / shape[D - 1] == 1 || hash(7, at).is_multiple_of(3);
    let values = (0..shape.iter().product()).map(is_hidden).collect();
    Tensor::from_data(TensorData::new::<bool, _>(values, shape), device)
}

/// Compares with Burn's op, for these shapes of the queries, the keys, the values and the bias.
fn assert_like_burns(shapes: [Shape4; 4], masked: Option<Shape4>, options: AttentionModuleOptions) {
    let run = |op: Op, inputs: [Tensor<1>; 4]| {
        let [q, k, v, bias] = std::array::from_fn(|i| inputs[i].clone().reshape(shapes[i]));
        let mask = masked.map(|shape| mask(shape, &q.device()));
        op(q, k, v, mask, Some(bias), options)
    };
    assert_alike(
        shapes.map(len),
        |inputs| run(ops::attention, inputs),
        |inputs| run(module::attention, inputs),
    );
}

#[test]
fn masks_and_biases_broadcast_as_in_burn() {
    let [q, k] = [[2, 3, 7, 4], [2, 3, 5, 4]];
    for (bias, mask) in [
        ([2, 3, 7, 5], None),
        ([1, 3, 7, 5], Some([2, 1, 1, 5])),
        ([2, 1, 1, 5], Some([1, 3, 7, 5])),
        ([1, 1, 7, 1], Some([2, 1, 7, 1])),
    ] {
        assert_like_burns([q, k, k, bias], mask, Default::default());
    }
}

#[test]
fn causal_queries_end_at_the_last_key_as_in_burn() {
    for (queries, keys) in [(35, 41), (7, 4)] {
        let [q, k] = [queries, keys].map(|tokens| [2, 2, tokens, 4]);
        let pairs = [1, 2, queries, keys];
        let options = options(true, Some(0.3), Some(2.0));
        assert_like_burns([q, k, k, pairs], Some(pairs), options);
    }
}

#[test]
fn widths_batches_and_heads_may_differ_as_in_burn() {
    for [q, k, v] in [
        [[2, 2, 5, 4], [2, 2, 6, 4], [2, 2, 6, 7]],
        [[2, 2, 5, 4], [1, 1, 6, 4], [2, 2, 6, 3]],
        [[1, 1, 5, 4], [2, 3, 6, 4], [2, 3, 6, 4]],
    ] {
        assert_like_burns([q, k, v, [1, 1, 5, 6]], None, Default::default());
    }
}

/// Such a bias swallows the scores of a row that it hides whole, and would swallow its log-sum-exp.
#[test]
fn a_huge_negative_bias_gives_burns_gradients() {
    let shape = [2, 2, 6, 4];
    for lowest in [f32::MIN, -1e30, f32::NEG_INFINITY] {
        let run = |op: Op, inputs: [Tensor<1>; 3]| {
            let [q, k, v] = inputs.map(|x| x.reshape(shape));
            let bias = Tensor::zeros([2, 1, 6, 6], &q.device());
            let bias = bias.mask_fill(mask([2, 1, 6, 6], &q.device()), lowest);
            op(q, k, v, None, Some(bias), Default::default())
        };
        assert_alike(
            [len(shape); 3],
            |inputs| run(ops::attention, inputs),
            |inputs| run(module::attention, inputs),
        );
    }
}

#[test]
fn windows_and_packed_rows_equal_their_masks() {
    let lengths = [vec![3, 36, 1], vec![17, 0, 23]];
    let row_of = |sequence: usize, token: usize| {
        let rows = lengths[sequence].iter().enumerate();
        rows.flat_map(|(row, len)| vec![row; *len]).nth(token)
    };
    for (is_causal, is_packed, window, queries) in [
        (true, true, 40, 40),
        (true, true, 5, 33),
        (false, true, 40, 40),
        (false, true, 4, 40),
        (false, false, 3, 33),
    ] {
        let shapes = [queries, 40, 40].map(|tokens| [2, 2, tokens, 4]);
        let shaped = |x: [Tensor<1>; 3]| std::array::from_fn(|i| x[i].clone().reshape(shapes[i]));
        let options = options(is_causal, None, None);
        let is_hidden = |at: usize| {
            let sequence = at / 40 / queries;
            let [position, key] = [at / 40 % queries + 40 - queries, at % 40];
            position.abs_diff(key) >= window
                || is_packed && row_of(sequence, position) != row_of(sequence, key)
        };
        assert_alike(
            shapes.map(len),
            |inputs| {
                let [q, k, v] = shaped(inputs);
                let mut attention = Attention::new(options).with_window(window);
                if is_packed {
                    let rows = PackedRows::new(&lengths, &q.device()).unwrap();
                    attention = attention.with_packed_rows(&rows);
                }
                attention.forward(q, k, v)
            },
            |inputs| {
                let [q, k, v] = shaped(inputs);
                let hidden = (0..2 * queries * 40).map(is_hidden).collect();
                let hidden = TensorData::new::<bool, _>(hidden, [2, 1, queries, 40]);
                let mask = Tensor::from_data(hidden, &q.device());
                module::attention(q, k, v, Some(mask), None, options)
            },
        );
    }
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let device = plain();
    let x = |shape: Shape4| noise(shape, 0, &device);
    let refuses = |attention: Attention, [k, v]: [Tensor<4>; 2], cause: &str| {
        let attend = AssertUnwindSafe(|| attention.forward(x([2, 4, 5, 3]), k, v));
        let message = catch_unwind(attend)
            .unwrap_err()
            .downcast::<String>()
            .unwrap();
        assert!(message.contains(cause), "{message}");
    };
    let new = || Attention::new(Default::default());
    let both = |shape| [x(shape), x(shape)];
    let good = [2, 2, 5, 3];
    refuses(new(), both([2, 3, 5, 3]), "keys of [2, 3, 5, 3]");
    refuses(new(), both([3, 2, 5, 3]), "keys of [3, 2, 5, 3]");
    refuses(new(), [x(good), x([2, 2, 6, 3])], "values of [2, 2, 6, 3]");
    refuses(new(), [x(good), x(good).cast(DType::F16)], "dtype");
    refuses(new().with_bias(x([2, 2, 5, 5])), both(good), "a bias of");
    let short = mask([2, 1, 1, 4], &device);
    refuses(new().with_mask(short), both(good), "a mask of");
    refuses(new().with_window(2), both([2, 2, 4, 3]), "a key for each");
    let rows = PackedRows::new(&[[2, 3]], &device).unwrap();
    refuses(new().with_packed_rows(&rows), both(good), "packed rows");

    let uneven = PackedRows::new(&[[2, 3], [2, 2]], &device).unwrap_err();
    assert!(uneven.to_string().contains("sequence 1 have 4 tokens"));
    assert!(PackedRows::new(&[[usize::MAX, 2]], &device).is_err());
    assert!(PackedRows::new(&[[0]], &device).is_err());
}

/// With the identity as values, the result is the weights, which shows the mask that was drawn.
#[test]
fn dropout_drops_its_share_and_the_same_weights_in_both_passes() {
    const KEYS: usize = 24;
    let mesh = Mesh::cpu(3).unwrap();
    let device = mesh.device().autodiff();
    let layer = DropoutConfig::new(0.25).init();
    let leaves = [0, 1].map(|seed| noise([2, 3, KEYS, KEYS], seed, &device).require_grad());
    let identity = Tensor::<2>::eye(KEYS, &device)
        .unsqueeze::<4>()
        .require_grad();
    let [q, k] = leaves.clone();
    let attend = |layer| {
        let attention = Attention::new(Default::default()).with_dropout(layer);
        attention.forward(mesh.split(q.clone()), k.clone(), identity.clone())
    };
    let got = attend(&layer);

    let is_dropped = got.clone().equal_scalar(0.0);
    let share = |dropped: Tensor<4, Bool>| dropped.float().mean().into_scalar::<f64>();
    // Of 3,456 weights, these limits are four standard errors.
    assert!((share(is_dropped.clone()) - 0.25).abs() < 0.03);
    let shifted = (0..4).map(|dim| is_dropped.clone().roll_dim(1, dim));
    for other in shifted.chain([attend(&layer).equal_scalar(0.0)]) {
        assert!((share(other.bool_and(is_dropped.clone())) - 0.0625).abs() < 0.024);
    }
    let weights = softmax(q.clone().matmul(k.clone().transpose()) / 24f64.sqrt(), 3);
    let want = (weights.mask_fill(is_dropped, 0.0) / 0.75).matmul(identity.clone());
    let [got, want] = [got, want].map(|y| {
        let grads = (y.clone() * noise(y.dims(), 2, &device)).sum().backward();
        let grads = [&q, &k, &identity].map(|leaf| download(&leaf.grad(&grads).unwrap()));
        Vec::from_iter(grads.into_iter().chain([download(&y)]).map(Result::unwrap))
    });
    for (got, want) in got.iter().zip(&want) {
        assert_close(got, want, 2e-5, "with the same mask");
    }
    assert_eq!(
        share(attend(&layer.clone().freeze()).equal_scalar(0.0)),
        0.0
    );
}

/// Compares a layer's fused pass on a mesh with its own on a plain device.
fn assert_same_layer<M: Module>(
    layer: M,
    fused: impl Fn(&M, &Device) -> Tensor<3>,
    own: impl Fn(&M, &Device) -> Tensor<3>,
) {
    let results = |layer: &M, y: Tensor<3>| {
        let loss = (y.clone() * noise(y.dims(), 9, &y.device())).sum();
        let mut results = gradients(layer, &Gradients::of(layer, loss.backward()));
        results.insert("output".into(), download(&y).unwrap());
        results
    };
    let layer = seeded(layer);
    let want = results(&layer, own(&layer, &plain()));
    let mesh = Mesh::cpu(3).unwrap();
    let layer = mesh.shard(layer).unwrap();
    let got = results(&layer, fused(&layer, &mesh.device().autodiff()));
    assert_all_close(&got, &want, 2e-5);
}

fn tokens(len: usize, device: &Device) -> Tensor<3> {
    noise([4, len, 6], len, device)
}

fn masks(queries: usize, keys: usize, device: &Device) -> AttentionMasks {
    let masks = AttentionMasks::default().mask_pad(mask([4, keys], device));
    masks.mask_attn(mask([4, queries, keys], device))
}

#[test]
fn burns_multi_head_attention_gives_the_same_fused() {
    for (min_float, is_quiet) in [(-1e4, false), (-1e30, false), (-2.0, false), (-2.0, true)] {
        let config = MultiHeadAttentionConfig::new(6, 2).with_dropout(0.0);
        let config = config
            .with_min_float(min_float)
            .with_quiet_softmax(is_quiet);
        let input = |on: &Device| [tokens(5, on), tokens(7, on), tokens(7, on).sin()];
        assert_same_layer(
            config.init(&plain()),
            |layer, on| layer.forward_fused(input(on), masks(5, 7, on)),
            |layer, on| {
                let [q, k, v] = input(on);
                let input = MhaInput::new(q, k, v).mask_pad(mask([4, 7], on));
                layer.forward(input.mask_attn(mask([4, 5, 7], on))).context
            },
        );
    }
}

#[test]
fn burns_transformers_give_the_same_fused() {
    for norm_first in [false, true] {
        let config = TransformerEncoderConfig::new(6, 10, 2, 2).with_dropout(0.0);
        let config = config.with_norm_first(norm_first).with_layer_norm_eps(0.03);
        assert_same_layer(
            config.init(&plain()),
            |layer, on| layer.forward_fused(tokens(5, on), masks(5, 5, on)),
            |layer, on| {
                let input = TransformerEncoderInput::new(tokens(5, on)).mask_pad(mask([4, 5], on));
                layer.forward(input.mask_attn(mask([4, 5, 5], on)))
            },
        );
        let config = TransformerDecoderConfig::new(6, 10, 2, 2).with_dropout(0.0);
        assert_same_layer(
            config.with_norm_first(norm_first).init(&plain()),
            |layer, on| {
                let input = [tokens(5, on), tokens(7, on)];
                layer.forward_fused(input, [masks(5, 5, on), masks(5, 7, on)])
            },
            |layer, on| {
                let input = TransformerDecoderInput::new(tokens(5, on), tokens(7, on))
                    .target_mask_pad(mask([4, 5], on))
                    .target_mask_attn(mask([4, 5, 5], on))
                    .memory_mask_pad(mask([4, 7], on))
                    .memory_mask_attn(mask([4, 5, 7], on));
                layer.forward(input)
            },
        );
    }
}

#[test]
fn attention_dropout_is_replayed_and_the_same_on_any_mesh() {
    let mut encoder = seeded(TransformerEncoderConfig::new(6, 10, 2, 1).init(&plain()));
    encoder.layers[0].dropout.prob = 0.0;
    encoder.layers[0].pwff.dropout.prob = 0.0;
    let forward = |encoder: &TransformerEncoder, x| encoder.forward_fused(x, Default::default());
    let pass = |members, seed, recomputes| {
        let mesh = Mesh::cpu(members).unwrap();
        let encoder = mesh.shard(encoder.clone()).unwrap();
        mesh.device().seed(seed);
        let x = mesh.split(noise([2, 67, 6], 0, &plain()));
        let y = match recomputes {
            true => ops::recompute(&encoder, x, forward),
            false => forward(&encoder, x),
        };
        let loss = (y.clone() * noise(y.dims(), 9, &y.device())).mean();
        gradients(&encoder, &Gradients::of(&encoder, loss.backward()))
    };
    let want = pass(1, 5, false);
    assert_all_close(&pass(3, 5, true), &want, 2e-5);
    assert_ne!(pass(1, 6, false), want);
}

#[test]
fn masked_attention_takes_a_tenth_of_burns_memory() {
    const TOKENS: usize = 192;
    let peak = |op: Op| {
        let mesh = Mesh::cpu(3).unwrap();
        let leaf = |seed| {
            mesh.split(noise([3, 2, TOKENS, 4], seed, &plain()))
                .require_grad()
        };
        let [q, k, v] = [0, 1, 2].map(leaf);
        let padding = mesh.split(mask([3, 1, 1, TOKENS], &plain()));
        let padding = padding.expand([3, 2, TOKENS, TOKENS]);
        let y = op(q.clone(), k, v, Some(padding), None, Default::default());
        download(&q.grad(&y.sum().backward()).unwrap()).unwrap();
        let members = mesh.report().unwrap().members;
        members
            .iter()
            .map(|member| member.peak_bytes)
            .max()
            .unwrap()
    };
    let [fused, burns] = [ops::attention, module::attention].map(peak);
    assert!(10 * fused <= burns, "{fused} bytes against {burns}");
}

#[test]
fn causal_attention() {
    let shaped = |[q, k, v]: [Tensor<1>; 3]| {
        [
            q.reshape([2, 37, 6, 4]),
            k.reshape([2, 40, 2, 4]),
            v.reshape([2, 40, 2, 4]),
        ]
    };
    assert_alike(
        [2 * 37 * 24, 2 * 40 * 8, 2 * 40 * 8],
        |inputs| {
            let [q, k, v] = shaped(inputs);
            ops::causal_attention(q, k, v, 0.2)
        },
        |inputs| {
            let [q, k, v] = shaped(inputs).map(|x| x.swap_dims(1, 2));
            let [k, v] =
                [k, v].map(|x| x.select(1, Tensor::from_ints([0, 0, 0, 1, 1, 1], &q.device())));
            let later =
                Tensor::<2, Bool>::tril_mask([37, 40], 3, &q.device()).expand([2, 6, 37, 40]);
            let scores = (q.matmul(k.transpose()) * 0.2).mask_fill(later, f32::NEG_INFINITY);
            softmax(scores, 3).matmul(v).swap_dims(1, 2)
        },
    );
}
