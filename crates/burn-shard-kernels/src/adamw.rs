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
#[derive(Clone, Copy)]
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
