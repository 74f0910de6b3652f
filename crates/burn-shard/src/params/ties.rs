//! Which fields are one weight.
//!
//! Burn ties two fields by cloning a `Param`, and makes an EMA or a teacher in the same way, so an
//! equal id proves nothing. Fields are one weight if they share an id and agree in everything else.
//! Where they disagree, only the user knows which was meant.

use std::collections::{BTreeMap, HashMap, HashSet};

use burn::{
    module::{Module, ParamId},
    tensor::TensorData,
};

use super::{Entry, Field, Params, walk};
use crate::{Error, compat::groups::Selector};

impl Params {
    /// Merges the entries of tied fields, so that each tied weight is one entry.
    pub fn join_ties(self) -> Result<Self, Error> {
        let mut joined = Self {
            flags: self.flags,
            ..Self::default()
        };
        let mut indices = HashMap::new();
        for entry in self.entries {
            let next = joined.entries.len();
            // Burn itself decides whether clones share their running statistics.
            let index = if entry.is_running() {
                next
            } else {
                *indices.entry(entry.id).or_insert(next)
            };
            match joined.entries.get_mut(index) {
                Some(first) => {
                    joined.order.push((index, first.fields.len()));
                    first.join(entry)?;
                }
                None => joined.push(entry),
            }
        }
        joined.check_clones_are_declared()?;
        Ok(joined)
    }

    /// Ties `other` to `source`. Call it before [`Params::join_ties`].
    pub(crate) fn tie(&mut self, source: &str, other: &str) -> Result<(), Error> {
        let mut pairs = self.counterparts(source, other)?;
        for [source, other] in &pairs {
            self.entries[*other].check_can_be_tied_to(&self.entries[*source])?;
        }
        pairs.retain(|[source, _]| !self.entries[*source].is_running());
        for pair in pairs {
            let entries = self.entries.get_disjoint_mut(pair).expect("they are two");
            let [from, to] = entries.map(|entry| &mut entry.fields[0]);
            to.param.become_clone_of(&*from.param);
            to.overlay.mask = from.overlay.mask.clone();
            to.notes = from.notes.clone();
            from.update_notes(|notes| notes.tie_mark = Some(ParamId::new()));
            to.update_notes(|notes| notes.tie_mark = Some(ParamId::new()));
        }
        Ok(())
    }

    /// Pairs the indices of two fields, or of the fields of two submodules.
    fn counterparts(&self, source: &str, other: &str) -> Result<Vec<[usize; 2]>, Error> {
        let unknown = match self.find(source) {
            Ok(index) => return Ok(vec![[index, self.find(other)?]]),
            Err(unknown) => unknown,
        };
        let [sources, others] = [source, other].map(|path| {
            let prefix = format!("{path}.");
            let names = self.entries.iter().map(Entry::name).enumerate();
            let inside = names.filter_map(|(i, name)| Some((name.strip_prefix(&prefix)?, i)));
            BTreeMap::from_iter(inside)
        });
        if sources.is_empty() {
            return Err(unknown);
        }
        if !sources.keys().eq(others.keys()) {
            return Err(Error::invalid(format!(
                "`{other}` cannot be tied to `{source}`, since it does not have the same parameters"
            )));
        }
        let pairs = sources.into_values().zip(others.into_values());
        Ok(pairs.map(Into::into).collect())
    }

    /// Running statistics get storage of their own only all at once, so none may have to stay shared.
    fn check_no_statistics_stay_tied(&self, selected: &[usize]) -> Result<(), Error> {
        let mut marks = HashMap::new();
        for (keeper, kept) in self.keepers() {
            let weight = &self.entries[keeper];
            let statistic = &self.entries[kept[0]];
            let Some(mark) = weight.notes().tie_mark else {
                continue;
            };
            let side = (weight.id, statistic.id, selected.contains(&keeper));
            if weight.takes_gradients() && *marks.entry(side).or_insert(mark) != mark {
                return Err(statistic.error(
                    "its layer is tied to another, with which `untie` would stop sharing it: call \
                     `untie` on the copy before you put it beside them, or on its `valid()`",
                ));
            }
        }
        Ok(())
    }

    fn untie(&mut self, selected: &[usize]) {
        let (statistics, selected): (Vec<usize>, Vec<usize>) = selected
            .iter()
            .partition(|index| self.entries[**index].is_running());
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
        if !statistics.is_empty() {
            // Their new storage has lost their autodiff settings.
            for entry in self.statistics_mut() {
                entry.set(entry.value(), &entry.device());
            }
        }
    }

    /// The clones of a lazy weight share its initialisation, so freezing one of them froze them all.
    fn unfreeze_lazy_twins(&mut self, id: ParamId) {
        let is_twin = |entry: &&mut Entry| entry.id == id && entry.is_weight();
        let twins: Vec<_> = self.entries.iter_mut().filter(is_twin).collect();
        if twins.len() < 2 || twins.iter().any(|twin| !twin.frozen) {
            return;
        }
        let wish = |twin: &Entry| twin.fields[0].param.was_left_trainable();
        if twins.iter().any(|twin| !wish(twin)) {
            for twin in twins {
                twin.set_frozen(!wish(twin));
            }
        }
    }
}

pub(crate) fn untie<M: Module>(module: &mut M, group: &Selector) -> Result<(), Error> {
    let mut params = Params::with_notes(module)?;
    let selected = params.select(group)?;
    let mut shell = module.clone();
    let is_running = |index: &usize| params.entries[*index].is_running();
    if selected.iter().any(is_running) {
        params.check_no_statistics_stay_tied(&selected)?;
        // A clone shares the storage of its running statistics. Only these two calls make new storage.
        shell = walk::hollow(shell, &params.running_ids());
        let trains = params.entries.iter().any(|e| e.device().is_autodiff());
        shell = if trains { shell.train() } else { shell.valid() };
    }
    params.untie(&selected);
    *module = walk::put(&mut params, shell);
    Ok(())
}

impl Entry {
    fn check_can_be_tied_to(&self, source: &Self) -> Result<(), Error> {
        if self.name() == source.name() {
            return Err(self.error("it cannot be tied to itself"));
        }
        if (self.is_running() || source.is_running()) && self.id != source.id {
            return Err(self.error("running statistics cannot be tied: clone their layer first"));
        }
        let mut trial = self.fields[0].param.boxed_clone();
        if source.shape != self.shape || !trial.become_clone_of(&*source.fields[0].param) {
            return Err(self.error(format!(
                "it is {:?} of shape {:?}, so it cannot be tied to `{}`, which is {:?} of {:?}",
                self.dtype(),
                self.shape,
                source.name(),
                source.dtype(),
                source.shape,
            )));
        }
        Ok(())
    }

    fn join(&mut self, mut other: Self) -> Result<(), Error> {
        let own = &self.fields[0];
        let field = &other.fields[0];
        let differs_in = |what| Err(shared_id(own, field, what));
        if self.shape != other.shape || self.kind != other.kind {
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
