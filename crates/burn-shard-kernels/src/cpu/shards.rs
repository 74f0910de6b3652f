//! The local halves of a gather and of a reduction.

use burn_backend::{DType, TensorMetadata, bf16, ops::FloatTensorOps};
use burn_flex::{Flex, FlexTensor};

use super::{Value, casts::write, dense, from_values, lanes::vectorised};

/// Joins transposed matrices in their memory order, which is a copy and not a transposition.
pub(crate) fn join(shards: Vec<FlexTensor>, dim: usize) -> FlexTensor {
    let rank = shards[0].rank();
    let transpose = |tensor: &FlexTensor| tensor.transpose(rank - 2, rank - 1);
    let is_transposed =
        |shard: &FlexTensor| !shard.is_contiguous() && transpose(shard).is_contiguous();

    if rank < 2 || !shards.iter().all(is_transposed) {
        return Flex::float_cat(shards, dim);
    }
    let dim = match rank - dim {
        1 => rank - 2,
        2 => rank - 1,
        _ => dim,
    };
    let transposed = shards.iter().map(transpose).collect();
    transpose(&Flex::float_cat(transposed, dim))
}

/// Adds the shards row by row, reading a slice of a matrix where it lies.
pub(crate) fn sum<T: Value>(shards: Vec<FlexTensor>) -> FlexTensor {
    let shape = shards[0].shape();
    let columns = shape[shape.num_dims() - 1];
    let shards: Vec<Rows> = shards.into_iter().map(Rows::new).collect();
    let mut values = Vec::with_capacity(shape.num_elements());
    let (mut sums, mut rounded) = (vec![0.0; columns], vec![T::round(0.0); columns]);

    vectorised!({
        for row in 0..shape.num_elements() / columns.max(1) {
            let [first, second] = [0, 1].map(|index| shards[index].row::<T>(row, columns));
            for ((sum, first), second) in sums.iter_mut().zip(first).zip(second) {
                *sum = first.widen() + second.widen();
            }
            for shard in &shards[2..] {
                for (sum, value) in sums.iter_mut().zip(shard.row::<T>(row, columns)) {
                    *sum += value.widen();
                }
            }
            write(&sums, &mut rounded);
            values.extend_from_slice(&rounded);
        }
    });
    from_values(values, shape)
}

/// A tensor whose last dimension is contiguous, with one distance between its rows.
struct Rows {
    tensor: FlexTensor,
    stride: usize,
}

impl Rows {
    fn new(tensor: FlexTensor) -> Self {
        match *tensor.layout().strides() {
            [stride, 1] if stride >= 0 => Self {
                stride: stride.unsigned_abs(),
                tensor,
            },
            _ => Self {
                stride: tensor.shape()[tensor.rank() - 1],
                tensor: dense(tensor),
            },
        }
    }

    #[inline(always)]
    fn row<T: Value>(&self, row: usize, columns: usize) -> &[T] {
        let start = self.tensor.layout().start_offset() + row * self.stride;
        &self.tensor.storage()[start..start + columns]
    }
}

/// Adds two tensors, which broadcast.
pub(crate) fn add(lhs: FlexTensor, rhs: FlexTensor) -> FlexTensor {
    let is_like_lhs = |x: &FlexTensor| (x.dtype(), x.shape()) == (DType::BF16, lhs.shape());
    // Flex adds `bf16` one element at a time.
    if [&lhs, &rhs].into_iter().all(is_like_lhs) {
        sum::<bf16>(vec![lhs, rhs])
    } else {
        Flex::float_add(lhs, rhs)
    }
}
