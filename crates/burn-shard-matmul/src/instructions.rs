//! The choice of a kernel for this processor.

use std::sync::LazyLock;

use half::bf16;

use crate::{
    Element, Matrix,
    blocks::{self, Scratch},
    portable::Portable,
    portion::Portion,
};
#[cfg(target_arch = "x86_64")]
use crate::{
    matrix::Lines,
    x86::{Avx2, Avx512},
};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Instructions {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512<false>, Avx512<true>),
}

impl Instructions {
    /// All that this processor has, the oldest first.
    pub fn detect() -> Vec<Self> {
        let portable = std::iter::once(Self::Portable);
        #[cfg(target_arch = "x86_64")]
        let portable = {
            let wide = Avx512::<false>::detect();
            let pairs = Avx512::<true>::detect();
            portable
                .chain(Avx2::detect().map(Self::Avx2))
                .chain(wide.map(Self::Avx512))
                .chain(wide.zip(pairs).map(|(a, b)| Self::Avx512Bf16(a, b)))
        };
        portable.collect()
    }

    /// The fastest that gets a small product right.
    pub fn best() -> Self {
        static BEST: LazyLock<Instructions> = LazyLock::new(|| {
            let mut newest_first = Instructions::detect().into_iter().rev();
            let best = newest_first.find(|candidate| candidate.is_fast() && candidate.is_right());
            best.unwrap_or(Instructions::Portable)
        });
        *BEST
    }

    fn is_fast(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(_, pairs) => pairs.is_fast(),
            _ => true,
        }
    }

    fn is_right(self) -> bool {
        let is_right = self.multiplies::<f32>() && self.multiplies::<bf16>();
        if !is_right {
            log::warn!("products with {self:?} are wrong on this processor, so it does without");
        }
        is_right
    }

    /// Small integers, whose sums are exact in any order. The product is one portion, so this never
    /// waits for another thread, which might be waiting for the choice.
    fn multiplies<T: Element>(self) -> bool {
        let rows = 17;
        let inner = 19;
        let columns = 37;
        let value = |index: usize| T::round((index * index % 23) as f32 - 11.0);
        let values: Vec<T> = (0..columns * inner).map(value).collect();
        let lhs = Matrix::dense(&values[..rows * inner], inner);
        let got = lhs.product_with(self, &Matrix::dense(&values, inner).transposed(), 1);
        got.iter().enumerate().all(|(index, got)| {
            let [a, b] = [index / columns, index % columns].map(|i| &values[i * inner..][..inner]);
            *got == a.iter().zip(b).map(|(a, b)| a.widen() * b.widen()).sum()
        })
    }

    pub fn multiply(self, portion: Portion<'_>) {
        Scratch::with(|scratch| match self {
            Self::Portable => blocks::multiply(Portable, portion, scratch),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => simd.multiply(portion, scratch),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(_, pairs) if matches!(portion.lhs.lines, Lines::Bf16(_)) => {
                pairs.multiply(portion, scratch);
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) | Self::Avx512Bf16(simd, _) => simd.multiply(portion, scratch),
        });
    }
}
