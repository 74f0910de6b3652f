//! Burn's optimizers, records, stores and `Learner` on a mesh, against a plain device.

use burn::{
    data::{
        dataloader::{DataLoaderBuilder, batcher::Batcher},
        dataset::InMemDataset,
    },
    grad_clipping::GradientClippingConfig,
    nn::loss::CrossEntropyLossConfig,
    optim::{decay::WeightDecayConfig, momentum::MomentumConfig, *},
    prelude::*,
    store::{BurnpackStore, ModuleSnapshot, SafetensorsStore},
    train::{
        ClassificationOutput, InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep,
        metric::{AccuracyMetric, LossMetric},
    },
};
use burn_shard::Mesh;

use crate::support::*;

fn backward(model: &Mlp, x: Tensor<2>) -> GradientsParams {
    GradientsParams::from_grads(model.loss(x).backward(), model)
}

#[test]
fn each_of_burns_optimizers_is_sharded_as_it_is() {
    let decay = || Some(WeightDecayConfig::new(0.1));
    let clip = Some(GradientClippingConfig::Norm(0.05));
    let optimizers = [
        (
            "SGD",
            SgdConfig::new()
                .with_momentum(Some(MomentumConfig::new()))
                .with_weight_decay(decay())
                .init(),
        ),
        (
            "clipped SGD",
            SgdConfig::new().with_gradient_clipping(clip).init(),
        ),
        (
            "Adam",
            AdamConfig::new()
                .with_amsgrad(true)
                .with_weight_decay(decay())
                .init(),
        ),
        (
            "AdamW",
            AdamWConfig::new().with_cautious_weight_decay(true).init(),
        ),
        ("AdaGrad", AdaGradConfig::new().init()),
        ("RMSProp", RmsPropConfig::new().with_centered(true).init()),
        ("Adan", AdanConfig::new().init()),
        ("Adafactor", AdafactorConfig::new().init()),
        ("LAMB", LambConfig::new().init()),
        ("Lion", LionConfig::new().init()),
        ("Muon", MuonConfig::new().init()),
    ];
    for (name, optimizer) in optimizers {
        for rows in [5, 1] {
            let train = |mesh: Option<&Mesh>| {
                let device = mesh.map_or_else(plain, |mesh| mesh.device().autodiff());
                let (mut model, mut optimizer) = (Mlp::new(&device), optimizer.clone());
                // Muon takes matrices only, and without biases the ledger holds nothing else.
                (model.hidden.bias, model.output.bias) = (None, None);
                if let Some(mesh) = mesh {
                    model = mesh.shard(model).unwrap();
                }
                for step in 0..3 {
                    let x = noise([rows, 7], step, &device);
                    let grads = backward(&model, mesh.map_or(x.clone(), |mesh| mesh.split(x)));
                    model = optimizer.step(0.01, model, grads);
                }
                if let Some(mesh) = mesh.filter(|mesh| mesh.members().len() > 1) {
                    assert_none_whole(mesh, &model, None);
                }
                (weights(&model), optimizer)
            };
            let (one, three) = (Mesh::cpu(1).unwrap(), Mesh::cpu(3).unwrap());
            three.set_strict(true).unwrap();
            let (got, _state) = train(Some(&three));
            for (weight, want) in train(None).0 {
                assert_close(
                    &got[&weight],
                    &want,
                    2e-5,
                    &format!("{name}, {rows} rows, {weight}"),
                );
            }
            // The largest slice is 5 of 13. Adafactor keeps only vectors, which are replicated.
            let _whole_state = train(Some(&one));
            let (whole, most) = (held(&one)[0], held(&three).into_iter().max().unwrap());
            assert!(
                name == "Adafactor" || most <= whole / 2,
                "{name} holds {most} of {whole} bytes"
            );
        }
    }
}

#[test]
fn lbfgs_matches_a_plain_device() {
    let train = |model: Mlp, x: Tensor<2>| {
        let evaluate = |model: Mlp| {
            (
                model.loss(x.clone()).into_scalar(),
                backward(&model, x.clone()),
            )
        };
        weights(
            &LBFGSConfig::new()
                .with_max_iter(4)
                .init()
                .step(0.5, model, evaluate)
                .0,
        )
    };
    let (mesh, x) = (Mesh::cpu(3).unwrap(), noise([5, 7], 0, &plain()));
    let got = train(
        mesh.shard(Mlp::new(&plain())).unwrap(),
        mesh.split(x.clone()),
    );
    assert_all_close(&got, &train(Mlp::new(&plain()), x), 2e-5);
}

#[test]
fn records_and_stores_carry_weights_to_and_from_a_mesh() {
    let folder = tempfile::tempdir().unwrap();
    let (three, four) = (Mesh::cpu(3).unwrap(), Mesh::cpu(4).unwrap());
    let saved = three.shard(Mlp::new(&three.device().autodiff())).unwrap();
    let [record, pack, safetensors] =
        ["a.bpk", "b.bpk", "c.safetensors"].map(|name| folder.path().join(name));
    saved.clone().save_file(&record).unwrap();
    saved
        .save_into(&mut BurnpackStore::from_file(&pack))
        .unwrap();
    saved
        .save_into(&mut SafetensorsStore::from_file(&safetensors))
        .unwrap();

    for device in [plain(), four.device().autodiff()] {
        let blank = || Mlp {
            hidden: nn::LinearConfig::new(7, 13).init(&device),
            output: nn::LinearConfig::new(13, 11).init(&device),
        };
        let mut loaded = [blank().load_file(&record), blank(), blank()];
        loaded[1]
            .load_from(&mut BurnpackStore::from_file(&pack))
            .unwrap();
        loaded[2]
            .load_from(&mut SafetensorsStore::from_file(&safetensors))
            .unwrap();
        // Loaded weights wait on the host until the model is sharded.
        assert_eq!(held(&four), [0; 4]);
        for model in loaded {
            assert_eq!(weights(&model), weights(&saved));
            let model = four.shard(model).unwrap();
            assert_eq!(weights(&model), weights(&saved));
            assert_eq!(
                backward(&model, noise([5, 7], 0, &four.device().autodiff())).len(),
                4
            );
        }
    }
}

#[test]
fn an_optimizer_record_resumes_on_another_mesh() {
    let step = |model: Mlp, optimizer: &mut ModuleOptimizer, seed| {
        let grads = backward(&model, noise([5, 7], seed, &model.output.weight.device()));
        optimizer.step(0.05, model, grads)
    };
    let mut optimizer = AdamConfig::new().init();
    let want = step(
        step(Mlp::new(&plain()), &mut optimizer, 0),
        &mut optimizer,
        1,
    );

    let (three, two) = (Mesh::cpu(3).unwrap(), Mesh::cpu(2).unwrap());
    let mut optimizer = AdamConfig::new().init();
    let model = step(three.shard(Mlp::new(&plain())).unwrap(), &mut optimizer, 0);
    let mut resumed = AdamConfig::new()
        .init()
        .from_bytes(optimizer.into_bytes().unwrap())
        .unwrap();
    let got = step(two.shard(model).unwrap(), &mut resumed, 1);
    assert_all_close(&weights(&got), &weights(&want), 2e-5);
}

type Examples = (Tensor<2>, Tensor<1, Int>);

/// Makes every batch the same, because workers deliver them in any order.
struct Constant(Option<Mesh>);

impl Batcher<usize, Examples> for Constant {
    fn batch(&self, items: Vec<usize>, device: &Device) -> Examples {
        let batch = (
            noise([items.len(), 7], 0, device),
            indices([items.len()], 11, 0, device),
        );
        self.0
            .as_ref()
            .map_or(batch.clone(), |mesh| mesh.split(batch))
    }
}

impl InferenceStep for Mlp {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, (x, targets): Examples) -> ClassificationOutput {
        let output = self.output.forward(self.hidden.forward(x).tanh());
        let loss = CrossEntropyLossConfig::new().init(&output.device());
        ClassificationOutput::new(
            loss.forward(output.clone(), targets.clone()),
            output,
            targets,
        )
    }
}

impl TrainStep for Mlp {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, batch: Examples) -> TrainOutput<ClassificationOutput> {
        let output = InferenceStep::step(self, batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

#[test]
fn a_learner_with_loader_threads_matches_a_plain_device() {
    let fit = |mesh: Option<&Mesh>| {
        let folder = tempfile::tempdir().unwrap();
        let loader = || {
            let builder = DataLoaderBuilder::new(Constant(mesh.cloned()))
                .batch_size(5)
                .num_workers(3);
            builder.build(InMemDataset::new((0..30).collect()))
        };
        let model = Mlp::new(&plain());
        let model = mesh.map_or(model.clone(), |mesh| mesh.shard(model).unwrap());
        let result = SupervisedTraining::new(folder.path(), loader(), loader())
            .metrics((AccuracyMetric::new(), LossMetric::new()))
            .with_application_logger(None)
            .num_epochs(2)
            .launch(Learner::new(model, AdamConfig::new().init(), 0.01));
        assert!(result.error.is_none(), "{:?}", result.error);
        result.model
    };
    let mesh = Mesh::cpu(3).unwrap();
    let trained = fit(Some(&mesh));
    assert_none_whole(&mesh, &trained, None);
    assert_eq!(mesh.report().unwrap().fallbacks, Default::default());
    assert_ne!(weights(&trained), weights(&Mlp::new(&plain())));
    assert_all_close(&weights(&trained), &weights(&fit(None)), 2e-5);
}
