//! NF4 against its definition in the QLoRA paper.

use super::{assert_fails, piece, saved};
use crate::{
    Consolidation, Draft, Dtype, ParamRecord, Run, Storage, Weights,
    nf4::{LEVELS, expand, packed_shape, quantize},
};

/// The standard normal distribution function, by Simpson's rule.
fn probability_below(x: f64) -> f64 {
    let density = |t: f64| (-t * t / 2.0).exp();
    let step = x / 1000.0;
    let area =
        |start: f64| density(start) + 4.0 * density(start + step / 2.0) + density(start + step);
    let sum: f64 = (0..1000).map(|index| area(index as f64 * step)).sum();
    0.5 + sum * step / 6.0 / std::f64::consts::TAU.sqrt()
}

#[test]
fn the_levels_are_evenly_spaced_quantiles_of_a_normal_distribution() {
    // The outermost lies halfway between those that 15 and 16 equal bins would have.
    let top = 1.0 - (1.0 / 30.0 + 1.0 / 32.0) / 2.0;
    let mut largest = 0.0;
    for bit in -1..30 {
        let higher = largest + 0.5f64.powi(bit);
        if probability_below(higher) < top {
            largest = higher;
        }
    }
    for (code, level) in LEVELS.iter().enumerate() {
        let steps = if code > 7 { 8.0 } else { 7.0 };
        let want = 0.5 + (top - 0.5) * (code as f64 - 7.0) / steps;
        let got = probability_below(f64::from(*level) * largest);
        assert!((got - want).abs() < 2e-7, "{code}: {got} is not {want}");
    }
}

fn wave(len: usize) -> Vec<f32> {
    let at = |index: usize| (index as f32 * 0.73).sin() * (1 + index / 50) as f32;
    (0..len).map(at).collect()
}

fn by_definition(values: &[f32]) -> Vec<f32> {
    let mut rounded = Vec::new();
    for block in values.chunks(64) {
        let largest = block.iter().fold(0.0, |largest, x| x.abs().max(largest));
        for value in block {
            let distance = |x: &f32| (x - value).abs();
            let choices = LEVELS.map(|level| level * largest).into_iter();
            rounded.extend(choices.min_by(|a, b| distance(a).total_cmp(&distance(b))));
        }
    }
    rounded
}

#[test]
fn each_value_becomes_the_nearest_level_times_the_largest_of_its_block() {
    for len in [1, 63, 64, 65, 1000] {
        let mut values = wave(len);
        values.iter_mut().skip(128).take(64).for_each(|x| *x = 0.0);
        let packed = quantize(&values);
        assert_eq!(packed.len(), len.div_ceil(64) * 36);
        assert_eq!(expand(&packed, len), by_definition(&values));
    }
}

#[test]
fn the_bytes_are_as_the_format_says() {
    let packed = quantize(&[-2.0, 2.0, 0.0, 0.16]);
    assert_eq!(packed[..3], [0x0f, 0x78, 0x77]);
    assert_eq!(packed[32..], 2f32.to_le_bytes());
}

#[test]
fn a_value_that_is_not_finite_is_not_lost() {
    for bad in [f32::NAN, f32::NEG_INFINITY] {
        let values = expand(&quantize(&[1.0, bad, 3.0]), 3);
        assert!(!values[1].is_finite());
    }
}

fn quantized(storage: Storage, shape: [usize; 2], values: &[f32]) -> Draft {
    let mut draft = Draft::default();
    let words = packed_shape(values.len());
    let piece = piece("frozen-0", 0..words[0], Ok(quantize(values)));
    draft.add_tensor("words", Dtype::U32, &words, 0, vec![piece]);
    let mut param = ParamRecord::new("weight", shape.to_vec(), Dtype::F32);
    param.value = Some("words".into());
    param.storage = Some(storage);
    draft.manifest.params.push(param);
    draft
}

#[test]
fn consolidation_expands_either_layout() {
    let values = wave(7 * 23);
    let rounded = by_definition(&values);
    let transposed = (0..7 * 23)
        .map(|at| rounded[at % 23 * 7 + at / 23])
        .collect();
    for (storage, want) in [
        (Storage::Nf4Transposed, transposed),
        (Storage::Nf4, rounded),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let out = folder.path().join("out");
        let checkpoint = saved(folder.path(), quantized(storage, [7, 23], &values));
        checkpoint.consolidate(&out, Consolidation::new()).unwrap();
        let weights = Weights::open(out).unwrap();
        assert!(weights.shapes().eq([("weight", &[7, 23][..])]));
        assert_eq!(weights.read_f32("weight").unwrap(), want);
    }
}

#[test]
fn words_that_are_too_few_for_their_weight_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let draft = quantized(Storage::Nf4, [7, 23], &wave(100));
    let saving = Run::new(folder.path()).save(1, draft, None);
    assert_fails(saving, "differs from its tensor");
}
