//! An op that tells rows apart, on a span that may have tokens of several.

use burn_backend::Shape;
use burn_shard_kernels::MemberBackend;

use super::execution::Execution;
use crate::{
    layout::Segment,
    member::{Member, Shard},
    program::{ByRow, Indexed, Value},
    rules::Combine,
};

impl<B: MemberBackend> Execution<'_, B> {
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
            let mut inputs = Vec::new();
            let mut slices = Vec::new();
            for (index, (operand, indexed)) in operands.iter().zip(&loops.inputs).enumerate() {
                inputs.push(match (indexed.rows, indexed.tokens) {
                    (Some(_), Some(dim)) => operand.narrow(dim, segment.in_span.clone()),
                    (None, Some(dim)) => operand.narrow(dim, segment.tokens.clone()),
                    (Some(dim), None) => operand.narrow(dim, nth..nth + 1),
                    (None, None) => operand.clone(),
                });
                if let Some(dim) = indexed.rows {
                    slices.push((index, dim, segment.row..segment.row + 1));
                }
                if let Some(dim) = indexed.tokens {
                    slices.push((index, dim, segment.tokens.clone()));
                }
            }
            let outputs = loops.outputs.iter().enumerate();
            let shapes: Vec<_> = outputs
                .map(|(index, (indexed, _))| shape_of(self.output(index), *indexed, segment))
                .collect();
            let made = self.run_op(member, inputs, slices, &shapes);
            for (parts, part) in results.iter_mut().zip(made) {
                parts.push(part);
            }
        }
        let merge = |(index, parts): (usize, Vec<_>)| {
            let output = self.output(index);
            merge(member, parts, &segments, output, loops.outputs[index])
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

/// Puts the segments' results together as the member's region of an output.
fn merge<B: MemberBackend>(
    member: &Member<B>,
    mut parts: Vec<Shard<B>>,
    segments: &[Segment],
    output: &Value,
    (indexed, combine): (Indexed, Combine),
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
    let parts = [before, Some(part), after].into_iter().flatten();
    member.join(parts.collect(), dim)
}
