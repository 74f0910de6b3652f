//! Perturbations against their definitions. The command's tests check five of them against PyTorch.

use burn::{
    module::{Param, ParamGroup},
    nn::{Linear, LinearConfig},
    optim::SgdConfig,
    prelude::*,
    tensor::FloatDType,
};
use burn_shard::{
    FreeLb, Gradients, Mesh, Mezo, NamedParams, Optimizer, Part, Perturbation, Policy, download,
};

use crate::support::*;

fn distance(a: &Named, b: &Named) -> f32 {
    let pairs = a
        .iter()
        .flat_map(|(name, value)| floats(value).into_iter().zip(floats(&b[name])));
    pairs.map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

/// facebookresearch/fairscale#989: each rank moved its own shard by the whole radius.
#[test]
fn sam_moves_the_whole_model_by_eps_on_any_mesh() {
    let (sam, mut first) = (Perturbation::sam().with_eps(0.3), None);
    for site in [1, 2]
        .map(|members| Site::mesh(members, Policy::Stored))
        .into_iter()
        .chain(Site::all())
    {
        let mut model = site.mlp();
        let (clean, grads) = (weights(&model), model.gradients(site.batch(0)));
        let moved = weights(&*sam.perturb(&mut model, &grads).unwrap());
        assert!((distance(&moved, &clean) - 0.3).abs() < 1e-6);
        assert_eq!(weights(&model), clean);

        let grads = sam
            .gradients(&mut model, |model| model.gradients(site.batch(0)))
            .unwrap();
        let stepped = weights(&adamw().step(0.05, model, grads).unwrap());
        assert_all_close(&stepped, first.get_or_insert(stepped.clone()), 1e-5);
    }
}

/// huggingface/accelerate#2951: the second backward pass ran on the clean weights.
#[test]
fn fgm_makes_one_update_from_both_gradients() {
    let (start, x) = (Mlp::new(&plain()), noise([5, 7], 0, &plain()));
    let grad = |model: &Mlp| {
        model
            .gradients(x.clone())
            .get::<2>(model.hidden.weight.id)
            .unwrap()
    };
    let (clean, mut attacked) = (grad(&start), start.clone());
    let offset = clean.clone() / clean.clone().square().sum().sqrt().unsqueeze() * 0.5;
    attacked.hidden.weight =
        Param::from_tensor((start.hidden.weight.val().inner() + offset).autodiff());
    let want = (start.hidden.weight.val().inner() - (clean + grad(&attacked)) * 0.1).into_data();

    for site in Site::all() {
        let (mut model, fgm) = (
            site.mlp(),
            Perturbation::fgm(regex("hidden.weight")).with_eps(0.5),
        );
        let mut grads = model.gradients(site.batch(0));
        let attacked = fgm.perturb(&mut model, &grads).unwrap();
        grads.merge(attacked.gradients(site.batch(0)));
        attacked.restore();
        let model = Optimizer::new(SgdConfig::new().build())
            .step(0.1, model, grads)
            .unwrap();
        assert_close(
            &model.read_param("hidden.weight").unwrap(),
            &want,
            1e-6,
            "weight",
        );
    }
}

#[test]
fn perturbing_gathers_no_weight() {
    let site = Site::mesh(4, Policy::Stored);
    let (mesh, mut model) = (site.mesh.as_ref().unwrap(), site.mlp());
    let grads = model.gradients(site.batch(0));
    for method in [
        Perturbation::pgd(regex("weight")),
        Perturbation::awp(),
        Perturbation::asam(),
    ] {
        let before = mesh.report().unwrap().moved_bytes();
        let _moved = method.perturb(&mut model, &grads).unwrap();
        // At most two norms of each of two weights, a number from each member to the others.
        assert!(mesh.report().unwrap().moved_bytes() - before <= 4 * 4 * 12);
    }
}

#[test]
fn any_delta_is_added_by_name_and_taken_back_exactly() {
    for site in Site::all() {
        let mut model = site.mlp();
        model
            .freeze_part(Part::of("output.bias").slice(0, ..4))
            .unwrap();
        let clean = weights(&model);
        let deltas = [(
            Part::of("output.bias").slice(0, 2..6),
            TensorData::from([1e8f32; 4]),
        )];
        let perturbed = model.perturb(deltas).unwrap();
        let moved = floats(&perturbed.read_param("output.bias").unwrap());
        assert!((0..11).all(|i| (moved[i] > 1e7) == (4..6).contains(&i)));
        assert!(perturbed.loss(site.batch(0)).into_scalar::<f32>() > 1e14);
        perturbed.restore();
        assert_eq!(weights(&model), clean);
    }
}

#[test]
fn only_the_clean_pass_updates_running_statistics() {
    for site in Site::all() {
        let (once, mut twice) = (
            site.put(Normed::new(&plain())),
            site.put(Normed::new(&plain())),
        );
        once.gradients(site.batch(0));
        Perturbation::sam()
            .with_eps(2.0)
            .gradients(&mut twice, |model| model.gradients(site.batch(0)))
            .unwrap();
        assert_eq!(weights(&twice.valid()), weights(&once.valid()));
    }
}

#[test]
fn a_perturbation_that_would_do_nothing_is_an_error() {
    let (mut model, none) = (Mlp::new(&plain()), Gradients::new());
    let grads = model.gradients(noise([5, 7], 0, &plain()));
    model.freeze_matching(regex("output")).unwrap();
    let mut refusal = |method: Perturbation, grads, expected| {
        assert_says(method.perturb(&mut model, grads), expected)
    };
    refusal(Perturbation::fgm(regex("embed")), &grads, "matches `embed`");
    refusal(
        Perturbation::fgm(regex("output")),
        &grads,
        "`output.weight`: it is frozen",
    );
    refusal(
        Perturbation::fgm(regex("hidden")),
        &none,
        "`hidden.weight`: it has no gradient",
    );
    refusal(
        Perturbation::sam(),
        &none,
        "`hidden.weight`: it has no gradient",
    );
    refusal(
        Perturbation::awp().with_params(regex("bias")),
        &grads,
        "two or more dimensions",
    );
    refusal(
        Perturbation::sam().with_eps(f64::NAN),
        &grads,
        "eps cannot be NaN",
    );
    assert_says(
        model.perturb([("output.bias", TensorData::from([1.0; 11]))]),
        "it is frozen",
    );
    assert_says(
        model.perturb([("hidden.bias", TensorData::from([f32::INFINITY; 13]))]),
        "not finite",
    );

    let mut zeros = Gradients::new();
    zeros.write(&model, "hidden.bias", [0.0; 13]).unwrap();
    assert_eq!(
        weights(&*Perturbation::sam().perturb(&mut model, &zeros).unwrap()),
        weights(&Mlp::new(&plain()))
    );
}

/// pytorch/pytorch#172543: a graph that was used again gave wrong gradients.
#[test]
#[should_panic(expected = "does not support retain_graph")]
fn a_graph_cannot_be_used_twice() {
    let site = Site::mesh(3, Policy::Stored);
    let loss = site.mlp().loss(site.batch(0));
    loss.backward();
    loss.backward();
}

#[test]
fn freelb_follows_its_definition() {
    const LENS: [usize; 3] = [4, 1, 3];
    let (steps, alpha, init, eps) = (3, 0.3, 0.8, 0.6);
    let tokens = TensorData::new((0..12).map(|i| i % 4 < LENS[i / 4]).collect(), [3, 4]);
    let loss = |layer: &Linear, offset: Tensor<3>| {
        let kept = Tensor::<2, Bool>::from_data(tokens.clone(), &offset.device())
            .float()
            .unsqueeze_dim(2);
        (layer
            .forward(noise([3, 4, 7], 0, &offset.device()) + offset)
            .tanh()
            * kept)
            .sum()
    };
    let layer = || seeded(LinearConfig::new(7, 5).init(&plain()));

    let mut first_start = None;
    for site in Site::all() {
        let (model, mut offsets) = (site.put(layer()), Vec::new());
        let freelb = FreeLb::new()
            .with_steps(steps)
            .with_alpha(alpha)
            .with_init(init)
            .with_eps(eps);
        let got = freelb.gradients(
            &model,
            Tensor::from_data(tokens.clone(), &site.device),
            7,
            5,
            |offset| {
                offsets.push(floats(&download(&offset).unwrap()));
                loss(&model, offset)
            },
        );
        let mut offset = offsets[0].clone();
        assert_eq!(offset, *first_start.get_or_insert(offset.clone()));
        for (row, len) in offset.chunks(28).zip(LENS) {
            let largest = row[..len * 7].iter().fold(0.0f32, |a, b| a.max(b.abs()))
                * (len as f32 * 7.0).sqrt();
            assert!(
                (0.5 * init..=init).contains(&f64::from(largest))
                    && row[len * 7..].iter().all(|x| *x == 0.0)
            );
        }

        let (reference, mut want) = (layer(), Gradients::new());
        let length = |row: &[f32]| row.iter().map(|x| x * x).sum::<f32>().sqrt();
        for _ in 0..steps {
            let leaf = Tensor::<3>::from_data(TensorData::new(offset.clone(), [3, 4, 7]), &plain())
                .require_grad();
            let backward = (loss(&reference, leaf.clone()) / steps as f64).backward();
            let slope = floats(&leaf.grad(&backward).unwrap().into_data());
            want.accumulate(&reference, backward);
            for (row, slope) in offset.chunks_mut(28).zip(slope.chunks(28)) {
                row.iter_mut()
                    .zip(slope)
                    .for_each(|(x, h)| *x += alpha as f32 * h / length(slope).max(1e-8));
                let shrink = (eps as f32 / length(row)).min(1.0);
                row.iter_mut().for_each(|x| *x *= shrink);
            }
        }
        assert_all_close(
            &gradients(&model, &got.unwrap()),
            &gradients(&reference, &want),
            1e-5,
        );
    }
}

#[test]
fn mezo_follows_its_definition() {
    let (lr, eps, decay, mut first_noise) = (0.05, 0.1, 0.5, None);
    let mezo = Mezo::new(3).with_eps(eps).with_weight_decay(decay);
    for site in Site::all() {
        let mut model = site.mlp();
        model.freeze_matching(regex("output.bias")).unwrap();
        model
            .freeze_part(Part::of("hidden.weight").slice(0, ..2))
            .unwrap();
        let start = weights(&model);
        let names = ["hidden.weight", "hidden.bias", "output.weight"];
        let z: Named = names
            .map(|name| (name.to_owned(), mezo.direction(7, &model, name).unwrap()))
            .into();
        assert_all_close(&z, first_noise.get_or_insert(z.clone()), 1e-3);
        assert_ne!(
            z["hidden.bias"],
            mezo.direction(8, &model, "hidden.bias").unwrap()
        );

        let moved = |scale: f64, shrink: f64| {
            let mut moved = Mlp::new(&plain());
            for name in names {
                let shrink = |z: f32| {
                    if z == 0.0 || name.ends_with("bias") {
                        1.0
                    } else {
                        shrink as f32
                    }
                };
                let values = floats(&start[name]).into_iter().zip(floats(&z[name]));
                let values = values
                    .map(|(w, z)| shrink(z) * w + scale as f32 * z)
                    .collect();
                moved
                    .write_param(name, TensorData::new(values, start[name].shape().clone()))
                    .unwrap();
            }
            moved
        };
        let [up, down] = [eps, -eps].map(|eps| {
            moved(eps, 1.0)
                .loss(noise([5, 7], 0, &plain()))
                .into_scalar::<f64>()
        });
        let slope = (up - down) / (2.0 * eps);

        let step = mezo
            .step(7, lr, &mut model, |model| model.loss(site.batch(0).inner()))
            .unwrap();
        assert!(
            (step.slope - slope).abs() < 1e-5 && (step.losses[0] - up).abs() < 1e-6,
            "{step:?}"
        );
        assert_all_close(
            &weights(&model),
            &weights(&moved(-lr * slope, 1.0 - lr * decay)),
            1e-5,
        );
        assert_eq!(
            floats(&weights(&model)["hidden.weight"])[..26],
            floats(&start["hidden.weight"])[..26]
        );
        assert_says(
            mezo.step(8, lr, &mut model, |model| {
                model.loss(site.batch(0).inner()) / 0.0
            }),
            "loss cannot be inf",
        );
    }
}

/// princeton-nlp/MeZO#42: adding and subtracting the noise made the weights drift.
#[test]
fn a_thousand_mezo_steps_at_rate_zero_in_bf16_change_no_bit() {
    let site = Site::mesh(3, Policy::Stored);
    let (mut model, x) = (
        site.put(seeded(LinearConfig::new(7, 3).init(&plain()))),
        site.batch(0).inner().cast(FloatDType::BF16),
    );
    let before = weights(&model);
    for step in 0..1000 {
        Mezo::new(0)
            .step(step, 0.0, &mut model, |model| {
                model
                    .in_precision(FloatDType::BF16)
                    .unwrap()
                    .forward(x.clone())
                    .sum()
            })
            .unwrap();
    }
    assert_eq!(weights(&model), before);
}

#[test]
fn mezo_holds_no_second_copy_of_the_weights() {
    let mesh = Mesh::cpu(3).unwrap();
    let layer = |_| {
        LinearConfig::new(60, 60)
            .with_bias(false)
            .init(&mesh.device().autodiff())
    };
    let mut layers = mesh.shard((0..30).map(layer).collect::<Vec<_>>()).unwrap();
    layers
        .freeze_matching(ParamGroup::from_path("0.weight"))
        .unwrap();
    let x = mesh.split(noise([3, 60], 0, &mesh.device()));
    Mezo::new(0)
        .step(0, 0.1, &mut layers, |layers| {
            layers.iter().fold(x.clone(), |x, l| l.forward(x)).sum()
        })
        .unwrap();
    // The shares of 30 weights, one noisy share, and that gathered.
    assert!(
        mesh.report()
            .unwrap()
            .members
            .iter()
            .all(|member| member.peak_bytes < 35 * 4 * 60 * 20)
    );
}
