//! The tensors of a file, not yet read.

use std::{fs::File, io::Read, path::Path, sync::Arc};

use burn::store::bridge;
use burn_pack::{Reader, Tensor as Stored};
use burn_shard_backend::zeroed;
use burn_shard_format::Weights;
use parking_lot::Mutex;

use crate::{Error, checkpoint::convert};

/// The error of the latest read that failed. On its way through Burn's adapters, only its text survives.
pub(super) type ReadFailure = Arc<Mutex<Option<Error>>>;

pub(super) fn open(path: &Path, failure: &ReadFailure) -> Result<Vec<Stored>, Error> {
    let in_file = |problem: String| Error::Checkpoint(format!("{}: {problem}", path.display()));
    // Burn's `save_file` adds the extension to a path that has none.
    let with_extension = path.with_extension(burn_pack::EXTENSION);
    let is_implied = !path.exists() && path.extension().is_none() && with_extension.exists();
    if is_implied || is_burnpack(path) {
        let tensors = Reader::from_file(path).and_then(Reader::into_tensors);
        return tensors.map_err(|error| in_file(error.to_string()));
    }
    path.metadata().map_err(|error| Error::io(path, error))?;

    let weights = Arc::new(Weights::open(path)?);
    let mut tensors = Vec::new();
    for (name, shape) in weights.shapes() {
        let stored = weights.dtype(name).expect("it is listed");
        let Some(dtype) = convert::known_dtype(stored) else {
            let problem = format!("`{name}` is {stored:?}, which Burn has no dtype for");
            return Err(in_file(problem));
        };
        let weights = weights.clone();
        let failure = failure.clone();
        let key = name.to_owned();
        let dims = shape.to_vec();
        let read = move || {
            let mut bytes = zeroed(&dims, dtype);
            if let Err(error) = weights.read_into(&key, &mut bytes) {
                let text = failure.lock().insert(error.into()).to_string();
                return Err(burn_pack::Error::IoError(text));
            }
            Ok(convert::loaded_data(bytes, &dims, dtype))
        };
        let tensor = bridge::deferred(name.to_owned(), dtype, shape.into(), None, read);
        tensors.push(tensor);
    }
    Ok(tensors)
}

fn is_burnpack(path: &Path) -> bool {
    let mut start = [0; 4];
    let read = File::open(path).and_then(|mut file| file.read_exact(&mut start));
    read.is_ok() && start == burn_pack::MAGIC_NUMBER.to_le_bytes()
}
