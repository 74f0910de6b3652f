//! Running statistics. A forward pass changes them, long before a step can tell whether its batch was good.

use std::collections::{BTreeMap, HashMap};

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    tensor::Tensor,
};

use super::{Entry, Params, Role, walk};
use crate::tensor::AnyTensor;

/// The values of a module's running statistics. Its clones share them, so an extra pass over any
/// clone changes them.
#[derive(Debug)]
pub(crate) struct RunningStates(Vec<AnyTensor>);

impl RunningStates {
    pub fn of<M: Module>(module: &M) -> Self {
        Self::in_params(&Params::of_fields(module))
    }

    pub fn in_params(params: &Params) -> Self {
        Self(params.statistics().map(Entry::value).collect())
    }

    pub fn restore<M: Module>(&self, module: &mut M) {
        if self.0.is_empty() {
            return;
        }
        let _ = Params::of_fields(module).edit_in(module, |params| {
            let running = params
                .entries
                .iter_mut()
                .filter(|entry| entry.role == Role::Running);
            for (entry, value) in running.zip(&self.0) {
                entry.set(value.clone(), &entry.device());
            }
            Ok(())
        });
    }
}

/// Running statistics as the last good step, load or edit left them. They have no room for notes, so a
/// weight of their layer keeps this.
#[derive(Clone, Debug)]
pub(super) struct Settled {
    /// That weight at the time. Once it differs, something else has changed the layer, such as Burn's own
    /// optimizers or records, and the statistics are out of date.
    weight: AnyTensor,
    statistics: Vec<(ParamId, AnyTensor)>,
}

impl Params {
    /// Notes the statistics of each layer that has one for which `is_new` holds.
    pub(crate) fn settle_statistics(&mut self, is_new: impl Fn(&Entry) -> bool) {
        if !self.statistics().any(&is_new) {
            return;
        }
        for (keeper, kept) in self.keepers() {
            let kept = kept.iter().map(|index| &self.entries[*index]);
            if !kept.clone().any(&is_new) || !self.entries[keeper].is_initialized() {
                continue;
            }
            let settled = Settled {
                weight: self.entries[keeper].value(),
                statistics: kept.map(|entry| (entry.id, entry.value())).collect(),
            };
            for field in &mut self.entries[keeper].fields {
                field.update_notes(|notes| notes.settled = Some(settled.clone()));
            }
        }
    }

    pub(crate) fn statistics(&self) -> impl Iterator<Item = &Entry> {
        self.entries
            .iter()
            .filter(|entry| entry.role == Role::Running)
    }

    /// The indices of the statistics, by that of the smallest weight in the nearest layer that has any.
    pub(super) fn keepers(&self) -> BTreeMap<usize, Vec<usize>> {
        let mut smallest = HashMap::new();
        let of_role = |role| {
            self.entries
                .iter()
                .enumerate()
                .filter(move |(_, entry)| entry.role == role)
        };
        for (index, entry) in of_role(Role::Weight) {
            let own = (entry.elements(), index);
            for layer in entry.names().flat_map(layers) {
                let least = smallest.entry(layer).or_insert(own);
                *least = own.min(*least);
            }
        }
        let mut keepers = BTreeMap::<_, Vec<_>>::new();
        for (index, entry) in of_role(Role::Running) {
            if let Some((_, keeper)) = layers(entry.name()).find_map(|layer| smallest.get(layer)) {
                keepers.entry(*keeper).or_default().push(index);
            }
        }
        keepers
    }

    fn roll_back_statistics(&mut self, earlier: &Earlier) {
        let mut settled = HashMap::new();
        for (keeper, kept) in self.keepers() {
            let own = self.entries[keeper].settled_statistics();
            let value = |index: &usize| own.iter().find(|(id, _)| *id == self.entries[*index].id);
            settled.extend(
                kept.iter()
                    .filter_map(|index| Some((*index, value(index)?.1.clone()))),
            );
        }
        let entries = self.entries.iter_mut().enumerate();
        let running = entries.filter(|(_, entry)| entry.role == Role::Running);
        for (number, (index, entry)) in running.enumerate() {
            let seen = earlier.0.get(number).filter(|(id, _)| *id == entry.id);
            let value = settled.get(&index).or(seen.map(|(_, value)| value));
            let fitting = value.filter(|value| value.shape() == entry.shape);
            if let Some(Ok(value)) = fitting.map(|value| value.on(&entry.device())) {
                entry.set(value, &entry.device());
            }
        }
    }
}

impl Entry {
    /// None, if those that it keeps are out of date.
    fn settled_statistics(&self) -> &[(ParamId, AnyTensor)] {
        let is_current = |settled: &&Settled| {
            let weight = settled.weight.on(&self.device());
            settled.weight.shape() == self.shape
                && weight.and_then(|weight| weight.equals(&self.value())) == Ok(true)
        };
        let settled = self.fields[0].notes.settled.as_ref().filter(is_current);
        settled.map_or(&[], |settled| &settled.statistics)
    }
}

/// The paths of the modules that hold a field, from the innermost on.
pub(crate) fn layers(name: &str) -> impl Iterator<Item = &str> {
    name.rmatch_indices('.')
        .map(|(end, _)| &name[..end])
        .chain([""])
}

/// A module's running statistics from before its latest forward pass, whose update Burn holds back until
/// they are next needed. They serve where none are [`Settled`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Earlier(Vec<(ParamId, AnyTensor)>);

impl Earlier {
    pub fn of<M: Module>(module: &M) -> Self {
        struct Reader(Vec<ParamId>, Earlier);
        impl ModuleVisitor for Reader {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                if self.0.contains(&param.id) {
                    self.1.0.push((param.id, param.val().into()));
                }
            }
        }
        let mut reader = Reader(walk::running_states(module), Self::default());
        if !reader.0.is_empty() {
            module.visit(&mut reader);
        }
        reader.1
    }

    /// Undoes what the passes of a rejected step did to the module's statistics.
    pub fn roll_back<M: Module>(&self, module: &mut M) {
        let Ok(params) = Params::with_notes(module) else {
            return;
        };
        if params.statistics().next().is_some() {
            let _ = params.edit_in(module, |params| {
                params.roll_back_statistics(self);
                params.settle_statistics(|entry| entry.is_changed);
                Ok(())
            });
        }
    }
}
