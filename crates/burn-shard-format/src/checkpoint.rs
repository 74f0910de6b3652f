use std::{
    ops::DerefMut,
    path::{Path, PathBuf},
};

use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use crate::{
    Error, MANIFEST_FILE, Manifest, TensorRecord,
    manifest::hexadecimal,
    stream::{CheckedRange, TensorStream},
};

/// A checkpoint's folder, with a manifest that has been checked. Every read checks its bytes.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    manifest: Manifest,
    /// Its name, if it is a part of the folder's checkpoint.
    part: Option<String>,
}

impl Checkpoint {
    pub(crate) fn open_folder(folder: &Path) -> Result<Self, Error> {
        let manifest = Manifest::read(&folder.join(MANIFEST_FILE))?;
        Ok(Self {
            folder: folder.to_owned(),
            manifest,
            part: None,
        })
    }

    /// The `step-N` folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// What the checkpoint holds.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// One of its parts, as a checkpoint in the same folder.
    pub fn part(&self, name: &str) -> Result<Self, Error> {
        match self.manifest.parts.get(name) {
            Some(part) => Ok(self.with_part(name, part)),
            None if self.manifest.parts.is_empty() => {
                Err(self.error(format!("has no part `{name}`, nor any other")))
            }
            None => Err(self.error(format!("has no part `{name}`, but {}", self.part_names()))),
        }
    }

    fn with_part(&self, name: &str, part: &Manifest) -> Self {
        Self {
            folder: self.folder.clone(),
            manifest: part.clone(),
            part: Some(name.to_owned()),
        }
    }

    fn part_names(&self) -> String {
        let names = self.manifest.parts.keys().map(|name| format!("`{name}`"));
        names.collect::<Vec<_>>().join(", ")
    }

    /// Makes an error about its content, which names its folder and its part.
    pub fn error(&self, problem: String) -> Error {
        match &self.part {
            Some(name) => Error::invalid(&self.folder, format!("the part `{name}` {problem}")),
            None => Error::invalid(&self.folder, problem),
        }
    }

    /// Makes the error that it holds no such thing, with the parts that might.
    pub fn lacks(&self, what: &str) -> Error {
        if self.manifest.parts.is_empty() {
            return self.error(format!("holds no {what}"));
        }
        let parts = self.part_names();
        self.error(format!(
            "holds no {what} outside its parts: choose one of {parts}"
        ))
    }

    /// Reads a whole tensor, in row-major order.
    pub fn read(&self, key: &str) -> Result<(&TensorRecord, Vec<u8>), Error> {
        self.read_with(key, |tensor| vec![0; tensor.bytes() as usize])
    }

    /// Like [`Checkpoint::read`], into room of exactly the tensor's size that `allocate` makes.
    pub fn read_with<Room: DerefMut<Target = [u8]>>(
        &self,
        key: &str,
        allocate: impl FnOnce(&TensorRecord) -> Room,
    ) -> Result<(&TensorRecord, Room), Error> {
        let (tensor, mut stream) = self.stream(key)?;
        let mut bytes = allocate(tensor);
        assert_eq!(bytes.len() as u64, tensor.bytes());
        stream.read(&mut bytes)?;
        Ok((tensor, bytes))
    }

    /// Checks every byte of every file, also of its parts, and returns the first fault of each damaged one.
    pub fn faults(&self) -> Vec<Error> {
        let files = self.manifest.files.par_iter();
        let faults = files.filter_map(|(name, _)| self.verify_file(name).err());
        let mut faults: Vec<_> = faults.collect();
        for (name, part) in &self.manifest.parts {
            faults.extend(self.with_part(name, part).faults());
        }
        faults
    }

    /// Fails with the first of its [faults](Self::faults).
    pub fn verify(&self) -> Result<(), Error> {
        self.faults().into_iter().next().map_or(Ok(()), Err)
    }

    /// Returns the keys of the tensors that cannot be read as they were saved.
    pub fn damaged_tensors(&self) -> Vec<&str> {
        let keys = Vec::from_iter(self.manifest.tensors.keys().map(String::as_str));
        let is_damaged = |key: &&str| self.verify_tensors(&[key]).is_err();
        keys.into_par_iter().filter(is_damaged).collect()
    }

    /// Whether a tensor was saved with these bytes, in row-major order. It reads only the manifest.
    pub fn was_saved_as(&self, key: &str, bytes: &[u8]) -> bool {
        let tensor = self.manifest.tensors.get(key);
        let Some(tensor) = tensor.filter(|own| own.bytes() == bytes.len() as u64) else {
            return false;
        };
        if bytes.is_empty() {
            return true;
        }
        let outer: usize = tensor.shape.iter().take(tensor.dim).product();
        let size = bytes.len() / outer / tensor.rows();
        tensor.pieces.iter().all(|piece| {
            let mut hasher = Xxh3::new();
            for run in bytes.chunks(bytes.len() / outer) {
                hasher.update(&run[piece.start * size..piece.end * size]);
            }
            hexadecimal(hasher.digest()) == piece.checksum
        })
    }

    /// Makes a load skip the weights whose values have these keys.
    #[must_use]
    pub fn without_values(mut self, keys: &[String]) -> Self {
        for param in &mut self.manifest.params {
            param.value.take_if(|key| keys.contains(key));
        }
        self
    }

    /// Checks these tensors, and reads no others.
    pub fn verify_tensors(&self, keys: &[&str]) -> Result<(), Error> {
        let verify = |key: &&str| {
            let tensor = self.tensor(key)?;
            let range = |piece| CheckedRange::of_piece(&self.folder, key, tensor, piece);
            tensor.pieces.iter().try_for_each(|own| range(own).verify())
        };
        // All results are collected first, so that the error is that of the first key.
        let results: Vec<_> = keys.par_iter().map(verify).collect();
        results.into_iter().collect()
    }

    pub(crate) fn stream(&self, key: &str) -> Result<(&TensorRecord, TensorStream), Error> {
        let tensor = self.tensor(key)?;
        Ok((tensor, TensorStream::new(&self.folder, key, tensor)))
    }

    /// Returns a tensor's record, once its files' lengths have shown that its size can be believed.
    pub(crate) fn tensor(&self, key: &str) -> Result<&TensorRecord, Error> {
        let missing = || Error::invalid(&self.folder, format!("has no tensor `{key}`"));
        let tensor = self.manifest.tensors.get(key).ok_or_else(missing)?;
        for piece in &tensor.pieces {
            self.check_length(&piece.file)?;
        }
        Ok(tensor)
    }

    fn check_length(&self, name: &str) -> Result<(), Error> {
        let path = self.folder.join(name);
        let recorded = self.manifest.files[name].bytes;
        let problem = match path.metadata() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => "is missing".to_owned(),
            Err(error) => return Err(Error::io(&path)(error)),
            Ok(found) if !found.is_file() => "is not a file".to_owned(),
            Ok(found) if found.len() < recorded => {
                format!("is truncated: it has {} of {recorded} bytes", found.len())
            }
            Ok(found) if found.len() > recorded => {
                format!("is damaged: it has {} bytes, not {recorded}", found.len())
            }
            Ok(_) => return Ok(()),
        };
        Err(Error::invalid(&path, problem))
    }

    fn verify_file(&self, name: &str) -> Result<(), Error> {
        self.check_length(name)?;
        CheckedRange::of_header(self.folder.join(name), &self.manifest.files[name]).verify()?;
        for (key, tensor) in &self.manifest.tensors {
            for piece in tensor.pieces.iter().filter(|piece| piece.file == name) {
                CheckedRange::of_piece(&self.folder, key, tensor, piece).verify()?;
            }
        }
        Ok(())
    }
}
