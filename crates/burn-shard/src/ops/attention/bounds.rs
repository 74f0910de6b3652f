//! The keys that each query sees in packed rows and in a sliding window.

use std::{iter, ops::Range};

use burn::tensor::{DType, Device, Tensor, TensorData};

use crate::Error;

/// The kernels take a token's place as an `f32`.
const MOST_TOKENS: usize = 1 << 24;

/// Where rows begin and end in sequences that hold several, so that [`Attention`](super::Attention)
/// keeps them apart. Make it once for a batch, and give it to every layer.
///
/// ```
/// use burn::prelude::*;
/// use burn_shard::ops::PackedRows;
///
/// // Two sequences of nine tokens. Padding counts as a row.
/// assert!(PackedRows::new(&[vec![4, 5], vec![2, 6, 1]], &Device::flex()).is_ok());
/// assert!(PackedRows::new(&[vec![4, 5], vec![2, 6]], &Device::flex()).is_err());
/// ```
#[derive(Clone, Debug)]
pub struct PackedRows {
    /// The start and the end of each token's row.
    sides: [Tensor<2>; 2],
    longest: usize,
}

impl PackedRows {
    /// Takes, for each sequence of the batch, the lengths of its rows in order.
    ///
    /// # Errors
    ///
    /// Unless all sequences have the same number of tokens, from 1 to 2²⁴.
    pub fn new(lengths: &[impl AsRef<[usize]>], device: &Device) -> Result<Self, Error> {
        let sequences: Vec<&[usize]> = lengths.iter().map(AsRef::as_ref).collect();
        let total = |rows: &[usize]| rows.iter().copied().fold(0, usize::saturating_add);
        let tokens = sequences.first().map_or(0, |rows| total(rows));
        if let Some(index) = sequences.iter().position(|rows| total(rows) != tokens) {
            return Err(Error::invalid(format!(
                "the packed rows of sequence {index} have {} tokens, but those of sequence 0 have {tokens}",
                total(sequences[index])
            )));
        }
        if !(1..=MOST_TOKENS).contains(&tokens) {
            return Err(Error::invalid(format!(
                "a sequence of packed rows must have from 1 to {MOST_TOKENS} tokens, not {tokens}"
            )));
        }
        let mut ranges = Vec::new();
        for rows in &sequences {
            let mut row = 0..0;
            for len in *rows {
                row = row.end..row.end + len;
                ranges.extend(iter::repeat_n(row.clone(), *len));
            }
        }
        let shape = [sequences.len(), tokens];
        Ok(Self {
            sides: [0, 1].map(|side| upload(&ranges, side, shape, device)),
            longest: ranges.iter().map(Range::len).fold(0, usize::max),
        })
    }
}

/// Returns the starts (side 0) or the ends (side 1) of the ranges, which repeat to fill the shape.
fn upload(ranges: &[Range<usize>], side: usize, shape: [usize; 2], device: &Device) -> Tensor<2> {
    let ranges = ranges.iter().cycle().take(shape[0] * shape[1]);
    let values = ranges.map(|range| [range.start, range.end][side] as f32);
    let data = TensorData::new(values.collect(), shape);
    Tensor::from_data(data, (&device.clone().without_autodiff(), DType::F32))
}

/// The bounds of the queries, as [the kernel](burn_shard_kernels::FusedAttention) takes them.
pub(super) struct Bounds {
    /// The starts, and the ends unless the attention is causal.
    pub tensors: Vec<Tensor<2>>,
    pub reach: usize,
}

impl super::Attention {
    /// Returns the bounds that the packed rows and the window set, if they set any.
    pub(super) fn bounds(&self, q: &Tensor<4>, keys: usize) -> Option<Bounds> {
        let [rows, queries, ..] = q.dims();
        assert!(
            keys >= queries || self.window.is_none() && self.packed.is_none(),
            "attention: a window or packed rows need a key for each of the {queries} queries, not {keys}"
        );
        let sides = 0..1 + usize::from(!self.options.is_causal);
        let packed = self.packed.as_ref().map(|packed| {
            assert_eq!(
                packed.sides[0].dims(),
                [rows, keys],
                "attention: the packed rows must have the batch and the tokens of the keys"
            );
            let of_queries = |side: usize| match keys - queries {
                0 => packed.sides[side].clone(),
                past => packed.sides[side].clone().narrow(1, past, queries),
            };
            Bounds {
                tensors: sides.clone().map(of_queries).collect(),
                reach: packed.longest,
            }
        });
        let longest = packed.as_ref().map_or(keys, |packed| packed.reach);
        let Some(window) = self.window.filter(|window| *window < longest) else {
            return packed;
        };
        assert!(
            keys <= MOST_TOKENS,
            "attention: a window takes at most {MOST_TOKENS} keys, not {keys}"
        );
        let around = |at: usize| (at + 1).saturating_sub(window)..keys.min(at + window);
        let ranges: Vec<_> = (keys - queries..keys).map(around).collect();
        let bound = |side| {
            let own = upload(&ranges, side, [rows, queries], &q.device());
            match (&packed, side) {
                (None, _) => own,
                (Some(packed), 0) => packed.tensors[0].clone().max_pair(own),
                (Some(packed), _) => packed.tensors[1].clone().min_pair(own),
            }
        };
        Some(Bounds {
            tensors: sides.map(bound).collect(),
            reach: window,
        })
    }
}
