//! Loads from a source of the caller's own.

use std::path::Path;

use burn::tensor::{DType, TensorData};
use burn_shard_backend::Source;

use super::{Entry, Params, checked_data};
use crate::Error;

/// The values of a parameter for [`load_params`](crate::NamedParams::load_params), in the layout that
/// Burn's records have for it. That call has an example.
#[derive(Clone, Debug)]
pub struct ParamData {
    data: TensorData,
    source: Option<Source>,
}

impl From<TensorData> for ParamData {
    fn from(data: TensorData) -> Self {
        Self { data, source: None }
    }
}

impl ParamData {
    /// Says that a file has these values in row-major order, as floats of `dtype`, from the byte `offset`
    /// on. On a mesh of several hosts, each host that finds the same values there reads its own slices,
    /// which are then not sent to it.
    #[must_use]
    pub fn found_in(mut self, path: &Path, offset: u64, dtype: DType) -> Self {
        let rows = self
            .data
            .shape()
            .first()
            .copied()
            .filter(|_| dtype.is_float());
        self.source = rows.map(|rows| Source::new(dtype, 0).with_slice(0..rows, path, offset));
        self
    }
}

impl Params {
    pub(crate) fn load_each<E: From<Error>>(
        &mut self,
        mut read: impl FnMut(&str) -> Result<Option<ParamData>, E>,
    ) -> Result<(), E> {
        for entry in &mut self.entries {
            if let Some(ParamData { data, source }) = read(entry.name())? {
                let data = entry.fitted(data).map_err(|problem| entry.error(problem))?;
                entry.load_saved(data, source)?;
            }
        }
        Ok(())
    }
}

impl Entry {
    /// Converts data to its dtype. Floats that need no rounding for that are not looked at.
    fn fitted(&self, data: TensorData) -> Result<TensorData, String> {
        let shape = self.saved_shape();
        let own = self.dtype();
        let given = data.dtype();
        let fits = given == own || given.is_float() && own.is_float() && own.size() > given.size();
        match self.storage() {
            _ if !fits || data.shape().as_slice() != shape => checked_data(data, &shape, own),
            Some(_) => Ok(data),
            None => Ok(data.convert_dtype(own)),
        }
    }
}
