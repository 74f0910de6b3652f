//! Ops on a [`CompactWeight`], which keep no widened copy for the backward pass.

use burn::tensor::{DType, Int, Tensor};
use burn_shard_format::Storage;
use burn_shard_kernels::Nf4Product;

use super::{embedding, linear_cross_entropy, operand};
use crate::{
    autodiff::{attach, can_attach},
    params::CompactWeight,
    tensor::run,
};

impl CompactWeight {
    /// `x × weight`, or `x × weightᵀ`, in the dtype of `x`.
    pub fn multiply(mut self, x: Tensor<2>, transposed: bool) -> Tensor<2> {
        if !can_attach(&x.device()) {
            return self.product(x, transposed);
        }
        self.held = self.held.without_autodiff();
        let y = self.product(x.clone().without_autodiff(), transposed);
        attach(&[x.into()], y.into(), move |dy, _| {
            vec![Some(self.product(dy.typed(), !transposed).into())]
        })
        .typed()
    }

    /// [`embedding`] with a table in half precision.
    pub fn embed(self, ids: Tensor<2, Int>) -> Tensor<3> {
        embedding(self.held, ids).cast(self.dtype)
    }

    /// [`linear_cross_entropy`] with a weight in half precision.
    pub fn cross_entropy(self, hidden: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        let weight = match hidden.dtype() {
            DType::F32 => self.held,
            half => self.held.cast(half),
        };
        linear_cross_entropy(hidden, weight, targets)
    }

    pub(super) fn product(&self, x: Tensor<2>, transposed: bool) -> Tensor<2> {
        let [rows, columns] = self.compact.shape;
        let product = match self.compact.storage {
            Storage::Half => {
                let weight = self.held.clone().cast(x.dtype());
                return x.matmul(operand(&weight, transposed));
            }
            Storage::Nf4 => Nf4Product {
                shape: [rows, columns],
                transposed,
            },
            Storage::Nf4Transposed => Nf4Product {
                shape: [columns, rows],
                transposed: !transposed,
            },
        };
        let inputs = [x.into(), self.held.clone().into()];
        run(product, inputs).remove(0).typed()
    }
}
