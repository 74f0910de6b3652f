use std::sync::Arc;

use burn_shard_kernels::{AdamW, Kernel};

use super::{Optimizer, UpdateRule, rule::FusedRule};
use crate::{Error, error::require};

/// AdamW (Loshchilov and Hutter, 2019) as one fused kernel per weight, with PyTorch's arithmetic.
///
/// ```
/// let optimizer = burn_shard::AdamWConfig::new()
///     .with_beta_1(0.9)
///     .with_beta_2(0.95)
///     .with_epsilon(1e-8)
///     .with_weight_decay(0.1)
///     .init();
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamWConfig {
    beta_1: f64,
    beta_2: f64,
    epsilon: f64,
    weight_decay: f64,
    /// Only a group's own decay does.
    decays_vectors: bool,
}

impl Default for AdamWConfig {
    fn default() -> Self {
        Self::new()
    }
}

impl AdamWConfig {
    /// Betas of 0.9 and 0.999, an epsilon of 1e-8, and no decay.
    pub fn new() -> Self {
        Self {
            beta_1: 0.9,
            beta_2: 0.999,
            epsilon: 1e-8,
            weight_decay: 0.0,
            decays_vectors: false,
        }
    }

    /// Sets the decay rate of the first moment.
    #[must_use]
    pub fn with_beta_1(self, beta_1: f64) -> Self {
        Self { beta_1, ..self }
    }

    /// Sets the decay rate of the second moment.
    #[must_use]
    pub fn with_beta_2(self, beta_2: f64) -> Self {
        Self { beta_2, ..self }
    }

    /// Sets what is added to the root of the second moment.
    #[must_use]
    pub fn with_epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets the decoupled decay of weights with two or more dimensions. Biases and the scales of
    /// norms decay only in a [group](crate::GroupConfig::with_weight_decay) that says so.
    #[must_use]
    pub fn with_weight_decay(mut self, weight_decay: f64) -> Self {
        self.weight_decay = weight_decay;
        self
    }

    /// An optimizer with no state yet and no clip.
    pub fn init(&self) -> Optimizer {
        Optimizer::with_rule(UpdateRule::Fused(Arc::new(*self)))
    }
}

impl FusedRule for AdamWConfig {
    fn kind(&self) -> &'static str {
        "FusedAdamW"
    }

    fn moments(&self) -> &'static [&'static str] {
        &["moment_1", "moment_2"]
    }

    fn validate(&self) -> Result<(), Error> {
        require("beta_1", self.beta_1, 0.0..1.0)?;
        require("beta_2", self.beta_2, 0.0..1.0)?;
        // With an epsilon of 0, an element whose gradient is 0 would become NaN.
        let positive = f64::from(f32::MIN_POSITIVE)..f64::INFINITY;
        require("epsilon", self.epsilon, positive)?;
        require("the weight decay", self.weight_decay, 0.0..f64::INFINITY)
    }

    fn decaying_all(&self, weight_decay: f64) -> Arc<dyn FusedRule> {
        Arc::new(Self {
            weight_decay,
            decays_vectors: true,
            ..*self
        })
    }

    fn kernel(&self, lr: f64, grad_scale: f64, rank: usize, time: u64) -> Kernel {
        let decays = rank >= 2 || self.decays_vectors;
        Kernel::from(AdamW {
            lr,
            beta_1: self.beta_1,
            beta_2: self.beta_2,
            epsilon: self.epsilon,
            weight_decay: if decays { self.weight_decay } else { 0.0 },
            grad_scale,
            time,
        })
    }
}
