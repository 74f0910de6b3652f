//! The optimizer driver: one global clip, one update per weight, and state kept by name.
//!
//! A fused optimizer is a kernel, and a config that implements [`rule::FusedRule`] as [`adamw`] does.

mod adamw;
mod gradients;
mod groups;
mod rule;
mod state;
mod step;
mod update;

use std::{any::type_name, sync::Arc};

use burn::{
    grad_clipping::GradientClipping,
    module::{Module, ParamGroup},
    optim::Optimizer as BurnOptimizer,
    tensor::TensorData,
};

pub use adamw::AdamWConfig;
pub use gradients::Gradients;
pub use groups::GroupConfig;
pub(crate) use groups::Groups;
pub(crate) use rule::UpdateRule;
pub(crate) use state::{NamedState, States, WeightState};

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
/// update. Make one with [`AdamWConfig::init`], or `from` the config of one of Burn's.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// use burn::optim::AdamConfig;
/// use burn_shard::{Gradients, Optimizer};
///
/// let mut optimizer = Optimizer::from(AdamConfig::new()).with_clip(1.0);
/// let loss = model.forward(Tensor::<2>::ones([4, 8], &device)).mean();
/// let mut grads = Gradients::of(&model, loss.backward());
/// grads.add_loss(loss);
/// model = optimizer.step(1e-3, model, grads)?;
/// println!("loss {:?}, norm {:?}", optimizer.loss(), optimizer.grad_norm());
///
/// // Halve the state of the bias.
/// for key in optimizer.state_keys(&model, "bias")? {
///     let halved: Vec<f32> = optimizer.read_state(&model, "bias", &key)?.iter::<f32>().map(|x| x / 2.0).collect();
///     optimizer.write_state(&model, "bias", &key, halved.as_slice())?;
/// }
///
/// // Go on with a model that is built anew.
/// model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// optimizer.hand_over();
/// # Ok::<(), burn_shard::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Optimizer {
    /// The rule of the weights that are in no group.
    pub(crate) rule: UpdateRule,
    groups: Groups,
    pub(crate) state: States,
    clip: Option<f64>,
    grad_norm: Option<f64>,
    loss: Option<f64>,
}

macro_rules! from_configs {
    ($($config:ident)*) => {
        $(impl From<burn::optim::$config> for Optimizer {
            /// With all the config's settings, also its gradient clipping.
            fn from(config: burn::optim::$config) -> Self {
                Self::clipped(config.build(), config.init().grad_clipping().cloned())
            }
        })*
    };
}

from_configs! {
    AdafactorConfig AdaGradConfig AdamConfig AdamWConfig AdanConfig LambConfig LionConfig MuonConfig
    RmsPropConfig SgdConfig
}

impl Optimizer {
    /// Drives an optimizer of your own. For one of Burn's, take `Optimizer::from(config)`: a config's
    /// `build` leaves its gradient clipping out.
    pub fn new<O: BurnOptimizer>(optimizer: O) -> Self {
        Self::clipped(optimizer, None)
    }

    fn clipped<O: BurnOptimizer>(optimizer: O, clipping: Option<GradientClipping>) -> Self {
        let path = type_name::<O>().split('<').next().unwrap_or_default();
        let kind = path.rsplit("::").next().unwrap_or(path);
        Self::with_rule(UpdateRule::Burn {
            optimizer: Arc::new(optimizer),
            kind,
            clipping,
        })
    }

    fn with_rule(rule: UpdateRule) -> Self {
        Self {
            rule,
            groups: Groups::default(),
            state: States::new(),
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

    /// Trains a group of weights with settings of its own: [`GroupConfig`] has an example. The clip
    /// still takes one norm over all groups, and one checkpoint holds the state of all.
    ///
    /// A step fails if the group matches no weight, or one that another group has too. A tied weight
    /// is in a group if any of its names is.
    #[must_use]
    pub fn with_group(mut self, group: ParamGroup, config: GroupConfig) -> Self {
        self.groups.push(group, config);
        self
    }

    /// Checks the settings and the groups against a module, as a step does first. [`GroupConfig`] has an
    /// example.
    pub fn check<M: Module>(&self, module: &M) -> Result<(), Error> {
        self.settings(&Params::of(module)?).map(drop)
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
    /// A step happens whole or not at all. The error hands the module back with the weights and running
    /// statistics of the last good step, and the state is that step's too. Its causes are a loss, a
    /// gradient or statistics that are not finite, too little memory, a weight that the rule does not
    /// take, a gradient that does not fit its weight, gradients or state of another module, no gradients
    /// at all, or a weight that `to_device` has cut off from its gradient.
    pub fn step<M: Module>(
        &mut self,
        lr: f64,
        mut module: M,
        mut grads: Gradients,
    ) -> Result<M, Rejected<M>> {
        let statistics = grads.statistics.take().unwrap_or_default();
        let stepped = require("the learning rate", lr, 0.0..f64::from(f32::MAX))
            .and_then(|()| Params::edit(&mut module, |params| self.step_params(lr, params, grads)));
        if stepped.is_err() {
            statistics.roll_back(&mut module);
        }
        Rejected::unless(stepped, module)
    }

    /// The names of the tensors that it keeps for a weight. The fused AdamW has `moment_1` and
    /// `moment_2`; Burn's optimizers have none before their first step. From then on, a weight in `bf16`
    /// also has `master`, its value in `f32`.
    pub fn state_keys<M: Module>(&self, module: &M, name: &str) -> Result<Vec<String>, Error> {
        let params = Params::of(module)?;
        let (_, named) = self.named_state(&params, params.find(name)?)?;
        Ok(named.tensors.into_keys().collect())
    }

    /// Copies one of the [state tensors](Optimizer::state_keys), or a part of it, to the host.
    pub fn read_state<M: Module>(
        &self,
        module: &M,
        part: impl Into<Part>,
        key: &str,
    ) -> Result<TensorData, Error> {
        let part = part.into();
        let params = Params::of(module)?;
        let index = params.index_of(&part)?;
        let entry = &params.entries[index];
        let (_, named) = self.named_state(&params, index)?;
        let tensor = state_tensor(&named, entry, key)?;
        part.in_state(entry, &tensor.shape())?.read(tensor)
    }

    /// Replaces one of the [state tensors](Optimizer::state_keys), or a part of it.
    pub fn write_state<M: Module>(
        &mut self,
        module: &M,
        part: impl Into<Part>,
        key: &str,
        values: impl Into<TensorData>,
    ) -> Result<(), Error> {
        let part = part.into();
        let values = values.into();
        let params = Params::of(module)?;
        let index = params.index_of(&part)?;
        let entry = &params.entries[index];
        let (state, mut named) = self.named_state(&params, index)?;
        let old = state_tensor(&named, entry, key)?;
        // Its root would put a NaN into the weight.
        if key.ends_with("moment_2") && values.iter::<f64>().any(|value| value < 0.0) {
            return Err(entry.error("a second moment cannot be negative"));
        }
        let new = part.in_state(entry, &old.shape())?.write(old, values)?;
        named.tensors.insert(key.to_owned(), new);
        let state = state.expect("it has that tensor");
        let state = state.replaced_by(named, &entry.shape);
        let state = state.map_err(|error| entry.error(error))?;
        self.state.insert(entry.name().to_owned(), state);
        Ok(())
    }

    /// Makes a weight's state follow [`resize_param`](crate::NamedParams::resize_param), which has an
    /// example. The elements that remain keep their moments, and new ones start at zero.
    pub fn resize_state<M: Module>(&mut self, module: &M, name: &str) -> Result<(), Error> {
        let params = Params::of(module)?;
        let entry = &params.entries[params.find(name)?];
        if let Some(state) = self.state.get_mut(entry.name()) {
            *state = state.resized(&entry.shape).map_err(|e| entry.error(e))?;
        }
        Ok(())
    }

    /// Returns a weight's state, and its tensors by name. Before its first step, that is the initial state.
    fn named_state(
        &self,
        params: &Params,
        index: usize,
    ) -> Result<(Option<WeightState>, NamedState), Error> {
        let entry = &params.entries[index];
        let state = match self.state.get(entry.name()) {
            Some(state) => Some(state.clone()),
            None if entry.is_trainable() => {
                self.settings(params)?[index].rule.initial(&entry.value())
            }
            None => None,
        };
        let named = state.as_ref().map(WeightState::to_named).transpose();
        let named = named.map_err(|error| entry.error(error))?;
        Ok((state, named.unwrap_or_default()))
    }

    /// Checks the settings, and returns those of each entry.
    pub(crate) fn settings(&self, params: &Params) -> Result<Vec<WeightRule>, Error> {
        if let Some(clip) = self.clip {
            require("the clip", clip, f64::MIN_POSITIVE..=f64::INFINITY)?;
        }
        self.rule.validate()?;
        let ungrouped = GroupConfig::new();
        let mut settings = Vec::new();
        for config in self.groups.assign(params)? {
            let config = config.unwrap_or(&ungrouped);
            let rule = config.rule(&self.rule)?;
            let lr_scale = config.lr_scale;
            settings.push(WeightRule { rule, lr_scale });
        }
        Ok(settings)
    }

    /// Returns the rule, its own or a group's, whose state is saved under this name.
    pub(crate) fn rule_of_kind(&self, kind: &str) -> Option<&UpdateRule> {
        let others = self.groups.configs().flat_map(|config| &config.optimizer);
        let mut rules = [self].into_iter().chain(others).map(|own| &own.rule);
        rules.find(|rule| rule.kind() == kind)
    }

    /// Replaces all state by `states`, and marks each as belonging to this module's weight of its name.
    pub(crate) fn take_over(&mut self, states: States, params: &mut Params) {
        self.state = states;
        for entry in &mut params.entries {
            if let Some(state) = self.state.get_mut(entry.name()) {
                entry.keep_lasting_id();
                state.owner = Some(entry.lasting_id());
            }
        }
    }

    fn is_rule_alone(&self) -> bool {
        self.clip.is_none() && self.state.is_empty() && self.groups.configs().next().is_none()
    }
}

/// How one weight is updated.
pub(crate) struct WeightRule {
    pub rule: UpdateRule,
    lr_scale: f64,
}

fn state_tensor(named: &NamedState, entry: &Entry, key: &str) -> Result<AnyTensor, Error> {
    let keys = Vec::from_iter(named.tensors.keys());
    match named.tensors.get(key) {
        Some(tensor) => Ok(tensor.clone()),
        None if keys.is_empty() => Err(entry.error("the optimizer has no state for it")),
        None => Err(entry.error(format!("its optimizer state has no `{key}`, but {keys:?}"))),
    }
}
