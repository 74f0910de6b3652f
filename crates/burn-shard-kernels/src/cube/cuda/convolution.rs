//! Convolutions in half precision on tensor cores, which add up in `f32`. They are Burn's implicit matrix
//! products, which Burn itself would choose only by autotuning.

use burn_backend::{
    DType, TensorMetadata,
    ops::{ConvOptions, ModuleOps},
};
use burn_cubecl::{
    CubeDevice,
    kernel::conv::{
        ConvStrategy::ImplicitGemm, conv_data_backward, conv_forward, conv_weight_backward,
    },
    tensor::CubeTensor,
};
use burn_ir::ModuleOperationIr;

use super::guard::{self, FastPath, Host};

#[derive(Clone, Copy)]
enum Pass {
    /// Takes the input, the weight and perhaps a bias.
    Forward,
    /// These two take the input, the weight and the output's gradient.
    InputGradient,
    WeightGradient,
}

/// Returns the result of a convolution in one or two dimensions, or of its gradient, unless tensor cores
/// cannot compute it.
pub(crate) fn run(op: &ModuleOperationIr, inputs: &[CubeTensor]) -> Option<CubeTensor> {
    use ModuleOperationIr::*;
    let first = &inputs[0];
    let is_served = || {
        matches!(first.device, CubeDevice::Cuda(_))
            && inputs.iter().all(|input| input.shape().num_elements() > 0)
            && guard::passes(&first.device, FastPath::Convolution(first.dtype), || {
                check(&first.device, first.dtype)
            })
    };
    let line = |pass: Pass, options: ConvOptions<1>| is_served().then(|| pass.run(inputs, options));
    let plane =
        |pass: Pass, options: ConvOptions<2>| is_served().then(|| pass.run(inputs, options));
    match op {
        Conv1d(op) => line(Pass::Forward, op.options.clone().into())?,
        Conv1dXBackward(op) => line(Pass::InputGradient, op.options.clone().into())?,
        Conv1dWeightBackward(op) => line(Pass::WeightGradient, op.options.clone().into())?,
        Conv2d(op) => plane(Pass::Forward, op.options.clone().into())?,
        Conv2dXBackward(op) => plane(Pass::InputGradient, op.options.clone().into())?,
        Conv2dWeightBackward(op) => plane(Pass::WeightGradient, op.options.clone().into())?,
        _ => None,
    }
}

impl Pass {
    /// Returns `None` wherever Burn would turn to its direct kernels.
    fn run<const N: usize>(
        self,
        inputs: &[CubeTensor],
        options: ConvOptions<N>,
    ) -> Option<CubeTensor> {
        let [x, weight] = [0, 1].map(|index| inputs[index].clone());
        let third = inputs.get(2).cloned();
        let result = match self {
            _ if options.groups != 1 => return None,
            Self::Forward => conv_forward(x, weight, third, options, ImplicitGemm),
            Self::InputGradient if options.stride != [1; N] => return None,
            Self::InputGradient => {
                conv_data_backward(third?, weight, x.shape(), options, ImplicitGemm)
            }
            Self::WeightGradient => {
                conv_weight_backward(x, third?, weight.shape(), options, ImplicitGemm)
            }
        };
        result.ok()
    }
}

fn check(device: &CubeDevice, dtype: DType) -> Result<(), String> {
    let options = || ConvOptions::new([1; 2], [1; 2], [1; 2], 1);
    let (x, host_x) = guard::input(device, &[2, 3, 5, 7], dtype, 0);
    let (weight, host_weight) = guard::input(device, &[6, 3, 3, 3], dtype, 1);
    let (dy, host_dy) = guard::input(device, &[2, 6, 5, 7], dtype, 2);
    let compare = |pass: Pass, inputs: &[CubeTensor], want| {
        let got = pass.run(inputs, options());
        guard::compare(got.ok_or("the device has no such tensor cores")?, want)
    };
    let inputs = [x, weight, dy];
    let want = Host::conv2d(host_x.clone(), host_weight.clone(), None, options());
    compare(Pass::Forward, &inputs[..2], want)?;
    let want = Host::conv2d_x_backward(
        host_x.clone(),
        host_weight.clone(),
        host_dy.clone(),
        options(),
    );
    compare(Pass::InputGradient, &inputs, want)?;
    let want = Host::conv2d_weight_backward(host_x, host_weight, host_dy, options());
    compare(Pass::WeightGradient, &inputs, want)
}
