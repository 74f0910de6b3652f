//! AVX2, AVX-512, and AVX-512's products of `bf16`.
#![allow(unsafe_code, reason = "the instructions are chosen at run time")]

use std::{arch::x86_64::*, mem::transmute};

use crate::{
    blocks::{self, Scratch},
    portion::Portion,
    tile::{Simd, Word},
};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

/// With `PAIRS` it multiplies `bf16`, of which it takes subnormal values for zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512<const PAIRS: bool>(Avx2);

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(Self(()))
    }

    pub fn multiply(self, portion: Portion<'_>, scratch: &mut Scratch) {
        #[target_feature(enable = "avx2,fma")]
        fn compiled(simd: Avx2, portion: Portion<'_>, scratch: &mut Scratch) {
            blocks::multiply(simd, portion, scratch);
        }
        // SAFETY: here and below, `self` was detected.
        unsafe { compiled(self, portion, scratch) }
    }
}

impl Avx512<false> {
    pub fn detect() -> Option<Self> {
        let avx2 = Avx2::detect()?;
        is_x86_feature_detected!("avx512f").then_some(Self(avx2))
    }

    pub fn multiply(self, portion: Portion<'_>, scratch: &mut Scratch) {
        #[target_feature(enable = "avx512f")]
        fn compiled(simd: Avx512<false>, portion: Portion<'_>, scratch: &mut Scratch) {
            blocks::multiply(simd, portion, scratch);
        }
        unsafe { compiled(self, portion, scratch) }
    }
}

impl Avx512<true> {
    pub fn detect() -> Option<Self> {
        let Avx512(avx2) = Avx512::<false>::detect()?;
        is_x86_feature_detected!("avx512bf16").then_some(Self(avx2))
    }

    /// It about doubles the rate of AMD's cores. Intel's take twice as long over a product of pairs as
    /// over one of `f32`, going by LLVM's model of Sapphire Rapids, so widening is no slower there.
    pub fn is_fast(self) -> bool {
        __cpuid(0).ebx.to_le_bytes() == *b"Auth"
    }

    pub fn multiply(self, portion: Portion<'_>, scratch: &mut Scratch) {
        #[target_feature(enable = "avx512f,avx512bf16")]
        fn compiled(simd: Avx512<true>, portion: Portion<'_>, scratch: &mut Scratch) {
            blocks::multiply(simd, portion, scratch);
        }
        unsafe { compiled(self, portion, scratch) }
    }
}

impl Simd for Avx2 {
    type Vector = __m256;

    const LANES: usize = 8;
    const ROWS: usize = 6;

    #[inline(always)]
    fn splat(self, word: Word) -> __m256 {
        unsafe { _mm256_set1_ps(f32::from_bits(word)) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 {
        unsafe { _mm256_fmadd_ps(a, b, c) }
    }

    /// Swaps two quarters, and then transposes each quarter by interleaving its rows twice.
    #[inline(always)]
    fn transpose(self, rows: [[Word; 8]; 8]) -> [[Word; 8]; 8] {
        unsafe {
            let mut rows = transmute::<[[Word; 8]; 8], [__m256; 8]>(rows);
            for row in 0..4 {
                let upper = rows[row];
                let lower = rows[row + 4];
                rows[row] = _mm256_permute2f128_ps::<0x20>(upper, lower);
                rows[row + 4] = _mm256_permute2f128_ps::<0x31>(upper, lower);
            }
            for _ in 0..2 {
                let before = rows;
                for (to, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
                    rows[to] = _mm256_unpacklo_ps(before[from], before[from + 2]);
                    rows[to + 1] = _mm256_unpackhi_ps(before[from], before[from + 2]);
                }
            }
            transmute::<[__m256; 8], [[Word; 8]; 8]>(rows)
        }
    }

    #[inline(always)]
    fn prefetch<T>(self, address: *const T) {
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}

impl<const PAIRS: bool> Simd for Avx512<PAIRS> {
    type Vector = __m512;

    const LANES: usize = 16;
    const ROWS: usize = 12;
    const PAIRS: bool = PAIRS;

    #[inline(always)]
    fn splat(self, word: Word) -> __m512 {
        unsafe { _mm512_set1_ps(f32::from_bits(word)) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn add_products(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        if !PAIRS {
            return self.mul_add(a, b, sum);
        }
        unsafe {
            let [a, b] = transmute::<[__m512; 2], [__m512bh; 2]>([a, b]);
            _mm512_dpbf16_ps(sum, a, b)
        }
    }

    #[inline(always)]
    fn transpose(self, rows: [[Word; 8]; 8]) -> [[Word; 8]; 8] {
        self.0.transpose(rows)
    }

    #[inline(always)]
    fn prefetch<T>(self, address: *const T) {
        self.0.prefetch(address);
    }
}
