mod delegates;
mod faults;
mod nf4;
mod reading;
#[cfg(unix)]
mod sharing;
mod weights;

use std::{
    fs, io,
    ops::Range,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use crate::{
    Checkpoint, Draft, Dtype, Error, OptimizerRecord, ParamRecord, Piece, Run, StateRecord,
};

/// Fails the file operation with a given number, and for a kill, all that follow it.
#[derive(Debug, Default)]
pub(crate) struct Fault {
    at: Option<usize>,
    kills: bool,
    operations: AtomicUsize,
}

impl Fault {
    pub fn strike(&self) -> io::Result<()> {
        let number = self.operations.fetch_add(1, SeqCst);
        match self.at {
            Some(at) if number == at || self.kills && number > at => {
                Err(io::ErrorKind::StorageFull.into())
            }
            _ => Ok(()),
        }
    }
}

/// Returns a run on a disk that has such a [`Fault`].
fn faulty_run(folder: &Path, at: usize, kills: bool) -> Run {
    let mut run = Run::new(folder);
    run.disk.fault = Arc::new(Fault {
        at: Some(at),
        kills,
        operations: AtomicUsize::new(0),
    });
    run
}

#[track_caller]
fn assert_fails<T>(result: Result<T, Error>, expected: &str) {
    let error = result.err().expect("it fails").to_string();
    assert!(error.contains(expected), "{error}");
}

fn damage_last_byte(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(file, bytes).unwrap();
}

fn piece(file: &str, rows: Range<usize>, bytes: Result<Vec<u8>, String>) -> Piece {
    Piece {
        file: file.to_owned(),
        rows,
        read: Box::new(|| Ok(Box::new(bytes?))),
    }
}

fn values(shape: &[usize], seed: f32) -> Vec<f32> {
    (0..shape.iter().product())
        .map(|index: usize| seed + index as f32 / 8.0)
        .collect()
}

/// Adds [`values`] in slices of these lengths along `dim`.
fn add(
    draft: &mut Draft,
    key: &str,
    file: &str,
    shape: &[usize],
    dim: usize,
    lens: &[usize],
    seed: f32,
) {
    let inner: usize = shape[dim + 1..].iter().product();
    let mut start = 0;
    let mut pieces = Vec::new();
    for (member, len) in lens.iter().enumerate() {
        let rows = start..start + len;
        start += len;
        let own = values(shape, seed).into_iter().enumerate();
        let own = own.filter(|(index, _)| rows.contains(&(index / inner % shape[dim])));
        let bytes = own.flat_map(|(_, value)| value.to_le_bytes()).collect();
        pieces.push(piece(&format!("{file}-{member}"), rows, Ok(bytes)));
    }
    draft.add_tensor(key, Dtype::F32, shape, dim, pieces);
}

const PARAMS: [(&str, &[usize], usize, &[usize]); 3] = [
    ("rows", &[7, 5], 0, &[3, 2, 2]),
    ("middle", &[3, 13, 2], 1, &[1, 9, 3]),
    ("bias", &[1], 0, &[1]),
];

fn draft(seed: f32) -> Draft {
    let mut draft = Draft::default();
    for (name, shape, dim, lens) in PARAMS {
        add(&mut draft, name, "model", shape, dim, lens, seed);
        let mut param = ParamRecord::new(name, shape.to_vec(), Dtype::F32);
        param.value = Some(name.to_owned());
        draft.manifest.params.push(param);
    }
    draft.manifest.params[0].aliases.push("tied".into());
    add(
        &mut draft,
        "moment",
        "optimizer",
        &[7, 5],
        0,
        &[3, 4],
        -seed,
    );
    let state = StateRecord {
        tensors: [("moment_1".into(), "moment".into())].into(),
        ..Default::default()
    };
    let state = [("rows".into(), state)].into();
    draft.manifest.optimizer = Some(OptimizerRecord {
        kind: "test".into(),
        state,
    });
    draft
}

fn saved(folder: &Path, draft: Draft) -> Checkpoint {
    Checkpoint::open(Run::new(folder).save(1, draft, None).unwrap()).unwrap()
}

/// The seed of an intact [`draft`].
fn seed_of(checkpoint: &Checkpoint) -> f32 {
    assert!(checkpoint.faults().is_empty());
    let seed = f32::from_le_bytes(checkpoint.read("bias").unwrap().1.try_into().unwrap());
    for (name, shape, ..) in PARAMS {
        let bytes = checkpoint.read(name).unwrap().1;
        let want = values(shape, seed);
        assert_eq!(bytes, bytemuck::cast_slice::<f32, u8>(&want), "{name}");
    }
    seed
}
