//! A weight's gather, begun before the op that needs it.

use burn_shard_kernels::MemberBackend;

use crate::{
    Placement,
    member::{Members, Shard},
    tensor::{Content, MeshTensor},
};

/// The slices of a stored tensor on their way to every member.
pub(crate) struct Gather<B: MemberBackend> {
    stored: MeshTensor<B>,
    /// Each member's copies of all the slices.
    pieces: Vec<Vec<Shard<B>>>,
}

impl<B: MemberBackend> Gather<B> {
    pub fn begin(stored: MeshTensor<B>, members: &Members<B>) -> Self {
        let Content::Shards(shards) = &stored.content else {
            unreachable!("a stored tensor has shards");
        };
        let pieces = members.all().iter().map(|member| {
            let requests = shards.iter().flatten().map(|s| member.request(s.clone()));
            requests.collect()
        });
        Self {
            pieces: pieces.collect(),
            stored,
        }
    }

    /// The tensor, replicated. The members' later work waits for it.
    pub fn finish(self, members: &Members<B>) -> MeshTensor<B> {
        let held = self.stored.placement.partition();
        let dim = held.expect("a stored tensor has slices").dim();
        let elements = self.stored.shape.num_elements();
        let wholes = members.each(self.pieces, elements, |member, pieces| {
            Some(member.gather(pieces, dim))
        });
        MeshTensor {
            placement: Placement::Replicated,
            content: Content::Shards(wholes),
            ..self.stored
        }
    }
}
