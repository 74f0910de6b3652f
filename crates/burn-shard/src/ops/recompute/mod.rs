mod draws;
mod tensors;

use burn::{module::Module, tensor::Device};

pub use tensors::{TensorMapper, Tensors};

use crate::{
    autodiff::{attach_all, backward_from, can_attach, node_id},
    params::{Params, RunningStates},
    tensor::AnyTensor,
};
use draws::Draws;
use tensors::{listed, mapped};

/// Runs a block without keeping its activations, and runs it again in the backward pass.
///
/// The input and the output are any [`Tensors`]: a tensor, or tuples, lists and structs of them. The
/// gradients are those of `forward(block, input)`. The second run comes when the gradients of all the
/// outputs that the loss uses are known. It repeats the random numbers that the first drew on its
/// thread, whatever other threads draw, and does not update running statistics again.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// use burn_shard::ops::recompute;
///
/// # let device = Device::flex().autodiff();
/// let block = LinearConfig::new(8, 8).init(&device);
/// let x = Tensor::<2>::ones([4, 8], &device);
/// let x = recompute(&block, x, |block, x| block.forward(x).tanh());
///
/// // With conditioning that needs a gradient, and an auxiliary loss.
/// let time = Tensor::<1>::ones([8], &device).require_grad();
/// let (y, penalty) = recompute(&block, (x, time.clone()), |block, (x, time)| {
///     let hidden = block.forward(x + time.unsqueeze());
///     (hidden.clone().tanh(), hidden.square().mean())
/// });
/// let grads = (y.sum() + penalty).backward();
/// assert!(block.weight.grad(&grads).is_some() && time.grad(&grads).is_some());
/// ```
///
/// To autodiff the block is one op. So its float outputs are all tracked, except a constant that it
/// passes through, and they belong to one backward pass. An earlier layer that leads only to unused
/// outputs gets a gradient of zeros, where it would have got none.
///
/// A block whose weights, inputs and outputs are not all on one device is simply run. So is one that
/// draws random numbers on a plain device, whose generator all threads share. Finding that out reseeds
/// the device.
///
/// # Panics
///
/// If `forward` uses a tensor that needs a gradient and is neither the block's nor in the input, or if
/// its second run returns other shapes than its first.
pub fn recompute<M, I, O>(block: &M, input: I, forward: impl Fn(&M, I) -> O + Send + 'static) -> O
where
    M: Module + 'static,
    I: Tensors + Clone + Send + 'static,
    O: Tensors,
{
    let params = Params::of_fields(block);
    let (input, mut sources) = listed(input);
    let input_count = sources.len();
    let fields = params.weights().flat_map(|entry| &entry.fields);
    sources.extend(fields.map(|field| field.param.value()));
    let Some(device) = device_to_recompute_on(&sources) else {
        return forward(block, input);
    };

    let detached = |x: &AnyTensor| x.clone().plain().in_context_of(&x.device());
    let untracked: Vec<_> = sources.iter().map(detached).collect();
    let untracked_block = with_weights(block, &untracked[input_count..]);
    let untracked_input = with_tensors(input.clone(), &untracked);
    let running = RunningStates::in_params(&params);
    let first_run = || forward(&untracked_block, untracked_input.clone());
    let Some((output, draws)) = Draws::of(&device, first_run) else {
        running.restore(&mut untracked_block.clone());
        return forward(block, input);
    };
    let (output, mut outputs) = listed(output);
    assert!(
        !outputs.iter().any(AnyTensor::is_tracked),
        "recompute: the block uses a tensor that needs a gradient, but is neither its own nor its \
         input: add that tensor to the input, as in `recompute(&block, (x, other), ..)`"
    );
    if outputs.iter().any(|output| output.device() != device) {
        running.restore(&mut untracked_block.clone());
        return draws.replay(|| forward(block, input));
    }

    // A constant that is passed through, such as a rotary table, must stay a constant.
    let constants = (0..input_count).filter(|index| !sources[*index].is_tracked());
    let constants: Vec<_> = constants.filter_map(|i| node_id(&untracked[i])).collect();
    let takes_gradient = |output| node_id(output).is_some_and(|id| !constants.contains(&id));
    let attached = (0..outputs.len()).filter(|index| takes_gradient(&outputs[*index]));
    let attached: Vec<_> = attached.collect();

    let second_run = SecondRun {
        block: untracked_block,
        input: untracked_input,
        input_count,
        sources: sources.iter().map(Source::of).collect(),
        shapes: outputs.iter().map(AnyTensor::shape).collect(),
        attached: attached.clone(),
        draws,
    };
    let values = attached.iter().map(|i| outputs[*i].clone().plain());
    let results = attach_all(&sources, values.collect(), move |grads, _| {
        second_run.gradients(forward, grads)
    });
    for (index, result) in attached.into_iter().zip(results) {
        outputs[index] = result;
    }
    with_tensors(output, &outputs)
}

/// Returns the one device of the tensors, if any needs a gradient and the device can be given a
/// backward pass.
fn device_to_recompute_on(tensors: &[AnyTensor]) -> Option<Device> {
    let device = tensors.iter().find(|tensor| tensor.is_tracked())?.device();
    let is_shared = tensors.iter().all(|tensor| tensor.device() == device);
    (is_shared && can_attach(&device)).then_some(device)
}

/// What the backward pass keeps of a block. None of it is part of the graph.
struct SecondRun<M, I> {
    block: M,
    input: I,
    input_count: usize,
    /// The input's tensors, and then the block's weights.
    sources: Vec<Source>,
    /// Those of all the outputs of the first run.
    shapes: Vec<Vec<usize>>,
    /// The indices of the outputs that may get a gradient.
    attached: Vec<usize>,
    draws: Draws,
}

impl<M: Module, I: Tensors> SecondRun<M, I> {
    /// Takes the gradients of the attached outputs, and returns those of the sources.
    fn gradients<O: Tensors>(
        self,
        forward: impl Fn(&M, I) -> O,
        output_grads: Vec<Option<AnyTensor>>,
    ) -> Vec<Option<AnyTensor>> {
        let leaves: Vec<_> = self.sources.iter().map(Source::leaf).collect();
        let running = RunningStates::of(&self.block);
        let block = with_weights(&self.block, &leaves[self.input_count..]);
        let input = with_tensors(self.input, &leaves);
        let (_, outputs) = listed(self.draws.replay(|| forward(&block, input)));
        running.restore(&mut self.block.clone());

        let shapes: Vec<_> = outputs.iter().map(AnyTensor::shape).collect();
        assert!(
            shapes == self.shapes,
            "recompute: the block returned the shapes {:?}, but {shapes:?} when it ran again",
            self.shapes
        );
        let used = self.attached.iter().zip(output_grads);
        let used = used.filter_map(|(index, grad)| Some((outputs[*index].clone(), grad?)));
        let used = used.collect();
        drop(outputs);
        let mut grads = backward_from(used);

        let grad = |(source, leaf): (&Source, AnyTensor)| {
            let grads = grads.as_mut().filter(|_| source.is_tracked);
            let found = grads.and_then(|grads| leaf.clone().float().grad_remove(grads));
            let zeros = || AnyTensor::zeros(&leaf.shape(), leaf.dtype(), &leaf.device());
            found
                .map(AnyTensor::from)
                .or_else(|| source.is_result.then(zeros))
        };
        self.sources.iter().zip(leaves).map(grad).collect()
    }
}

/// An input or a weight of a block.
struct Source {
    value: AnyTensor,
    context: Device,
    is_tracked: bool,
    /// Whether a tracked op made it. Burn lets only a leaf go without a gradient.
    is_result: bool,
}

impl Source {
    fn of(tensor: &AnyTensor) -> Self {
        let is_tracked = tensor.is_tracked();
        Self {
            value: tensor.clone().plain(),
            context: tensor.device(),
            is_tracked,
            is_result: is_tracked && !tensor.clone().float().is_require_grad(),
        }
    }

    /// Returns its value as the start of a new graph.
    fn leaf(&self) -> AnyTensor {
        let leaf = self.value.clone().in_context_of(&self.context);
        match self.is_tracked {
            true => leaf.float().require_grad().into(),
            false => leaf,
        }
    }
}

/// Replaces the tensors of `value` by the first of `tensors`.
fn with_tensors<T: Tensors>(value: T, tensors: &[AnyTensor]) -> T {
    let mut tensors = tensors.iter().cloned();
    mapped(value, |_| {
        let next = tensors.next();
        next.expect("`map_tensors` meets the same tensors each time")
    })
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
