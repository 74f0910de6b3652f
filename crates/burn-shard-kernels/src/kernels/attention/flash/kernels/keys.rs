//! The kernel in which a cube owns keys: the gradients of the keys and the values.

use std::f32::consts::LOG2_E;

use cubecl::prelude::{barrier::copy_async, *};

use super::{Problem, exp2, scale_rows};
use crate::kernels::attention::{
    flash::{
        products::{add_weighted, dots, finish},
        tiles::{
            Packet, Pair, Tiling, at, await_fetches, by_row, column, fetch, other_tile, owned_row,
            owned_tile, store, zeros,
        },
    },
    scoring::{Scoring, Statistics},
};

/// The keys that a cube owns, and the columns of their gradients that it computes.
#[derive(CubeType)]
struct Keys {
    row: usize,
    /// The first of the query heads that they serve.
    head: usize,
    first: usize,
    first_column: usize,
    /// The queries that see any of them, up to the end of a block.
    first_query: usize,
    end_query: usize,
}

#[cube]
impl Keys {
    fn of_cube(problem: &Problem, bounds: &[u32], #[comptime] tiling: Tiling) -> Keys {
        let spans = comptime![tiling.spans()];
        let owned = comptime![tiling.owned()];
        let key_heads = problem.heads / problem.group;
        let row = CUBE_POS / spans / key_heads % problem.rows;
        let first = CUBE_POS / spans / key_heads / problem.rows * owned;
        let first_query = problem.first_to_see(bounds, row, first, tiling);
        let mut end_query = first_query;
        while end_query < problem.queries && problem.start(bounds, row, end_query) < first + owned {
            end_query += tiling.block;
        }
        Keys {
            row,
            head: CUBE_POS / spans % key_heads * problem.group,
            first,
            first_column: CUBE_POS % spans * tiling.span,
            first_query,
            end_query,
        }
    }

    /// Gives each key no weight for the queries of the block that do not see it, or do not exist.
    fn hide(
        &self,
        weights: &mut Array<f32>,
        problem: &Problem,
        bounds: &[u32],
        first_query: usize,
        #[comptime] tiling: Tiling,
    ) {
        let last_query = first_query + tiling.block - 1;
        if last_query >= problem.queries
            || self.first < problem.start(bounds, self.row, last_query)
            || self.first + comptime![tiling.owned() - 1]
                > problem.last(bounds, self.row, first_query)
        {
            #[unroll]
            for index in 0..comptime![tiling.block / 4] {
                let query = first_query + column(index);
                let start = problem.start(bounds, self.row, query);
                let end = if comptime![problem.is_causal] {
                    problem.offset + query + 1
                } else {
                    problem.last(bounds, self.row, query) + 1
                };
                let seen = select(query < problem.queries, end - start, 0usize);
                #[unroll]
                for row in 0..comptime![tiling.lane_rows()] {
                    // A key before the start wraps around.
                    if self.first + owned_row(row, tiling) - start >= seen {
                        weights[at(row, index, tiling)] = 0.0f32;
                    }
                }
            }
        }
    }
}

/// The queries that a cube of keys passes over, with their statistics and their results' gradients.
#[derive(CubeType)]
struct QueryBlocks<E: Float> {
    queries: Shared<[Packet<E>]>,
    grads: Shared<[Packet<E>]>,
    statistics: Shared<[Pair<f32>]>,
}

#[cube]
impl<E: Float> QueryBlocks<E> {
    fn new(#[comptime] tiling: Tiling) -> QueryBlocks<E> {
        QueryBlocks::<E> {
            queries: other_tile::<E>(tiling),
            grads: other_tile::<E>(tiling),
            statistics: Shared::<[Pair<f32>]>::new_aligned_slice(2 * tiling.block, 16usize),
        }
    }

    #[allow(clippy::too_many_arguments)]
    fn fetch(
        &mut self,
        slot: usize,
        q: &[Packet<E>],
        dy: &[Packet<E>],
        statistics: &[Pair<f32>],
        problem: &Problem,
        row: usize,
        head: usize,
        first: usize,
        #[comptime] tiling: Tiling,
    ) {
        let rows = comptime![tiling.block];
        let source = problem.query_head(row, head);
        fetch::<E>(&mut self.queries, slot, q, &source, first, rows, tiling);
        fetch::<E>(&mut self.grads, slot, dy, &source, first, rows, tiling);
        let unit = UNIT_POS as usize;
        if unit < rows {
            let from = problem.statistic(row, head, first + unit);
            let to = slot + unit;
            copy_async(
                &statistics[from..from + 1],
                &mut self.statistics[to..to + 1],
                2u32,
            );
        }
    }
}

/// Computes `dk` and `dv`. A cube owns keys, and passes over the queries of every head that they serve.
#[cube(launch, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
pub fn flash_key_gradients<E: Float>(
    q: &[Packet<E>],
    k: &[Packet<E>],
    v: &[Packet<E>],
    dy: &[Packet<E>],
    bounds: &[u32],
    statistics: &[Pair<f32>],
    dk: &mut [Pair<E>],
    dv: &mut [Pair<E>],
    problem: &Problem,
    scoring: ComptimeOption<Scoring>,
    #[comptime] tiling: Tiling,
    #[define(E)] _dtype: ElemType,
) {
    let own = Keys::of_cube(problem, bounds, tiling);
    let owned = comptime![tiling.owned()];
    let key_head = problem.key_head(own.row, own.head);
    let mut k_tile = owned_tile::<E>(tiling);
    let mut v_tile = owned_tile::<E>(tiling);
    let mut blocks = QueryBlocks::<E>::new(tiling);
    fetch::<E>(&mut k_tile, 0usize, k, &key_head, own.first, owned, tiling);
    fetch::<E>(&mut v_tile, 0usize, v, &key_head, own.first, owned, tiling);
    blocks.fetch(
        0usize,
        q,
        dy,
        statistics,
        problem,
        own.row,
        own.head,
        own.first_query,
        tiling,
    );

    let scale = problem.scale * LOG2_E;
    let mut dk_part = zeros(tiling.span, tiling);
    let mut dv_part = zeros(tiling.span, tiling);
    let end_head = own.head + problem.group;
    let mut slot = 0usize;
    for query in range_stepped(own.first_query, own.end_query, tiling.block) {
        for head in own.head..end_head {
            await_fetches(tiling);
            let mut weights = dots::<E>(&k_tile, &blocks.queries, slot, tiling);
            let mut grads = dots::<E>(&v_tile, &blocks.grads, slot, tiling);
            let is_last = head + 1 == end_head;
            let next_head = select(is_last, own.head, head + 1);
            let next = select(is_last, query + tiling.block, query);
            if next < own.end_query {
                let free = tiling.block - slot;
                blocks.fetch(
                    free, q, dy, statistics, problem, own.row, next_head, next, tiling,
                );
            }
            finish(&mut weights, tiling.block, 1usize, tiling);
            let first = own.first_column;
            #[comptime]
            match &scoring {
                ComptimeOption::Some(scoring) => {
                    finish(&mut grads, tiling.block, 0usize, tiling);
                    #[unroll]
                    for index in 0..comptime![tiling.block / 4] {
                        let other = query + column(index);
                        let both = blocks.statistics[slot + column(index)];
                        let known = Statistics {
                            largest: both.extract(0usize),
                            rest: statistics[problem.second_term(own.row, head, other)]
                                .extract(0usize),
                            mean: both.extract(1usize),
                        };
                        #[unroll]
                        for row in 0..comptime![tiling.lane_rows()] {
                            let pair = at(row, index, tiling);
                            let key = own.first + owned_row(row, tiling);
                            let is_seen = problem.sees(bounds, own.row, other, key);
                            let place = problem.place(own.row, head, other, key);
                            let gradient = scoring.gradient(
                                weights[pair],
                                grads[pair],
                                is_seen,
                                &place,
                                &known,
                            );
                            weights[pair] = gradient.weight;
                            grads[pair] = gradient.dscaled;
                        }
                    }
                    add_weighted::<E>(&mut dv_part, &weights, &blocks.grads, slot, first, tiling);
                }
                ComptimeOption::None => {
                    #[unroll]
                    for index in 0..comptime![tiling.block / 4] {
                        let logarithm = blocks.statistics[slot + column(index)].extract(0usize);
                        #[unroll]
                        for row in 0..comptime![tiling.lane_rows()] {
                            let pair = at(row, index, tiling);
                            weights[pair] = exp2(weights[pair] * scale - logarithm);
                        }
                    }
                    own.hide(&mut weights, problem, bounds, query, tiling);
                    add_weighted::<E>(&mut dv_part, &weights, &blocks.grads, slot, first, tiling);
                    finish(&mut grads, tiling.block, 1usize, tiling);
                    #[unroll]
                    for index in 0..comptime![tiling.block / 4] {
                        let mean = blocks.statistics[slot + column(index)].extract(1usize);
                        #[unroll]
                        for row in 0..comptime![tiling.lane_rows()] {
                            let pair = at(row, index, tiling);
                            grads[pair] = weights[pair] * (grads[pair] - mean);
                        }
                    }
                }
            }
            add_weighted::<E>(&mut dk_part, &grads, &blocks.queries, slot, first, tiling);
            finish(&mut dv_part, tiling.span, 1usize, tiling);
            finish(&mut dk_part, tiling.span, 0usize, tiling);
            slot = tiling.block - slot;
        }
    }
    // No query may see these keys, and then nothing has waited yet.
    await_fetches(tiling);
    let scale = by_row(problem.scale, tiling);
    scale_rows(&mut dk_part, &scale, tiling.span, tiling);
    store::<E>(dk, &dk_part, &key_head, own.first, own.first_column, tiling);
    store::<E>(dv, &dv_part, &key_head, own.first, own.first_column, tiling);
}
