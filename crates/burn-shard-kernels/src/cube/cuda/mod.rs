//! The fast paths that only CUDA has.
//!
//! | Fast path | Plain path |
//! |---|---|
//! | [`cublas`]: matrix products | CubeCL's matmul |
//! | Flash attention (`kernels/attention/flash`), for bf16 or f16 heads up to 256 wide | Products and row-wise kernels, 512 queries at a time |
//! | [`convolution`] in half precision, on tensor cores | CubeCL's direct convolution, in `f32` |
//! | [`nccl`]: collectives | Copies between pairs of members, through host memory |
//! | [`pool`]: allocation from CUDA's stream-ordered pool | CubeCL's pages |
//!
//! [`guard`] checks each once, and falls back to the plain path with a warning. [`switch`] turns any of
//! them off, and also [`offload`]'s copies and the [`cache`] of kernels.

mod cache;
pub(crate) mod convolution;
pub(crate) mod cublas;
pub(crate) mod guard;
pub(crate) mod nccl;
pub(crate) mod offload;
pub(crate) mod pool;
mod side_stream;
pub(crate) mod stream;
pub(crate) mod switch;
pub(crate) mod versions;
pub(crate) mod watchdog;

use std::sync::{Arc, Once};

use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

pub(crate) use stream::flush;

/// A device reads CubeCL's settings once, when it is first used.
pub(crate) fn configure_cubecl() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let mut config = CubeClRuntimeConfig::clone(&CubeClRuntimeConfig::get());
        pool::configure(&mut config);
        cache::configure(&mut config);
        // `set` refuses once anything has read the settings, even another kind of device.
        *CubeClRuntimeConfig::storage().lock() = Some(Arc::new(config));
    });
}
