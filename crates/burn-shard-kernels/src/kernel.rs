use burn_backend::{Backend, DType, Shape, tensor::FloatTensor};
use burn_ir::{CustomOpIr, ScalarIr, TensorId, TensorIr};

use crate::{Kernels, reference};

/// The scalars of one AdamW update.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamWStep {
    /// The learning rate.
    pub lr: f64,
    /// The decay rate of the first moment.
    pub beta_1: f64,
    /// The decay rate of the second moment.
    pub beta_2: f64,
    /// Added to the root of the second moment.
    pub epsilon: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// Multiplies the gradient first, which is how a clip is applied without another pass.
    pub grad_scale: f64,
    /// The number of this update, from 1.
    pub time: u64,
}

/// An [`AdamWStep`] as the factors of
///
/// ```text
/// m = beta_1 m + gain_1 g
/// v = beta_2 v + gain_2 g²            where g = grad_scale gradient
/// w = shrink w - rate m / (unbias √v + epsilon)
/// ```
pub(crate) struct AdamWFactors<T> {
    pub grad_scale: T,
    pub beta_1: T,
    pub gain_1: T,
    pub beta_2: T,
    pub gain_2: T,
    pub shrink: T,
    pub rate: T,
    pub unbias: T,
    pub epsilon: T,
}

impl AdamWStep {
    /// Works in `f64` and rounds last: `1 - 0.999` in `f32` is off in the fifth digit.
    pub(crate) fn factors<T>(&self, round: impl Fn(f64) -> T) -> AdamWFactors<T> {
        let bias = |beta: f64| 1.0 - beta.powf(self.time as f64);
        AdamWFactors {
            grad_scale: round(self.grad_scale),
            beta_1: round(self.beta_1),
            gain_1: round(1.0 - self.beta_1),
            beta_2: round(self.beta_2),
            gain_2: round(1.0 - self.beta_2),
            shrink: round(1.0 - self.lr * self.weight_decay),
            rate: round(self.lr / bias(self.beta_1)),
            unbias: round(bias(self.beta_2).sqrt().recip()),
            epsilon: round(self.epsilon),
        }
    }
}

/// A call of a fused operation as data, so that it can travel as a custom op of Burn's IR.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernel {
    /// See [`Kernels::adamw`].
    AdamW(AdamWStep),
    /// See [`Kernels::sum_squares`].
    SumSquares,
}

const ADAMW: &str = "AdamW";
const SUM_SQUARES: &str = "SumSquares";

impl Kernel {
    /// The ids of all the custom ops that [`Kernel::to_ir`] makes.
    pub const IDS: [&str; 2] = [ADAMW, SUM_SQUARES];

    /// Runs the backend's own version.
    pub fn run<B: Kernels>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        match self {
            Self::AdamW(step) => B::adamw(step, fixed(inputs)).into(),
            Self::SumSquares => fixed::<_, 1>(inputs).map(B::sum_squares).into(),
        }
    }

    /// Runs the version made of plain tensor operations.
    pub fn run_reference<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        match self {
            Self::AdamW(step) => reference::adamw::<B>(step, fixed(inputs)).into(),
            Self::SumSquares => fixed::<_, 1>(inputs)
                .map(reference::sum_squares::<B>)
                .into(),
        }
    }

    /// Describes the call, taking an id for each output from `new_id`.
    pub fn to_ir(&self, inputs: &[TensorIr], mut new_id: impl FnMut() -> TensorId) -> CustomOpIr {
        let mut output = |shape: Shape, dtype: DType| TensorIr::uninit(new_id(), shape, dtype);
        match self {
            Self::AdamW(step) => {
                let outputs = [0, 2, 3].map(|i| output(inputs[i].shape.clone(), inputs[i].dtype));
                let scalars = vec![
                    ScalarIr::Float(step.lr),
                    ScalarIr::Float(step.beta_1),
                    ScalarIr::Float(step.beta_2),
                    ScalarIr::Float(step.epsilon),
                    ScalarIr::Float(step.weight_decay),
                    ScalarIr::Float(step.grad_scale),
                    ScalarIr::UInt(step.time),
                ];
                CustomOpIr::with_scalars(ADAMW, inputs, &outputs, scalars)
            }
            Self::SumSquares => {
                let dtype = reference::accumulator(inputs[0].dtype).into();
                CustomOpIr::new(SUM_SQUARES, inputs, &[output(Shape::new([1]), dtype)])
            }
        }
    }

    /// The call that `op` describes, if it is one of ours.
    pub fn from_ir(op: &CustomOpIr) -> Option<Self> {
        match (op.id.as_str(), op.scalars.as_slice()) {
            (ADAMW, [lr, beta_1, beta_2, epsilon, weight_decay, grad_scale, time]) => {
                Some(Self::AdamW(AdamWStep {
                    lr: lr.elem(),
                    beta_1: beta_1.elem(),
                    beta_2: beta_2.elem(),
                    epsilon: epsilon.elem(),
                    weight_decay: weight_decay.elem(),
                    grad_scale: grad_scale.elem(),
                    time: time.elem(),
                }))
            }
            (SUM_SQUARES, []) => Some(Self::SumSquares),
            _ => None,
        }
    }
}

fn fixed<T, const N: usize>(inputs: Vec<T>) -> [T; N] {
    inputs.try_into().unwrap_or_else(|inputs: Vec<T>| {
        panic!("the kernel takes {N} tensors, not {}", inputs.len())
    })
}
