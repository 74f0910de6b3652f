//! Causal attention on tensor cores that never writes its scores to memory, after Dao's
//! FlashAttention-2 (2023), but with no atomic sum.

mod kernels;
#[cfg(test)]
mod tests;
mod tiles;

use burn_backend::{
    DType, IntDType, Shape, TensorMetadata, cubecl::dtype_to_storage_type, ops::FloatTensorOps,
};
use burn_cubecl::{CubeBackend, CubeDevice, kernel::into_contiguous, tensor::CubeTensor};
use cubecl::{features::MmaConfig, prelude::*};

use super::guard::{self, FastPath, Host};
use crate::{
    Causal, Kernel,
    blocked::{Heads, narrow},
    cube::launch::{buffer, element, empty, empty_like},
    kernel::fixed,
    reference,
};
use kernels::{ProblemLaunch, flash_forward, flash_key_gradients, flash_query_gradient};
use tiles::{CHUNK, Tiling};

/// The widths that the kernels are compiled for. A head takes the first that holds it.
const WIDTHS: [usize; 4] = [64, 96, 128, 256];

fn padded(width: usize) -> Option<usize> {
    WIDTHS.into_iter().find(|padded| *padded >= width)
}

/// The tilings of the forward pass, of the queries' gradient and of the keys'. A lane has 255
/// registers, and a cube 99 KiB of shared memory on the least of these GPUs. ptxas also spills a few
/// registers where that would fit one more cube, so try a change with `tests/simulator/nvrtc.py`.
fn tilings(width: usize) -> [Tiling; 3] {
    let padded = padded(width).expect("callers ask `takes`");
    // The warps, their strips, and the block.
    let [forward, queries, keys] = match padded {
        64 => [[4, 2, 64], [4, 1, 64], [4, 1, 64]],
        96 | 128 => [[4, 1, 64], [4, 1, 32], [4, 1, 32]],
        _ => [[4, 1, 16], [3, 1, 16], [3, 1, 16]],
    };
    let tiling = |[warps, strips, block]: [usize; 3], span| Tiling {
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

/// Whether these kernels run the attention of these queries.
pub(in crate::cube) fn takes(q: &CubeTensor) -> bool {
    serves(&q.device, q.dtype, q.shape()[3])
}

/// Whether these kernels run heads of this dtype and width on the device. Tensor cores would round
/// `f32`, so it never takes them.
pub(super) fn serves(device: &CubeDevice, dtype: DType, width: usize) -> bool {
    let (CubeDevice::Cuda(_), DType::BF16 | DType::F16, Some(width)) =
        (device, dtype, padded(width))
    else {
        return false;
    };
    let instruction = MmaConfig {
        a_type: dtype_to_storage_type(dtype),
        b_type: dtype_to_storage_type(dtype),
        cd_type: dtype_to_storage_type(DType::F32),
        m: 16,
        n: 8,
        k: 16,
    };
    device.client().features().matmul.mma.contains(&instruction)
        && guard::passes(device, FastPath::Flash { dtype, width }, || {
            check(device, dtype, width)
        })
}

/// A kernel's [first keys](Causal::reach), as these kernels take them.
pub(in crate::cube) fn as_indices(starts: CubeTensor) -> CubeTensor {
    CubeBackend::float_into_int(starts, IntDType::U32)
}

/// `starts` is `[rows, queries]` in `u32`, and has the first key that each query sees. It must not
/// fall along a row, nor lie past the query's own position. Without it, all start at 0.
pub(in crate::cube) fn attention(
    causal: Causal,
    starts: Option<CubeTensor>,
    inputs: [CubeTensor; 3],
) -> CubeTensor {
    let width = inputs[0].shape()[3];
    let starts = starts.map(into_contiguous);
    let [q, k, v] = inputs.map(in_chunks);
    let (heads, y) = (Heads::of(&q, &k), empty_like(&q));
    let [tiling, ..] = tilings(width);
    flash_forward::launch(
        &q.client,
        cubes(
            heads.rows * heads.groups * heads.group,
            heads.queries,
            tiling,
        ),
        CubeDim::new_1d(tiling.units() as u32),
        address_type(&q, &k),
        buffer(&q),
        buffer(&k),
        buffer(&v),
        buffer(starts.as_ref().unwrap_or(&q)),
        buffer(&y),
        problem(heads, causal, starts.is_some()),
        tiling,
        element(&q),
    );
    narrow::<CubeBackend>(&y, 3, 0..width)
}

pub(in crate::cube) fn attention_backward(
    causal: Causal,
    starts: Option<CubeTensor>,
    inputs: [CubeTensor; 4],
) -> [CubeTensor; 3] {
    let width = inputs[0].shape()[3];
    let starts = starts.map(into_contiguous);
    let [q, k, v, dy] = inputs.map(in_chunks);
    let heads = Heads::of(&q, &k);
    let [dq, dk, dv] = [&q, &k, &v].map(empty_like);
    let query_heads = heads.rows * heads.groups * heads.group;
    let statistics = empty(&q, Shape::new([query_heads, heads.queries, 2]), DType::F32);
    let [_, for_queries, for_keys] = tilings(width);
    flash_query_gradient::launch(
        &q.client,
        cubes(query_heads, heads.queries, for_queries),
        CubeDim::new_1d(for_queries.units() as u32),
        address_type(&q, &k),
        buffer(&q),
        buffer(&k),
        buffer(&v),
        buffer(&dy),
        buffer(starts.as_ref().unwrap_or(&q)),
        buffer(&dq),
        buffer(&statistics),
        problem(heads, causal, starts.is_some()),
        for_queries,
        element(&q),
    );
    flash_key_gradients::launch(
        &q.client,
        cubes(heads.rows * heads.groups, heads.keys, for_keys),
        CubeDim::new_1d(for_keys.units() as u32),
        address_type(&q, &k),
        buffer(&q),
        buffer(&k),
        buffer(&v),
        buffer(&dy),
        buffer(starts.as_ref().unwrap_or(&q)),
        buffer(&statistics),
        buffer(&dk),
        buffer(&dv),
        problem(heads, causal, starts.is_some()),
        for_keys,
        element(&q),
    );
    [dq, dk, dv].map(|grad| narrow::<CubeBackend>(&grad, 3, 0..width))
}

/// Dense, and with zeros that fill each head up to whole 128-bit loads.
fn in_chunks(tensor: CubeTensor) -> CubeTensor {
    let mut shape = tensor.shape();
    shape[3] = shape[3].next_multiple_of(CHUNK) - shape[3];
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

fn address_type(q: &CubeTensor, k: &CubeTensor) -> AddressType {
    q.required_address_type().max(k.required_address_type())
}

fn problem(heads: Heads, causal: Causal, has_starts: bool) -> ProblemLaunch {
    ProblemLaunch::new(
        heads.rows,
        heads.queries,
        heads.keys,
        heads.groups * heads.group,
        heads.group,
        causal.offset,
        heads.width,
        has_starts.into(),
        causal.scale as f32,
    )
}

/// Both passes, with grouped heads, and more tokens than a cube owns.
fn check(device: &CubeDevice, dtype: DType, width: usize) -> Result<(), String> {
    let causal = Causal {
        scale: 4.0 / (width as f64).sqrt(),
        offset: 3,
        reach: None,
    };
    let (queries, keys) = ([1, 134, 2, width], [1, 137, 1, width]);
    let shapes = [queries, keys, keys, queries].into_iter().zip(0..);
    let (inputs, on_host): (Vec<_>, Vec<_>) = shapes
        .map(|(shape, seed)| guard::input(device, &shape, dtype, seed))
        .unzip();
    let mut want = reference::run::<Host>(&Kernel::Attention(causal), on_host[..3].to_vec());
    want.extend(reference::run::<Host>(
        &Kernel::AttentionBackward(causal),
        on_host,
    ));

    let mut got = vec![attention(causal, None, fixed(inputs[..3].to_vec()))];
    got.extend(attention_backward(causal, None, fixed(inputs)));
    (got.into_iter().zip(want)).try_for_each(|(got, want)| guard::compare(got, want))
}
