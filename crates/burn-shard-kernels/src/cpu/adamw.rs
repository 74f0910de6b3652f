use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{CHUNK, dense};
use crate::{AdamWStep, kernel::AdamWFactors};

pub(super) fn adamw(step: &AdamWStep, tensors: [FlexTensor; 4]) -> [FlexTensor; 3] {
    let factors = step.factors(|value| value as f32);
    let [mut weight, grad, mut moment_1, mut moment_2] = tensors.map(dense);
    let arch = pulp::Arch::new();

    // `storage_mut` copies a buffer that is shared, so a clone never sees the update.
    let chunks = (
        weight.storage_mut().par_chunks_mut(CHUNK),
        grad.storage().par_chunks(CHUNK),
        moment_1.storage_mut().par_chunks_mut(CHUNK),
        moment_2.storage_mut().par_chunks_mut(CHUNK),
    );
    chunks.into_par_iter().for_each(|(w, g, m, v)| {
        arch.dispatch(
            #[inline(always)]
            || update(&factors, w, g, m, v),
        );
    });
    [weight, moment_1, moment_2]
}

#[inline(always)]
fn update(k: &AdamWFactors<f32>, w: &mut [f32], g: &[f32], m: &mut [f32], v: &mut [f32]) {
    for (((w, g), m), v) in w.iter_mut().zip(g).zip(m).zip(v) {
        let g = k.grad_scale * g;
        *m = k.beta_1 * *m + k.gain_1 * g;
        *v = k.beta_2 * *v + k.gain_2 * (g * g);
        *w = k.shrink * *w - k.rate * *m / (k.unbias * v.sqrt() + k.epsilon);
    }
}
