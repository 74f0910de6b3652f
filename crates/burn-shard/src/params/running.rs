//! Running statistics. A forward pass changes them, long before a step can tell whether its batch was good.

use std::collections::{BTreeMap, HashMap};

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    tensor::Tensor,
};

use super::{Entry, Params};
use crate::{compat::modules::running_states, tensor::AnyTensor};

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
            for (entry, value) in params.statistics_mut().zip(&self.0) {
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
    /// Notes the statistics of each layer in which `is_new` holds for one of them.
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
            self.entries[keeper].update_notes(|notes| notes.settled = Some(settled.clone()));
        }
    }

    pub(crate) fn statistics(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.is_running())
    }

    pub(super) fn statistics_mut(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.entries.iter_mut().filter(|entry| entry.is_running())
    }

    /// Returns the indices of the statistics by the index of their *keeper*: the smallest weight of the
    /// nearest module around them that has a weight.
    pub(super) fn keepers(&self) -> BTreeMap<usize, Vec<usize>> {
        let mut smallest = HashMap::new();
        for index in self.indices(Entry::is_weight) {
            let entry = &self.entries[index];
            let own = (entry.elements(), index);
            for path in entry.names().flat_map(enclosing_paths) {
                let least = smallest.entry(path).or_insert(own);
                *least = own.min(*least);
            }
        }
        let mut keepers = BTreeMap::<_, Vec<_>>::new();
        for index in self.indices(Entry::is_running) {
            let mut paths = enclosing_paths(self.entries[index].name());
            if let Some((_, keeper)) = paths.find_map(|path| smallest.get(path)) {
                keepers.entry(*keeper).or_default().push(index);
            }
        }
        keepers
    }

    fn roll_back_statistics(&mut self, earlier: &PriorStatistics) {
        let mut settled = HashMap::new();
        for (keeper, kept) in self.keepers() {
            let noted = self.entries[keeper].settled_statistics();
            for index in kept {
                let found = noted.iter().find(|(id, _)| *id == self.entries[index].id);
                settled.extend(found.map(|(_, value)| (index, value.clone())));
            }
        }
        for (number, index) in self.indices(Entry::is_running).into_iter().enumerate() {
            let entry = &mut self.entries[index];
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
    /// Returns the statistics that this weight keeps, or none if they are out of date.
    fn settled_statistics(&self) -> &[(ParamId, AnyTensor)] {
        let is_current = |settled: &&Settled| {
            let weight = settled.weight.on(&self.device());
            settled.weight.shape() == self.shape
                && weight.and_then(|weight| weight.equals(&self.value())) == Ok(true)
        };
        let settled = self.notes().settled.as_ref().filter(is_current);
        settled.map_or(&[], |settled| &settled.statistics)
    }
}

/// Returns the paths of the modules around a field, from the innermost on.
pub(crate) fn enclosing_paths(name: &str) -> impl Iterator<Item = &str> {
    let paths = name.rmatch_indices('.').map(|(end, _)| &name[..end]);
    paths.chain([""])
}

/// A module's running statistics from before its latest forward pass, whose update Burn holds back until
/// they are next needed. They serve where none are [`Settled`].
#[derive(Clone, Debug, Default)]
pub(crate) struct PriorStatistics(Vec<(ParamId, AnyTensor)>);

impl PriorStatistics {
    pub fn of<M: Module>(module: &M) -> Self {
        struct Statistics {
            ids: Vec<ParamId>,
            found: Vec<(ParamId, AnyTensor)>,
        }
        impl ModuleVisitor for Statistics {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                if self.ids.contains(&param.id) {
                    self.found.push((param.id, param.val().into()));
                }
            }
        }
        let ids = running_states(module);
        let found = Vec::new();
        let mut values = Statistics { ids, found };
        if !values.ids.is_empty() {
            module.visit(&mut values);
        }
        Self(values.found)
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
