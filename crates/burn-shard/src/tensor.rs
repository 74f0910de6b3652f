//! A tensor of any rank and kind. Working on these, and not on `Tensor<D, K>`, lets one copy of the
//! code serve every parameter of every module.

use std::ops::Range;

use burn::{
    backend::{
        BackendTensor, Dispatch, DispatchDevice, DispatchKindConversion, DispatchTensor, Flex,
        Scalar, TensorMetadata,
        ops::{BoolTensorOps, FloatTensorOps, IntTensorOps},
    },
    tensor::{Bool, DType, Device, Int, Slice, Tensor, TensorData, kind::Basic},
};
use burn_shard_backend::{Placement, Target};
use burn_shard_kernels::{Kernel, Kernels, reference};

use crate::{Error, bridge};

/// Calls a method of `Tensor` that does not look at the rank.
macro_rules! by_kind {
    ($tensor:expr, |$typed:ident| $body:expr) => {{
        let tensor: AnyTensor = $tensor;
        if tensor.dtype().is_bool() {
            let $typed = tensor.typed::<1, Bool>();
            $body
        } else if tensor.dtype().is_int() || tensor.dtype().is_uint() {
            let $typed = tensor.typed::<1, Int>();
            $body
        } else {
            let $typed = tensor.float();
            $body
        }
    }};
}

#[derive(Clone, Debug)]
pub(crate) struct AnyTensor(pub DispatchTensor);

impl<const D: usize, K: Basic> From<Tensor<D, K>> for AnyTensor {
    fn from(tensor: Tensor<D, K>) -> Self {
        Self(tensor.into_dispatch())
    }
}

impl AnyTensor {
    /// Makes a tensor without autodiff. On a mesh it has a weight's placement.
    pub fn upload(mut data: TensorData, device: &Device) -> Result<Self, Error> {
        let device = device.clone().without_autodiff();
        Self::check_dtype(data.dtype(), &device)?;
        if data.dtype().is_bool() {
            // Devices store booleans in different ways.
            data = data.convert_dtype(device.settings().bool_dtype.into());
        }
        Ok(Self(match (bridge::find(&device), data.dtype()) {
            (Some(link), _) => link.upload(data)?,
            (None, DType::Bool(_)) => Dispatch::bool_from_data(data, device.as_dispatch()),
            (None, dtype) if dtype.is_float() => {
                Dispatch::float_from_data(data, device.as_dispatch())
            }
            (None, _) => Dispatch::int_from_data(data, device.as_dispatch()),
        }))
    }

    /// Some devices compute wrong values, without an error, in a dtype that they lack.
    pub fn check_dtype(dtype: DType, device: &Device) -> Result<(), Error> {
        let reason = match dtype {
            DType::QFloat(_) if bridge::find(device).is_some() => {
                "a mesh holds no quantized tensors".into()
            }
            DType::QFloat(_) => "quantized tensors are not supported".into(),
            _ if dtype.is_bool() || device.supports_dtype(dtype) => return Ok(()),
            _ => format!("the device does not support {dtype:?}"),
        };
        Err(Error::InvalidArgument(reason))
    }

    pub fn zeros(shape: &[usize], dtype: DType, device: &Device) -> Self {
        let device = device.clone().without_autodiff();
        Self(Dispatch::float_zeros(
            shape.to_vec().into(),
            device.as_dispatch(),
            dtype.into(),
        ))
    }

    pub fn typed<const D: usize, K: Basic>(self) -> Tensor<D, K> {
        Tensor::from_dispatch(self.0)
    }

    /// For the methods of a float `Tensor` that do not look at the rank.
    pub fn float(self) -> Tensor<1> {
        self.typed()
    }

    pub fn shape(&self) -> Vec<usize> {
        self.0.shape().to_vec()
    }

    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    pub fn device(&self) -> Device {
        Device::new(self.0.device())
    }

    pub fn is_tracked(&self) -> bool {
        self.dtype().is_float() && self.clone().float().is_tracked()
    }

    /// The value, without autodiff.
    pub fn plain(self) -> Self {
        by_kind!(self, |tensor| tensor.without_autodiff().into())
    }

    /// Gives a tensor without autodiff the autodiff settings of `device`.
    pub fn in_context_of(self, device: &Device) -> Self {
        match device.gradient_checkpointing_strategy() {
            Some(strategy) => by_kind!(self, |tensor| {
                tensor
                    .autodiff()
                    .with_gradient_checkpointing_strategy(strategy)
                    .into()
            }),
            None => self,
        }
    }

    pub fn download(&self) -> Result<TensorData, Error> {
        let tensor = self.clone().plain();
        match bridge::find(&tensor.device()) {
            Some(link) => link.download(tensor.0),
            None => Ok(by_kind!(tensor, |tensor| tensor.try_into_data())?),
        }
    }

    /// The value on a device, without autodiff. To or from a mesh it takes the side channel.
    pub fn on(&self, device: &Device) -> Result<Self, Error> {
        let (tensor, device) = (self.clone().plain(), device.clone().without_autodiff());
        if tensor.device() == device {
            Ok(tensor)
        } else if bridge::find(&device)
            .or_else(|| bridge::find(&tensor.device()))
            .is_some()
        {
            Self::upload(tensor.download()?, &device)
        } else {
            Ok(by_kind!(tensor, |tensor| tensor.to_device(&device).into()))
        }
    }

    /// Whether two tensors of one shape and device, without autodiff, have the same elements.
    pub fn equals(&self, other: &Self) -> Result<bool, Error> {
        if self.dtype() != other.dtype() {
            return Ok(false);
        }
        if self.is_clone_of(other) || self.shape().contains(&0) {
            return Ok(true);
        }
        if !self.dtype().is_float() {
            return Ok(self.download()? == other.download()?);
        }
        let flag = self.device().settings().bool_dtype;
        let is_nan = |tensor: &Self| Dispatch::float_is_nan(tensor.0.clone(), flag);
        let is_same = Dispatch::bool_or(
            Dispatch::float_equal(self.0.clone(), other.0.clone(), flag),
            Dispatch::bool_and(is_nan(self), is_nan(other)),
        );
        let all = Self(Dispatch::bool_all(is_same)).download()?;
        Ok(all.iter::<bool>().all(|is_same| is_same))
    }

    /// It reads no element, and may miss a clone.
    fn is_clone_of(&self, other: &Self) -> bool {
        if bridge::find(&self.device()).is_some() {
            return bridge::id_of(self.0.clone()) == bridge::id_of(other.0.clone());
        }
        let on_flex = |tensor: &Self| {
            <DispatchTensor as DispatchKindConversion<Flex>>::try_into_backend(tensor.0.clone())
        };
        match (on_flex(self), on_flex(other)) {
            (Ok(BackendTensor::Float(own)), Ok(BackendTensor::Float(other))) => {
                std::ptr::eq(own.bytes(), other.bytes()) && own.layout() == other.layout()
            }
            _ => false,
        }
    }

    /// Where it is, if it is on a mesh.
    pub fn placement(&self) -> Result<Option<Placement>, Error> {
        let link = bridge::find(&self.device());
        link.map(|link| link.placement(self.clone().plain().0))
            .transpose()
    }

    /// Moves it between the members, if it is on a mesh, without waiting for that.
    pub fn place(&self, target: Target) {
        if let Some(link) = bridge::find(&self.device()) {
            link.place_later(self.clone().plain().0, target);
        }
    }

    /// Puts it where the weight that it replaces was.
    pub fn place_as(&self, placement: Option<Placement>) {
        self.place(match placement {
            None | Some(Placement::Deferred) => Target::Weight,
            Some(placement) => Target::Exact(placement),
        });
    }

    pub fn slice(self, ranges: &[Range<usize>]) -> Self {
        let slice = match self.dtype() {
            DType::Bool(_) => Dispatch::bool_slice,
            dtype if dtype.is_float() => Dispatch::float_slice,
            _ => Dispatch::int_slice,
        };
        Self(slice(self.0, &slices(ranges)))
    }

    pub fn slice_assign(self, ranges: &[Range<usize>], value: Self) -> Self {
        let assign = match self.dtype() {
            DType::Bool(_) => Dispatch::bool_slice_assign,
            dtype if dtype.is_float() => Dispatch::float_slice_assign,
            _ => Dispatch::int_slice_assign,
        };
        Self(assign(self.0, &slices(ranges), value.0))
    }

    /// Sets a float tensor to zero where there is a mask, and it is true.
    pub fn zero_where(self, mask: Option<&Self>) -> Self {
        match mask {
            Some(mask) => Self(Dispatch::float_mask_fill(
                self.0,
                mask.0.clone(),
                Scalar::Float(0.0),
            )),
            None => self,
        }
    }

    /// Takes `other`'s elements where the mask is true.
    pub fn replace_where(self, mask: &Self, other: Self) -> Self {
        Self(Dispatch::float_mask_where(self.0, mask.0.clone(), other.0))
    }

    pub fn plus(self, other: Self) -> Self {
        Self(Dispatch::float_add(self.0, other.0))
    }

    pub fn times(self, other: Self) -> Self {
        Self(Dispatch::float_mul(self.0, other.0))
    }

    /// The sum of the squared elements, as `f32`.
    pub fn sum_squares(&self) -> Tensor<1> {
        run(Kernel::SumSquares, [self.clone()])
            .remove(0)
            .float()
            .cast(DType::F32)
    }
}

fn slices(ranges: &[Range<usize>]) -> Vec<Slice> {
    ranges.iter().cloned().map(Slice::from).collect()
}

/// Reads single numbers, with one read for each run of them on a device.
pub(crate) fn read_numbers(numbers: Vec<Tensor<1>>) -> Result<Vec<f64>, Error> {
    let mut values = Vec::new();
    for run in numbers.chunk_by(|a, b| a.device() == b.device() && a.dtype() == b.dtype()) {
        values.extend(
            AnyTensor::from(Tensor::cat(run.to_vec(), 0))
                .download()?
                .iter::<f64>(),
        );
    }
    Ok(values)
}

/// Runs a fused op on float tensors of one device, without autodiff.
pub(crate) fn run(kernel: Kernel, inputs: impl IntoIterator<Item = AnyTensor>) -> Vec<AnyTensor> {
    let inputs: Vec<_> = inputs.into_iter().map(|input| input.0).collect();
    let outputs = match inputs[0].device() {
        DispatchDevice::Flex(_) => run_on::<Flex>(kernel, inputs),
        #[cfg(feature = "cube")]
        DispatchDevice::Cube(_) => run_on::<burn::backend::Cube>(kernel, inputs),
        device => match bridge::find(&Device::new(device)) {
            Some(link) => link.run(kernel, inputs),
            None => reference::run::<Dispatch>(&kernel, inputs),
        },
    };
    outputs.into_iter().map(AnyTensor).collect()
}

fn run_on<B: Kernels>(kernel: Kernel, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    let unwrap = |tensor| match DispatchTensor::try_into_backend(tensor) {
        Ok(BackendTensor::Float(tensor)) => tensor,
        _ => unreachable!("the inputs are plain float tensors of one device"),
    };
    let outputs = B::run_kernel(&kernel, inputs.into_iter().map(unwrap).collect());
    let wrap = |tensor| DispatchTensor::from_backend(BackendTensor::Float(tensor));
    outputs.into_iter().map(wrap).collect()
}
