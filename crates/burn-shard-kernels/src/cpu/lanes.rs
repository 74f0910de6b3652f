//! Arithmetic that the compiler can vectorise: no calls, no branches, and sums in independent lanes.
//! All of it is inlined, so that it is compiled for the instructions that [`vectorised`] finds.

use std::f32::consts::{LN_2, LOG2_E, PI};

use super::Value;

/// Independent sums, enough to fill several vector registers.
const LANES: usize = 32;

/// Runs a block, compiled for the widest vector instructions that the processor has.
macro_rules! vectorised {
    ($body:block) => {
        $crate::cpu::lanes::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorised;

/// The bound makes a closure `FnOnce` only. Any other is called through a shim, which may not be
/// inlined and is then compiled for the oldest instructions.
#[inline(always)]
pub(crate) fn dispatch<R>(work: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(work)
}

#[inline(always)]
fn polynomial<const N: usize>(x: f32, highest_first: [f32; N]) -> f32 {
    let mut value = highest_first[0];
    for coefficient in &highest_first[1..] {
        value = value * x + coefficient;
    }
    value
}

/// Within two units in the last place, and NaN for NaN. It is 0 below -60, so that later products
/// do not become subnormal, which is slow; and it stops growing at 88.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding 1.5 × 2²³ rounds to an integer, and leaves it in the low bits.
    const ROUND: f32 = 12_582_912.0;
    // The first part of ln 2 has so few bits that its product with a power is exact.
    const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    let limited = if x > 88.0 { 88.0 } else { x };
    let shifted = limited * LOG2_E + ROUND;
    let power = shifted - ROUND;
    let rest = limited - power * LN_2_PARTS[0] - power * LN_2_PARTS[1];
    let series = [
        1.0 / 5040.0,
        1.0 / 720.0,
        1.0 / 120.0,
        1.0 / 24.0,
        1.0 / 6.0,
        0.5,
        1.0,
        1.0,
    ];
    let value =
        polynomial(rest, series) * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { value }
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// For a positive, normal `x`.
#[inline(always)]
pub(crate) fn ln(x: f32) -> f32 {
    // x = 2^power × m, with m between √½ and √2; then ln m = 2 atanh((m - 1) / (m + 1)).
    let power = (x.to_bits() as i32 - 0x3f35_04f3) >> 23;
    let m = f32::from_bits((x.to_bits() as i32 - (power << 23)) as u32);
    let t = (m - 1.0) / (m + 1.0);
    power as f32 * LN_2 + t * polynomial(t * t, [2.0 / 9.0, 2.0 / 7.0, 0.4, 2.0 / 3.0, 2.0])
}

/// `sin(π x)` for `x` between -½ and ½.
#[inline(always)]
pub(crate) fn sin_pi(x: f32) -> f32 {
    let x = PI * x;
    let series = [
        -1.0 / 39_916_800.0,
        1.0 / 362_880.0,
        -1.0 / 5040.0,
        1.0 / 120.0,
        -1.0 / 6.0,
        1.0,
    ];
    x * polynomial(x * x, series)
}

#[inline(always)]
fn fold(
    a: &[impl Value],
    b: &[impl Value],
    start: f32,
    term: impl Fn(f32, f32) -> f32,
    merge: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (a_rows, a_rest) = a.as_chunks::<LANES>();
    let (b_rows, b_rest) = b.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for (a, b) in a_rows.iter().zip(b_rows) {
        for lane in 0..LANES {
            lanes[lane] = merge(lanes[lane], term(a[lane].widen(), b[lane].widen()));
        }
    }
    let mut rest = start;
    for (a, b) in a_rest.iter().zip(b_rest) {
        rest = merge(rest, term(a.widen(), b.widen()));
    }
    let mut quarter = [start; LANES / 4];
    for part in lanes.as_chunks::<{ LANES / 4 }>().0 {
        for lane in 0..LANES / 4 {
            quarter[lane] = merge(quarter[lane], part[lane]);
        }
    }
    for value in quarter {
        rest = merge(rest, value);
    }
    rest
}

#[inline(always)]
pub(crate) fn dot(a: &[impl Value], b: &[impl Value]) -> f32 {
    fold(a, b, 0.0, |a, b| a * b, |a, b| a + b)
}

#[inline(always)]
pub(crate) fn total(values: &[f32]) -> f32 {
    fold(values, values, 0.0, |value, _| value, |a, b| a + b)
}

/// Replaces each value by `exp(value - max)`, and returns that maximum and the new sum.
#[inline(always)]
pub(crate) fn exponentiate(values: &mut [f32]) -> (f32, f32) {
    let max = fold(
        values,
        values,
        f32::MIN,
        |a, _| a,
        |a, b| if b > a { b } else { a },
    );
    for value in values.iter_mut() {
        *value = exp(*value - max);
    }
    (max, fold(values, values, 0.0, |a, _| a, |a, b| a + b))
}
