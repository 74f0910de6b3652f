//! The three kernels of flash attention. Every element of a result is one lane's sum, in a fixed
//! order, so the bits are the same in every run. Scores are kept in units of `ln 2`.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;

use super::tiles::{
    Chunk, Head, OWNED, Pair, Tiling, add_weighted, column_of, dots, filled, half_of, lane, load,
    new_tile, owned_row, row_max, row_sum, store,
};

/// The score of a key that a query does not see. Unlike minus infinity, it can be taken from itself.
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
    /// 1 if each query has a first key of its own, and 0 if all start at the first.
    pub has_starts: u32,
    pub scale: f32,
}

#[cube]
impl Problem {
    fn query_head(&self, row: usize, head: usize) -> Head {
        Head::new(row, head, self.queries, self.heads, self.width)
    }

    fn key_head(&self, row: usize, query_head: usize) -> Head {
        Head::new(
            row,
            query_head / self.group,
            self.keys,
            self.heads / self.group,
            self.width,
        )
    }

    /// The first key that a query sees.
    fn start(&self, starts: &[u32], row: usize, query: usize) -> usize {
        let mut start = 0usize;
        if self.has_starts != 0 {
            start = starts[row * self.queries + min(query, self.queries - 1)] as usize;
        }
        start
    }

    /// The last key that a query sees.
    fn position(&self, query: usize) -> usize {
        self.offset + min(query, self.queries - 1)
    }

    fn sees(&self, starts: &[u32], row: usize, query: usize, key: usize) -> bool {
        let start = self.start(starts, row, query);
        key >= start && key <= self.position(query)
    }

    /// Where a query's statistics are, in `[rows, heads, queries]`.
    fn statistic(&self, row: usize, head: usize, query: usize) -> usize {
        (row * self.heads + head) * self.queries + min(query, self.queries - 1)
    }
}

/// The hardware's own, which is good to 2 units in the last place. `exp` takes eight instructions.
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
    /// The blocks of keys that any of them sees.
    first_block: usize,
    end_block: usize,
}

#[cube]
impl Queries {
    /// The last queries see the most keys, so their cubes start first.
    fn of_cube(problem: &Problem, starts: &[u32], #[comptime] tiling: Tiling) -> Queries {
        let row = CUBE_POS / problem.heads % problem.rows;
        let last_tile = (problem.queries - 1) / OWNED;
        let first = (last_tile - CUBE_POS / problem.heads / problem.rows) * OWNED;
        Queries {
            row,
            head: CUBE_POS % problem.heads,
            first,
            first_block: problem.start(starts, row, first) / tiling.block,
            end_block: problem.position(first + OWNED - 1) / tiling.block + 1,
        }
    }

    /// Their scaled and masked scores for a block of keys.
    fn scores<E: Float>(
        &self,
        problem: &Problem,
        starts: &[u32],
        q: &[Chunk<E>],
        k: &[Chunk<E>],
        first_key: usize,
        #[comptime] tiling: Tiling,
    ) -> Array<f32> {
        let mut scores = dots::<E>(q, k, tiling);
        #[unroll]
        for index in 0..comptime![tiling.block / 2] {
            scores[index] *= problem.scale * LOG2_E;
        }
        let latest_start = problem.start(starts, self.row, self.first + OWNED - 1);
        if first_key < latest_start || first_key + tiling.block > problem.position(self.first) {
            #[unroll]
            for index in 0..comptime![tiling.block / 2] {
                let query = self.first + owned_row(half_of(index));
                let key = first_key + column_of(index);
                if !problem.sees(starts, self.row, query, key) {
                    scores[index] = HIDDEN;
                }
            }
        }
        scores
    }
}

/// A step of the online softmax. It turns the scores into weights relative to the largest score so
/// far, adds them to the lane's `totals`, and gives the factors that make earlier sums match.
#[cube]
fn weigh(
    scores: &mut Array<f32>,
    largest: &mut Array<f32>,
    totals: &mut Array<f32>,
    #[comptime] tiling: Tiling,
) -> Array<f32> {
    let mut in_block = filled(HIDDEN, 2usize);
    #[unroll]
    for index in 0..comptime![tiling.block / 2] {
        in_block[half_of(index)] = max(in_block[half_of(index)], scores[index]);
    }
    let mut factors = Array::<f32>::new(2usize);
    #[unroll]
    for half in 0..2usize {
        let next = max(largest[half], row_max(in_block[half]));
        factors[half] = exp2(largest[half] - next);
        totals[half] *= factors[half];
        largest[half] = next;
    }
    #[unroll]
    for index in 0..comptime![tiling.block / 2] {
        scores[index] = exp2(scores[index] - largest[half_of(index)]);
        totals[half_of(index)] += scores[index];
    }
    factors
}

#[cube]
fn scale_rows(results: &mut Array<f32>, factors: &Array<f32>, #[comptime] tiling: Tiling) {
    #[unroll]
    for index in 0..comptime![tiling.span / 2] {
        results[index] *= factors[half_of(index)];
    }
}

#[cube(launch, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
pub(super) fn flash_forward<E: Float>(
    q: &[Chunk<E>],
    k: &[Chunk<E>],
    v: &[Chunk<E>],
    starts: &[u32],
    y: &mut [Pair<E>],
    problem: &Problem,
    #[comptime] tiling: Tiling,
    #[define(E)] _dtype: ElemType,
) {
    let own = Queries::of_cube(problem, starts, tiling);
    let query_head = problem.query_head(own.row, own.head);
    let key_head = problem.key_head(own.row, own.head);
    let mut q_tile = new_tile::<E>(OWNED, tiling);
    let mut k_tile = new_tile::<E>(tiling.block, tiling);
    let mut v_tile = new_tile::<E>(tiling.block, tiling);
    load::<E>(&mut q_tile, q, &query_head, own.first, OWNED, tiling);

    let mut results = filled(0.0f32, comptime![tiling.span / 2]);
    let mut largest = filled(HIDDEN, 2usize);
    let mut totals = filled(0.0f32, 2usize);
    for block in own.first_block..own.end_block {
        let first_key = block * tiling.block;
        sync_cube();
        load::<E>(&mut k_tile, k, &key_head, first_key, tiling.block, tiling);
        load::<E>(&mut v_tile, v, &key_head, first_key, tiling.block, tiling);
        sync_cube();
        let mut weights = own.scores::<E>(problem, starts, &q_tile, &k_tile, first_key, tiling);
        let factors = weigh(&mut weights, &mut largest, &mut totals, tiling);
        scale_rows(&mut results, &factors, tiling);
        add_weighted::<E>(&mut results, &weights, &v_tile, 0usize, tiling);
    }
    #[unroll]
    for half in 0..2usize {
        totals[half] = 1.0f32 / row_sum(totals[half]);
    }
    scale_rows(&mut results, &totals, tiling);
    store::<E>(y, &results, &query_head, own.first, 0usize, tiling);
}

/// A first pass over the keys finds two statistics of each query: the logarithm of its softmax's
/// denominator, and the mean of its probabilities' gradients. So the forward pass saves nothing.
#[cube(launch, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
pub(super) fn flash_query_gradient<E: Float>(
    q: &[Chunk<E>],
    k: &[Chunk<E>],
    v: &[Chunk<E>],
    dy: &[Chunk<E>],
    starts: &[u32],
    dq: &mut [Pair<E>],
    statistics: &mut [Pair<f32>],
    problem: &Problem,
    #[comptime] tiling: Tiling,
    #[define(E)] _dtype: ElemType,
) {
    let own = Queries::of_cube(problem, starts, tiling);
    let query_head = problem.query_head(own.row, own.head);
    let key_head = problem.key_head(own.row, own.head);
    let mut q_tile = new_tile::<E>(OWNED, tiling);
    let mut dy_tile = new_tile::<E>(OWNED, tiling);
    let mut k_tile = new_tile::<E>(tiling.block, tiling);
    let mut v_tile = new_tile::<E>(tiling.block, tiling);
    load::<E>(&mut q_tile, q, &query_head, own.first, OWNED, tiling);
    load::<E>(&mut dy_tile, dy, &query_head, own.first, OWNED, tiling);

    let mut largest = filled(HIDDEN, 2usize);
    let mut totals = filled(0.0f32, 2usize);
    let mut means = filled(0.0f32, 2usize);
    for block in own.first_block..own.end_block {
        let first_key = block * tiling.block;
        sync_cube();
        load::<E>(&mut k_tile, k, &key_head, first_key, tiling.block, tiling);
        load::<E>(&mut v_tile, v, &key_head, first_key, tiling.block, tiling);
        sync_cube();
        let mut weights = own.scores::<E>(problem, starts, &q_tile, &k_tile, first_key, tiling);
        let factors = weigh(&mut weights, &mut largest, &mut totals, tiling);
        let grads = dots::<E>(&dy_tile, &v_tile, tiling);
        means[0] *= factors[0];
        means[1] *= factors[1];
        #[unroll]
        for index in 0..comptime![tiling.block / 2] {
            means[half_of(index)] += weights[index] * grads[index];
        }
    }
    let mut logarithms = Array::<f32>::new(2usize);
    #[unroll]
    for half in 0..2usize {
        let total = row_sum(totals[half]);
        logarithms[half] = largest[half] + total.ln() * LOG2_E;
        means[half] = row_sum(means[half]) / total;
        let query = own.first + owned_row(half);
        if query < problem.queries && lane().is_multiple_of(4) {
            let mut both = Pair::<f32>::new(logarithms[half]);
            both.insert(1usize, means[half]);
            statistics[problem.statistic(own.row, own.head, query)] = both;
        }
    }

    let mut results = filled(0.0f32, comptime![tiling.span / 2]);
    for block in own.first_block..own.end_block {
        let first_key = block * tiling.block;
        sync_cube();
        load::<E>(&mut k_tile, k, &key_head, first_key, tiling.block, tiling);
        load::<E>(&mut v_tile, v, &key_head, first_key, tiling.block, tiling);
        sync_cube();
        let scores = own.scores::<E>(problem, starts, &q_tile, &k_tile, first_key, tiling);
        let mut grads = dots::<E>(&dy_tile, &v_tile, tiling);
        #[unroll]
        for index in 0..comptime![tiling.block / 2] {
            let probability = exp2(scores[index] - logarithms[half_of(index)]);
            grads[index] = probability * (grads[index] - means[half_of(index)]);
        }
        add_weighted::<E>(&mut results, &grads, &k_tile, 0usize, tiling);
    }
    scale_rows(&mut results, &filled(problem.scale, 2usize), tiling);
    store::<E>(dq, &results, &query_head, own.first, 0usize, tiling);
}

/// A cube owns keys here, and passes over the queries of every head that they serve.
#[cube(launch, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
pub(super) fn flash_key_gradients<E: Float>(
    q: &[Chunk<E>],
    k: &[Chunk<E>],
    v: &[Chunk<E>],
    dy: &[Chunk<E>],
    starts: &[u32],
    statistics: &[Pair<f32>],
    dk: &mut [Pair<E>],
    dv: &mut [Pair<E>],
    problem: &Problem,
    #[comptime] tiling: Tiling,
    #[define(E)] _dtype: ElemType,
) {
    let spans = comptime![tiling.spans()];
    let key_heads = problem.heads / problem.group;
    let first_column = CUBE_POS % spans * tiling.span;
    let first_head = CUBE_POS / spans % key_heads * problem.group;
    let row = CUBE_POS / spans / key_heads % problem.rows;
    let first_key = CUBE_POS / spans / key_heads / problem.rows * OWNED;
    let key_head = problem.key_head(row, first_head);
    let mut k_tile = new_tile::<E>(OWNED, tiling);
    let mut v_tile = new_tile::<E>(OWNED, tiling);
    let mut q_tile = new_tile::<E>(tiling.block, tiling);
    let mut dy_tile = new_tile::<E>(tiling.block, tiling);
    let mut statistics_tile = Shared::<[Pair<f32>]>::new_slice(tiling.block);
    load::<E>(&mut k_tile, k, &key_head, first_key, OWNED, tiling);
    load::<E>(&mut v_tile, v, &key_head, first_key, OWNED, tiling);

    let mut key_results = filled(0.0f32, comptime![tiling.span / 2]);
    let mut value_results = filled(0.0f32, comptime![tiling.span / 2]);
    for head in first_head..first_head + problem.group {
        let query_head = problem.query_head(row, head);
        let mut first_query = max(first_key, problem.offset) - problem.offset;
        while first_query < problem.queries
            && problem.start(starts, row, first_query) < first_key + OWNED
        {
            sync_cube();
            load::<E>(
                &mut q_tile,
                q,
                &query_head,
                first_query,
                tiling.block,
                tiling,
            );
            load::<E>(
                &mut dy_tile,
                dy,
                &query_head,
                first_query,
                tiling.block,
                tiling,
            );
            let unit = UNIT_POS as usize;
            if unit < tiling.block {
                statistics_tile[unit] =
                    statistics[problem.statistic(row, head, first_query + unit)];
            }
            sync_cube();
            let mut weights = dots::<E>(&k_tile, &q_tile, tiling);
            #[unroll]
            for index in 0..comptime![tiling.block / 2] {
                weights[index] *= problem.scale * LOG2_E;
            }
            let last_query = first_query + tiling.block - 1;
            if last_query >= problem.queries
                || first_key < problem.start(starts, row, last_query)
                || first_key + OWNED > problem.position(first_query)
            {
                #[unroll]
                for index in 0..comptime![tiling.block / 2] {
                    let key = first_key + owned_row(half_of(index));
                    let query = first_query + column_of(index);
                    if query >= problem.queries || !problem.sees(starts, row, query, key) {
                        weights[index] = HIDDEN;
                    }
                }
            }
            let mut grads = dots::<E>(&v_tile, &dy_tile, tiling);
            #[unroll]
            for index in 0..comptime![tiling.block / 2] {
                let both = statistics_tile[column_of(index)];
                weights[index] = exp2(weights[index] - both.extract(0usize));
                grads[index] = weights[index] * (grads[index] - both.extract(1usize));
            }
            add_weighted::<E>(&mut value_results, &weights, &dy_tile, first_column, tiling);
            add_weighted::<E>(&mut key_results, &grads, &q_tile, first_column, tiling);
            first_query += tiling.block;
        }
    }
    scale_rows(&mut key_results, &filled(problem.scale, 2usize), tiling);
    store::<E>(dk, &key_results, &key_head, first_key, first_column, tiling);
    store::<E>(
        dv,
        &value_results,
        &key_head,
        first_key,
        first_column,
        tiling,
    );
}
