//! Views of modules with constants and with adapters.

use burn::{
    module::Lora,
    nn::{Linear, LinearConfig, RotaryEncoding, RotaryEncodingConfig},
    prelude::*,
    tensor::FloatDType::{BF16, F32},
};
use burn_shard::{Gradients, Mesh, NamedParams, Policy};

use crate::support::*;

#[derive(Module, Debug)]
struct Rotated {
    query: Linear,
    rope: RotaryEncoding,
}

impl Rotated {
    fn new() -> Self {
        seeded(Self {
            query: LinearConfig::new(7, 8).init(&plain()),
            rope: RotaryEncodingConfig::new(16, 8).init(&plain()),
        })
    }

    fn forward(&self, device: &Device) -> Tensor<3> {
        let x = noise([2, 5, 7], 0, device);
        self.rope.forward(self.query.forward(x))
    }
}

#[test]
fn a_view_on_another_device_takes_the_constants_along() {
    let (site, model) = (Site::mesh(3, Policy::Stored), Rotated::new());
    let run = |output: Tensor<3>| {
        let grads = Gradients::of(&model, output.clone().square().sum().backward());
        let mut results = gradients(&model, &grads);
        results.insert("output".into(), output.into_data());
        results
    };
    let got = run(model.on_device(&site.device).unwrap().forward(&site.device));
    assert_all_close(&got, &run(model.forward(&plain())), 1e-5);
}

#[test]
fn a_constant_that_cannot_be_cast_is_refused_by_name() {
    let site = Site::mesh(3, Policy::Stored);
    let model = site.put(Rotated::new());
    assert_says(model.in_precision(BF16), "the field `rope.");

    let view = model.weights_in_precision(BF16).unwrap();
    let x = noise([2, 5, 7], 0, &site.device).cast(BF16);
    let got = view.rope.forward(view.query.forward(x).cast(F32));
    let want = Rotated::new().forward(&plain());
    assert_close(&got.into_data(), &want.into_data(), 0.02, "the output");
}

#[test]
fn views_of_an_adapted_module_give_its_gradients() {
    let site = Site::mesh(3, Policy::Stored);
    let model = seeded(Mlp::new(&plain()).apply_lora(Lora::new(2, 3.0)));
    let want = gradients(&model, &model.gradients(Site::plain().batch(0)));
    let loss = model.on_device(&site.device).unwrap().loss(site.batch(0));
    let grads = Gradients::of(&model, loss.backward());
    assert_all_close(&gradients(&model, &grads), &want, 1e-6);

    let model = site.put(model);
    let view = model.in_precision(BF16).unwrap();
    let grads = Gradients::of(&model, view.loss(site.batch(0).cast(BF16)).backward());
    assert_all_close(&gradients(&model, &grads), &want, 0.01);
}

#[test]
fn views_of_an_adapted_module_convert_one_weight_at_a_time() {
    // What the members hold at the peak of a pass, beyond what they held before.
    let working_bytes = |depth: usize, is_elsewhere: bool| {
        let mesh = Mesh::cpu(3).unwrap();
        let layer = |_| LinearConfig::new(128, 128).init(&Device::flex());
        let layers = Vec::from_iter((0..depth).map(layer)).apply_lora(Lora::new(2, 4.0));
        let layers = match is_elsewhere {
            true => layers,
            false => mesh.shard(layers).unwrap(),
        };
        let stored: u64 = held(&mesh).iter().sum();
        let x = noise([2, 128], 0, &mesh.device());
        let (view, x) = match is_elsewhere {
            true => (layers.on_device(&mesh.device()), x),
            false => (layers.in_precision(BF16), x.cast(BF16)),
        };
        let output = view.unwrap().iter().fold(x, |x, layer| layer.forward(x));
        output.into_data();
        let members = mesh.report().unwrap().members;
        members.iter().map(|member| member.peak_bytes).sum::<u64>() - stored
    };
    for is_elsewhere in [false, true] {
        let [shallow, deep] = [4, 12].map(|depth| working_bytes(depth, is_elsewhere));
        assert!(deep < shallow + 128 * 128, "{shallow} bytes became {deep}");
    }
}
