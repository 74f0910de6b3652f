//! Makes a region of a deferred or replicated tensor, for which a member needs no other.

use burn_backend::{Distribution, Shape};
use burn_ir::HandleKind;
use burn_shard_kernels::MemberBackend;

use super::{Content, MeshTensor, Recipe};
use crate::{
    layout::Region,
    member::{Member, Shard},
    random,
    rules::Factor,
};

impl<B: MemberBackend> MeshTensor<B> {
    /// Builds the region from the recipe, or cuts it from the member's own replica.
    pub fn make(&self, member: &Member<B>, region: &Region) -> Shard<B> {
        match (&self.content, region) {
            (Content::Recipe(recipe), Region::Span(span)) => {
                let rows = self.build(recipe, member, &span.whole_rows());
                member.cut(&rows, &Region::Span(span.in_own_rows()))
            }
            (Content::Recipe(recipe), _) => self.build(recipe, member, region),
            (Content::Shards(replicas), _) => {
                let own = replicas[member.index].as_ref();
                member.cut(own.expect("every member has a replica"), region)
            }
            (Content::Parked(_), _) => unreachable!("an instruction's inputs are brought first"),
        }
    }

    /// Builds a region that is no span.
    fn build(&self, recipe: &Recipe<B>, member: &Member<B>, region: &Region) -> Shard<B> {
        let shape = Shape::from(region.shape(&self.shape));
        match recipe {
            Recipe::Host(data, uploads) => uploads.get(data, member, region),
            Recipe::Slices(slices) => member.upload(slices[&member.index].clone()),
            Recipe::Random { key, distribution } => {
                if let Distribution::Bernoulli(chance) = *distribution
                    && let mask = random::mask(*key, chance, &self.shape, region)
                    && let Some(drawn) = B::draw_mask(&mask, shape, self.dtype, &member.device)
                {
                    return member.adopt(HandleKind::Float(drawn));
                }
                let data = random::draw(*key, *distribution, &self.shape, self.dtype, region);
                member.upload(data)
            }
            Recipe::Blank => member.blank(shape, self.dtype),
            Recipe::Op {
                op,
                factors,
                inputs,
            } => {
                let Some(regions) = input_regions(factors, inputs, &self.shape, region) else {
                    return member.cut(&self.make(member, &Region::Whole), region);
                };
                let inputs = inputs.iter().zip(&regions);
                let inputs = inputs.map(|(input, region)| input.make(member, region));
                member.run(op, inputs.collect(), &[shape]).remove(0)
            }
        }
    }
}

/// The region of each input that makes `region` of the output, if there is such a thing.
fn input_regions<B: MemberBackend>(
    factors: &[Factor],
    inputs: &[MeshTensor<B>],
    output: &Shape,
    region: &Region,
) -> Option<Vec<Region>> {
    let Region::Slice(dim, range) = region else {
        return Some(vec![Region::Whole; inputs.len()]);
    };
    let factor = factors.iter().find(|f| f.outputs[0] == Some(*dim))?;
    let turn = output[*dim] / factor.len;
    if !range.start.is_multiple_of(turn) || !range.end.is_multiple_of(turn) {
        return None;
    }
    let region_of = |(input, dim): (&MeshTensor<B>, &Option<usize>)| match *dim {
        Some(dim) => {
            let rows = input.shape[dim] / factor.len;
            Region::Slice(dim, range.start / turn * rows..range.end / turn * rows)
        }
        None => Region::Whole,
    };
    Some(inputs.iter().zip(&factor.inputs).map(region_of).collect())
}
