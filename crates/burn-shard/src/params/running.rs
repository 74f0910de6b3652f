use burn::module::Module;

use super::{Params, Role};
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
        let running = params
            .entries
            .iter()
            .filter(|entry| entry.role == Role::Running);
        Self(running.map(|entry| entry.value()).collect())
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
