//! A tensor of any rank and kind. Working on these, and not on `Tensor<D, K>`, lets one copy of the
//! code serve every parameter of every module.

use std::ops::Range;

use burn::{
    backend::{
        Dispatch, DispatchTensor, Scalar, TensorMetadata,
        ops::{BoolTensorOps, FloatTensorOps, IntTensorOps},
    },
    tensor::{Bool, DType, Device, Float, Int, Slice, Tensor, TensorData, kind::Basic},
};
use burn_shard_backend::Use;
use burn_shard_kernels::{SumSquares, reference::accumulator};

use crate::Error;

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

/// Evaluates `$body` with a rank as the constant `$constant`.
macro_rules! by_rank {
    ($rank:expr, |$constant:ident| $body:expr) => {
        by_rank!($rank, $constant, $body; 1 2 3 4 5 6 7 8)
    };
    ($rank:expr, $constant:ident, $body:expr; $($literal:literal)*) => {
        match $rank {
            $($literal => {
                const $constant: usize = $literal;
                $body
            })*
            rank => panic!("Burn's modules and optimizers take no tensor of rank {rank}"),
        }
    };
}
pub(crate) use by_rank;

// After the macro, which it uses.
mod lazy;
mod mark;
mod packed;
pub(crate) mod site;

pub(crate) use mark::Mark;
pub(crate) use packed::Packed;
pub(crate) use site::run;

#[derive(Clone, Debug)]
pub(crate) struct AnyTensor(pub DispatchTensor);

impl<const D: usize, K: Basic> From<Tensor<D, K>> for AnyTensor {
    fn from(tensor: Tensor<D, K>) -> Self {
        Self(tensor.into_dispatch())
    }
}

impl AnyTensor {
    pub fn zeros(shape: &[usize], dtype: DType, device: &Device) -> Self {
        let device = device.clone().without_autodiff();
        let shape = shape.to_vec().into();
        let zeros = Dispatch::float_zeros(shape, device.as_dispatch(), dtype.into());
        Self(zeros)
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

    /// Returns a clone, and whether an update may write over this tensor or must copy it.
    pub fn overwritten(&self) -> (Self, Use) {
        let using = if self.0.can_mut() {
            Use::Overwritten
        } else {
            Use::Copied
        };
        (self.clone(), using)
    }

    /// Casts a float tensor to at least `f32`.
    pub fn widened(self) -> Self {
        let wide = accumulator(self.dtype());
        self.cast(wide.into())
    }

    /// Casts a float tensor, unless it has this dtype.
    pub fn cast(self, dtype: DType) -> Self {
        if self.dtype() == dtype {
            return self;
        }
        self.float().cast(dtype).into()
    }

    /// Transposes a matrix of floats, or leaves any tensor as it is.
    pub fn transposed_if(self, is_transposed: bool) -> Self {
        match is_transposed {
            true => self.typed::<2, Float>().transpose().into(),
            false => self,
        }
    }

    /// Burn's `to_device`, for a tensor without autodiff.
    pub fn moved_to(self, device: &Device) -> Self {
        let device = device.clone().without_autodiff();
        by_kind!(self, |tensor| tensor.to_device(&device).into())
    }

    pub fn is_half(&self) -> bool {
        matches!(self.dtype(), DType::F16 | DType::BF16)
    }

    /// Returns the value without autodiff.
    pub fn plain(self) -> Self {
        by_kind!(self, |tensor| tensor.without_autodiff().into())
    }

    /// Gives a tensor without autodiff the autodiff settings of `device`.
    pub fn in_context_of(self, device: &Device) -> Self {
        let Some(strategy) = device.gradient_checkpointing_strategy() else {
            return self;
        };
        by_kind!(self, |tensor| {
            tensor
                .autodiff()
                .with_gradient_checkpointing_strategy(strategy)
                .into()
        })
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

    /// Keeps the first `len` indices of a dimension, with zeros after those that it has.
    pub fn resized(self, dim: usize, len: usize) -> Result<Self, Error> {
        let mut shape = self.shape();
        if len <= shape[dim] {
            shape[dim] = len;
            return Ok(self.slice(&Vec::from_iter(shape.iter().map(|len| 0..*len))));
        }
        shape[dim] = len - shape[dim];
        let zeros = match self.dtype() {
            dtype if dtype.is_float() => Self::zeros(&shape, dtype, &self.device()),
            dtype => Self::upload(TensorData::full_dtype(shape, 0, dtype), &self.device())?,
        };
        Ok(self.followed_by(zeros, dim))
    }

    pub fn followed_by(self, other: Self, dim: usize) -> Self {
        let cat = match self.dtype() {
            DType::Bool(_) => Dispatch::bool_cat,
            dtype if dtype.is_float() => Dispatch::float_cat,
            _ => Dispatch::int_cat,
        };
        Self(cat(vec![self.0, other.0], dim))
    }

    /// Takes the mean of floats along a dimension in at least `f32`, and repeats it `count` times there.
    pub fn repeated_mean(self, dim: usize, count: usize) -> Self {
        let dtype = self.dtype();
        let mut shape = self.shape();
        shape[dim] = count;
        let mean = Self(Dispatch::float_mean_dim(self.widened().0, dim)).cast(dtype);
        Self(Dispatch::float_expand(mean.0, shape.into()))
    }

    /// Sets a float tensor to zero where there is a mask, and it is true.
    pub fn zero_where(self, mask: Option<&Self>) -> Self {
        let Some(mask) = mask else { return self };
        let zero = Scalar::Float(0.0);
        Self(Dispatch::float_mask_fill(self.0, mask.0.clone(), zero))
    }

    /// Takes `other`'s elements where the mask is true.
    pub fn replace_where(self, mask: &Self, other: Self) -> Self {
        Self(Dispatch::float_mask_where(self.0, mask.0.clone(), other.0))
    }

    /// True where two float tensors differ.
    pub fn differs_from(self, other: Self) -> Self {
        let flag = self.device().settings().bool_dtype;
        Self(Dispatch::float_not_equal(self.0, other.0, flag))
    }

    pub fn plus(self, other: Self) -> Self {
        Self(Dispatch::float_add(self.0, other.0))
    }

    pub fn times(self, other: Self) -> Self {
        Self(Dispatch::float_mul(self.0, other.0))
    }

    /// The sum of the squared elements, as `f32`.
    pub fn sum_squares(&self) -> Tensor<1> {
        let sum = run(SumSquares, [self.clone()]).remove(0);
        sum.float().cast(DType::F32)
    }
}

fn slices(ranges: &[Range<usize>]) -> Vec<Slice> {
    ranges.iter().cloned().map(Slice::from).collect()
}

/// Reads single numbers, with one read for each run of them on a device.
pub(crate) fn read_numbers(numbers: Vec<Tensor<1>>) -> Result<Vec<f64>, Error> {
    let mut values = Vec::new();
    for run in numbers.chunk_by(|a, b| a.device() == b.device() && a.dtype() == b.dtype()) {
        let joined = AnyTensor::from(Tensor::cat(run.to_vec(), 0));
        values.extend(joined.download()?.iter::<f64>());
    }
    Ok(values)
}
