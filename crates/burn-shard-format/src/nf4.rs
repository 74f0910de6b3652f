//! 4-bit NormalFloat (Dettmers et al., 2023), without double quantization.
//!
//! Values are cut into blocks of 64. A block is stored as 32 bytes of codes, with the earlier of two in
//! the high half of its byte, and then its largest magnitude as a little-endian `f32`. A value is that
//! magnitude times the level that its code names.

use std::array;

use rayon::prelude::*;

/// The values in a block. The last block is filled up with zeros.
pub const BLOCK: usize = 64;
/// The 32-bit words that a block is stored in.
pub const WORDS: usize = BLOCK_BYTES / 4;

const CODE_BYTES: usize = BLOCK / 2;
const BLOCK_BYTES: usize = CODE_BYTES + 4;
/// The fewest blocks that are worth a task of their own.
const TASK_BLOCKS: usize = 512;

/// Quantiles of a normal distribution, scaled to reach from -1 to 1, with an exact zero.
pub const LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// The two levels of each byte of codes.
static PAIRS: [[f32; 2]; 256] = {
    let mut pairs = [[0.0; 2]; 256];
    let mut byte = 0;
    while byte < pairs.len() {
        pairs[byte] = [LEVELS[byte >> 4], LEVELS[byte & 15]];
        byte += 1;
    }
    pairs
};

/// The shape of the words that hold this many values.
pub fn packed_shape(values: usize) -> [usize; 2] {
    [values.div_ceil(BLOCK), WORDS]
}

/// Gives each value the nearest level. A NaN or an infinity leaves no value of its block finite.
pub fn quantize(values: &[f32]) -> Vec<u8> {
    let mut packed = vec![0; values.len().div_ceil(BLOCK) * BLOCK_BYTES];
    let blocks = packed
        .par_chunks_mut(BLOCK_BYTES)
        .zip(values.par_chunks(BLOCK));
    blocks
        .with_min_len(TASK_BLOCKS)
        .for_each(|(packed, values)| quantize_block(values, packed));
    packed
}

fn quantize_block(values: &[f32], packed: &mut [u8]) {
    // Unlike `f32::max`, this keeps a NaN.
    let largest = values.iter().map(|value| value.abs().to_bits()).max();
    let largest = f32::from_bits(largest.unwrap_or(0));
    let mut scaled = [0.0; BLOCK];
    if largest > 0.0 {
        for (scaled, value) in scaled.iter_mut().zip(values) {
            *scaled = value / largest;
        }
    }
    let midpoints: [f32; 15] = array::from_fn(|code| LEVELS[code].midpoint(LEVELS[code + 1]));
    let mut codes = [0u32; BLOCK];
    for midpoint in midpoints {
        for (code, scaled) in codes.iter_mut().zip(&scaled) {
            *code += u32::from(*scaled > midpoint);
        }
    }
    for (byte, [first, second]) in packed.iter_mut().zip(codes.as_chunks().0) {
        *byte = (first << 4 | second) as u8;
    }
    packed[CODE_BYTES..].copy_from_slice(&largest.to_le_bytes());
}

/// The first `len` values.
pub fn expand(packed: &[u8], len: usize) -> Vec<f32> {
    let expand_block = |block: &[u8; BLOCK_BYTES]| {
        let largest = largest_of(block);
        array::from_fn(|byte| PAIRS[usize::from(block[byte])].map(|level| level * largest))
    };
    let blocks = packed.as_chunks().0.par_iter().with_min_len(TASK_BLOCKS);
    let blocks: Vec<[[f32; 2]; CODE_BYTES]> = blocks.map(expand_block).collect();
    let mut values = blocks.into_flattened().into_flattened();
    values.truncate(len);
    values
}

/// The transpose of a row-major matrix with this many columns, for blocks that run down the columns.
pub fn transposed(values: &[f32], columns: usize) -> Vec<f32> {
    let columns = (0..columns).map(|column| values.iter().skip(column).step_by(columns));
    columns.flatten().copied().collect()
}

/// One of the values.
pub(crate) fn value(packed: &[u8], index: usize) -> f32 {
    let block = &packed.as_chunks().0[index / BLOCK];
    largest_of(block) * PAIRS[usize::from(block[index % BLOCK / 2])][index % 2]
}

fn largest_of(block: &[u8; BLOCK_BYTES]) -> f32 {
    let [.., a, b, c, d] = *block;
    f32::from_le_bytes([a, b, c, d])
}
