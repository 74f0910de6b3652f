use burn_shard_format::nf4::{BLOCK, LEVELS, WORDS};

use super::{Nf4Expansion, Nf4Product};
use crate::cube::{matmul::matmul, prelude::*};

/// The codes in a word.
const CODES: usize = 8;

/// Each unit writes one vector, whose codes are in one word.
#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
fn expand_nf4_kernel<E: Float, N: Size>(
    packed: &[u32],
    weight: &mut [Vector<E, N>],
    vectors: usize,
    #[define(E)] _dtype: ElemType,
) {
    // Each level has a bank of its own here, so the lanes of a warp can all read different ones.
    let mut table = Shared::<[f32]>::new_slice(comptime![LEVELS.len()]);
    if UNIT_POS == 0 {
        #[unroll]
        for code in 0..comptime![LEVELS.len()] {
            table[code] = comptime![LEVELS[code]];
        }
    }
    sync_cube();
    let at = ABSOLUTE_POS;
    if at < vectors {
        let first = at * N::value();
        let block = first / BLOCK * WORDS;
        let word = packed[block + first % BLOCK / CODES];
        let mut levels = Vector::<f32, N>::new(0.0f32);
        #[unroll]
        for lane in 0..N::value() {
            // The earlier code of a byte is in its high half.
            let place = ((first + lane) % CODES) as u32 ^ 1;
            levels.insert(lane, table[((word >> (4 * place)) & 15) as usize]);
        }
        let largest = f32::reinterpret(packed[block + WORDS - 1]);
        weight[at] = Vector::cast_from(levels * Vector::new(largest));
    }
}

impl OnCube for Nf4Expansion {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [words] = fixed(inputs);
        vec![expand(words, self.len, DType::F32)]
    }
}

impl OnCube for Nf4Product {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [x, words] = fixed(inputs);
        let dtype = x.dtype;
        let weight = expand(words, self.shape[0] * self.shape[1], dtype);
        let weight = CubeBackend::float_reshape(weight, Shape::new(self.shape));
        vec![matmul(x, self.operand::<CubeBackend>(weight), dtype)]
    }
}

/// Returns the weight as a vector, since CUDA would pad the rows of a matrix.
fn expand(words: CubeTensor, len: usize, dtype: DType) -> CubeTensor {
    let packed = &into_contiguous(words);
    let weight = empty(packed, Shape::new([len]), dtype);
    let size = vector_size(&weight, CODES.min(1 << len.trailing_zeros()));
    launch!(
        expand_nf4_kernel,
        Grid::units(&weight, len / size, size),
        buffer(packed),
        buffer(&weight),
        len / size,
        element(&weight)
    );
    weight
}
