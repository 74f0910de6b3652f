//! Where the rows of a pass go in its tensors.
//!
//! Packing makes as many sequences as there are members. It takes the rows from longest to shortest, and
//! appends each to the sequence that is shortest so far. If those sequences would be over 5% padding, it
//! makes fewer and longer ones, which the members share as they share any long row. A shared sequence is at
//! most eight times as long as the longest row, because every member that shares it holds all its keys.
//!
//! Attention keeps packed rows apart by their lengths. The rotary tables or the position embedding are looked
//! up by each token's position within its own row.

use std::{cmp::Reverse, iter};

use burn::{prelude::*, tensor::module::embedding};
use burn_shard::{Mesh, ops::PackedRows};

use super::{Encoded, IGNORED, Row};
use crate::family::{Inputs, Packing};

/// Members that share a sequence each hold all its keys, so it is at most as long as this many of the
/// longest row.
pub(crate) const MOST_SHARED_ROWS: usize = 8;
/// The longest sequence that [`PackedRows`] takes.
const MOST_TOKENS: usize = 1 << 24;

/// Rows in sequences, which are padded on the right to one length.
#[derive(Clone)]
pub(crate) struct Arrangement<'a> {
    rows: Vec<&'a Row>,
    mesh: Option<&'a Mesh>,
    /// For each sequence, the indices of its rows.
    sequences: Vec<Vec<usize>>,
    len: usize,
}

impl<'a> Arrangement<'a> {
    /// A sequence for each row, unless they are to be packed and that spares padding.
    pub fn new(examples: &'a [Encoded], mesh: Option<&'a Mesh>, pack: bool) -> Self {
        let rows: Vec<_> = examples.iter().flat_map(|example| &example.rows).collect();
        let lengths: Vec<_> = rows.iter().map(|row| row.inputs.len()).collect();
        let members = mesh.map_or(1, |mesh| mesh.members().len());
        let packed = pack.then(|| packed(&lengths, members)).flatten();
        let sequences = packed.unwrap_or_else(|| (0..rows.len()).map(|row| vec![row]).collect());
        Self {
            rows,
            mesh,
            len: longest(&sequences, &lengths),
            sequences,
        }
    }

    /// The number of tokens, with padding.
    pub fn size(&self) -> usize {
        self.sequences.len() * self.len
    }

    /// The model's inputs and its targets. `offset` is for each row padded by itself, and is added to
    /// the embedded tokens.
    pub fn tensors(&self, device: &Device, offset: Option<Tensor<3>>) -> (Inputs, Tensor<2, Int>) {
        let by_token = |value: &dyn Fn(TokenPlace) -> i32| {
            let values = self.places().map(value).collect();
            TensorData::new(values, [self.sequences.len(), self.len])
        };
        let ints = |value: &dyn Fn(TokenPlace) -> i32| {
            self.split(Tensor::from_data(by_token(value), device))
        };
        let mut inputs = Inputs {
            ids: ints(&|at| at.row.map_or(0, |row| self.rows[row].inputs[at.position])),
            offset,
            packing: None,
        };
        if self.is_packed() {
            let longest = self.longest_row();
            let lengths = |rows| Vec::from_iter(self.with_padding(rows).map(|(_, len)| len));
            let lengths: Vec<_> = self
                .sequences
                .iter()
                .map(Vec::as_slice)
                .map(lengths)
                .collect();
            inputs.packing = Some(Packing {
                positions: ints(&|at| at.position as i32),
                rows: PackedRows::new(&lengths, device)
                    .expect("the sequences have one length, which fits"),
                longest,
            });
            inputs.offset = inputs.offset.map(|offset| {
                let padded = ints(&|at| (at.row.unwrap_or(0) * longest + at.position) as i32);
                embedding(offset.flatten(0, 1), padded)
            });
        }
        let target = |at: TokenPlace| {
            at.row
                .map_or(IGNORED, |row| self.rows[row].targets[at.position])
        };
        (inputs, ints(&target))
    }

    /// From a vector for each token of the sequences, to `[rows, tokens, width]` with each row padded by
    /// itself. The vectors on padding mean nothing.
    pub fn by_row(&self, vectors: Tensor<2>) -> Tensor<3> {
        let rows = self.rows.len();
        let longest = self.longest_row();
        if !self.is_packed() {
            let width = vectors.dims()[1];
            return vectors.reshape([rows, longest, width]);
        }
        let mut sources = vec![0; rows * longest];
        for (place, index) in self.places().zip(0i32..) {
            if let Some(row) = place.row {
                sources[row * longest + place.position] = index;
            }
        }
        let sources =
            Tensor::from_data(TensorData::new(sources, [rows, longest]), &vectors.device());
        embedding(vectors, self.split(sources))
    }

    /// The targets, with each row padded by itself.
    pub fn targets_by_row(&self, device: &Device) -> Tensor<2, Int> {
        let longest = self.longest_row();
        let mut targets = vec![IGNORED; self.rows.len() * longest];
        for (index, row) in self.rows.iter().enumerate() {
            targets[index * longest..][..row.targets.len()].copy_from_slice(&row.targets);
        }
        let targets = TensorData::new(targets, [self.rows.len(), longest]);
        self.split(Tensor::from_data(targets, device))
    }

    fn is_packed(&self) -> bool {
        self.sequences.len() < self.rows.len()
    }

    fn longest_row(&self) -> usize {
        let lengths = self.rows.iter().map(|row| row.inputs.len());
        lengths.max().unwrap_or(0)
    }

    /// Returns the place of every token, in order.
    fn places(&self) -> impl Iterator<Item = TokenPlace> {
        let rows = self
            .sequences
            .iter()
            .flat_map(|rows| self.with_padding(rows));
        rows.flat_map(|(row, len)| (0..len).map(move |position| TokenPlace { row, position }))
    }

    /// Returns a sequence's rows with their lengths. Padding is made of rows too, none longer than a real one.
    fn with_padding(&self, rows: &[usize]) -> impl Iterator<Item = (Option<usize>, usize)> {
        let with_len = |row: &usize| (Some(*row), self.rows[*row].inputs.len());
        let padding = iter::repeat((None, self.longest_row()));
        let mut left = self.len;
        rows.iter()
            .map(with_len)
            .chain(padding)
            .map_while(move |(row, len)| {
                let len = (left > 0).then_some(len.min(left))?;
                left -= len;
                Some((row, len))
            })
    }

    fn split<T: burn_shard::Batch>(&self, tensor: T) -> T {
        match self.mesh {
            Some(mesh) => mesh.split(tensor),
            None => tensor,
        }
    }
}

#[derive(Clone, Copy)]
struct TokenPlace {
    /// Padding has none.
    row: Option<usize>,
    /// In the row.
    position: usize,
}

fn longest(sequences: &[Vec<usize>], lengths: &[usize]) -> usize {
    let len = |rows: &Vec<usize>| rows.iter().map(|row| lengths[*row]).sum();
    sequences.iter().map(len).max().unwrap_or(0)
}

/// A sequence for each member needs no exchange of keys. Fewer are taken only while over 5% would be
/// padding, and none if the rows by themselves have as little.
fn packed(lengths: &[usize], members: usize) -> Option<Vec<Vec<usize>>> {
    let tokens = lengths.iter().sum::<usize>();
    let longest_row = *lengths.iter().max()?;
    let mut best = None;
    let mut size = lengths.len() * longest_row;
    let divides_members = |count: &usize| members.is_multiple_of(*count);
    for count in (1..lengths.len()).rev().filter(divides_members) {
        if size <= tokens + tokens / 20 {
            break;
        }
        let sequences = balanced(lengths, count);
        let len = longest(&sequences, lengths);
        let fits =
            len <= MOST_TOKENS && (count == members || len <= MOST_SHARED_ROWS * longest_row);
        if fits && count * len < size {
            (best, size) = (Some(sequences), count * len);
        }
    }
    best
}

/// The longest row that is left goes to the shortest sequence.
fn balanced(lengths: &[usize], count: usize) -> Vec<Vec<usize>> {
    let mut order: Vec<_> = (0..lengths.len()).collect();
    order.sort_by_key(|row| Reverse(lengths[*row]));
    let mut sequences = vec![(0, Vec::new()); count];
    for row in order {
        let shortest = sequences.iter_mut().min_by_key(|(len, _)| *len);
        let (len, rows) = shortest.expect("there is a sequence");
        *len += lengths[row];
        rows.push(row);
    }
    sequences.into_iter().map(|(_, rows)| rows).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_share_a_sequence_only_to_spare_padding() {
        assert_eq!(packed(&[100, 99, 100, 98], 2), None);
        assert_eq!(packed(&[20, 250], 1), Some(vec![vec![1, 0]]));
        let each = vec![vec![1, 0], vec![3, 2]];
        assert_eq!(packed(&[20, 250, 130, 135], 2), Some(each));
        assert_eq!(packed(&[20, 250, 30, 40], 2), Some(vec![vec![1, 3, 2, 0]]));
        let pairs = vec![vec![0, 2], vec![1, 3]];
        assert_eq!(packed(&[200, 200, 20, 20], 4), Some(pairs));
    }

    #[test]
    fn every_row_is_packed_once_and_never_into_more_tokens() {
        for seed in 0..500usize {
            let rows = 1 + seed % 41;
            let members = 1 + seed % 12;
            let length = |row: usize| 1 + (seed * 31 + row).pow(2) % 251;
            let lengths: Vec<_> = (0..rows).map(length).collect();
            let Some(sequences) = packed(&lengths, members) else {
                continue;
            };
            let len = longest(&sequences, &lengths);
            let most = lengths.iter().max().unwrap();
            assert!(sequences.len() * len < rows * most);
            assert!(sequences.len() == members || len <= MOST_SHARED_ROWS * most);
            let mut all = sequences.concat();
            all.sort_unstable();
            assert!(all.into_iter().eq(0..rows));
        }
    }
}
