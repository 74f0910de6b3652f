//! The parameter table, and reading and writing by name.

use burn::{
    module::{Lora, ParamGroup},
    nn::LinearConfig,
    optim::{AdamConfig, SgdConfig},
    prelude::*,
    tensor::DType,
};
use burn_shard::{
    AdamWConfig, Error, Gradients, Mesh, NamedParams, Optimizer, Part, Policy, download,
};

use crate::support::*;

/// deepspeedai/DeepSpeedExamples#659: every sharded weight was listed with a size of 0.
#[test]
fn the_table_is_the_same_before_and_after_sharding() {
    let listed = |model: &burn_shard_llm::CausalLm| {
        let table = model.param_table().unwrap();
        table
            .iter()
            .map(|row| {
                (
                    row.name.clone(),
                    row.aliases.clone(),
                    row.shape.clone(),
                    row.id,
                )
            })
            .collect::<Vec<_>>()
    };
    let (model, mesh) = (open("llama").load(&plain()).unwrap(), Mesh::cpu(4).unwrap());
    let before = listed(&model);
    let model = mesh.shard(model).unwrap();
    assert_eq!(listed(&model), before);
    assert_eq!(before[0].1, ["lm_head.weight"]);

    let table = model.param_table().unwrap();
    let bytes = |member: usize| {
        table
            .iter()
            .map(|row| row.member_bytes[member])
            .sum::<u64>()
    };
    assert_eq!([0, 1, 2, 3].map(bytes).to_vec(), held(&mesh));
    assert_eq!(mesh.report().unwrap().moved_bytes(), 0);
}

#[test]
fn the_table_prints_every_kind_of_row() {
    let mut model = Mesh::cpu(3).unwrap().shard(Normed::new(&plain())).unwrap();
    model
        .freeze_part(Part::of("layer.weight").slice(0, ..2))
        .unwrap();
    model.freeze_matching(regex("beta")).unwrap();
    let expected = "\
name               shape    dtype  placement                     bytes per member  frozen    tied to
layer.weight       [7, 13]  f32    stored on dim 1 as [5, 4, 4]  [140, 112, 112]   26 of 91
norm.gamma         [13]     f32    replicated                    [52, 52, 52]      no
norm.beta          [13]     f32    replicated                    [52, 52, 52]      all
norm.running_mean  [13]     f32    replicated                    [52, 52, 52]      buffer
norm.running_var   [13]     f32    replicated                    [52, 52, 52]      buffer
seen               [1]      i32    replicated                    [4, 4, 4]         buffer
117 parameters, 78 of them trainable";
    assert_eq!(model.param_table().unwrap().to_string(), expected);
    assert_eq!(model.valid().param_table().unwrap().to_string(), expected);
}

#[test]
fn listing_and_freezing_initialise_nothing() {
    let mut model = (
        LinearConfig::new(4, 5).init(&plain()),
        nn::BatchNormConfig::new(5).init(&plain()),
    );
    model.freeze_matching(regex("bias")).unwrap();
    model
        .freeze_part(Part::of("0.weight").slice(1, 3..))
        .unwrap();
    let table = model.param_table().unwrap();
    assert_eq!(
        table
            .iter()
            .map(|row| row.frozen_elements)
            .collect::<Vec<_>>(),
        [8, 5, 0, 0, 0, 0]
    );
    assert!(table.iter().all(|row| row.is_initialized == row.is_buffer));
    assert!(!model.0.weight.is_initialized() && !model.1.gamma.is_initialized());
}

#[test]
fn a_write_reaches_the_forward_pass_and_the_step() {
    let block = noise([3, 6], 7, &plain());
    let mut reference = Mlp::new(&plain());
    let edit = |old: Tensor<2>| {
        old.without_autodiff()
            .slice_assign([2..5, 4..10], block.clone().inner())
            .autodiff()
            .require_grad()
    };
    reference.hidden.weight = reference.hidden.weight.map(edit);
    reference.output.weight = reference
        .output
        .weight
        .map(|old| (old.detach().set_require_grad(false) * 2.0).require_grad());
    let want = weights(&Site::plain().train(reference, &mut adamw(), 0..2));

    for site in Site::all() {
        let (mut model, part) = (
            site.mlp(),
            Part::of("hidden.weight").slice(0, 2..5).slice(1, 4..=9),
        );
        let before = model.param_table().unwrap();
        model.write_param(part.clone(), block.to_data()).unwrap();
        model
            .edit_param("output.weight", |old: Tensor<2>| old * 2.0)
            .unwrap();
        assert_eq!(model.read_param(part).unwrap(), block.to_data());
        assert_eq!(model.param_table().unwrap(), before);
        assert_all_close(
            &weights(&site.train(model, &mut adamw(), 0..2)),
            &want,
            1e-5,
        );
    }
}

#[test]
fn frozen_weights_ties_and_buffers_are_written_too() {
    for site in Site::all() {
        let mut model = site.put(open("gpt2").load(&plain()).unwrap());
        model.freeze_matching(regex("wte")).unwrap();
        model
            .write_param(Part::of("lm_head.weight").slice(0, 100..101), [[0.25; 35]])
            .unwrap();
        let all = weights(&model);
        assert_eq!(all["lm_head.weight"], all["transformer.wte.weight"]);
        assert_eq!(floats(&all["lm_head.weight"])[3500..3535], [0.25; 35]);
        assert_eq!(model.param_table().unwrap()[0].trainable_elements(), 0);

        let mut model = site.put(Normed::new(&plain()));
        // This leaves an update of the statistics pending, which must not overwrite the write.
        model.gradients(site.batch(0));
        model.write_param("norm.running_mean", [3.0; 13]).unwrap();
        model.write_param("seen", [41]).unwrap();
        assert_eq!(
            floats(&weights(&model.valid())["norm.running_mean"]),
            [3.0; 13]
        );
        assert_eq!(model.seen.val().into_scalar::<i32>(), 41);
    }
}

#[test]
fn a_members_shard_is_read_and_written() {
    let site = Site::mesh(4, Policy::Stored);
    let mut model = site.put(seeded(LinearConfig::new(3, 2).init(&plain())));
    let shard = |member| Part::of("weight").shard(member);
    let whole = floats(&model.read_param("weight").unwrap());
    assert_eq!(floats(&model.read_param(shard(2)).unwrap()), whole[4..]);
    assert_eq!(
        model.read_param(shard(3)).unwrap().shape().as_slice(),
        [0, 2]
    );
    model.write_param(shard(1), [[8.0, 9.0]]).unwrap();
    assert_eq!(
        floats(&model.weight.val().into_data()),
        [whole[0], whole[1], 8.0, 9.0, whole[4], whole[5]]
    );
    assert_eq!(
        model.read_param(Part::of("bias").shard(3)),
        model.read_param("bias")
    );
}

/// deepspeedai/DeepSpeed#7117: a gradient could be read, but not set.
#[test]
fn a_gradient_is_read_doubled_and_stepped() {
    let (name, start) = ("output.weight", Mlp::new(&plain()));
    let grad = start
        .gradients(noise([5, 7], 0, &plain()))
        .get::<2>(start.output.weight.id)
        .unwrap();
    let want = (start.output.weight.val().inner() - grad.clone() * 0.2).into_data();
    for site in Site::all() {
        let model = site.mlp();
        let mut grads = model.gradients(site.batch(0));
        let members = site.mesh.as_ref().map_or(1, |mesh| mesh.members().len());
        let shards =
            (0..members).map(|member| grads.read(&model, Part::of(name).shard(member)).unwrap());
        let joined: Vec<f32> = shards.flat_map(|shard| floats(&shard)).collect();
        assert_close(
            &TensorData::new(joined.clone(), [13, 11]),
            &grad.to_data(),
            1e-6,
            "shards",
        );

        let doubled = TensorData::new(joined.iter().map(|g| 2.0 * g).collect(), [13, 11]);
        grads.write(&model, name, doubled).unwrap();
        let model = Optimizer::new(SgdConfig::new().build())
            .step(0.1, model, grads)
            .unwrap();
        assert_close(&model.read_param(name).unwrap(), &want, 1e-6, name);
    }
}

#[test]
fn optimizer_state_is_read_and_written() {
    let optimizers = [
        (AdamWConfig::new().init(), "moment_1"),
        (
            Optimizer::new(AdamConfig::new().build()),
            "momentum.moment_1",
        ),
    ];
    for site in Site::all() {
        for (mut optimizer, key) in optimizers.clone() {
            let (model, name) = (site.mlp(), "output.weight");
            let grads = model.gradients(site.batch(0));
            let grad = floats(&grads.read(&model, name).unwrap());
            let model = optimizer.step(0.1, model, grads).unwrap();
            assert!(
                optimizer
                    .state_keys(&model, name)
                    .unwrap()
                    .contains(&key.to_owned())
            );
            let want = TensorData::new(grad.iter().map(|g| 0.1 * g).collect(), [13, 11]);
            assert_close(
                &optimizer.read_state(&model, name, key).unwrap(),
                &want,
                1e-6,
                key,
            );

            // With no gradient and no first moment, these rows have no reason to move.
            optimizer
                .write_state(&model, Part::of(name).slice(0, 3..6), key, [[0.0; 11]; 3])
                .unwrap();
            let (before, mut zeros) = (floats(&model.read_param(name).unwrap()), Gradients::new());
            zeros
                .write(&model, Part::of(name).slice(0, ..1), [[0.0; 11]])
                .unwrap();
            let after = floats(
                &optimizer
                    .step(0.1, model, zeros)
                    .unwrap()
                    .read_param(name)
                    .unwrap(),
            );
            assert!((0..143).all(|i| (before[i] == after[i]) == (33..66).contains(&i)));
        }
    }
}

#[test]
fn a_bad_request_names_the_parameter_and_changes_nothing() {
    for site in Site::all() {
        let (mut model, weight) = (site.mlp(), || Part::of("hidden.weight"));
        let before = (weights(&model), model.param_table().unwrap());
        let error = model.read_param("hiden.weight").unwrap_err();
        assert!(
            matches!(&error, Error::NoMatch { nearest, .. } if nearest[0] == "hidden.weight"),
            "{error}"
        );
        assert_says(
            model.freeze_matching(regex("^outptu")),
            "`^outptu`; the nearest names are `output.",
        );
        assert_says(
            model.freeze_matching(ParamGroup::from_paths(vec!["hidden.bias", "hidden"])),
            "matches `hidden`",
        );
        assert_says(
            model.freeze_matching(regex("bias").exclude(regex("head"))),
            "matches `head`",
        );
        assert_says(
            model.freeze_matching(regex(".")),
            "`hidden.weight`: freezing it and 3 more would leave nothing",
        );
        assert_says(
            model.move_matching(regex("none"), &Device::flex()),
            "matches `none`",
        );
        assert_says(
            model.write_param(weight(), [[1.0; 7]; 13]),
            "`hidden.weight`: the values have the shape [13, 7], not [7, 13]",
        );
        assert_says(
            model.write_param("output.bias", [f32::NAN; 11]),
            "`output.bias`: value 0 is NaN",
        );
        assert_says(
            model.write_param("output.bias", [1e39f64; 11]),
            "which F32 cannot hold",
        );
        assert_says(
            model.write_param("output.bias", [true; 11]),
            "cannot take values of Bool",
        );
        assert_says(
            model.freeze_part(weight().slice(1, 5..14)),
            "5..14 is out of range for dimension 1 of [7, 13]",
        );
        assert_says(model.freeze_part(weight().slice(2, ..1)), "no dimension 2");
        assert_says(model.freeze_part(weight().slice(0, 3..3)), "leaves nothing");
        assert_says(
            model.freeze_where("hidden.weight", [true; 7]),
            "the shape [7]",
        );
        assert_says(model.read_param(weight().shard(9)), "no member 9");
        assert_says(
            model.edit_param(weight(), |w: Tensor<2>| w / 0.0),
            "`hidden.weight`: a value is not finite",
        );
        assert_says(
            model.edit_param(weight(), |w: Tensor<2>| w.transpose()),
            "the shape [13, 7]",
        );
        assert_says(
            model.edit_param(weight(), |w: Tensor<1>| w),
            "not floats of rank 1",
        );
        assert_says(
            Gradients::new().read(&model, weight()),
            "`hidden.weight`: it has no gradient",
        );
        assert_says(
            adamw().read_state(&model, weight(), "exp_avg"),
            r#"no `exp_avg`, but ["moment_1", "moment_2"]"#,
        );
        assert_says(
            adamw().write_state(&model, "output.bias", "moment_2", [-1.0; 11]),
            "cannot be negative",
        );
        assert_eq!((weights(&model), model.param_table().unwrap()), before);
    }
    let mut adapted = Mlp::new(&plain()).apply_lora(Lora::new(2, 2.0));
    assert_says(
        adapted.unfreeze_part(Part::of("hidden.weight").slice(0, ..1)),
        "the reparameterization `lora`",
    );
    let mut normed = Normed::new(&plain());
    assert_says(normed.freeze_matching(regex("running")), "it is a buffer");
    assert_says(normed.write_param("seen", [0.5]), "cannot take values of");
    assert_says(normed.write_param("seen", [1i64 << 40]), "I32 cannot hold");
    assert_eq!(download(&normed.seen.val()).unwrap().dtype(), DType::I32);
}

#[test]
fn an_edit_that_panics_leaves_the_model_whole() {
    let mut model = Mlp::new(&plain());
    let edit = std::panic::AssertUnwindSafe(|| {
        model.edit_param("hidden.weight", |_: Tensor<2>| panic!("on purpose"))
    });
    assert!(std::panic::catch_unwind(edit).is_err());
    assert_eq!(weights(&model), weights(&Mlp::new(&plain())));
}
