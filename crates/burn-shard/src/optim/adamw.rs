use std::collections::BTreeMap;

use burn::{
    backend::{DispatchTensor, TensorMetadata},
    tensor::{DType, Device, Shape, Tensor},
};
use burn_shard_kernels::{AdamWStep, Kernel, reference::accumulator};

use super::{Optimizer, require};
use crate::{Error, kernels, transfer::copy_to};

/// AdamW (Loshchilov and Hutter, 2019) as one fused kernel per weight, with PyTorch's arithmetic.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamWConfig {
    beta_1: f64,
    beta_2: f64,
    epsilon: f64,
    weight_decay: f64,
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
    /// norms never decay.
    #[must_use]
    pub fn with_weight_decay(self, weight_decay: f64) -> Self {
        Self {
            weight_decay,
            ..self
        }
    }

    /// An optimizer with no state yet and no clip.
    pub fn init(&self) -> Optimizer {
        Optimizer {
            config: *self,
            clip: None,
            state: BTreeMap::new(),
            grad_norm: None,
        }
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        require("beta_1", self.beta_1, 0.0..1.0)?;
        require("beta_2", self.beta_2, 0.0..1.0)?;
        // With an epsilon of 0, an element whose gradient is 0 would become NaN.
        require(
            "epsilon",
            self.epsilon,
            f64::from(f32::MIN_POSITIVE)..f64::INFINITY,
        )?;
        require("the weight decay", self.weight_decay, 0.0..f64::INFINITY)
    }

    /// Takes tensors without autodiff, and returns the new weight and state.
    pub(super) fn update<const D: usize>(
        &self,
        lr: f64,
        grad_scale: f64,
        weight: Tensor<D>,
        grad: Tensor<D>,
        state: Option<Moments>,
    ) -> (Tensor<D>, Moments) {
        let Moments { tensors, time } = state.unwrap_or_else(|| Moments::zeros(&weight));
        let step = AdamWStep {
            lr,
            beta_1: self.beta_1,
            beta_2: self.beta_2,
            epsilon: self.epsilon,
            weight_decay: if D >= 2 { self.weight_decay } else { 0.0 },
            grad_scale,
            time: time + 1,
        };
        let inputs = [weight.into_dispatch(), grad.into_dispatch()];
        let outputs = kernels::run(
            Kernel::AdamW(step),
            inputs.into_iter().chain(tensors).collect(),
        );
        let [weight, tensors @ ..]: [_; 3] = outputs.try_into().expect("AdamW has three outputs");
        let time = step.time;
        (Tensor::from_dispatch(weight), Moments { tensors, time })
    }
}

/// AdamW's state for one weight.
#[derive(Clone, Debug)]
pub(super) struct Moments {
    tensors: [DispatchTensor; 2],
    /// The updates that this weight has had.
    time: u64,
}

impl Moments {
    fn zeros<const D: usize>(weight: &Tensor<D>) -> Self {
        let (device, dtype) = (weight.device(), DType::from(accumulator(weight.dtype())));
        let zeros = || Tensor::<D>::zeros(weight.shape(), (&device, dtype)).into_dispatch();
        Self {
            tensors: [zeros(), zeros()],
            time: 0,
        }
    }

    pub fn shape(&self) -> Shape {
        self.tensors[0].shape()
    }

    /// Follows a weight that has moved to another device.
    pub fn move_to<const D: usize>(&mut self, device: &Device) -> Result<(), Error> {
        for moment in &mut self.tensors {
            let tensor = Tensor::<D>::from_dispatch(moment.clone());
            if tensor.device() != *device {
                *moment = copy_to(&tensor, device)?.into_dispatch();
            }
        }
        Ok(())
    }
}
