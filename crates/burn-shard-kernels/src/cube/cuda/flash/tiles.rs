//! Tiles of heads in shared memory, and their products on tensor cores.
//!
//! A cube *owns* 64 rows, 16 for each of its four warps, and passes over the *other* side's rows a
//! block at a time. A warp's 16 rows of results stay in registers, spread over its lanes as PTX's
//! `mma.m16n8k16` has them: [`half_of`] and [`column_of`] say where a lane's element is.

use cubecl::{
    cmma::{MatrixIdent, MmaDefinition},
    prelude::*,
};

pub(super) const UNITS: usize = 128;
pub(super) const OWNED: usize = 64;
/// The elements of a 128-bit load.
pub(super) const CHUNK: usize = 8;

pub(super) type Chunk<E> = Vector<E, Const<8>>;
pub(super) type Pair<E> = Vector<E, Const<2>>;

/// The sizes that a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    /// The width of a head in shared memory, where zeros fill it up to whole spans.
    pub padded: usize,
    /// The columns of the result that one cube computes: a multiple of 16.
    pub span: usize,
    /// The other side's rows in a block: a multiple of 16.
    pub block: usize,
}

impl Tiling {
    /// The chunks from one row of a tile to the next. The odd one puts the eight rows that
    /// `ldmatrix` reads at once into different banks.
    pub fn pitch(self) -> usize {
        self.padded / CHUNK + 1
    }

    pub fn spans(self) -> usize {
        self.padded / self.span
    }
}

#[cube]
pub(super) fn new_tile<E: Float>(
    #[comptime] rows: usize,
    #[comptime] tiling: Tiling,
) -> Shared<[Chunk<E>]> {
    Shared::<[Chunk<E>]>::new_aligned_slice(comptime![rows * tiling.pitch()], 16usize)
}

/// One head's rows in a `[rows, tokens, heads, width]` tensor.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Head {
    /// The index of its first token among all the tensor's heads.
    pub first: usize,
    pub heads: usize,
    pub tokens: usize,
    /// A multiple of [`CHUNK`].
    pub width: usize,
}

#[cube]
impl Head {
    pub fn new(row: usize, head: usize, tokens: usize, heads: usize, width: usize) -> Head {
        Head {
            first: row * tokens * heads + head,
            heads,
            tokens,
            width,
        }
    }

    /// The last token stands in for those past the end.
    pub fn index(&self, token: usize) -> usize {
        self.first + min(token, self.tokens - 1) * self.heads
    }
}

/// Fills a tile with `rows` tokens of a head. All units take part, and have as many chunks.
#[cube]
pub(super) fn load<E: Float>(
    tile: &mut [Chunk<E>],
    source: &[Chunk<E>],
    head: &Head,
    first_token: usize,
    #[comptime] rows: usize,
    #[comptime] tiling: Tiling,
) {
    let chunks = comptime![tiling.padded / CHUNK];
    let present = head.width / CHUNK;
    for turn in 0..comptime![rows * chunks / UNITS] {
        let at = turn * UNITS + UNIT_POS as usize;
        let row = at / chunks;
        let chunk = at % chunks;
        let mut value = Vector::new(E::new(0.0f32));
        if chunk < present {
            value = source[head.index(first_token + row) * present + chunk];
        }
        tile[row * comptime![tiling.pitch()] + chunk] = value;
    }
}

/// Writes the warp's results, whose first column is given, to the owned tokens of a head.
#[cube]
pub(super) fn store<E: Float>(
    target: &mut [Pair<E>],
    results: &Array<f32>,
    head: &Head,
    first_token: usize,
    first_column: usize,
    #[comptime] tiling: Tiling,
) {
    #[unroll]
    for pair in 0..comptime![tiling.span / 4] {
        let token = first_token + owned_row(half_of(2 * pair));
        let column = first_column + column_of(2 * pair);
        if token < head.tokens && column < head.width {
            let at = head.index(token) * head.width + column;
            target[at / 2] = pack::<E>(results, 2 * pair);
        }
    }
}

/// A lane has elements of two rows. This says which, 0 or 1, for its `index`th element.
#[cube]
pub(super) fn half_of(#[comptime] index: usize) -> comptime_type!(usize) {
    comptime![index / 2 % 2]
}

/// The lane's first or second row, among the cube's 64.
#[cube]
pub(super) fn owned_row(half: usize) -> usize {
    UNIT_POS as usize / 32 * 16 + half * 8 + lane() / 4
}

#[cube]
pub(super) fn column_of(#[comptime] index: usize) -> usize {
    lane() % 4 * 2 + comptime![index / 4 * 8 + index % 2]
}

#[cube]
pub(super) fn lane() -> usize {
    UNIT_POS as usize % 32
}

/// The sum over the four lanes that share a row, with the same bits in each.
#[cube]
pub(super) fn row_sum(value: f32) -> f32 {
    let two = value + plane_shuffle_xor(value, 1);
    two + plane_shuffle_xor(two, 2)
}

#[cube]
pub(super) fn row_max(value: f32) -> f32 {
    let two = max(value, plane_shuffle_xor(value, 1));
    max(two, plane_shuffle_xor(two, 2))
}

#[cube]
pub(super) fn filled(value: f32, #[comptime] len: usize) -> Array<f32> {
    let mut values = Array::<f32>::new(len);
    #[unroll]
    for index in 0..len {
        values[index] = value;
    }
    values
}

/// `owned × otherᵀ`: the warp's rows, with a column for each row of the block.
#[cube]
pub(super) fn dots<E: Float>(
    owned: &[Chunk<E>],
    other: &[Chunk<E>],
    #[comptime] tiling: Tiling,
) -> Array<f32> {
    let mut dots = filled(0.0f32, comptime![tiling.block / 2]);
    let pitch = comptime![tiling.pitch()];
    let owned_start = (UNIT_POS as usize / 32 * 16 + lane() % 16) * pitch + lane() / 16;
    let other_start = (lane() / 16 * 8 + lane() % 8) * pitch + lane() / 8 % 2;
    for step in 0..comptime![tiling.padded / 16] {
        let lhs = load_square::<E>(owned, owned_start + 2 * step, false);
        #[unroll]
        for square in 0..comptime![tiling.block / 16] {
            let rhs = load_square::<E>(other, other_start + 16 * square * pitch + 2 * step, false);
            multiply_add::<E>(&mut dots, 8 * square, &lhs, &rhs);
        }
    }
    dots
}

/// `results += weights × other`, for the span of `other` from `first_column`. The weights are shaped
/// like [`dots`], and are rounded to `E`.
#[cube]
pub(super) fn add_weighted<E: Float>(
    results: &mut Array<f32>,
    weights: &Array<f32>,
    other: &[Chunk<E>],
    first_column: usize,
    #[comptime] tiling: Tiling,
) {
    let pitch = comptime![tiling.pitch()];
    let start = lane() % 16 * pitch + lane() / 16 + first_column / CHUNK;
    #[unroll]
    for step in 0..comptime![tiling.block / 16] {
        let mut lhs = Array::<Pair<E>>::new(4usize);
        #[unroll]
        for register in 0..4usize {
            lhs[register] = pack::<E>(weights, 8 * step + 2 * register);
        }
        #[unroll]
        for square in 0..comptime![tiling.span / 16] {
            let rhs = load_square::<E>(other, start + 16 * step * pitch + 2 * square, true);
            multiply_add::<E>(results, 8 * square, &lhs, &rhs);
        }
    }
}

#[cube]
fn pack<E: Float>(values: &Array<f32>, index: usize) -> Pair<E> {
    let mut pair = Pair::<f32>::empty();
    pair.insert(0usize, values[index]);
    pair.insert(1usize, values[index + 1]);
    Vector::cast_from(pair)
}

/// Loads 16 × 16 elements as four matrices of 8 × 8. Each lane names one row of one of them.
#[cube]
fn load_square<E: Float>(
    tile: &[Chunk<E>],
    at: usize,
    #[comptime] transpose: bool,
) -> Array<Pair<E>> {
    let mma = MmaDefinition::<E, E, f32>::new(16usize, 8usize, 16usize);
    mma.load_matrix::<Chunk<E>, Const<2>>(&tile[at..at + 1], MatrixIdent::A, 4usize, transpose)
}

/// Adds the product of two squares to the eight elements of `sums` from `first`.
#[cube]
fn multiply_add<E: Float>(
    sums: &mut Array<f32>,
    first: usize,
    lhs: &Array<Pair<E>>,
    rhs: &Array<Pair<E>>,
) {
    let mma = MmaDefinition::<E, E, f32>::new(16usize, 8usize, 16usize);
    #[unroll]
    for side in 0..2usize {
        let mut columns = Array::<Pair<E>>::new(2usize);
        let mut before = Array::<Pair<f32>>::new(2usize);
        #[unroll]
        for register in 0..2usize {
            columns[register] = rhs[2 * side + register];
            before[register] = pack::<f32>(&*sums, first + 4 * side + 2 * register);
        }
        let after = mma.execute(lhs, &columns, &before);
        #[unroll]
        for register in 0..2usize {
            let at = first + 4 * side + 2 * register;
            sums[at] = after[register].extract(0usize);
            sums[at + 1] = after[register].extract(1usize);
        }
    }
}
