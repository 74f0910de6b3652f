//! When a weight leaves its storage, and what memory it takes until then.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use burn::{
    backend::{BackendTensor, DispatchKindConversion, DispatchTensor, Flex},
    module::{Param, QLora, Quantizer},
    tensor::{
        Bytes,
        quantization::{Calibration, QuantScheme},
    },
};
use burn_shard::ops::Weight;

use super::*;

fn frozen<M: Module>(mut module: M, storage: Storage) -> M {
    module.freeze_as(ParamGroup::all(), storage).unwrap();
    module
}

fn load_weight(layer: &mut Linear, data: &TensorData) -> Result<(), Error> {
    layer.load_params(|name| Ok((name == "weight").then(|| data.clone().into())))
}

/// The memory of a weight on the plain CPU device.
fn memory(weight: &Param<Tensor<2>>) -> Arc<Bytes> {
    let tensor = weight.base().without_autodiff().into_dispatch();
    match <DispatchTensor as DispatchKindConversion<Flex>>::try_into_backend(tensor) {
        Ok(BackendTensor::Float(tensor)) => tensor.data_arc(),
        _ => panic!("it is not on Flex"),
    }
}

fn is_expanded(weight: &Param<Tensor<2>>) -> bool {
    // Burn does not export the type of a reader, so a first read names it.
    let reader = Default::default();
    Bytes::from_elems(vec![0u8]).read(reader).unwrap();
    memory(weight).read(reader.no_copy()).is_ok()
}

#[test]
fn a_load_does_not_round_a_weight_that_has_left_its_storage() {
    let files = Files::new();
    let exact = weights(&files.load(Net::new(&plain())));
    type Change = fn(&Files, Net) -> Net;
    let changes: [Change; 4] = [
        |files, net| files.load(net).adapted().materialize(),
        |files, net| files.load(net).map(&mut Halve),
        |files, lazy| lazy.load_file(files.path()),
        |files, net| {
            let mut net = files.load(net);
            net.resize_param("row.weight", 0, 12, Fill::Zeros).unwrap();
            net.resize_param("row.weight", 0, 11, Fill::Zeros).unwrap();
            net.write_param(Part::of("col.weight").slice(0, 3..4), [[0.123f32; 17]])
                .unwrap();
            net
        },
    ];
    for site in [Site::plain(), Site::mesh(3, Policy::Stored)] {
        for storage in [Storage::Bf16, Storage::Nf4] {
            for change in changes {
                let net = change(&files, Net::new(&site.device).frozen_as(storage));
                let net = files.load(net);
                assert_eq!(net.storages()[2..], [None; 2]);
                for name in ["row.weight", "col.weight"] {
                    assert_eq!(net.read_param(name).unwrap(), exact[name]);
                }
            }
        }
    }
}

#[test]
fn a_load_mapper_that_changes_values_is_refused() {
    let mappers: [fn(Tensor<2>) -> Tensor<2>; 3] =
        [|w| w * 2.0, |w| w.clamp_min(0.0), |w| w.transpose()];
    for site in [Site::plain(), Site::mesh(3, Policy::Stored)] {
        for mapper in mappers {
            let layer = || LinearConfig::new(4, 4).init(&site.device);
            let mut before = layer();
            before.weight = before.weight.load_mapper(mapper);
            let refusal = before.freeze_as(ParamGroup::all(), Storage::Bf16);
            assert_says(refusal, "its load mapper");

            let mut after = frozen(layer(), Storage::Bf16);
            after.weight = after.weight.load_mapper(mapper);
            let refusal = load_weight(&mut after, &TensorData::from([[1f32; 4]; 4]));
            assert_says(refusal, "its load mapper");
        }
    }
}

#[test]
fn the_linear_op_takes_burns_own_qlora() {
    let device = plain();
    let quantizer = Quantizer::new(Calibration::MinMax, QuantScheme::default());
    let layer = LinearConfig::new(12, 8).init(&device);
    let layer = seeded(layer.apply_qlora(QLora::new(Lora::new(2, 4.0), quantizer)));
    let [got, want] = [ops::linear, UNCHANGED].map(|forward| {
        let output = forward(noise([2, 3, 12], 0, &device), &layer);
        let grads = output.clone().square().sum().backward();
        let lora = layer.weight.adapter().unwrap();
        let [a, b] = [&lora.a, &lora.b].map(|own| own.grad(&grads).unwrap().into_data());
        [output.into_data(), a, b]
    });
    for (got, want) in got.iter().zip(&want) {
        assert_close(got, want, 2e-5, "the output or a gradient");
    }
}

#[test]
fn an_average_shares_the_packed_weight_again() {
    type Change = fn(&mut Linear, &TensorData);
    let changes: [(bool, Change); 3] = [
        (true, |layer, data| load_weight(layer, data).unwrap()),
        (true, |layer, _| {
            for policy in [Policy::Whole, Policy::Stored] {
                layer.set_policy(ParamGroup::all(), policy).unwrap();
            }
        }),
        (false, |layer, _| {
            *layer = frozen(layer.clone(), Storage::Nf4)
        }),
    ];
    for (starts_packed, change) in changes {
        let site = Site::mesh(3, Policy::Stored);
        let layer = LinearConfig::new(70, 17).with_bias(false);
        let mut layer = site.put(frozen(layer.init(&site.device), Storage::Nf4));
        let (packed, data) = (mesh_bytes(&site), layer.read_param("weight").unwrap());
        if !starts_packed {
            layer.unfreeze_matching(ParamGroup::all()).unwrap();
        }
        let mut ema = Ema::new(&layer).unwrap();
        change(&mut layer, &data);
        ema.update(0.5, &layer).unwrap();
        assert_eq!(mesh_bytes(&site), packed);

        let comparisons = || site.mesh.as_ref().unwrap().report().unwrap().calls["Equal"];
        let before = comparisons();
        ema.update(0.5, &layer).unwrap();
        assert_eq!(comparisons(), before);
        assert_eq!(ema.module().read_param("weight").unwrap(), data);
    }
}

#[test]
fn on_the_cpu_only_burns_own_calls_expand_a_weight_for_good() {
    let device = plain();
    let results = |table: &Embedding| {
        let weight = Weight::of(&table.weight);
        let hidden = weight.embedding(indices([2, 3], 23, 0, &device));
        let logits = weight.clone().transposed().linear(hidden.clone());
        let losses = weight.cross_entropy(hidden.flatten(0, 1), indices([6], 23, 1, &device));
        let loss = logits.mean() + losses.mean();
        let mut results = Named::new();
        if table.weight.adapter().is_some() {
            results = gradients(table, &Gradients::of(table, loss.backward()));
        }
        results.insert("loss".into(), loss.into_data());
        results
    };
    let adapters: [fn(Embedding) -> Embedding; 2] = [
        |table| table,
        |table| seeded(table.apply_lora(Lora::new(2, 3.0))),
    ];
    for storage in [Storage::Bf16, Storage::Nf4] {
        for adapt in adapters {
            let table = frozen(EmbeddingConfig::new(23, 13).init(&device), storage);
            let values = Tensor::from_data(table.read_param("weight").unwrap(), &device);
            let weight = Param::from_tensor(values).set_require_grad(false);
            let [table, wide] = [table, Embedding { weight }].map(adapt);
            assert_all_close(&results(&table), &results(&wide), 2e-5);
            assert!(!is_expanded(&table.weight));

            let _ = table.forward(indices([2, 3], 23, 0, &device));
            assert!(is_expanded(&table.weight));
            let expansion = Arc::downgrade(&memory(&table.weight));
            let [table, wide] = [table, wide].map(|own| own.materialize().map(&mut Halve));
            assert_eq!(expansion.strong_count(), 0);
            assert_all_close(&results(&table), &results(&wide), 2e-5);
        }
    }
}

#[test]
fn a_resume_into_another_storage_is_refused() {
    let run = tempfile::tempdir().unwrap();
    let net = |storage| Net::new(&plain()).frozen_as(storage).adapted();
    let snapshot = Snapshot::of(&net(Storage::Bf16)).unwrap();
    Checkpoints::new(run.path())
        .write(1, snapshot.with_optimizer(&adamw()).unwrap())
        .unwrap();
    let checkpoint = Checkpoint::open(run.path()).unwrap();
    for storage in [Storage::Nf4, Storage::F16] {
        let mut net = net(storage);
        let refusal = checkpoint.load(&mut net, &mut adamw());
        assert_says(refusal, "held in BF16 in the checkpoint");
        checkpoint.load_weights(&mut net).unwrap();
        assert_eq!(net.storages(), [Some(storage); 4]);
    }
    for storage in [Storage::Bf16, Storage::Lossless] {
        let mut net = net(storage);
        checkpoint.load(&mut net, &mut adamw()).unwrap();
        assert_eq!(net.storages(), [Some(storage); 4]);
    }
}

#[test]
fn the_linear_op_runs_no_save_mapper() {
    static SAVES: AtomicUsize = AtomicUsize::new(0);
    for site in [Site::plain(), Site::mesh(3, Policy::Stored)] {
        let mut layer = LinearConfig::new(4, 5).init(&site.device).no_grad();
        layer.weight = layer.weight.save_mapper(|weight| {
            SAVES.fetch_add(1, Ordering::Relaxed);
            weight
        });
        let _ = ops::linear(noise([3, 4], 0, &site.device), &layer);
    }
    assert_eq!(SAVES.load(Ordering::Relaxed), 0);
}

#[test]
fn burns_own_adapter_keeps_its_merged_weight_in_slices() {
    const MEMBERS: usize = 4;
    let whole = 190 * 130 * 4;
    for storage in [Storage::Nf4, Storage::Bf16] {
        for autocast in [None, Some(FloatDType::BF16)] {
            for layout in [LinearLayout::Row, LinearLayout::Col] {
                let mut mesh = Mesh::cpu(MEMBERS).unwrap();
                if let Some(dtype) = autocast {
                    mesh = mesh.with_autocast(dtype).unwrap();
                }
                let site = Site::on(mesh.clone(), Policy::Stored);
                let layer = LinearConfig::new(190, 130).with_layout(layout);
                let layer = frozen(layer.init(&site.device), storage);
                let layer = site.put(layer.apply_lora(Lora::new(2, 3.0)));
                let x = site.split(noise([5, 1, 190], 0, &site.device));
                let x = x.require_grad();
                let before = held(&mesh);
                let loss = layer.forward(x.clone()).sum();
                download(&loss).unwrap();
                for (after, before) in held(&mesh).into_iter().zip(before) {
                    let kept = after - before;
                    assert!(kept < whole / 3, "{kept} of {whole}");
                }
                assert!(x.grad(&loss.backward()).is_some());
            }
        }
    }
}
