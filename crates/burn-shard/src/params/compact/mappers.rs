//! Values go into a storage without passing a parameter's mappers. So these may only transpose, as those of
//! `LinearLayout::Col` do, which a probe shows.

use burn::tensor::{Int, Tensor};
use burn_shard_backend::Target;

use crate::{
    Error,
    params::{Entry, pins},
    tensor::{AnyTensor, by_rank},
};

impl Entry {
    /// Finds out whether its save mapper transposes it, and refuses one that does anything else.
    pub(super) fn is_saved_transposed(&self) -> Result<bool, Error> {
        let param = &self.fields[0].param;
        if !param.has_save_mapper() {
            return Ok(false);
        }
        if self.shape.len() == 2 {
            let probe = self.probe();
            let saved = param.to_saved(probe.clone().in_context_of(&self.device()));
            if is_same(saved, &probe.transposed_if(true))? {
                return Ok(true);
            }
        }
        Err(Error::invalid(
            "its save mapper does not transpose it, and a storage follows no other: leave it out of the group",
        ))
    }

    /// Refuses a load mapper that does anything but undo the save mapper.
    pub(super) fn check_load_mapper(&self, is_saved_transposed: bool) -> Result<(), Error> {
        for field in &self.fields {
            if !is_saved_transposed && !field.param.has_load_mapper() {
                continue;
            }
            let probe = self.probe();
            let saved = probe.clone().transposed_if(is_saved_transposed);
            let mut trial = field.param.boxed_clone();
            trial.load_saved(saved.in_context_of(&self.device()));
            // That was no real load.
            pins::take_load();
            if !is_same(trial.value(), &probe)? {
                return Err(Error::invalid(
                    "its load mapper changes its values, which a storage cannot follow: load it with no \
                     storage, and leave it out of the group of `freeze_as`",
                ));
            }
        }
        Ok(())
    }

    /// Returns fractions of both signs in its shape, which change from row to row and from column to column.
    fn probe(&self) -> AnyTensor {
        let device = self.device().without_autodiff();
        let numbers = |len: usize| Tensor::<1, Int>::arange(1..len as i64 + 1, &device).float();
        let rows = self.shape[0];
        let columns = self.elements() / rows;
        let probe = (numbers(rows) * 1.7).reshape([rows, 1]) - (numbers(columns) * 1.3).unsqueeze();
        let probe = by_rank!(self.shape.len(), |RANK| {
            let dims: [usize; RANK] = std::array::from_fn(|dim| self.shape[dim]);
            AnyTensor::from(probe.reshape(dims))
        });
        probe.place(Target::Weight);
        probe
    }
}

fn is_same(mapped: AnyTensor, probe: &AnyTensor) -> Result<bool, Error> {
    Ok(mapped.shape() == probe.shape() && mapped.on(&probe.device())?.equals(probe)?)
}
