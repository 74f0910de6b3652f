//! The language models on a mesh, against a plain device. The command's tests check them against
//! PyTorch.

use burn::prelude::*;
use burn_shard::{Gradients, Mesh, Policy, download};
use burn_shard_llm::{CausalLm, Lora, Pretrained};

use crate::support::*;

fn pass(source: &Pretrained, mesh: Option<&Mesh>, shape: [usize; 2]) -> Named {
    let device = mesh.map_or_else(plain, |mesh| mesh.device().autodiff());
    let model = source.load(&device).unwrap();
    let batch = (
        indices(shape, 263, 0, &device),
        indices(shape, 263, 1, &device),
    );
    let (ids, targets) = mesh.map_or(batch.clone(), |mesh| mesh.split(batch));

    let logits = model.valid().forward(ids.clone().without_autodiff());
    let grads = Gradients::of(
        &model,
        (model.token_losses(ids, targets).sum() * 0.1).backward(),
    );
    if let Some(mesh) = mesh {
        assert_none_whole(mesh, &model, None);
        assert_none_whole(mesh, &model, Some(&grads));
    }
    let mut results = gradients(&model, &grads);
    results.insert("logits".into(), download(&logits).unwrap());
    results
}

#[test]
fn no_op_falls_back_and_no_gradient_is_whole() {
    for name in ["llama", "qwen2", "gpt2", "recent/qwen3"] {
        let source = open(name);
        // Uneven slices, fewer rows than members, one row, one token, and a few long rows.
        for (members, shape) in [
            (3, [5, 9]),
            (5, [2, 32]),
            (4, [1, 13]),
            (3, [1, 2]),
            (3, [1, 1]),
            (3, [2, 64]),
            (3, [4, 64]),
        ] {
            let mesh = Mesh::cpu(members).unwrap();
            mesh.set_strict(true).unwrap();
            assert_all_close(
                &pass(&source, Some(&mesh), shape),
                &pass(&source, None, shape),
                2e-5,
            );
        }
    }
}

#[test]
fn loading_gives_each_member_only_its_slices() {
    let (source, mesh) = (open("llama"), Mesh::cpu(4).unwrap());
    let _model = source.load(&mesh.device().autodiff()).unwrap();
    for member in mesh.report().unwrap().members {
        assert!(
            member.peak_bytes < 4 * source.parameters() as u64 * 27 / 100,
            "{member:?}"
        );
    }
}

#[test]
fn an_export_loads_to_the_same_weights() {
    let (folder, mesh) = (tempfile::tempdir().unwrap(), Mesh::cpu(3).unwrap());
    for name in ["llama", "qwen2", "gpt2"] {
        let (source, path) = (open(name), folder.path().join(name));
        let model = source.load(&mesh.device()).unwrap();
        source.export(&model, &path).unwrap();
        let again = Pretrained::open(&path)
            .unwrap()
            .load(&Device::flex())
            .unwrap();
        assert_eq!(weights(&again), weights(&model));
        assert!(
            source
                .export(&model, &path)
                .unwrap_err()
                .to_string()
                .contains("already exists")
        );
    }
    let (other, path) = (
        open("gpt2").load(&plain()).unwrap(),
        folder.path().join("mixed"),
    );
    assert!(
        open("llama")
            .export(&other, &path)
            .unwrap_err()
            .to_string()
            .contains("another config")
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 3);
}

#[test]
fn low_rank_gradients_are_those_of_the_merged_weight() {
    for name in ["llama", "gpt2"] {
        let site = Site::mesh(3, Policy::Stored);
        let adapted = seeded(
            Lora::new(2)
                .apply(open(name).load(&plain()).unwrap(), 0)
                .unwrap(),
        );
        let (merged, adapted) = (adapted.clone().materialize().unfreeze(), site.put(adapted));
        let grads = |model: &CausalLm| {
            let loss = model.loss(indices([4, 7], 263, 0, &model.devices()[0]));
            gradients(model, &Gradients::of(model, loss.backward()))
        };
        let (got, dense, factors) = (grads(&adapted), grads(&merged), weights(&adapted));
        let matrix = |data: &TensorData| Tensor::<2>::from_data(data.clone(), &Device::flex());
        let mut want = Named::new();
        for weight in factors
            .keys()
            .filter_map(|name| name.strip_suffix(".lora.a"))
        {
            let [a, b] = ["a", "b"].map(|factor| format!("{weight}.lora.{factor}"));
            let grad = matrix(&dense[weight]) * 2.0;
            want.insert(
                a.clone(),
                grad.clone()
                    .matmul(matrix(&factors[&b]).transpose())
                    .into_data(),
            );
            want.insert(b, matrix(&factors[&a]).transpose().matmul(grad).into_data());
        }
        assert_all_close(&got, &want, 2e-5);
    }
}
