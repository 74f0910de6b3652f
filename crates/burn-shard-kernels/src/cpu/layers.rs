//! RMSNorm, rotary embedding and SwiGLU.

use burn_backend::TensorMetadata;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{
    CHUNK, Value, from_values,
    lanes::{dot, sigmoid, vectorised},
};

/// The elements in a task that takes whole rows.
fn whole_rows(width: usize) -> usize {
    CHUNK.next_multiple_of(width)
}

#[inline(always)]
fn inverse_rms(row: &[impl Value], epsilon: f64) -> f32 {
    (dot(row, row) / row.len() as f32 + epsilon as f32)
        .sqrt()
        .recip()
}

pub(super) fn rms_norm<T: Value>(epsilon: f64, [mut x, weight]: [FlexTensor; 2]) -> FlexTensor {
    let weight = weight.storage::<f32>();
    x.storage_mut::<T>()
        .par_chunks_mut(whole_rows(weight.len()))
        .for_each(|rows| {
            vectorised!({
                for row in rows.chunks_exact_mut(weight.len()) {
                    let inverse = inverse_rms(row, epsilon);
                    for (x, weight) in row.iter_mut().zip(weight) {
                        *x = T::round(x.widen() * inverse * weight);
                    }
                }
            });
        });
    x
}

pub(super) fn rms_norm_backward<T: Value>(
    epsilon: f64,
    [x, weight, mut grad]: [FlexTensor; 3],
) -> [FlexTensor; 2] {
    let (shape, weight) = (weight.shape(), weight.storage::<f32>());
    let (width, chunk) = (weight.len(), whole_rows(weight.len()));
    let chunks = (
        x.storage::<T>().par_chunks(chunk),
        grad.storage_mut::<T>().par_chunks_mut(chunk),
    );
    let task = |(x, grad): (&[T], &mut [T])| {
        let (mut dweight, mut dunit) = (vec![0.0f32; width], vec![0.0f32; width]);
        vectorised!({
            for (x, grad) in x.chunks_exact(width).zip(grad.chunks_exact_mut(width)) {
                let inverse = inverse_rms(x, epsilon);
                for ((sum, grad), x) in dweight.iter_mut().zip(&*grad).zip(x) {
                    *sum += grad.widen() * x.widen() * inverse;
                }
                for ((dunit, grad), weight) in dunit.iter_mut().zip(&*grad).zip(weight) {
                    *dunit = grad.widen() * weight;
                }
                let along = dot(&dunit, x) * inverse * inverse / width as f32;
                for ((grad, dunit), x) in grad.iter_mut().zip(&dunit).zip(x) {
                    *grad = T::round((dunit - x.widen() * along) * inverse);
                }
            }
        });
        dweight
    };
    let mut dweight = vec![0.0f32; width];
    for part in chunks.into_par_iter().map(task).collect::<Vec<_>>() {
        dweight
            .iter_mut()
            .zip(part)
            .for_each(|(sum, value)| *sum += value);
    }
    [grad, from_values(dweight, shape)]
}

pub(super) fn rotary<T: Value>(inverse: bool, [mut x, cos, sin]: [FlexTensor; 3]) -> FlexTensor {
    let [_, tokens, heads, width] = x.shape().dims();
    let (half, sign) = (width / 2, if inverse { -1.0 } else { 1.0 });
    let by_token = x
        .storage_mut::<T>()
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
                        let (x, y) = (a.widen(), b.widen());
                        *a = T::round(x * cos - y * sin * sign);
                        *b = T::round(y * cos + x * sin * sign);
                    }
                }
            });
        });
    x
}

pub(super) fn swiglu<T: Value>([mut gate, up]: [FlexTensor; 2]) -> FlexTensor {
    let chunks = (
        gate.storage_mut::<T>().par_chunks_mut(CHUNK),
        up.storage::<T>().par_chunks(CHUNK),
    );
    chunks.into_par_iter().for_each(|(gate, up)| {
        vectorised!({
            for (gate, up) in gate.iter_mut().zip(up) {
                *gate = T::round(gate.widen() * (sigmoid(gate.widen()) * up.widen()));
            }
        });
    });
    gate
}

pub(super) fn swiglu_backward<T: Value>(
    [mut gate, mut up, dy]: [FlexTensor; 3],
) -> [FlexTensor; 2] {
    let chunks = (
        gate.storage_mut::<T>().par_chunks_mut(CHUNK),
        up.storage_mut::<T>().par_chunks_mut(CHUNK),
        dy.storage::<T>().par_chunks(CHUNK),
    );
    chunks.into_par_iter().for_each(|(gate, up, dy)| {
        vectorised!({
            for ((gate, up), dy) in gate.iter_mut().zip(up).zip(dy) {
                let (sigmoid, dy) = (sigmoid(gate.widen()), dy.widen());
                let silu = gate.widen() * sigmoid;
                *gate = T::round(dy * up.widen() * (sigmoid + silu * (1.0 - sigmoid)));
                *up = T::round(dy * silu);
            }
        });
    });
    [gate, up]
}
