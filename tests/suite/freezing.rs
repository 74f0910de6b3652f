//! Freezing by group and by element, and the optimizers that the driver runs.

use burn::{
    module::{Param, ParamGroup},
    nn::{Linear, LinearConfig},
    optim::{self, GradientsParams, SgdConfig, decay::WeightDecayConfig, momentum::MomentumConfig},
    prelude::*,
};
use burn_shard::{Gradients, Mesh, NamedParams, Optimizer, Part, Policy};

use crate::support::*;

fn sgd() -> SgdConfig {
    SgdConfig::new()
        .with_momentum(Some(MomentumConfig::new()))
        .with_weight_decay(Some(WeightDecayConfig::new(0.3)))
}

fn optimizers() -> [Optimizer; 6] {
    [
        adamw(),
        Optimizer::new(sgd().build()),
        Optimizer::new(optim::AdamWConfig::new().with_weight_decay(0.5).build()),
        Optimizer::new(optim::LionConfig::new().build()),
        Optimizer::new(optim::LambConfig::new().build()),
        Optimizer::new(optim::AdafactorConfig::new().build()),
    ]
}

#[test]
fn the_driver_runs_burns_optimizers_as_burn_does() {
    let (mut model, mut own) = (Mlp::new(&plain()), sgd().init());
    for step in 0..3 {
        let grads = GradientsParams::from_grads(
            model.loss(noise([5, 7], step, &plain())).backward(),
            &model,
        );
        model = own.step(0.05, model, grads);
    }
    for site in Site::all() {
        let start = site.mlp();
        let placements = start.param_table().unwrap();
        let trained = site.train(start, &mut Optimizer::new(sgd().build()), 0..3);
        assert_all_close(&weights(&trained), &weights(&model), 1e-5);
        assert_eq!(trained.param_table().unwrap(), placements);
    }
}

#[test]
fn whole_weights_have_sharded_gradients_and_state() {
    for (mut optimizer, tensors) in [(adamw(), 2), (Optimizer::new(sgd().build()), 1)] {
        let site = Site::mesh(3, Policy::Whole);
        let (mesh, mut model) = (site.mesh.as_ref().unwrap(), site.mlp());
        model.set_policy(regex("output"), Policy::Stored).unwrap();
        assert_none_whole(mesh, &model, Some(&model.gradients(site.batch(0))));
        let _model = site.train(model, &mut optimizer, 0..2);
        let (state, weights) = (|rows: u64| rows * 18 + 24, |rows: u64| 91 + rows * 11 + 24);
        assert_eq!(
            held(mesh),
            [5u64, 4, 4].map(|rows| 4 * (weights(rows) + tensors * state(rows)))
        );
    }
}

/// huggingface/diffusers#1009: rows with a zeroed gradient still decayed.
#[test]
fn masked_elements_stay_bit_equal_under_any_optimizer() {
    let mut first = None;
    for site in Site::all() {
        let mut results = Named::new();
        for (index, mut optimizer) in optimizers().into_iter().enumerate() {
            // The masks come after momentum has built up, and their edges are inside shards.
            let mut model = site.train(site.mlp(), &mut optimizer, 0..2);
            model.freeze_matching(regex("output.weight")).unwrap();
            model
                .unfreeze_part(Part::of("output.weight").slice(0, 6..7))
                .unwrap();
            model
                .freeze_where(
                    "hidden.bias",
                    [[true; 4].as_slice(), &[false; 9]].concat().as_slice(),
                )
                .unwrap();
            let before = weights(&model);
            let after = weights(&site.train(model, &mut optimizer, 2..5));
            for (name, free) in [("output.weight", 66..77), ("hidden.bias", 4..13)] {
                let pairs = floats(&before[name])
                    .into_iter()
                    .zip(floats(&after[name]))
                    .enumerate();
                assert!(
                    pairs
                        .into_iter()
                        .all(|(i, (a, b))| (a.to_bits() != b.to_bits()) == free.contains(&i)),
                    "{optimizer:?}: {name}"
                );
            }
            results.extend(
                after
                    .into_iter()
                    .map(|(name, value)| (format!("{index} {name}"), value)),
            );
        }
        assert_all_close(&results, first.get_or_insert(results.clone()), 2e-5);
    }
}

#[test]
fn a_mask_zeroes_the_gradient_before_the_norm_and_for_burn_too() {
    for site in Site::all() {
        let mut model = site.mlp();
        let mut clean = gradients(&model, &model.gradients(site.batch(0)));
        let unmasked = model.gradients(site.batch(0));
        model
            .freeze_part(Part::of("output.weight").slice(0, ..9))
            .unwrap();
        let mut masked = floats(&clean["output.weight"]);
        masked[..99].fill(0.0);
        clean.insert("output.weight".into(), TensorData::new(masked, [13, 11]));

        let burns = GradientsParams::from_grads(model.loss(site.batch(0)).backward(), &model);
        assert_all_close(
            &gradients(&model, &Gradients::from_params(&model, burns).unwrap()),
            &clean,
            1e-6,
        );
        let mut optimizer = adamw();
        optimizer.step(0.1, model, unmasked).unwrap();
        let norm = clean
            .values()
            .flat_map(floats)
            .map(|g| f64::from(g * g))
            .sum::<f64>()
            .sqrt();
        assert!((optimizer.grad_norm().unwrap() / norm - 1.0).abs() < 1e-6);
    }
}

#[test]
fn frozen_elements_are_a_set() {
    let (mut model, weight) = (Site::mesh(3, Policy::Stored).mlp(), || {
        Part::of("hidden.weight")
    });
    let count = |model: &Mlp| model.param_table().unwrap()[0].frozen_elements;
    model.freeze_part(weight().slice(0, ..2)).unwrap();
    model.freeze_part(weight().slice(1, ..3)).unwrap();
    assert_eq!(count(&model), 26 + 15);
    model.freeze_part(weight().slice(0, 2..)).unwrap();
    assert!(count(&model) == 91 && !model.hidden.weight.is_require_grad());
    model.unfreeze_part(weight().shard(1)).unwrap();
    assert!(count(&model) == 63 && model.hidden.weight.is_require_grad());
    model.unfreeze_matching(regex("hidden")).unwrap();
    assert_eq!(count(&model), 0);
    // No mask is left for Burn's own records to hold.
    assert_eq!(
        weights(&Mlp::new(&plain()).load_record(model.clone().into_record())),
        weights(&model)
    );
}

fn stack(mesh: &Mesh, depth: usize) -> Vec<Linear> {
    let layer = |_| {
        LinearConfig::new(60, 60)
            .with_bias(false)
            .init(&mesh.device().autodiff())
    };
    mesh.shard((0..depth).map(layer).collect()).unwrap()
}

fn stack_gradients(mesh: &Mesh, layers: &Vec<Linear>) -> Gradients {
    let x = mesh.split(noise([3, 60], 0, &mesh.device().autodiff()));
    Gradients::of(
        layers,
        layers
            .iter()
            .fold(x, |x, layer| x.clone() + layer.forward(x))
            .sum()
            .backward(),
    )
}

const SHARE: u64 = 4 * 60 * 20;

/// deepspeedai/DeepSpeed#2615: frozen weights had gradients and moments.
#[test]
fn a_frozen_weight_costs_no_gradient_and_no_moments() {
    let mesh = Mesh::cpu(3).unwrap();
    let (mut layers, mut optimizer) = (stack(&mesh, 10), adamw());
    let grads = stack_gradients(&mesh, &layers);
    layers = optimizer.step(0.1, layers, grads).unwrap();
    let moment = optimizer
        .read_state(&layers, "0.weight", "moment_1")
        .unwrap();

    layers
        .freeze_matching(ParamGroup::all().exclude(regex("9")))
        .unwrap();
    for moments in [20, 2] {
        let grads = stack_gradients(&mesh, &layers);
        assert_eq!(held(&mesh), [(10 + 1 + moments) * SHARE; 3]);
        layers = optimizer.step(0.1, layers, grads).unwrap();
    }
    assert_eq!(
        optimizer
            .read_state(&layers, "0.weight", "moment_1")
            .unwrap(),
        moment
    );
}

/// pytorch/xla#5484: frozen layers above a trained one stayed gathered.
#[test]
fn frozen_layers_leave_no_gathered_copy() {
    let extra = |depth| {
        let mesh = Mesh::cpu(3).unwrap();
        let mut layers = stack(&mesh, depth);
        layers
            .freeze_matching(ParamGroup::all().exclude(regex("^0")))
            .unwrap();
        let _grads = stack_gradients(&mesh, &layers);
        assert_eq!(held(&mesh), [(depth as u64 + 1) * SHARE; 3]);
        mesh.report().unwrap().members[0].peak_bytes - depth as u64 * SHARE
    };
    // Each layer adds its activations, which are a twentieth of a share.
    assert!(extra(9) < extra(3) + SHARE, "{} and {}", extra(9), extra(3));
}

/// areal-project/AReaL#312: each rank clipped by its own shard's norm.
#[test]
fn a_tight_clip_gives_the_same_update_on_any_mesh() {
    let run = |site: Site| {
        let mut optimizer = Optimizer::new(SgdConfig::new().build()).with_clip(0.01);
        let mut results = weights(&site.train(site.mlp(), &mut optimizer, 0..1));
        results.insert(
            "norm".into(),
            TensorData::from([optimizer.grad_norm().unwrap()]),
        );
        results
    };
    let (start, want) = (weights(&Mlp::new(&plain())), run(Site::plain()));
    let moves = start
        .iter()
        .flat_map(|(name, value)| floats(value).into_iter().zip(floats(&want[name])));
    assert!(
        (moves.map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt() / (0.05 * 0.01) - 1.0).abs()
            < 1e-3
    );
    (1..=3).for_each(|members| {
        assert_all_close(&run(Site::mesh(members, Policy::Stored)), &want, 1e-6)
    });
}

/// anthonytorlucci/rlevo#183: Burn clips each tensor by itself.
#[test]
fn gradients_of_norm_3_and_4_are_clipped_together() {
    for site in Site::all() {
        let zeros = || Param::from_tensor(Tensor::<2>::zeros([2, 2], &plain()));
        let (model, mut grads) = (site.put((zeros(), zeros())), Gradients::new());
        grads.write(&model, "0", [[1.5; 2]; 2]).unwrap();
        grads.write(&model, "1", [[2.0; 2]; 2]).unwrap();
        let model = Optimizer::new(SgdConfig::new().build())
            .with_clip(1.0)
            .step(1.0, model, grads)
            .unwrap();
        assert_close(
            &model.read_param("0").unwrap(),
            &TensorData::from([[-0.3f32; 2]; 2]),
            1e-6,
            "norm 0.6",
        );
        assert_close(
            &model.read_param("1").unwrap(),
            &TensorData::from([[-0.4f32; 2]; 2]),
            1e-6,
            "norm 0.8",
        );
    }
}
