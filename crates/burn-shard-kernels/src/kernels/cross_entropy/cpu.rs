//! The output layer and its loss, in tiles of logits that stay in the cache. Each task takes a run
//! of classes, and their results are merged in order.

use std::ops::Range;

use burn_flex::Flex;
use burn_shard_matmul::{Matrix, Write};

use super::{CrossEntropy, CrossEntropyBackward};
use crate::{
    cpu::{casts::write, prelude::*, sums::add_in_order},
    floats::{blocks, narrow},
};

/// The most rows and classes in a tile.
const TILE: [usize; 2] = if cfg!(test) { [16, 24] } else { [512, 512] };
/// Fixed, so that sums do not depend on the number of threads.
const TASKS: usize = 8;

struct OutputLayer<'a, T> {
    hidden: &'a [T],
    weight: &'a FlexTensor,
    targets: &'a [f32],
    width: usize,
    first_class: usize,
}

impl<'a, T: Value> OutputLayer<'a, T> {
    fn new(first_class: usize, [hidden, weight, targets]: [&'a FlexTensor; 3]) -> Self {
        Self {
            hidden: hidden.storage(),
            weight,
            targets: targets.storage(),
            width: hidden.shape()[1],
            first_class,
        }
    }

    fn classes_per_task(&self) -> usize {
        let classes = self.weight.shape()[0];
        classes.div_ceil(TASKS).next_multiple_of(TILE[1])
    }

    fn tasks(&self) -> Vec<Range<usize>> {
        blocks(self.weight.shape()[0], self.classes_per_task()).collect()
    }

    /// Returns these rows of the hidden states.
    fn hidden_rows(&self, rows: &Range<usize>) -> Matrix<'a> {
        let values = &self.hidden[rows.start * self.width..rows.end * self.width];
        Matrix::dense(values, self.width)
    }

    /// Gives `work` the rows, the classes, their weights and the logits of each tile of a task.
    fn each_tile(
        &self,
        task: &Range<usize>,
        mut work: impl FnMut(Range<usize>, Range<usize>, &Matrix<'_>, &mut [f32]),
    ) {
        let mut logits = Vec::new();
        for classes in blocks(task.len(), TILE[1]) {
            let classes = task.start + classes.start..task.start + classes.end;
            let weight = cast(narrow::<Flex>(self.weight, 0, classes.clone()), T::dtype());
            let values = &weight.storage::<T>()[weight.layout().start_offset()..];
            let weight = Matrix::dense(&values[..classes.len() * self.width], self.width);
            let transposed = weight.clone().transposed();
            for rows in blocks(self.targets.len(), TILE[0]) {
                logits.resize(rows.len() * classes.len(), 0.0);
                let hidden = self.hidden_rows(&rows);
                hidden.multiply(&transposed, 1.0, Write::Replace, &mut logits);
                work(rows, classes.clone(), &weight, &mut logits);
            }
        }
    }

    /// The column of a tile that holds a row's target, if one does.
    #[inline(always)]
    fn target(&self, row: usize, classes: &Range<usize>) -> Option<usize> {
        let column = self.targets[row] as i64 - (self.first_class + classes.start) as i64;
        usize::try_from(column)
            .ok()
            .filter(|column| *column < classes.len())
    }
}

/// A sum of exponentials as `sum × exp(max)`, and the target's logit.
#[derive(Clone, Copy)]
struct Total {
    max: f32,
    sum: f64,
    picked: f32,
}

impl Total {
    const ZERO: Self = Self {
        max: f32::MIN,
        sum: 0.0,
        picked: 0.0,
    };

    fn add(&mut self, other: Self) {
        let max = self.max.max(other.max);
        let scaled = |total: &Self| total.sum * f64::from(exp(total.max - max));
        *self = Self {
            max,
            sum: scaled(self) + scaled(&other),
            picked: self.picked + other.picked,
        };
    }
}

impl OnCpu for CrossEntropy {
    /// The weight is large, so it is widened a tile at a time.
    fn prepare(index: usize, input: FlexTensor, dtype: DType) -> FlexTensor {
        let is_weight = index == 1;
        dense(if is_weight { input } else { cast(input, dtype) })
    }

    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let inputs: [_; 3] = fixed(inputs);
        let layer = OutputLayer::<T>::new(self.first_class, inputs.each_ref());
        let run = |task: Range<usize>| {
            let mut totals = vec![Total::ZERO; layer.targets.len()];
            layer.each_tile(&task, |rows, classes, _, logits| {
                vectorised!({
                    for (row, logits) in rows.zip(logits.chunks_exact_mut(classes.len())) {
                        let picked = layer
                            .target(row, &classes)
                            .map_or(0.0, |column| logits[column]);
                        let (max, sum) = exponentiate(logits);
                        totals[row].add(Total {
                            max,
                            sum: sum.into(),
                            picked,
                        });
                    }
                });
            });
            totals
        };
        let mut totals = vec![Total::ZERO; layer.targets.len()];
        for part in layer.tasks().into_par_iter().map(run).collect::<Vec<_>>() {
            for (total, part) in totals.iter_mut().zip(part) {
                total.add(part);
            }
        }
        let column = |value: fn(&Total) -> f32| {
            let values = totals.iter().map(value).collect();
            from_values(values, Shape::new([totals.len()]))
        };
        vec![
            column(|total| (f64::from(total.max) + total.sum.ln()) as f32),
            column(|total| total.picked),
        ]
    }
}

impl OnCpu for CrossEntropyBackward {
    fn prepare(index: usize, input: FlexTensor, dtype: DType) -> FlexTensor {
        CrossEntropy::prepare(index, input, dtype)
    }

    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let [hidden, weight, targets, totals, dloss] = fixed(inputs);
        let layer = OutputLayer::<T>::new(self.forward.first_class, [&hidden, &weight, &targets]);
        let [totals, dloss] = [&totals, &dloss].map(FlexTensor::storage::<f32>);
        let width = layer.width;
        let mut dweight =
            vec![T::round(0.0); weight.shape().num_elements() * usize::from(self.wants_weight)];
        let mut parts = dweight.chunks_mut(layer.classes_per_task() * width);
        let with_part = |task| (task, parts.next());
        let tasks: Vec<_> = layer.tasks().into_iter().map(with_part).collect();

        let run = |(task, mut dweight): (Range<usize>, Option<&mut [T]>)| {
            let mut dhidden = vec![0.0; layer.hidden.len() * usize::from(self.wants_hidden)];
            let mut dlogits = Vec::new();
            let mut sums = Vec::new();
            layer.each_tile(&task, |rows, classes, weight, logits| {
                dlogits.resize(logits.len(), T::round(0.0));
                let by_row = logits.chunks_exact(classes.len()).zip(rows.clone());
                vectorised!({
                    for (grads, (logits, row)) in
                        dlogits.chunks_exact_mut(classes.len()).zip(by_row)
                    {
                        let total = totals[row];
                        let dloss = dloss[row];
                        for (grad, logit) in grads.iter_mut().zip(logits) {
                            *grad = T::round(exp(logit - total) * dloss);
                        }
                        if let Some(column) = layer.target(row, &classes) {
                            grads[column] = T::round(exp(logits[column] - total) * dloss - dloss);
                        }
                    }
                });
                let dlogits = Matrix::dense(&dlogits, classes.len());
                if self.wants_hidden {
                    dlogits.multiply(weight, 1.0, Write::Add, &mut dhidden[rows.start * width..]);
                }
                if let Some(dweight) = &mut dweight {
                    let mode = match rows.start {
                        0 => Write::Replace,
                        _ => Write::Add,
                    };
                    sums.resize(classes.len() * width, 0.0);
                    let hidden = layer.hidden_rows(&rows);
                    dlogits.transposed().multiply(&hidden, 1.0, mode, &mut sums);
                    if rows.end == layer.targets.len() {
                        let out = &mut dweight[(classes.start - task.start) * width..];
                        vectorised!({ write(&sums, out) });
                    }
                }
            });
            dhidden
        };
        let mut parts: Vec<Vec<f32>> = tasks.into_par_iter().map(run).collect();
        let mut gradients = Vec::new();
        if self.wants_hidden {
            let dhidden = add_in_order(parts.remove(0), parts);
            gradients.push(from_values(dhidden, hidden.shape()));
        }
        if self.wants_weight {
            gradients.push(from_values(dweight, weight.shape()));
        }
        gradients
    }
}
