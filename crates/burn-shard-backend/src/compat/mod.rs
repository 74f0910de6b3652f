//! Workarounds for faults of Burn. Each says in which version it was seen, and what ends it.

mod decomposed;
mod half_sums;
mod int_dtypes;
mod ops;

pub(crate) use decomposed::{Decomposed, Sink};
pub(crate) use half_sums::{adds_in_its_own_dtype, is_half_convolution};
pub(crate) use int_dtypes::as_declared;
pub(crate) use ops::repaired;
