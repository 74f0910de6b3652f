//! Failures, reports, and meshes side by side.

use burn::{
    nn::{EmbeddingConfig, LinearConfig},
    prelude::*,
    tensor::{DType, DeviceConfig, FloatDType},
};
use burn_shard::{Mesh, download};
use rayon::prelude::*;

use crate::support::*;

#[test]
fn a_bad_index_names_the_op_and_leaves_the_mesh_usable() {
    let mesh = Mesh::cpu(3).unwrap();
    let x = mesh.split(noise([5, 4], 0, &mesh.device()));
    let bad = x
        .clone()
        .select(1, Tensor::from_ints([1, 9], &mesh.device()));
    let derived = (bad.clone() + 1.0).sum();

    let messages = [
        download(&bad).unwrap_err().to_string(),
        mesh.placement(&bad).unwrap_err().to_string(),
        derived.try_into_data().unwrap_err().to_string(),
    ];
    for message in messages {
        let expected = "Select of ([5, 4] split on dim 0 as [2, 2, 1]; [2] deferred) failed";
        assert!(
            message.contains(expected) && message.contains('9'),
            "{message}"
        );
    }
    assert_eq!(
        download(&(x * 2.0)),
        download(&(noise([5, 4], 0, &Device::flex()) * 2.0))
    );
    drop(bad);
    assert_eq!(held(&mesh), [0; 3]);
}

#[test]
fn a_fallback_is_right_and_counted_or_in_strict_mode_an_error() {
    let mesh = Mesh::cpu(3).unwrap();
    let scanned = |x: Tensor<1>| download(&x.cumsum(0));
    let x = noise([7], 0, &Device::flex());
    assert_eq!(scanned(mesh.split(x.clone())), scanned(x.clone()));

    let report = mesh.report().unwrap();
    assert_eq!(report.fallbacks, [("CumSum".to_owned(), 1)].into());
    let table =
        "member        held        peak    received\n     0         0 B        68 B        16 B\n";
    assert!(report.to_string().starts_with(table), "{report}");
    assert!(
        report.to_string().ends_with("fallbacks: CumSum × 1"),
        "{report}"
    );

    mesh.set_strict(true).unwrap();
    let message = scanned(mesh.split(x.clone())).unwrap_err().to_string();
    assert!(
        message.contains("CumSum of ([7] split") && message.contains("strict"),
        "{message}"
    );
    mesh.set_strict(false).unwrap();
    assert_eq!(scanned(mesh.split(x.clone())), scanned(x));
}

#[test]
fn stress_mode_uses_every_placement() {
    let mesh = Mesh::cpu(3).unwrap();
    mesh.set_stress(Some(0)).unwrap();
    let placement = |_| {
        mesh.placement(&Tensor::<2>::ones([4, 5], &mesh.device()))
            .unwrap()
            .to_string()
    };
    let seen: Vec<_> = (0..60).map(placement).collect();
    for kind in [
        "deferred",
        "replicated",
        "split on dim 0",
        "split on dim 1",
        "stored on dim 1",
    ] {
        assert!(
            seen.iter().any(|placement| placement.starts_with(kind)),
            "no {kind}"
        );
    }
}

#[test]
fn a_quantized_weight_is_refused_by_name() {
    let device = Device::flex();
    let mut layer = LinearConfig::new(8, 8).init(&device);
    let scheme = device.settings().quantization.scheme;
    layer.weight = layer.weight.map(|weight| weight.quantize_dynamic(&scheme));
    let error = Mesh::cpu(2).unwrap().shard(layer).unwrap_err();
    assert_eq!(
        error.to_string(),
        "parameter `weight`: a mesh holds no quantized tensors"
    );
}

#[test]
fn tensors_move_between_meshes_and_plain_devices() {
    let (two, five) = (Mesh::cpu(2).unwrap(), Mesh::cpu(5).unwrap());
    let x = noise([7, 3], 0, &plain()).require_grad();
    let y = five
        .split(two.split(x.clone()) * 2.0)
        .square()
        .to_device(&Device::flex());
    assert_eq!(download(&y), download(&(x.clone() * 2.0).square()));
    assert_eq!(
        download(&x.grad(&y.sum().backward()).unwrap()),
        download(&(x * 8.0))
    );
}

#[test]
fn tensors_outlive_their_mesh_and_are_not_counted_by_the_next() {
    let x = {
        let mesh = Mesh::cpu(7).unwrap();
        mesh.split(noise([9, 2], 0, &mesh.device()))
    };
    let next = Mesh::cpu(7).unwrap();
    assert_ne!(next.device(), x.device());
    assert_eq!(held(&next), [0; 7]);
    assert_eq!(download(&x), download(&noise([9, 2], 0, &Device::flex())));
}

#[test]
fn data_that_looks_like_an_op_is_left_alone() {
    let mesh = Mesh::cpu(2).unwrap();
    let data = TensorData::new(b"\x81\xa7BaseInt\x81\xa4Cast\x92\x01\x02".to_vec(), [18]);
    let bytes = Tensor::<1, Int>::from_data(data.clone(), (&mesh.device(), data.dtype()));
    assert_eq!(bytes.into_data(), data);
}

#[test]
fn a_bad_token_is_reported_by_its_id() {
    for (members, id) in [(1, 117), (4, 117), (3, 100), (3, -3)] {
        let mesh = Mesh::cpu(members).unwrap();
        let table = EmbeddingConfig::new(100, 8).init(&mesh.device());
        let ids = Tensor::from_ints([[3, id], [42, 99]], &mesh.device());
        let embedded = mesh.shard(table).unwrap().forward(ids);
        assert_says(download(&embedded), &format!(" {id} "));
    }
}

#[test]
fn a_mesh_can_be_called_from_every_thread_of_rayons_pool() {
    // Large enough for the members to work side by side.
    let mean = |device: &Device| {
        let x = noise([256, 256], 0, device);
        x.clone().matmul(x).abs().mean().into_data()
    };
    let (mesh, want) = (Mesh::cpu(3).unwrap(), mean(&Device::flex()));
    let jobs = (0..8 * rayon::current_num_threads()).into_par_iter();
    jobs.for_each(|_| {
        assert_close(&mean(&mesh.device()), &want, 1e-5, "the mean");
        // This is drawn only when it is read.
        let drawn = Tensor::<1>::random([1 << 16], Default::default(), &mesh.device());
        assert_eq!(drawn.into_data().num_elements(), 1 << 16);
    });
}

#[test]
fn a_new_mesh_does_not_inherit_the_dtype_of_a_dropped_one() {
    // Burn configures only a device that is new, and no other test has this many members.
    const MEMBERS: usize = 23;
    let dtype = |mesh: &Mesh| Tensor::<1>::ones([1], &mesh.device()).into_data().dtype();
    let first = Mesh::cpu(MEMBERS).unwrap();
    let config = DeviceConfig::default().float_dtype(FloatDType::BF16);
    first.device().configure(config).unwrap();
    assert_eq!(dtype(&first), DType::BF16);
    drop(first);
    assert_eq!(dtype(&Mesh::cpu(MEMBERS).unwrap()), DType::F32);
}

#[test]
fn an_op_that_mixes_two_meshes_fails_and_both_go_on() {
    let meshes = [3, 2].map(|members| Mesh::cpu(members).unwrap());
    let devices = meshes.each_ref().map(|mesh| mesh.device().autodiff());
    let layers = devices
        .each_ref()
        .map(|device| seeded(LinearConfig::new(4, 4).init(device)));
    let batch = |device| noise([5, 4], 0, device);
    for (layer, other) in [(0, 1), (1, 0)] {
        let mixed = layers[layer].forward(batch(&devices[other]));
        assert_says(download(&mixed.exp()), "an op mixes two meshes");
    }
    let host = plain();
    let want = seeded(LinearConfig::new(4, 4).init(&host))
        .forward(batch(&host))
        .into_data();
    for (layer, device) in layers.iter().zip(&devices) {
        let got = download(&layer.forward(batch(device))).unwrap();
        assert_close(&got, &want, 1e-6, "the output");
    }
}
