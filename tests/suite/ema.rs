//! The moving average, against its definition on the host.

use burn::{
    module::{Lora, Param, QLora, Quantizer},
    prelude::*,
    tensor::{
        DType,
        quantization::{Calibration, QuantScheme},
    },
};
use burn_shard::{Ema, Fill, NamedParams, Part, Policy};

use crate::support::*;

fn blend(average: &TensorData, weight: &TensorData, decay: f64) -> TensorData {
    let pairs = average.iter::<f64>().zip(weight.iter::<f64>());
    let values = pairs.map(|(average, weight)| (decay * average + (1.0 - decay) * weight) as f32);
    TensorData::new(values.collect(), weight.shape().clone())
}

#[test]
fn weights_are_averaged_in_slices_and_buffers_are_copied() {
    for site in Site::all() {
        let mut model = site.put(Normed::new(&plain()));
        model
            .freeze_part(Part::of("layer.weight").slice(0, 2..5))
            .unwrap();
        let (mut ema, mut optimizer) = (Ema::new(&model).unwrap(), adamw());
        let mut want = weights(&model);
        for (step, decay) in [0.5, 0.9, 1.0, 0.7].into_iter().enumerate() {
            let grads = model.gradients(site.batch(step));
            model = optimizer.step(0.1, model, grads).unwrap();
            model.write_param("seen", [step as i32]).unwrap();
            // The pass has changed the model's statistics, which the average must not share.
            assert_all_close(&weights(ema.module()), &want, 1e-6);

            ema.update(decay, &model).unwrap();
            for (name, weight) in weights(&model.valid()) {
                let decay = if name.contains("running") { 0.0 } else { decay };
                want.insert(name.clone(), blend(&want[&name], &weight, decay));
            }
            assert_all_close(&weights(ema.module()), &want, 1e-6);
        }
        for part in [Part::of("seen"), Part::of("layer.weight").slice(0, 2..5)] {
            assert_eq!(
                ema.module().read_param(part.clone()),
                model.read_param(part)
            );
        }
        if let Some(mesh) = &site.mesh {
            assert_none_whole(mesh, ema.module(), None);
        }
        let both = (model, ema.into_module());
        assert_eq!(both.param_table().unwrap().len(), 12);
    }
}

#[test]
fn a_frozen_weight_takes_no_memory_and_a_tie_stays_one_weight() {
    let site = Site::mesh(3, Policy::Stored);
    let mesh = site.mesh.as_ref().unwrap();
    let param = |seed| Param::from_tensor(noise([30, 7], seed, &plain()));
    let tied = param(1);
    let mut model = site.put(vec![tied.clone(), param(2), tied]);
    model.freeze_matching(regex("1")).unwrap();
    let before = held(mesh);

    let mut ema = Ema::new(&model).unwrap();
    // As after a load, the frozen weight's average is equal but apart.
    ema.module_mut()
        .write_param("1", model.read_param("1").unwrap())
        .unwrap();
    ema.update(0.9, &model).unwrap();
    let one_more = before.iter().map(|bytes| bytes + 10 * 7 * 4);
    assert_eq!(held(mesh), Vec::from_iter(one_more));
    assert_eq!(ema.module().param_table().unwrap()[0].aliases, ["2"]);
}

#[test]
fn a_half_precision_weight_is_averaged_in_f32() {
    let weight =
        |value| Param::from_tensor(Tensor::<2>::full([3, 2], value, (&plain(), DType::BF16)));
    let mut ema = Ema::new(&weight(1.0)).unwrap();
    for _ in 0..100 {
        ema.update(0.999, &weight(2.0)).unwrap();
    }
    let want = TensorData::from([[2.0 - 0.999f32.powi(100); 2]; 3]);
    assert_close(
        &ema.module().read_param("").unwrap(),
        &want,
        1e-5,
        "the average",
    );
}

#[test]
fn an_average_may_live_on_another_device_and_refuses_another_module() {
    let site = Site::mesh(4, Policy::Stored);
    let model = site.mlp();
    let mut ema = Ema::new(&model).unwrap();
    ema.module_mut().move_to(&Device::flex()).unwrap();
    let start = weights(&model);
    let mut model = site.train(model, &mut adamw(), 0..1);
    ema.update(0.75, &model).unwrap();
    let want = blend(
        &start["output.weight"],
        &weights(&model)["output.weight"],
        0.75,
    );
    let before = weights(ema.module());
    assert_close(&before["output.weight"], &want, 1e-6, "the average");
    assert_eq!(ema.module().devices(), [Device::flex()]);

    assert_says(ema.update(1.5, &model), "decay cannot be 1.5");
    model
        .resize_param("output.bias", 0, 12, Fill::Zeros)
        .unwrap();
    assert_says(ema.update(0.5, &model), "`output.bias`: its shape is [12]");
    model.output.bias = None;
    assert_says(
        ema.update(0.5, &model),
        "`output.bias`: the module and its average",
    );
    assert_eq!(weights(ema.module()), before);
}

#[test]
fn adapters_are_averaged_over_a_base_that_may_be_quantized() {
    let (mesh, plain) = (Site::mesh(3, Policy::Stored), Site::plain());
    let quantizer = Quantizer::new(Calibration::MinMax, QuantScheme::default());
    let quantized = plain
        .mlp()
        .apply_qlora(QLora::new(Lora::new(2, 4.0), quantizer));
    for (model, site) in [
        (
            mesh.put(seeded(mesh.mlp().apply_lora(Lora::new(2, 4.0)))),
            &mesh,
        ),
        (seeded(quantized), &plain),
    ] {
        let loss = |model: &Mlp| model.loss(site.batch(9).without_autodiff()).into_data();
        let (mut ema, start) = (Ema::new(&model).unwrap(), loss(&model.valid()));
        let model = site.train(model, &mut adamw(), 0..2);
        assert_eq!(loss(ema.module()), start);
        ema.update(0.0, &model).unwrap();
        assert!(difference(&loss(ema.module()), &start, 1e-4).is_some());
        assert_close(&loss(ema.module()), &loss(&model.valid()), 1e-6, "the loss");
    }
}
