//! A logical tensor on a mesh, and what holds its elements.

pub(crate) mod read;
mod recipe;
mod uploaded;

use std::{collections::HashMap, sync::Arc};

use burn_backend::{DType, Distribution, Shape, TensorData};
use burn_ir::OperationIr;
use burn_shard_kernels::MemberBackend;

pub(crate) use uploaded::Uploads;

use crate::{layout::Placement, member::Shard, observe::Role, rules::Factor, store::ParkedShards};

#[derive(Clone)]
pub(crate) struct MeshTensor<B: MemberBackend> {
    pub shape: Shape,
    pub dtype: DType,
    pub placement: Placement,
    pub content: Content<B>,
}

#[derive(Clone)]
pub(crate) enum Content<B: MemberBackend> {
    /// One entry per member, `None` where its slice is empty.
    Shards(Vec<Option<Shard<B>>>),
    /// The shards of a mesh that has a store, except while an instruction uses them.
    Parked(ParkedShards<B>),
    Recipe(Arc<Recipe<B>>),
}

impl<B: MemberBackend> Content<B> {
    pub fn set_role(&self, role: Role) {
        match self {
            Self::Shards(shards) => {
                for shard in shards.iter().flatten() {
                    shard.allocation.set_role(role);
                }
            }
            Self::Parked(shards) => shards.iter().flatten().for_each(|own| own.set_role(role)),
            Self::Recipe(_) => {}
        }
    }
}

/// How to make any part of a deferred tensor.
///
/// Autodiff makes ones and zeros at the full size of an activation, and dropout its masks. Built at
/// once, they would be whole on every member.
pub(crate) enum Recipe<B: MemberBackend> {
    Host(TensorData, Uploads<B>),
    /// By member, the slices that this host is about to build, and no other part.
    Slices(HashMap<usize, TensorData>),
    Random {
        key: u64,
        distribution: Distribution,
    },
    /// Stands in for an input of which an op reads only the shape.
    Blank,
    /// A constant, or a cheap op on deferred and replicated inputs.
    Op {
        op: Box<OperationIr>,
        factors: Vec<Factor>,
        inputs: Vec<MeshTensor<B>>,
    },
}
