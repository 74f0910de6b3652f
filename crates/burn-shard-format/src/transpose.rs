//! Transposes a matrix that can only be streamed in row-major order.

use std::{
    io::{Read, Seek, SeekFrom},
    path::Path,
};

use crate::{Error, disk::Disk};

/// The size of a band of rows or columns, unless one of them is more. At most two are in memory.
const BAND_BYTES: usize = if cfg!(test) { 100 } else { 128 << 20 };
/// Columns that become rows together, so that whole cache lines are read.
const TILE: usize = if cfg!(test) { 2 } else { 32 };

/// Takes a tensor's bytes, in runs of any length.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), Error>;

/// A matrix whose elements have `size` bytes.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub size: usize,
}

impl Matrix {
    /// Writes the transpose of what `stream` gives. More than one band goes through a file at `scratch`,
    /// so each byte is read twice however large the matrix is.
    pub fn transpose(
        self,
        stream: impl FnOnce(Sink<'_>) -> Result<(), Error>,
        disk: &Disk,
        scratch: &Path,
        write: Sink<'_>,
    ) -> Result<(), Error> {
        let band_rows = self.lines_in_band(self.columns);
        if self.rows <= band_rows {
            return self.transpose_bands(stream, write);
        }
        let mut file = disk.create(scratch)?;
        self.transpose_bands(stream, &mut |bytes| disk.write(scratch, &mut file, bytes))?;

        let column_bytes = self.rows * self.size;
        let band_columns = self.lines_in_band(self.rows);
        let (mut band, mut block) = (Vec::new(), Vec::new());
        for column in (0..self.columns).step_by(band_columns) {
            let width = band_columns.min(self.columns - column);
            band.resize(width * column_bytes, 0);
            for row in (0..self.rows).step_by(band_rows) {
                // A transposed band of rows has its parts of these columns one after another.
                let part_bytes = band_rows.min(self.rows - row) * self.size;
                let start = row * self.columns * self.size + column * part_bytes;
                block.resize(width * part_bytes, 0);
                file.seek(SeekFrom::Start(start as u64))
                    .and_then(|_| file.read_exact(&mut block))
                    .map_err(Error::io(scratch))?;
                for (whole, part) in band.chunks_mut(column_bytes).zip(block.chunks(part_bytes)) {
                    whole[row * self.size..][..part_bytes].copy_from_slice(part);
                }
            }
            write(&band)?;
        }
        drop(file);
        disk.remove_file(scratch)
    }

    /// How many rows or columns of this length make a band.
    fn lines_in_band(self, len: usize) -> usize {
        (BAND_BYTES / (len * self.size).max(1)).max(1)
    }

    /// Writes the transpose of each band of rows in turn.
    fn transpose_bands(
        self,
        stream: impl FnOnce(Sink<'_>) -> Result<(), Error>,
        write: Sink<'_>,
    ) -> Result<(), Error> {
        let mut write_band = |band: &[u8]| match self.size {
            _ if band.is_empty() => Ok(()),
            1 => write_columns::<1>(band, self.columns, write),
            2 => write_columns::<2>(band, self.columns, write),
            4 => write_columns::<4>(band, self.columns, write),
            _ => write_columns::<8>(band, self.columns, write),
        };
        let band_bytes = self.lines_in_band(self.columns).min(self.rows) * self.columns * self.size;
        let mut band = Vec::with_capacity(band_bytes);
        stream(&mut |mut bytes| {
            while !bytes.is_empty() {
                let (taken, rest) = bytes.split_at(bytes.len().min(band_bytes - band.len()));
                band.extend_from_slice(taken);
                bytes = rest;
                if band.len() == band_bytes {
                    write_band(&band)?;
                    band.clear();
                }
            }
            Ok(())
        })?;
        write_band(&band)
    }
}

fn write_columns<const SIZE: usize>(
    matrix: &[u8],
    columns: usize,
    write: Sink<'_>,
) -> Result<(), Error> {
    let (elements, _) = matrix.as_chunks::<SIZE>();
    let rows = elements.len() / columns;
    let mut tile = Vec::new();
    for first in (0..columns).step_by(TILE) {
        let width = TILE.min(columns - first);
        tile.resize(width * rows, [0; SIZE]);
        for (row, values) in elements.chunks(columns).enumerate() {
            for (column, value) in values[first..][..width].iter().enumerate() {
                tile[column * rows + row] = *value;
            }
        }
        write(tile.as_flattened())?;
    }
    Ok(())
}
