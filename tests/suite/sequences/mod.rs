//! Random sequences of Burn's calls and ours, beside a plain model of what they should do.

mod failures;

use std::path::Path;

use burn::{
    module::{Lora, ModuleMapper, Param, ParamGroup},
    nn::{Linear, LinearConfig, LinearLayout},
    optim::{SgdConfig, decay::WeightDecayConfig},
    prelude::*,
    tensor::FloatDType::{BF16, F32},
};
use burn_shard::{
    Checkpoint, Checkpoints, FrozenSet, Gradients, Mesh, NamedParams, Optimizer, Part, Placement,
    Policy, Snapshot,
};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use crate::support::*;

/// A call's number, the index of a matrix, and a number that the call uses as it likes.
type Call = (u8, usize, usize);
const CALLS: u8 = 26;

const ROWS: usize = 7;
/// Burn loads a record into a `LinearLayout::Col` weight that has a value only if it is square.
const SHAPE: [usize; 2] = [ROWS; 2];
const ELEMENTS: usize = ROWS * SHAPE[1];
/// The last is tied to the first.
const MATRICES: [&str; 4] = ["tied", "rows.weight", "columns.weight", "twin"];
const LR: f32 = 0.125;
const DECAY: f32 = 0.25;

#[derive(Module, Debug)]
struct Net {
    tied: Param<Tensor<2>>,
    rows: Linear,
    columns: Linear,
    twin: Param<Tensor<2>>,
    /// It stays trainable, so that there is always something to train.
    scale: Param<Tensor<1>>,
}

impl Net {
    fn new(device: &Device) -> Self {
        let layer = || LinearConfig::new(ROWS, SHAPE[1]).with_bias(false);
        let tied = layer().init(device).weight;
        let mut net = Self {
            rows: layer().init(device),
            columns: layer().with_layout(LinearLayout::Col).init(device),
            twin: tied.clone(),
            tied,
            scale: Param::from_tensor(Tensor::ones([1], device)),
        };
        net.tie("tied", "twin").unwrap();
        net
    }

    fn matrices(&self) -> [&Param<Tensor<2>>; 4] {
        [
            &self.tied,
            &self.rows.weight,
            &self.columns.weight,
            &self.twin,
        ]
    }

    /// The gradient of each field is [`slope`].
    fn loss(&self) -> Tensor<1> {
        let scale = self.scale.val().cast(F32);
        let term = |(field, matrix): (usize, &Param<Tensor<2>>)| {
            let slope = TensorData::new(slope(field), SHAPE);
            (matrix.val().cast(F32) * Tensor::from_data(slope, &scale.device())).sum()
        };
        let terms = self.matrices().into_iter().enumerate().map(term);
        terms.fold(scale.clone(), Tensor::add)
    }
}

/// Eighths, which bf16 holds exactly.
fn slope(seed: usize) -> Vec<f32> {
    let eighth = |index| (hash(seed, index) % 9) as f32 / 8.0 - 0.5;
    (0..ELEMENTS).map(eighth).collect()
}

/// What a matrix should be.
#[derive(Clone)]
struct Expected {
    values: Vec<f32>,
    /// Burn's flag, which leaves the mask as it is.
    is_frozen: bool,
    mask: Vec<bool>,
}

impl Expected {
    fn frozen(&self) -> Vec<bool> {
        self.mask.iter().map(|set| *set || self.is_frozen).collect()
    }

    fn set_frozen(&mut self, frozen: Vec<bool>) {
        self.is_frozen = !frozen.contains(&false);
        self.mask = frozen.iter().map(|set| *set && !self.is_frozen).collect();
    }

    fn add(&mut self, terms: impl IntoIterator<Item = f32>) {
        let pairs = self.values.iter_mut().zip(terms);
        pairs.for_each(|(value, term)| *value += term);
    }
}

#[derive(Clone)]
struct Trial {
    net: Net,
    expected: [Expected; 3],
    device: Device,
}

impl Trial {
    fn new(device: &Device) -> Self {
        let mut net = Net::new(device);
        let expected = std::array::from_fn(|index| {
            let values = slope(10 + index);
            let data = TensorData::new(values.clone(), SHAPE);
            net.write_param(MATRICES[index], data).unwrap();
            Expected {
                values,
                is_frozen: false,
                mask: vec![false; ELEMENTS],
            }
        });
        Self {
            net,
            expected,
            device: device.clone(),
        }
    }

    /// `path` must outlive the result: Burn reads a file only when its values are used.
    fn call(self, (call, field, n): Call, devices: &[Device], path: &Path) -> Self {
        let Self {
            mut net,
            mut expected,
            mut device,
        } = self;
        let (name, own) = (MATRICES[field], &mut expected[field % 3]);
        // Burn's own calls go by field, so they get both of a tie.
        let group = ParamGroup::from_ids(vec![net.matrices()[field].id]);
        let rows = n % ROWS..ROWS.min(n % ROWS + 1 + n / ROWS % ROWS);
        let elements = rows.start * SHAPE[1]..rows.end * SHAPE[1];
        let part = Part::of(name).slice(0, rows.clone());
        let (elsewhere, yes) = (&devices[n % devices.len()], n % 2 == 0);
        match call {
            0 => {
                let values = &slope(n)[elements.clone()];
                own.values[elements].copy_from_slice(values);
                let data = TensorData::new(values.to_vec(), [rows.len(), SHAPE[1]]);
                net.write_param(part, data).unwrap();
            }
            1 => {
                own.values[elements].iter_mut().for_each(|v| *v = -*v);
                net.edit_param(part, Tensor::<2>::neg).unwrap();
            }
            2..=5 => {
                let mut frozen = own.frozen();
                frozen[elements].fill(call != 5);
                own.set_frozen(frozen);
                match call {
                    5 => net.unfreeze_part(part).unwrap(),
                    _ => net.freeze_part(part).unwrap(),
                }
            }
            6 => {
                own.set_frozen(vec![yes; ELEMENTS]);
                match yes {
                    true => net.freeze_matching(ParamGroup::from_path(name)).unwrap(),
                    false => net.unfreeze_matching(ParamGroup::from_path(name)).unwrap(),
                }
            }
            7 => (own.is_frozen, net) = (true, net.freeze_group(group)),
            8 => (own.is_frozen, net) = (false, net.unfreeze_group(group)),
            9 => (own.is_frozen, net) = (yes, net.set_require_grad_group(group, !yes)),
            10 | 11 => {
                let values = expected.iter_mut().flat_map(|matrix| &mut matrix.values);
                values.for_each(|value| *value /= 2.0);
                if call == 10 {
                    net = net.map(&mut Halve);
                } else {
                    net.tied = Halve.map_float(net.tied);
                    net.rows.weight = Halve.map_float(net.rows.weight);
                    net.columns.weight = Halve.map_float(net.columns.weight);
                    net.twin = Halve.map_float(net.twin);
                }
            }
            12 => net = net.valid().train(),
            13 => net = net.materialize(),
            14 => (net, device) = (net.fork(elsewhere), elsewhere.clone()),
            15 | 16 => {
                if call == 16 {
                    net = net.to_device(elsewhere);
                }
                device = elsewhere.clone();
                net.move_to(&device).unwrap();
            }
            17 => {
                let policy = if yes { Policy::Whole } else { Policy::Stored };
                net.set_policy(group, policy).unwrap();
            }
            18 => net = net.clone().load_record(net.into_record()),
            19 => {
                let file = path.with_extension("bpk");
                net.clone().save_file(&file).unwrap();
                net = net.load_file(&file);
            }
            20 => {
                let saved = Checkpoints::new(path).write(1, Snapshot::of(&net).unwrap());
                let checkpoint = Checkpoint::open(saved.unwrap()).unwrap();
                (net, device) = (Net::new(elsewhere), elsewhere.clone());
                let checkpoint = checkpoint.with_frozen_set(FrozenSet::AsSaved);
                checkpoint.load_weights(&mut net).unwrap();
                for matrix in &mut expected {
                    matrix.set_frozen(matrix.frozen());
                }
            }
            21 => {
                let name = MATRICES[1 + field % 2];
                let group = ParamGroup::from_path(name);
                net.unfreeze_matching(group.clone()).unwrap();
                net = net.apply_lora(Lora::new(1, 0.5).set_param_group(group));
                let factor = |last| format!("{name}.lora.{last}");
                net.write_param(factor("a").as_str(), [[1.0]; ROWS])
                    .unwrap();
                net.write_param(factor("b").as_str(), [[0.25; SHAPE[1]]])
                    .unwrap();
                net = net.materialize().unfreeze();
                expected[1 + field % 2].mask.fill(false);
                expected[1 + field % 2].add([0.125; ELEMENTS]);
                expected.iter_mut().for_each(|own| own.is_frozen = false);
            }
            22 if own.frozen().contains(&false) => {
                let delta = TensorData::new(slope(n), SHAPE);
                drop(net.perturb([(name, delta)]).unwrap());
            }
            _ => {
                let loss = match n % 3 {
                    0 => net.loss(),
                    1 => net.in_precision(BF16).unwrap().loss(),
                    _ => net.on_device(&devices[field]).unwrap().loss(),
                };
                return Self {
                    net,
                    expected,
                    device,
                }
                .step(loss);
            }
        }
        Self {
            net,
            expected,
            device,
        }
    }

    fn step(mut self, loss: Tensor<1>) -> Self {
        let sgd = SgdConfig::new().with_weight_decay(Some(WeightDecayConfig::new(DECAY)));
        let grads = Gradients::of(&self.net, loss.backward());
        let stepped = Optimizer::new(sgd.build()).step(LR.into(), self.net, grads);
        self.net = stepped.unwrap();
        for (index, matrix) in self.expected.iter_mut().enumerate() {
            let (own, twin, frozen) = (slope(index), slope(3), matrix.frozen());
            let change = |i: usize| match frozen[i] {
                true => 0.0,
                false => {
                    -LR * (own[i] + twin[i] * f32::from(index == 0) + DECAY * matrix.values[i])
                }
            };
            matrix.add((0..ELEMENTS).map(change).collect::<Vec<_>>());
        }
        for row in self.net.param_table().unwrap().iter() {
            assert_ne!(row.placement, Some(Placement::Deferred), "{}", row.name);
        }
        self
    }

    fn check(&self) {
        let table = self.net.param_table().unwrap();
        assert_eq!(table[0].aliases, ["twin"]);
        for (field, matrix) in self.net.matrices().into_iter().enumerate() {
            let (name, expected) = (MATRICES[field], &self.expected[field % 3]);
            let want = TensorData::new(expected.values.clone(), SHAPE);
            assert_close(&matrix.val().into_data(), &want, 1e-6, name);
            assert_close(&self.net.read_param(name).unwrap(), &want, 1e-6, name);
            let frozen = expected.frozen().into_iter().filter(|set| *set).count();
            let row = table.get(name).unwrap();
            assert_eq!((row.frozen_elements, &row.device), (frozen, &self.device));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        max_shrink_iters: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_sequence_of_calls_loses_no_value_mask_or_tie(
        start in 0..4usize,
        calls in vec((0..CALLS, 0..4usize, 0..1000usize), 1..12),
    ) {
        let meshes = [Mesh::cpu(1).unwrap(), offloading(3), Mesh::cpu(4).unwrap()];
        let devices = meshes.iter().map(|mesh| mesh.device().autodiff());
        let devices: Vec<_> = devices.chain([plain()]).collect();
        let mut trials = vec![Trial::new(&devices[start])];
        let folder = tempfile::tempdir().unwrap();
        for (index, call) in calls.into_iter().enumerate() {
            let path = folder.path().join(index.to_string());
            trials.push(trials[index].clone().call(call, &devices, &path));
        }
        // Each is a clone, which later calls must have left alone. A step shows what is frozen.
        for trial in trials {
            trial.check();
            let loss = trial.net.loss();
            trial.step(loss).check();
        }
    }
}
