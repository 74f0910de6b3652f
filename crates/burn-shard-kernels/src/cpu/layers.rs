//! RMSNorm, rotary embedding and SwiGLU.

use burn_backend::TensorMetadata;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{
    CHUNK, from_values,
    lanes::{dot, sigmoid, vectorised},
};

/// The elements in a task that takes whole rows.
fn whole_rows(width: usize) -> usize {
    CHUNK.next_multiple_of(width)
}

#[inline(always)]
fn inverse_rms(row: &[f32], epsilon: f64) -> f32 {
    (dot(row, row) / row.len() as f32 + epsilon as f32)
        .sqrt()
        .recip()
}

pub(super) fn rms_norm(epsilon: f64, [mut x, weight]: [FlexTensor; 2]) -> FlexTensor {
    let weight = weight.storage::<f32>();
    x.storage_mut::<f32>()
        .par_chunks_mut(whole_rows(weight.len()))
        .for_each(|rows| {
            vectorised!({
                for row in rows.chunks_exact_mut(weight.len()) {
                    let inverse = inverse_rms(row, epsilon);
                    row.iter_mut()
                        .zip(weight)
                        .for_each(|(x, weight)| *x = *x * inverse * weight);
                }
            });
        });
    x
}

pub(super) fn rms_norm_backward(
    epsilon: f64,
    [x, weight, mut grad]: [FlexTensor; 3],
) -> [FlexTensor; 2] {
    let (shape, weight) = (weight.shape(), weight.storage::<f32>());
    let (width, chunk) = (weight.len(), whole_rows(weight.len()));
    let chunks = (
        x.storage::<f32>().par_chunks(chunk),
        grad.storage_mut::<f32>().par_chunks_mut(chunk),
    );
    let task = |(x, grad): (&[f32], &mut [f32])| {
        let mut dweight = vec![0.0f32; width];
        vectorised!({
            for (x, grad) in x.chunks_exact(width).zip(grad.chunks_exact_mut(width)) {
                let inverse = inverse_rms(x, epsilon);
                for (((grad, x), weight), sum) in
                    grad.iter_mut().zip(x).zip(weight).zip(&mut dweight)
                {
                    *sum += *grad * x * inverse;
                    *grad *= weight;
                }
                let along = dot(grad, x) * inverse * inverse / width as f32;
                grad.iter_mut()
                    .zip(x)
                    .for_each(|(grad, x)| *grad = (*grad - x * along) * inverse);
            }
        });
        dweight
    };
    let mut dweight = vec![0.0; width];
    for part in chunks.into_par_iter().map(task).collect::<Vec<_>>() {
        dweight
            .iter_mut()
            .zip(part)
            .for_each(|(sum, value)| *sum += value);
    }
    [grad, from_values(dweight, shape)]
}

pub(super) fn rotary(inverse: bool, [mut x, cos, sin]: [FlexTensor; 3]) -> FlexTensor {
    let [_, tokens, heads, width] = x.shape().dims();
    let (half, sign) = (width / 2, if inverse { -1.0 } else { 1.0 });
    let by_token = x
        .storage_mut::<f32>()
        .par_chunks_mut(heads * width)
        .enumerate();
    by_token
        .with_min_len(CHUNK.div_ceil(heads * width))
        .for_each(|(index, token)| {
            let [cos, sin] =
                [&cos, &sin].map(|t| &t.storage::<f32>()[index % tokens * half..][..half]);
            vectorised!({
                for head in token.chunks_exact_mut(width) {
                    let (first, second) = head.split_at_mut(half);
                    for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
                        (*a, *b) = (*a * cos - *b * sin * sign, *b * cos + *a * sin * sign);
                    }
                }
            });
        });
    x
}

pub(super) fn swiglu([mut gate, up]: [FlexTensor; 2]) -> FlexTensor {
    let chunks = (
        gate.storage_mut::<f32>().par_chunks_mut(CHUNK),
        up.storage::<f32>().par_chunks(CHUNK),
    );
    chunks.into_par_iter().for_each(|(gate, up)| {
        vectorised!({
            for (gate, up) in gate.iter_mut().zip(up) {
                *gate *= sigmoid(*gate) * up;
            }
        });
    });
    gate
}

pub(super) fn swiglu_backward([mut gate, mut up, dy]: [FlexTensor; 3]) -> [FlexTensor; 2] {
    let chunks = (
        gate.storage_mut::<f32>().par_chunks_mut(CHUNK),
        up.storage_mut::<f32>().par_chunks_mut(CHUNK),
        dy.storage::<f32>().par_chunks(CHUNK),
    );
    chunks.into_par_iter().for_each(|(gate, up, dy)| {
        vectorised!({
            for ((gate, up), dy) in gate.iter_mut().zip(up).zip(dy) {
                let sigmoid = sigmoid(*gate);
                let silu = *gate * sigmoid;
                (*gate, *up) = (dy * *up * (sigmoid + silu * (1.0 - sigmoid)), dy * silu);
            }
        });
    });
    [gate, up]
}
