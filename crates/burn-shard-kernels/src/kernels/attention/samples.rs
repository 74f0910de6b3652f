//! The calls on which every version is compared with the plain one.

use burn_backend::{DType, FloatDType};
use burn_flex::{Flex, FlexDevice};

use super::as_booleans;
use crate::{
    FusedAttention, FusedAttentionBackward, Kernel, MemberBackend,
    descriptor::prelude::*,
    random::mix,
    reference,
    tests::{assert_close, on_every_backend, values},
};

/// The rows, queries, keys, heads, key heads and width of a call.
pub(super) type Sizes = [usize; 6];

pub(super) fn forward<B: Kernels>(make: &Maker<B>) -> Samples<FusedAttention, B> {
    let mut calls = Vec::new();
    let mut push = |call, sizes: Sizes, bounds| {
        let [rows, queries, keys, heads, groups, width] = sizes;
        let key = |phase| make.wave(&[rows, keys, groups, width], phase);
        let mut inputs = vec![make.wave(&[rows, queries, heads, width], 0), key(1), key(2)];
        inputs.extend(extras(make, call, sizes, bounds));
        calls.push((call, inputs));
    };
    let all_sizes = [
        [1, 1, 1, 1, 1, 2],
        [2, 37, 37, 6, 2, 8],
        [3, 5, 24, 3, 1, 6],
    ];
    for sizes @ [_, queries, keys, ..] in all_sizes {
        for is_causal in [true, false] {
            let call = FusedAttention {
                // The last keys of the third size are later than every query.
                offset: (keys - queries) / 2,
                is_causal,
                ..FusedAttention::causal(0.7)
            };
            push(call, sizes, in_packed_rows as Bounds);
            let reach = Some(8);
            push(FusedAttention { reach, ..call }, sizes, in_packed_rows);
            push(FusedAttention { reach, ..call }, sizes, in_a_window);
        }
    }
    // A GPU compiles kernels for each. In a second half precision, the call with every option will do.
    let is_f16 = make.wave(&[1], 0).dtype() == DType::F16;
    for call in adjusted(0.7).into_iter().skip(if is_f16 { 2 } else { 0 }) {
        push(call, all_sizes[1], in_a_window);
    }
    calls
}

pub(super) fn backward<B: Kernels>(make: &Maker<B>) -> Samples<FusedAttentionBackward, B> {
    let mut calls = Vec::new();
    for (forward, mut inputs) in forward(make) {
        let saved = B::run_kernel(&forward.into(), inputs.clone());
        let dy = make.wave(&inputs[0].shape(), 3);
        inputs.splice(3..3, saved.into_iter().chain([dy]));
        let wants_bias = forward.has_bias;
        let call = FusedAttentionBackward {
            forward,
            wants_bias,
        };
        calls.push((call, inputs));
    }
    calls
}

/// Calls that adjust their scores: by a bias, as Burn's layers do, and in every way at once.
pub(super) fn adjusted(scale: f64) -> [FusedAttention; 3] {
    let causal = FusedAttention::causal(scale);
    let masked = FusedAttention {
        is_causal: false,
        masked_score: Some(f64::NEG_INFINITY),
        ..causal
    };
    [
        FusedAttention {
            has_bias: true,
            ..causal
        },
        FusedAttention {
            masked_score: Some(-1e9),
            dropout: Some(0.3),
            ..masked
        },
        FusedAttention {
            reach: Some(8),
            softcap: Some(1.5),
            has_bias: true,
            dropout: Some(0.1),
            ..masked
        },
    ]
}

/// Gives the start and the end of what is seen from a row and a position, with a reach of 8.
pub(super) type Bounds = fn(usize, usize) -> [usize; 2];

fn in_packed_rows(row: usize, position: usize) -> [usize; 2] {
    let len = 7 + row % 2;
    let start = position - position % len;
    [start, start + len]
}

pub(super) fn in_a_window(_row: usize, position: usize) -> [usize; 2] {
    [position.saturating_sub(7), position + 8]
}

/// Returns the inputs that follow the values. The mask hides all keys from some queries.
pub(super) fn extras<B: Kernels>(
    make: &Maker<B>,
    call: FusedAttention,
    [rows, queries, keys, heads, ..]: Sizes,
    bounds: Bounds,
) -> Vec<FloatTensor<B>> {
    let table = |shape: &[usize], value: &dyn Fn(usize) -> usize| {
        let values = (0..shape.iter().product()).map(|at| value(at) as f32);
        make.exact(values.collect(), shape)
    };
    let mut inputs = Vec::new();
    if call.reach.is_some() {
        for side in 0..1 + usize::from(!call.is_causal) {
            let bound = |at| bounds(at / queries, call.offset + at % queries)[side].min(keys);
            inputs.push(table(&[rows, queries], &bound));
        }
    }
    if call.masked_score.is_some() {
        let is_masked = |at| usize::from(at / keys % 5 == 3 || mix(at as u32).is_multiple_of(3));
        let mask = table(&[rows, queries, 1, keys], &is_masked);
        inputs.push(B::float_expand(mask, [rows, queries, heads, keys].into()));
    }
    if call.has_bias {
        let shape = match call.is_causal {
            true => [rows, 1, 1, keys],
            false => [1, queries, heads, keys],
        };
        inputs.push(make.wave(&shape, 4));
    }
    if call.dropout.is_some() {
        let seed = |at| (mix(at as u32 + 1) % FusedAttention::SEEDS) as usize;
        inputs.push(table(&[rows, queries, heads, 1], &seed));
    }
    inputs
}

on_every_backend!(
    expanded_booleans_mask_as_floats_do,
    weights_sum_to_one_after_a_forward_pass_in_f16,
    a_query_with_one_key_has_no_gradient
);

fn expanded_booleans_mask_as_floats_do<B: MemberBackend>(device: &B::Device) {
    let make = Maker::<B>::new(device, DType::F32);
    let call = FusedAttention {
        is_causal: false,
        masked_score: Some(f64::NEG_INFINITY),
        ..FusedAttention::causal(0.7)
    };
    let qkv = [0, 1, 2].map(|phase| make.wave(&[2, 19, 3, 4], phase));
    let padding = (0..2 * 19).map(|at| f32::from(at % 7 < 2)).collect();
    let padding = make.exact(padding, &[2, 1, 1, 19]);
    let booleans = B::bool_expand(as_booleans::<B>(padding.clone()), [2, 19, 3, 19].into());
    let [got, want] = [B::mask(booleans), padding].map(|mask| {
        let inputs = [&qkv[..], &[mask]].concat();
        values::<B>(B::run_kernel(&call.into(), inputs).remove(0))
    });
    assert_eq!(got, want);
}

/// `[q, k, v, dy]`, in sizes of the samples, whose kernels a GPU compiles anyway.
fn activations<B: Kernels>(make: &Maker<B>) -> [FloatTensor<B>; 4] {
    [(6, 0), (2, 1), (2, 2), (6, 3)].map(|(heads, phase)| make.wave(&[2, 37, heads, 8], phase))
}

/// Under autocast to `f16`, the backward pass runs in `f32`, and may get unrounded queries and keys.
fn weights_sum_to_one_after_a_forward_pass_in_f16<B: MemberBackend>(device: &B::Device) {
    if !B::supports_dtype(device, DType::F16) {
        return;
    }
    // The scores reach 1,000.
    let call = FusedAttention::causal(250.0);
    let [q, k, v, dy] = activations(&Maker::<B>::new(device, DType::F32));
    let rounded = [&q, &k, &v].map(|x| B::float_cast(x.clone(), FloatDType::F16));
    let [y, log_sums] = fixed(B::run_kernel(&call.into(), rounded.into()));
    let inputs = vec![
        q,
        k,
        v,
        B::float_cast(y, FloatDType::F32),
        log_sums,
        dy.clone(),
    ];
    let [_, _, dv] = fixed(B::run_kernel(
        &FusedAttentionBackward::from(call).into(),
        inputs,
    ));
    // Each query shares out all of its `dy` among the values.
    let [got, want] = [dv, dy].map(|x| {
        let values = values::<B>(x);
        Vec::from_iter((0..8).map(|column| values[column..].iter().step_by(8).sum::<f32>()))
    });
    assert_close(&got, &want, 1e-3);
}

fn a_query_with_one_key_has_no_gradient<B: MemberBackend>(device: &B::Device) {
    let halves = [DType::F16, DType::BF16].into_iter();
    for half in halves.filter(|half| B::supports_dtype(device, *half)) {
        assert_no_first_gradient(&Maker::<B>::new(device, half), B::run_kernel);
    }
}

#[test]
fn a_query_with_one_key_has_no_gradient_in_the_plain_version() {
    let make = Maker::<Flex>::new(&FlexDevice, DType::BF16);
    assert_no_first_gradient(&make, reference::run::<Flex>);
}

fn assert_no_first_gradient<B: MemberBackend>(
    make: &Maker<B>,
    run: impl Fn(&Kernel, Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>>,
) {
    let call = FusedAttention::causal(0.7);
    let mut inputs = activations(make).to_vec();
    let saved = run(&call.into(), inputs[..3].to_vec());
    inputs.splice(3..3, saved);
    let dq = run(&FusedAttentionBackward::from(call).into(), inputs).remove(0);
    assert_close(&values::<B>(dq)[..6 * 8], &[0.0; 6 * 8], 2e-6);
}
