//! Examples in tokens. They wait in a temporary file, so memory holds only where each one starts.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::{self, BufWriter, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    slice,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::record::no_temporary_file;
use crate::{
    Error, Setting,
    error::InFile,
    rows::{Encoded, Row},
};

pub(crate) struct Dataset {
    /// Its files, for messages.
    name: PathBuf,
    file: File,
    /// The byte at which each example starts, and the end of the last. Examples without a target keep their place.
    bounds: Vec<u64>,
    pub targets: usize,
    /// The most tokens in a row.
    pub longest: usize,
    /// The most rows in an example.
    pub most_rows: usize,
    /// Equal for files that give the same examples.
    pub fingerprint: u64,
    /// For each example. Equal for the pieces of a record, and for those of its copies.
    groups: Vec<u64>,
    /// By id, whether any row predicts the token.
    is_target: Vec<bool>,
}

/// What is drawn to be held out for evaluation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum HoldOut {
    /// A record with all its copies.
    Groups,
    Rows,
}

impl Dataset {
    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn predicts(&self, token: u32) -> bool {
        self.is_target.get(token as usize) == Some(&true)
    }

    /// Reads these examples, and returns those that have a target in each row.
    pub fn examples(
        &self,
        indices: impl IntoIterator<Item = usize>,
    ) -> Result<Vec<Encoded>, Error> {
        let mut examples = Vec::new();
        for index in indices {
            let example = self.example(index)?;
            examples.extend(example.is_usable().then_some(example));
        }
        Ok(examples)
    }

    /// The examples to train on, and up to this share of them for evaluation, each in their order. The
    /// seed and the number of a group's first example decide which it is among.
    pub fn hold_out(self, fraction: f64, seed: u64, unit: HoldOut) -> Result<[Self; 2], Error> {
        let group = |index: usize| match unit {
            HoldOut::Groups => self.groups[index],
            HoldOut::Rows => index as u64,
        };
        let mut groups = HashMap::new();
        for index in 0..self.len() {
            let draw = || (xxh3_64_with_seed(&(index as u64).to_le_bytes(), seed), 0);
            groups.entry(group(index)).or_insert_with(draw).1 += 1;
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_unstable_by_key(|(_, (draw, _))| *draw);
        let smallest = groups.iter().map(|(_, (_, size))| *size).min().unwrap_or(1);
        let mut room = ((fraction * self.len() as f64).round() as usize).max(smallest);
        let mut drawn = HashSet::new();
        for (group, (_, size)) in groups {
            if size <= room {
                room -= size;
                drawn.insert(group);
            }
        }

        let mut spools = [Spool::new(&self.name)?, Spool::new(&self.name)?];
        for index in 0..self.len() {
            let is_held_out = drawn.contains(&group(index));
            spools[usize::from(is_held_out)].push(&self.example(index)?, self.groups[index])?;
        }
        let [kept, held_out] = spools.map(Spool::finish);
        let parts = [kept?, held_out?];
        for (part, purpose) in parts.iter().zip(["training", "evaluation"]) {
            if part.targets == 0 {
                let problem = format!(
                    "{} {fraction} leaves {} of its {} rows for {purpose}, with no token to predict; copies of a row stay together",
                    Setting::EvalFraction,
                    part.len(),
                    self.len()
                );
                return Err(Error::file(&self.name, problem));
            }
        }
        Ok(parts)
    }

    fn example(&self, index: usize) -> Result<Encoded, Error> {
        let start = self.bounds[index];
        let end = self.bounds[index + 1];
        let mut file = &self.file;
        file.seek(SeekFrom::Start(start)).in_file(&self.name)?;
        read_example(file.take(end - start)).in_file(&self.name)
    }
}

/// A dataset that is being written. An example is its number of rows, each row's length, inputs and
/// targets, and the JSON of any data.
pub(super) struct Spool {
    data: Dataset,
    /// Appends to the dataset's file.
    writer: BufWriter<File>,
    hash: Xxh3,
}

impl Spool {
    pub fn new(name: &Path) -> Result<Self, Error> {
        let file = tempfile::tempfile().map_err(|error| no_room(name, error))?;
        let writer = BufWriter::new(file.try_clone().map_err(|error| no_room(name, error))?);
        let data = Dataset {
            name: name.to_owned(),
            file,
            bounds: vec![0],
            targets: 0,
            longest: 0,
            most_rows: 1,
            fingerprint: 0,
            groups: Vec::new(),
            is_target: Vec::new(),
        };
        let hash = Xxh3::new();
        Ok(Self { data, writer, hash })
    }

    pub fn push_record(&mut self, examples: &[Encoded]) -> Result<(), Error> {
        let mut group = Xxh3::new();
        for row in examples.iter().flat_map(|example| &example.rows) {
            group.update(bytemuck::cast_slice(&row.inputs));
            let last_target = row.targets.last().map_or(&[][..], slice::from_ref);
            group.update(bytemuck::cast_slice(last_target));
        }
        let group = group.digest();
        examples.iter().try_for_each(|own| self.push(own, group))
    }

    fn push(&mut self, example: &Encoded, group: u64) -> Result<(), Error> {
        let mut bytes = Vec::new();
        for row in &example.rows {
            let numbers = [row.inputs.len() as i32].into_iter();
            let numbers = numbers.chain(row.inputs.iter().chain(&row.targets).copied());
            bytes.extend(numbers.flat_map(i32::to_le_bytes));
        }
        if !example.data.is_null() {
            bytes.extend(example.data.to_string().into_bytes());
        }
        // Stored runs have this hash, which leaves the number of rows out.
        self.hash.update(&bytes);
        let data = &mut self.data;
        let count = (example.rows.len() as i32).to_le_bytes();
        for part in [&count[..], &bytes] {
            let written = self.writer.write_all(part);
            written.map_err(|error| no_room(&data.name, error))?;
        }
        let end = data.bounds[data.len()] + (count.len() + bytes.len()) as u64;
        data.bounds.push(end);
        data.groups.push(group);

        if example.is_usable() {
            let lengths = example.rows.iter().map(|row| row.inputs.len());
            data.targets += example.target_count();
            data.longest = lengths.fold(data.longest, usize::max);
            data.most_rows = data.most_rows.max(example.rows.len());
            let targets = example.rows.iter().flat_map(|row| &row.targets);
            for id in targets.filter_map(|id| usize::try_from(*id).ok()) {
                let len = data.is_target.len().max(id + 1);
                data.is_target.resize(len, false);
                data.is_target[id] = true;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Dataset, Error> {
        let flushed = self.writer.flush();
        flushed.map_err(|error| no_room(&self.data.name, error))?;
        self.data.fingerprint = self.hash.digest();
        Ok(self.data)
    }
}

fn no_room(name: &Path, error: io::Error) -> Error {
    no_temporary_file(name, "tokens", error)
}

fn read_example(mut bytes: impl Read) -> io::Result<Encoded> {
    let mut numbers = |count: usize| {
        let mut numbers = vec![0i32; count];
        bytes.read_exact(bytemuck::cast_slice_mut(&mut numbers))?;
        io::Result::Ok(Vec::from_iter(numbers.into_iter().map(i32::from_le)))
    };
    let mut rows = Vec::new();
    for _ in 0..numbers(1)?[0] {
        let len = numbers(1)?[0] as usize;
        rows.push(Row {
            inputs: numbers(len)?,
            targets: numbers(len)?,
        });
    }
    let data = match io::read_to_string(bytes)?.as_str() {
        "" => Value::Null,
        text => serde_json::from_str(text)?,
    };
    Ok(Encoded { rows, data })
}
