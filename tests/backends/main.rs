//! What the features `cuda`, `wgpu` and `fusion` change: their own tests, and those modules of `suite`
//! that CI repeats with them.

#[allow(dead_code, reason = "other targets share it")]
#[path = "../suite/conformance/mod.rs"]
mod conformance;
#[allow(dead_code, reason = "other targets share it")]
#[path = "../suite/support.rs"]
mod support;

#[path = "../suite/autocast/members.rs"]
mod autocast;
#[cfg(feature = "cuda")]
mod cuda;
mod every_op;
#[path = "../suite/optimizer.rs"]
mod optimizer;
#[cfg(feature = "wgpu")]
mod wgpu;

#[cfg(feature = "fusion")]
#[path = "../suite"]
mod suite {
    mod fusion;
    mod long_rows;
    mod recomputation;
    mod sums;
}
