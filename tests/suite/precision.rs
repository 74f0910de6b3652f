//! Passes in bf16 over weights in fp32.

use burn::{
    module::Param,
    optim::SgdConfig,
    prelude::*,
    tensor::{
        DType,
        FloatDType::{self, BF16},
    },
};
use burn_shard::{
    AdamWConfig, Checkpoint, Checkpoints, Gradients, Mesh, NamedParams, Optimizer, Policy,
};

use crate::support::*;

/// huggingface/accelerate#2624: updates below bf16's resolution were lost.
#[test]
fn a_thousand_tiny_updates_add_up() {
    for mut optimizer in [
        AdamWConfig::new().init(),
        Optimizer::new(SgdConfig::new().build()),
    ] {
        let mut weight = Site::mesh(3, Policy::Stored)
            .put(Param::from_tensor(Tensor::<2>::ones([4, 2], &plain())));
        for _ in 0..1000 {
            let used = weight.in_precision(BF16).unwrap().val();
            assert_eq!(used.dtype(), DType::BF16);
            let grads = Gradients::of(&weight, used.sum().backward());
            weight = optimizer.step(1e-5, weight, grads).unwrap();
        }
        assert_close(
            &weight.val().into_data(),
            &TensorData::from([[0.99f32; 2]; 4]),
            1e-4,
            "master",
        );
        for key in optimizer.state_keys(&weight, "").unwrap() {
            assert_eq!(
                optimizer.read_state(&weight, "", &key).unwrap().dtype(),
                DType::F32
            );
        }
    }
}

/// deepspeedai/DeepSpeed#2424: a write reached the bf16 copy or the fp32 one, but not both.
#[test]
fn a_zeroed_weight_is_zero_for_the_pass_the_step_and_the_checkpoint() {
    let (site, folder) = (Site::mesh(4, Policy::Stored), tempfile::tempdir().unwrap());
    let (mut model, mut optimizer, zeros) =
        (site.mlp(), adamw(), TensorData::from([[0.0f32; 11]; 13]));
    model.write_param("output.weight", zeros.clone()).unwrap();
    model.write_param("output.bias", [0.0; 11]).unwrap();
    let view = model.in_precision(BF16).unwrap();
    assert_eq!(
        view.loss(site.batch(0).cast(BF16)).into_scalar::<f32>(),
        0.0
    );
    let grads = view.gradients(site.batch(0).cast(BF16));
    let model = optimizer.step(0.0, model, grads).unwrap();
    assert_eq!(model.read_param("output.weight").unwrap(), zeros);

    let mut loaded = Mlp::new(&plain());
    Checkpoints::new(folder.path())
        .save(1, &model, &optimizer)
        .unwrap();
    Checkpoint::open(folder.path())
        .unwrap()
        .load_weights(&mut loaded)
        .unwrap();
    assert_eq!(loaded.read_param("output.weight").unwrap(), zeros);
}

#[test]
fn a_frozen_embedding_trains_in_bf16_on_four_members_at_half_the_traffic() {
    for name in ["llama", "qwen2", "gpt2"] {
        let run = |dtype| {
            let (mesh, mut optimizer) = (Mesh::cpu(4).unwrap(), adamw());
            let mut model = open(name).load(&mesh.device().autodiff()).unwrap();
            model.freeze_matching(regex("embed_tokens|wte")).unwrap();
            let (embedding, mut losses) =
                (model.param_table().unwrap()[0].name.clone(), Vec::new());
            let before = model.read_param(&embedding).unwrap();
            for _ in 0..4 {
                let loss = model.in_precision(dtype).unwrap().loss(mesh.split(indices(
                    [5, 9],
                    263,
                    0,
                    &plain(),
                )));
                let grads = Gradients::of(&model, loss.backward());
                model = optimizer.step(0.003, model, grads).unwrap();
                losses.push(loss.into_scalar::<f32>());
            }
            assert_eq!(model.read_param(&embedding).unwrap(), before);
            assert!(
                model
                    .param_table()
                    .unwrap()
                    .iter()
                    .all(|row| row.dtype == DType::F32)
            );
            let report = mesh.report().unwrap();
            assert!(report.fallbacks.is_empty() && losses[3] < losses[0]);
            (TensorData::new(losses, [4]), report.moved_bytes())
        };
        let ((got, half), (want, full)) = (run(BF16), run(DType::F32.into()));
        assert_close(&got, &want, 0.02, name);
        assert!(half < full * 55 / 100, "{half} of {full} bytes");
    }
}

#[test]
fn f16_serves_inference_and_is_refused_for_training() {
    let site = Site::mesh(3, Policy::default());
    let model = site.mlp();
    assert_says(model.in_precision(FloatDType::F16), "would become 0 in F16");
    assert_says(
        model.weights_in_precision(FloatDType::F16),
        "would become 0 in F16",
    );

    let (model, x) = (model.valid(), site.batch(0).without_autodiff());
    let view = model.in_precision(FloatDType::F16).unwrap();
    let narrow = view
        .loss(x.clone().cast(FloatDType::F16))
        .cast(FloatDType::F32);
    assert_close(
        &narrow.into_data(),
        &model.loss(x).into_data(),
        1e-2,
        "the loss",
    );
}

#[test]
fn running_statistics_are_refused_by_name() {
    assert_says(
        Normed::new(&plain()).in_precision(BF16),
        "`norm.running_mean`: running statistics",
    );
}
