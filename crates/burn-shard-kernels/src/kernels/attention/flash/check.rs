//! Compares a variant of the kernels with the CPU.

use burn_backend::{DType, TensorData, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, CubeDevice, tensor::CubeTensor};
use burn_flex::{FlexDevice, FlexTensor};

use super::{Cores, Variant, backward, forward};
use crate::{
    FusedAttention, FusedAttentionBackward,
    cube::cuda::guard::{self, Host},
    descriptor::Descriptor,
    random::mix,
};

/// More tokens than a cube owns.
const QUERIES: usize = 134;
const KEYS: usize = 137;
/// They share one key head.
const HEADS: usize = 2;
const WINDOW: usize = 50;

pub(super) fn check(device: &CubeDevice, variant: Variant) -> Result<(), String> {
    let call = FusedAttention {
        scale: 4.0 / (variant.width as f64).sqrt(),
        offset: KEYS - QUERIES,
        is_causal: variant.is_causal,
        reach: None,
        softcap: variant.has_softcap.then_some(3.0),
        masked_score: variant.has_mask.then_some(-2.0),
        has_bias: variant.has_bias,
        dropout: variant.has_dropout.then_some(0.25),
    };
    compare(device, variant, call)?;
    // Every mesh waits for the check of a language model's kernels, so that stays short.
    if call.is_causal && !call.adjusts_scores() {
        return Ok(());
    }
    let reach = Some(WINDOW);
    compare(device, variant, FusedAttention { reach, ..call })
}

/// Compares all results of both passes.
fn compare(device: &CubeDevice, variant: Variant, call: FusedAttention) -> Result<(), String> {
    let gradient = FusedAttentionBackward {
        forward: call,
        wants_bias: variant.wants_bias,
    };
    let (inputs, on_host): (Vec<_>, Vec<_>) = inputs(device, variant, call).into_iter().unzip();
    let want = both_passes(
        on_host,
        |inputs| call.plain::<Host>(inputs),
        |inputs| gradient.plain::<Host>(inputs),
    );
    let cores = Cores::of(device);
    let got = both_passes(
        inputs,
        |inputs| forward(cores, variant.address, call, inputs).into(),
        |inputs| backward(cores, variant.address, gradient, inputs),
    );
    (got.into_iter().zip(want)).try_for_each(|(got, want)| guard::compare(got, want))
}

/// From `[q, k, v, dy]` and the extras to `[y, log_sums]` and the gradients.
pub(super) fn both_passes<T: Clone>(
    inputs: Vec<T>,
    forward: impl Fn(Vec<T>) -> Vec<T>,
    backward: impl Fn(Vec<T>) -> Vec<T>,
) -> Vec<T> {
    let saved = forward([&inputs[..3], &inputs[4..]].concat());
    let grads = backward([&inputs[..3], &saved, &inputs[3..]].concat());
    [saved, grads].concat()
}

/// Returns the inputs of [`both_passes`], on the device and on the host.
fn inputs(
    device: &CubeDevice,
    variant: Variant,
    call: FusedAttention,
) -> Vec<(CubeTensor, FlexTensor)> {
    let random = |shape: [usize; 4], seed| guard::input(device, &shape, variant.dtype, seed);
    let table = |shape: &[usize], value: &dyn Fn(usize) -> usize| {
        let values = (0..shape.iter().product()).map(|at| value(at) as f64);
        let data = TensorData::new(values.collect(), shape.to_vec());
        let on_device =
            CubeBackend::float_from_data(data.clone().convert_dtype(DType::F32), device);
        (on_device, Host::float_from_data(data, &FlexDevice))
    };
    let draw = |at: usize| (mix(at as u32) % FusedAttention::SEEDS) as usize;

    let queries = [1, QUERIES, HEADS, variant.width];
    let keys = [1, KEYS, 1, variant.width];
    let pairs = [1, QUERIES, HEADS, KEYS];
    let mut inputs = vec![
        random(queries, 0),
        random(keys, 1),
        random(keys, 2),
        random(queries, 3),
    ];
    if let Some(reach) = call.reach {
        let start = |query: usize| (call.offset + query + 1).saturating_sub(reach);
        let end = |query: usize| (call.offset + query + reach).min(KEYS);
        inputs.push(table(&[1, QUERIES], &start));
        inputs.extend((!call.is_causal).then(|| table(&[1, QUERIES], &end)));
    }
    let is_masked = |at: usize| usize::from(draw(at).is_multiple_of(3));
    inputs.extend(variant.has_mask.then(|| table(&pairs, &is_masked)));
    inputs.extend(variant.has_bias.then(|| random(pairs, 4)));
    inputs.extend(
        variant
            .has_dropout
            .then(|| table(&[1, QUERIES, HEADS, 1], &draw)),
    );
    inputs
}
