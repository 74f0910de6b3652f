//! A linear layer with a LoRA adapter, as one op.
//!
//! Made of separate ops, each pass would write the adapter's product and read it again, only to add it.

use burn::tensor::Tensor;
use burn_shard_kernels::{AddProduct, SwiGluBackward};

use super::{operand, swiglu};
use crate::{
    autodiff::{attach, can_attach},
    tensor::{AnyTensor, Packed, run},
};

/// The weights of such a layer, for one use: `x × base + scale × x × first × second`.
#[derive(Clone, Debug)]
pub(super) struct Adapted {
    /// The weight that is adapted.
    pub base: Base,
    /// The adapter's factors, in the order in which they are applied.
    pub factors: [Tensor<2>; 2],
    /// Multiplies the adapter's product.
    pub scale: f64,
    /// Whether all three are kept as `[outputs, inputs]`.
    pub transposed: bool,
}

/// How an adapted weight is held.
#[derive(Clone, Debug)]
pub(super) enum Base {
    /// In the dtype of the input.
    Plain(Tensor<2>),
    /// Frozen, and in less.
    Packed(Packed),
}

/// What such a layer is applied to.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a pass has one for each layer")]
pub(super) enum Input {
    /// `[tokens, inputs]`.
    Plain(Tensor<2>),
    /// [`swiglu`] of these two. The backward pass computes it again, in place of keeping it.
    Gated([Tensor<2>; 2]),
}

impl Input {
    fn tensors(&mut self) -> &mut [Tensor<2>] {
        match self {
            Self::Plain(x) => std::slice::from_mut(x),
            Self::Gated(both) => both,
        }
    }

    /// The input itself.
    pub fn value(self) -> Tensor<2> {
        match self {
            Self::Plain(x) => x,
            Self::Gated([gate, up]) => swiglu(gate, up),
        }
    }

    fn gradients(self, dx: Tensor<2>) -> Vec<AnyTensor> {
        match self {
            Self::Plain(_) => vec![dx.into()],
            Self::Gated([gate, up]) => run(SwiGluBackward, [gate, up, dx].map(Into::into)),
        }
    }
}

impl Adapted {
    /// From `[tokens, inputs]` to `[tokens, outputs]`.
    pub fn forward(mut self, mut input: Input) -> Tensor<2> {
        let transposed = self.transposed;
        if !can_attach(&self.factors[0].device()) {
            let x = input.value();
            let reduced = self.reduce(x.clone(), 0, transposed);
            let update = reduced.matmul(operand(&self.factors[1], transposed));
            return self.base.multiply(x, transposed) + update;
        }
        let base = match &mut self.base {
            Base::Plain(base) => Some(base),
            Base::Packed(_) => None,
        };
        let detach = |tensor: &mut Tensor<2>| {
            let plain = tensor.clone().without_autodiff();
            AnyTensor::from(std::mem::replace(tensor, plain))
        };
        let tensors = self.factors.iter_mut().chain(input.tensors()).chain(base);
        let tensors: Vec<_> = tensors.map(detach).collect();

        let x = input.clone().value();
        let reduced = self.reduce(x.clone(), 0, transposed);
        let y = self.expand(x, reduced.clone(), 1, transposed);
        attach(&tensors, y.into(), move |dy, tracked| {
            self.backward(input, reduced, dy.typed(), tracked)
        })
        .typed()
    }

    /// The gradients of the two factors, of the input's tensors, and of a plain base.
    fn backward(
        self,
        mut input: Input,
        reduced: Tensor<2>,
        dy: Tensor<2>,
        tracked: &[bool],
    ) -> Vec<Option<AnyTensor>> {
        let of_weight = |x: Tensor<2>, dy: Tensor<2>| match self.transposed {
            true => AnyTensor::from(dy.transpose().matmul(x)),
            false => x.transpose().matmul(dy).into(),
        };
        let (of_input, of_base) = tracked[2..].split_at(input.tensors().len());
        let dreduced = self.reduce(dy.clone(), 1, !self.transposed);
        let x = input.clone().value();
        let dbase = (of_base == [true]).then(|| of_weight(x.clone(), dy.clone()));
        let dfirst = tracked[0].then(|| of_weight(x, dreduced.clone()));
        let mut grads = vec![dfirst, tracked[1].then(|| of_weight(reduced, dy.clone()))];
        if of_input.contains(&true) {
            let dx = self.expand(dy, dreduced, 0, !self.transposed);
            grads.extend(input.gradients(dx).into_iter().map(Some));
        }
        grads.resize(2 + of_input.len(), None);
        grads.push(dbase);
        grads
    }

    /// The scaled product with a factor, which has the adapter's rank for its width.
    fn reduce(&self, x: Tensor<2>, factor: usize, transposed: bool) -> Tensor<2> {
        x.matmul(operand(&self.factors[factor], transposed)) * self.scale
    }

    /// `x` times the base, plus `reduced` times a factor.
    fn expand(
        &self,
        x: Tensor<2>,
        reduced: Tensor<2>,
        factor: usize,
        transposed: bool,
    ) -> Tensor<2> {
        let sum = self.base.multiply(x, transposed);
        let inputs = [sum, reduced, operand(&self.factors[factor], transposed)];
        run(AddProduct, inputs.map(Into::into)).remove(0).typed()
    }
}

impl Base {
    fn multiply(&self, x: Tensor<2>, transposed: bool) -> Tensor<2> {
        match self {
            Self::Plain(weight) => x.matmul(operand(weight, transposed)),
            Self::Packed(weight) => weight.product(x, transposed),
        }
    }
}
