//! Gives a result that was computed without autodiff a backward pass of our own.

use std::{fmt, sync::Arc};

use burn::{
    backend::{
        Backend, BackendTensor, DispatchAutodiffContext, DispatchDevice, DispatchKindConversion,
        DispatchTensor, Flex, Remote,
    },
    tensor::{Device, GradientCheckpointingStrategy},
};
use burn_autodiff::{
    Autodiff,
    checkpoint::{base::Checkpointer, strategy::NoCheckpointing},
    grads::Gradients,
    ops::{Backward, Ops},
};
use parking_lot::Mutex;

use crate::tensor::AnyTensor;

/// Takes the output's gradient and which inputs are tracked, and returns the gradients of those inputs.
/// Only a leaf may go without one.
type Derivative = Box<dyn FnOnce(AnyTensor, &[bool]) -> Vec<Option<AnyTensor>> + Send>;

/// Whether [`attach`] works here. It must name the backend, and cannot name those that only another
/// crate has switched on.
pub(crate) fn can_attach(device: &Device) -> bool {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Flex(_) | DispatchDevice::Remote(_) => true,
        #[cfg(feature = "cube")]
        DispatchDevice::Cube(_) => true,
        _ => false,
    }
}

/// Makes `output` the result of an op on `inputs`, which are on its device.
pub(crate) fn attach(
    inputs: &[AnyTensor],
    output: AnyTensor,
    derivative: impl FnOnce(AnyTensor, &[bool]) -> Vec<Option<AnyTensor>> + Send + 'static,
) -> AnyTensor {
    let Some(first) = inputs.iter().find(|input| input.is_tracked()) else {
        return output.in_context_of(&context(inputs));
    };
    let attach_on = match output.device().as_dispatch() {
        DispatchDevice::Flex(_) => attach_on::<Flex>,
        DispatchDevice::Remote(_) => attach_on::<Remote>,
        #[cfg(feature = "cube")]
        DispatchDevice::Cube(_) => attach_on::<burn::backend::Cube>,
        _ => unreachable!("callers ask `can_attach`"),
    };
    let attached = attach_on(inputs, output, Box::new(derivative));
    AnyTensor(DispatchTensor {
        autodiff: first.0.autodiff,
        ..attached
    })
}

/// Returns the device of the inputs, with autodiff if any of them has it.
pub(crate) fn context(inputs: &[AnyTensor]) -> Device {
    let mut devices = inputs.iter().map(AnyTensor::device);
    let with_autodiff = devices.find(Device::is_autodiff);
    with_autodiff.unwrap_or_else(|| inputs[0].device())
}

fn attach_on<B: Backend>(
    inputs: &[AnyTensor],
    output: AnyTensor,
    derivative: Derivative,
) -> DispatchTensor
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B>>,
{
    let tracked: Vec<_> = inputs.iter().map(AnyTensor::is_tracked).collect();
    let shared = Arc::new(Mutex::new(SharedDerivative {
        derivative: Some(derivative),
        tracked,
        grads: Vec::new(),
    }));
    let output = primitive::<B>(output.0);

    // Burn's public nodes have a fixed number of parents, so each input gets a node in a chain.
    let mut chain = None;
    for (index, input) in inputs.iter().enumerate().filter(|(_, i)| i.is_tracked()) {
        // The strategy only decides about ops that can be replayed, which these cannot.
        let autodiff = DispatchAutodiffContext::Enabled(GradientCheckpointingStrategy::Disabled);
        let input = primitive::<Autodiff<B>>(DispatchTensor {
            autodiff,
            ..input.0.clone()
        });
        let shared = shared.clone();
        let node = InputNode { index, shared };
        chain = Some(match chain.replace(input.clone()) {
            None => Backward::<B, 1>::prepare::<NoCheckpointing>(node, [input.node()])
                .compute_bound()
                .stateless(output.clone()),
            Some(earlier) => {
                Backward::<B, 2>::prepare::<NoCheckpointing>(node, [earlier.node(), input.node()])
                    .compute_bound()
                    .stateless(output.clone())
            }
        });
    }
    let last = BackendTensor::Float(chain.expect("an input is tracked"));
    <DispatchTensor as DispatchKindConversion<Autodiff<B>>>::from_backend(last)
}

fn primitive<B: Backend>(tensor: DispatchTensor) -> B::FloatTensorPrimitive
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
    grads: Vec<Option<AnyTensor>>,
}

/// A node whose last parent is one input. Its other parent, if any, is the node before it in the chain.
struct InputNode {
    index: usize,
    shared: Arc<Mutex<SharedDerivative>>,
}

impl fmt::Debug for InputNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "InputNode({})", self.index)
    }
}

impl<B: Backend, const N: usize> Backward<B, N> for InputNode
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = ();

    fn backward(self, ops: Ops<(), N>, grads: &mut Gradients, _: &mut Checkpointer) {
        let upstream = grads.consume::<B>(&ops.node);
        let mut parents = ops.parents.into_iter().flatten();
        let input = parents.next_back().expect("the input is tracked");
        if let Some(earlier) = parents.next() {
            grads.register::<B>(earlier.id, upstream.clone());
        }
        let mut shared = self.shared.lock();
        if let Some(derivative) = shared.derivative.take() {
            let upstream = DispatchTensor::from_backend(BackendTensor::Float(upstream));
            shared.grads = derivative(AnyTensor(upstream), &shared.tracked);
        }
        if let Some(grad) = shared.grads.get_mut(self.index).and_then(Option::take) {
            grads.register::<B>(input.id, primitive::<B>(grad.0));
        }
    }
}
