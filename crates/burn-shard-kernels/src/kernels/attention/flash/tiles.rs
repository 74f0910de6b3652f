//! Tiles of heads in shared memory, and matrices in registers.
//!
//! A cube *owns* some rows, a few strips of 16 for each of its warps, and passes over the *other*
//! side's rows a block at a time. The next block is on its way while one is multiplied. A warp's
//! results stay in registers, spread over its lanes as PTX's `mma.m16n8k16` has them: a lane has
//! some rows and some columns, which [`owned_row`] and [`column`] name, and [`at`] finds in its array.

use cubecl::prelude::{barrier::copy_async_checked, *};

/// The elements of a *packet*, which is one 128-bit load.
pub(super) const PACKET: usize = 8;
/// The packets in a row of a [panel](Cores::Warpgroup).
pub(super) const PANEL: usize = 8;

pub(super) type Packet<E> = Vector<E, Const<8>>;
pub(super) type Pair<E> = Vector<E, Const<2>>;

/// The instructions that multiply, which decide how a tile is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Cores {
    /// One row follows another, with an odd packet between them. That puts the eight rows which are read
    /// at once into different banks.
    Warp,
    /// A block is cut into panels of 64 columns. In those, a packet's place in its row is XORed with the
    /// row's number modulo 8, to the same end. Warps come in fours, and have one strip.
    Warpgroup,
}

/// The sizes that a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    pub cores: Cores,
    /// The width of a head in shared memory, where zeros fill it up to whole spans.
    pub padded: usize,
    /// The columns of the result that one cube computes: a multiple of 16.
    pub span: usize,
    /// The other side's rows in a block: a multiple of 16.
    pub block: usize,
    pub warps: usize,
    /// A warp's strips, which share what it reads of a block.
    pub strips: usize,
}

impl Tiling {
    /// The packets that a row of a tile takes.
    pub fn pitch(self) -> usize {
        self.padded / PACKET + usize::from(self.cores == Cores::Warp)
    }

    /// A tile's alignment in shared memory, in bytes.
    fn alignment(self) -> usize {
        match self.cores {
            Cores::Warp => 16,
            Cores::Warpgroup => 1024,
        }
    }

    pub fn spans(self) -> usize {
        self.padded / self.span
    }

    pub fn units(self) -> usize {
        32 * self.warps
    }

    pub fn owned(self) -> usize {
        16 * self.strips * self.warps
    }

    /// The rows of which a lane has elements. It has a quarter of their columns.
    pub fn lane_rows(self) -> usize {
        2 * self.strips
    }
}

#[cube]
pub(super) fn owned_tile<E: Float>(#[comptime] tiling: Tiling) -> Shared<[Packet<E>]> {
    tile::<E>(comptime![tiling.owned()], tiling)
}

/// Room for two blocks, which take turns. A block's *slot* is its first row there.
#[cube]
pub(super) fn other_tile<E: Float>(#[comptime] tiling: Tiling) -> Shared<[Packet<E>]> {
    tile::<E>(comptime![2 * tiling.block], tiling)
}

#[cube]
fn tile<E: Float>(#[comptime] rows: usize, #[comptime] tiling: Tiling) -> Shared<[Packet<E>]> {
    let packets = comptime![rows * tiling.pitch()];
    let alignment = comptime![tiling.alignment()];
    Shared::<[Packet<E>]>::new_aligned_slice(packets, alignment)
}

/// One head's rows in a `[rows, tokens, heads, width]` tensor.
#[derive(CubeType, Clone, Copy)]
pub(super) struct HeadRows {
    /// The index of its first token among all the tensor's heads.
    pub first: usize,
    pub heads: usize,
    pub tokens: usize,
    /// A multiple of [`PACKET`].
    pub width: usize,
}

#[cube]
impl HeadRows {
    pub fn new(row: usize, head: usize, tokens: usize, heads: usize, width: usize) -> HeadRows {
        HeadRows {
            first: row * tokens * heads + head,
            heads,
            tokens,
            width,
        }
    }

    /// Returns a token's index among all the tensor's heads. The last token stands in for later ones.
    pub fn index(&self, token: usize) -> usize {
        self.first + min(token, self.tokens - 1) * self.heads
    }
}

/// Begins to fill a tile, from its row `slot`, with `rows` tokens of a head. All units take part.
#[cube]
pub(super) fn fetch<E: Float>(
    tile: &mut [Packet<E>],
    slot: usize,
    source: &[Packet<E>],
    head: &HeadRows,
    first_token: usize,
    #[comptime] rows: usize,
    #[comptime] tiling: Tiling,
) {
    let packets = comptime![tiling.padded / PACKET];
    let units = comptime![tiling.units()];
    let present = head.width / PACKET;
    for turn in 0..comptime![(rows * packets).div_ceil(units)] {
        // The remainder changes nothing, but shows the compiler that a unit keeps its packet.
        let index = turn * units + UNIT_POS as usize % units;
        let row = index / packets;
        let packet = index % packets;
        let to = slot * comptime![tiling.pitch()] + in_block(row, packet, rows, tiling);
        if row < rows {
            // An empty source gives zeros, and takes no branch.
            let from = head.index(first_token + row) * present + min(packet, present - 1);
            let end = from + usize::cast_from(packet < present);
            copy_async_checked(&source[from..end], &mut tile[to..to + 1], 8u32);
        }
    }
}

/// Where a packet is in a block of so many rows.
#[cube]
fn in_block(
    row: usize,
    packet: usize,
    #[comptime] rows: usize,
    #[comptime] tiling: Tiling,
) -> usize {
    match comptime![tiling.cores] {
        Cores::Warp => row * comptime![tiling.pitch()] + packet,
        Cores::Warpgroup => (packet / PANEL * rows + row) * PANEL + (packet ^ row) % PANEL,
    }
}

/// Waits until all that the cube has fetched is there, and no unit reads an earlier block.
#[cube]
pub(super) fn await_fetches(#[comptime] tiling: Tiling) {
    gpu_asm!("cp.async.wait_all;");
    if comptime![tiling.cores == Cores::Warpgroup] {
        // These tensor cores read shared memory by another way than the units do.
        gpu_asm!("fence.proxy.async.shared::cta;");
    }
    sync_cube();
}

/// Writes the warp's results, whose first column is given, to the owned tokens of a head.
#[cube]
pub(super) fn store<E: Float>(
    target: &mut [Pair<E>],
    results: &Array<f32>,
    head: &HeadRows,
    first_token: usize,
    first_column: usize,
    #[comptime] tiling: Tiling,
) {
    #[unroll]
    for row in 0..comptime![tiling.lane_rows()] {
        let token = first_token + owned_row(row, tiling);
        let start = head.index(token) * head.width;
        #[unroll]
        for pair in 0..comptime![tiling.span / 8] {
            let place = first_column + column(2 * pair);
            if token < head.tokens && place < head.width {
                target[(start + place) / 2] = pack::<E>(results, at(row, 2 * pair, tiling));
            }
        }
    }
}

/// Where a lane keeps the element of its `row`th row and its `column`th column.
#[cube]
pub(super) fn at(
    #[comptime] row: usize,
    #[comptime] column: usize,
    #[comptime] tiling: Tiling,
) -> comptime_type!(usize) {
    comptime![2 * (column / 2 * tiling.lane_rows() + row) + column % 2]
}

/// The lane's `row`th row, among the cube's.
#[cube]
pub(super) fn owned_row(#[comptime] row: usize, #[comptime] tiling: Tiling) -> usize {
    strip_row(comptime![row / 2], tiling) + lane() / 4 + comptime![row % 2 * 8]
}

/// The first row of one of the warp's strips.
#[cube]
pub(super) fn strip_row(#[comptime] strip: usize, #[comptime] tiling: Tiling) -> usize {
    16 * (UNIT_POS as usize / 32 + comptime![strip * tiling.warps])
}

/// The lane's `index`th column, among the warp's.
#[cube]
pub(super) fn column(#[comptime] index: usize) -> usize {
    lane() % 4 * 2 + comptime![index / 2 * 8 + index % 2]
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

/// A number for each of the lane's rows.
#[cube]
pub(super) fn by_row(value: f32, #[comptime] tiling: Tiling) -> Array<f32> {
    filled(value, comptime![tiling.lane_rows()])
}

/// The lane's part of a matrix with the warp's rows.
#[cube]
pub(super) fn zeros(#[comptime] columns: usize, #[comptime] tiling: Tiling) -> Array<f32> {
    filled(0.0f32, comptime![tiling.lane_rows() * columns / 4])
}

#[cube]
fn filled(value: f32, #[comptime] len: usize) -> Array<f32> {
    let mut values = Array::<f32>::new(len);
    #[unroll]
    for index in 0..len {
        values[index] = value;
    }
    values
}

/// The `step`th 16 columns of a strip, rounded, as the left operand of a product.
#[cube]
pub(super) fn square<E: Float>(
    matrix: &Array<f32>,
    #[comptime] strip: usize,
    #[comptime] step: usize,
    #[comptime] tiling: Tiling,
) -> Array<Pair<E>> {
    let mut square = Array::<Pair<E>>::new(4usize);
    #[unroll]
    for register in 0..4usize {
        let row = comptime![2 * strip + register % 2];
        let first = at(row, comptime![4 * step + register / 2 * 2], tiling);
        square[register] = pack::<E>(matrix, first);
    }
    square
}

#[cube]
pub(super) fn pack<E: Float>(values: &Array<f32>, index: usize) -> Pair<E> {
    let mut pair = Pair::<f32>::empty();
    pair.insert(0usize, values[index]);
    pair.insert(1usize, values[index + 1]);
    Vector::cast_from(pair)
}
