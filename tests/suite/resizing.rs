//! Growing and shrinking by name, against `cat` and `narrow` on a plain device.

use burn::{
    module::{Lora, Param},
    nn::{LinearConfig, LinearLayout},
    optim,
    prelude::*,
    tensor::module::embedding,
};
use burn_shard::{Fill, Gradients, NamedParams, Optimizer, Part, Policy};

use crate::support::*;

fn resized(data: TensorData, dim: usize, len: usize, fill: Fill) -> TensorData {
    let old = Tensor::<2>::from_data(data, &Device::flex());
    let Some(added @ 1..) = len.checked_sub(old.dims()[dim]) else {
        return old.narrow(dim, 0, len).into_data();
    };
    let mean = old.clone().mean_dim(dim).repeat_dim(dim, added);
    let new = if fill == Fill::Mean { mean } else { mean * 0.0 };
    Tensor::cat(vec![old, new], dim).into_data()
}

#[derive(Module, Debug)]
struct Tied {
    table: Param<Tensor<2>>,
    scale: Param<Tensor<1>>,
    head: Param<Tensor<2>>,
}

impl Tied {
    fn new(site: &Site) -> Self {
        let table = Param::from_tensor(noise([13, 7], 1, &plain()));
        site.put(Self {
            head: table.clone(),
            scale: Param::from_tensor(noise([1], 2, &plain())),
            table,
        })
    }

    fn step(self, site: &Site, optimizer: &mut Optimizer) -> Self {
        let ids = site.split(indices([5, 4], self.table.dims()[0], 3, &site.device));
        let hidden =
            embedding(self.table.val(), ids).flatten::<2>(0, 1) * self.scale.val().unsqueeze();
        let loss = hidden.matmul(self.head.val().transpose()).tanh().mean();
        let grads = Gradients::of(&self, loss.backward());
        optimizer.step(0.05, self, grads).unwrap()
    }
}

#[test]
fn a_resized_weight_keeps_its_values_tie_mask_moments_and_policy() {
    for site in Site::all() {
        for (dim, len, fill, frozen) in [
            (0, 17, Fill::Mean, 3 * 7),
            (0, 14, Fill::Zeros, 3 * 7),
            (0, 13, Fill::Mean, 3 * 7),
            (0, 9, Fill::Mean, 7),
            (0, 5, Fill::Zeros, 0),
            (1, 19, Fill::Mean, 3 * 7),
            (1, 2, Fill::Zeros, 3 * 2),
        ] {
            let mut optimizer = adamw();
            let mut model = Tied::new(&site).step(&site, &mut optimizer);
            model
                .freeze_part(Part::of("table").slice(0, 8..11))
                .unwrap();
            let moment = |model: &Tied, optimizer: &Optimizer, key| {
                optimizer.read_state(model, "head", key).unwrap()
            };
            let want = resized(model.read_param("table").unwrap(), dim, len, fill);
            let want_moments = ["moment_1", "moment_2"].map(|key| {
                (
                    key,
                    resized(moment(&model, &optimizer, key), dim, len, Fill::Zeros),
                )
            });
            let before = model.param_table().unwrap()[0].clone();

            model.resize_param("head", dim, len, fill).unwrap();
            optimizer.resize_state(&model, "head").unwrap();
            assert_close(&weights(&model)["table"], &want, 1e-6, "the table");
            assert_close(&weights(&model)["head"], &want, 1e-6, "the head");
            for (key, want) in &want_moments {
                assert_close(&moment(&model, &optimizer, key), want, 0.0, key);
            }
            let after = model.param_table().unwrap()[0].clone();
            assert_eq!((after.id, &after.aliases), (before.id, &before.aliases));
            assert_eq!(after.frozen_elements, frozen);
            assert_eq!(
                after.placement.as_ref().map(is_spread),
                before.placement.as_ref().map(is_spread)
            );
            assert_ne!(
                model
                    .step(&site, &mut optimizer)
                    .read_param("table")
                    .unwrap(),
                want
            );
        }
    }
}

#[test]
fn training_only_the_new_rows_leaves_the_others_bit_equal() {
    let mut results = Vec::new();
    for site in Site::all() {
        let mut optimizer = adamw();
        let mut model = Tied::new(&site).step(&site, &mut optimizer);
        model.freeze_matching(regex("table")).unwrap();
        let old = model.read_param("table").unwrap();
        model.resize_param("table", 0, 16, Fill::Mean).unwrap();
        assert_eq!(model.param_table().unwrap()[0].trainable_elements(), 0);
        let new_rows = Part::of("table").slice(0, 13..);
        model.unfreeze_part(new_rows.clone()).unwrap();
        optimizer.resize_state(&model, "table").unwrap();

        let start = model.read_param(new_rows.clone()).unwrap();
        for _ in 0..3 {
            model = model.step(&site, &mut optimizer);
        }
        assert_eq!(
            model.read_param(Part::of("table").slice(0, ..13)).unwrap(),
            old
        );
        assert_ne!(model.read_param(new_rows).unwrap(), start);
        results.push(weights(&model));
        assert_all_close(&results[results.len() - 1], &results[0], 1e-4);
    }
}

#[test]
fn the_state_of_burns_optimizers_follows_too() {
    let site = Site::mesh(3, Policy::Stored);
    for mut optimizer in [
        Optimizer::new(optim::AdamConfig::new().with_amsgrad(true).build()),
        Optimizer::new(optim::AdafactorConfig::new().build()),
    ] {
        let mut model = Tied::new(&site).step(&site, &mut optimizer);
        let state = |model: &Tied, optimizer: &Optimizer| {
            let keys = optimizer.state_keys(model, "table").unwrap().into_iter();
            Vec::from_iter(keys.map(|key| optimizer.read_state(model, "table", &key).unwrap()))
        };
        let before = state(&model, &optimizer);
        assert!(before.len() >= 2);
        model.resize_param("table", 0, 17, Fill::Mean).unwrap();
        optimizer.resize_state(&model, "table").unwrap();
        for (old, new) in before.into_iter().zip(state(&model, &optimizer)) {
            let rows = if old.shape()[0] == 13 { 17 } else { 1 };
            assert_close(&new, &resized(old, 0, rows, Fill::Zeros), 0.0, "the state");
        }
        let stepped = model
            .step(&site, &mut optimizer)
            .read_param("table")
            .unwrap();
        assert!(floats(&stepped).iter().all(|value| value.is_finite()));
    }
}

#[test]
fn buffers_and_lazy_transposed_weights_are_resized() {
    let site = Site::mesh(3, Policy::Stored);
    let mut model = site.put(Normed::new(&plain()));
    model.write_param("seen", [7]).unwrap();
    model.resize_param("seen", 0, 3, Fill::Zeros).unwrap();
    model
        .resize_param("norm.running_var", 0, 15, Fill::Mean)
        .unwrap();
    assert_eq!(floats(&model.read_param("seen").unwrap()), [7.0, 0.0, 0.0]);
    assert_eq!(
        floats(&model.read_param("norm.running_var").unwrap()),
        [1.0; 15]
    );

    let mut layer = LinearConfig::new(7, 5)
        .with_layout(LinearLayout::Col)
        .init(&site.device);
    layer.resize_param("weight", 0, 11, Fill::Zeros).unwrap();
    assert_eq!(
        layer.forward(noise([4, 11], 1, &site.device)).dims(),
        [4, 5]
    );
    assert_eq!(
        floats(&layer.read_param(Part::of("weight").slice(0, 7..)).unwrap()),
        [0.0; 20]
    );
}

#[test]
fn a_resize_that_cannot_be_done_changes_nothing() {
    let site = Site::mesh(3, Policy::Stored);
    let mut optimizer = adamw();
    let mut model = Tied::new(&site).step(&site, &mut optimizer);
    model.freeze_matching(regex("scale")).unwrap();
    model.freeze_part(Part::of("table").slice(0, ..6)).unwrap();
    let before = weights(&model);
    for (name, dim, len, cause) in [
        ("tabel", 0, 20, "no parameter matches `tabel`"),
        ("table", 2, 20, "has no dimension 2"),
        ("table", 0, 0, "cannot get the shape [0, 7]"),
        ("table", 0, usize::MAX, "1 to 2^40 elements"),
        ("table", 0, 6, "would leave nothing to train"),
    ] {
        assert_says(model.resize_param(name, dim, len, Fill::Mean), cause);
        assert_eq!(weights(&model), before);
    }
    model.resize_param("table", 0, 14, Fill::Mean).unwrap();
    let grads = Gradients::of(&model, model.table.val().sum().backward());
    assert_says(
        optimizer.step(0.1, model, grads),
        "call `Optimizer::resize_state`",
    );

    let mut adapted = site.mlp().apply_lora(Lora::new(2, 4.0));
    assert_says(
        adapted.resize_param("hidden.weight", 0, 9, Fill::Zeros),
        "it has an adapter",
    );
    let mut normed = Normed::new(&plain());
    assert_says(normed.resize_param("seen", 0, 2, Fill::Mean), "has no mean");
}
