use burn::tensor::{Tensor, kind::Autodiff};
use burn_shard_backend::Target;

use crate::{Mesh, tensor::AnyTensor};

impl Mesh {
    /// Puts a batch on the mesh, divided among the members along its first dimension that is longer
    /// than 1. The rows need not divide evenly, and may be fewer than the members. A few long
    /// sequences of vectors are cut into [spans](crate::Partition::spans).
    #[must_use]
    pub fn split<T: Batch>(&self, batch: T) -> T {
        batch.split_over(self)
    }
}

/// What [`Mesh::split`] takes: a tensor, or several.
///
/// Implement it for a batch type of your own by splitting each field.
///
/// ```
/// # use burn::prelude::*;
/// use burn_shard::{Batch, Mesh};
///
/// struct Images {
///     pixels: Tensor<4>,
///     labels: Tensor<1, Int>,
/// }
///
/// impl Batch for Images {
///     fn split_over(self, mesh: &Mesh) -> Self {
///         let (pixels, labels) = mesh.split((self.pixels, self.labels));
///         Self { pixels, labels }
///     }
/// }
/// ```
pub trait Batch {
    /// Puts every tensor on the mesh, with its rows divided among the members.
    #[must_use]
    fn split_over(self, mesh: &Mesh) -> Self;
}

impl<const D: usize, K: Autodiff> Batch for Tensor<D, K> {
    fn split_over(mut self, mesh: &Mesh) -> Self {
        // Even a move to the same device would turn a leaf into an intermediate result.
        if !mesh.holds(&self) {
            self = self.to_device(&mesh.device());
        }
        AnyTensor::from(self.clone()).place(Target::Batch);
        self
    }
}

impl<A: Batch, B: Batch> Batch for (A, B) {
    fn split_over(self, mesh: &Mesh) -> Self {
        (mesh.split(self.0), mesh.split(self.1))
    }
}

impl<A: Batch, B: Batch, C: Batch> Batch for (A, B, C) {
    fn split_over(self, mesh: &Mesh) -> Self {
        (mesh.split(self.0), mesh.split(self.1), mesh.split(self.2))
    }
}

impl<T: Batch> Batch for Option<T> {
    fn split_over(self, mesh: &Mesh) -> Self {
        self.map(|batch| mesh.split(batch))
    }
}
