//! The three kernels of flash attention. Every element of a result is one lane's sum, in a fixed
//! order, so the bits are the same in every run. Scores are kept in units of `ln 2`.
//!
//! A call that adjusts its scores gets kernels of its own, in which a [`Scoring`] treats each pair of a
//! query and a key. Its scores keep their natural units, since a bias may be as low as `f32` goes.

use std::f32::consts::{LN_2, LOG2_E};

use cubecl::prelude::{barrier::copy_async, *};

use super::{
    products::{add_weighted, dots, finish},
    tiles::{
        HeadRows, PACKET, Packet, Pair, Tiling, at, await_fetches, by_row, column, fetch, lane,
        other_tile, owned_row, owned_tile, row_max, row_sum, store, zeros,
    },
};
use crate::{
    cube::rows::{lane_sum, widen},
    kernels::attention::scoring::{Place, Scoring, Statistics},
};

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

/// `e^x` for a difference of scores in natural units, or else `2^x`.
#[cube]
fn power(x: f32, #[comptime] is_natural: bool) -> f32 {
    if comptime![is_natural] {
        exp2(x * LOG2_E)
    } else {
        exp2(x)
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

#[cube(launch, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
pub(super) fn flash_forward<E: Float>(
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
pub(super) fn flash_query_gradient<E: Float>(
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
pub(super) fn flash_key_gradients<E: Float>(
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
