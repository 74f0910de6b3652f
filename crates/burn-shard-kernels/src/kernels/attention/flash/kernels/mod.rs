//! The three kernels of flash attention. Every element of a result is one lane's sum, in a fixed
//! order, so the bits are the same in every run. Scores are kept in units of `ln 2`.
//!
//! A call that adjusts its scores gets kernels of its own, in which a `Scoring` treats each pair of a
//! query and a key. Its scores keep their natural units, since a bias may be as low as `f32` goes.

mod keys;
mod queries;

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;

pub(super) use keys::flash_key_gradients;
pub(super) use queries::{flash_forward, flash_query_gradient};

use super::tiles::{HeadRows, Tiling, at};
use crate::kernels::attention::scoring::Place;

/// The score of a key that a query does not see. It is finite, since −∞ − (−∞) is NaN.
const HIDDEN: f32 = -1.0e38;

#[derive(CubeLaunch, CubeType)]
pub(super) struct Problem {
    pub rows: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    /// The query heads for each key head.
    pub group: usize,
    /// The position of the first query.
    pub offset: usize,
    pub width: usize,
    /// 1 if each query has bounds of its own. A kernel's `bounds` has all starts, and then any ends.
    pub has_bounds: u32,
    pub scale: f32,
    #[cube(comptime)]
    pub is_causal: bool,
}

#[cube]
impl Problem {
    fn query_head(&self, row: usize, head: usize) -> HeadRows {
        HeadRows::new(row, head, self.queries, self.heads, self.width)
    }

    fn key_head(&self, row: usize, query_head: usize) -> HeadRows {
        HeadRows::new(
            row,
            query_head / self.group,
            self.keys,
            self.heads / self.group,
            self.width,
        )
    }

    /// The first key that a query sees.
    fn start(&self, bounds: &[u32], row: usize, query: usize) -> usize {
        let mut start = 0usize;
        if self.has_bounds != 0 {
            start = bounds[row * self.queries + min(query, self.queries - 1)] as usize;
        }
        start
    }

    /// The last key that a query sees.
    fn last(&self, bounds: &[u32], row: usize, query: usize) -> usize {
        let query = min(query, self.queries - 1);
        if comptime![self.is_causal] {
            self.offset + query
        } else {
            let mut end = self.keys;
            if self.has_bounds != 0 {
                end = bounds[(self.rows + row) * self.queries + query] as usize;
            }
            end - 1
        }
    }

    /// A query before which none sees this key, or a later one.
    fn first_to_see(
        &self,
        bounds: &[u32],
        row: usize,
        key: usize,
        #[comptime] tiling: Tiling,
    ) -> usize {
        if comptime![self.is_causal] {
            max(key, self.offset) - self.offset
        } else {
            let mut query = 0usize;
            while query < self.queries && self.last(bounds, row, query + tiling.block - 1) < key {
                query += tiling.block;
            }
            query
        }
    }

    /// Whether the query and the key both exist, and the one sees the other.
    fn sees(&self, bounds: &[u32], row: usize, query: usize, key: usize) -> bool {
        let start = self.start(bounds, row, query);
        let last = self.last(bounds, row, query);
        query < self.queries && key >= start && key <= last
    }

    /// The last query and the last key stand in for later ones.
    fn place(&self, row: usize, head: usize, query: usize, key: usize) -> Place {
        Place {
            row,
            query: min(query, self.queries - 1),
            head,
            key: min(key, self.keys - 1),
        }
    }

    /// Where a query's statistics are, in `[rows, heads, queries]`.
    fn statistic(&self, row: usize, head: usize, query: usize) -> usize {
        (row * self.heads + head) * self.queries + min(query, self.queries - 1)
    }

    /// Where the second term of a query's log-sum-exp is, after all those statistics.
    fn second_term(&self, row: usize, head: usize, query: usize) -> usize {
        self.statistic(self.rows + row, head, query)
    }
}

/// The hardware's `2^x`, good to 2 units in the last place. `exp` takes eight instructions.
#[cube]
fn exp2(x: f32) -> f32 {
    let power: f32;
    gpu_asm!("ex2.approx.ftz.f32 {power}, {x};", x = in(_) x, power = out(_) power, options(nomem));
    power
}

/// `e^x` for a difference of scores in natural units, or else `2^x`.
#[cube]
fn power(x: f32, #[comptime] is_natural: bool) -> f32 {
    if comptime![is_natural] {
        exp2(x * LOG2_E)
    } else {
        exp2(x)
    }
}

#[cube]
fn scale_rows(
    matrix: &mut Array<f32>,
    factors: &Array<f32>,
    #[comptime] columns: usize,
    #[comptime] tiling: Tiling,
) {
    #[unroll]
    for row in 0..comptime![tiling.lane_rows()] {
        #[unroll]
        for index in 0..comptime![columns / 4] {
            matrix[at(row, index, tiling)] *= factors[row];
        }
    }
}
