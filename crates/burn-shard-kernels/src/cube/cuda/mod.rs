//! The fast paths that only CUDA has.
//!
//! | Fast path | Plain path |
//! |---|---|
//! | [`cublas`]: matrix products | CubeCL's matmul |
//! | [`flash`]: attention in bf16 or f16, with heads up to 256 wide | Products and row-wise kernels, 512 queries at a time |
//! | [`nccl`]: collectives | Copies between pairs of members, through host memory |
//! | [`pool`]: allocation from CUDA's stream-ordered pool | CubeCL's pages |
//!
//! [`guard`] checks each once, and falls back to the plain path with a warning. [`switch`] turns any of
//! them off, and also [`offload`]'s copies and the [`cache`] of kernels.

mod cache;
pub(super) mod cublas;
pub(super) mod flash;
mod guard;
pub(super) mod nccl;
pub(super) mod offload;
mod pool;
mod side_stream;
mod stream;
mod switch;
mod versions;
mod watchdog;

use std::sync::{Arc, Once};

use burn_backend::{Backend, DType};
use burn_cubecl::{CubeBackend, CubeDevice};
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

pub(super) use stream::flush;

/// The width of most models' heads. Other widths and dtypes are checked on first use.
const USUAL_WIDTH: usize = 64;

/// Starts a device, and checks the commonly used fast paths on it.
///
/// `run_kernels` tries the plain kernels. If they fail, it appends its second argument's advice.
pub(super) fn open(
    device: &CubeDevice,
    run_kernels: impl FnOnce(&CubeDevice, fn() -> String) -> Result<(), String>,
) -> Result<(), String> {
    let cannot_start = |problem| format!("cannot start: {problem}");
    switch::validate().map_err(cannot_start)?;
    configure_cubecl();
    watchdog::watch(device).map_err(cannot_start)?;
    // This starts the driver, which can hang as well.
    stream::check_exists(device).map_err(cannot_start)?;
    run_kernels(device, || format!(" ({})", versions::advice()))?;

    // Asking whether a path serves a device checks it.
    pool::serves(device);
    cublas::serves(device, DType::F32);
    if CubeBackend::supports_dtype(device, DType::BF16) {
        cublas::serves(device, DType::BF16);
        flash::serves(device, DType::BF16, USUAL_WIDTH);
    }
    if let Some(crash) = guard::crash(device) {
        return Err(cannot_start(crash));
    }
    // CubeCL would keep the pages in which the kernels were tried.
    let cleanup = device.client().memory_cleanup();
    cleanup.map_err(|error| cannot_start(error.to_string()))
}

/// A device reads CubeCL's settings once, when it is first used.
fn configure_cubecl() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let mut config = CubeClRuntimeConfig::clone(&CubeClRuntimeConfig::get());
        pool::configure(&mut config);
        cache::configure(&mut config);
        // `set` refuses once anything has read the settings, even another kind of device.
        *CubeClRuntimeConfig::storage().lock() = Some(Arc::new(config));
    });
}
