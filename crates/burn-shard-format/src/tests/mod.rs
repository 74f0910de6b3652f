mod delegates;
mod faults;
mod nf4;
mod reading;
#[cfg(unix)]
mod sharing;
mod weights;

use std::{
    io,
    path::Path,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use crate::{Checkpoint, Draft, Dtype, OptimizerRecord, ParamRecord, Piece, Run, StateRecord};

/// Fails the file operation with a given number, and for a kill, all that follow it.
#[derive(Default)]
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
    let piece = |(member, len): (usize, &usize)| {
        let rows = start..start + len;
        start += len;
        let own = values(shape, seed).into_iter().enumerate();
        let own = own.filter(|(index, _)| rows.contains(&(index / inner % shape[dim])));
        let bytes: Vec<u8> = own.flat_map(|(_, value)| value.to_le_bytes()).collect();
        Piece {
            file: format!("{file}-{member}"),
            rows,
            read: Box::new(|| Ok(Box::new(bytes))),
        }
    };
    draft.add_tensor(
        key,
        Dtype::F32,
        shape,
        dim,
        lens.iter().enumerate().map(piece).collect(),
    );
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
        assert_eq!(
            bytes,
            bytemuck::cast_slice::<f32, u8>(&values(shape, seed)),
            "{name}"
        );
    }
    seed
}
