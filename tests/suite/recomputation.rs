//! A recomputed block repeats its own random numbers, whatever another thread draws.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
};

use burn::{module::Param, nn::DropoutConfig, prelude::*, tensor::Distribution};
use burn_shard::{Policy, ops::recompute};

use crate::support::*;

fn draw(device: &Device) {
    Tensor::<2>::random([16, 7], Distribution::Default, device).into_data();
}

/// With weights and inputs of 1, the first weight's gradient is the output.
fn is_gradient_right(site: &Site, within_block: fn(&Device)) -> bool {
    let ones = || Tensor::<2>::ones([16, 7], &site.device);
    let model = site.put(Vec::from_iter((0..4).map(|_| Param::from_tensor(ones()))));
    let dropout = move |x: Tensor<2>| {
        within_block(&x.device().inner());
        DropoutConfig::new(0.1).init().forward(x)
    };
    let block = move |weight: &Param<Tensor<2>>, x| {
        dropout(recompute(weight, dropout(x), move |weight, x| {
            dropout(x * weight.val())
        }))
    };
    let y = model
        .iter()
        .fold(ones(), |x, weight| recompute(weight, x, block));
    let grad = model[0].grad(&y.clone().sum().backward()).unwrap();
    let y = y.into_data();
    floats(&y).contains(&0.0) && difference(&grad.into_data(), &y, 1e-5).is_none()
}

fn beside_a_loader(site: &Site) {
    let draw_elsewhere =
        |device: &Device| thread::scope(|scope| drop(scope.spawn(|| draw(device))));
    assert!(is_gradient_right(site, draw_elsewhere));

    let (is_done, device) = (AtomicBool::new(false), site.device.clone().inner());
    let right = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                draw(&device);
            }
        });
        let right = (0..20).filter(|_| is_gradient_right(site, |_| ())).count();
        is_done.store(true, Relaxed);
        right
    });
    assert_eq!(right, 20);
}

#[test]
fn a_loader_thread_changes_no_gradient_on_a_mesh() {
    beside_a_loader(&Site::mesh(3, Policy::Stored));
}

#[test]
fn a_loader_thread_changes_no_gradient_on_a_plain_device() {
    beside_a_loader(&Site::plain());
}

#[test]
fn a_block_without_draws_runs_again_in_the_backward_pass_on_a_plain_device() {
    static RUNS: AtomicUsize = AtomicUsize::new(0);

    let weight = Param::from_tensor(noise([3, 2], 0, &plain()));
    let is_recomputed = || {
        let y = recompute(&weight, noise([3, 2], 1, &plain()), |weight, x| {
            RUNS.fetch_add(1, Relaxed);
            x * weight.val()
        });
        let before = RUNS.load(Relaxed);
        y.sum().backward();
        RUNS.load(Relaxed) > before
    };
    // Other tests draw from the same generator, and then the block is simply run.
    assert!((0..100_000).any(|_| is_recomputed()));
}
