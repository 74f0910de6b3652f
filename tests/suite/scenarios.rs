//! Faults that users of other sharding libraries have reported, each with its right result.

use std::thread;

use burn::{
    module::Param,
    nn::{Linear, LinearConfig},
    prelude::*,
};
use burn_shard::{AdamWConfig, Gradients, Mesh, download};

use crate::support::*;

/// Takes steps on the loss, and returns the weights and each step's gradient norm.
fn train<M: Module>(mut model: M, steps: usize, loss: impl Fn(&M, usize) -> Tensor<1>) -> Named {
    let mut optimizer = AdamWConfig::new()
        .with_weight_decay(0.1)
        .init()
        .with_clip(0.5);
    let mut norms = Vec::new();
    for step in 0..steps {
        let grads = Gradients::of(&model, loss(&model, step).backward());
        model = optimizer.step(0.02, model, grads).unwrap();
        norms.extend(optimizer.grad_norm());
    }
    let mut results = weights(&model);
    results.insert("norms".into(), TensorData::new(norms, [steps]));
    results
}

#[derive(Module, Debug)]
struct Tiny {
    scale: Param<Tensor<1>>,
    shift: Param<Tensor<1>>,
    matrix: Param<Tensor<2>>,
}

/// Lightning-AI/lightning-thunder#248: padding reached the norm.
#[test]
fn tiny_and_uneven_parameters_train() {
    let model = Tiny {
        scale: Param::from_tensor(noise([1], 0, &plain())),
        shift: Param::from_tensor(noise([3], 1, &plain())),
        matrix: Param::from_tensor(noise([33, 5], 2, &plain())),
    };
    let loss = |model: &Tiny, x: Tensor<3>| {
        let y = x.matmul(model.matrix.val().unsqueeze()) + model.shift.val().reshape([1, 3, 1]);
        (y * model.scale.val().unsqueeze()).square().mean()
    };
    let x = |step| noise([2, 3, 33], step, &plain());
    let mesh = Mesh::cpu(4).unwrap();
    let got = train(mesh.shard(model.clone()).unwrap(), 3, |model, step| {
        loss(model, mesh.split(x(step)))
    });
    assert_all_close(
        &got,
        &train(model, 3, |model, step| loss(model, x(step))),
        1e-5,
    );
}

/// pytorch/pytorch#25162: the sampler repeated examples to fill the ranks.
#[test]
fn five_examples_on_four_members_count_once_each() {
    let mesh = Mesh::cpu(4).unwrap();
    let scores = mesh.split(Tensor::<1>::from_floats(
        [1.0, 10.0, 100.0, 1000.0, 10000.0],
        &mesh.device(),
    ));
    assert_eq!(scores.clone().sum().into_scalar::<f32>(), 11111.0);
    assert!((scores.clone().mean().into_scalar::<f32>() - 2222.2).abs() < 1e-3);
    assert_eq!(scores.greater_scalar(0).int().sum().into_scalar::<i32>(), 5);
}

fn experts() -> Vec<Linear> {
    seeded(
        (0..3)
            .map(|_| LinearConfig::new(7, 7).init(&plain()))
            .collect(),
    )
}

/// Runs `loss` on a mesh and on a plain device, and expects the same training.
fn experts_train_alike(loss: impl Fn(&[Linear], Tensor<2>) -> Tensor<1>) -> Named {
    let x = |step| noise([3, 7], step, &plain());
    let mesh = Mesh::cpu(3).unwrap();
    let got = train(mesh.shard(experts()).unwrap(), 3, |model, step| {
        loss(model, mesh.split(x(step)))
    });
    assert_all_close(
        &got,
        &train(experts(), 3, |model, step| loss(model, x(step))),
        1e-5,
    );
    got
}

/// pytorch/pytorch#158719: ranks took different branches, and their gradients were mixed up.
#[test]
fn rows_may_take_different_branches() {
    let trained = experts_train_alike(|experts, x| {
        let branch = |row: Tensor<2>| {
            let is_positive = row.clone().sum().into_scalar::<f32>() > 0.0;
            experts[usize::from(is_positive)]
                .forward(row)
                .square()
                .sum()
        };
        x.iter_dim(0).map(branch).reduce(Tensor::add).unwrap()
    });
    let before = weights(&experts());
    assert!(
        ["0.weight", "1.weight"]
            .iter()
            .all(|name| trained[*name] != before[*name])
    );
    assert_eq!(
        trained["2.weight"], before["2.weight"],
        "an unused weight does not even decay"
    );
}

/// deepspeedai/DeepSpeed#7998: one call on one rank and three on another hung.
#[test]
fn rows_may_call_a_layer_a_different_number_of_times() {
    experts_train_alike(|experts, x| {
        let repeated = |(row, calls): (Tensor<2>, usize)| {
            (0..calls)
                .fold(row, |row, _| experts[0].forward(row).tanh())
                .sum()
        };
        x.iter_dim(0)
            .zip([1, 3, 0])
            .map(repeated)
            .reduce(Tensor::add)
            .unwrap()
    });
}

/// NVIDIA/Megatron-LM#2218: equal-sized weights were ordered differently in each process. Every run
/// here has new random ids and newly seeded hash maps, as another process would.
#[test]
fn many_equal_weights_give_the_same_bits_every_time() {
    let run = || {
        let mesh = Mesh::cpu(3).unwrap();
        let layers: Vec<_> = (0..24)
            .map(|_| LinearConfig::new(7, 7).init(&plain()))
            .collect();
        train(mesh.shard(seeded(layers)).unwrap(), 2, |layers, step| {
            let x = mesh.split(noise([5, 7], step, &plain()));
            layers
                .iter()
                .fold(x, |x, layer| x.clone() + layer.forward(x).tanh())
                .square()
                .mean()
        })
    };
    let first = run();
    assert!((0..3).all(|_| run() == first));
}

/// tracel-ai/burn#3513: threads panicked after many steps, and one failure hung the rest.
#[test]
fn threads_share_a_mesh_and_a_failure_reaches_them_all() {
    let mesh = Mesh::cpu(3).unwrap();
    let weight = mesh
        .shard(Param::from_tensor(noise([7, 4], 0, &mesh.device())))
        .unwrap()
        .val();
    let total = |weight: Tensor<2>, steps| {
        let x = mesh.split(Tensor::<2>::ones([5, 7], &mesh.device()));
        let sum = (0..steps)
            .map(|_| x.clone().matmul(weight.clone()).mean())
            .reduce(Tensor::add);
        download(&sum.unwrap()).map(|data| data.iter::<f64>().sum::<f64>() / f64::from(steps))
    };
    let on_threads = |weight: &Tensor<2>, steps| {
        thread::scope(|scope| {
            let workers = [(); 3].map(|()| scope.spawn(|| total(weight.clone(), steps)));
            workers.map(|worker| worker.join().unwrap())
        })
    };
    let want = noise([7, 4], 0, &Device::flex()).sum().into_scalar::<f64>() / 4.0;
    for mean in on_threads(&weight, 2000) {
        assert!((mean.unwrap() / want - 1.0).abs() < 1e-4);
    }
    let broken = weight
        .clone()
        .select(1, Tensor::from_ints([0, 1, 2, 4], &mesh.device()));
    for result in on_threads(&broken, 10) {
        assert!(result.unwrap_err().to_string().contains("Select of"));
    }
    assert!(on_threads(&weight, 10).iter().all(Result::is_ok));
}
