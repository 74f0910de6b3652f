//! Products by `mma.sync`, which every GPU since Ampere has. Each warp loads its own operands.

use cubecl::{
    cmma::{MatrixIdent, MmaDefinition},
    prelude::*,
};

use super::tiles::{PACKET, Packet, Pair, Tiling, at, lane, pack, square, strip_row, zeros};

#[cube]
pub(super) fn dots<E: Float>(
    owned: &[Packet<E>],
    other: &[Packet<E>],
    slot: usize,
    #[comptime] tiling: Tiling,
) -> Array<f32> {
    let mut dots = zeros(tiling.block, tiling);
    let pitch = comptime![tiling.pitch()];
    let other_start = (slot + lane() / 16 * 8 + lane() % 8) * pitch + lane() / 8 % 2;
    for step in 0..comptime![tiling.padded / 16] {
        let mut lhs = Sequence::<Array<Pair<E>>>::new();
        #[unroll]
        for strip in 0..tiling.strips {
            let start = (strip_row(strip, tiling) + lane() % 16) * pitch + lane() / 16;
            lhs.push(load_square::<E>(owned, start + 2 * step, false));
        }
        #[unroll]
        for square in 0..comptime![tiling.block / 16] {
            let rhs = load_square::<E>(other, other_start + 16 * square * pitch + 2 * step, false);
            multiply_add::<E>(&mut dots, square, &lhs, &rhs, tiling);
        }
    }
    dots
}

#[cube]
pub(super) fn add_weighted<E: Float>(
    results: &mut Array<f32>,
    weights: &Array<f32>,
    other: &[Packet<E>],
    slot: usize,
    first_column: usize,
    #[comptime] tiling: Tiling,
) {
    let pitch = comptime![tiling.pitch()];
    let start = (slot + lane() % 16) * pitch + lane() / 16 + first_column / PACKET;
    #[unroll]
    for step in 0..comptime![tiling.block / 16] {
        let mut lhs = Sequence::<Array<Pair<E>>>::new();
        #[unroll]
        for strip in 0..tiling.strips {
            lhs.push(square::<E>(weights, strip, step, tiling));
        }
        #[unroll]
        for square in 0..comptime![tiling.span / 16] {
            let rhs = load_square::<E>(other, start + 16 * step * pitch + 2 * square, true);
            multiply_add::<E>(results, square, &lhs, &rhs, tiling);
        }
    }
}

/// Loads 16 × 16 elements as four matrices of 8 × 8. Each lane names one row of one of them.
#[cube]
fn load_square<E: Float>(
    tile: &[Packet<E>],
    start: usize,
    #[comptime] transpose: bool,
) -> Array<Pair<E>> {
    let mma = MmaDefinition::<E, E, f32>::new(16usize, 8usize, 16usize);
    let row = &tile[start..start + 1];
    mma.load_matrix::<Packet<E>, Const<2>>(row, MatrixIdent::A, 4usize, transpose)
}

/// Adds each strip's square of `lhs`, times `rhs`, to that strip's `square`th 16 columns of `sums`.
#[cube]
fn multiply_add<E: Float>(
    sums: &mut Array<f32>,
    #[comptime] square: usize,
    lhs: &Sequence<Array<Pair<E>>>,
    rhs: &Array<Pair<E>>,
    #[comptime] tiling: Tiling,
) {
    let mma = MmaDefinition::<E, E, f32>::new(16usize, 8usize, 16usize);
    #[unroll]
    for strip in 0..tiling.strips {
        #[unroll]
        for side in 0..2usize {
            let first = at(
                comptime![2 * strip],
                comptime![4 * square + 2 * side],
                tiling,
            );
            let mut columns = Array::<Pair<E>>::new(2usize);
            let mut before = Array::<Pair<f32>>::new(2usize);
            #[unroll]
            for register in 0..2usize {
                columns[register] = rhs[2 * side + register];
                before[register] = pack::<f32>(&*sums, first + 2 * register);
            }
            let after = mma.execute(&lhs[strip], &columns, &before);
            #[unroll]
            for register in 0..2usize {
                sums[first + 2 * register] = after[register].extract(0usize);
                sums[first + 2 * register + 1] = after[register].extract(1usize);
            }
        }
    }
}
