use std::{
    collections::{HashMap, VecDeque},
    fs::File,
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};

use crate::Error;

/// Writes a safetensors file of `f32` tensors, of which only one need be in memory at a time.
#[derive(Debug)]
pub struct Writer {
    path: PathBuf,
    file: BufWriter<File>,
    /// The name and number of elements of each tensor still to come.
    pending: VecDeque<(String, usize)>,
}

impl Writer {
    /// Starts a new file for tensors with these names and shapes, to be written in this order.
    pub fn create(
        path: impl AsRef<Path>,
        tensors: impl IntoIterator<Item = (String, Vec<usize>)>,
    ) -> Result<Self, Error> {
        let path = path.as_ref();
        let (mut infos, mut pending, mut end) = (Vec::new(), VecDeque::new(), 0);
        for (name, shape) in tensors {
            let (start, elements) = (end, shape.iter().product::<usize>());
            end += elements * size_of::<f32>();
            let info = TensorInfo {
                dtype: Dtype::F32,
                shape,
                data_offsets: (start, end),
            };
            pending.push_back((name.clone(), elements));
            infos.push((name, info));
        }
        // transformers refuses a file that does not name its framework.
        let about = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        let mut header = Metadata::new(Some(about), infos)
            .map_err(|error| error.to_string())
            .and_then(|metadata| serde_json::to_vec(&metadata).map_err(|error| error.to_string()))
            .map_err(|problem| Error::invalid(path, problem))?;
        header.resize(header.len().next_multiple_of(8), b' ');

        let mut file = BufWriter::new(File::create_new(path).map_err(Error::io(path))?);
        file.write_all(&(header.len() as u64).to_le_bytes())
            .and_then(|()| file.write_all(&header))
            .map_err(Error::io(path))?;
        let path = path.to_owned();
        Ok(Self {
            path,
            file,
            pending,
        })
    }

    /// Writes the next tensor, in row-major order.
    pub fn write(&mut self, values: &[f32]) -> Result<(), Error> {
        const {
            assert!(
                cfg!(target_endian = "little"),
                "safetensors are little-endian"
            )
        };
        let problem = match self.pending.pop_front() {
            Some((_, elements)) if elements == values.len() => {
                let written = self.file.write_all(bytemuck::cast_slice(values));
                return written.map_err(Error::io(&self.path));
            }
            Some((name, elements)) => {
                format!("`{name}` has {elements} elements, not {}", values.len())
            }
            None => "all its tensors are already written".to_owned(),
        };
        Err(Error::invalid(&self.path, problem))
    }

    /// Checks that every tensor was written, and syncs the file to disk.
    pub fn finish(mut self) -> Result<(), Error> {
        if let Some((name, _)) = self.pending.front() {
            return Err(Error::invalid(
                &self.path,
                format!("`{name}` was not written"),
            ));
        }
        let synced = self
            .file
            .flush()
            .and_then(|()| self.file.get_ref().sync_all());
        synced.map_err(Error::io(&self.path))
    }
}
