//! Writes a checkpoint's files into an empty folder.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
    fs::File,
    hash::{BuildHasher, RandomState},
    io,
    ops::Range,
    path::{self, Path, PathBuf},
    thread,
};

use rayon::prelude::*;
use safetensors::Dtype;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Delegate, Error, FileOrder, FileRecord, MANIFEST_FILE, Manifest, PieceBytes, PieceRecord,
    TensorRecord,
    disk::Disk,
    finite::Finite,
    header::{element_bytes, header},
    manifest::hexadecimal,
    order::PieceOrder,
};

/// A slice of a tensor, which is read only when its turn to be written comes.
pub struct Piece {
    /// The name of its file, without the extension.
    pub file: String,
    /// Its indices along the dimension that is cut.
    pub rows: Range<usize>,
    /// Gets the bytes, or says why it cannot.
    pub read: Box<dyn FnOnce() -> Result<PieceBytes, String> + Send>,
}

struct PendingPiece {
    key: String,
    dtype: Dtype,
    shape: Vec<usize>,
    piece: Piece,
}

/// A checkpoint that is yet to be written.
#[derive(Default)]
pub struct Draft {
    /// Everything but the step, the tensors, the files and the parts, which a save fills in.
    pub manifest: Manifest,
    files: BTreeMap<String, Vec<PendingPiece>>,
    /// By the name of the file.
    delegates: BTreeMap<String, Delegate>,
    /// The files that are likely to be the same as in the checkpoint before.
    unchanging: BTreeSet<String>,
    parts: BTreeMap<String, Self>,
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
        if shape.contains(&0) {
            return;
        }
        for piece in pieces {
            let mut shape = shape.to_vec();
            if let Some(len) = shape.get_mut(dim) {
                *len = piece.rows.len();
            }
            let file = self.files.entry(file_name(&piece.file)).or_default();
            file.push(PendingPiece {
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

    /// Offers the writing of a file, named as a [`Piece`] names it, to the process that holds its pieces.
    pub fn delegate(&mut self, file: &str, delegate: Delegate) {
        self.delegates.insert(file_name(file), delegate);
    }

    /// Makes a file, named as a [`Piece`] names it, a hard link if the latest checkpoint has the same.
    pub fn share(&mut self, file: &str) {
        self.unchanging.insert(file_name(file));
    }

    /// Adds a part, whose files' names will begin with its name and a dot.
    pub fn add_part(&mut self, name: String, part: Self) {
        self.parts.insert(name, part);
    }

    /// `earlier` is the folder of a checkpoint to share files with.
    pub(crate) fn write(
        self,
        folder: &Path,
        earlier: Option<&Path>,
        disk: &Disk,
    ) -> Result<(), Error> {
        let manifest = self.write_files("", folder, earlier, disk)?;
        let path = folder.join(MANIFEST_FILE);
        let text = manifest.to_text();
        // A checkpoint that could not be read back must fail now, not on the day that it is needed.
        Manifest::parse(text.clone().into_bytes(), &path)?;
        disk.write_file(&path, text.as_bytes())?;
        disk.sync_folder(folder)
    }

    /// Writes the tensors, also those of the parts, and returns the finished manifest.
    fn write_files(
        mut self,
        prefix: &str,
        folder: &Path,
        earlier: Option<&Path>,
        disk: &Disk,
    ) -> Result<Manifest, Error> {
        let mut manifest = self.manifest;
        let witness = (!self.delegates.is_empty()).then(|| leave_witness(folder, disk));
        let witness = witness.transpose()?;
        let finite = &Finite::all_in(&manifest);
        let job = |(name, pending): (String, _)| {
            let delegate = self.delegates.remove(&name);
            let earlier = earlier.filter(|_| self.unchanging.contains(&name));
            let name = format!("{prefix}{name}");
            FileJob {
                earlier: earlier.map(|folder| folder.join(&name)),
                delegate: delegate.zip(witness.as_deref()),
                name,
                pending,
                finite,
            }
        };
        let files: Vec<_> = self.files.into_iter().map(job).collect();
        // A pool of its own, because waiting for the disk must not hold up threads that compute.
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(files.len().clamp(1, 2 * cores));
        let pool = pool.build().map_err(io::Error::other);
        let pool = pool.map_err(Error::io(folder))?;
        let write =
            |job: FileJob<'_>| Ok::<_, Error>((job.name.clone(), write_file(job, folder, disk)?));
        let written: Result<Vec<_>, _> =
            pool.install(|| files.into_par_iter().map(write).collect());

        for (name, (file, pieces)) in written? {
            manifest.files.insert(name, file);
            for (key, piece) in pieces {
                let tensor = manifest.tensors.get_mut(&key);
                tensor.expect("a piece has its tensor").pieces.push(piece);
            }
        }
        if let Some(witness) = witness {
            disk.remove_file(&witness)?;
        }
        for tensor in manifest.tensors.values_mut() {
            tensor.pieces.sort_by_key(|piece| piece.start);
        }
        for (name, mut part) in self.parts {
            part.manifest.step = manifest.step;
            let part = part.write_files(&format!("{name}."), folder, earlier, disk)?;
            manifest.parts.insert(name, part);
        }
        Ok(manifest)
    }
}

fn file_name(stem: &str) -> String {
    format!("{stem}.safetensors")
}

/// Makes a file by which other processes know that they see this very folder.
fn leave_witness(folder: &Path, disk: &Disk) -> Result<PathBuf, Error> {
    let name = format!("witness-{}", hexadecimal(RandomState::new().hash_one(())));
    let witness = path::absolute(folder.join(name)).map_err(Error::io(folder))?;
    disk.write_file(&witness, &[])?;
    Ok(witness)
}

struct FileJob<'a> {
    name: String,
    pending: Vec<PendingPiece>,
    /// By the key of the tensor.
    finite: &'a HashMap<String, Finite>,
    /// The process that may write it, and the witness that this process is to look for.
    delegate: Option<(Delegate, &'a Path)>,
    /// The file of that name in an earlier checkpoint.
    earlier: Option<PathBuf>,
}

fn write_file(
    job: FileJob<'_>,
    folder: &Path,
    disk: &Disk,
) -> Result<(FileRecord, Vec<(String, PieceRecord)>), Error> {
    let name = job.name;
    let mut pending = job.pending;
    let path = &folder.join(&name);
    // Wider elements first, so that every tensor is aligned for readers that map the file.
    pending.sort_by_key(|pending| std::cmp::Reverse(element_bytes(pending.dtype)));
    let described = pending.iter();
    let described = described.map(|p| (p.key.as_str(), p.dtype, &p.shape[..]));
    let piece_order = |p: &PendingPiece| PieceOrder {
        key: p.key.clone(),
        len: p.shape.iter().product::<usize>() * element_bytes(p.dtype),
        finite: job.finite.get(&p.key).copied(),
    };
    let order = FileOrder {
        path: path.into(),
        witness: None,
        earlier: job.earlier.map(PathBuf::into_os_string),
        header: header(path, described, None)?,
        pieces: pending.iter().map(piece_order).collect(),
    };
    let rows: Vec<_> = pending.iter().map(|p| p.piece.rows.clone()).collect();
    let delegated = match job.delegate {
        Some((delegate, witness)) => hand_over(&order, &name, delegate, witness)?,
        None => None,
    };
    let checksums = match delegated {
        Some(checksums) => checksums,
        None => order.write(pending.into_iter().map(|p| (p.piece.read)()), disk)?,
    };

    let file = FileRecord {
        bytes: order.bytes(),
        header_bytes: order.header.len() as u64,
        header_checksum: hexadecimal(xxh3_64(&order.header)),
    };
    let mut offset = file.header_bytes;
    let mut pieces = Vec::new();
    for ((ordered, rows), checksum) in order.pieces.into_iter().zip(rows).zip(checksums) {
        let piece = PieceRecord {
            start: rows.start,
            end: rows.end,
            file: name.clone(),
            offset,
            checksum: hexadecimal(checksum),
        };
        pieces.push((ordered.key, piece));
        offset += ordered.len as u64;
    }
    Ok((file, pieces))
}

/// Has a delegate write a file. Returns the checksums of its pieces, or `None` if it does not see the folder.
fn hand_over(
    order: &FileOrder,
    name: &str,
    delegate: Delegate,
    witness: &Path,
) -> Result<Option<Vec<u64>>, Error> {
    let path = witness.with_file_name(name);
    let order = FileOrder {
        path: path.clone().into(),
        witness: Some(witness.into()),
        ..order.clone()
    };
    let Some(checksums) = delegate(&order).map_err(Error::io(&path))? else {
        return Ok(None);
    };
    // Opening the file makes a network file system ask its server.
    let seen = File::open(&path).and_then(|file| file.metadata());
    let seen = seen.map_err(Error::io(&path))?.len();
    let written = order.bytes();
    if seen != written {
        let problem = format!("another host wrote {written} bytes, but this one sees {seen}");
        return Err(Error::invalid(&path, problem));
    }
    Ok(Some(checksums))
}
