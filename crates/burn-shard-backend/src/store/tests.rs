//! Faults of the spill file, under a model that trains on three members.

use std::{
    collections::BTreeMap,
    io,
    ops::Range,
    path::{Path, PathBuf},
};

use burn_backend::{TensorData, ops::FloatTensorOps};
use burn_flex::Flex;
use burn_ir::OperationIr;
use burn_router::RouterClient;
use burn_shard_kernels::{AdamW, Kernel};
use parking_lot::Mutex;
use tempfile::{TempDir, tempdir};

use super::Offload;
use crate::{Control, Group, Sharded, ShardedTensor, error::Error, layout::Target};

type Backend = Sharded<Flex>;
type Tensor = ShardedTensor<Flex>;

/// The first has shards of three chunks, and is updated in its file. The second is brought.
const SHAPES: [[usize; 2]; 2] = [[70, 101], [101, 11]];
const STEPS: usize = 2;

static DISKS: Mutex<BTreeMap<PathBuf, Disk>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Disk {
    /// The writes and reads so far.
    calls: usize,
    failing: Range<usize>,
    is_full: bool,
}

/// Every write and read of a spill file calls this first.
pub(super) fn strike(folder: &Path, action: &str) -> io::Result<()> {
    let mut disks = DISKS.lock();
    let disk = disks.entry(folder.to_owned()).or_default();
    disk.calls += 1;
    match disk.failing.contains(&(disk.calls - 1)) || disk.is_full && action == "writing" {
        true => Err(io::Error::other("the injected fault")),
        false => Ok(()),
    }
}

/// Each layer's weight and moments.
type State = Vec<[Tensor; 3]>;

struct Trainer {
    group: Group<Flex>,
    folder: TempDir,
}

impl Trainer {
    fn resident() -> Self {
        Self {
            group: Group::new(vec![Default::default(); 3]),
            folder: tempdir().unwrap(),
        }
    }

    fn offloading(limit: Option<u64>) -> Self {
        let trainer = Self::resident();
        let client = trainer.group.client();
        let folder = trainer.folder.path();
        client.set_offload(Offload::Folder(folder.into())).unwrap();
        limit.inspect(|limit| client.set_memory_limit(*limit).unwrap());
        trainer
    }

    fn with_disk<R>(&self, access: impl FnOnce(&mut Disk) -> R) -> R {
        access(DISKS.lock().entry(self.folder.path().into()).or_default())
    }

    fn tensor(&self, shape: [usize; 2], scale: f32, target: Target) -> Result<Tensor, Error> {
        let values = (0..shape[0] * shape[1]).map(|index| scale * (index as f32).sin());
        let client = self.group.client();
        let tensor = client.register_tensor_data(TensorData::new(values.collect(), shape));
        client.place(tensor.id(), target).map(|()| tensor)
    }

    fn initial(&self) -> State {
        let weight = |shape, scale| self.tensor(shape, scale, Target::Weight).unwrap();
        let layer = |shape| [0.1, 0.0, 0.0].map(|scale| weight(shape, scale));
        SHAPES.map(layer).into()
    }

    /// Those of the squares of a product of the two weights.
    fn gradients(&self, state: &State, time: usize) -> Result<[Tensor; 2], Error> {
        let product = Backend::float_matmul;
        let flip = Backend::float_transpose;
        let [first, second] = [0, 1].map(|layer| state[layer][0].clone());
        let x = self.tensor([5, SHAPES[0][0]], time as f32, Target::Batch)?;
        let hidden = product(x.clone(), first);
        let y = product(hidden.clone(), second.clone());
        Ok([
            product(flip(x), product(y.clone(), flip(second))),
            product(flip(hidden), y),
        ])
    }

    fn update(&self, state: State, grads: [Tensor; 2], time: usize) -> State {
        let kernel = Kernel::AdamW(AdamW {
            lr: 0.01,
            beta_1: 0.9,
            beta_2: 0.999,
            epsilon: 1e-8,
            weight_decay: 0.1,
            grad_scale: 1.0,
            time: time as _,
        });
        let client = self.group.client();
        let update = |([weight, first, second], grad): ([Tensor; 3], Tensor)| {
            let inputs = [weight, grad, first, second].map(Tensor::into_ir);
            let op = kernel.to_ir(&inputs, || client.create_empty_handle());
            let mut outputs = client.register(OperationIr::Custom(op)).into_iter();
            [(); 3].map(|()| outputs.next().unwrap())
        };
        state.into_iter().zip(grads).map(update).collect()
    }

    fn step(&self, state: State, time: usize) -> Result<State, Error> {
        let grads = self.gradients(&state, time)?;
        Ok(self.update(state, grads, time))
    }

    fn train(&self, state: State) -> Result<State, Error> {
        (1..=STEPS).try_fold(state, |state, time| self.step(state, time))
    }

    fn read(&self, state: &State) -> Result<Vec<TensorData>, Error> {
        let tensors = state.iter().flatten().cloned();
        let client = self.group.client();
        tensors.map(|t| client.read(&t.into_ir())).collect()
    }

    /// Whether it reports the fault, with its folder.
    fn reports_fault(&self) -> bool {
        let error = self.group.client().sync().err().map(|e| e.to_string());
        error.inspect(|error| self.assert_is_fault(error)).is_some()
    }

    fn assert_is_fault(&self, error: &str) {
        let folder = self.folder.path().to_str().unwrap();
        let is_named = error.contains("the injected fault") && error.contains(folder);
        assert!(is_named, "{error}");
    }
}

/// With all state in the file, and with about half of it.
const LIMITS: [Option<u64>; 2] = [None, Some(240 << 10)];

fn resident_result() -> Vec<TensorData> {
    let trainer = Trainer::resident();
    let state = trainer.train(trainer.initial()).unwrap();
    trainer.read(&state).unwrap()
}

#[test]
fn a_fault_at_each_call_is_reported_once_and_changes_no_bit() {
    let want = resident_result();
    for limit in LIMITS {
        for call in 0.. {
            let trainer = Trainer::offloading(limit);
            trainer.with_disk(|disk| disk.failing = call..call + 1);
            let state = trainer.train(trainer.initial()).unwrap();
            let is_reported = trainer.reports_fault();
            let has_struck = trainer.with_disk(|disk| {
                disk.failing = 0..0;
                disk.calls > call
            });
            assert_eq!(is_reported, has_struck, "call {call}");
            assert!(!trainer.reports_fault());
            assert!(trainer.read(&state).unwrap() == want, "call {call}");
            if !has_struck {
                assert!(call > 50, "only {call} calls");
                break;
            }
        }
    }
}

#[test]
fn a_disk_that_fails_from_any_call_on_spares_what_was_kept() {
    let want = resident_result();
    for limit in LIMITS {
        for call in 0.. {
            let trainer = Trainer::offloading(limit);
            let kept = trainer.initial();
            assert!(!trainer.reports_fault());
            let first = trainer.with_disk(|disk| {
                disk.failing = disk.calls + call..usize::MAX;
                disk.failing.start
            });
            let state = trainer.train(kept.clone());
            let is_reported = trainer.reports_fault();
            match state.and_then(|state| trainer.read(&state)) {
                Ok(got) => assert!(got == want, "call {call}"),
                Err(error) => trainer.assert_is_fault(&error.to_string()),
            }

            let has_struck = trainer.with_disk(|disk| {
                disk.failing = 0..0;
                disk.calls > first
            });
            trainer.reports_fault();
            let again = trainer.read(&trainer.train(kept).unwrap());
            assert!(again.unwrap() == want, "call {call}");
            if !has_struck {
                assert!(!is_reported && call > 50, "only {call} calls");
                break;
            }
        }
    }
}

#[test]
fn updates_that_have_begun_outlast_a_full_disk() {
    let resident = Trainer::resident();
    let want = resident.read(&resident.step(resident.initial(), 1).unwrap());
    for limit in LIMITS {
        let trainer = Trainer::offloading(limit);
        let state = trainer.initial();
        let client = trainer.group.client();
        let grads = trainer.gradients(&state, 1).unwrap();
        client.sync().unwrap();
        client.begin_updates(Vec::new()).unwrap();
        trainer.with_disk(|disk| disk.is_full = true);
        // Nothing is written over, so a few of these pass any limit.
        let update = |_| trainer.update(state.clone(), grads.clone(), 1);
        let updated: Vec<_> = (0..20).map(update).collect();
        client.end_updates();
        assert!(trainer.reports_fault(), "{limit:?}");

        trainer.with_disk(|disk| disk.is_full = false);
        trainer.reports_fault();
        for updated in updated {
            let got = trainer.read(&updated).unwrap();
            assert!(got == *want.as_ref().unwrap(), "{limit:?}");
        }
    }
}
