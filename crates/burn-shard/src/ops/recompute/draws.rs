//! Repeats the random numbers of a block's first run.

use burn::tensor::{Device, Distribution, Int, Tensor};
use burn_shard_backend::{Tape, Taping};

use crate::tensor::site::MeshGenerator;

/// What a block has drawn on a mesh. On a plain device, it has drawn nothing.
pub(super) struct Draws(Option<(MeshGenerator, Tape)>);

impl Draws {
    /// `None` if they could not be replayed.
    pub fn of<R>(device: &Device, run: impl FnOnce() -> R) -> Option<(R, Self)> {
        if let Some(generator) = MeshGenerator::of(device) {
            let tape = Tape::default();
            let result = generator.taped(Taping::Record(tape.clone()), run);
            return Some((result, Self(Some((generator, tape)))));
        }
        // Burn cannot read a plain device's generator. But nothing has drawn from it during the run if
        // the draws before and after are two that follow each other.
        let parts = draw(1, device).into_data();
        let seed = parts.iter::<u64>().fold(0, |seed, part| seed << 16 | part);
        let expected = [(); 2].map(|()| {
            device.seed(seed);
            successive_draws(device).into_data()
        });
        device.seed(seed);
        let before = draw(1, device);
        let result = run();
        let after = draw(1, device);
        let found = Tensor::cat(vec![before, after], 0).into_data();
        let drew_nothing = expected.iter().all(|own| *own == found);
        drew_nothing.then_some((result, Self(None)))
    }

    pub fn replay<R>(&self, run: impl FnOnce() -> R) -> R {
        match &self.0 {
            Some((generator, tape)) => generator.taped(Taping::Replay(tape.clone()), run),
            None => run(),
        }
    }
}

/// Each is 64 bits, in four parts.
fn draw(count: usize, device: &Device) -> Tensor<1, Int> {
    Tensor::random([4 * count], Distribution::Uniform(0.0, 65536.0), device)
}

/// Flex gives two in one call, between which no other thread can draw. A GPU takes a new key for each
/// call, so there only repeating this shows that none did.
fn successive_draws(device: &Device) -> Tensor<1, Int> {
    match device.clone().without_autodiff() == Device::flex() {
        true => draw(2, device),
        false => Tensor::cat(vec![draw(1, device), draw(1, device)], 0),
    }
}
