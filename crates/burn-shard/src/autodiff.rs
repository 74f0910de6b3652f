//! Gives results that were computed without autodiff a backward pass of our own.
//!
//! Burn's public nodes have one output and a fixed number of parents. So an op is a chain with a node
//! for each tracked input, and a node for each output after the chain's end. Burn runs the nodes that
//! lead to the loss from the deepest on, so every output that is used has handed over its gradient
//! before the end of the chain runs the derivative.

use std::{fmt, mem, sync::Arc};

use burn::{
    backend::{
        Backend, BackendTensor, DispatchAutodiffContext, DispatchDevice, DispatchKindConversion,
        DispatchTensor, Flex, Remote, tensor::FloatTensor,
    },
    tensor::{self, DType, Device, GradientCheckpointingStrategy},
};
use burn_autodiff::{
    Autodiff, NodeId,
    checkpoint::{base::Checkpointer, strategy::NoCheckpointing},
    grads::Gradients,
    ops::{Backward, NodeGuard, Ops},
};
use parking_lot::Mutex;

use crate::tensor::AnyTensor;

/// A gradient for each of several tensors, if it has one.
type Grads = Vec<Option<AnyTensor>>;

/// Takes the outputs' gradients and which inputs are tracked, and returns the gradients of those inputs.
/// Only a leaf may go without one.
type Derivative = Box<dyn FnOnce(Grads, &[bool]) -> Grads + Send>;

/// Returns a generic function for the backend of a device. It must name the backend, and cannot name
/// those that only another crate has switched on.
macro_rules! for_backend {
    ($function:ident as $signature:ty, $device:expr) => {
        match $device.without_autodiff().as_dispatch() {
            DispatchDevice::Flex(_) => Some($function::<Flex> as $signature),
            DispatchDevice::Remote(_) => Some($function::<Remote> as $signature),
            #[cfg(feature = "cube")]
            DispatchDevice::Cube(_) => Some($function::<burn::backend::Cube> as $signature),
            _ => None,
        }
    };
}

type Attach = fn(&[AnyTensor], Vec<AnyTensor>, Derivative) -> Vec<DispatchTensor>;

/// Whether [`attach`] works here.
pub(crate) fn can_attach(device: &Device) -> bool {
    for_backend!(attach_on as Attach, device.clone()).is_some()
}

/// Makes `output` the result of an op on `inputs`, which are on its device.
pub(crate) fn attach(
    inputs: &[AnyTensor],
    output: AnyTensor,
    derivative: impl FnOnce(AnyTensor, &[bool]) -> Grads + Send + 'static,
) -> AnyTensor {
    let derivative = |mut grads: Grads, tracked: &[bool]| {
        let grad = grads.remove(0).expect("the only output is used");
        derivative(grad, tracked)
    };
    attach_all(inputs, vec![output], derivative).remove(0)
}

/// Like [`attach`], for any number of outputs. The derivative runs once, and gets no gradient for an
/// output that the loss does not use.
pub(crate) fn attach_all(
    inputs: &[AnyTensor],
    outputs: Vec<AnyTensor>,
    derivative: impl FnOnce(Grads, &[bool]) -> Grads + Send + 'static,
) -> Vec<AnyTensor> {
    let first = inputs.iter().find(|input| input.is_tracked());
    let (Some(first), Some(output)) = (first, outputs.first()) else {
        let context = context(inputs);
        let in_context = |output: AnyTensor| output.in_context_of(&context);
        return outputs.into_iter().map(in_context).collect();
    };
    let attach_on = for_backend!(attach_on as Attach, output.device());
    let attach_on = attach_on.expect("callers ask `can_attach`");
    let autodiff = first.0.autodiff;
    let attached = attach_on(inputs, outputs, Box::new(derivative));
    let in_context = |tensor| AnyTensor(DispatchTensor { autodiff, ..tensor });
    attached.into_iter().map(in_context).collect()
}

/// Runs one backward pass from several tensors, each with its gradient. Returns `None` if none of them
/// is tracked.
pub(crate) fn backward_from(roots: Vec<(AnyTensor, AnyTensor)>) -> Option<tensor::Gradients> {
    let tracked = roots.into_iter().filter(|(root, _)| root.is_tracked());
    let (roots, grads): (Vec<_>, Grads) = tracked.map(|(root, grad)| (root, Some(grad))).unzip();
    let stand_in = AnyTensor::zeros(&[1], DType::F32, &roots.first()?.device());
    let loss = attach(&roots, stand_in, |_, _| grads);
    // The pass does not need their values.
    drop(roots);
    Some(loss.float().backward())
}

/// Returns what a float tensor with autodiff shares with its clones alone, whether or not it is tracked.
pub(crate) fn node_id(tensor: &AnyTensor) -> Option<NodeId> {
    fn id<B: Backend>(tensor: &AnyTensor) -> NodeId
    where
        DispatchTensor: DispatchKindConversion<Autodiff<B>>,
    {
        with_node::<B>(tensor).id()
    }
    if !tensor.dtype().is_float() || !tensor.device().is_autodiff() {
        return None;
    }
    for_backend!(id as fn(&AnyTensor) -> NodeId, tensor.device()).map(|id| id(tensor))
}

/// Returns the device of the inputs, with autodiff if any of them has it.
pub(crate) fn context(inputs: &[AnyTensor]) -> Device {
    let mut devices = inputs.iter().map(AnyTensor::device);
    let with_autodiff = devices.find(Device::is_autodiff);
    with_autodiff.unwrap_or_else(|| inputs[0].device())
}

fn attach_on<B: Backend>(
    inputs: &[AnyTensor],
    outputs: Vec<AnyTensor>,
    derivative: Derivative,
) -> Vec<DispatchTensor>
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B>>,
{
    let tracked: Vec<_> = inputs.iter().map(AnyTensor::is_tracked).collect();
    let last_tracked = tracked.iter().rposition(|is_tracked| *is_tracked);
    let shared = Arc::new(Mutex::new(SharedDerivative {
        derivative: Some(derivative),
        tracked,
        output_grads: vec![None; outputs.len()],
        input_grads: Vec::new(),
    }));
    let node = |input, output| Node {
        input,
        output,
        shared: shared.clone(),
    };
    let outputs = Vec::from_iter(outputs.into_iter().map(|output| primitive::<B>(output.0)));
    // An only output needs no node of its own: it is the end of the chain.
    let is_single = outputs.len() == 1;

    let mut chain: Option<FloatTensor<Autodiff<B>>> = None;
    for (index, input) in inputs.iter().enumerate().filter(|(_, i)| i.is_tracked()) {
        let is_output = is_single && Some(index) == last_tracked;
        let node = node(Some(index), is_output.then_some(0));
        let input = with_node::<B>(input).node();
        let value = outputs[0].clone();
        chain = Some(match chain {
            None => node.register::<B, 1>([input], value),
            Some(earlier) => node.register::<B, 2>([earlier.node(), input], value),
        });
    }
    let end = chain.expect("an input is tracked");
    let result = |(index, value)| {
        let result = match is_single {
            true => end.clone(),
            false => node(None, Some(index)).register::<B, 1>([end.node()], value),
        };
        let result = BackendTensor::Float(result);
        <DispatchTensor as DispatchKindConversion<Autodiff<B>>>::from_backend(result)
    };
    outputs.into_iter().enumerate().map(result).collect()
}

fn with_node<B: Backend>(tensor: &AnyTensor) -> FloatTensor<Autodiff<B>>
where
    DispatchTensor: DispatchKindConversion<Autodiff<B>>,
{
    // The strategy only decides about ops that can be replayed, which ours cannot.
    let autodiff = DispatchAutodiffContext::Enabled(GradientCheckpointingStrategy::Disabled);
    primitive::<Autodiff<B>>(DispatchTensor {
        autodiff,
        ..tensor.0.clone()
    })
}

fn primitive<B: Backend>(tensor: DispatchTensor) -> FloatTensor<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    match DispatchTensor::try_into_backend(tensor) {
        Ok(tensor) => tensor.float(),
        Err(reason) => panic!("the tensors of an op must be on one device: {reason}"),
    }
}

struct SharedDerivative {
    derivative: Option<Derivative>,
    tracked: Vec<bool>,
    output_grads: Grads,
    input_grads: Grads,
}

impl SharedDerivative {
    /// Takes out an input's gradient. The first call runs the derivative.
    fn input_grad(&mut self, index: usize) -> Option<AnyTensor> {
        if let Some(derivative) = self.derivative.take() {
            self.input_grads = derivative(mem::take(&mut self.output_grads), &self.tracked);
        }
        self.input_grads.get_mut(index)?.take()
    }
}

/// One node of an op. Gradients pass between these through `shared`, and their edges only order them.
struct Node {
    /// The input that is its last parent.
    input: Option<usize>,
    /// The output that it stands for.
    output: Option<usize>,
    shared: Arc<Mutex<SharedDerivative>>,
}

impl Node {
    fn register<B: Backend, const N: usize>(
        self,
        parents: [NodeGuard; N],
        value: FloatTensor<B>,
    ) -> FloatTensor<Autodiff<B>>
    where
        DispatchTensor: DispatchKindConversion<B>,
    {
        Backward::<B, N>::prepare::<NoCheckpointing>(self, parents)
            .compute_bound()
            .stateless(value)
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node")
            .field("input", &self.input)
            .field("output", &self.output)
            .finish_non_exhaustive()
    }
}

impl<B: Backend, const N: usize> Backward<B, N> for Node
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = ();

    fn backward(self, ops: Ops<(), N>, grads: &mut Gradients, _: &mut Checkpointer) {
        let mut shared = self.shared.lock();
        if let Some(index) = self.output {
            let grad = BackendTensor::Float(grads.consume::<B>(&ops.node));
            shared.output_grads[index] = Some(AnyTensor(DispatchTensor::from_backend(grad)));
        }
        if let Some(grad) = self.input.and_then(|index| shared.input_grad(index)) {
            let input = ops.parents.into_iter().flatten().next_back();
            let input = input.expect("the input is tracked");
            grads.register::<B>(input.id, primitive::<B>(grad.0));
        }
    }
}
