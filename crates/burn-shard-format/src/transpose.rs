//! Transposes a matrix that can only be streamed in row-major order.

use crate::Error;

/// The most that is in memory at a time, unless one column is more.
const BAND_BYTES: usize = if cfg!(test) { 100 } else { 128 << 20 };
/// Columns that become rows together, so that whole cache lines are read.
const TILE: usize = if cfg!(test) { 2 } else { 32 };

/// Takes a tensor's bytes, in runs of any length.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), Error>;

/// Writes the transpose of a matrix whose elements have `size` bytes. `stream` gives all of the matrix,
/// and is called once for each band of columns.
pub(crate) fn transpose(
    [rows, columns]: [usize; 2],
    size: usize,
    stream: impl Fn(Sink<'_>) -> Result<(), Error>,
    write: Sink<'_>,
) -> Result<(), Error> {
    let row_bytes = columns * size;
    let band_columns = (BAND_BYTES / (rows * size).max(1)).max(1);
    for first in (0..columns).step_by(band_columns) {
        let kept = first * size..columns.min(first + band_columns) * size;
        let mut band = Vec::with_capacity(rows * kept.len());
        let mut start = 0;
        stream(&mut |mut bytes| {
            while !bytes.is_empty() {
                let end = row_bytes.min(start + bytes.len());
                let within = |offset: usize| offset.clamp(start, end) - start;
                band.extend_from_slice(&bytes[within(kept.start)..within(kept.end)]);
                bytes = &bytes[end - start..];
                start = end % row_bytes;
            }
            Ok(())
        })?;
        match size {
            1 => write_columns::<1>(&band, kept.len() / size, write)?,
            2 => write_columns::<2>(&band, kept.len() / size, write)?,
            4 => write_columns::<4>(&band, kept.len() / size, write)?,
            _ => write_columns::<8>(&band, kept.len() / size, write)?,
        }
    }
    Ok(())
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
