use burn::{
    module::Module,
    tensor::{Device, Distribution, Int, Tensor},
};
use burn_shard_backend::{Tape, Taping};

use crate::{
    autodiff::{attach, can_attach},
    params::{Params, RunningStates},
    tensor::{AnyTensor, site::MeshGenerator},
};

/// Runs a block without keeping its activations, and runs it again in the backward pass.
///
/// The gradients are those of `forward(block, input)`. The second run repeats the random numbers that
/// the first drew on its thread, whatever other threads draw, and does not update running statistics again.
///
/// A block that is not all on the input's device is simply run. So is one that draws random numbers on a
/// plain device, whose generator all threads share. Finding that out reseeds the device.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let device = Device::flex().autodiff();
/// let block = LinearConfig::new(8, 8).init(&device);
/// let input = Tensor::<2>::ones([4, 8], &device);
/// let output = burn_shard::ops::recompute(&block, input, |block, x| block.forward(x).tanh());
/// assert!(block.weight.grad(&output.sum().backward()).is_some());
/// ```
///
/// # Panics
///
/// If `forward` uses a tensor that needs a gradient and is not the block's or the input.
pub fn recompute<M, const D: usize, const E: usize>(
    block: &M,
    input: Tensor<D>,
    forward: impl Fn(&M, Tensor<D>) -> Tensor<E> + Send + 'static,
) -> Tensor<E>
where
    M: Module + 'static,
{
    let device = input.device();
    let input = AnyTensor::from(input);
    let params = Params::of_fields(block);
    let mut inputs = vec![input.clone()];
    let fields = params.weights().flat_map(|entry| &entry.fields);
    inputs.extend(fields.map(|field| field.param.value()));
    let is_here = |tensor: &AnyTensor| tensor.device() == device;
    if !inputs.iter().any(AnyTensor::is_tracked)
        || !inputs.iter().all(is_here)
        || !can_attach(&device)
    {
        return forward(block, input.typed());
    }
    let detached = |x: &AnyTensor| x.clone().plain().in_context_of(&x.device());
    let untracked: Vec<_> = inputs.iter().map(detached).collect();
    let original = block;
    let block = with_weights(block, &untracked[1..]);
    let running = RunningStates::in_params(&params);
    let Some((output, draws)) =
        Draws::of(&device, || forward(&block, untracked[0].clone().typed()))
    else {
        running.restore(&mut block.clone());
        return forward(original, input.typed());
    };
    assert!(
        !output.is_tracked(),
        "recompute: the block uses a tensor that needs a gradient, but is neither its own nor its input"
    );

    let values = Vec::from_iter(inputs.iter().map(|x| (x.clone().plain(), x.device())));
    let is_result = |x: &AnyTensor| x.is_tracked() && !x.clone().float().is_require_grad();
    let are_results: Vec<_> = inputs.iter().map(is_result).collect();
    let backward = move |dy: AnyTensor, tracked: &[bool]| {
        let mut leaves = Vec::new();
        for ((value, context), tracked) in values.iter().zip(tracked) {
            let mut leaf = value.clone().in_context_of(context);
            if *tracked {
                leaf = leaf.float().require_grad().into();
            }
            leaves.push(leaf);
        }
        let running = RunningStates::of(&block);
        let x = leaves[0].clone().typed();
        let output = draws.replay(|| forward(&with_weights(&block, &leaves[1..]), x));
        running.restore(&mut block.clone());

        let mut grads = output
            .is_tracked()
            .then(|| (output * dy.typed()).backward());
        let grad = |(index, leaf): (usize, AnyTensor)| {
            let grads = grads.as_mut().filter(|_| tracked[index]);
            let found = grads.and_then(|grads| leaf.clone().float().grad_remove(grads));
            // Only a leaf may go without a gradient.
            let zeros = || AnyTensor::zeros(&leaf.shape(), leaf.dtype(), &leaf.device());
            found
                .map(AnyTensor::from)
                .or_else(|| are_results[index].then(zeros))
        };
        leaves.into_iter().enumerate().map(grad).collect()
    };
    attach(&inputs, AnyTensor::from(output).plain(), backward).typed()
}

/// A clone of the block with these tensors in the fields of its weights.
fn with_weights<M: Module>(block: &M, values: &[AnyTensor]) -> M {
    let mut params = Params::of_fields(block);
    let weights = params.entries.iter_mut().filter(|entry| entry.is_weight());
    for (field, value) in weights.flat_map(|entry| &mut entry.fields).zip(values) {
        field.param.set(value.clone());
    }
    params.into_clone_of(block)
}

/// What a block has drawn on a mesh. On a plain device, it has drawn nothing.
struct Draws(Option<(MeshGenerator, Tape)>);

impl Draws {
    /// `None` if they could not be replayed.
    fn of<R>(device: &Device, run: impl FnOnce() -> R) -> Option<(R, Self)> {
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

    fn replay<R>(&self, run: impl FnOnce() -> R) -> R {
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
