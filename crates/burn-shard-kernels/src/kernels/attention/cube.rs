//! The steps between the products of the blocked version, each in one kernel. A cube takes a *line*,
//! which is one head of one query.

use super::{
    FusedAttention, FusedAttentionBackward,
    blocked::{self, Gradients, QueryBlock, Steps},
    scoring::{Place, Scoring, Statistics, Table},
};
use crate::cube::{matmul::matmul, prelude::*};

impl OnCube for FusedAttention {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        #[cfg(feature = "cuda")]
        if super::flash::takes(self, &inputs) {
            return super::flash::attention(*self, inputs).into();
        }
        blocked::forward::<CubeBackend, Fused>(*self, inputs)
    }
}

impl OnCube for FusedAttentionBackward {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        #[cfg(feature = "cuda")]
        if super::flash::takes_backward(self, &inputs) {
            return super::flash::attention_backward(*self, inputs);
        }
        blocked::backward::<CubeBackend, Fused>(*self, inputs)
    }
}

/// A [`QueryBlock`] as the kernels take it.
#[derive(CubeLaunch, CubeType)]
struct Block {
    starts: ComptimeOption<Table>,
    ends: ComptimeOption<Table>,
    lines: usize,
    /// The vectors in a line.
    width: usize,
    groups: usize,
    group: usize,
    queries: usize,
    first_query: usize,
    first_key: usize,
    /// The position of the call's first query. If the call is not causal, it is past every key.
    offset: usize,
}

/// A cube's line, and the keys that it sees.
#[derive(CubeType)]
struct Line {
    /// With the block's first key.
    first: Place,
    start: usize,
    end: usize,
}

#[cube]
impl Line {
    fn of_cube(block: &Block) -> Line {
        let matrix = CUBE_POS / block.group / block.queries;
        let first = Place {
            row: matrix / block.groups,
            query: block.first_query + CUBE_POS / block.group % block.queries,
            head: matrix % block.groups * block.group + CUBE_POS % block.group,
            key: block.first_key,
        };
        let mut start = 0usize;
        #[comptime]
        if let ComptimeOption::Some(starts) = &block.starts {
            start = starts.of_query(&first) as usize;
        }
        let mut end = block.offset + first.query + 1;
        #[comptime]
        if let ComptimeOption::Some(ends) = &block.ends {
            end = ends.of_query(&first) as usize;
        }
        Line { first, start, end }
    }

    fn place(&self, column: usize) -> Place {
        Place {
            row: self.first.row,
            query: self.first.query,
            head: self.first.head,
            key: self.first.key + column,
        }
    }

    fn sees(&self, place: &Place) -> bool {
        place.key >= self.start && place.key < self.end
    }
}

/// The scores of the `at`th vector of a line's products.
#[cube]
fn scores<E: Float, N: Size>(
    products: Vector<E, N>,
    at: usize,
    line: &Line,
    scoring: &Scoring,
) -> Vector<f32, N> {
    let mut scores = widen(products);
    #[unroll]
    for lane in 0..scores.vector_size() {
        let place = line.place(at * scores.vector_size() + lane);
        let score = scoring.score(scores.extract(lane), line.sees(&place), &place);
        scores.insert(lane, score);
    }
    scores
}

#[cube]
fn largest_score<E: Float, N: Size>(
    products: &[Vector<E, N>],
    block: &Block,
    line: &Line,
    scoring: &Scoring,
) -> f32 {
    let mut largest = scoring.lowest;
    for at in range_stepped(UNIT_POS as usize, block.width, UNITS) {
        let own = scores(products[CUBE_POS * block.width + at], at, line, scoring);
        #[unroll]
        for lane in 0..own.vector_size() {
            largest = max(largest, own.extract(lane));
        }
    }
    over_cube(largest, true)
}

/// Adds up the units' sums of powers. It is 1 for a query that sees no key.
#[cube]
fn denominator<N: Size>(sums: Vector<f32, N>) -> f32 {
    let sum = over_cube(lane_sum(sums), false);
    select(sum == 0.0f32, 1.0f32, sum)
}

/// The `at`th vector of a line's weights, or of their gradients, after dropout.
#[cube]
fn with_dropout<N: Size>(
    values: Vector<f32, N>,
    at: usize,
    line: &Line,
    scoring: &Scoring,
) -> Vector<f32, N> {
    let mut values = values;
    #[unroll]
    for lane in 0..values.vector_size() {
        let factor = scoring.dropout(&line.place(at * values.vector_size() + lane));
        values.insert(lane, values.extract(lane) * factor);
    }
    values
}

/// Turns the products into weights.
#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
fn softmax_kernel<E: Float, N: Size>(
    products: &mut [Vector<E, N>],
    log_sums: &mut [f32],
    block: &Block,
    scoring: &Scoring,
    #[comptime] terms: usize,
    #[define(E)] _dtype: ElemType,
) {
    if CUBE_POS >= block.lines {
        terminate!();
    }
    let line = Line::of_cube(block);
    let start = CUBE_POS * block.width;
    let largest = largest_score(&*products, block, &line, scoring);
    let mut sums = Vector::<f32, N>::new(0.0f32);
    for at in range_stepped(UNIT_POS as usize, block.width, UNITS) {
        sums += (scores(products[start + at], at, &line, scoring) - Vector::new(largest)).exp();
    }
    let sum = denominator(sums);
    if UNIT_POS == 0 {
        if comptime![terms == 2] {
            log_sums[2 * CUBE_POS] = largest;
            log_sums[2 * CUBE_POS + 1] = sum.ln();
        } else {
            log_sums[CUBE_POS] = largest + sum.ln();
        }
    }
    for at in range_stepped(UNIT_POS as usize, block.width, UNITS) {
        let shifted = scores(products[start + at], at, &line, scoring) - Vector::new(largest);
        let weights = with_dropout(shifted.exp() / Vector::new(sum), at, &line, scoring);
        products[start + at] = Vector::cast_from(weights);
    }
}

/// Turns the products into weights, and the gradients of the weights into those of the products.
#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
fn softmax_backward_kernel<E: Float, N: Size>(
    products: &mut [Vector<E, N>],
    grads: &mut [Vector<E, N>],
    mut dbias: ComptimeOption<&mut [Vector<f32, N>]>,
    shifts: &[f32],
    block: &Block,
    scoring: &Scoring,
    scale: f32,
    #[define(E)] _dtype: ElemType,
) {
    if CUBE_POS >= block.lines {
        terminate!();
    }
    let line = Line::of_cube(block);
    let start = CUBE_POS * block.width;
    let largest = shifts[CUBE_POS];
    let mut sums = Vector::<f32, N>::new(0.0f32);
    let mut weighted = Vector::<f32, N>::new(0.0f32);
    for at in range_stepped(UNIT_POS as usize, block.width, UNITS) {
        let shifted = scores(products[start + at], at, &line, scoring) - Vector::new(largest);
        let powers = shifted.exp();
        sums += powers;
        weighted += powers * with_dropout(widen(grads[start + at]), at, &line, scoring);
    }
    let sum = denominator(sums);
    let query = Statistics {
        largest,
        rest: sum.ln(),
        mean: over_cube(lane_sum(weighted), false) / sum,
    };
    for at in range_stepped(UNIT_POS as usize, block.width, UNITS) {
        let index = start + at;
        let mut weights = widen(products[index]);
        let mut dproducts = widen(grads[index]);
        let mut dscores = Vector::<f32, N>::new(0.0f32);
        #[unroll]
        for lane in 0..weights.vector_size() {
            let place = line.place(at * weights.vector_size() + lane);
            let product = weights.extract(lane);
            let dweight = dproducts.extract(lane);
            let own = scoring.gradient(product, dweight, line.sees(&place), &place, &query);
            weights.insert(lane, own.weight);
            dproducts.insert(lane, own.dscaled * scale);
            dscores.insert(lane, own.dbias);
        }
        products[index] = Vector::cast_from(weights);
        grads[index] = Vector::cast_from(dproducts);
        #[comptime]
        if let ComptimeOption::Some(dbias) = &mut dbias {
            dbias[index] = dscores;
        }
    }
}

impl<'a> QueryBlock<'a, CubeBackend> {
    /// Returns a cube for each line of these products, and a maker of the kernels' argument.
    fn launch(&self, products: &CubeTensor) -> (Grid, impl Fn() -> BlockLaunch + use<'_, 'a>) {
        let (mut grid, lines, width) = Grid::rowwise(products);
        grid.address = self.extras.address_type(products);
        let offset = match self.call.is_causal {
            true => self.call.offset,
            false => self.heads.keys,
        };
        let argument = move || {
            BlockLaunch::new(
                Table::argument(&self.extras.starts),
                Table::argument(&self.extras.ends),
                lines,
                width,
                self.heads.groups,
                self.heads.group,
                self.queries.len(),
                self.queries.start,
                self.keys.start,
                offset,
            )
        };
        (grid, argument)
    }
}

struct Fused;

impl Steps<CubeBackend> for Fused {
    fn matmul(lhs: CubeTensor, rhs: CubeTensor) -> CubeTensor {
        let dtype = lhs.dtype;
        matmul(lhs, rhs, dtype)
    }

    fn prepare(extra: CubeTensor) -> CubeTensor {
        Table::prepare(extra)
    }

    fn softmax(products: CubeTensor, block: &QueryBlock<'_, CubeBackend>) -> [CubeTensor; 2] {
        let products = writable(into_contiguous(products));
        let mut columns = products.shape();
        columns[3] = block.call.terms();
        let log_sums = empty(&products, columns, DType::F32);
        let (grid, argument) = block.launch(&products);
        launch!(
            softmax_kernel,
            grid,
            buffer(&products),
            buffer(&log_sums),
            argument(),
            Scoring::argument(&block.call, block.extras),
            block.call.terms(),
            element(&products),
        );
        [products, log_sums]
    }

    fn softmax_backward(
        inputs: [CubeTensor; 3],
        wants_bias: bool,
        block: &QueryBlock<'_, CubeBackend>,
    ) -> Gradients<CubeBackend> {
        let [products, grads, shifts] = inputs.map(into_contiguous);
        let [products, grads] = [products, grads].map(writable);
        let dbias = wants_bias.then(|| empty(&products, products.shape(), DType::F32));
        let (grid, argument) = block.launch(&products);
        launch!(
            softmax_backward_kernel,
            grid,
            buffer(&products),
            buffer(&grads),
            dbias.as_ref().map(buffer).into(),
            buffer(&shifts),
            argument(),
            Scoring::argument(&block.call, block.extras),
            block.call.scale as f32,
            element(&products),
        );
        Gradients {
            weights: products,
            dproducts: grads,
            dbias,
        }
    }
}
