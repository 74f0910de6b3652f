//! Random masks, drawn on the device.

use burn_backend::{DType, Shape};
use burn_cubecl::{CubeDevice, ops::numeric::empty_device_contiguous_dtype, tensor::CubeTensor};
use cubecl::prelude::*;

use super::launch::{Grid, buffer, element, launch, vector_size};
use crate::{Mask, random::STEP};

/// As [`crate::split_mix`].
#[cube]
fn split_mix(seed: u64, index: u64) -> u64 {
    let state = seed + index * STEP;
    let state = (state ^ (state >> 30)) * 0xbf58_476d_1ce4_e5b9u64;
    let state = (state ^ (state >> 27)) * 0x94d0_49bb_1331_11ebu64;
    state ^ (state >> 31)
}

#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
fn mask_kernel<E: Float, N: Size>(
    mask: &mut [Vector<E, N>],
    vectors: usize,
    run: usize,
    stride: u64,
    start: u64,
    key: u64,
    threshold: u64,
    #[define(E)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < vectors {
        let mut ones = Vector::<f32, N>::new(0.0f32);
        // A run is whole vectors.
        let local = ABSOLUTE_POS * ones.vector_size();
        let first = start + (local / run) as u64 * stride + (local % run) as u64;
        #[unroll]
        for lane in 0..ones.vector_size() {
            let bits = split_mix(split_mix(key, first + lane as u64), 1u64);
            ones.insert(lane, f32::cast_from((bits >> 11) < threshold));
        }
        mask[ABSOLUTE_POS] = Vector::cast_from(ones);
    }
}

pub(crate) fn draw(mask: &Mask, shape: Shape, dtype: DType, device: &CubeDevice) -> CubeTensor {
    let len = shape.num_elements();
    let ones = empty_device_contiguous_dtype(device.client(), device.clone(), shape, dtype);
    let size = vector_size(&ones, mask.run);
    launch!(
        mask_kernel,
        Grid::units(&ones, len / size, size),
        buffer(&ones),
        len / size,
        mask.run,
        mask.stride as u64,
        mask.start as u64,
        mask.key,
        // The same test as `unit < chance`, for a unit of 53 bits.
        (mask.chance * (1u64 << 53) as f64).ceil() as u64,
        element(&ones),
    );
    ones
}
