//! `freeze_as` on Burn's own layers, against ordinary weights that were rounded by the definition.

mod lifetime;

use std::path::PathBuf;

use burn::{
    module::{Lora, ParamGroup},
    nn::{
        Embedding, EmbeddingConfig, Linear, LinearConfig, LinearLayout,
        conv::{Conv2d, Conv2dConfig},
    },
    prelude::*,
    tensor::{DType, FloatDType, bf16, f16},
};
use burn_shard::{
    Checkpoint, Checkpoints, Consolidation, Ema, Error, Fill, Gradients, Mesh, NamedParams,
    Optimizer, ParamData, Part, Policy, Snapshot, Storage, WeightFiles, download, ops,
};
use burn_shard_format::nf4::LEVELS;
use tempfile::TempDir;

use crate::support::*;

const MATRICES: [&str; 4] = ["table.weight", "conv.weight", "row.weight", "col.weight"];

/// No weight is a whole number of NF4's blocks.
#[derive(Module, Debug)]
struct Net {
    table: Embedding,
    conv: Conv2d,
    row: Linear,
    col: Linear,
}

type Layer = fn(Tensor<3>, &Linear) -> Tensor<3>;
const UNCHANGED: Layer = |x, layer| layer.forward(x);

impl Net {
    fn new(device: &Device) -> Self {
        Self {
            table: EmbeddingConfig::new(23, 13).init(device),
            conv: Conv2dConfig::new([5, 11], [3, 3]).init(device),
            row: LinearConfig::new(11, 70).init(device),
            col: LinearConfig::new(70, 17)
                .with_layout(LinearLayout::Col)
                .init(device),
        }
    }

    fn forward(&self, site: &Site, layer: Layer) -> Tensor<3> {
        let x = self
            .table
            .forward(site.split(indices([5, 20], 23, 0, &site.device)));
        let x = self
            .conv
            .forward(x.reshape([5, 5, 4, 13]))
            .reshape([5, 22, 11]);
        layer(layer(x, &self.row).tanh(), &self.col)
    }

    /// The output and every gradient.
    fn pass(&self, site: &Site, layer: Layer) -> Named {
        let output = self.forward(site, layer);
        let grads = output.clone().square().mean().backward();
        let mut results = gradients(self, &Gradients::of(self, grads));
        results.insert("output".into(), download(&output).unwrap());
        results
    }

    fn step(self, site: &Site, optimizer: &mut Optimizer) -> Self {
        let loss = self.forward(site, ops::linear).square().mean();
        let grads = Gradients::of(&self, loss.backward());
        optimizer.step(0.05, self, grads).unwrap()
    }

    fn frozen_as(mut self, storage: Storage) -> Self {
        self.freeze_as(ParamGroup::all(), storage).unwrap();
        self
    }

    /// With factors that are the same on any device, and not zero.
    fn adapted(self) -> Self {
        seeded(self.apply_lora(Lora::new(2, 3.0)))
    }

    fn storages(&self) -> [Option<Storage>; 4] {
        let table = self.param_table().unwrap();
        MATRICES.map(|name| table.get(name).unwrap().storage)
    }
}

struct Files(TempDir);

impl Files {
    fn of(net: Net) -> Self {
        let files = Self(tempfile::tempdir().unwrap());
        net.save_file(files.path()).unwrap();
        files
    }

    fn new() -> Self {
        let net = Net::new(&plain());
        weights(&net);
        Self::of(seeded(net))
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("net.bpk")
    }

    fn load(&self, mut net: Net) -> Net {
        WeightFiles::open(self.path())
            .unwrap()
            .load(&mut net)
            .unwrap();
        net
    }

    /// Ordinary weights with the values that a storage gives.
    fn rounded(&self, storage: Storage) -> Net {
        let mut net = self.load(Net::new(&plain()));
        for name in MATRICES {
            let data = net.read_param(name).unwrap();
            let mut values = floats(&data);
            let mut order = Vec::from_iter(0..values.len());
            if ["row.weight", "col.weight"].contains(&name) {
                order.sort_by_key(|index| index % data.shape()[1]);
            }
            for block in order.chunks(64) {
                let largest = block.iter().map(|at| values[*at].abs()).fold(0.0, f32::max);
                for at in block {
                    values[*at] = round(values[*at], largest, storage);
                }
            }
            net.write_param(name, TensorData::new(values, data.shape().clone()))
                .unwrap();
        }
        net.no_grad()
    }
}

fn round(value: f32, largest: f32, storage: Storage) -> f32 {
    let distance = |level: &f32| (level - value / largest).abs();
    let nearest = LEVELS
        .into_iter()
        .min_by(|a, b| distance(a).total_cmp(&distance(b)));
    match storage {
        Storage::Bf16 => bf16::from_f32(value).to_f32(),
        Storage::F16 => f16::from_f32(value).to_f32(),
        _ => nearest.unwrap() * largest,
    }
}

fn mesh_bytes(site: &Site) -> u64 {
    held(site.mesh.as_ref().unwrap()).iter().sum()
}

#[test]
fn unchanged_layers_and_the_linear_op_compute_with_the_rounded_weights() {
    let files = Files::new();
    let orders: [fn(&Files, Net, Storage) -> Net; 4] = [
        |files, net, storage| files.load(net.frozen_as(storage)).adapted(),
        |files, net, storage| files.load(net).adapted().frozen_as(storage),
        |files, net, storage| files.load(net).frozen_as(storage).adapted(),
        |files, net, storage| {
            let mut net = net.frozen_as(storage).adapted();
            WeightFiles::open(files.path())
                .unwrap()
                .load_partial(&mut net)
                .unwrap();
            net
        },
    ];
    let sites = [
        Site::plain(),
        Site::mesh(3, Policy::Stored),
        Site::on(offloading(4), Policy::Whole),
    ];
    for storage in [Storage::Bf16, Storage::F16, Storage::Nf4] {
        let rounded = files.rounded(storage).adapted();
        let want = rounded.pass(&sites[0], UNCHANGED);
        for site in &sites {
            for order in orders {
                let net = site.put(order(&files, Net::new(&site.device), storage));
                assert_eq!(net.storages(), [Some(storage); 4]);
                assert_eq!(net.num_params(), rounded.num_params());
                assert_eq!(weights(&net), weights(&rounded));
                for layer in [UNCHANGED, ops::linear] {
                    assert_all_close(&net.pass(site, layer), &want, 2e-5);
                }
            }
        }
    }
}

#[test]
fn a_mesh_holds_no_expanded_weight_between_ops() {
    for (storage, bits) in [(Storage::Nf4, 4.5), (Storage::Bf16, 16.0)] {
        let site = Site::mesh(3, Policy::Stored);
        let config = LinearConfig::new(192, 128).with_bias(false);
        let mut layer = config.init(&site.device);
        layer.freeze_as(ParamGroup::all(), storage).unwrap();
        let mut layer = site.mesh.as_ref().unwrap().shard(layer).unwrap();
        let packed = (192.0 * 128.0 * bits / 8.0) as u64;
        assert_eq!(mesh_bytes(&site), packed);
        assert_eq!(
            layer.param_table().unwrap()[0]
                .member_bytes
                .iter()
                .sum::<u64>(),
            packed
        );

        let x = site
            .split(noise([3, 2, 192], 0, &site.device))
            .require_grad();
        let in_bf16 = layer.in_precision(FloatDType::BF16).unwrap();
        let loss = layer.forward(x.clone()).sum()
            + in_bf16
                .forward(x.clone().cast(DType::BF16))
                .cast(DType::F32)
                .sum();
        download(&loss).unwrap();
        assert!(mesh_bytes(&site) < packed + 12_000, "{}", mesh_bytes(&site));
        assert!(x.grad(&loss.backward()).is_some());
        drop((in_bf16, loss, x));

        layer.set_policy(ParamGroup::all(), Policy::Whole).unwrap();
        assert_eq!(mesh_bytes(&site), 3 * packed);
        layer.unfreeze_matching(ParamGroup::all()).unwrap();
        assert_eq!(mesh_bytes(&site), 3 * 192 * 128 * 4);
    }
}

#[test]
fn it_moves_resumes_and_consolidates() {
    let files = Files::new();
    let sites = [
        Site::mesh(3, Policy::Stored),
        Site::plain(),
        Site::mesh(4, Policy::Stored),
    ];
    for storage in [Storage::Bf16, Storage::Nf4] {
        let mut want = files.rounded(storage).adapted();
        let mut net = files
            .load(Net::new(&sites[0].device).frozen_as(storage))
            .adapted();
        let mut optimizers = [adamw(), adamw()];
        for site in &sites {
            net.move_to(&site.device).unwrap();
            net = net.step(site, &mut optimizers[0]);
            want = want.step(&sites[1], &mut optimizers[1]);
            assert_eq!(net.storages(), [Some(storage); 4]);
        }
        assert_all_close(&weights(&net), &weights(&want), 1e-4);

        net.edit_param("table.weight", |old: Tensor<2>| old + 1e-4)
            .unwrap();
        let run = tempfile::tempdir().unwrap();
        let snapshot = Snapshot::of(&net).unwrap().with_optimizer(&optimizers[0]);
        Checkpoints::new(run.path())
            .write(3, snapshot.unwrap())
            .unwrap();
        let checkpoint = Checkpoint::open(run.path()).unwrap();
        let mut resumed = Net::new(&sites[0].device).frozen_as(storage).adapted();
        checkpoint.load(&mut resumed, &mut adamw()).unwrap();
        assert_eq!(weights(&resumed), weights(&net));
        assert_eq!(
            resumed.storages(),
            [None, Some(storage), Some(storage), Some(storage)]
        );
        if storage.is_nf4() {
            let mut wide = Net::new(&plain()).adapted();
            assert_says(checkpoint.load_weights(&mut wide), "call `freeze_as`");
        }

        let out = run.path().join("out");
        checkpoint.consolidate(&out, Consolidation::new()).unwrap();
        let mut loaded = Net::new(&plain()).adapted();
        WeightFiles::open(out).unwrap().load(&mut loaded).unwrap();
        assert_eq!(weights(&loaded), weights(&net));
    }
}

#[test]
fn every_call_sees_numbers_and_a_new_value_is_an_ordinary_weight() {
    let files = Files::new();
    type Change = fn(Net) -> Net;
    let changes: [Change; 7] = [
        |net| net.map(&mut Halve),
        |net| net.adapted().materialize(),
        |net| net.unfreeze(),
        |net| Files::of(net).load(Net::new(&plain())).no_grad(),
        |mut net| {
            net.unfreeze_matching(ParamGroup::all()).unwrap();
            net
        },
        |mut net| {
            net.write_param(Part::of("col.weight").slice(0, 3..4), [[0.123f32; 17]])
                .unwrap();
            net
        },
        |mut net| {
            net.resize_param("table.weight", 0, 25, Fill::Mean).unwrap();
            net
        },
    ];
    let sites = [Site::plain(), Site::mesh(3, Policy::Stored)];
    for storage in [Storage::Bf16, Storage::Nf4] {
        for site in &sites {
            let net = files.load(Net::new(&site.device).frozen_as(storage));
            let rounded = files.rounded(storage);
            for name in MATRICES {
                assert_eq!(
                    net.read_param(name).unwrap(),
                    rounded.read_param(name).unwrap()
                );
            }
            let mut ema = Ema::new(&net).unwrap();
            ema.update(0.5, &net).unwrap();
            assert_eq!(weights(ema.module()), weights(&rounded));
            assert_eq!(ema.module().storages(), [Some(storage); 4]);

            for change in changes {
                let mut got = change(net.clone());
                got.move_to(&site.device).unwrap();
                let want = change(rounded.clone());
                assert_all_close(&weights(&got), &weights(&want), 1e-6);
                let [got, want] = [
                    got.forward(site, ops::linear),
                    want.forward(&sites[0], UNCHANGED),
                ];
                assert_close(
                    &download(&got).unwrap(),
                    &download(&want).unwrap(),
                    2e-5,
                    "output",
                );
            }

            let mut trained = net.unfreeze().step(site, &mut adamw());
            let want = rounded.unfreeze().step(&sites[0], &mut adamw());
            assert_all_close(&weights(&trained), &weights(&want), 1e-4);
            if let Some(mesh) = &site.mesh {
                assert_none_whole(mesh, &trained, None);
            }
            trained.freeze_as(regex("row"), storage).unwrap();
            let delta = TensorData::zeros::<f32, _>([11, 70]);
            assert_says(trained.perturb([("row.weight", delta)]), "frozen");
        }
    }
}

#[test]
fn a_recomputed_block_under_autocast_multiplies_by_the_packed_weights() {
    let files = Files::new();
    let mesh = Mesh::cpu(3).unwrap().with_autocast(FloatDType::BF16);
    let site = Site::on(mesh.unwrap(), Policy::Stored);
    for storage in [Storage::F16, Storage::Bf16, Storage::Nf4] {
        let mut net = files
            .load(Net::new(&site.device).frozen_as(storage))
            .adapted();
        let mut rounded = files.rounded(storage).adapted();
        let want = rounded.pass(&Site::plain(), UNCHANGED);
        let recomputed: Layer =
            |x, layer| ops::recompute(layer, x, |layer, x| ops::linear(x, layer));
        let expansions = |layer| {
            let count = || {
                site.mesh
                    .as_ref()
                    .unwrap()
                    .report()
                    .unwrap()
                    .calls
                    .get("Nf4Expansion")
                    .copied()
            };
            let before = count().unwrap_or(0);
            assert_all_close(&net.pass(&site, layer), &want, 3e-2);
            count().unwrap_or(0) - before
        };
        // The table and the convolution are not linear layers.
        assert!(expansions(recomputed) <= 3);
        assert_eq!(expansions(UNCHANGED) > 3, storage.is_nf4());

        for net in [&mut net, &mut rounded] {
            net.edit_param("row.weight", |old: Tensor<2>| old + 1e-6)
                .unwrap();
        }
        assert_eq!(
            net.read_param("row.weight").unwrap(),
            rounded.read_param("row.weight").unwrap()
        );
    }
}

#[test]
fn tied_weights_stay_one_weight() {
    let site = Site::mesh(3, Policy::Stored);
    let mut layers = [(); 2].map(|()| LinearConfig::new(9, 20).init(&site.device));
    layers.tie("0.weight", "1.weight").unwrap();
    layers.freeze_as(regex("weight"), Storage::Nf4).unwrap();
    let first = download(&layers[0].weight.val()).unwrap();
    let table = layers.param_table().unwrap();
    assert_eq!(download(&layers[1].weight.val()).unwrap(), first);
    assert_eq!(table[0].aliases, ["1.weight"]);
    assert_eq!(table[0].member_bytes, [36; 3]);
    assert_says(
        layers.read_param(Part::of("0.weight").shard(1)),
        "it is held in NF4",
    );
}

#[test]
fn a_load_that_overflows_f16_changes_nothing() {
    let mut large = Files::new().load(Net::new(&plain()));
    large
        .edit_param("col.weight", |old: Tensor<2>| old + 7e4)
        .unwrap();
    let run = tempfile::tempdir().unwrap();
    Checkpoints::new(run.path())
        .write(1, Snapshot::of(&large).unwrap())
        .unwrap();
    let files = Files::of(large);

    let mut net = Net::new(&plain()).frozen_as(Storage::F16);
    assert_says(
        WeightFiles::open(files.path()).unwrap().load(&mut net),
        "F16 cannot hold",
    );
    assert_says(
        Checkpoint::open(run.path()).unwrap().load_weights(&mut net),
        "F16 cannot hold",
    );
    assert!(!net.table.weight.is_initialized());
}

#[test]
fn what_cannot_be_held_is_refused() {
    let mut layer = LinearConfig::new(2, 3).init(&plain());
    assert_says(
        layer.freeze_as(regex("bias"), Storage::Bf16),
        "it is a vector",
    );
    let large = TensorData::from([[7e4f32; 3]; 2]);
    let mut lazy = LinearConfig::new(2, 3).init(&plain());
    lazy.freeze_as(regex("weight"), Storage::F16).unwrap();
    let load = |layer: &mut Linear, data: &TensorData| {
        layer.load_params(|name| {
            Ok::<_, Error>((name == "weight").then(|| ParamData::from(data.clone())))
        })
    };
    assert_says(load(&mut lazy, &large), "F16 cannot hold");
    assert_says(
        load(&mut lazy, &TensorData::from([[1f32; 2]; 3])),
        "the shape [3, 2], not [2, 3]",
    );

    load(&mut layer, &large).unwrap();
    assert_says(
        layer.freeze_as(ParamGroup::all(), Storage::F16),
        "F16 cannot hold",
    );
    assert_eq!(layer.param_table().unwrap()[0].frozen_elements, 0);
    let mut half = layer.clone().map(&mut Cast(FloatDType::BF16));
    assert_says(
        half.freeze_as(ParamGroup::all(), Storage::Nf4),
        "it is BF16",
    );
    layer.weight = layer.weight.save_mapper(|weight| weight * 2.0);
    assert_says(
        layer.freeze_as(ParamGroup::all(), Storage::Bf16),
        "its save mapper",
    );
    let mut conv = Conv2dConfig::new([2, 3], [3, 3]).init(&Mesh::cpu(2).unwrap().device());
    assert_says(
        conv.freeze_as(ParamGroup::all(), Storage::Nf4Columns),
        "only a matrix",
    );
}
