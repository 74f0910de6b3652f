//! Reductions over a cube that works on one row.

use cubecl::prelude::*;

/// The units of such a cube: a power of two.
pub(crate) const UNITS: usize = 128;

/// The sum or the largest of all the units' values, for every unit. The order is fixed.
#[cube]
pub(crate) fn over_cube(value: f32, #[comptime] largest: bool) -> f32 {
    let mut shared = Shared::<[f32]>::new_slice(UNITS);
    let unit = UNIT_POS as usize;
    shared[unit] = value;
    sync_cube();
    #[unroll]
    for level in 0..comptime![UNITS.ilog2() as usize] {
        let half = comptime![UNITS >> (level + 1)];
        if unit < half {
            let own = shared[unit];
            let other = shared[unit + half];
            if comptime![largest] {
                shared[unit] = max(own, other);
            } else {
                shared[unit] = own + other;
            }
        }
        sync_cube();
    }
    let result = shared[0];
    // The compiler may give this memory to the next reduction.
    sync_cube();
    result
}

#[cube]
pub(crate) fn widen<E: Float, N: Size>(vector: Vector<E, N>) -> Vector<f32, N> {
    Vector::<f32, N>::cast_from(vector)
}

#[cube]
pub(crate) fn lane_sum<N: Size>(vector: Vector<f32, N>) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for lane in 0..vector.vector_size() {
        sum += vector.extract(lane);
    }
    sum
}

/// Stands for minus infinity, which WGSL cannot spell.
const HIDDEN: f32 = -1.0e38;

/// The `at`th vector of a row, scaled, with its columns from `visible` on hidden.
#[cube]
pub(crate) fn masked<E: Float, N: Size>(
    raw: Vector<E, N>,
    at: usize,
    visible: usize,
    scale: f32,
) -> Vector<f32, N> {
    let mut scores = widen(raw) * Vector::new(scale);
    #[unroll]
    for lane in 0..scores.vector_size() {
        if at * scores.vector_size() + lane >= visible {
            scores.insert(lane, HIDDEN);
        }
    }
    scores
}

/// The log-sum-exp of a row's visible columns, as their maximum and the sum after it is taken off.
#[cube]
pub(crate) fn max_and_sum<E: Float, N: Size>(
    x: &[Vector<E, N>],
    start: usize,
    width: usize,
    visible: usize,
    scale: f32,
) -> (f32, f32) {
    let mut largest = f32::new(HIDDEN);
    let mut at = UNIT_POS as usize;
    while at < width {
        let scores = masked(x[start + at], at, visible, scale);
        #[unroll]
        for lane in 0..scores.vector_size() {
            largest = max(largest, scores.extract(lane));
        }
        at += UNITS;
    }
    largest = over_cube(largest, true);
    let mut sums = Vector::<f32, N>::new(0.0f32);
    at = UNIT_POS as usize;
    while at < width {
        sums += (masked(x[start + at], at, visible, scale) - Vector::new(largest)).exp();
        at += UNITS;
    }
    (largest, over_cube(lane_sum(sums), false))
}
