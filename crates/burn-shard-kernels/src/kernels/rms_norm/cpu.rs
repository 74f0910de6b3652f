use super::{RmsNorm, RmsNormBackward};
use crate::cpu::{prelude::*, sums::add_in_order};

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

impl OnCpu for RmsNorm {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let [mut x, weight] = fixed(inputs);
        let epsilon = self.epsilon;
        let weight = weight.storage::<f32>();
        let chunk = whole_rows(weight.len());
        x.storage_mut::<T>().par_chunks_mut(chunk).for_each(|rows| {
            vectorised!({
                for row in rows.chunks_exact_mut(weight.len()) {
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

impl OnCpu for RmsNormBackward {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let [x, weight, mut grad] = fixed(inputs);
        let epsilon = self.epsilon;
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
        let parts: Vec<_> = chunks.into_par_iter().map(task).collect();
        let dweight = add_in_order(vec![0.0; width], parts);
        vec![grad, from_values(dweight, Shape::new([width]))]
    }
}
