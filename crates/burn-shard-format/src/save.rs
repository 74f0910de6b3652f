//! Writes a checkpoint's files into an empty folder.

use std::{collections::BTreeMap, fmt, ops::Range, path::Path, thread};

use rayon::prelude::*;
use safetensors::Dtype;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Error, FileRecord, MANIFEST_FILE, Manifest, PieceRecord, TensorRecord,
    disk::Disk,
    header::{element_bytes, header},
    manifest::hexadecimal,
};

/// A slice's bytes, in row-major order.
pub type PieceBytes = Box<dyn std::ops::Deref<Target = [u8]>>;

/// A slice of a tensor, which is read only when its turn to be written comes.
pub struct Piece {
    /// The name of its file, without the extension.
    pub file: String,
    /// Its indices along the dimension that is cut.
    pub rows: Range<usize>,
    /// Gets the bytes, or says why it cannot.
    pub read: Box<dyn FnOnce() -> Result<PieceBytes, String> + Send>,
}

struct Pending {
    key: String,
    dtype: Dtype,
    shape: Vec<usize>,
    piece: Piece,
}

/// A checkpoint that is yet to be written.
#[derive(Default)]
pub struct Draft {
    /// Everything but the step, the tensors and the files, which a save fills in.
    pub manifest: Manifest,
    files: BTreeMap<String, Vec<Pending>>,
}

impl fmt::Debug for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Draft")
            .field("manifest", &self.manifest)
            .finish_non_exhaustive()
    }
}

impl Draft {
    /// Adds a tensor as consecutive slices of `dim`, each for another file.
    pub fn add_tensor(
        &mut self,
        key: &str,
        dtype: Dtype,
        shape: &[usize],
        dim: usize,
        pieces: Vec<Piece>,
    ) {
        let record = TensorRecord {
            dtype,
            shape: shape.to_vec(),
            dim,
            pieces: Vec::new(),
        };
        self.manifest.tensors.insert(key.to_owned(), record);
        for piece in pieces.into_iter().filter(|_| !shape.contains(&0)) {
            let mut shape = shape.to_vec();
            if let Some(len) = shape.get_mut(dim) {
                *len = piece.rows.len();
            }
            let file = self
                .files
                .entry(format!("{}.safetensors", piece.file))
                .or_default();
            file.push(Pending {
                key: key.to_owned(),
                dtype,
                shape,
                piece,
            });
        }
    }

    /// Takes a tensor out again.
    pub fn remove_tensor(&mut self, key: &str) {
        self.manifest.tensors.remove(key);
        self.files.retain(|_, pending| {
            pending.retain(|pending| pending.key != key);
            !pending.is_empty()
        });
    }

    pub(crate) fn write(self, folder: &Path, disk: &Disk) -> Result<(), Error> {
        let Self {
            mut manifest,
            files,
        } = self;
        // A pool of its own, because waiting for the disk must not hold up threads that compute.
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(files.len().clamp(1, 2 * cores));
        let pool = pool
            .build()
            .map_err(|error| Error::invalid(folder, error.to_string()))?;
        let write = |(name, pending): (String, _)| {
            write_file(&folder.join(&name), &name, pending, disk).map(|written| (name, written))
        };
        let written: Result<Vec<_>, _> =
            pool.install(|| files.into_par_iter().map(write).collect());

        for (name, (file, pieces)) in written? {
            manifest.files.insert(name, file);
            for (key, piece) in pieces {
                manifest
                    .tensors
                    .get_mut(&key)
                    .expect("a piece has its tensor")
                    .pieces
                    .push(piece);
            }
        }
        for tensor in manifest.tensors.values_mut() {
            tensor.pieces.sort_by_key(|piece| piece.start);
        }
        let (path, text) = (folder.join(MANIFEST_FILE), manifest.to_text());
        // A checkpoint that could not be read back must fail now, not on the day that it is needed.
        Manifest::parse(text.clone().into_bytes(), &path)?;
        disk.write_file(&path, text.as_bytes())?;
        disk.sync_folder(folder)
    }
}

fn write_file(
    path: &Path,
    name: &str,
    mut pending: Vec<Pending>,
    disk: &Disk,
) -> Result<(FileRecord, Vec<(String, PieceRecord)>), Error> {
    // Wider elements first, so that every tensor is aligned for readers that map the file.
    pending.sort_by_key(|pending| std::cmp::Reverse(element_bytes(pending.dtype)));
    let header = header(
        path,
        pending
            .iter()
            .map(|p| (p.key.as_str(), p.dtype, &p.shape[..])),
    )?;
    let mut file = disk.create(path)?;
    disk.write(path, &mut file, &header)?;

    let (mut offset, mut pieces) = (header.len() as u64, Vec::new());
    for Pending {
        key,
        dtype,
        shape,
        piece,
    } in pending
    {
        let failed =
            |problem| Error::invalid(path, format!("`{key}` could not be read: {problem}"));
        let bytes = (piece.read)().map_err(failed)?;
        if bytes.len() != shape.iter().product::<usize>() * element_bytes(dtype) {
            return Err(failed(format!(
                "{} bytes are not {shape:?} of {dtype:?}",
                bytes.len()
            )));
        }
        disk.write(path, &mut file, &bytes)?;
        let (Range { start, end }, checksum) = (piece.rows, hexadecimal(xxh3_64(&bytes)));
        pieces.push((
            key,
            PieceRecord {
                start,
                end,
                file: name.to_owned(),
                offset,
                checksum,
            },
        ));
        offset += bytes.len() as u64;
    }
    disk.sync(path, &file)?;
    let header_checksum = hexadecimal(xxh3_64(&header));
    Ok((
        FileRecord {
            bytes: offset,
            header_bytes: header.len() as u64,
            header_checksum,
        },
        pieces,
    ))
}
