//! Passes over whole weights: the update and perturbations.

use std::sync::Arc;

use burn_backend::{Bytes, DType, Shape};
use burn_flex::{FlexTensor, Layout};
use rayon::prelude::*;

use super::{
    CHUNK,
    lanes::{ln, sin_pi, vectorised},
};
use crate::{AdamWStep, Noise};

/// [`Kernel::AdamW`](crate::Kernel::AdamW) on runs of `f32`. It writes over those that are not shared.
pub fn adamw_on_host(step: &AdamWStep, runs: [Arc<Bytes>; 4]) -> [Arc<Bytes>; 3] {
    let tensors = runs.map(|bytes| {
        let shape = Shape::new([bytes.len() / DType::F32.size()]);
        FlexTensor::from_arc(bytes, Layout::contiguous(shape), DType::F32)
    });
    adamw(step, tensors).map(|tensor| tensor.data_arc())
}

pub(super) fn adamw(step: &AdamWStep, tensors: [FlexTensor; 4]) -> [FlexTensor; 3] {
    let k = step.factors(|value| value as f32);
    let [mut weight, grad, mut moment_1, mut moment_2] = tensors;
    let chunks = (
        weight.storage_mut::<f32>().par_chunks_mut(CHUNK),
        grad.storage::<f32>().par_chunks(CHUNK),
        moment_1.storage_mut::<f32>().par_chunks_mut(CHUNK),
        moment_2.storage_mut::<f32>().par_chunks_mut(CHUNK),
    );
    chunks.into_par_iter().for_each(|(w, g, m, v)| {
        vectorised!({
            // A copy, which the compiler knows that no write below can change.
            #[allow(clippy::redundant_locals)]
            let k = k;
            for (((w, g), m), v) in w.iter_mut().zip(g).zip(m).zip(v) {
                let g = k.grad_scale * g;
                *m = k.beta_1 * *m + k.gain_1 * g;
                *v = k.beta_2 * *v + k.gain_2 * (g * g);
                *w = k.shrink * *w - k.rate * *m / (k.unbias * v.sqrt() + k.epsilon);
            }
        });
    });
    [weight, moment_1, moment_2]
}

pub(super) fn perturb(
    scale: f64,
    floor: Option<f64>,
    [mut base, direction]: [FlexTensor; 2],
) -> FlexTensor {
    let chunks = (
        base.storage_mut::<f32>().par_chunks_mut(CHUNK),
        direction.storage::<f32>().par_chunks(CHUNK),
    );
    chunks.into_par_iter().for_each(|(base, direction)| {
        vectorised!({
            let (scale, floor) = (scale as f32, floor.map(|floor| floor as f32));
            for (base, direction) in base.iter_mut().zip(direction) {
                let size = floor.map_or(1.0, |floor| base.abs() + floor);
                *base += direction * (size * size) * scale;
            }
        });
    });
    base
}

pub(super) fn add_noise(noise: &Noise, [mut tensor]: [FlexTensor; 1]) -> FlexTensor {
    let runs = tensor
        .storage_mut::<f32>()
        .par_chunks_mut(noise.run)
        .enumerate();
    runs.for_each(|(run, values)| {
        values
            .par_chunks_mut(CHUNK)
            .enumerate()
            .for_each(|(chunk, values)| {
                let first = noise.index(run * noise.run + chunk * CHUNK);
                vectorised!({
                    let (noise, scale, shrink) = (*noise, noise.scale as f32, noise.shrink as f32);
                    for (index, value) in values.iter_mut().enumerate() {
                        let (u, v) = noise.uniforms(first.wrapping_add(index as u32));
                        *value = shrink * *value + scale * ((-2.0 * ln(u)).sqrt() * sin_pi(v));
                    }
                });
            });
    });
    tensor
}
