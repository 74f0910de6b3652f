//! Moving weights for a pass or two, and taking them back exactly.

mod freelb;
mod methods;
mod mezo;

use std::{ops::Deref, sync::LazyLock};

use burn::{
    module::{Module, ParamGroup},
    tensor::TensorData,
};

pub use freelb::FreeLb;
pub use methods::Perturbation;
pub use mezo::{Mezo, MezoStep};

use crate::{
    Error, Part,
    compat::groups::Selector,
    params::{Entry, Params, RunningStates, checked_data},
    tensor::AnyTensor,
};

/// A module with some weights moved. It dereferences to the module's own type, for forward passes
/// and [`Gradients::of`](crate::Gradients::of), but is no `Module`, so it cannot be stepped or saved.
///
/// The clean weights are never written to, so restoring is bit-exact. Dropping it restores too.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// use burn_shard::NamedParams;
///
/// let clean = model.read_param("bias")?;
/// let perturbed = model.perturb([("bias", TensorData::from([0.5f32; 5]))])?;
/// let output = perturbed.forward(Tensor::<2>::ones([4, 8], &device));
/// perturbed.restore();
/// assert_eq!(model.read_param("bias")?, clean);
/// # Ok::<(), burn_shard::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping it restores the module at once"]
pub struct Perturbed<'a, M: Module> {
    module: M,
    clean: &'a mut M,
    running: RunningStates,
}

impl<'a, M: Module> Perturbed<'a, M> {
    /// Gives the clean module back to its owner, with the running statistics that it had.
    pub fn restore(self) {}

    fn new(clean: &'a mut M, params: Params) -> Self {
        Self {
            running: RunningStates::in_params(&params),
            module: params.into_clone_of(clean),
            clean,
        }
    }

    pub(crate) fn by_deltas(
        clean: &'a mut M,
        deltas: Vec<(Part, TensorData)>,
    ) -> Result<Self, Error> {
        if deltas.is_empty() {
            return Err(Error::invalid("there is no delta to add"));
        }
        let mut params = Params::of(clean)?;
        for (part, delta) in deltas {
            let entry = params.entry_mut(&part)?;
            let located = part.in_value(entry)?;
            let old = entry.value();
            if !entry.is_trainable() {
                return Err(located.error("it is frozen or a buffer, so it cannot be perturbed"));
            }
            let delta =
                checked_data(delta, &located.shape(), old.dtype()).map_err(|e| located.error(e))?;
            if !located.is_empty() {
                let part = located.of(old.clone());
                let moved = part.plus(AnyTensor::upload(delta, &old.device())?);
                let mut new = located.replace(old.clone(), moved);
                if let Some(mask) = entry.mask() {
                    new = new.replace_where(mask, old);
                }
                entry.replace(new)?;
            }
        }
        Ok(Self::new(clean, params))
    }
}

impl<M: Module> Deref for Perturbed<'_, M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.module
    }
}

impl<M: Module> Drop for Perturbed<'_, M> {
    fn drop(&mut self) {
        self.running.restore(self.clean);
    }
}

/// Returns the trainable weights in the group, or in the module.
fn trainable(params: &Params, group: Option<&Selector>) -> Result<Vec<usize>, Error> {
    static ALL: LazyLock<Selector> = LazyLock::new(|| ParamGroup::all().into());
    let weights = params.select_weights(group.unwrap_or(&ALL))?;
    let problem = "it is frozen, like every weight that is to be perturbed";
    params.narrow(weights, Entry::is_trainable, problem)
}
