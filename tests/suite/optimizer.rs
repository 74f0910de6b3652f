//! The optimizer driver, against AdamW as its paper defines it.

use burn::{
    module::{Param, ParamGroup},
    optim::GradientsParams,
    prelude::*,
};
use burn_shard::{AdamWConfig, Error, Gradients, Mesh, NamedParams, Placement};

use crate::support::*;

/// Runs a test on a plain device and on meshes.
fn everywhere(test: impl Fn(Device, &dyn Fn(Mlp) -> Mlp)) {
    test(plain(), &|model| model);
    let gpus = [
        #[cfg(feature = "wgpu")]
        Device::wgpu(Default::default()),
        #[cfg(feature = "cuda")]
        Device::cuda(0),
    ];
    let mut meshes = vec![Mesh::cpu(1).unwrap(), Mesh::cpu(4).unwrap()];
    for gpu in gpus {
        test(Device::autodiff(Clone::clone(&gpu)), &|model| model);
        meshes.push(Mesh::new(vec![gpu; 3]).unwrap());
    }
    for mesh in meshes {
        test(mesh.device().autodiff(), &|model| {
            mesh.shard(model).unwrap()
        });
    }
}

fn values(data: &TensorData) -> Vec<f64> {
    data.iter().collect()
}

#[test]
fn steps_follow_the_definition() {
    let (lr, beta_1, beta_2, epsilon, decay, clip) = (0.02, 0.8, 0.95, 1e-4, 0.5, 0.05);
    everywhere(|device, shard| {
        let mut model = shard(Mlp::new(&device));
        let config = AdamWConfig::new().with_beta_1(beta_1).with_beta_2(beta_2);
        let config = config.with_epsilon(epsilon).with_weight_decay(decay);
        let mut optimizer = config.init().with_clip(clip);
        let mut want: Vec<_> = weights(&model).values().map(values).collect();
        let mut moments: Vec<_> = want.iter().map(|w| vec![(0.0, 0.0); w.len()]).collect();

        for time in 1..=4 {
            let grads = model.gradients(noise([5, 7], time, &device));
            let host = gradients(&model, &grads);
            let norm = host
                .values()
                .flat_map(values)
                .map(|g| g * g)
                .sum::<f64>()
                .sqrt();
            assert!(norm > clip);
            for ((grad, weight), moments) in host.values().zip(&mut want).zip(&mut moments) {
                let decay = if grad.rank() >= 2 { decay } else { 0.0 };
                for ((g, w), (m, v)) in values(grad).into_iter().zip(weight).zip(moments) {
                    let g = g * clip / (norm + 1e-6);
                    *m = beta_1 * *m + (1.0 - beta_1) * g;
                    *v = beta_2 * *v + (1.0 - beta_2) * g * g;
                    let m = *m / (1.0 - beta_1.powi(time as i32));
                    let v = *v / (1.0 - beta_2.powi(time as i32));
                    *w -= lr * (m / (v.sqrt() + epsilon) + decay * *w);
                }
            }
            model = optimizer.step(lr, model, grads).unwrap();
            assert!((optimizer.grad_norm().unwrap() / norm - 1.0).abs() < 1e-6);
        }
        for ((name, got), want) in weights(&model).iter().zip(want) {
            let want = TensorData::new(want, got.shape().clone()).convert::<f32>();
            assert_close(got, &want, 1e-6, name);
        }
    });
}

#[test]
fn a_clone_of_the_model_keeps_its_values() {
    everywhere(|device, shard| {
        let model = shard(Mlp::new(&device));
        let (clone, before) = (model.clone(), weights(&model));
        let grads = model.gradients(noise([5, 7], 0, &device));
        let model = AdamWConfig::new().init().step(0.1, model, grads).unwrap();
        assert_eq!(weights(&clone), before);
        assert!(
            weights(&model)
                .iter()
                .all(|(name, value)| *value != before[name])
        );
    });
}

#[test]
fn a_non_finite_gradient_leaves_the_model_and_the_state_alone() {
    everywhere(|device, shard| {
        let train = |bad: Option<f32>| {
            let (mut model, mut optimizer) = (shard(Mlp::new(&device)), AdamWConfig::new().init());
            if let Some(bad) = bad {
                let mut grads = GradientsParams::from_grads(
                    model.loss(noise([5, 7], 1, &device)).backward(),
                    &model,
                );
                let grad = grads.remove::<2>(model.output.weight.id).unwrap();
                grads.register(model.output.weight.id, grad.slice_fill([12..13, 3..4], bad));
                let grads = Gradients::from_params(&model, grads).unwrap();
                let rejected = optimizer.step(0.1, model, grads).unwrap_err();
                assert!(
                    matches!(rejected.error(), Error::NonFiniteGradient { name, .. } if name == "output.weight")
                );
                model = rejected.into_module();
            }
            let grads = model.gradients(noise([5, 7], 0, &device));
            weights(&optimizer.step(0.1, model, grads).unwrap())
        };
        assert_eq!(train(Some(f32::NAN)), train(None));
        assert_eq!(train(Some(f32::INFINITY)), train(None));
    });
}

#[test]
fn a_step_reports_the_loss_that_came_with_the_gradients_and_refuses_a_bad_one() {
    everywhere(|device, shard| {
        let (model, mut optimizer) = (shard(Mlp::new(&device)), adamw());
        let with_loss = |model: &Mlp, terms: [f32; 2]| {
            let mut grads = model.gradients(noise([5, 7], 0, &device));
            grads.add_loss(Tensor::from_data(terms, &device));
            let mut other = Gradients::new();
            other.add_loss(Tensor::from_data([0.25], &plain()));
            grads.merge(other);
            grads
        };
        let (before, grads) = (weights(&model), with_loss(&model, [1.0, f32::INFINITY]));
        let rejected = optimizer.step(0.1, model, grads).unwrap_err();
        assert_eq!(rejected.to_string(), "the loss is not finite (inf)");
        let model = rejected.into_module();
        assert_eq!((weights(&model), optimizer.loss()), (before, None));

        let (mut bare, grads) = (adamw(), model.gradients(noise([5, 7], 0, &device)));
        let want = bare.step(0.1, model.clone(), grads).unwrap();
        let grads = with_loss(&model, [1.0, 2.0]);
        let model = optimizer.step(0.1, model, grads).unwrap();
        assert_eq!((optimizer.loss(), bare.loss()), (Some(3.25), None));
        assert_eq!(optimizer.grad_norm(), bare.grad_norm());
        assert_eq!(weights(&model), weights(&want));
    });
}

#[test]
fn a_step_that_would_do_nothing_is_an_error() {
    let (device, x) = (plain(), noise([5, 7], 0, &plain()));
    let refusal = |lr, model: Mlp, grads: Gradients| {
        AdamWConfig::new()
            .init()
            .step(lr, model, grads)
            .unwrap_err()
            .to_string()
    };
    let model = Mlp::new(&device);
    let grads = || model.gradients(x.clone());
    assert!(
        refusal(0.1, Mlp::new(&device), grads())
            .contains("4 of the gradients belong to no parameter")
    );
    assert!(refusal(0.1, model.clone(), Gradients::new()).contains("no trainable parameter"));
    assert!(refusal(0.1, model.clone().no_grad(), grads()).contains("no trainable parameter"));
    assert!(refusal(f64::NAN, model.clone(), grads()).contains("learning rate"));

    let mesh = Mesh::cpu(2).unwrap();
    let moved = model.clone().to_device(&mesh.device());
    assert!(refusal(0.1, moved, grads()).contains("`hidden.weight`: it is the result of an op"));
}

#[test]
fn state_follows_a_model_to_another_mesh() {
    let train = |meshes: [Option<Mesh>; 3]| {
        let (mut model, mut optimizer) = (Mlp::new(&plain()), AdamWConfig::new().init());
        for (step, mesh) in meshes.iter().enumerate() {
            if let Some(mesh) = mesh {
                model = mesh.shard(model).unwrap();
            }
            let grads = model.gradients(noise([5, 7], step, &model.output.weight.device()));
            model = optimizer.step(0.05, model, grads).unwrap();
        }
        weights(&model)
    };
    let moving = train([None, Mesh::cpu(4).ok(), Mesh::cpu(3).ok()]);
    assert_all_close(&moving, &train([None, None, None]), 1e-5);
}

#[test]
fn a_replicated_weight_stays_so_and_has_sharded_moments() {
    let mesh = Mesh::cpu(3).unwrap();
    let device = mesh.device().autodiff();
    let weight = Param::from_tensor(noise([9, 4], 0, &device));
    mesh.place(&weight.val(), Placement::Replicated).unwrap();
    let loss = mesh
        .split(noise([5, 9], 1, &device))
        .matmul(weight.val())
        .sum();
    let (grads, mut optimizer) = (
        Gradients::of(&weight, loss.backward()),
        AdamWConfig::new().init(),
    );
    drop(loss);
    let weight = optimizer.step(0.1, weight, grads).unwrap();
    assert_eq!(mesh.placement(&weight.val()), Ok(Placement::Replicated));
    assert_eq!(held(&mesh), [144 + 2 * 48; 3]);
}

/// One matrix, used on the way in and on the way out.
#[derive(Module, Debug)]
struct Tied {
    first: Param<Tensor<2>>,
    bias: Param<Tensor<1>>,
    last: Param<Tensor<2>>,
}

impl Tied {
    fn new(device: &Device) -> Self {
        let first = Param::from_tensor(noise([7, 5], 0, device));
        let (bias, last) = (Param::from_tensor(noise([5], 1, device)), first.clone());
        Self { first, bias, last }
    }

    fn loss(x: Tensor<2>, first: Tensor<2>, bias: Tensor<1>, last: Tensor<2>) -> Tensor<1> {
        (x.matmul(first) + bias.unsqueeze())
            .tanh()
            .matmul(last.transpose())
            .square()
            .mean()
    }

    fn two_steps(mut self) -> Self {
        let mut optimizer = AdamWConfig::new()
            .with_weight_decay(0.5)
            .init()
            .with_clip(0.1);
        for step in 0..2 {
            let x = noise([4, 7], step, &self.bias.device());
            let loss = Self::loss(x, self.first.val(), self.bias.val(), self.last.val());
            let grads = Gradients::of(&self, loss.backward());
            self = optimizer.step(0.1, self, grads).unwrap();
        }
        self
    }
}

#[test]
fn a_tied_weight_is_one_weight() {
    // The same program with one field, so with no tie to get wrong.
    let Tied { first, bias, .. } = Tied::new(&plain());
    let (mut single, mut optimizer) = (
        (first, bias),
        AdamWConfig::new()
            .with_weight_decay(0.5)
            .init()
            .with_clip(0.1),
    );
    for step in 0..2 {
        let loss = Tied::loss(
            noise([4, 7], step, &plain()),
            single.0.val(),
            single.1.val(),
            single.0.val(),
        );
        let grads = Gradients::of(&single, loss.backward());
        single = optimizer.step(0.1, single, grads).unwrap();
    }
    let want = single.0.val().into_data();

    let mesh = Mesh::cpu(3).unwrap();
    // Burn's `fork` and `valid().train()` make the fields separate tensors.
    let models = [
        Tied::new(&plain()),
        Tied::new(&plain()).fork(&plain()),
        mesh.shard(Tied::new(&plain())).unwrap(),
        mesh.shard(Tied::new(&plain())).unwrap().valid().train(),
    ];
    for model in models {
        let trained = weights(&model.two_steps());
        assert_close(&trained["first"], &want, 1e-6, "first");
        assert_eq!(trained["first"], trained["last"]);
    }
    let _one_copy = mesh
        .shard(Tied::new(&plain()).fork(&plain()))
        .unwrap()
        .two_steps();
    assert_eq!(held(&mesh), [3, 2, 2].map(|rows| 4 * (rows * 5 + 5)));
}

#[test]
fn freezing_one_field_of_a_declared_tie_freezes_the_weight() {
    let mesh = Mesh::cpu(3).unwrap();
    let before = weights(&Tied::new(&plain()));
    for field in ["first", "last"] {
        let model = || {
            let mut model = Tied::new(&plain());
            model.tie("first", "last").unwrap();
            model.freeze_group(ParamGroup::from_path(field))
        };
        for model in [model(), mesh.shard(model()).unwrap()] {
            let after = weights(&model.two_steps());
            assert_eq!([&after["first"], &after["last"]], [&before["first"]; 2]);
            assert_ne!(after["bias"], before["bias"]);
        }
    }
}
