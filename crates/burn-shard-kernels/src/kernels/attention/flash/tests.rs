//! Flash attention against the definition, written out in loops, and against the plain version.

use std::collections::HashSet;

use burn_backend::{DType, TensorData, TensorMetadata, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, CubeDevice, tensor::CubeTensor};
use burn_flex::{FlexDevice, FlexTensor};
use burn_std::future::block_on;
use cubecl::prelude::AddressType::{U32, U64};

use super::{
    Cores, Heads, Variant, address_type, backward, check::both_passes, forward, serves, takes,
    takes_backward,
};
use crate::{
    FusedAttention, FusedAttentionBackward,
    cube::cuda::guard::{self, FastPath, Host},
    descriptor::Descriptor,
    kernels::attention::samples::{self, Bounds, Sizes},
    tests::Maker,
};

fn device() -> CubeDevice {
    cubecl::cuda::CudaDevice::default().into()
}

/// Each kind of tensor cores that the device has.
fn all_cores() -> Vec<Cores> {
    let mut all = vec![Cores::Warp, Cores::of(&device())];
    all.dedup();
    all
}

/// `[y, dq, dk, dv]` of `[q, k, v, dy]`.
fn definition(causal: FusedAttention, starts: &[u32], inputs: [FlexTensor; 4]) -> [FlexTensor; 4] {
    let sizes = Heads::of(&inputs[0], &inputs[1]);
    let shapes = [0, 0, 1, 2].map(|index| inputs[index].shape());
    let [q, k, v, dy] = inputs.map(|x| x.into_data().iter().collect::<Vec<f64>>());
    let [mut y, mut dq, mut dk, mut dv] = [&q, &q, &k, &v].map(|like| vec![0.0; like.len()]);
    let width = sizes.width;
    let heads = sizes.groups * sizes.group;
    let dot = |a: &[f64], b: &[f64]| (0..width).map(|at| a[at] * b[at]).sum::<f64>();

    for (token, start) in starts.iter().enumerate() {
        let row = token / sizes.queries;
        let position = causal.offset + token % sizes.queries;
        for head in 0..heads {
            let at = (token * heads + head) * width;
            let keys: Vec<_> = (*start as usize..=position)
                .map(|key| ((row * sizes.keys + key) * sizes.groups + head / sizes.group) * width)
                .collect();
            let weight = |key: usize| (causal.scale * dot(&q[at..], &k[key..])).exp();
            let total: f64 = keys.iter().map(|key| weight(*key)).sum();
            for key in &keys {
                let probability = weight(*key) / total;
                (0..width).for_each(|i| y[at + i] += probability * v[key + i]);
            }
            for key in keys {
                let probability = weight(key) / total;
                let excess = dot(&dy[at..], &v[key..]) - dot(&dy[at..], &y[at..]);
                for i in 0..width {
                    dv[key + i] += probability * dy[at + i];
                    dq[at + i] += causal.scale * probability * excess * k[key + i];
                    dk[key + i] += causal.scale * probability * excess * q[at + i];
                }
            }
        }
    }
    let mut shapes = shapes.into_iter();
    [y, dq, dk, dv].map(|values| {
        Host::float_from_data(TensorData::new(values, shapes.next().unwrap()), &FlexDevice)
    })
}

/// `start` gives the first key that is seen from a row and a position.
fn compare(
    sizes: [usize; 6],
    offset: usize,
    dtype: DType,
    start: Option<fn(usize, usize) -> usize>,
) -> Vec<TensorData> {
    compare_scaled(5.0 / (sizes[5] as f64).sqrt(), sizes, offset, dtype, start)
}

/// Compares both passes with the definition, on each kind of tensor cores that the device has.
fn compare_scaled(
    scale: f64,
    [rows, queries, keys, heads, groups, width]: [usize; 6],
    offset: usize,
    dtype: DType,
    start: Option<fn(usize, usize) -> usize>,
) -> Vec<TensorData> {
    let causal = FusedAttention {
        offset,
        reach: start.map(|_| keys),
        ..FusedAttention::causal(scale)
    };
    let query_shape = [rows, queries, heads, width];
    let key_shape = [rows, keys, groups, width];
    let inputs = [
        (query_shape, 1),
        (key_shape, 2),
        (key_shape, 3),
        (query_shape, 4),
    ]
    .map(|(shape, seed)| guard::input(&device(), &shape, dtype, seed));
    let starts: Vec<_> = (0..rows * queries)
        .map(|at| start.map_or(0, |start| start(at / queries, offset + at % queries) as u32))
        .collect();
    let want = definition(causal, &starts, inputs.clone().map(|(_, host)| host));

    let starts = TensorData::new(starts, [rows, queries]).convert_dtype(DType::F32);
    let starts = Vec::from_iter(start.map(|_| CubeBackend::float_from_data(starts, &device())));
    let inputs = inputs.map(|(tensor, _)| tensor);
    let (qkv, dy) = inputs.split_at(3);
    let mut results = Vec::new();
    for cores in all_cores() {
        let saved = forward(cores, U32, causal, [qkv, &starts].concat());
        let grads = backward(
            cores,
            U32,
            causal.into(),
            [qkv, &saved, dy, &starts].concat(),
        );
        let got = saved.into_iter().take(1).chain(grads);
        for ((got, want), name) in got.zip(want.clone()).zip(["y", "dq", "dk", "dv"]) {
            assert_eq!(got.shape(), want.shape());
            assert_eq!(
                guard::compare(got.clone(), want),
                Ok(()),
                "{name} of {query_shape:?} on {cores:?}"
            );
            results.push(block_on(CubeBackend::float_into_data(got)).unwrap());
        }
    }
    results
}

/// Compares both passes of any call with the plain version in `f64`.
fn compare_with_plain(call: FusedAttention, sizes: Sizes, bounds: Bounds) {
    let [rows, queries, keys, heads, groups, width] = sizes;
    let [query_shape, key_shape] = [[rows, queries, heads, width], [rows, keys, groups, width]];
    let shapes = [query_shape, key_shape, key_shape, query_shape];
    let input =
        |(shape, seed): (&[usize; 4], u32)| guard::input(&device(), shape, DType::BF16, seed).0;
    let mut inputs: Vec<_> = shapes.iter().zip(1..).map(input).collect();
    let make = Maker::<CubeBackend>::new(&device(), DType::BF16);
    inputs.extend(samples::extras(&make, call, sizes, bounds));
    let gradient = FusedAttentionBackward {
        forward: call,
        wants_bias: call.has_bias,
    };

    let on_host = inputs.iter().map(|x| {
        let data = block_on(CubeBackend::float_into_data(x.clone())).unwrap();
        Host::float_from_data(data.convert_dtype(DType::F64), &FlexDevice)
    });
    let want = both_passes(
        on_host.collect(),
        |inputs| call.plain::<Host>(inputs),
        |inputs| gradient.plain::<Host>(inputs),
    );
    for cores in all_cores() {
        let got = both_passes(
            inputs.clone(),
            |inputs| forward(cores, U32, call, inputs).into(),
            |inputs| backward(cores, U32, gradient, inputs),
        );
        assert_eq!(got.len(), want.len());
        for (index, (got, want)) in got.into_iter().zip(want.clone()).enumerate() {
            assert_eq!(got.shape(), want.shape());
            let what = format!("result {index} of {call:?} and {sizes:?} on {cores:?}");
            assert_eq!(guard::compare(got, want), Ok(()), "{what}");
        }
    }
}

#[test]
fn queries_may_see_later_keys() {
    let full = FusedAttention {
        is_causal: false,
        ..FusedAttention::causal(0.6)
    };
    for (queries, keys) in [(131, 70), (3, 128)] {
        compare_with_plain(full, [2, queries, keys, 2, 1, 64], samples::in_a_window);
    }
    let bounded = FusedAttention {
        offset: 20,
        reach: Some(90),
        ..full
    };
    let packed = |row: usize, position: usize| {
        let len = [90, 64][row];
        [position / len * len, position / len * len + len]
    };
    for bounds in [packed, samples::in_a_window] {
        compare_with_plain(bounded, [2, 200, 230, 1, 1, 64], bounds);
    }
}

#[test]
fn masks_biases_caps_and_dropout_follow_the_plain_version() {
    let calls = samples::adjusted(0.6);
    for call in calls {
        compare_with_plain(call, [2, 70, 75, 4, 2, 64], samples::in_a_window);
    }
    // The call with every option needs the most registers.
    for width in [128, 256] {
        compare_with_plain(calls[2], [1, 37, 40, 2, 1, width], samples::in_a_window);
    }
}

#[test]
fn any_length_and_offset_follows_the_definition() {
    for (queries, keys, offset) in [
        (2, 2, 0),
        (1, 130, 129),
        (64, 64, 0),
        (65, 65, 0),
        (129, 129, 0),
        (131, 300, 77),
    ] {
        compare([2, queries, keys, 6, 2, 64], offset, DType::BF16, None);
    }
}

#[test]
fn every_tiling_follows_the_definition() {
    for width in [5, 32, 40, 80, 128, 136, 256] {
        for dtype in [DType::BF16, DType::F16] {
            compare([1, 99, 99, 2, 1, width], 0, dtype, None);
        }
    }
}

#[test]
fn packed_rows_and_windows_see_only_their_keys() {
    let packed = |row: usize, position: usize| {
        let starts = [[0, 3, 70, 200], [0, 64, 65, 128]][row].into_iter();
        starts.filter(|start| *start <= position).max().unwrap()
    };
    compare([2, 230, 230, 2, 1, 64], 0, DType::BF16, Some(packed));
    let window = |_, position: usize| position.saturating_sub(40);
    compare([2, 150, 200, 2, 2, 64], 50, DType::BF16, Some(window));
    compare([1, 99, 99, 1, 1, 256], 0, DType::BF16, Some(window));
}

#[test]
fn a_scale_may_be_negative_or_zero() {
    // Scores so far apart overflow if any but the largest is taken off.
    for scale in [-8.0, 0.0] {
        compare_scaled(scale, [1, 9, 140, 1, 1, 64], 131, DType::BF16, None);
    }
}

#[test]
fn the_bits_repeat() {
    let run = || compare([2, 70, 70, 4, 1, 64], 0, DType::BF16, None);
    assert_eq!(run(), run());
}

/// The inputs of a call that matter to the choice of its kernels.
fn small_inputs() -> Vec<CubeTensor> {
    vec![guard::input(&device(), &[1, 1, 1, 8], DType::BF16, 0).0; 3]
}

#[test]
fn the_variants_of_the_samples_pass_their_checks() {
    let make = Maker::<CubeBackend>::new(&device(), DType::BF16);
    for (call, inputs) in samples::backward(&make) {
        assert!(takes_backward(&call, &inputs), "{call:?}");
    }
}

#[test]
fn each_compiled_option_has_a_verdict_of_its_own() {
    let inputs = small_inputs();
    let causal = FusedAttention::causal(1.0);
    let changes: [fn(&mut FusedAttentionBackward); 7] = [
        |_| {},
        |call| call.forward.is_causal = false,
        |call| call.forward.softcap = Some(2.0),
        |call| call.forward.masked_score = Some(-1.0),
        |call| call.forward.dropout = Some(0.5),
        |call| call.forward.has_bias = true,
        |call| (call.forward.has_bias, call.wants_bias) = (true, true),
    ];
    let variants = changes.map(|change| {
        let mut call = causal.into();
        change(&mut call);
        Variant::of(&call, &inputs).unwrap()
    });
    assert_eq!(HashSet::from(variants).len(), changes.len());
    assert_eq!(
        Some(variants[0]),
        Variant::causal(&device(), DType::BF16, 64)
    );

    // No other test has a soft cap alone.
    guard::passes(&device(), FastPath::Flash(variants[2]), || {
        Err("a test says so".into())
    });
    let softcap = Some(30.0);
    let capped = FusedAttention { softcap, ..causal };
    assert!(!takes(&capped, &inputs) && !takes_backward(&capped.into(), &inputs));
    assert!(takes(&causal, &inputs));
}

#[test]
fn only_what_is_held_calls_for_wide_addresses() {
    const TOKENS: usize = 1 << 17;
    let long = |x| CubeBackend::float_expand(x, [1, TOKENS, 1, 8].into());
    let mut inputs = Vec::from_iter(small_inputs().into_iter().map(long));
    let bias = guard::input(&device(), &[1; 4], DType::BF16, 0).0;
    inputs.push(CubeBackend::float_expand(
        bias,
        [1, TOKENS, 1, TOKENS].into(),
    ));
    assert_eq!(address_type(&inputs, false), U32);
    assert_eq!(address_type(&inputs, true), U64);
}

#[test]
fn it_serves_half_precision_up_to_a_width_of_256() {
    assert!(serves(&device(), DType::BF16, 256));
    assert!(!serves(&device(), DType::BF16, 257));
    assert!(!serves(&device(), DType::F32, 64));
}
