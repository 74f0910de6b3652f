//! Cases that call every op. Under any placement of their inputs, a mesh must give the values and the
//! gradients of a plain device of the same backend.

pub mod attention;
pub mod fused;
pub mod harness;
pub mod layers;
pub mod movement;
pub mod pointwise;
pub mod reductions;

use harness::Case;

pub fn cases() -> impl Iterator<Item = &'static Case> {
    [
        attention::CASES,
        fused::CASES,
        pointwise::CASES,
        reductions::CASES,
        movement::CASES,
        layers::CASES,
    ]
    .into_iter()
    .flatten()
}

/// Defines a test with these attributes for each family, which passes its cases to the function `check`.
macro_rules! test_families {
    ($(#[$attribute:meta])* $check:ident) => {
        #[test] $(#[$attribute])* fn attention() { $check($crate::conformance::attention::CASES) }
        #[test] $(#[$attribute])* fn fused() { $check($crate::conformance::fused::CASES) }
        #[test] $(#[$attribute])* fn layers() { $check($crate::conformance::layers::CASES) }
        #[test] $(#[$attribute])* fn movement() { $check($crate::conformance::movement::CASES) }
        #[test] $(#[$attribute])* fn pointwise() { $check($crate::conformance::pointwise::CASES) }
        #[test] $(#[$attribute])* fn reductions() { $check($crate::conformance::reductions::CASES) }
    };
}
pub(crate) use test_families;
