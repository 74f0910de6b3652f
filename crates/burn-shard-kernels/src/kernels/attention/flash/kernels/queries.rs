//! The kernels in which a cube owns queries: the forward pass, and the queries' gradient.

use std::f32::consts::{LN_2, LOG2_E};

use cubecl::prelude::*;

use super::{HIDDEN, Problem, exp2, power, scale_rows};
use crate::{
    cube::rows::{lane_sum, widen},
    kernels::attention::{
        flash::{
            products::{add_weighted, dots, finish},
            tiles::{
                HeadRows, PACKET, Packet, Pair, Tiling, at, await_fetches, by_row, column, fetch,
                lane, other_tile, owned_row, owned_tile, row_max, row_sum, store, zeros,
            },
        },
        scoring::{Scoring, Statistics},
    },
};

/// The queries that a cube owns.
#[derive(CubeType)]
struct Queries {
    row: usize,
    head: usize,
    first: usize,
    /// The keys that any of them sees, from the start of a block.
    first_key: usize,
    end_key: usize,
    /// The keys that all of them see.
    first_common: usize,
    end_common: usize,
}

#[cube]
impl Queries {
    /// Returns this cube's queries. The last ones see the most keys, so their cubes start first.
    fn of_cube(problem: &Problem, bounds: &[u32], #[comptime] tiling: Tiling) -> Queries {
        let owned = comptime![tiling.owned()];
        let row = CUBE_POS / problem.heads % problem.rows;
        let last_tile = (problem.queries - 1) / owned;
        let first = (last_tile - CUBE_POS / problem.heads / problem.rows) * owned;
        Queries {
            row,
            head: CUBE_POS % problem.heads,
            first,
            first_key: problem.start(bounds, row, first) / tiling.block * tiling.block,
            end_key: problem.last(bounds, row, first + owned - 1) + 1,
            first_common: problem.start(bounds, row, first + owned - 1),
            end_common: problem.last(bounds, row, first) + 1,
        }
    }

    /// Whether each of them sees all keys of the block.
    fn see_all(&self, first_key: usize, #[comptime] tiling: Tiling) -> bool {
        first_key >= self.first_common && first_key + tiling.block <= self.end_common
    }

    /// Turns the products with a block of keys into scores.
    fn score(
        &self,
        products: &mut Array<f32>,
        scoring: &Scoring,
        problem: &Problem,
        bounds: &[u32],
        first_key: usize,
        #[comptime] tiling: Tiling,
    ) {
        #[unroll]
        for row in 0..comptime![tiling.lane_rows()] {
            let query = self.first + owned_row(row, tiling);
            #[unroll]
            for index in 0..comptime![tiling.block / 4] {
                let key = first_key + column(index);
                let is_seen = problem.sees(bounds, self.row, query, key);
                let place = problem.place(self.row, self.head, query, key);
                let pair = at(row, index, tiling);
                products[pair] = scoring.score(products[pair], is_seen, &place);
            }
        }
    }

    fn apply_dropout(
        &self,
        weights: &mut Array<f32>,
        scoring: &Scoring,
        problem: &Problem,
        first_key: usize,
        #[comptime] tiling: Tiling,
    ) {
        #[unroll]
        for row in 0..comptime![tiling.lane_rows()] {
            let query = self.first + owned_row(row, tiling);
            #[unroll]
            for index in 0..comptime![tiling.block / 4] {
                let place = problem.place(self.row, self.head, query, first_key + column(index));
                weights[at(row, index, tiling)] *= scoring.dropout(&place);
            }
        }
    }

    /// Gives `value` to each pair of a query and a key of the block that it does not see.
    fn hide(
        &self,
        pairs: &mut Array<f32>,
        value: f32,
        problem: &Problem,
        bounds: &[u32],
        first_key: usize,
        #[comptime] tiling: Tiling,
    ) {
        #[unroll]
        for row in 0..comptime![tiling.lane_rows()] {
            let query = self.first + owned_row(row, tiling);
            let start = problem.start(bounds, self.row, query);
            let later = problem.last(bounds, self.row, query) - start;
            #[unroll]
            for index in 0..comptime![tiling.block / 4] {
                // A key before the start wraps around.
                if first_key + column(index) - start > later {
                    pairs[at(row, index, tiling)] = value;
                }
            }
        }
    }
}

/// The keys and values that a cube of queries passes over.
#[derive(CubeType)]
struct KeyBlocks<E: Float> {
    keys: Shared<[Packet<E>]>,
    values: Shared<[Packet<E>]>,
    head: HeadRows,
}

#[cube]
impl<E: Float> KeyBlocks<E> {
    fn new(head: HeadRows, #[comptime] tiling: Tiling) -> KeyBlocks<E> {
        KeyBlocks::<E> {
            keys: other_tile::<E>(tiling),
            values: other_tile::<E>(tiling),
            head,
        }
    }

    fn fetch(
        &mut self,
        slot: usize,
        k: &[Packet<E>],
        v: &[Packet<E>],
        first: usize,
        #[comptime] tiling: Tiling,
    ) {
        let rows = comptime![tiling.block];
        fetch::<E>(&mut self.keys, slot, k, &self.head, first, rows, tiling);
        fetch::<E>(&mut self.values, slot, v, &self.head, first, rows, tiling);
    }
}

/// A step of the online softmax. It turns the scores, times a `scale` that is not negative, into weights
/// relative to the largest so far. It adds those to the lane's `totals`, and gives the factors that make
/// earlier sums match.
#[cube]
fn weigh(
    scores: &mut Array<f32>,
    scale: f32,
    largest: &mut Array<f32>,
    totals: &mut Array<f32>,
    #[comptime] is_natural: bool,
    #[comptime] tiling: Tiling,
) -> Array<f32> {
    let mut factors = by_row(1.0f32, tiling);
    #[unroll]
    for row in 0..comptime![tiling.lane_rows()] {
        let mut next = scores[at(row, 0usize, tiling)];
        #[unroll]
        for index in 1..comptime![tiling.block / 4] {
            next = max(next, scores[at(row, index, tiling)]);
        }
        next = max(largest[row], row_max(next) * scale);
        factors[row] = power(largest[row] - next, is_natural);
        totals[row] *= factors[row];
        largest[row] = next;
        #[unroll]
        for index in 0..comptime![tiling.block / 4] {
            let weight = power(scores[at(row, index, tiling)] * scale - next, is_natural);
            scores[at(row, index, tiling)] = weight;
            totals[row] += weight;
        }
    }
    factors
}

#[cube(launch, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
pub fn flash_forward<E: Float>(
    q: &[Packet<E>],
    k: &[Packet<E>],
    v: &[Packet<E>],
    bounds: &[u32],
    y: &mut [Pair<E>],
    log_sums: &mut [f32],
    problem: &Problem,
    scoring: ComptimeOption<Scoring>,
    #[comptime] tiling: Tiling,
    #[define(E)] _dtype: ElemType,
) {
    let own = Queries::of_cube(problem, bounds, tiling);
    let owned = comptime![tiling.owned()];
    let head = problem.query_head(own.row, own.head);
    let mut q_tile = owned_tile::<E>(tiling);
    let mut blocks = KeyBlocks::<E>::new(problem.key_head(own.row, own.head), tiling);
    fetch::<E>(&mut q_tile, 0usize, q, &head, own.first, owned, tiling);
    blocks.fetch(0usize, k, v, own.first_key, tiling);

    let mut results = zeros(tiling.span, tiling);
    #[comptime]
    let mut largest = match &scoring {
        ComptimeOption::Some(scoring) => by_row(scoring.lowest, tiling),
        ComptimeOption::None => by_row(HIDDEN, tiling),
    };
    let mut totals = by_row(0.0f32, tiling);
    let mut slot = 0usize;
    for key in range_stepped(own.first_key, own.end_key, tiling.block) {
        await_fetches(tiling);
        let mut weights = dots::<E>(&q_tile, &blocks.keys, slot, tiling);
        if key + tiling.block < own.end_key {
            blocks.fetch(tiling.block - slot, k, v, key + tiling.block, tiling);
        }
        finish(&mut weights, tiling.block, 0usize, tiling);
        #[comptime]
        let factors = match &scoring {
            ComptimeOption::Some(scoring) => {
                own.score(&mut weights, scoring, problem, bounds, key, tiling);
                let factors = weigh(
                    &mut weights,
                    1.0f32,
                    &mut largest,
                    &mut totals,
                    true,
                    tiling,
                );
                own.apply_dropout(&mut weights, scoring, problem, key, tiling);
                factors
            }
            ComptimeOption::None => {
                // Scaling is free in `weigh`, but would change hidden scores, or the order of all.
                let mut scale = problem.scale * LOG2_E;
                if !own.see_all(key, tiling) || scale < 0.0f32 {
                    scale_rows(&mut weights, &by_row(scale, tiling), tiling.block, tiling);
                    own.hide(&mut weights, HIDDEN, problem, bounds, key, tiling);
                    scale = 1.0f32;
                }
                weigh(
                    &mut weights,
                    scale,
                    &mut largest,
                    &mut totals,
                    false,
                    tiling,
                )
            }
        };
        scale_rows(&mut results, &factors, tiling.span, tiling);
        add_weighted::<E>(&mut results, &weights, &blocks.values, slot, 0usize, tiling);
        finish(&mut results, tiling.span, 0usize, tiling);
        slot = tiling.block - slot;
    }
    #[unroll]
    for row in 0..comptime![tiling.lane_rows()] {
        let query = own.first + owned_row(row, tiling);
        let mut total = row_sum(totals[row]);
        if comptime![scoring.is_some()] {
            // A query may see no key.
            total = select(total == 0.0f32, 1.0f32, total);
        }
        if query < problem.queries && lane().is_multiple_of(4) {
            if comptime![scoring.is_some()] {
                log_sums[2 * head.index(query)] = largest[row];
                log_sums[2 * head.index(query) + 1] = total.ln();
            } else {
                log_sums[head.index(query)] = largest[row] * LN_2 + total.ln();
            }
        }
        totals[row] = 1.0f32 / total;
    }
    scale_rows(&mut results, &totals, tiling.span, tiling);
    store::<E>(y, &results, &head, own.first, 0usize, tiling);
}

/// The mean of the gradients of a query's probabilities, which is `y · dy`. The lanes of a row share it.
#[cube]
fn mean_gradient<E: Float>(
    y: &[Packet<E>],
    dy: &[Packet<E>],
    head: &HeadRows,
    query: usize,
) -> f32 {
    let packets = head.width / PACKET;
    let first = head.index(query) * packets;
    let mut sum = 0.0f32;
    for packet in range_stepped(first + lane() % 4, first + packets, 4usize) {
        sum += lane_sum(widen(y[packet]) * widen(dy[packet]));
    }
    row_sum(sum)
}

/// Computes `dq`, and two statistics of each query for the last kernel: the logarithm of its softmax's
/// denominator, and its [`mean_gradient`]. `dbias` is `[rows, queries, heads, keys]`, and starts as zeros.
#[cube(launch, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, clippy::collapsible_if)]
pub fn flash_query_gradient<E: Float>(
    q: &[Packet<E>],
    k: &[Packet<E>],
    v: &[Packet<E>],
    y: &[Packet<E>],
    log_sums: &[f32],
    dy: &[Packet<E>],
    bounds: &[u32],
    dq: &mut [Pair<E>],
    mut dbias: ComptimeOption<&mut [f32]>,
    statistics: &mut [Pair<f32>],
    problem: &Problem,
    scoring: ComptimeOption<Scoring>,
    #[comptime] tiling: Tiling,
    #[define(E)] _dtype: ElemType,
) {
    let own = Queries::of_cube(problem, bounds, tiling);
    let owned = comptime![tiling.owned()];
    let head = problem.query_head(own.row, own.head);
    let mut q_tile = owned_tile::<E>(tiling);
    let mut dy_tile = owned_tile::<E>(tiling);
    let mut blocks = KeyBlocks::<E>::new(problem.key_head(own.row, own.head), tiling);
    fetch::<E>(&mut q_tile, 0usize, q, &head, own.first, owned, tiling);
    fetch::<E>(&mut dy_tile, 0usize, dy, &head, own.first, owned, tiling);
    blocks.fetch(0usize, k, v, own.first_key, tiling);

    let mut logarithms = by_row(0.0f32, tiling);
    let mut second_terms = by_row(0.0f32, tiling);
    let mut means = by_row(0.0f32, tiling);
    #[unroll]
    for row in 0..comptime![tiling.lane_rows()] {
        let query = own.first + owned_row(row, tiling);
        if comptime![scoring.is_some()] {
            logarithms[row] = log_sums[2 * head.index(query)];
            second_terms[row] = log_sums[2 * head.index(query) + 1];
        } else {
            logarithms[row] = log_sums[head.index(query)] * LOG2_E;
        }
        means[row] = mean_gradient::<E>(y, dy, &head, query);
        if query < problem.queries && lane().is_multiple_of(4) {
            let mut both = Pair::<f32>::new(logarithms[row]);
            both.insert(1usize, means[row]);
            statistics[problem.statistic(own.row, own.head, query)] = both;
            if comptime![scoring.is_some()] {
                let term = Pair::<f32>::new(second_terms[row]);
                statistics[problem.second_term(own.row, own.head, query)] = term;
            }
        }
    }

    let scale = problem.scale * LOG2_E;
    let mut results = zeros(tiling.span, tiling);
    let mut slot = 0usize;
    for key in range_stepped(own.first_key, own.end_key, tiling.block) {
        await_fetches(tiling);
        let mut weights = dots::<E>(&q_tile, &blocks.keys, slot, tiling);
        let mut grads = dots::<E>(&dy_tile, &blocks.values, slot, tiling);
        if key + tiling.block < own.end_key {
            blocks.fetch(tiling.block - slot, k, v, key + tiling.block, tiling);
        }
        finish(&mut weights, tiling.block, 1usize, tiling);
        #[comptime]
        match &scoring {
            ComptimeOption::Some(scoring) => {
                finish(&mut grads, tiling.block, 0usize, tiling);
                #[unroll]
                for row in 0..comptime![tiling.lane_rows()] {
                    let query = own.first + owned_row(row, tiling);
                    let known = Statistics {
                        largest: logarithms[row],
                        rest: second_terms[row],
                        mean: means[row],
                    };
                    #[unroll]
                    for index in 0..comptime![tiling.block / 4] {
                        let pair = at(row, index, tiling);
                        let other = key + column(index);
                        let is_seen = problem.sees(bounds, own.row, query, other);
                        let place = problem.place(own.row, own.head, query, other);
                        let gradient =
                            scoring.gradient(weights[pair], grads[pair], is_seen, &place, &known);
                        grads[pair] = gradient.dscaled;
                        #[comptime]
                        if let ComptimeOption::Some(dbias) = &mut dbias {
                            if is_seen {
                                dbias[head.index(query) * problem.keys + other] = gradient.dbias;
                            }
                        }
                    }
                }
            }
            ComptimeOption::None => {
                #[unroll]
                for row in 0..comptime![tiling.lane_rows()] {
                    #[unroll]
                    for index in 0..comptime![tiling.block / 4] {
                        let pair = at(row, index, tiling);
                        weights[pair] = exp2(weights[pair] * scale - logarithms[row]);
                    }
                }
                finish(&mut grads, tiling.block, 0usize, tiling);
                #[unroll]
                for row in 0..comptime![tiling.lane_rows()] {
                    #[unroll]
                    for index in 0..comptime![tiling.block / 4] {
                        let pair = at(row, index, tiling);
                        grads[pair] = weights[pair] * (grads[pair] - means[row]);
                    }
                }
                if !own.see_all(key, tiling) {
                    own.hide(&mut grads, 0.0f32, problem, bounds, key, tiling);
                }
            }
        }
        add_weighted::<E>(&mut results, &grads, &blocks.keys, slot, 0usize, tiling);
        finish(&mut results, tiling.span, 0usize, tiling);
        slot = tiling.block - slot;
    }
    let scale = by_row(problem.scale, tiling);
    scale_rows(&mut results, &scale, tiling.span, tiling);
    store::<E>(dq, &results, &head, own.first, 0usize, tiling);
}
