//! Runs a fused op on whichever device its tensors are on.

use burn::{
    backend::{
        BackendTensor, Dispatch, DispatchDevice, DispatchKindConversion, DispatchTensor, Flex,
        TensorMetadata,
    },
    tensor::Device,
};
use burn_shard_kernels::{Kernel, Kernels};

use crate::bridge;

/// The inputs are float tensors of one device, without autodiff.
pub(crate) fn run(kernel: Kernel, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
    match inputs[0].device() {
        DispatchDevice::Flex(_) => run_on::<Flex>(kernel, inputs),
        #[cfg(feature = "cube")]
        DispatchDevice::Cube(_) => run_on::<burn::backend::Cube>(kernel, inputs),
        device => match bridge::find(&Device::new(device)) {
            Some(link) => link.run(kernel, inputs),
            None => kernel.run_reference::<Dispatch>(inputs),
        },
    }
}

fn run_on<B: Kernels>(kernel: Kernel, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    let unwrap = |tensor| match DispatchTensor::try_into_backend(tensor) {
        Ok(BackendTensor::Float(tensor)) => tensor,
        _ => unreachable!("the inputs are plain float tensors of one device"),
    };
    let outputs = kernel.run::<B>(inputs.into_iter().map(unwrap).collect());
    let wrap = |tensor| DispatchTensor::from_backend(BackendTensor::Float(tensor));
    outputs.into_iter().map(wrap).collect()
}
