//! A module's parameters by name.
//!
//! Every call that reads or changes a module takes it apart into [`Params`], and puts it together again.
//! That is where ties are checked and restored, running statistics are synced, and buffers are told from
//! frozen weights. An [`Entry`] has one type for every rank and kind, and a tied weight is a single entry.

mod clones;
mod compact;
mod field;
mod flags;
mod freeze;
mod load;
mod moves;
mod notes;
mod overlay;
mod part;
mod pins;
mod policy;
mod resize;
mod running;
mod saved;
mod select;
mod slots;
mod storage;
mod table;
mod ties;
mod view;
mod walk;

use burn::{
    module::{Module, ParamId},
    tensor::{DType, Device},
};
use burn_shard_backend::Use;

pub(crate) use compact::packed_weight;
pub(crate) use field::{AnyParam, Field};
pub(crate) use flags::Flag;
pub use load::ParamData;
pub(crate) use moves::move_all;
pub(crate) use overlay::{ParamSlot, PerUse};
pub use part::Part;
pub(crate) use part::checked_data;
pub(crate) use pins::MASK_NAME;
pub use policy::Policy;
pub use resize::Fill;
pub(crate) use running::{PriorStatistics, RunningStates, enclosing_paths};
pub(crate) use slots::lora_scales;
pub(crate) use storage::Rounding;
pub use storage::Storage;
pub use table::{ParamInfo, ParamTable};
pub(crate) use ties::untie;
pub(crate) use view::Constants;
pub use view::View;

use crate::{
    Error, Placement,
    tensor::{AnyTensor, site::Room},
};
use notes::Notes;

#[derive(Default)]
pub(crate) struct Params {
    /// In the order in which a visit first meets them.
    pub entries: Vec<Entry>,
    /// The entry and the alias of each field, in the order of a visit.
    order: Vec<(usize, usize)>,
    /// In the order of a visit.
    pub flags: Vec<Flag>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EntryKind {
    Weight,
    /// A `RunningState`, which all clones of the module share.
    Running,
    /// Integers or booleans.
    Discrete,
}

/// A weight or a buffer, with every field that holds it.
pub(crate) struct Entry {
    pub id: ParamId,
    pub kind: EntryKind,
    pub shape: Vec<usize>,
    pub frozen: bool,
    /// Whether it is the result of an op, such as `to_device`, and so gets no gradient.
    pub stranded: bool,
    pub fields: Vec<Field>,
    /// Whether it has been given a value since it was taken out.
    is_changed: bool,
}

impl Params {
    /// Takes a module apart, with its notes read and its ties joined. It initialises nothing.
    pub fn of<M: Module>(module: &M) -> Result<Self, Error> {
        let params = Self::with_notes(module)?.join_ties()?;
        for entry in &params.entries {
            entry.check_mask_fits()?;
        }
        Ok(params)
    }

    /// Makes an entry of each field, tied or not, and reads no notes. That is enough for a caller that
    /// only passes the module's own tensors on.
    pub fn of_fields<M: Module>(module: &M) -> Self {
        walk::collect(module)
    }

    /// Makes an entry of each field, tied or not, with its notes.
    pub fn with_notes<M: Module>(module: &M) -> Result<Self, Error> {
        let mut params = Self::of_fields(module);
        for entry in &mut params.entries {
            entry.fields[0].notes = entry.fields[0].param.read_notes();
            entry.drop_stale_packing();
            entry.restore_frozen_values();
            entry.recover_mask()?;
        }
        Ok(params)
    }

    /// Lets `change` be the only holder of the module's tensors, so that it can free them one by
    /// one or update them in place. It must check all that it can before it changes anything.
    pub fn edit<M: Module, R>(
        module: &mut M,
        change: impl FnOnce(&mut Self) -> Result<R, Error>,
    ) -> Result<R, Error> {
        Self::of(module)?.edit_in(module, |params| {
            let result = change(params)?;
            params.settle_statistics(|entry| entry.is_changed);
            Ok(result)
        })
    }

    /// Like [`Params::edit`], given the module that these came from.
    pub fn edit_in<M: Module, R>(
        mut self,
        module: &mut M,
        change: impl FnOnce(&mut Self) -> Result<R, Error>,
    ) -> Result<R, Error> {
        /// Puts the fields back, also after an error or a panic.
        struct PutBack<'a, M: Module>(&'a mut M, Params);
        impl<M: Module> Drop for PutBack<'_, M> {
            fn drop(&mut self) {
                let Self(module, params) = self;
                params.entries.iter_mut().for_each(Entry::pin_anew);
                **module = walk::put(params, module.clone());
            }
        }
        // A pin may hold the weight too.
        self.entries.iter_mut().for_each(Entry::pin_anew);
        *module = walk::hollow(module.clone(), &self.running_ids());
        change(&mut PutBack(module, self).1)
    }

    /// Returns a clone of the module that these came from, with their changes.
    pub fn into_clone_of<M: Module>(mut self, module: &M) -> M {
        walk::put(&mut self, module.clone())
    }

    pub fn weights(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.is_weight())
    }

    /// Returns the indices of the entries for which `is_wanted` holds.
    pub fn indices(&self, is_wanted: impl Fn(&Entry) -> bool) -> Vec<usize> {
        let all = 0..self.entries.len();
        all.filter(|i| is_wanted(&self.entries[*i])).collect()
    }

    /// Returns every field with its entry, in the order of a visit.
    pub fn fields(&self) -> impl Iterator<Item = (&Entry, &Field)> {
        self.order.iter().map(|(entry, alias)| {
            let entry = &self.entries[*entry];
            (entry, &entry.fields[*alias])
        })
    }

    /// Finds room to update these entries in place, each with `scratch` more tensors of its size.
    pub fn find_room(&mut self, indices: &[usize], scratch: u64) -> Result<Room, Error> {
        let devices: Vec<_> = indices.iter().map(|i| self.entries[*i].device()).collect();
        let uses = |index: &usize| self.entries[*index].uses_in_update(scratch);
        Room::find(devices.into_iter(), || {
            indices.iter().flat_map(uses).collect()
        })
    }

    /// Adds an entry of one field.
    fn push(&mut self, entry: Entry) {
        self.order.push((self.entries.len(), 0));
        self.entries.push(entry);
    }

    fn running_ids(&self) -> Vec<ParamId> {
        self.statistics().map(|entry| entry.id).collect()
    }
}

impl Entry {
    pub fn name(&self) -> &str {
        &self.fields[0].name
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|field| field.name.as_str())
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::param(self.name(), problem)
    }

    fn notes(&self) -> &Notes {
        &self.fields[0].notes
    }

    fn update_notes(&mut self, update: impl Fn(&mut Notes)) {
        for field in &mut self.fields {
            field.update_notes(&update);
        }
    }

    pub fn is_weight(&self) -> bool {
        self.kind == EntryKind::Weight
    }

    pub fn is_running(&self) -> bool {
        self.kind == EntryKind::Running
    }

    pub fn is_trainable(&self) -> bool {
        self.is_weight() && !self.frozen
    }

    /// False after `valid`, although the weight stays trainable.
    pub fn takes_gradients(&self) -> bool {
        self.is_trainable() && self.device().is_autodiff()
    }

    pub fn is_initialized(&self) -> bool {
        self.fields[0].param.is_initialized()
    }

    /// Returns its device, with its autodiff settings.
    pub fn device(&self) -> Device {
        self.fields[0].param.device()
    }

    /// A lazy parameter is taken to have its device's default.
    pub fn dtype(&self) -> DType {
        match (self.is_initialized(), self.kind) {
            (true, _) => self.fields[0].param.value().dtype(),
            (false, EntryKind::Discrete) => self.device().settings().int_dtype.into(),
            (false, _) => self.device().settings().float_dtype.into(),
        }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Returns its value without autodiff, and initialises it if need be.
    pub fn value(&self) -> AnyTensor {
        self.fields[0].param.value().plain()
    }

    /// Returns where the tensor that [holds](Entry::held) it is, if it has one on a mesh.
    pub fn placement(&self) -> Result<Option<Placement>, Error> {
        if !self.is_initialized() {
            return Ok(None);
        }
        self.held().placement()
    }

    /// Takes the value out until the next [`Entry::set`], and returns it with the device to set it on.
    pub fn take(&mut self) -> (AnyTensor, Device) {
        let taken = (self.value(), self.device());
        for field in &mut self.fields {
            field.param.release();
        }
        taken
    }

    /// Makes a tensor without autodiff the one leaf of every field.
    pub fn set(&mut self, value: AnyTensor, context: &Device) {
        let trainable = self.is_trainable();
        let mut value = value.in_context_of(context);
        if trainable && context.is_autodiff() && value.dtype().is_float() {
            value = value.float().require_grad().into();
        }
        for field in &mut self.fields {
            field.param.set(value.clone());
            field.param.set_trainable(trainable);
        }
        self.stranded = false;
        self.is_changed = true;
        self.drop_stale_packing();
    }

    /// Returns the tensors that an update in place uses, if it makes `scratch` more of this size.
    pub fn uses_in_update(&mut self, scratch: u64) -> [(AnyTensor, Use); 2] {
        let (value, context) = self.take();
        let uses = [
            value.overwritten(),
            (value.clone(), Use::Weight { scratch }),
        ];
        self.set(value, &context);
        uses
    }

    /// Sets a value, in the placement of the present one.
    pub fn replace(&mut self, value: AnyTensor) -> Result<(), Error> {
        match self.packed() {
            Some(_) => value.place(self.notes().policy.target()),
            None => value.place_as(self.value().placement()?),
        }
        // A lack of memory is reported here, while the old value is still in the module.
        value.placement().map_err(|error| self.error(error))?;
        self.set(value, &self.device());
        Ok(())
    }

    /// Freezes or unfreezes every field. A lazy weight stays lazy.
    pub fn set_frozen(&mut self, frozen: bool) {
        if !frozen {
            self.widen();
        }
        self.frozen = frozen;
        if self.is_initialized() {
            self.set(self.value(), &self.device());
        } else {
            for field in &mut self.fields {
                field.param.set_trainable(!frozen);
            }
        }
    }

    /// Returns the id that tells this weight from another module's of the same name, even after
    /// `load_file` has replaced its `ParamId`.
    pub fn lasting_id(&self) -> ParamId {
        self.notes().first_id.unwrap_or(self.id)
    }

    pub fn keep_lasting_id(&mut self) {
        let id = Some(self.lasting_id());
        for field in &mut self.fields {
            if field.notes.first_id != id {
                field.update_notes(|notes| notes.first_id = id);
            }
        }
    }
}
