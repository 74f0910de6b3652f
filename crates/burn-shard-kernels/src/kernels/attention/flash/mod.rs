//! Attention on tensor cores that never writes its scores to memory, after Dao's
//! FlashAttention-2 (2023), but with no atomic sum.
//!
//! The kernels use `wgmma` on Hopper, and `mma.sync` elsewhere. The scores stay in registers, and the
//! next block is copied to shared memory while the current one is multiplied. Blocks that are outside
//! the bounds of their queries are skipped. A mask and a bias are read where they lie.
//!
//! The backward pass starts from the saved output and each query's log-sum-exp. One kernel computes the
//! queries' gradient, and another the keys' and the values'. That makes it deterministic, at the price of
//! seven products instead of five.

mod check;
mod kernels;
mod products;
#[cfg(test)]
mod tests;
mod tiles;
mod variant;
mod warp;
mod warpgroup;

use burn_backend::{DType, FloatDType, IntDType, Shape, TensorMetadata, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, CubeDevice, kernel::into_contiguous, tensor::CubeTensor};
use cubecl::prelude::*;

use super::{
    Extras, FusedAttention, FusedAttentionBackward, Heads,
    blocked::sum_as_bias,
    scoring::{Scoring, Table},
};
use crate::{
    cube::launch::{buffer, element, empty, empty_like},
    floats::{cast, join, narrow},
};
use kernels::{ProblemLaunch, flash_forward, flash_key_gradients, flash_query_gradient};
use tiles::{Cores, PACKET, Tiling};
pub(crate) use variant::Variant;
use variant::address_type;

impl Cores {
    /// Returns the fastest tensor cores that the device has.
    fn of(device: &CubeDevice) -> Self {
        match device.client().properties().identity.fingerprint.as_str() {
            "ptx_sm90" => Self::Warpgroup,
            _ => Self::Warp,
        }
    }

    /// Rounds a head's width up to one that the kernels are compiled for, if there is one.
    fn padded(self, width: usize) -> Option<usize> {
        let widths: &[usize] = match self {
            Self::Warp => &[64, 96, 128, 256],
            Self::Warpgroup => &[64, 128, 256],
        };
        widths.iter().copied().find(|padded| *padded >= width)
    }

    /// The tilings of the forward pass, of the queries' gradient and of the keys'. A lane has 255
    /// registers. A cube has 227 KiB of shared memory on Hopper, and 99 on the least of the others.
    /// ptxas also spills a few registers where that would fit one more cube, so try a change with
    /// `tests/simulator/nvrtc.py`.
    fn tilings(self, width: usize, call: &FusedAttention) -> [Tiling; 3] {
        let padded = self.padded(width).expect("callers ask `takes`");
        // The warps, their strips, and the block.
        let [forward, queries, keys] = match (self, padded) {
            (Self::Warp, 64) => [[4, 2, 64], [4, 1, 64], [4, 1, 64]],
            (Self::Warp, 96 | 128) => [[4, 1, 64], [4, 1, 32], [4, 1, 32]],
            (Self::Warp, _) => [[4, 1, 16], [3, 1, 16], [3, 1, 16]],
            (Self::Warpgroup, 64) => [[4, 1, 64], [4, 1, 64], [4, 1, 64]],
            (Self::Warpgroup, 128) => [[4, 1, 64], [4, 1, 64], [8, 1, 64]],
            (Self::Warpgroup, _) => [[4, 1, 32], [8, 1, 32], [8, 1, 32]],
        };
        // Reading a mask, a bias and seeds takes registers for each score.
        let halved = |[warps, strips, block]: [usize; 3]| [warps, strips, (block / 2).max(16)];
        let [forward, queries, keys] = match (call.adjusts_scores(), self, padded) {
            (false, ..) => [forward, queries, keys],
            (true, Self::Warp, 64) => [halved(forward), [4, 1, 48], keys],
            (true, ..) => [forward, queries, keys].map(halved),
        };
        let tiling = |[warps, strips, block]: [usize; 3], span| Tiling {
            cores: self,
            padded,
            span,
            block,
            warps,
            strips,
        };
        // The last kernel has two results, so it takes a wide head in two parts.
        [
            tiling(forward, padded),
            tiling(queries, padded),
            tiling(keys, padded.min(128)),
        ]
    }
}

/// Whether these kernels run causal attention with no other option, for heads of this dtype and width.
pub(crate) fn serves(device: &CubeDevice, dtype: DType, width: usize) -> bool {
    Variant::causal(device, dtype, width).is_some_and(|variant| variant.passes(device))
}

/// Whether these kernels run this call.
pub(crate) fn takes(call: &FusedAttention, inputs: &[CubeTensor]) -> bool {
    Variant::of_forward(call, inputs).is_some_and(|variant| variant.passes(&inputs[0].device))
}

/// Whether these kernels run this backward pass. It needs the log-sum-exps of their own forward pass.
pub(crate) fn takes_backward(call: &FusedAttentionBackward, inputs: &[CubeTensor]) -> bool {
    takes(&call.forward, inputs)
        && Variant::of(call, inputs).is_some_and(|variant| variant.passes(&inputs[0].device))
}

/// Runs [`FusedAttention`].
pub(crate) fn attention(call: FusedAttention, inputs: Vec<CubeTensor>) -> [CubeTensor; 2] {
    let address = address_type(&inputs, false);
    forward(Cores::of(&inputs[0].device), address, call, inputs)
}

/// Runs [`FusedAttentionBackward`].
pub(crate) fn attention_backward(
    call: FusedAttentionBackward,
    inputs: Vec<CubeTensor>,
) -> Vec<CubeTensor> {
    let address = address_type(&inputs, call.wants_bias);
    backward(Cores::of(&inputs[0].device), address, call, inputs)
}

fn forward(
    cores: Cores,
    address: AddressType,
    call: FusedAttention,
    inputs: Vec<CubeTensor>,
) -> [CubeTensor; 2] {
    let width = inputs[0].shape()[3];
    let (inputs, extras) = call.unpack(inputs);
    let extras = extras.map(Table::prepare);
    let bounds = bounds(&extras);
    let [q, k, v] = inputs.map(in_packets);
    let log_sums = empty(&q, call.shape_of_log_sums(&q.shape()), DType::F32);
    let heads = Heads::of(&q, &k);
    let y = empty_like(&q);
    let [tiling, ..] = cores.tilings(width, &call);
    flash_forward::launch(
        &q.client,
        cubes(heads.rows * heads.query_heads(), heads.queries, tiling),
        CubeDim::new_1d(tiling.units() as u32),
        address,
        buffer(&q),
        buffer(&k),
        buffer(&v),
        buffer(bounds.as_ref().unwrap_or(&q)),
        buffer(&y),
        buffer(&log_sums),
        problem(heads, call),
        scoring(call, &extras),
        tiling,
        element(&q),
    );
    [narrow::<CubeBackend>(&y, 3, 0..width), log_sums]
}

fn backward(
    cores: Cores,
    address: AddressType,
    backward: FusedAttentionBackward,
    inputs: Vec<CubeTensor>,
) -> Vec<CubeTensor> {
    let call = backward.forward;
    let width = inputs[0].shape()[3];
    let ([q, k, v, y, log_sums, dy], extras) = call.unpack(inputs);
    let bias = extras.bias.clone().filter(|_| backward.wants_bias);
    let extras = extras.map(Table::prepare);
    let log_sums = into_contiguous(log_sums);
    let bounds = bounds(&extras);
    let [q, k, v, y, dy] = [q, k, v, y, dy].map(in_packets);
    let heads = Heads::of(&q, &k);
    let [dq, dk, dv] = [&q, &k, &v].map(empty_like);
    let dscores = backward
        .wants_bias
        .then(|| zeros_for_scores(heads, &q.device));
    let query_heads = heads.rows * heads.query_heads();
    let statistics = Shape::new([call.terms() * query_heads, heads.queries, 2]);
    let statistics = empty(&q, statistics, DType::F32);
    let [_, for_queries, for_keys] = cores.tilings(width, &call);
    flash_query_gradient::launch(
        &q.client,
        cubes(query_heads, heads.queries, for_queries),
        CubeDim::new_1d(for_queries.units() as u32),
        address,
        buffer(&q),
        buffer(&k),
        buffer(&v),
        buffer(&y),
        buffer(&log_sums),
        buffer(&dy),
        buffer(bounds.as_ref().unwrap_or(&q)),
        buffer(&dq),
        dscores.as_ref().map(buffer).into(),
        buffer(&statistics),
        problem(heads, call),
        scoring(call, &extras),
        for_queries,
        element(&q),
    );
    flash_key_gradients::launch(
        &q.client,
        cubes(heads.rows * heads.groups, heads.keys, for_keys),
        CubeDim::new_1d(for_keys.units() as u32),
        address,
        buffer(&q),
        buffer(&k),
        buffer(&v),
        buffer(&dy),
        buffer(bounds.as_ref().unwrap_or(&q)),
        buffer(&statistics),
        buffer(&dk),
        buffer(&dv),
        problem(heads, call),
        scoring(call, &extras),
        for_keys,
        element(&q),
    );
    let dbias = dscores.zip(bias).map(|(dscores, bias)| {
        let sum = sum_as_bias::<CubeBackend>(dscores, &bias.shape());
        cast::<CubeBackend>(sum, bias.dtype)
    });
    let grads = [dq, dk, dv].map(|grad| narrow::<CubeBackend>(&grad, 3, 0..width));
    grads.into_iter().chain(dbias).collect()
}

/// The starts and the ends, as these kernels take them.
fn bounds(extras: &Extras<CubeTensor>) -> Option<CubeTensor> {
    let mut sides = vec![extras.starts.clone()?];
    sides.extend(extras.ends.clone());
    let bounds = join::<CubeBackend>(sides, 0);
    Some(into_contiguous(CubeBackend::float_into_int(
        bounds,
        IntDType::U32,
    )))
}

/// Returns `[rows, queries, heads, keys]`, without padding.
fn zeros_for_scores(heads: Heads, device: &CubeDevice) -> CubeTensor {
    let shape = Shape::new([heads.rows, heads.queries, heads.query_heads(), heads.keys]);
    let flat = CubeBackend::float_zeros([shape.num_elements()].into(), device, FloatDType::F32);
    CubeBackend::float_reshape(flat, shape)
}

/// Returns the tensor dense, with each head padded with zeros to whole 128-bit loads.
fn in_packets(tensor: CubeTensor) -> CubeTensor {
    let mut shape = tensor.shape();
    shape[3] = shape[3].next_multiple_of(PACKET) - shape[3];
    if shape[3] == 0 {
        return into_contiguous(tensor);
    }
    let zeros = CubeBackend::float_zeros(shape, &tensor.device, tensor.dtype.into());
    into_contiguous(CubeBackend::float_cat(vec![tensor, zeros], 3))
}

fn cubes(heads: usize, tokens: usize, tiling: Tiling) -> CubeCount {
    let cubes = heads * tiling.spans() * tokens.div_ceil(tiling.owned());
    CubeCount::Static(cubes as u32, 1, 1)
}

fn problem(heads: Heads, call: FusedAttention) -> ProblemLaunch {
    ProblemLaunch::new(
        heads.rows,
        heads.queries,
        heads.keys,
        heads.query_heads(),
        heads.group,
        call.offset,
        heads.width,
        call.reach.is_some().into(),
        call.scale as f32,
        call.is_causal,
    )
}

fn scoring(call: FusedAttention, extras: &Extras<CubeTensor>) -> ComptimeOptionArgs<Scoring> {
    let scoring = || Scoring::argument(&call, extras);
    call.adjusts_scores().then(scoring).into()
}
