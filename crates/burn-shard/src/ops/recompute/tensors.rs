//! The inputs and outputs of a recomputed block.

use burn::tensor::{Tensor, kind::Basic};

use crate::tensor::AnyTensor;

/// What [`recompute`](super::recompute) takes and returns: a tensor of any rank and kind, or a tuple,
/// array, `Vec` or `Option` of `Tensors`.
///
/// Implement it for a type of your own by mapping every field that holds a tensor, in a fixed order. No
/// gradient passes through a field that is left out.
///
/// ```
/// # use burn::prelude::*;
/// use burn_shard::ops::{TensorMapper, Tensors};
///
/// #[derive(Clone)]
/// struct Tokens {
///     hidden: Tensor<3>,
///     padding: Option<Tensor<2, Bool>>,
///     window: usize,
/// }
///
/// impl Tensors for Tokens {
///     fn map_tensors(self, mapper: &mut TensorMapper<'_>) -> Self {
///         Self {
///             hidden: mapper.map(self.hidden),
///             padding: mapper.map(self.padding),
///             window: self.window,
///         }
///     }
/// }
/// ```
pub trait Tensors {
    /// Replaces each tensor by what the mapper returns for it.
    #[must_use]
    fn map_tensors(self, mapper: &mut TensorMapper<'_>) -> Self;
}

/// Replaces tensors by others of the same shape. [`Tensors`] has an example.
pub struct TensorMapper<'a>(&'a mut dyn FnMut(AnyTensor) -> AnyTensor);

impl TensorMapper<'_> {
    /// Replaces a tensor, or each of several.
    #[must_use]
    pub fn map<T: Tensors>(&mut self, tensors: T) -> T {
        tensors.map_tensors(self)
    }
}

pub(super) fn mapped<T: Tensors>(value: T, mut replace: impl FnMut(AnyTensor) -> AnyTensor) -> T {
    value.map_tensors(&mut TensorMapper(&mut replace))
}

/// Returns the value, and a clone of each of its tensors.
pub(super) fn listed<T: Tensors>(value: T) -> (T, Vec<AnyTensor>) {
    let mut tensors = Vec::new();
    let value = mapped(value, |tensor| {
        tensors.push(tensor.clone());
        tensor
    });
    (value, tensors)
}

impl<const D: usize, K: Basic> Tensors for Tensor<D, K> {
    fn map_tensors(self, mapper: &mut TensorMapper<'_>) -> Self {
        (mapper.0)(self.into()).typed()
    }
}

impl<T: Tensors> Tensors for Option<T> {
    fn map_tensors(self, mapper: &mut TensorMapper<'_>) -> Self {
        self.map(|item| mapper.map(item))
    }
}

impl<T: Tensors> Tensors for Vec<T> {
    fn map_tensors(self, mapper: &mut TensorMapper<'_>) -> Self {
        self.into_iter().map(|item| mapper.map(item)).collect()
    }
}

impl<T: Tensors, const N: usize> Tensors for [T; N] {
    fn map_tensors(self, mapper: &mut TensorMapper<'_>) -> Self {
        self.map(|item| mapper.map(item))
    }
}

impl Tensors for () {
    fn map_tensors(self, _: &mut TensorMapper<'_>) -> Self {}
}

/// Implements [`Tensors`] for the tuple of these types, and for each shorter one.
macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Tensors, $($rest: Tensors),*> Tensors for ($first, $($rest,)*) {
            #[allow(non_snake_case, reason = "the types name their values")]
            fn map_tensors(self, mapper: &mut TensorMapper<'_>) -> Self {
                let ($first, $($rest,)*) = self;
                (mapper.map($first), $(mapper.map($rest),)*)
            }
        }
        tuples!($($rest)*);
    };
}
tuples!(A B C D E F G H I J K L);
