//! What only a CUDA mesh does, against a CPU mesh. Its three members share the first GPU, unless a
//! test says otherwise.

use std::{sync::mpsc, thread};

use burn::{
    module::Param,
    nn::{Linear, LinearConfig},
    prelude::*,
    tensor::{DType, DeviceType, Distribution, FloatDType::BF16, module::conv2d, ops::ConvOptions},
};
use burn_shard::{Gradients, Mesh, NamedParams, Partition, Placement, download, ops};

use crate::support::*;

fn mesh() -> Mesh {
    Mesh::new(vec![Device::cuda(0); 3]).unwrap()
}

/// Values that bf16 holds exactly.
fn exact(shape: [usize; 2], seed: usize) -> Tensor<2> {
    noise(shape, seed, &Device::flex())
        .cast(BF16)
        .cast(DType::F32)
}

#[test]
fn masks_are_those_of_a_cpu_mesh_under_any_placement() {
    let masks = |mesh: Mesh, placements: [Placement; 4]| {
        mesh.device().seed(5);
        placements.map(|placement| {
            [
                (DType::F32, 0.3),
                (DType::BF16, 0.9),
                (DType::F32, 0.0),
                (DType::F32, 1.0),
            ]
            .map(|(dtype, chance)| {
                let chance = Distribution::Bernoulli(chance);
                let mask = Tensor::<3>::random([5, 7, 24], chance, (&mesh.device(), dtype));
                mesh.place(&mask, placement.clone()).unwrap();
                download(&mask).unwrap()
            })
        })
    };
    let split = |dim, lengths: [usize; 3]| Placement::Split(Partition::new(dim, lengths));
    let placements = [
        Placement::Replicated,
        split(0, [2, 0, 3]),
        split(1, [3, 1, 3]),
        split(2, [8, 5, 11]),
    ];
    let whole = std::array::from_fn(|_| Placement::Replicated);
    assert_eq!(
        masks(mesh(), placements),
        masks(Mesh::cpu(2).unwrap(), whole)
    );
}

#[test]
fn a_weight_gradient_is_never_rounded_to_bf16() {
    let mesh = mesh();
    let x = exact([50, 9], 0);
    let dy = exact([50, 7], 1);
    let want = x.clone().transpose().matmul(dy.clone()).into_data();

    let device = mesh.device().autodiff();
    let weight = mesh
        .shard(Param::from_tensor(noise([9, 7], 2, &device)))
        .unwrap();
    let [x, dy] = [x, dy].map(|x| {
        mesh.split(Tensor::<2>::from_data(x.into_data(), &device))
            .cast(BF16)
    });
    let y = x.matmul(weight.in_precision(BF16).unwrap().val());
    let grads = Gradients::of(&weight, (y * dy).sum().backward());
    let got = download(&grads.get::<2>(weight.id).unwrap()).unwrap();
    assert_close(&got, &want, 1e-5, "gradient");
}

#[test]
fn such_a_product_is_still_bf16_to_a_program() {
    let mesh = mesh();
    let x = exact([50, 9], 0);
    let dy = exact([50, 7], 1);
    let want = x.clone().transpose().matmul(dy.clone()).cast(BF16);

    let on_mesh = |x: Tensor<2>| Tensor::<2>::from_data(x.into_data(), &mesh.device());
    let [x, dy] = [x, dy].map(|x| mesh.split(on_mesh(x)).cast(BF16));
    let got = x.transpose().matmul(dy);
    let read = download(&got).unwrap();
    assert_close(&read, &want.into_data(), 1.0 / 128.0, "product");
    assert_eq!(got.clone().into_data(), read);
    assert_eq!(
        download(&got.clone().transpose().transpose()).unwrap(),
        read
    );
    assert_eq!(download(&(got.clone() + got.zeros_like())).unwrap(), read);
}

#[test]
fn the_report_names_every_kernel_that_ran() {
    let mesh = mesh();
    let heads = mesh.split(noise([3, 5, 2, 8], 0, &mesh.device()));
    let attend = |x: Tensor<4>| {
        download(&ops::causal_attention(x.clone(), x.clone(), x, 0.3)).unwrap();
        mesh.report().unwrap().kernels["attention"].clone()
    };
    assert_eq!(attend(heads.clone().cast(BF16)), "flash");
    assert_eq!(attend(heads.clone()), "blocked+flash");

    download(&heads.clone().matmul(heads.transpose())).unwrap();
    assert!(
        mesh.report()
            .unwrap()
            .to_string()
            .contains("matmul: cublas\n")
    );
}

#[test]
fn large_and_small_collectives_between_all_gpus_give_a_plain_devices_gradients() {
    let gpus = Device::enumerate(DeviceType::Cuda).into_vec();
    let mesh = Mesh::new(gpus.into_iter().cycle().take(3)).unwrap();
    // Cut along either dimension. The weights have 79 kB, and the biases are small.
    let layers = [(131, 151), (151, 131)].map(|(from, to)| LinearConfig::new(from, to));
    let layers = seeded(layers.map(|layer| layer.init(&plain())).to_vec());
    let pass = |layers: &Vec<Linear>, x: Tensor<2>| {
        let y = layers[1].forward(layers[0].forward(x).tanh());
        gradients(layers, &Gradients::of(layers, y.square().mean().backward()))
    };
    let x = noise([7, 131], 0, &plain());
    let want = pass(&layers, x.clone());
    let got = pass(&mesh.shard(layers).unwrap(), mesh.split(x));
    assert_all_close(&got, &want, 2e-5);
}

#[test]
fn attention_on_spans_gives_a_plain_devices_gradients() {
    let pass = |x: Tensor<4>| {
        let x = x.require_grad();
        let y = ops::causal_attention(x.clone(), x.clone() * 0.5, x.clone() + 1.0, 0.3);
        download(&x.grad(&y.square().sum().backward()).unwrap()).unwrap()
    };
    let mesh = mesh();
    let x = noise([2, 67, 2, 8], 0, &plain());
    let spans = mesh.split(x.clone());
    let placement = mesh.placement(&spans).unwrap();
    assert_eq!(placement.partition().unwrap().sequence_dim(), Some(1));
    assert_close(&pass(spans), &pass(x), 2e-5, "gradient");
}

/// CubeCL gives each thread a stream until it has used 128, and then starts over.
#[test]
fn threads_pass_plain_tensors_to_each_other_beside_a_mesh() {
    let mesh = mesh();
    download(&noise([3], 0, &mesh.device())).unwrap();
    for worker in 0..130 {
        let values = [1.0, 2.0, 3.0].map(|value| value + worker as f32);
        let (sender, batches) = mpsc::sync_channel(0);
        thread::spawn(move || {
            for value in values {
                let batch = Tensor::<1>::from_floats([value], &Device::cuda(0));
                sender.send(batch).unwrap();
            }
        });
        let double = |batch: Tensor<1>| (batch * 2).into_scalar::<f32>();
        let doubled: Vec<_> = batches.iter().map(double).collect();
        assert_eq!(doubled, values.map(|value| 2.0 * value));
    }
}

/// In bf16, a running sum of ones stops at 256.
#[test]
fn convolutions_add_up_in_f32_with_and_without_tensor_cores() {
    let mesh = mesh().with_autocast(BF16).unwrap();
    let device = mesh.device().autodiff();
    for groups in [1, 2] {
        let full = |shape| Tensor::<4>::full(shape, 1.0, &device);
        let weight = full([2, 640 / groups, 1, 1]).require_grad();
        let options = ConvOptions::new([1; 2], [0; 2], [1; 2], groups);
        let y = conv2d(
            mesh.split(full([3, 640, 1, 1])),
            weight,
            None,
            options.clone(),
        );
        assert_eq!(floats(&y.into_data()), [640.0 / groups as f32; 6]);

        let weight = full([2, 2 / groups, 1, 1]).require_grad();
        let y = conv2d(
            mesh.split(full([3, 2, 16, 20])),
            weight.clone(),
            None,
            options,
        );
        let grad = weight.grad(&y.sum().backward()).unwrap();
        assert_eq!(floats(&grad.into_data()), vec![960.0; 4 / groups]);
    }
}
