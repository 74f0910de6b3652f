//! An optimizer's state, out of a checkpoint.

use burn::{module::Module, tensor::Device};
use burn_shard_backend::Target;
use burn_shard_format::{OptimizerRecord, StateRecord};

use super::{Checkpoint, convert::loaded_scalar, matching::Resumed};
use crate::{
    Error, Mismatches, Optimizer,
    optim::{NamedState, States, UpdateRule},
    params::Params,
    tensor::{AnyTensor, site},
};

impl Checkpoint {
    /// Loads an optimizer's state and nothing else, as for a second optimizer of one module. Every
    /// weight that it has state for must be in the module.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # use burn_shard::{AdamWConfig, Checkpoint, Checkpoints, Snapshot};
    /// # let mut model = LinearConfig::new(9, 5).init(&Device::flex().autodiff());
    /// # let (mut first, mut second) = (AdamWConfig::new().init(), AdamWConfig::new().init());
    /// # let run = tempfile::tempdir()?;
    /// let snapshot = Snapshot::of(&model)?
    ///     .with_optimizer(&first)?
    ///     .with_part("second", Snapshot::new().with_optimizer(&second)?)?;
    /// Checkpoints::new(run.path()).write(1, snapshot)?;
    ///
    /// let checkpoint = Checkpoint::open(run.path())?;
    /// checkpoint.load(&mut model, &mut first)?;
    /// checkpoint.part("second")?.load_optimizer(&mut model, &mut second)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn load_optimizer<M: Module>(
        &self,
        module: &mut M,
        optimizer: &mut Optimizer,
    ) -> Result<(), Error> {
        Params::edit(module, |params| {
            let mut weights = Vec::new();
            let mut mismatches = Mismatches::default();
            for saved_name in self.optimizer(optimizer)?.state.keys() {
                match params.find(saved_name) {
                    Ok(entry) => weights.push(Resumed {
                        entry,
                        saved_name,
                        is_frozen: params.entries[entry].frozen,
                    }),
                    Err(_) => mismatches.unexpected.push(saved_name.clone()),
                }
            }
            if !mismatches.is_empty() {
                return Err(Error::Mismatch(mismatches));
            }
            let states = self.read_states(optimizer, params, &weights)?;
            optimizer.take_over(states, params);
            Ok(())
        })
    }

    pub(super) fn read_states(
        &self,
        optimizer: &Optimizer,
        params: &Params,
        weights: &[Resumed<'_>],
    ) -> Result<States, Error> {
        let saved = self.optimizer(optimizer)?;
        let settings = optimizer.settings(params)?;
        let mut states = States::new();
        for weight in weights {
            let Some(state) = saved.state.get(weight.saved_name) else {
                continue;
            };
            let entry = &params.entries[weight.entry];
            let rule = &settings[weight.entry].rule;
            let kind = state.kind.as_ref().unwrap_or(&saved.kind);
            if kind != rule.kind() {
                return Err(entry.error(format!(
                    "the checkpoint holds the state of {kind} for it, but the optimizer's groups \
                     give it to {}",
                    rule.kind()
                )));
            }
            let device = match rule {
                // Burn's optimizers take their state from the host.
                UpdateRule::Burn { .. } => Device::flex(),
                UpdateRule::Fused(_) if weight.is_frozen => site::waiting_room(&entry.device()),
                UpdateRule::Fused(_) => entry.device(),
            };
            let state = rule.state_from(self.read_named(state, &device)?, &entry.shape);
            states.insert(entry.name().to_owned(), state.map_err(|e| entry.error(e))?);
        }

        // The optimizer may also serve weights of another module, which were not saved with it.
        let is_foreign = |name: &String| {
            self.manifest().params.iter().all(|p| p.name != *name)
                && weights.iter().all(|weight| weight.saved_name != name)
        };
        for (name, state) in saved.state.iter().filter(|(name, _)| is_foreign(name)) {
            let kind = state.kind.as_ref().unwrap_or(&saved.kind);
            let Some(rule) = optimizer.rule_of_kind(kind) else {
                let problem = format!("it has the state of {kind}, which no group has");
                return Err(Error::param(name, problem));
            };
            let named = self.read_named(state, &Device::flex())?;
            if let Some(shape) = named.tensors.values().map(AnyTensor::shape).max() {
                let state = rule.state_from(named, &shape);
                states.insert(name.clone(), state.map_err(|e| Error::param(name, e))?);
            }
        }
        Ok(states)
    }

    /// Returns the saved optimizer, if it is of this one's kind.
    fn optimizer(&self, optimizer: &Optimizer) -> Result<&OptimizerRecord, Error> {
        let own = optimizer.rule.kind();
        match &self.manifest().optimizer {
            Some(saved) if saved.kind == own => Ok(saved),
            Some(saved) => {
                Err(self.error(format!("holds the state of {}, not of {own}", saved.kind)))
            }
            None if self.manifest().params.is_empty() => Err(self.files.lacks("optimizer").into()),
            None => Err(self.error("holds no optimizer's state: use `load_weights`".into())),
        }
    }

    fn read_named(&self, state: &StateRecord, device: &Device) -> Result<NamedState, Error> {
        let mut named = NamedState::default();
        for (name, key) in &state.tensors {
            let tensor = AnyTensor::upload_from(self.read(key)?, self.source(key), device)?;
            tensor.place(Target::OptimizerState);
            named.tensors.insert(name.clone(), tensor);
        }
        for (name, value) in &state.scalars {
            named.scalars.insert(name.clone(), loaded_scalar(*value));
        }
        Ok(named)
    }
}
