//! The calls on which every version is compared with the plain one.

use burn_backend::DType;

use super::as_booleans;
use crate::{
    FusedAttention, FusedAttentionBackward, MemberBackend,
    descriptor::prelude::*,
    random::mix,
    tests::{on_every_backend, values},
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
    for call in adjusted(0.7) {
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

/// Calls that adjust their scores: as Burn's op does, as its layers do, and in every way at once.
pub(super) fn adjusted(scale: f64) -> [FusedAttention; 4] {
    let causal = FusedAttention::causal(scale);
    let masked = FusedAttention {
        is_causal: false,
        masked_score: Some(f64::NEG_INFINITY),
        ..causal
    };
    [
        masked,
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

on_every_backend!(expanded_booleans_mask_as_floats_do);

fn expanded_booleans_mask_as_floats_do<B: MemberBackend>(device: &B::Device) {
    let make = Maker::<B>::new(device, DType::F32);
    let [call, ..] = adjusted(0.7);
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
