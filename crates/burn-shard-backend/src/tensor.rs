use std::{fmt, sync::Arc};

use burn_backend::{DType, Shape};
use burn_shard_kernels::MemberBackend;

use crate::{
    Partition, Placement,
    deferred::Recipe,
    member::{Member, Members, Shard},
    placement::{Region, overlap},
    plan::Input,
};

/// A logical tensor on a mesh.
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
    Recipe(Arc<Recipe<B>>),
}

impl<B: MemberBackend> MeshTensor<B> {
    pub fn deferred(shape: Shape, dtype: DType, recipe: Recipe<B>) -> Self {
        Self {
            shape,
            dtype,
            placement: Placement::Deferred,
            content: Content::Recipe(Arc::new(recipe)),
        }
    }

    /// The tensor as the planner sees it, for an op that takes it for a `declared` dtype.
    pub fn as_input(&self, declared: DType) -> Input {
        Input {
            shape: self.shape.clone(),
            dtype: self.dtype,
            declared,
            placement: self.placement.clone(),
            steps: match &self.content {
                Content::Recipe(recipe) => recipe.steps(),
                Content::Shards(_) => 0,
            },
        }
    }

    /// Gets one member any part of the tensor, from wherever it is.
    pub fn fetch(&self, member: &Member<B>, region: &Region) -> Shard<B> {
        let shards = match &self.content {
            Content::Recipe(recipe) => return recipe.build(self, member, region),
            Content::Shards(shards) => shards,
        };
        let Some(held) = self.placement.partition() else {
            let own = shards[member.index].as_ref();
            return member.cut(own.expect("every member has a replica"), region);
        };
        let present = shards.iter().flatten();
        let pieces = match region {
            Region::Slice(dim, wanted) if *dim == held.dim() => present
                .filter_map(|shard| {
                    Some(shard.narrow(*dim, overlap(wanted, &held.range(shard.member()))?))
                })
                .collect(),
            _ => present.map(|shard| shard.within(region)).collect(),
        };
        member.gather(pieces, held.dim())
    }

    /// Gives up the shards if they are the `wanted` slices (or, for `None`, whole).
    fn take_shards(&mut self, wanted: Option<&Partition>) -> Option<Vec<Option<Shard<B>>>> {
        let in_place = match (self.placement.partition(), wanted) {
            (held, wanted) if held == wanted => true,
            // A lone member has everything, whichever way it is said.
            (held, wanted) => held.or(wanted).is_some_and(|p| p.ranges().len() == 1),
        };
        match &mut self.content {
            Content::Shards(shards) if in_place => Some(std::mem::take(shards)),
            _ => None,
        }
    }

    /// The same value in another placement, which must not be deferred.
    pub fn place(mut self, placement: Placement, members: &Members<B>) -> Self {
        let shards = self.take_shards(placement.partition()).unwrap_or_else(|| {
            let regions = (0..members.count()).map(|member| placement.region(member));
            let regions = regions.collect();
            members.each(regions, self.shape.num_elements(), |member, region| {
                Some(self.fetch(member, &region?))
            })
        });
        Self {
            placement,
            content: Content::Shards(shards),
            ..self
        }
    }
}

impl<B: MemberBackend> fmt::Display for MeshTensor<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.shape.as_slice(), self.placement)
    }
}
