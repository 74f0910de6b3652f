//! Which fields are one weight.
//!
//! Burn ties two fields by cloning a `Param`, and makes an EMA or a teacher in the same way, so an
//! equal id proves nothing. Fields are one weight if they share an id and agree in everything else.
//! Where they disagree, only the user knows which was meant.

use std::collections::{HashMap, HashSet, hash_map};

use burn::{
    module::{ParamGroup, ParamId},
    tensor::TensorData,
};

use super::{Entry, Field, Params, Role};
use crate::Error;

impl Params {
    /// Makes one entry of the fields of each tie. Before, each field is an entry.
    pub fn join_ties(self) -> Result<Self, Error> {
        let mut joined = Self::default();
        let mut indices = HashMap::new();
        for entry in self.entries {
            // Burn itself shares running statistics between clones, or does not.
            let tied_to = match indices.entry(entry.id) {
                _ if entry.role == Role::Running => None,
                hash_map::Entry::Occupied(index) => Some(*index.get()),
                hash_map::Entry::Vacant(index) => {
                    index.insert(joined.entries.len());
                    None
                }
            };
            match tied_to {
                Some(index) => {
                    let first: &mut Entry = &mut joined.entries[index];
                    joined.order.push((index, first.fields.len()));
                    first.join(entry)?;
                }
                None => joined.push(entry),
            }
        }
        Ok(joined)
    }

    /// Takes each field as an entry.
    pub(crate) fn tie(&mut self, source: &str, other: &str) -> Result<(), Error> {
        let indices = [self.find(source)?, self.find(other)?];
        let Ok([source, other]) = self.entries.get_disjoint_mut(indices) else {
            return Err(Error::param(source, "it cannot be tied to itself"));
        };
        if source.role == Role::Running || other.role == Role::Running {
            return Err(other.error("running statistics cannot be tied"));
        }
        let (from, to) = (&mut source.fields[0], &mut other.fields[0]);
        if source.shape != other.shape || !to.param.become_clone_of(&*from.param) {
            return Err(other.error(format!(
                "it is {:?} of shape {:?}, so it cannot be tied to `{}`, which is {:?} of {:?}",
                other.dtype(),
                other.shape,
                source.name(),
                source.dtype(),
                source.shape,
            )));
        }
        to.overlay.mask = from.overlay.mask.clone();
        to.notes = from.notes.clone();
        from.update_notes(|notes| notes.tie_mark = Some(ParamId::new()));
        to.update_notes(|notes| notes.tie_mark = Some(ParamId::new()));
        Ok(())
    }

    /// Takes each field as an entry.
    pub(crate) fn untie(&mut self, group: &ParamGroup) -> Result<(), Error> {
        let mut selected = self.select(group)?;
        selected.retain(|index| self.entries[*index].role != Role::Running);
        let mut new_ids = HashMap::new();
        for entry in selected.iter().map(|index| &self.entries[*index]) {
            new_ids.entry(entry.id).or_insert_with(ParamId::new);
        }
        new_ids.keys().for_each(|id| self.unfreeze_lazy_twins(*id));
        for index in selected {
            let entry = &mut self.entries[index];
            entry.id = new_ids[&entry.id];
            entry.fields[0].update_notes(|notes| notes.first_id = None);
            // A leaf of its own, or the two would share their gradient.
            let (value, device) = entry.take();
            entry.fields[0].param.set_id(entry.id);
            entry.set(value, &device);
        }
        Ok(())
    }

    /// The clones of a lazy weight share its initialisation, so freezing one of them froze them all.
    fn unfreeze_lazy_twins(&mut self, id: ParamId) {
        let is_twin = |entry: &&mut Entry| entry.id == id && entry.role == Role::Weight;
        let twins: Vec<_> = self.entries.iter_mut().filter(is_twin).collect();
        if twins.len() < 2 || twins.iter().any(|twin| !twin.frozen) {
            return;
        }
        let wishes: Vec<_> = (twins.iter())
            .map(|twin| twin.fields[0].param.was_left_trainable())
            .collect();
        if wishes.contains(&false) {
            for (twin, trainable) in twins.into_iter().zip(wishes) {
                twin.set_frozen(!trainable);
            }
        }
    }
}

impl Entry {
    fn join(&mut self, mut other: Self) -> Result<(), Error> {
        let (own, field) = (&self.fields[0], &other.fields[0]);
        let differs_in = |what| Err(shared_id(own, field, what));
        if self.shape != other.shape || self.role != other.role {
            return differs_in("shape or kind");
        }
        if self.device() != other.device() {
            return differs_in("device");
        }
        if self.frozen == other.frozen && self.takes_gradients() != other.takes_gradients() {
            return differs_in("whether they take gradients");
        }
        let has_same_value = match (self.is_initialized(), other.is_initialized()) {
            (true, true) => self.value().equals(&other.value())?,
            (own, other) => own == other,
        };
        if !has_same_value {
            return differs_in("value");
        }

        let masks = [own, field].map(|field| field.notes.mask.clone());
        let has_same_mask = match &masks {
            [Some((own_id, own)), Some((id, other))] => own_id == id || own == other,
            [own, other] => own.is_none() && other.is_none(),
        };
        let agrees = self.frozen == other.frozen && (has_same_mask || self.frozen);
        self.fields.append(&mut other.fields);
        if !agrees && !self.is_declared_tie() {
            let last = &self.fields[self.fields.len() - 1];
            return Err(shared_id(&self.fields[0], last, FROZEN));
        }
        self.frozen |= other.frozen;
        self.stranded |= other.stranded;
        if !has_same_mask {
            let mut union = vec![false; self.elements()];
            for (_, mask) in masks.iter().flatten() {
                for (frozen, is_set) in union.iter_mut().zip(mask.iter::<bool>()) {
                    *frozen |= is_set;
                }
            }
            self.set_mask(Some(TensorData::new(union, self.shape.clone())))?;
        }
        if self.is_initialized() {
            self.check_frozen_together()?;
        }
        Ok(())
    }

    /// Finds a frozen tie of which only some fields were frozen, while it was lazy. That shows only
    /// once it has a value, so this initialises it.
    pub(super) fn check_frozen_together(&self) -> Result<(), Error> {
        let [first, others @ ..] = &self.fields[..] else {
            return Ok(());
        };
        if !self.frozen || others.is_empty() || self.is_declared_tie() {
            return Ok(());
        }
        let wish = first.param.was_left_trainable();
        let differs = |other: &&Field| other.param.was_left_trainable() != wish;
        match others.iter().find(differs) {
            Some(other) => Err(shared_id(first, other, FROZEN)),
            None => Ok(()),
        }
    }

    fn is_declared_tie(&self) -> bool {
        let marks = self.fields.iter().filter_map(|field| field.notes.tie_mark);
        marks.collect::<HashSet<_>>().len() == self.fields.len()
    }
}

const FROZEN: &str = "what is frozen";

fn shared_id(first: &Field, second: &Field, difference: &'static str) -> Error {
    Error::SharedId {
        first: first.name.clone(),
        second: second.name.clone(),
        difference,
    }
}
