//! Stress mode, in which every new tensor gets a pseudo-random placement.

use crate::{
    layout::{Partition, Placement},
    random::Generator,
};

/// A pseudo-random placement, or `None` to leave the tensor as it is.
pub(crate) fn scramble(
    draws: &mut Generator,
    shape: &[usize],
    members: usize,
) -> Option<Placement> {
    let sliced = match draws.below(6) {
        0 => return None,
        _ if shape.is_empty() || shape.contains(&0) => return Some(Placement::Replicated),
        1 => return Some(Placement::Replicated),
        2 | 3 => Placement::Split,
        _ => Placement::Stored,
    };
    let dim = draws.below(shape.len());
    let second = draws.below(shape.len());
    if shape.len() > 2 && second != dim && draws.below(2) == 0 {
        let lens = lens(draws, shape[dim] * shape[second], members);
        return Some(sliced(Partition::spans(dim, second, shape[second], lens)));
    }
    let lens = lens(draws, shape[dim], members);
    Some(sliced(Partition::new(dim, lens)))
}

/// Lengths that add up to `total`.
fn lens(draws: &mut Generator, total: usize, members: usize) -> Vec<usize> {
    let mut bounds: Vec<_> = (1..members).map(|_| draws.below(total + 1)).collect();
    bounds.extend([0, total]);
    bounds.sort_unstable();
    bounds.windows(2).map(|pair| pair[1] - pair[0]).collect()
}
