//! The two products of the kernels, on either kind of tensor cores. Each is begun, and then finished.

use cubecl::prelude::*;

use super::{
    tiles::{Cores, Packet, Tiling},
    warp, warpgroup,
};

/// `owned × otherᵀ`: the warp's rows, with a column for each row of the block in `slot`.
#[cube]
pub(super) fn dots<E: Float>(
    owned: &[Packet<E>],
    other: &[Packet<E>],
    slot: usize,
    #[comptime] tiling: Tiling,
) -> Array<f32> {
    match comptime![tiling.cores] {
        Cores::Warp => warp::dots::<E>(owned, other, slot, tiling),
        Cores::Warpgroup => warpgroup::dots::<E>(owned, other, slot, tiling),
    }
}

/// `results += weights × other`, for the span from `first_column` of the block in `slot`. The weights
/// are shaped like [`dots`], and are rounded to `E`.
#[cube]
pub(super) fn add_weighted<E: Float>(
    results: &mut Array<f32>,
    weights: &Array<f32>,
    other: &[Packet<E>],
    slot: usize,
    first_column: usize,
    #[comptime] tiling: Tiling,
) {
    match comptime![tiling.cores] {
        Cores::Warp => warp::add_weighted::<E>(results, weights, other, slot, first_column, tiling),
        Cores::Warpgroup => {
            warpgroup::add_weighted::<E>(results, weights, other, slot, first_column, tiling)
        }
    }
}

/// Waits for a product of so many columns, after which `later` others were begun.
#[cube]
pub(super) fn finish(
    product: &mut Array<f32>,
    #[comptime] columns: usize,
    #[comptime] later: usize,
    #[comptime] tiling: Tiling,
) {
    if comptime![tiling.cores == Cores::Warpgroup] {
        warpgroup::finish(product, columns, later);
    }
}
