//! The fused ops and recomputation, against Burn's own autodiff of their definitions.

use burn::{
    nn::{Dropout, DropoutConfig, Linear, LinearConfig},
    prelude::*,
    tensor::activation::{log_softmax, silu},
};
use burn_shard::{Gradients, Mesh, NamedParams, Part, Policy, download, ops};
use burn_shard_llm::Lora;

use crate::{conformance::fused::adapted, support::*};

/// Both functions take leaves of these shapes, as flat tensors, and must agree in value and gradients.
pub fn assert_alike<const N: usize, const D: usize>(
    lens: [usize; N],
    fused: impl Fn([Tensor<1>; N]) -> Tensor<D>,
    defined: impl Fn([Tensor<1>; N]) -> Tensor<D>,
) {
    let run = |function: &dyn Fn([Tensor<1>; N]) -> Tensor<D>, device: &Device| {
        let leaves = std::array::from_fn(|i| (noise([lens[i]], i, device) * 2.0).require_grad());
        // Ops before and after, which gradient checkpointing replays.
        let y = function(leaves.clone().map(|leaf| leaf * 1.5)) * 0.5;
        let grads = (y.clone() * noise(y.dims(), 9, device)).sum().backward();
        let grads = leaves.map(|leaf| download(&leaf.grad(&grads).unwrap()).unwrap());
        [download(&y).unwrap()]
            .into_iter()
            .chain(grads)
            .collect::<Vec<_>>()
    };
    let (want, sites) = (run(&defined, &plain()), Site::all());
    let others = [
        plain().gradient_checkpointing(),
        #[cfg(feature = "wgpu")]
        Device::wgpu(Default::default()).autodiff(),
    ];
    for device in sites.iter().map(|site| &site.device).chain(&others) {
        for (index, (got, want)) in run(&fused, device).iter().zip(&want).enumerate() {
            assert_close(got, want, 2e-5, &format!("tensor {index} on {device:?}"));
        }
    }
}

#[test]
fn rms_norm() {
    assert_alike(
        [70 * 9, 9],
        |[x, weight]| ops::rms_norm(x.reshape([70, 9]), weight, 0.01),
        |[x, weight]| {
            let x = x.reshape([70, 9]);
            x.clone() / (x.square().mean_dim(1) + 0.01).sqrt() * weight.unsqueeze()
        },
    );
}

#[test]
fn layer_norm() {
    for (has_beta, is_frozen) in [(true, false), (true, true), (false, false)] {
        let norm = |function: fn(Tensor<3>, Tensor<1>, Option<Tensor<1>>, f64) -> Tensor<3>| {
            move |[x, gamma, beta]: [Tensor<1>; 3]| {
                let unused = (gamma.clone() + beta.clone()).unsqueeze();
                let gamma = if is_frozen {
                    gamma.detach().set_require_grad(false)
                } else {
                    gamma
                };
                function(
                    x.reshape([7, 10, 9]) + 3.0,
                    gamma,
                    has_beta.then_some(beta),
                    0.01,
                ) + unused
            }
        };
        assert_alike(
            [70 * 9, 9, 9],
            norm(ops::layer_norm),
            norm(burn::tensor::module::layer_norm),
        );
    }
}

#[test]
fn swiglu() {
    assert_alike(
        [77, 77],
        |[gate, up]| ops::swiglu(gate, up),
        |[gate, up]| silu(gate) * up,
    );
}

#[test]
fn project() {
    assert_alike(
        [35, 21],
        |[x, weight]| ops::project(x.reshape([5, 7]), weight.reshape([3, 7])),
        |[x, weight]| x.reshape([5, 7]).matmul(weight.reshape([3, 7]).transpose()),
    );
}

#[test]
fn an_adapted_layer() {
    for (transposed, is_gated) in [(true, true), (true, false), (false, true), (false, false)] {
        let shaped = |[gate, up, base, first, second]: [Tensor<1>; 5]| {
            let weights = [
                base.reshape([7, 4]),
                first.reshape([7, 2]),
                second.reshape([2, 4]),
            ];
            ([gate, up].map(|x| x.reshape([5, 7])), weights)
        };
        assert_alike(
            [35, 35, 28, 14, 8],
            |inputs| {
                let ([gate, up], [base, first, second]) = shaped(inputs);
                let weight = match transposed {
                    true => {
                        let factors = [second.transpose(), first.transpose()];
                        adapted(base.transpose(), factors, 0.3).transposed()
                    }
                    false => adapted(base, [first, second], 0.3),
                };
                match is_gated {
                    true => weight.linear_gated(gate, up),
                    false => weight.linear(silu(gate) * up),
                }
            },
            |inputs| {
                let ([gate, up], [base, first, second]) = shaped(inputs);
                (silu(gate) * up).matmul(base + first.matmul(second) * 0.3)
            },
        );
    }
}

#[test]
fn rotary() {
    let tables = |device| [Tensor::cos, Tensor::sin].map(|f| f(noise([5, 3], 4, &device) * 3.0));
    assert_alike(
        [120],
        |[x]| {
            let [cos, sin] = tables(x.device());
            ops::rotary(x.reshape([2, 5, 2, 6]), cos, sin)
        },
        |[x]| {
            let [cos, sin] = tables(x.device()).map(|t| t.repeat_dim(1, 2).reshape([1, 5, 1, 6]));
            let x = x.reshape([2, 5, 2, 6]);
            let turned = Tensor::cat(
                vec![-x.clone().narrow(3, 3, 3), x.clone().narrow(3, 0, 3)],
                3,
            );
            x * cos + turned * sin
        },
    );
}

#[test]
fn linear_cross_entropy() {
    let targets = |device| indices([9], 700, 0, &device).slice_fill(4..5, -100);
    assert_alike(
        [9 * 3, 700 * 3],
        |[x, weight]| {
            ops::linear_cross_entropy(
                x.clone().reshape([9, 3]),
                weight.reshape([700, 3]),
                targets(x.device()),
            )
        },
        |[x, weight]| {
            let targets = targets(x.device());
            let logs = log_softmax(
                x.reshape([9, 3])
                    .matmul(weight.reshape([700, 3]).transpose()),
                1,
            );
            let picked = logs
                .gather(1, targets.clone().clamp_min(0).reshape([9, 1]))
                .reshape([9]);
            -picked.mask_fill(targets.lower_scalar(0), 0.0)
        },
    );
    let [x, weight] = [2, 5].map(|rows| noise([rows, 3], 0, &plain()));
    let losses = ops::linear_cross_entropy(x, weight, Tensor::from_ints([4, 5], &plain()));
    assert_eq!(
        floats(&losses.into_data())
            .iter()
            .map(|loss| loss.is_nan())
            .collect::<Vec<_>>(),
        [false, true]
    );
}

#[test]
fn neither_scores_nor_logits_are_kept_and_the_head_is_not_gathered() {
    let mesh = Mesh::cpu(3).unwrap();
    let device = mesh.device().autodiff();
    let x = mesh.split(noise([3, 200, 1, 2], 0, &device)).require_grad();
    let head = mesh
        .shard(burn::module::Param::from_tensor(noise(
            [3000, 2],
            1,
            &device,
        )))
        .unwrap();
    let mixed = ops::causal_attention(x.clone(), x.clone(), x, 1.0).reshape([600, 2]);
    let _grads = ops::linear_cross_entropy(mixed, head.val(), indices([600], 3000, 2, &device))
        .sum()
        .backward();
    for member in mesh.report().unwrap().members {
        // One row's scores would be 160,000 bytes, and its logits 2,400,000.
        assert!(member.peak_bytes < 60_000, "{member:?}");
    }
}

#[test]
fn a_token_outside_a_sharded_table_is_an_error() {
    let mesh = Mesh::cpu(3).unwrap();
    let table = mesh
        .shard(burn::nn::EmbeddingConfig::new(11, 3).init(&mesh.device()))
        .unwrap();
    for id in [-1, 11] {
        assert_says(
            download(&table.forward(Tensor::from_ints([[0, id]], &mesh.device()))),
            "of ([11, 3] stored",
        );
    }
}

/// huggingface/transformers#47254: under recomputation, an adapter on a frozen base got no gradient.
#[test]
fn recomputation_gives_a_language_model_the_same_gradients() {
    for (name, lora) in [
        ("llama", false),
        ("llama", true),
        ("gpt2", false),
        ("gpt2", true),
    ] {
        for site in [Site::plain(), Site::mesh(3, Policy::Stored)] {
            let mut model = open(name).load(&site.device).unwrap();
            if lora {
                model = seeded(Lora::new(2).apply(model, 0).unwrap());
            }
            let table = model.param_table().unwrap();
            let last = table
                .iter()
                .rfind(|row| row.shape.len() == 2 && row.frozen_elements == 0)
                .unwrap();
            model
                .freeze_part(Part::of(&last.name).slice(1, 1..9))
                .unwrap();
            let run = |recompute| {
                let model = model.clone().with_recompute(recompute);
                let loss = model.loss(site.split(indices([4, 9], 263, 0, &site.device)));
                gradients(&model, &Gradients::of(&model, loss.backward()))
            };
            assert_all_close(&run(true), &run(false), 1e-6);
        }
    }
}

#[test]
fn recomputation_holds_one_block_at_a_time() {
    let peak = |recompute| {
        let mesh = Mesh::cpu(3).unwrap();
        let model = open("llama")
            .load(&mesh.device().autodiff())
            .unwrap()
            .with_recompute(recompute);
        let _grads = model
            .loss(mesh.split(indices([9, 200], 263, 0, &mesh.device().autodiff())))
            .backward();
        mesh.report().unwrap().members[0].peak_bytes
    };
    assert!(
        peak(true) < peak(false) * 6 / 10,
        "{} of {}",
        peak(true),
        peak(false)
    );
}

#[derive(Module, Debug)]
struct Noisy {
    normed: Normed,
    dropout: Dropout,
    unused: Linear,
}

#[test]
fn recomputation_repeats_dropout_and_updates_statistics_once() {
    let run = |recompute: bool| {
        let mesh = Mesh::cpu(3).unwrap();
        let unused = seeded(LinearConfig::new(2, 2).init(&plain()));
        let block = Noisy {
            normed: Normed::new(&plain()),
            dropout: DropoutConfig::new(0.4).init(),
            unused,
        };
        let (block, device) = (mesh.shard(block).unwrap(), mesh.device().autodiff());
        device.seed(1);
        let forward = |block: &Noisy, x| {
            block
                .normed
                .norm
                .forward(block.dropout.forward(block.normed.layer.forward(x)))
        };
        let x = mesh.split(noise([5, 7], 0, &device));
        let y = if recompute {
            ops::recompute(&block, x, forward)
        } else {
            forward(&block, x)
        };
        let grads = Gradients::of(&block, block.dropout.forward(y).tanh().mean().backward());

        let mut results = gradients(&block, &grads);
        results.insert(
            "mean".into(),
            block.read_param("normed.norm.running_mean").unwrap(),
        );
        results.insert(
            "next draw".into(),
            download(&block.dropout.forward(noise([5, 7], 0, &device))).unwrap(),
        );
        results
    };
    assert_all_close(&run(true), &run(false), 1e-6);
}
