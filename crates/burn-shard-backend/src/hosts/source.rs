//! The files that a tensor was read from, where another host may find its own slices.

use std::{ffi::OsString, fs::File, io, ops::Range, path::Path};

use burn_backend::{DType, TensorData};
use positioned_io::ReadAt;
use serde::{Deserialize, Serialize};

use crate::layout::{Region, zeroed};

/// Where a tensor of floats lies in files, as consecutive slices of one dimension.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    dtype: DType,
    dim: usize,
    slices: Vec<FileSlice>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct FileSlice {
    rows: Range<usize>,
    path: OsString,
    offset: u64,
}

impl Source {
    /// Makes a source without slices, whose files hold this dtype.
    pub fn new(dtype: DType, dim: usize) -> Self {
        Self {
            dtype,
            dim,
            slices: Vec::new(),
        }
    }

    /// Adds the slice of these rows, which lies in row-major order from a byte of a file on.
    #[must_use]
    pub fn with_slice(mut self, rows: Range<usize>, path: &Path, offset: u64) -> Self {
        // The hosts need not have started in one folder.
        let path = std::path::absolute(path).unwrap_or_default().into();
        self.slices.push(FileSlice { rows, path, offset });
        self
    }

    /// Reads a region that is no span. Another host's files may hold anything, so check the result.
    pub(super) fn read(&self, shape: &[usize], region: &Region) -> io::Result<TensorData> {
        let size = self.dtype.size();
        let own_shape = region.shape(shape);
        let own = region.extents(shape).remove(0);
        let mut bytes = zeroed(&own_shape, self.dtype);
        for FileSlice { rows, path, offset } in &self.slices {
            let slice = Region::Slice(self.dim, rows.clone());
            let stored = slice.extents(shape).remove(0);
            let Some((in_file, in_own)) = own.0.in_shard(&stored).zip(stored.0.in_shard(&own))
            else {
                continue;
            };
            let file = File::open(path)?;
            let stored_shape = slice.shape(shape);
            for (from, to) in in_file.runs_to(&stored_shape, in_own, &own_shape) {
                let into = &mut bytes[to.start * size..to.end * size];
                file.read_exact_at(offset + (from * size) as u64, into)?;
            }
        }
        Ok(TensorData::from_bytes(bytes, own_shape, self.dtype))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_slice_is_read_from_slices_of_any_dimension() {
        let shape = [5, 3, 7];
        let whole = TensorData::new((0..105).map(|n| n as f32).collect(), shape);
        let folder = tempfile::tempdir().unwrap();
        for stored_dim in 0..3 {
            let mut source = Source::new(DType::F32, stored_dim);
            for rows in [0..2, 2..shape[stored_dim]] {
                let path = folder.path().join(rows.start.to_string());
                let slice = Region::Slice(stored_dim, rows.clone()).cut(&whole);
                std::fs::write(&path, [b"header", slice.as_bytes()].concat()).unwrap();
                source = source.with_slice(rows, &path, 6);
            }
            for (dim, rows) in (0..3).flat_map(|dim| [(dim, 0..1), (dim, 1..shape[dim])]) {
                let region = Region::Slice(dim, rows);
                assert_eq!(source.read(&shape, &region).unwrap(), region.cut(&whole));
            }
        }
    }
}
