//! Mixed precision for programs that are written in `f32`.

mod layers;
mod members;

use burn::{
    module::Lora,
    nn::{
        BatchNorm, BatchNormConfig, LayerNormConfig, LinearConfig, PaddingConfig2d,
        conv::{Conv2d, Conv2dConfig},
        loss::CrossEntropyLossConfig,
        transformer::{TransformerEncoderConfig, TransformerEncoderInput},
    },
    optim::{AdamConfig, GradientsParams, SgdConfig},
    prelude::*,
    tensor::{
        FloatDType::{self, BF16, F16, F32, F64},
        activation::{log_softmax, relu, softmax},
    },
};
use burn_shard::{Gradients, Mesh, NamedParams, Policy, ops};

use crate::{conformance, support::*};

fn autocast(members: usize, dtype: FloatDType) -> Site {
    let mesh = Mesh::cpu(members).unwrap().with_autocast(dtype).unwrap();
    Site::on(mesh, Policy::Stored)
}

#[test]
fn a_product_is_that_of_rounded_operands() {
    for dtype in [BF16, F16] {
        let site = autocast(3, dtype);
        let layer = site.put(seeded(
            LinearConfig::new(7, 13).with_bias(false).init(&plain()),
        ));
        let got = layer.forward(site.batch(0)).into_data();

        let rounded = |x: Tensor<2>| x.cast(dtype).cast(F32);
        let weight = Tensor::from_data(layer.read_param("weight").unwrap(), &plain());
        let want = rounded(rounded(noise([5, 7], 0, &plain())).matmul(rounded(weight)));
        assert_eq!(got, want.into_data());
    }
}

#[test]
fn it_can_be_turned_off_and_does_not_reach_the_next_mesh() {
    let loss = |site: &Site| site.mlp().loss(site.batch(0)).into_scalar::<f32>();
    let exact = loss(&Site::mesh(5, Policy::Stored));
    let site = autocast(5, BF16);
    assert_ne!(loss(&site), exact);
    let mesh = site.mesh.clone().unwrap().with_autocast(F32).unwrap();
    assert_eq!(loss(&site), exact);
    assert_says(
        mesh.with_autocast(BF16).unwrap().with_autocast(F64),
        "takes BF16, F16 or F32",
    );
    drop(site);
    assert_eq!(loss(&Site::mesh(5, Policy::Stored)), exact);
}

#[test]
fn what_no_product_has_touched_keeps_every_bit() {
    let program = |site: &Site| {
        let targets = site.split(noise([5, 7], 1, &site.device) * 1000.0);
        let standardized = (targets.clone() - targets.clone().mean_dim(1)) / targets.max_dim(1);
        let positions = site
            .split(Tensor::<1, Int>::arange(1001..1006, &site.device))
            .float();
        let angles = positions
            .reshape([5, 1])
            .matmul(noise([1, 7], 2, &site.device));
        let adapted = site.mlp().hidden.apply_lora(Lora::new(2, 4.0));
        let merged = site.put(seeded(adapted)).weight.val();
        [standardized, angles, merged].map(Tensor::into_data)
    };
    assert_eq!(program(&autocast(3, BF16)), program(&autocast(3, F32)));
}

#[test]
fn a_loss_is_computed_in_f32_from_the_rounded_logits() {
    let site = autocast(3, BF16);
    let logits = site.mlp().hidden.forward(site.batch(0) * 8.0);
    let exact = Tensor::<2>::from_data(logits.clone().into_data(), &plain());
    let likeliest = |logits: Tensor<2>| log_softmax(logits, 1).max_dim(1).into_data();
    assert_close(
        &likeliest(logits),
        &likeliest(exact),
        2e-3,
        "the log-probabilities",
    );
}

#[test]
fn a_prediction_keeps_its_digits_when_it_is_given_its_units_back() {
    let predict = |site: Site| {
        let weight = site.mlp().hidden.weight.val();
        let mean = noise([1, 13], 3, &site.device) * 1000.0;
        (site.batch(0).matmul(weight) + mean.clone())
            .into_data()
            .iter::<f32>()
            .zip(floats(&mean.into_data()).iter().cycle())
            .map(|(prediction, mean)| prediction - mean)
            .collect::<Vec<_>>()
    };
    assert!(relative_error(&predict(autocast(3, BF16)), &predict(Site::plain())) < 0.01);
}

/// Returns the error, in `f16`, of the gradients of a loss of a module.
fn error_in_f16<M: Module>(model: fn(&Device) -> M, loss: fn(&M, &Site) -> Tensor<1>) -> f64 {
    let [got, want] = [autocast(3, F16), Site::plain()].map(|site| {
        let model = site.put(seeded(model(&plain())));
        joined(&gradients(
            &model,
            &Gradients::of(&model, loss(&model, &site).backward()),
        ))
    });
    relative_error(&got, &want)
}

#[test]
fn f16_has_the_range_for_a_wide_softmax_and_a_masked_entropy() {
    let error = error_in_f16(
        |device| LinearConfig::new(7, 8192).init(device),
        |model, site| {
            let logits = model.forward(site.batch(0));
            let rewards = noise([5, 8192], 1, &site.device) + 2.0;
            let masked = logits
                .clone()
                .mask_fill(rewards.clone().lower_scalar(1.2), -1e9);
            let entropy = softmax(masked.clone(), 1) * log_softmax(masked, 1);
            let loss = (softmax(logits, 1) * rewards + entropy).sum();
            assert!(loss.clone().into_scalar::<f32>().is_finite());
            loss
        },
    );
    assert!(error < 4e-3, "{error}");
}

#[test]
fn f16_scales_a_gradient_that_comes_from_another_device() {
    let error = error_in_f16(Mlp::new, |model, site| {
        let hidden = model.hidden.forward(site.batch(0));
        hidden.to_device(&plain()).square().mean() * 1e-9
    });
    assert!(error < 4e-3, "{error}");
}

#[test]
fn f16_does_not_overflow_in_the_gradient_of_large_inputs() {
    let error = error_in_f16(
        |device| Conv2dConfig::new([2, 2], [1, 1]).init(device),
        |model, site| {
            let images = noise([5, 2, 16, 16], 0, &site.device) * 1000.0 + 4000.0;
            model.forward(site.split(images)).mean()
        },
    );
    assert!(error < 4e-3, "{error}");
}

#[test]
fn a_norm_and_a_bias_act_when_they_have_barely_left_1_and_0() {
    let shift = |site: &Site, change: f32| {
        let mut layer = site.put(seeded(LinearConfig::new(7, 64).init(&plain())));
        let mut norm = site.put(LayerNormConfig::new(64).init(&plain()));
        layer.write_param("bias", [change; 64]).unwrap();
        norm.write_param("gamma", [1.0 + change; 64]).unwrap();
        let hidden = || layer.forward(site.split(noise([20, 9, 7], 0, &site.device) * 4.0));
        [hidden().mean(), norm.forward(hidden()).abs().mean()].map(Tensor::into_scalar::<f32>)
    };
    let [got, want] = [autocast(3, BF16), Site::plain()].map(|site| {
        let [before, after] = [0.0, 5e-4].map(|change| shift(&site, change));
        [0, 1].map(|index| after[index] - before[index])
    });
    assert!(relative_error(&got, &want) < 0.1, "{got:?}, not {want:?}");
}

#[test]
fn a_tensor_has_one_value_for_every_comparison_and_read() {
    let site = autocast(3, BF16);
    let logits = || site.mlp().hidden.forward(site.batch(0));
    let kept = logits();
    let is_largest = kept.clone().max_dim(1).expand([5, 13]).equal(kept.clone());
    assert!(is_largest.any_dim(1).all().into_scalar::<bool>());
    assert_eq!(kept.into_data(), logits().into_data());
}

#[test]
fn a_tensor_that_is_used_a_thousand_times_gets_all_its_gradients() {
    for dtype in [BF16, F16] {
        let site = autocast(3, dtype);
        let x = site.batch(0).require_grad();
        let eye = Tensor::<2>::from_data(Tensor::<2>::eye(7, &plain()).into_data(), &site.device);
        let hidden = x.clone().matmul(eye.clone());
        let terms = (0..1000).map(|_| hidden.clone().matmul(eye.clone()));
        let sum = terms.reduce(|sum, term| sum + term).unwrap();
        let want = (hidden.clone().inner() * 1.0)
            .into_data()
            .iter::<f32>()
            .map(|x| x * 1000.0)
            .collect::<Vec<_>>();
        assert!(relative_error(&floats(&sum.clone().into_data()), &want) < 1e-5);
        let grad = x.grad(&sum.sum().backward()).unwrap().into_data();
        assert_close(
            &grad,
            &TensorData::from([[1000.0f32; 7]; 5]),
            4e-3,
            "the gradient",
        );
    }
}

#[test]
fn f16_keeps_gradients_of_any_size_also_for_burns_optimizers() {
    for scale in [1e-12, 1.0, 1e9] {
        let train = |site: Site| {
            let mut model = site.mlp();
            let mut optimizer = AdamConfig::new().with_epsilon(1e-20).init();
            for step in 0..3 {
                let grads = (model.loss(site.batch(step)) * scale).backward();
                let grads = GradientsParams::from_grads(grads, &model);
                model = optimizer.step(0.05, model, grads);
            }
            joined(&weights(&model))
        };
        let error = relative_error(&train(autocast(3, F16)), &train(Site::plain()));
        assert!(error < 0.01, "{error} with a loss of {scale}");
    }
}

#[test]
fn an_input_of_ones_is_right_though_it_looks_like_a_gradient() {
    let program = |site: Site| {
        let x =
            site.split(Tensor::<2>::ones([5, 7], &site.device) * noise([5, 7], 0, &site.device));
        let scores = x.clone().matmul(x.clone().transpose());
        let heads = x.clone().reshape([1, 5, 1, 7]);
        let attended = ops::causal_attention(heads.clone(), heads.clone(), heads, 1.0);
        let results = [
            scores,
            attended.reshape([5, 7]),
            site.mlp().hidden.forward(x),
        ];
        results.map(|result| floats(&result.into_data()))
    };
    let mesh = Mesh::cpu(3).unwrap().with_autocast(F16).unwrap();
    for (got, want) in program(Site::on(mesh, Policy::Stored))
        .iter()
        .zip(program(Site::plain()))
    {
        assert!(relative_error(got, &want) < 2e-3);
    }
}

#[test]
fn every_op_takes_rounded_inputs_and_passes_tiny_gradients_on() {
    for (dtype, tolerance) in [(BF16, 0.03), (F16, 0.004)] {
        let mesh = Mesh::cpu(3).unwrap().with_autocast(dtype).unwrap();
        let errors =
            conformance::cases().flat_map(|case| case.errors_under_autocast(&mesh, tolerance));
        let errors: Vec<_> = errors.collect();
        assert!(errors.is_empty(), "{dtype:?}: {errors:#?}");
    }
}

#[test]
fn a_language_model_with_fused_ops_and_long_rows_trains() {
    for name in ["llama", "gpt2"] {
        let run = |dtype| {
            let mesh = Mesh::cpu(3).unwrap().with_autocast(dtype).unwrap();
            let model = open(name).load(&mesh.device().autodiff()).unwrap();
            let loss = model.loss(mesh.split(indices([2, 64], 263, 0, &plain())));
            let grads = gradients(&model, &Gradients::of(&model, loss.backward()));
            assert!(mesh.report().unwrap().fallbacks.is_empty());
            (loss.into_scalar::<f32>(), joined(&grads))
        };
        let (loss, grads) = run(F32);
        for (dtype, tolerance) in [(BF16, 0.05), (F16, 0.01)] {
            let (got, got_grads) = run(dtype);
            let error = relative_error(&got_grads, &grads);
            assert!(
                (got / loss - 1.0).abs() < 0.005 && error < tolerance,
                "{name}: {got} {error}"
            );
        }
    }
}

/// Returns the bytes that the forward pass leaves for the backward pass, and those that both move.
fn cost<M: Module>(
    dtype: FloatDType,
    model: fn(&Device) -> M,
    loss: fn(&M, &Site) -> Tensor<1>,
) -> [f64; 2] {
    let site = autocast(3, dtype);
    let mesh = site.mesh.as_ref().unwrap();
    let model = mesh.shard(model(&site.device)).unwrap();
    // An update must leave nothing on the weights that changes the next pass.
    let grads = Gradients::of(&model, loss(&model, &site).backward());
    let model = adamw().step(0.01, model, grads).unwrap();
    let grads = GradientsParams::from_grads(loss(&model, &site).backward(), &model);
    let model = SgdConfig::new().init().step(0.01, model, grads);
    let before = (held(mesh)[0], mesh.report().unwrap().moved_bytes());
    let loss = loss(&model, &site);
    let saved = held(mesh)[0] - before.0;
    let _grads = Gradients::of(&model, loss.backward());
    [saved, mesh.report().unwrap().moved_bytes() - before.1].map(|bytes| bytes as f64)
}

fn assert_cheaper<M: Module>(model: fn(&Device) -> M, loss: fn(&M, &Site) -> Tensor<1>) {
    let [half, full] = [BF16, F32].map(|dtype| cost(dtype, model, loss));
    let [memory, traffic] = [0, 1].map(|index| half[index] / full[index]);
    assert!(
        memory <= 0.65 && traffic <= 0.7,
        "{memory} of the memory, {traffic} of the traffic"
    );
}

#[test]
fn an_encoder_holds_and_moves_less() {
    assert_cheaper(
        |device| TransformerEncoderConfig::new(32, 128, 4, 3).init(device),
        |model, site| {
            let x = site.split(noise([5, 24, 32], 0, &site.device));
            model
                .forward(TransformerEncoderInput::new(x))
                .square()
                .mean()
        },
    );
}

#[test]
fn a_residual_network_holds_and_moves_less() {
    assert_cheaper::<Vec<(Conv2d, BatchNorm)>>(
        |device| {
            let conv = Conv2dConfig::new([16, 16], [3, 3]).with_padding(PaddingConfig2d::Same);
            let layer = |_| {
                (
                    conv.clone().with_bias(false).init(device),
                    BatchNormConfig::new(16).init(device),
                )
            };
            (0..6).map(layer).collect()
        },
        |model, site| {
            let apply = |(conv, norm): &(Conv2d, BatchNorm), x| norm.forward(conv.forward(x));
            let mut x = site.split(noise([5, 16, 6, 6], 0, &site.device));
            for block in model.chunks(2) {
                x = relu(apply(&block[1], relu(apply(&block[0], x.clone()))) + x);
            }
            let logits = x.flatten::<3>(2, 3).mean_dim(2).reshape([5, 16]);
            let labels = site.split(indices([5], 16, 0, &site.device));
            CrossEntropyLossConfig::new()
                .init(&site.device)
                .forward(logits, labels)
        },
    );
}
