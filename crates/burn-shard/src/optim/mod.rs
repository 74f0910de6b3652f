//! The optimizer driver: one global clip, one update per weight, and state kept by name.

mod adamw;
mod gradients;
mod survey;
mod update;

use std::collections::BTreeMap;

use burn::module::Module;

pub use adamw::AdamWConfig;
use adamw::Moments;
pub use gradients::Gradients;

use crate::{Error, Rejected, params::Ties};

/// Updates a module's weights in place, on a mesh or on a plain device.
///
/// Its state follows the weights' slices. Fields that share a `ParamId` are one weight: they count
/// once in the norm and get one update. Make one with [`AdamWConfig::init`].
#[derive(Clone, Debug)]
pub struct Optimizer {
    config: AdamWConfig,
    clip: Option<f64>,
    /// By the first path of each weight.
    state: BTreeMap<String, Moments>,
    grad_norm: Option<f64>,
}

impl Optimizer {
    /// Scales the gradients by `min(1, max_norm / (norm + 1e-6))`, with one L2 norm over the whole
    /// module. (Burn's own clip takes a norm per tensor.)
    #[must_use]
    pub fn with_clip(mut self, max_norm: f64) -> Self {
        self.clip = Some(max_norm);
        self
    }

    /// The L2 norm of all gradients at the last step that was taken, before clipping.
    pub fn grad_norm(&self) -> Option<f64> {
        self.grad_norm
    }

    /// Takes one step. Frozen weights, and weights that got no gradient, stay as they are.
    ///
    /// A weight is updated in its own memory unless something else still holds it, such as a clone
    /// of the module. The clone then keeps the old value.
    ///
    /// # Errors
    ///
    /// Everything is checked before the first weight changes, and the error hands the module back:
    /// a gradient that is not finite or does not fit its weight, gradients of another module, no
    /// gradients at all, or a weight that `to_device` has cut off from its gradient.
    pub fn step<M: Module>(
        &mut self,
        lr: f64,
        module: M,
        grads: impl Into<Gradients>,
    ) -> Result<M, Rejected<M>> {
        let grads = grads.into();
        let (ties, norm) = match self.prepare(lr, &module, &grads) {
            Ok(prepared) => prepared,
            Err(error) => return Err(Rejected::new(module, error)),
        };
        let scale = self
            .clip
            .map_or(1.0, |clip| (clip / (norm + 1e-6)).min(1.0));
        self.grad_norm = Some(norm);
        Ok(update::update(self, module, grads, ties, lr, scale))
    }

    /// Checks the step, and returns the module's ties and the gradients' norm.
    fn prepare<M: Module>(
        &mut self,
        lr: f64,
        module: &M,
        grads: &Gradients,
    ) -> Result<(Ties, f64), Error> {
        require("the learning rate", lr, 0.0..f64::INFINITY)?;
        if let Some(clip) = self.clip {
            require("the clip", clip, f64::MIN_POSITIVE..=f64::INFINITY)?;
        }
        self.config.validate()?;
        let ties = Ties::of(module)?;
        let norm = survey::grad_norm(module, grads, &ties, &mut self.state)?;
        Ok((ties, norm))
    }
}

fn require(what: &str, value: f64, range: impl std::ops::RangeBounds<f64>) -> Result<(), Error> {
    if range.contains(&value) {
        Ok(())
    } else {
        Err(Error::InvalidArgument(format!("{what} cannot be {value}")))
    }
}
