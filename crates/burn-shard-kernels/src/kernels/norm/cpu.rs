use super::{RowNorm, RowNormBackward, with_bias};
use crate::cpu::{casts::write, prelude::*, sums::add_in_order};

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

/// Copies a row to `centered`, less its mean.
#[inline(always)]
fn center(row: &[impl Value], centered: &mut [f32]) {
    write(row, centered);
    let mean = total(centered) / row.len() as f32;
    centered.iter_mut().for_each(|x| *x -= mean);
}

impl OnCpu for RowNorm {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let ([mut x, weight], bias) = with_bias(inputs);
        let bias = bias.as_ref().map(FlexTensor::storage::<f32>);
        let epsilon = self.epsilon;
        let weight = weight.storage::<f32>();
        let chunk = whole_rows(weight.len());
        x.storage_mut::<T>().par_chunks_mut(chunk).for_each(|rows| {
            let mut centered = vec![0.0; bias.map_or(0, <[f32]>::len)];
            vectorised!({
                for row in rows.chunks_exact_mut(weight.len()) {
                    if let Some(bias) = bias {
                        center(row, &mut centered);
                        let inverse = inverse_rms(&centered, epsilon);
                        for (((y, x), weight), bias) in
                            row.iter_mut().zip(&centered).zip(weight).zip(bias)
                        {
                            *y = T::round(x * inverse * weight + bias);
                        }
                        continue;
                    }
                    let inverse = inverse_rms(row, epsilon);
                    for (x, weight) in row.iter_mut().zip(weight) {
                        *x = T::round(x.widen() * inverse * weight);
                    }
                }
            });
        });
        vec![x]
    }
}

impl OnCpu for RowNormBackward {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let [x, weight, mut grad] = fixed(inputs);
        let weight = weight.storage::<f32>();
        let width = weight.len();
        let chunk = whole_rows(width);
        let chunks = (
            x.storage::<T>().par_chunks(chunk),
            grad.storage_mut::<T>().par_chunks_mut(chunk),
        );
        let task = |(x, grad): (&[T], &mut [T])| {
            let mut dweight = vec![0.0f32; width];
            let mut dunit = vec![0.0f32; width];
            let mut centered = vec![0.0f32; width];
            vectorised!({
                for (x, grad) in x.chunks_exact(width).zip(grad.chunks_exact_mut(width)) {
                    for ((dunit, grad), weight) in dunit.iter_mut().zip(&*grad).zip(weight) {
                        *dunit = grad.widen() * weight;
                    }
                    let epsilon = self.forward.epsilon;
                    if self.forward.centered {
                        center(x, &mut centered);
                        let mean = total(&dunit) / width as f32;
                        dunit.iter_mut().for_each(|dunit| *dunit -= mean);
                        row_backward(&centered, &dunit, epsilon, grad, &mut dweight);
                    } else {
                        row_backward(x, &dunit, epsilon, grad, &mut dweight);
                    }
                }
            });
            dweight
        };
        let parts: Vec<_> = chunks.into_par_iter().map(task).collect();
        let dweight = add_in_order(vec![0.0; width], parts);
        vec![grad, from_values(dweight, Shape::new([width]))]
    }
}

/// Turns a row of the output's gradient into the input's, and adds to the weight's. `dunit` is the gradient
/// of the normalised row.
#[inline(always)]
fn row_backward<T: Value>(
    x: &[impl Value],
    dunit: &[f32],
    epsilon: f64,
    grad: &mut [T],
    dweight: &mut [f32],
) {
    let inverse = inverse_rms(x, epsilon);
    for ((sum, grad), x) in dweight.iter_mut().zip(&*grad).zip(x) {
        *sum += grad.widen() * x.widen() * inverse;
    }
    let along = dot(dunit, x) * inverse * inverse / x.len() as f32;
    for ((grad, dunit), x) in grad.iter_mut().zip(dunit).zip(x) {
        *grad = T::round((dunit - x.widen() * along) * inverse);
    }
}
