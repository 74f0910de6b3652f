//! Makes one shard of several, on a member that has received them all.

use burn_backend::{Scalar, Shape, TensorMetadata};
use burn_ir::HandleKind;
use burn_shard_kernels::{MemberBackend, reference};

use super::{Member, Shard};
use crate::{layout::Region, rules::Combine};

/// Tensors of one kind.
enum Tensors<B: MemberBackend> {
    Float(Vec<B::FloatTensorPrimitive>),
    Int(Vec<B::IntTensorPrimitive>),
    Bool(Vec<B::BoolTensorPrimitive>),
}

impl<B: MemberBackend> Member<B> {
    /// Part of a shard. It is copied, or it would keep the rest alive.
    pub fn cut(&self, shard: &Shard<B>, region: &Region) -> Shard<B> {
        let whole = shard.shape();
        match region {
            _ if region.shape(&whole) == whole.as_slice() => shard.clone(),
            Region::Whole => unreachable!("it has the whole shape"),
            Region::Slice(dim, range) => self.copy(shard.narrow(*dim, range.clone())),
            Region::Span(span) => {
                let extents = region.extents(&whole).into_iter();
                let segments = extents.map(|(extent, _)| shard.view(&extent));
                self.join(segments.collect(), span.sequence.dim)
            }
        }
    }

    pub fn copy(&self, shard: Shard<B>) -> Shard<B> {
        self.adopt(B::copy(self.own_tensor(shard)))
    }

    /// Joins slices along `dim`.
    pub fn join(&self, mut slices: Vec<Shard<B>>, dim: usize) -> Shard<B> {
        if slices.len() == 1 {
            return self.copy(slices.remove(0));
        }
        self.adopt(match self.by_kind(slices) {
            Tensors::Float(slices) => HandleKind::Float(B::join_shards(slices, dim)),
            Tensors::Int(slices) => HandleKind::Int(B::int_cat(slices, dim)),
            Tensors::Bool(slices) => HandleKind::Bool(B::bool_cat(slices, dim)),
        })
    }

    /// Combines partial results in order. Each comes with its share of the reduced length.
    pub fn combine(&self, partials: Vec<(Shard<B>, f64)>, combine: Combine) -> Shard<B> {
        let (mut partials, shares): (Vec<_>, Vec<_>) = partials.into_iter().unzip();
        if partials.len() == 1 {
            return self.copy(partials.remove(0));
        }
        let shape = partials[0].shape();
        self.adopt(match self.by_kind(partials) {
            Tensors::Float(partials) => {
                HandleKind::Float(reduce_floats::<B>(partials, &shares, shape, combine))
            }
            Tensors::Int(partials) => HandleKind::Int(reduce_ints::<B>(partials, shape, combine)),
            Tensors::Bool(partials) => {
                let merge = match combine {
                    Combine::Sum | Combine::Max => B::bool_or,
                    Combine::Prod | Combine::Min => B::bool_and,
                    Combine::Mean | Combine::LogSumExp => unreachable!("only for floats"),
                };
                let merged = partials.into_iter().reduce(merge);
                HandleKind::Bool(merged.expect("there are partial results"))
            }
        })
    }

    fn by_kind(&self, shards: Vec<Shard<B>>) -> Tensors<B> {
        let mut floats = Vec::new();
        let mut ints = Vec::new();
        let mut bools = Vec::new();
        for shard in shards {
            match self.own_tensor(shard) {
                HandleKind::Float(tensor) => floats.push(tensor),
                HandleKind::Int(tensor) => ints.push(tensor),
                HandleKind::Bool(tensor) => bools.push(tensor),
                HandleKind::Quantized(_) => unreachable!("a mesh holds no quantized tensors"),
            }
        }
        if !floats.is_empty() {
            Tensors::Float(floats)
        } else if !ints.is_empty() {
            Tensors::Int(ints)
        } else {
            Tensors::Bool(bools)
        }
    }
}

fn reduce_floats<B: MemberBackend>(
    partials: Vec<B::FloatTensorPrimitive>,
    shares: &[f64],
    shape: Shape,
    combine: Combine,
) -> B::FloatTensorPrimitive {
    let along_rows = match combine {
        Combine::Sum => return B::sum_shards(partials),
        Combine::Mean => {
            let dtype = partials[0].dtype();
            let wide = reference::accumulator(dtype);
            let weighted = partials.into_iter().zip(shares).map(|(mean, share)| {
                B::float_mul_scalar(B::float_cast(mean, wide), Scalar::Float(*share))
            });
            return B::float_cast(B::sum_shards(weighted.collect()), dtype.into());
        }
        Combine::Prod => B::float_prod_dim,
        Combine::Max => B::float_max_dim,
        Combine::Min => B::float_min_dim,
        Combine::LogSumExp => reference::log_sum_exp::<B>,
    };
    // The backend's own reduction, so that NaN is treated as on one device.
    let row = |partial| B::float_reshape(partial, Shape::new([1, shape.num_elements()]));
    let rows = B::float_cat(partials.into_iter().map(row).collect(), 0);
    B::float_reshape(along_rows(rows, 0), shape)
}

fn reduce_ints<B: MemberBackend>(
    partials: Vec<B::IntTensorPrimitive>,
    shape: Shape,
    combine: Combine,
) -> B::IntTensorPrimitive {
    let along_rows = match combine {
        Combine::Sum => B::int_sum_dim,
        Combine::Prod => B::int_prod_dim,
        Combine::Max => B::int_max_dim,
        Combine::Min => B::int_min_dim,
        Combine::Mean | Combine::LogSumExp => unreachable!("only for floats"),
    };
    let row = |partial| B::int_reshape(partial, Shape::new([1, shape.num_elements()]));
    let rows = B::int_cat(partials.into_iter().map(row).collect(), 0);
    B::int_reshape(along_rows(rows, 0), shape)
}
