//! Products by `wgmma`, which only Hopper has.
//!
//! Four warps multiply their strips together, one each. The tensor cores read the tiles straight from
//! shared memory, and work on while the warps do, so results may be touched only after [`finish`].
//!
//! ptxas lets the steps of a product overlap only if they name the same registers, and `gpu_asm!` has
//! no operand that is both read and written. So a product is one piece of assembly, which names the
//! elements of its operands by their numbers. `gpu_asm!` wants every operand named, hence the comments.

use std::ops::Range;

use cubecl::{
    ir::{ElemType, FloatKind},
    prelude::*,
};

use super::tiles::{PACKET, PANEL, Packet, Tiling, square, zeros};

/// The upper half of every descriptor: swizzled rows of 128 bytes, in groups of 64 packets.
const LAYOUT: u64 = 1 << 62 | 64 << 32;

#[cube]
pub(super) fn dots<E: Float>(
    owned: &[Packet<E>],
    other: &[Packet<E>],
    slot: usize,
    #[comptime] tiling: Tiling,
) -> Array<f32> {
    let steps = comptime![tiling.padded / 16];
    let size!(Sums) = comptime![tiling.block / 2];
    let size!(Descriptors) = comptime![2 * steps];
    // The shuffle shows the compiler that all lanes of a warp have one value.
    let first_row = plane_shuffle(UNIT_POS as usize / 128, 0) * 64;
    let lhs = address::<E>(owned) + first_row * PANEL;
    let rhs = address::<E>(other) + slot * comptime![tiling.pitch()];
    let mut operands = Vector::<u64, Descriptors>::empty();
    #[unroll]
    for step in 0..steps {
        let panel = comptime![2 * step / PANEL];
        let packet = comptime![2 * step % PANEL];
        let in_lhs = comptime![panel * tiling.owned() * PANEL + packet];
        let in_rhs = comptime![panel * tiling.block * PANEL + packet];
        operands.insert(step, descriptor(lhs + in_lhs, 1usize));
        operands.insert(steps + step, descriptor(rhs + in_rhs, 1usize));
    }
    let mut dots = zeros(tiling.block, tiling);
    unpack(&mut dots, multiply_tiles::<E, Sums, Descriptors>(&operands));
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
    let steps = comptime![tiling.block / 16];
    let size!(Sums) = comptime![tiling.span / 2];
    let size!(Squares) = comptime![4 * steps];
    let size!(Steps) = steps;
    let start = address::<E>(other)
        + slot * comptime![tiling.pitch()]
        + first_column / PACKET * tiling.block;
    let mut lhs = Vector::<u32, Squares>::empty();
    let mut rhs = Vector::<u64, Steps>::empty();
    #[unroll]
    for step in 0..steps {
        let pairs = square::<E>(weights, 0usize, step, tiling);
        #[unroll]
        for register in 0..4usize {
            lhs.insert(4 * step + register, u32::reinterpret(pairs[register]));
        }
        let rows = comptime![16 * step * PANEL];
        let panel = comptime![tiling.block * PANEL];
        rhs.insert(step, descriptor(start + rows, panel));
    }
    let mut sums = Vector::<f32, Sums>::empty();
    #[unroll]
    for register in 0..Sums::value() {
        sums.insert(register, results[register]);
    }
    let sums = multiply_squares::<E, Sums, Squares, Steps>(&sums, &lhs, &rhs);
    unpack(results, sums);
}

#[cube]
pub(super) fn finish(
    product: &mut Array<f32>,
    #[comptime] columns: usize,
    #[comptime] later: usize,
) {
    gpu_asm!("wgmma.wait_group.sync.aligned {later};", later = const later);
    // The compiler keeps assembly in order, so it then moves no use of a result above the wait.
    #[unroll]
    for register in 0..comptime![columns / 2] {
        let same: f32;
        gpu_asm!("mov.b32 {}, {};", out(_) same, in(_) product[register], options(nomem));
        product[register] = same;
    }
}

/// Where a tile starts in shared memory, in packets.
#[cube]
fn address<E: Float>(tile: &[Packet<E>]) -> usize {
    let bytes: u64;
    gpu_asm!(
        "cvta.to.shared.u64 {bytes}, {tile};",
        tile = mem_in(_) tile.as_ptr(), bytes = out(_) bytes, options(explicit_mem),
    );
    bytes as usize / 16
}

/// Describes the operand that starts at packet `start`, with `panel` packets from one panel to the next.
#[cube]
fn descriptor(start: usize, #[comptime] panel: usize) -> u64 {
    u64::cast_from(start as u32 + comptime![(panel as u32) << 16]) | LAYOUT
}

#[cube]
fn unpack<N: Size>(matrix: &mut Array<f32>, values: Vector<f32, N>) {
    #[unroll]
    for register in 0..N::value() {
        matrix[register] = values.extract(register);
    }
}

/// `lhs × rhsᵀ`, from the descriptors of each step of the one, and then of the other.
#[cube]
fn multiply_tiles<E: Float, N: Size, D: Size>(operands: &Vector<u64, D>) -> Vector<f32, N> {
    let element = elem_type_of::<E>();
    let sums = N::value();
    let descriptors = D::value();
    let after: Vector<f32, N>;
    gpu_asm!(
        "/* {} {} */ {}",
        out(_) after, in(_) *operands, const tiles_code(element, sums, descriptors / 2),
    );
    after
}

/// `before + lhs × rhs`, with a square of `lhs` and a descriptor of `rhs` for each step.
#[cube]
fn multiply_squares<E: Float, N: Size, Q: Size, S: Size>(
    before: &Vector<f32, N>,
    lhs: &Vector<u32, Q>,
    rhs: &Vector<u64, S>,
) -> Vector<f32, N> {
    let element = elem_type_of::<E>();
    let sums = N::value();
    let steps = S::value();
    let after: Vector<f32, N>;
    gpu_asm!(
        "/* {} {} {} {} */ {}",
        out(_) after, in(_) *before, in(_) *lhs, in(_) *rhs, const squares_code(element, sums, steps),
    );
    after
}

fn tiles_code(element: ElemType, sums: usize, steps: usize) -> String {
    let operands = |step| {
        let adds = u8::from(step > 0);
        format!(
            "%{}, %{}, {adds}, 1, 1, 0, 0",
            sums + step,
            sums + steps + step
        )
    };
    product_code(element, sums, (0..steps).map(operands))
}

fn squares_code(element: ElemType, sums: usize, steps: usize) -> String {
    let moves = (0..sums).map(|to| format!("mov.b32 %{to}, %{}; ", sums + to));
    let operands = |step| {
        let square = 2 * sums + 4 * step;
        let descriptor = 2 * sums + 4 * steps + step;
        format!("{}, %{descriptor}, 1, 1, 1, 1", vector(square..square + 4))
    };
    moves.collect::<String>() + &product_code(element, sums, (0..steps).map(operands))
}

/// Returns the PTX of a product. `steps` has each instruction's operands that follow its results.
fn product_code(element: ElemType, sums: usize, steps: impl Iterator<Item = String>) -> String {
    let dtype = match element {
        ElemType::Float(FloatKind::BF16) => "bf16",
        _ => "f16",
    };
    let instruction = format!(
        "wgmma.mma_async.sync.aligned.m64n{}k16.f32.{dtype}.{dtype}",
        2 * sums
    );
    let steps = steps.map(|operands| format!("{instruction} {}, {operands}; ", vector(0..sums)));
    let steps: String = steps.collect();
    format!("wgmma.fence.sync.aligned; {steps}wgmma.commit_group.sync.aligned;")
}

fn vector(registers: Range<usize>) -> String {
    let registers: Vec<_> = registers.map(|number| format!("%{number}")).collect();
    format!("{{{}}}", registers.join(", "))
}
