//! Moves by name, between plain devices and meshes.

use burn::{
    module::{Lora, ParamId},
    nn::{LinearConfig, PositionalEncodingConfig},
    optim::AdamConfig,
    prelude::*,
};
use burn_shard::{Gradients, Mesh, NamedParams, Optimizer, Part, Placement, Policy};

use crate::support::*;

fn prepared() -> Mlp {
    let mut model = seeded(Mlp::new(&plain()).apply_lora(Lora::new(2, 4.0)));
    model.unfreeze_matching(regex("output.bias")).unwrap();
    model
        .freeze_part(Part::of("hidden.weight.lora.b").slice(1, 3..9))
        .unwrap();
    model
}

fn identities(model: &impl Module) -> Vec<(String, Vec<String>, ParamId, usize)> {
    let table = model.param_table().unwrap();
    table
        .iter()
        .map(|row| {
            (
                row.name.clone(),
                row.aliases.clone(),
                row.id,
                row.frozen_elements,
            )
        })
        .collect::<Vec<_>>()
}

#[test]
fn training_goes_on_as_if_nothing_had_moved() {
    for optimizer in [adamw(), Optimizer::new(AdamConfig::new().build())] {
        let sites = Site::all();
        let want = Site::plain().train(prepared(), &mut optimizer.clone(), 0..2 * sites.len());
        let (mut model, mut optimizer) = (prepared(), optimizer);
        let before = model.param_table().unwrap();
        for (step, site) in sites.iter().chain(sites.iter().rev()).enumerate() {
            // Gradients from before a move serve after it.
            let grads = model.gradients(noise([5, 7], step, &model.hidden.weight.device()));
            model.move_to(&site.device).unwrap();
            model = optimizer.step(0.05, model, grads).unwrap();
        }
        assert_eq!(model.param_table().unwrap(), before);
        assert_all_close(&weights(&model), &weights(&want), 2e-5);
        assert!(
            sites
                .iter()
                .flat_map(|site| &site.mesh)
                .flat_map(held)
                .all(|bytes| bytes == 0)
        );
    }
}

#[test]
fn groups_move_apart_and_the_model_still_trains() {
    let (four, two) = (Site::mesh(4, Policy::Stored), Site::mesh(2, Policy::Stored));
    let (mut optimizer, start) = (adamw(), four.put(prepared()));
    let before = identities(&start);
    let mut model = four.train(start, &mut optimizer, 0..1);
    model
        .move_matching(regex(r"hidden\.weight$|lora\.b"), &two.device)
        .unwrap();
    model.move_matching(regex("bias"), &Device::flex()).unwrap();
    assert_eq!((model.devices().len(), identities(&model)), (3, before));

    for step in 1..3 {
        let grads = model
            .on_device(&four.device)
            .unwrap()
            .gradients(four.batch(step));
        model = optimizer.step(0.05, model, grads).unwrap();
    }
    assert_all_close(
        &weights(&model),
        &weights(&Site::plain().train(prepared(), &mut adamw(), 0..3)),
        2e-5,
    );
}

#[test]
fn moving_one_name_of_a_tie_moves_the_weight() {
    let (mesh, ids) = (Mesh::cpu(3).unwrap(), || indices([3, 6], 263, 0, &plain()));
    let mut model = open("llama").load(&plain()).unwrap();
    let want = gradients(&model, &Gradients::of(&model, model.loss(ids()).backward()));
    model
        .move_matching(regex("lm_head"), &mesh.device())
        .unwrap();
    assert_eq!(held(&mesh), [88, 88, 87].map(|rows| rows * 28 * 4));
    assert_all_close(
        &gradients(&model, &Gradients::of(&model, model.loss(ids()).backward())),
        &want,
        1e-6,
    );
}

#[test]
fn a_policy_follows_its_weight_to_another_mesh() {
    let (mut model, other) = (Site::mesh(3, Policy::Stored).mlp(), Mesh::cpu(5).unwrap());
    model.set_policy(regex("hidden"), Policy::Whole).unwrap();
    model.move_to(&other.device()).unwrap();
    assert_eq!(
        other.placement(&model.hidden.weight.val()),
        Ok(Placement::Replicated)
    );
    assert!(is_spread(
        &other.placement(&model.output.weight.val()).unwrap()
    ));
}

/// tracel-ai/burn#5524: evaluating and moving a model unfroze it.
#[test]
fn the_frozen_set_and_the_flags_outlast_evaluation_and_a_move() {
    let site = Site::mesh(3, Policy::Stored);
    let mut model = Normed::new(&plain());
    model.freeze_matching(regex("^norm")).unwrap();
    model
        .freeze_part(Part::of("layer.weight").slice(1, 2..5))
        .unwrap();
    let (before, values) = (identities(&model), weights(&model));

    let mut model = model.valid();
    model.move_to(&site.device).unwrap();
    let model = model.train();
    let grads = model.gradients(site.batch(0));
    let model = adamw().step(0.1, model, grads).unwrap();
    assert!(identities(&model) == before && !model.norm.training.is_enabled());
    assert!(
        weights(&model.valid())
            .iter()
            .all(|(name, value)| (*value == values[name]) == name.starts_with("norm"))
    );
}

#[test]
fn a_move_mends_what_to_device_cut_off() {
    let site = Site::mesh(3, Policy::Stored);
    let mut model = prepared().to_device(&site.device);
    assert_eq!(
        model
            .param_table()
            .unwrap()
            .get("output.bias")
            .unwrap()
            .frozen_elements,
        0
    );
    model.move_to(&site.device).unwrap();
    let want = Site::plain().train(prepared(), &mut adamw(), 0..1);
    assert_all_close(
        &weights(&site.train(model, &mut adamw(), 0..1)),
        &weights(&want),
        1e-5,
    );
}

#[test]
fn constant_tensors_move_with_their_module() {
    let mesh = Mesh::cpu(3).unwrap();
    let model = (
        seeded(LinearConfig::new(4, 4).init(&plain())),
        PositionalEncodingConfig::new(4).init(&plain()),
    );
    let forward = |model: &(nn::Linear, nn::PositionalEncoding), x| {
        model.0.forward(model.1.forward(x)).into_data()
    };
    let want = forward(&model, noise([3, 5, 4], 0, &plain()));
    assert_close(
        &forward(
            &mesh.shard(model).unwrap(),
            mesh.split(noise([3, 5, 4], 0, &plain())),
        ),
        &want,
        1e-6,
        "output",
    );
}
