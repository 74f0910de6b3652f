//! The optimizer driver: one global clip, one update per weight, and state kept by name.

mod adamw;
mod gradients;
mod rule;
mod step;

use std::{any::type_name, collections::BTreeMap, sync::Arc};

use burn::{module::Module, tensor::TensorData};

pub use adamw::AdamWConfig;
pub use gradients::Gradients;
pub(crate) use rule::{Named, Rule, State};

use crate::{
    Error, Part, Rejected,
    error::require,
    params::{Entry, Params},
    tensor::AnyTensor,
};

/// Updates a module's weights, on a mesh or on a plain device.
///
/// Its state follows the weights' slices and their moves. It is kept by name, so two modules that
/// have a name in common need an optimizer each. A tied weight counts once in the norm and gets one
/// update. Make one with [`AdamWConfig::init`], or from one of Burn's with [`Optimizer::new`].
#[derive(Clone, Debug)]
pub struct Optimizer {
    pub(crate) rule: Rule,
    /// By the first name of each weight.
    pub(crate) state: BTreeMap<String, State>,
    clip: Option<f64>,
    grad_norm: Option<f64>,
    loss: Option<f64>,
}

impl AdamWConfig {
    /// An optimizer with no state yet and no clip.
    pub fn init(&self) -> Optimizer {
        Optimizer::with_rule(Rule::Fused(*self))
    }
}

impl Optimizer {
    /// Drives one of Burn's optimizers, or your own: `Optimizer::new(SgdConfig::new().build())`.
    pub fn new<O: burn::optim::Optimizer>(optimizer: O) -> Self {
        let path = type_name::<O>().split('<').next().unwrap_or_default();
        let kind = path.rsplit("::").next().unwrap_or(path);
        Self::with_rule(Rule::Burn {
            optimizer: Arc::new(optimizer),
            kind,
        })
    }

    fn with_rule(rule: Rule) -> Self {
        Self {
            rule,
            state: BTreeMap::new(),
            clip: None,
            grad_norm: None,
            loss: None,
        }
    }

    /// Scales the gradients by `min(1, max_norm / (norm + 1e-6))`, with one L2 norm over the whole
    /// module. (Burn's own clip takes a norm per tensor.)
    #[must_use]
    pub fn with_clip(mut self, max_norm: f64) -> Self {
        self.clip = Some(max_norm);
        self
    }

    /// Lets the module of the next step take over the state by name, although its weights are not
    /// those that were stepped so far: for a model that was built anew and loaded.
    pub fn hand_over(&mut self) {
        for state in self.state.values_mut() {
            state.owner = None;
        }
    }

    /// The L2 norm of all gradients at the last step that was taken, before clipping.
    pub fn grad_norm(&self) -> Option<f64> {
        self.grad_norm
    }

    /// The loss of the last step that was taken, if it [came with the gradients](Gradients::add_loss).
    pub fn loss(&self) -> Option<f64> {
        self.loss
    }

    /// Takes one step. Frozen elements, and weights that got no gradient, stay bit-equal. The state
    /// of a weight that is frozen for now leaves the device, and waits on the host.
    ///
    /// The fused AdamW updates a weight in its own memory unless something else still holds it, such
    /// as a clone of the module. The clone then keeps the old value.
    ///
    /// # Errors
    ///
    /// Everything is checked before the first weight changes, and the error hands the module back:
    /// a loss or a gradient that is not finite, a gradient that does not fit its weight, gradients of
    /// another module, state of another module, no gradients at all, or a weight that `to_device` has
    /// cut off from its gradient.
    pub fn step<M: Module>(
        &mut self,
        lr: f64,
        mut module: M,
        grads: Gradients,
    ) -> Result<M, Rejected<M>> {
        let stepped = self
            .validate(lr)
            .and_then(|()| Params::edit(&mut module, |params| self.step_params(lr, params, grads)));
        Rejected::unless(stepped, module)
    }

    /// The names of the tensors that it keeps for a weight. The fused AdamW has `moment_1` and
    /// `moment_2`; Burn's optimizers have none before their first step.
    pub fn state_keys<M: Module>(&self, module: &M, name: &str) -> Result<Vec<String>, Error> {
        let params = Params::of(module)?;
        Ok(self
            .named_state(&params.entries[params.find(name)?])?
            .tensors
            .into_keys()
            .collect())
    }

    /// Copies one of those tensors, or a part of it, to the host.
    pub fn read_state<M: Module>(
        &self,
        module: &M,
        part: impl Into<Part>,
        key: &str,
    ) -> Result<TensorData, Error> {
        let (part, params) = (part.into(), Params::of(module)?);
        let entry = &params.entries[params.entry_of(&part)?];
        let tensor = state_tensor(&self.named_state(entry)?, entry, key)?;
        part.in_companion(entry, &tensor.shape())?.read(tensor)
    }

    /// Replaces one of those tensors, or a part of it.
    pub fn write_state<M: Module>(
        &mut self,
        module: &M,
        part: impl Into<Part>,
        key: &str,
        values: impl Into<TensorData>,
    ) -> Result<(), Error> {
        let (part, params, values) = (part.into(), Params::of(module)?, values.into());
        let entry = &params.entries[params.entry_of(&part)?];
        let mut named = self.named_state(entry)?;
        let old = state_tensor(&named, entry, key)?;
        // Its root would put a NaN into the weight.
        if key.ends_with("moment_2") && values.iter::<f64>().any(|value| value < 0.0) {
            return Err(entry.error("a second moment cannot be negative"));
        }
        let new = part.in_companion(entry, &old.shape())?.write(old, values)?;
        named.tensors.insert(key.to_owned(), new);
        let mut state = self
            .rule
            .state_from(named, &entry.shape)
            .map_err(|error| entry.error(error))?;
        state.owner = self.state.get(entry.name()).and_then(|old| old.owner);
        self.state.insert(entry.name().to_owned(), state);
        Ok(())
    }

    fn named_state(&self, entry: &Entry) -> Result<Named, Error> {
        let initial = || {
            self.rule
                .initial(&entry.value())
                .filter(|_| entry.is_trainable())
        };
        let named = self
            .state
            .get(entry.name())
            .cloned()
            .or_else(initial)
            .map(|state| self.rule.to_named(&state));
        Ok(named
            .transpose()
            .map_err(|error| entry.error(error))?
            .unwrap_or_default())
    }

    fn validate(&self, lr: f64) -> Result<(), Error> {
        require("the learning rate", lr, 0.0..f64::INFINITY)?;
        if let Some(clip) = self.clip {
            require("the clip", clip, f64::MIN_POSITIVE..=f64::INFINITY)?;
        }
        match &self.rule {
            Rule::Fused(config) => config.validate(),
            Rule::Burn { .. } => Ok(()),
        }
    }
}

fn state_tensor(named: &Named, entry: &Entry, key: &str) -> Result<AnyTensor, Error> {
    named
        .tensors
        .get(key)
        .cloned()
        .ok_or_else(|| match Vec::from_iter(named.tensors.keys()) {
            keys if keys.is_empty() => entry.error("the optimizer has no state for it"),
            keys => entry.error(format!("its optimizer state has no `{key}`, but {keys:?}")),
        })
}
