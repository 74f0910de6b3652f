//! An op that tells rows apart, on a span that may have tokens of several.

use burn_backend::Shape;
use burn_shard_kernels::MemberBackend;

use super::call::Call;
use crate::{
    member::{Member, Shard},
    program::{ByRow, Indexed, Value},
    region::Segment,
    rules::Combine,
};

impl<B: MemberBackend> Call<'_, B> {
    pub fn by_row(
        &self,
        loops: &ByRow,
        member: &Member<B>,
        operands: Vec<Shard<B>>,
    ) -> Vec<Shard<B>> {
        let span = loops.spans.span(member.index).expect("they are spans");
        let segments: Vec<_> = span.segments().collect();

        let mut results = vec![Vec::new(); loops.outputs.len()];
        for (nth, segment) in segments.iter().enumerate() {
            let input = |(operand, indexed): (&Shard<B>, &Indexed)| match *indexed {
                Indexed {
                    rows: Some(_),
                    tokens: Some(dim),
                } => operand.narrow(dim, segment.in_span.clone()),
                Indexed {
                    tokens: Some(dim), ..
                } => operand.narrow(dim, segment.tokens.clone()),
                Indexed {
                    rows: Some(dim), ..
                } => operand.narrow(dim, nth..nth + 1),
                _ => operand.clone(),
            };
            let inputs = operands.iter().zip(&loops.inputs).map(input).collect();
            let slices = loops
                .inputs
                .iter()
                .enumerate()
                .flat_map(|(index, indexed)| {
                    let row = indexed
                        .rows
                        .map(|dim| (index, dim, segment.row..segment.row + 1));
                    let tokens = indexed
                        .tokens
                        .map(|dim| (index, dim, segment.tokens.clone()));
                    row.into_iter().chain(tokens)
                });
            let op = self.op_on(slices);
            let outputs = loops.outputs.iter().enumerate();
            let shapes: Vec<_> = outputs
                .map(|(index, (indexed, _))| shape_of(self.output(index), *indexed, segment))
                .collect();
            for (parts, part) in results.iter_mut().zip(member.run(&op, inputs, &shapes)) {
                parts.push(part);
            }
        }
        let merge = |(index, parts): (usize, Vec<_>)| {
            let (indexed, combine) = loops.outputs[index];
            merge(
                member,
                parts,
                &segments,
                self.output(index),
                indexed,
                combine,
            )
        };
        results.into_iter().enumerate().map(merge).collect()
    }
}

fn shape_of(output: &Value, indexed: Indexed, segment: &Segment) -> Shape {
    let mut shape = output.shape.clone();
    if let Some(dim) = indexed.rows {
        shape[dim] = 1;
    }
    if let Some(dim) = indexed.tokens {
        shape[dim] = segment.tokens.len();
    }
    shape
}

/// Makes a member's region of an output of each segment's part.
fn merge<B: MemberBackend>(
    member: &Member<B>,
    mut parts: Vec<Shard<B>>,
    segments: &[Segment],
    output: &Value,
    indexed: Indexed,
    combine: Combine,
) -> Shard<B> {
    if let (None, Some(dim)) = (indexed.rows, indexed.tokens) {
        let pad = |(part, segment)| among_zeros(member, part, segment, output, dim);
        parts = parts.into_iter().zip(segments).map(pad).collect();
    }
    if parts.len() == 1 {
        return parts.remove(0);
    }
    if let Some(rows) = indexed.rows {
        return member.join(parts, indexed.tokens.unwrap_or(rows));
    }
    let tokens: usize = segments.iter().map(|segment| segment.tokens.len()).sum();
    let share = |segment: &Segment| segment.tokens.len() as f64 / tokens as f64;
    let partials = parts.into_iter().zip(segments.iter().map(share));
    member.combine(partials.collect(), combine)
}

/// A result for a segment's tokens, with zeros for the other tokens of a row.
fn among_zeros<B: MemberBackend>(
    member: &Member<B>,
    part: Shard<B>,
    segment: &Segment,
    output: &Value,
    dim: usize,
) -> Shard<B> {
    let zeros = |len: usize| {
        let mut shape = output.shape.clone();
        shape[dim] = len;
        (len > 0).then(|| member.blank(shape, output.dtype))
    };
    let before = zeros(segment.tokens.start);
    let after = zeros(output.shape[dim] - segment.tokens.end);
    member.join(
        [before, Some(part), after].into_iter().flatten().collect(),
        dim,
    )
}
