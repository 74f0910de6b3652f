use std::sync::{Arc, Mutex, PoisonError};

use burn::{
    module::Module,
    tensor::{Device, Distribution, Int, Tensor},
};
use burn_shard_backend::Generator;

use crate::{
    autodiff::{attach, can_attach},
    params::{Params, Role, RunningStates},
    tensor::{AnyTensor, site::MeshGenerator},
};

/// Runs a block without keeping its activations, and runs it again in the backward pass.
///
/// The gradients are those of `forward(block, input)`. The second run repeats the first one's random
/// draws, and does not update running statistics again. On a plain device that takes reseeding it.
/// A block that is not all on the input's device is simply run.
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
    let (device, input) = (input.device(), AnyTensor::from(input));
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
    let inputs = tracked(&Params::of_fields(block));
    let is_here = |tensor: &AnyTensor| tensor.device() == device;
    if !inputs.iter().any(AnyTensor::is_tracked)
        || !inputs.iter().all(is_here)
        || !can_attach(&device)
    {
        return forward(block, input.typed());
    }
    let draws = Draws::mark(&device);
    let values: Vec<_> = inputs
        .iter()
        .map(|x| (x.clone().plain(), x.device()))
        .collect();
    let untracked = values
        .iter()
        .map(|(value, context)| value.clone().in_context_of(context));
    let block = with_weights(block, &untracked.clone().collect::<Vec<_>>()[1..]);
    let output = forward(
        &block,
        untracked
            .into_iter()
            .next()
            .expect("the input is first")
            .typed(),
    );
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
    let weights = params
        .entries
        .iter_mut()
        .filter(|entry| entry.role == Role::Weight);
    for (field, value) in weights.flat_map(|entry| &mut entry.fields).zip(values) {
        field.param.set(value.clone());
    }
    params.into_clone_of(block)
}

/// A point in a device's random draws.
enum Draws {
    Mesh(MeshGenerator, Arc<Mutex<Generator>>),
    /// Burn cannot read a plain device's generator, so it is seeded from its own next draw.
    Plain(Device, u64),
}

impl Draws {
    fn mark(device: &Device) -> Self {
        match MeshGenerator::of(device) {
            Some(generator) => {
                let mark = Arc::<Mutex<Generator>>::default();
                let slot = mark.clone();
                generator.access_later(move |now| {
                    *slot.lock().unwrap_or_else(PoisonError::into_inner) = *now
                });
                Self::Mesh(generator, mark)
            }
            None => {
                let seed = next_seed(device);
                device.seed(seed);
                Self::Plain(device.clone(), seed)
            }
        }
    }

    fn replay<R>(&self, run: impl FnOnce() -> R) -> R {
        match self {
            Self::Mesh(generator, mark) => {
                let swap = || {
                    let mark = mark.clone();
                    generator.access_later(move |now| {
                        std::mem::swap(
                            now,
                            &mut mark.lock().unwrap_or_else(PoisonError::into_inner),
                        );
                    });
                };
                swap();
                let result = run();
                swap();
                result
            }
            Self::Plain(device, seed) => {
                let afterwards = next_seed(device);
                device.seed(*seed);
                let result = run();
                device.seed(afterwards);
                result
            }
        }
    }
}

fn next_seed(device: &Device) -> u64 {
    let parts = Tensor::<1, Int>::random([4], Distribution::Uniform(0.0, 65536.0), device);
    parts
        .into_data()
        .iter::<u64>()
        .fold(0, |seed, part| seed << 16 | part)
}
