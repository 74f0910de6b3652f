use burn_backend::{DType, FloatDType, TensorMetadata, ops::FloatTensorOps, tensor::FloatTensor};
use burn_flex::{Flex, FlexDevice};

use super::AdamW;
use crate::{
    Kernels, MemberBackend, reference,
    tests::{Maker, assert_close, buffer, on_every_backend, values, wave},
};

pub(super) const STEP: AdamW = AdamW {
    lr: 0.01,
    beta_1: 0.9,
    beta_2: 0.999,
    epsilon: 1e-8,
    weight_decay: 0.3,
    grad_scale: 0.7,
    time: 3,
};

pub(super) fn inputs<B: Kernels>(make: &Maker<B>, shape: [usize; 2]) -> Vec<FloatTensor<B>> {
    let grad = B::float_transpose(make.wide(&[shape[1], shape[0]], 1));
    let moment_2 = B::float_add_scalar(make.wide(&shape, 3), 1.01.into());
    vec![make.wide(&shape, 0), grad, make.wide(&shape, 2), moment_2]
}

on_every_backend!(adamw_works_in_place, adamw_leaves_a_clone_alone);

fn adamw_works_in_place<B: MemberBackend>(device: &B::Device) {
    let inputs = inputs::<B>(&Maker::new(device, DType::F32), [32, 16]);
    let before = [0, 2, 3].map(|i| buffer::<B>(&inputs[i]));
    let outputs = B::run_kernel(&STEP.into(), inputs);
    assert!(outputs.iter().map(buffer::<B>).eq(before));
}

fn adamw_leaves_a_clone_alone<B: MemberBackend>(device: &B::Device) {
    let inputs = inputs::<B>(&Maker::new(device, DType::F32), [32, 16]);
    let clone = inputs[0].clone();
    let weight = B::run_kernel(&STEP.into(), inputs).remove(0);
    assert_ne!(values::<B>(weight), wave(512, 0));
    assert_eq!(values::<B>(clone), wave(512, 0));
}

#[test]
fn the_reference_adamw_follows_the_definition() {
    let inputs = inputs::<Flex>(&Maker::new(&FlexDevice, DType::F32), [7, 13]);
    let [w, g, m, v] = [0, 1, 2, 3].map(|input| values::<Flex>(inputs[input].clone()));
    let want = (0..w.len()).map(|i| {
        let g = f64::from(g[i]) * 0.7;
        let m = (0.9 * f64::from(m[i]) + 0.1 * g) / (1.0 - 0.9f64.powi(3));
        let v = (0.999 * f64::from(v[i]) + 0.001 * g * g) / (1.0 - 0.999f64.powi(3));
        let w = f64::from(w[i]);
        (w - 0.01 * (m / (v.sqrt() + 1e-8) + 0.3 * w)) as f32
    });
    let got = reference::run::<Flex>(&STEP.into(), inputs).remove(0);
    assert_close(&values::<Flex>(got), &want.collect::<Vec<_>>(), 1e-6);
}

#[test]
fn a_half_precision_weight_keeps_f32_moments() {
    let mut inputs = inputs::<Flex>(&Maker::new(&FlexDevice, DType::F32), [7, 13]);
    for input in &mut inputs[..2] {
        *input = Flex::float_cast(input.clone(), FloatDType::BF16);
    }
    let outputs = Flex::run_kernel(&STEP.into(), inputs);
    let dtypes: Vec<_> = outputs.iter().map(TensorMetadata::dtype).collect();
    assert_eq!(dtypes, [DType::BF16, DType::F32, DType::F32]);
}
