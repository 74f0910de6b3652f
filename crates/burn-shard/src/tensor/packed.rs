//! A frozen `f32` weight that is held in half precision or in four bits.

use burn::{
    backend::{Dispatch, ops::FloatTensorOps},
    tensor::{DType, Tensor},
};
use burn_shard_kernels::{Nf4Expansion, Nf4Product};

use super::{AnyTensor, run};

#[derive(Clone, Debug)]
pub(crate) struct Packed {
    /// Floats in half precision, or the `U32` words of [NF4](burn_shard_format::nf4). It has no autodiff.
    pub tensor: AnyTensor,
    /// The shape of the values in the tensor.
    pub shape: Vec<usize>,
    /// Whether those values are the transpose of the weight, which is then a matrix.
    pub is_transposed: bool,
}

impl Packed {
    pub fn is_nf4(&self) -> bool {
        self.tensor.dtype() == DType::U32
    }

    /// Returns the weight in half precision, unless it is in four bits.
    pub fn half(&self) -> Option<AnyTensor> {
        (!self.is_nf4()).then(|| self.tensor.clone().transposed_if(self.is_transposed))
    }

    /// Returns the weight in `f32`. That takes no memory on a mesh, which expands it for each op.
    pub fn expanded(&self) -> AnyTensor {
        match self.half() {
            Some(half) => half.cast(DType::F32),
            None => self.values().transposed_if(self.is_transposed),
        }
    }

    /// Like [`Packed::expanded`], but on the CPU too it takes no memory, until an op reads it.
    pub fn expanded_lazily(&self) -> AnyTensor {
        if !self.tensor.is_on_flex() {
            return self.expanded();
        }
        let packed = self.clone();
        let values = AnyTensor::lazy_on_flex(&self.shape, move || packed.values());
        values.transposed_if(self.is_transposed)
    }

    /// Returns `x × weight`, or `x × weightᵀ`, in the dtype of `x`, which has no autodiff.
    pub fn product(&self, x: Tensor<2>, transposed: bool) -> Tensor<2> {
        let transposed = transposed != self.is_transposed;
        if !self.is_nf4() {
            let weight = self.tensor.clone().cast(x.dtype());
            return x.matmul(weight.transposed_if(transposed).typed());
        }
        let shape = [self.shape[0], self.shape[1]];
        let inputs = [x.into(), self.tensor.clone()];
        run(Nf4Product { shape, transposed }, inputs)
            .remove(0)
            .typed()
    }

    /// Returns the values in the tensor as `f32`, in their own order.
    fn values(&self) -> AnyTensor {
        if !self.is_nf4() {
            return self.tensor.clone().cast(DType::F32);
        }
        let len = self.shape.iter().product();
        let flat = run(Nf4Expansion { len }, [self.tensor.clone()]).remove(0);
        AnyTensor(Dispatch::float_reshape(flat.0, self.shape.clone().into()))
    }
}
