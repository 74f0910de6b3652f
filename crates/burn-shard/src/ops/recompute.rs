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
    let tracked = |params: &Params| {
        let values = params
            .weights()
            .flat_map(|entry| &entry.fields)
            .map(|field| field.param.value());
        [input.clone()]
            .into_iter()
            .chain(values)
            .collect::<Vec<_>>()
    };
    let params = Params::of_fields(block);
    let inputs = tracked(&params);
    let is_here = |tensor: &AnyTensor| tensor.device() == device;
    if !inputs.iter().any(AnyTensor::is_tracked)
        || !inputs.iter().all(is_here)
        || !can_attach(&device)
    {
        return forward(block, input.typed());
    }
    let values: Vec<_> = inputs
        .iter()
        .map(|x| (x.clone().plain(), x.device()))
        .collect();
    let untracked: Vec<_> = values
        .iter()
        .map(|(value, context)| value.clone().in_context_of(context))
        .collect();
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

    let is_leaf: Vec<_> = inputs
        .iter()
        .map(|x| x.is_tracked() && x.clone().float().is_require_grad())
        .collect();
    attach(
        &inputs,
        AnyTensor::from(output).plain(),
        move |dy, tracked| {
            let leaf = |((value, context), tracked): (&(AnyTensor, Device), &bool)| {
                let value = value.clone().in_context_of(context);
                if *tracked {
                    value.float().require_grad().into()
                } else {
                    value
                }
            };
            let leaves: Vec<AnyTensor> = values.iter().zip(tracked).map(leaf).collect();
            let running = RunningStates::of(&block);
            let output = draws.replay(|| {
                forward(
                    &with_weights(&block, &leaves[1..]),
                    leaves[0].clone().typed(),
                )
            });
            running.restore(&mut block.clone());

            let mut grads = output
                .is_tracked()
                .then(|| (output * dy.typed()).backward());
            let grad = |((leaf, tracked), is_leaf): ((AnyTensor, &bool), bool)| {
                let zeros = || AnyTensor::zeros(&leaf.shape(), leaf.dtype(), &leaf.device());
                let found = grads
                    .as_mut()
                    .filter(|_| *tracked)
                    .and_then(|g| leaf.clone().float().grad_remove(g));
                found
                    .map(AnyTensor::from)
                    .or_else(|| (*tracked && !is_leaf).then(zeros))
            };
            leaves
                .into_iter()
                .zip(tracked)
                .zip(is_leaf)
                .map(grad)
                .collect()
        },
    )
    .typed()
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
        let seed = draw(1, device)
            .into_data()
            .iter::<u64>()
            .fold(0, |seed, part| seed << 16 | part);
        let expected = [(); 2].map(|()| {
            device.seed(seed);
            successive_draws(device).into_data()
        });
        device.seed(seed);
        let before = draw(1, device);
        let result = run();
        let after = draw(1, device);
        let found = Tensor::cat(vec![before, after], 0).into_data();
        expected
            .iter()
            .all(|own| *own == found)
            .then_some((result, Self(None)))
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
