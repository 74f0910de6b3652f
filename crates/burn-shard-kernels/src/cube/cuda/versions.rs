//! The versions of NVIDIA's driver and compiler.

#![allow(unsafe_code, reason = "they are C libraries")]

use std::fmt;

use cudarc::{driver, nvrtc};

// cudarc tries the libraries of the CUDA that it is built for, and older ones.
const _: () = assert!(driver::sys::CUDA_VERSION >= 13000);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version {
    major: i32,
    minor: i32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// Returns NVRTC's version, or `None` if it is not on the library path.
pub(crate) fn nvrtc() -> Option<Version> {
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: NVIDIA's library is safe to load, and the call writes two integers.
    unsafe {
        nvrtc::sys::is_culib_present().then_some(())?;
        let status = nvrtc::sys::nvrtcVersion(&raw mut major, &raw mut minor);
        status.result().ok()?;
    }
    Some(Version { major, minor })
}

/// The newest CUDA that the driver runs.
fn driver() -> Option<Version> {
    let mut version = 0;
    // SAFETY: NVIDIA's library is safe to load, and the call writes one integer.
    unsafe {
        driver::sys::is_culib_present().then_some(())?;
        let status = driver::sys::cuDriverGetVersion(&raw mut version);
        status.result().ok()?;
    }
    Some(Version {
        major: version / 1000,
        minor: version % 1000 / 10,
    })
}

/// What to do if no kernel runs. CubeCL hands the driver PTX, which an older one refuses.
pub(crate) fn advice() -> String {
    match (nvrtc(), driver()) {
        (Some(nvrtc), Some(driver)) if nvrtc > driver => format!(
            "NVRTC {nvrtc} is newer than the driver, which runs CUDA {driver}: update the driver, or \
             use an NVRTC of version {driver} or older"
        ),
        (Some(_), _) => "CUDA needs its headers under /usr/local/cuda or CUDA_PATH".to_owned(),
        (None, _) => "CUDA needs NVRTC on the library path".to_owned(),
    }
}
