//! Each member's half of the collectives. A member pulls what it needs through the inner backend's
//! device transfer, and always takes the pieces in member order, so results do not vary.

use burn_backend::{Scalar, Shape, TensorMetadata};
use burn_ir::HandleKind;
use burn_shard_kernels::{MemberBackend, reference};

use crate::{
    member::{Member, Shard},
    placement::Region,
    rules::Combine,
};

/// Tensors of one kind.
enum Pieces<B: MemberBackend> {
    Float(Vec<B::FloatTensorPrimitive>),
    Int(Vec<B::IntTensorPrimitive>),
    Bool(Vec<B::BoolTensorPrimitive>),
}

impl<B: MemberBackend> Member<B> {
    /// Part of one of this member's own shards. It is copied, or it would keep the rest alive.
    pub fn cut(&self, shard: &Shard<B>, region: &Region) -> Shard<B> {
        let part = shard.within(region);
        if part.shape() == shard.shape() {
            part
        } else {
            self.copy(part)
        }
    }

    /// Joins slices from any members along `dim`.
    pub fn gather(&self, mut pieces: Vec<Shard<B>>, dim: usize) -> Shard<B> {
        if pieces.len() == 1 {
            return self.copy(pieces.remove(0));
        }
        self.adopt(match self.receive_all(pieces) {
            Pieces::Float(pieces) => HandleKind::Float(B::join_shards(pieces, dim)),
            Pieces::Int(pieces) => HandleKind::Int(B::int_cat(pieces, dim)),
            Pieces::Bool(pieces) => HandleKind::Bool(B::bool_cat(pieces, dim)),
        })
    }

    /// Combines partial results from any members. Each comes with its share of the reduced length.
    pub fn reduce(&self, partials: Vec<(Shard<B>, f64)>, combine: Combine) -> Shard<B> {
        let (mut partials, shares): (Vec<_>, Vec<_>) = partials.into_iter().unzip();
        if partials.len() == 1 {
            return self.copy(partials.remove(0));
        }
        let shape = partials[0].shape();
        self.adopt(match self.receive_all(partials) {
            Pieces::Float(partials) => {
                HandleKind::Float(reduce_floats::<B>(partials, &shares, shape, combine))
            }
            Pieces::Int(partials) => HandleKind::Int(reduce_ints::<B>(partials, shape, combine)),
            Pieces::Bool(partials) => {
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

    fn copy(&self, shard: Shard<B>) -> Shard<B> {
        self.adopt(B::copy(self.request(shard).into_tensor()))
    }

    fn receive_all(&self, shards: Vec<Shard<B>>) -> Pieces<B> {
        let (mut floats, mut ints, mut bools) = (Vec::new(), Vec::new(), Vec::new());
        for shard in shards {
            match self.request(shard).into_tensor() {
                HandleKind::Float(tensor) => floats.push(tensor),
                HandleKind::Int(tensor) => ints.push(tensor),
                HandleKind::Bool(tensor) => bools.push(tensor),
                HandleKind::Quantized(_) => unreachable!("a mesh holds no quantized tensors"),
            }
        }
        match (floats.is_empty(), ints.is_empty()) {
            (false, _) => Pieces::Float(floats),
            (_, false) => Pieces::Int(ints),
            _ => Pieces::Bool(bools),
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
