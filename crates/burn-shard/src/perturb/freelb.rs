use burn::{
    module::Module,
    tensor::{Bool, DType, Tensor, TensorData},
};
use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::{
    Error, Gradients, download, error::require, params::RunningStates, tensor::AnyTensor, upload,
};

/// FreeLB (Zhu et al., 2020): several passes with a growing offset on the embedded inputs, whose
/// gradients are averaged. No weight moves.
///
/// Each row's offset starts at random, and between passes takes a step of length `alpha` along its
/// own gradient and is shrunk to a length of at most `eps`. Rows do not depend on one another, so a
/// batch can be taken in parts.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// let freelb = burn_shard::FreeLb::new().with_steps(2).with_alpha(0.1).with_init(0.05).with_eps(0.5);
/// freelb.check()?;
/// let embedded = Tensor::<3>::ones([2, 3, 8], &device);
/// let is_token = Tensor::from_data([[true, true, true], [true, true, false]], &device);
/// let loss = |offset| model.forward(embedded.clone() + offset).square().mean();
/// let grads = freelb.gradients(&model, is_token, 8, 42, loss)?;
/// # Ok::<(), burn_shard::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FreeLb {
    steps: usize,
    alpha: f64,
    init: f64,
    eps: f64,
}

impl Default for FreeLb {
    fn default() -> Self {
        Self::new()
    }
}

impl FreeLb {
    /// The authors' settings for QQP: 3 passes, an `alpha` of 0.2, a start of 0.32, an `eps` of 0.7.
    pub fn new() -> Self {
        Self {
            steps: 3,
            alpha: 0.2,
            init: 0.32,
            eps: 0.7,
        }
    }

    /// Sets the number of passes.
    #[must_use]
    pub fn with_steps(self, steps: usize) -> Self {
        Self { steps, ..self }
    }

    /// Sets the length of a step.
    #[must_use]
    pub fn with_alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Sets the start: uniform within `± init / √(tokens × width)`, and zero on padding.
    #[must_use]
    pub fn with_init(self, init: f64) -> Self {
        Self { init, ..self }
    }

    /// Sets the greatest length of a row's offset, or with 0, no limit.
    #[must_use]
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Checks the settings, as [`FreeLb::gradients`] does first.
    pub fn check(&self) -> Result<(), Error> {
        let steps = self.steps as f64;
        require("the perturbation's number of steps", steps, 1.0..)?;
        require("the perturbation's alpha", self.alpha, 0.0..f64::INFINITY)?;
        require("the perturbation's start", self.init, 0.0..f64::INFINITY)?;
        require("the perturbation's eps", self.eps, 0.0..f64::INFINITY)
    }

    /// Runs the passes, and returns the mean of the module's gradients.
    ///
    /// `tokens` is `[rows, tokens]`, on the module's device, and true except on padding. `loss` adds
    /// the `[rows, tokens, width]` offset that it gets to the embedded inputs. Row `i` starts from
    /// `seed + i`. The device is given `seed` before each pass, so that they share their dropout, and
    /// only the first updates running statistics.
    pub fn gradients<M: Module>(
        &self,
        module: &M,
        tokens: Tensor<2, Bool>,
        width: usize,
        seed: u64,
        mut loss: impl FnMut(Tensor<3>) -> Tensor<1>,
    ) -> Result<Gradients, Error> {
        self.check()?;
        let device = tokens.device();
        let mut offset: Tensor<3> = upload(self.start(&download(&tokens)?, width, seed), &device)?;
        let mut grads = Gradients::new();
        let mut running = None;
        for _ in 0..self.steps {
            device.seed(seed);
            let leaf = offset.clone().autodiff().require_grad();
            let mut backward = (loss(leaf.clone()) / self.steps as f64).backward();
            let after_first = running.get_or_insert_with(|| RunningStates::of(module));
            after_first.restore(&mut module.clone());
            let Some(slope) = leaf.grad_remove(&mut backward) else {
                let reason = "the loss does not depend on FreeLB's offset";
                return Err(Error::invalid(reason));
            };
            grads.accumulate(module, backward);

            let length = |x: &Tensor<3>| x.clone().square().sum_dims(&[1, 2]).sqrt();
            let slope = slope.cast(DType::F32);
            let mut next = offset.without_autodiff()
                + slope.clone() / length(&slope).clamp_min(1e-8) * self.alpha;
            if self.eps > 0.0 {
                next = next.clone() / (length(&next) / self.eps).clamp_min(1.0);
            }
            offset = AnyTensor::from(next).in_context_of(&device).typed();
        }
        Ok(grads)
    }

    fn start(&self, tokens: &TensorData, width: usize, seed: u64) -> TensorData {
        let [rows, len] = tokens.shape().dims();
        let tokens: Vec<bool> = tokens.iter().collect();
        let mut values = Vec::new();
        for (row, index) in tokens.chunks(len.max(1)).zip(0..) {
            let mut draws = Xoshiro256PlusPlus::seed_from_u64(seed.wrapping_add(index));
            let count = row.iter().filter(|is_token| **is_token).count() * width;
            let bound = self.init / (count as f64).sqrt();
            let mut draw =
                || (bound * ((draws.next_u64() >> 11) as f64 / (1u64 << 52) as f64 - 1.0)) as f32;
            for is_token in row {
                values.extend((0..width).map(|_| if *is_token { draw() } else { 0.0 }));
            }
        }
        TensorData::new(values, [rows, len, width])
    }
}
