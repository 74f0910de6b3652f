//! Moves between devices, and between placements on a mesh.

use burn::{
    module::Module,
    tensor::{DType, Device},
};
use burn_shard_backend::Target;

use super::{Entry, Params, Policy, walk};
use crate::{
    Error, Placement,
    compat::groups::Selector,
    tensor::{AnyTensor, site},
};

impl Entry {
    /// Returns `Whole` for a matrix that is replicated on a mesh. A vector counts as `Stored`.
    pub(crate) fn policy(&self) -> Result<Policy, Error> {
        if self.shape.iter().filter(|len| **len > 1).count() < 2 {
            return Ok(Policy::Stored);
        }
        if self.packed().is_some() {
            return Ok(self.notes().policy);
        }
        Ok(match self.placement()? {
            Some(Placement::Replicated) => Policy::Whole,
            Some(Placement::Deferred) => self.notes().policy,
            _ => Policy::Stored,
        })
    }

    pub(crate) fn set_policy(&mut self, policy: Policy) {
        if site::is_mesh(&self.device()) {
            let value = self.value();
            match self.packed() {
                Some(packed) => self.set_packed(packed.clone(), policy),
                None => value.place(policy.target()),
            }
        }
        self.note_policy(policy);
    }

    pub(super) fn note_policy(&mut self, mut policy: Policy) {
        if !site::is_mesh(&self.device()) {
            policy = Policy::default();
        }
        for field in &mut self.fields {
            if field.notes.policy != policy {
                field.update_notes(|notes| notes.policy = policy);
            }
        }
    }

    fn move_to(&mut self, device: &Device, policy: Option<Policy>) -> Result<(), Error> {
        let policy = policy.map_or_else(|| self.policy(), Ok)?;
        let mask = match &self.fields[0].overlay.mask {
            Some((id, mask)) => Some((*id, mask.on(device)?)),
            None => None,
        };
        if let Some((_, mask)) = &mask {
            mask.place(Target::Weight);
        }
        if self.storage().is_some() {
            self.move_packed(device, policy)?;
        } else {
            let value = self.value().on(device)?;
            value.place(policy.target());
            // Reports a failure by name, and keeps a lazy model from being queued whole.
            value.placement()?;
            self.set(value, &self.device());
        }
        self.note_policy(policy);
        for field in &mut self.fields {
            field.overlay.mask = mask.clone();
            if site::is_mesh(device) {
                field.param.load_eagerly();
            }
        }
        Ok(())
    }
}

impl Params {
    /// Moves one entry at a time, so that only one is ever on both devices.
    fn move_entries(
        &mut self,
        indices: &[usize],
        device: &Device,
        policy: Option<Policy>,
    ) -> Result<(), Error> {
        for entry in indices.iter().map(|index| &self.entries[*index]) {
            entry.check_frozen_together()?;
            let dtype = entry.held_dtype();
            if !matches!(dtype, DType::QFloat(_)) || site::is_mesh(device) {
                AnyTensor::check_dtype(dtype, device).map_err(|e| entry.error(e))?;
            }
        }
        for index in indices {
            let entry = &mut self.entries[*index];
            entry.move_to(device, policy).map_err(|e| entry.error(e))?;
        }
        Ok(())
    }

    pub(crate) fn move_group(&mut self, group: &Selector, device: &Device) -> Result<(), Error> {
        self.move_entries(&self.select(group)?, device, None)
    }

    pub(crate) fn set_policy(&mut self, group: &Selector, policy: Policy) -> Result<(), Error> {
        for index in self.select_weights(group)? {
            self.entries[index].set_policy(policy);
        }
        Ok(())
    }

    /// Stores what Burn's own calls, such as `load_file`, have left on a mesh as host data or as a
    /// recipe. An update alone would store only the weights that it changes.
    pub fn store_deferred(&self) {
        let is_at_rest = |entry: &&Entry| {
            !entry.is_running() && entry.is_initialized() && entry.packed().is_none()
        };
        let entries: Vec<_> = self.entries.iter().filter(is_at_rest).collect();
        for run in entries.chunk_by(|a, b| a.device() == b.device()) {
            let home = |entry: &&Entry| (entry.value(), entry.notes().policy.target());
            site::place_deferred(&run[0].device(), run.iter().map(home));
        }
    }
}

/// Moves everything. Without a policy, each weight keeps its own.
pub(crate) fn move_all<M: Module>(
    module: &mut M,
    device: &Device,
    policy: Option<Policy>,
) -> Result<(), Error> {
    Params::edit(module, |params| {
        params.move_entries(&Vec::from_iter(0..params.entries.len()), device, policy)
    })?;
    let mut params = Params::of_fields(module);
    // Only `to_device` reaches the plain `Tensor` fields of a module, which no visitor sees. It
    // would cut weights off from their gradients, so they are out of the module meanwhile.
    let moved = walk::hollow(module.clone(), &params.running_ids()).to_device(device);
    *module = walk::put(&mut params, moved);
    Ok(())
}
