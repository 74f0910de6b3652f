//! The fused operations in plain tensor operations: the fallback for any backend and dtype.

use std::f64::consts::PI;

use burn_backend::{
    Backend, Scalar, Shape, TensorData, TensorMetadata, read_sync,
    tensor::{FloatTensor, IntTensor},
};
use burn_shard_format::nf4;

pub use crate::floats::{accumulator, log_sum_exp};
pub(crate) use crate::floats::{cast, widen};
use crate::{
    AdamWStep, Causal, Kernel, Noise,
    blocked::{self, RowSteps, narrow},
    floats::{bool_dtype, constant},
    kernel::{fixed, with_starts},
};

/// Runs a kernel.
pub fn run<B: Backend>(kernel: &Kernel, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
    match *kernel {
        // The products of these keep the inputs' dtype, in which they are fastest.
        Kernel::Attention(causal) => {
            blocked::attention::<B, Plain>(causal, with_starts(inputs)).into()
        }
        Kernel::AttentionBackward(causal) => {
            blocked::attention_backward::<B, Plain>(causal, with_starts(inputs)).into()
        }
        Kernel::CrossEntropy { first_class } => {
            blocked::cross_entropy::<B, Plain>(first_class, fixed(inputs)).into()
        }
        Kernel::CrossEntropyBackward {
            first_class,
            wanted,
        } => blocked::cross_entropy_backward::<B, Plain>(first_class, wanted, fixed(inputs)),
        Kernel::AddProduct => {
            let [sum, lhs, rhs] = fixed(inputs);
            vec![B::float_add(sum, B::float_matmul(lhs, rhs))]
        }
        Kernel::Nf4Product(product) => {
            let [x, packed] = fixed(inputs);
            let weight = cast::<B>(expand_on_host::<B>(packed, product.shape), x.dtype());
            vec![B::float_matmul(x, product.operand::<B>(weight))]
        }
        Kernel::AdamW(step) => widened::<B>(kernel, inputs, |x| adamw::<B>(&step, fixed(x)).into()),
        Kernel::SumSquares => widened::<B>(kernel, inputs, |mut x| {
            vec![B::float_sum(square::<B>(x.remove(0)))]
        }),
        Kernel::Perturb { scale, floor } => widened::<B>(kernel, inputs, |x| {
            vec![perturb::<B>(scale, floor, fixed(x))]
        }),
        Kernel::AddNoise(noise) => widened::<B>(kernel, inputs, |mut x| {
            vec![add_noise::<B>(&noise, x.remove(0))]
        }),
        Kernel::RmsNorm { epsilon } => {
            widened::<B>(kernel, inputs, |x| vec![rms_norm::<B>(epsilon, fixed(x))])
        }
        Kernel::RmsNormBackward { epsilon, .. } => widened::<B>(kernel, inputs, |x| {
            rms_norm_backward::<B>(epsilon, fixed(x)).into()
        }),
        Kernel::Rotary { inverse } => {
            widened::<B>(kernel, inputs, |x| vec![rotary::<B>(inverse, fixed(x))])
        }
        Kernel::SwiGlu => widened::<B>(kernel, inputs, |x| {
            let [gate, up] = fixed(x);
            vec![B::float_mul(
                B::float_mul(B::sigmoid(gate.clone()), gate),
                up,
            )]
        }),
        Kernel::SwiGluBackward => {
            widened::<B>(kernel, inputs, |x| swiglu_backward::<B>(fixed(x)).into())
        }
    }
}

/// Adds tensors of one shape, in order and in at least `f32`.
pub fn sum_shards<B: Backend>(shards: Vec<FloatTensor<B>>) -> FloatTensor<B> {
    let dtype = shards[0].dtype();
    let sum = shards.into_iter().map(widen::<B>).reduce(B::float_add);
    B::float_cast(sum.expect("there is a first shard"), dtype.into())
}

/// Burn's `embedding_backward` in at least `f32`.
pub(crate) fn embedding_gradient<B: Backend>(
    rows: usize,
    grad: FloatTensor<B>,
    ids: IntTensor<B>,
) -> FloatTensor<B> {
    let grad = widen::<B>(grad);
    // Only the table's shape and dtype are read.
    let zero = B::float_zeros(Shape::new([1, 1]), &grad.device(), grad.dtype().into());
    let table = B::float_expand(zero, Shape::new([rows, grad.shape()[2]]));
    B::embedding_backward(table, grad, ids)
}

/// Computes in at least `f32`, and gives the outputs the dtypes that the kernel declares.
pub(crate) fn widened<B: Backend>(
    kernel: &Kernel,
    inputs: Vec<FloatTensor<B>>,
    compute: impl FnOnce(Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>>,
) -> Vec<FloatTensor<B>> {
    let described: Vec<_> = inputs.iter().map(|x| (x.shape(), x.dtype())).collect();
    let wide = accumulator(described[0].1);
    let outputs = compute(
        inputs
            .into_iter()
            .map(|x| cast::<B>(x, wide.into()))
            .collect(),
    );
    let declared = outputs.into_iter().zip(kernel.outputs(&described));
    declared
        .map(|(output, (_, dtype))| cast::<B>(output, dtype))
        .collect()
}

/// No tensor operation reads the bits of a float.
fn expand_on_host<B: Backend>(packed: FloatTensor<B>, shape: [usize; 2]) -> FloatTensor<B> {
    let device = packed.device();
    let packed = read_sync(B::float_into_data(packed)).expect("the weight can be read");
    let values = nf4::expand(packed.as_bytes(), shape[0] * shape[1]);
    B::float_from_data(TensorData::new(values, shape), &device)
}

fn square<B: Backend>(x: FloatTensor<B>) -> FloatTensor<B> {
    B::float_mul(x.clone(), x)
}

fn times<B: Backend>(x: FloatTensor<B>, factor: f64) -> FloatTensor<B> {
    B::float_mul_scalar(x, Scalar::Float(factor))
}

fn adamw<B: Backend>(step: &AdamWStep, tensors: [FloatTensor<B>; 4]) -> [FloatTensor<B>; 3] {
    let (k, scale) = (step.factors(|value| value), times::<B>);
    let [weight, grad, moment_1, moment_2] = tensors;
    let grad = scale(grad, k.grad_scale);
    let square = square::<B>(grad.clone());
    let moment_1 = B::float_add(scale(moment_1, k.beta_1), scale(grad, k.gain_1));
    let moment_2 = B::float_add(scale(moment_2, k.beta_2), scale(square, k.gain_2));
    let root = scale(B::float_sqrt(moment_2.clone()), k.unbias);
    let root = B::float_add_scalar(root, Scalar::Float(k.epsilon));
    let update = B::float_div(scale(moment_1.clone(), k.rate), root);
    [
        B::float_sub(scale(weight, k.shrink), update),
        moment_1,
        moment_2,
    ]
}

fn perturb<B: Backend>(
    scale: f64,
    floor: Option<f64>,
    [base, mut direction]: [FloatTensor<B>; 2],
) -> FloatTensor<B> {
    if let Some(floor) = floor {
        let size = B::float_add_scalar(B::float_abs(base.clone()), Scalar::Float(floor));
        direction = B::float_mul(direction, square::<B>(size));
    }
    B::float_add(base, times::<B>(direction, scale))
}

fn add_noise<B: Backend>(noise: &Noise, x: FloatTensor<B>) -> FloatTensor<B> {
    let normal = |local| {
        let (u, v) = noise.uniforms(noise.index(local));
        noise.scale * (-2.0 * f64::from(u).ln()).sqrt() * (PI * f64::from(v)).sin()
    };
    let values = (0..x.shape().num_elements()).map(normal).collect();
    let z = constant::<B>(values, x.shape(), &x);
    B::float_add(times::<B>(x, noise.shrink), z)
}

/// The reciprocal root mean square of each row of `x`, and `weight` in a shape that broadcasts.
fn rms_factors<B: Backend>(
    epsilon: f64,
    x: &FloatTensor<B>,
    weight: FloatTensor<B>,
) -> [FloatTensor<B>; 2] {
    let last = x.rank() - 1;
    let mean = B::float_mean_dim(square::<B>(x.clone()), last);
    let root = B::float_sqrt(B::float_add_scalar(mean, Scalar::Float(epsilon)));
    let mut shape = vec![1; last];
    shape.push(x.shape()[last]);
    [B::float_recip(root), B::float_reshape(weight, shape.into())]
}

fn rms_norm<B: Backend>(epsilon: f64, [x, weight]: [FloatTensor<B>; 2]) -> FloatTensor<B> {
    let [inverse, weight] = rms_factors::<B>(epsilon, &x, weight);
    B::float_mul(B::float_mul(x, inverse), weight)
}

fn rms_norm_backward<B: Backend>(
    epsilon: f64,
    [x, weight, dy]: [FloatTensor<B>; 3],
) -> [FloatTensor<B>; 2] {
    let (last, width, count) = (x.rank() - 1, weight.shape()[0], x.shape().num_elements());
    let [inverse, weight] = rms_factors::<B>(epsilon, &x, weight);
    let unit = B::float_mul(x, inverse.clone());
    let dunit = B::float_mul(dy.clone(), weight);
    let along = B::float_mean_dim(B::float_mul(dunit.clone(), unit.clone()), last);
    let dx = B::float_mul(
        B::float_sub(dunit, B::float_mul(unit.clone(), along)),
        inverse,
    );
    let terms = B::float_reshape(B::float_mul(dy, unit), Shape::new([count / width, width]));
    [
        dx,
        B::float_reshape(B::float_sum_dim(terms, 0), Shape::new([width])),
    ]
}

fn rotary<B: Backend>(inverse: bool, [x, cos, sin]: [FloatTensor<B>; 3]) -> FloatTensor<B> {
    let [tokens, half] = cos.shape().dims();
    let sin = if inverse { B::float_neg(sin) } else { sin };
    let [cos, sin] = [cos, sin].map(|t| B::float_reshape(t, Shape::new([1, tokens, 1, half])));
    let [a, b] = [0, half].map(|start| narrow::<B>(&x, 3, start..start + half));
    let product = |x: &FloatTensor<B>, y: &FloatTensor<B>| B::float_mul(x.clone(), y.clone());
    let first = B::float_sub(product(&a, &cos), product(&b, &sin));
    let second = B::float_add(product(&b, &cos), product(&a, &sin));
    B::float_cat(vec![first, second], 3)
}

fn swiglu_backward<B: Backend>([gate, up, dy]: [FloatTensor<B>; 3]) -> [FloatTensor<B>; 2] {
    let sigmoid = B::sigmoid(gate.clone());
    let silu = B::float_mul(gate, sigmoid.clone());
    let rest = B::float_sub(silu.clone(), B::float_mul(silu.clone(), sigmoid.clone()));
    let slope = B::float_add(sigmoid, rest);
    [
        B::float_mul(B::float_mul(dy.clone(), up), slope),
        B::float_mul(dy, silu),
    ]
}

struct Plain;

/// One where a column is its row's target, and zero elsewhere.
fn one_hot<B: Backend>(
    logits: &FloatTensor<B>,
    targets: FloatTensor<B>,
    first_class: usize,
) -> FloatTensor<B> {
    let [rows, columns] = logits.shape().dims();
    let classes = (first_class..first_class + columns).map(|class| class as f64);
    let classes = constant::<B>(classes.collect(), Shape::new([1, columns]), &targets);
    let targets = B::float_reshape(targets, Shape::new([rows, 1]));
    let hits = B::float_equal(targets, classes, bool_dtype(logits));
    B::bool_into_float(hits, logits.dtype().into())
}

impl<B: Backend> RowSteps<B> for Plain {
    fn causal_softmax(scores: FloatTensor<B>, causal: Causal, group: usize) -> [FloatTensor<B>; 2] {
        let ([_, _, rows, keys], dtype) = (scores.shape().dims(), scores.dtype());
        let scores = times::<B>(widen::<B>(scores), causal.scale);
        let positions = (0..rows).map(|row| (causal.offset + row / group) as f64);
        let positions = constant::<B>(positions.collect(), Shape::new([1, 1, rows, 1]), &scores);
        let columns = (0..keys).map(|key| key as f64).collect();
        let columns = constant::<B>(columns, Shape::new([1, 1, 1, keys]), &scores);
        let later = B::float_greater(columns, positions, bool_dtype(&scores));
        let later = B::bool_expand(later, scores.shape());
        let scores = B::float_mask_fill(scores, later, Scalar::Float(f32::MIN.into()));
        let probs = cast::<B>(B::softmax(scores.clone(), 3), dtype);
        [probs, log_sum_exp::<B>(scores, 3)]
    }

    fn softmax_backward(probs: FloatTensor<B>, grad: FloatTensor<B>, scale: f64) -> FloatTensor<B> {
        let dtype = probs.dtype();
        let [probs, grad] = [probs, grad].map(widen::<B>);
        let mean = B::float_sum_dim(B::float_mul(probs.clone(), grad.clone()), 3);
        cast::<B>(
            times::<B>(B::float_mul(probs, B::float_sub(grad, mean)), scale),
            dtype,
        )
    }

    fn logit_sums(
        logits: FloatTensor<B>,
        targets: FloatTensor<B>,
        first_class: usize,
    ) -> [FloatTensor<B>; 2] {
        let logits = widen::<B>(logits);
        let picked = B::float_mul(one_hot::<B>(&logits, targets, first_class), logits.clone());
        [log_sum_exp::<B>(logits, 1), B::float_sum_dim(picked, 1)]
    }

    fn logit_gradients(
        logits: FloatTensor<B>,
        [targets, columns @ ..]: [FloatTensor<B>; 3],
        first_class: usize,
    ) -> FloatTensor<B> {
        let (dtype, column) = (logits.dtype(), Shape::new([logits.shape()[0], 1]));
        let [total, dloss] = columns.map(|x| B::float_reshape(x, column.clone()));
        let logits = widen::<B>(logits);
        let hits = one_hot::<B>(&logits, targets, first_class);
        let probs = B::float_exp(B::float_sub(logits, total));
        cast::<B>(B::float_mul(B::float_sub(probs, hits), dloss), dtype)
    }
}
