//! A tensor's bytes in row-major order, drawn from its slices and checked on the way.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use xxhash_rust::xxh3::Xxh3;

use crate::{Error, FileRecord, PieceRecord, TensorRecord, manifest::hexadecimal};

/// What the buffers of one tensor's slices hold together.
const BUFFER_BYTES: u64 = if cfg!(test) { 64 } else { 4 << 20 };

/// A run of bytes in a file. The file is open only during a read, so a tensor may have more slices
/// than a process has descriptors.
pub(crate) struct CheckedRange {
    path: PathBuf,
    what: String,
    offset: u64,
    left: u64,
    checksum: String,
    hasher: Xxh3,
}

impl CheckedRange {
    pub fn of_header(path: PathBuf, file: &FileRecord) -> Self {
        Self {
            path,
            what: "its header".to_owned(),
            offset: 0,
            left: file.header_bytes,
            checksum: file.header_checksum.clone(),
            hasher: Xxh3::new(),
        }
    }

    pub fn of_piece(folder: &Path, key: &str, tensor: &TensorRecord, piece: &PieceRecord) -> Self {
        Self {
            path: folder.join(&piece.file),
            what: format!("`{key}`"),
            offset: piece.offset,
            left: tensor.piece_bytes(piece),
            checksum: piece.checksum.clone(),
            hasher: Xxh3::new(),
        }
    }

    /// The read that takes the last byte fails if any byte was wrong.
    fn read(&mut self, into: &mut [u8]) -> Result<(), Error> {
        let mut read = || -> io::Result<()> {
            let mut file = File::open(&self.path)?;
            file.seek(SeekFrom::Start(self.offset))?;
            file.read_exact(into)
        };
        read().map_err(Error::io(&self.path))?;
        self.hasher.update(into);
        self.offset += into.len() as u64;
        self.left -= into.len() as u64;
        if self.left == 0 && hexadecimal(self.hasher.digest()) != self.checksum {
            let problem = format!("is damaged: {} does not match its checksum", self.what);
            return Err(Error::invalid(&self.path, problem));
        }
        Ok(())
    }

    pub fn verify(mut self) -> Result<(), Error> {
        let mut buffer = vec![0; self.left.min(BUFFER_BYTES) as usize];
        while self.left > 0 {
            let len = self.left.min(BUFFER_BYTES) as usize;
            self.read(&mut buffer[..len])?;
        }
        Ok(())
    }
}

struct SliceReader {
    span: CheckedRange,
    /// The bytes that it gives before the next slice's turn.
    run: u64,
    buffer: Vec<u8>,
    taken: usize,
}

pub(crate) struct TensorStream {
    slices: Vec<SliceReader>,
    capacity: u64,
    current: usize,
    /// What is left of the current slice's run.
    left: u64,
}

impl TensorStream {
    pub fn new(folder: &Path, key: &str, tensor: &TensorRecord) -> Self {
        let outer = tensor.shape.iter().take(tensor.dim).product::<usize>() as u64;
        let slice = |span: CheckedRange| SliceReader {
            run: span.left / outer,
            span,
            buffer: Vec::new(),
            taken: 0,
        };
        let span = |piece| CheckedRange::of_piece(folder, key, tensor, piece);
        let slices: Vec<_> = tensor.pieces.iter().map(span).map(slice).collect();
        Self {
            capacity: BUFFER_BYTES.div_ceil(slices.len().max(1) as u64),
            current: 0,
            left: slices.first().map_or(0, |slice| slice.run),
            slices,
        }
    }

    /// Fills `into`, which must not reach past the tensor's end.
    pub fn read(&mut self, mut into: &mut [u8]) -> Result<(), Error> {
        while !into.is_empty() {
            if self.left == 0 {
                self.current = (self.current + 1) % self.slices.len();
                self.left = self.slices[self.current].run;
            }
            let slice = &mut self.slices[self.current];
            let mut len = self.left.min(into.len() as u64) as usize;
            if slice.taken == slice.buffer.len() && len as u64 >= self.capacity {
                slice.span.read(&mut into[..len])?;
            } else {
                if slice.taken == slice.buffer.len() {
                    let room = self.capacity.min(slice.span.left);
                    slice.buffer.resize(room as usize, 0);
                    slice.span.read(&mut slice.buffer)?;
                    slice.taken = 0;
                }
                len = len.min(slice.buffer.len() - slice.taken);
                into[..len].copy_from_slice(&slice.buffer[slice.taken..][..len]);
                slice.taken += len;
            }
            self.left -= len as u64;
            into = &mut into[len..];
        }
        Ok(())
    }
}
