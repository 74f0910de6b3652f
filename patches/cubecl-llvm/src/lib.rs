//! The names that `cubecl-cuda` takes from `cubecl-llvm`, with no LLVM behind them.
//!
//! burn-shard compiles its kernels with NVRTC, but no feature of CubeCL 0.11 leaves LLVM out. With this
//! patch, a build in this workspace neither downloads nor links it.

#![cfg(feature = "nvptx")]

use std::ffi::c_char;

use cubecl_core::{CompilationError, ir::nvidia::SmArch, prelude::KernelDefinition};
use cubecl_runtime::kernel::BufferIOAttr;

use nvptx::ptx_version::PtxVersion;

#[derive(Clone, Debug)]
pub enum LlvmTarget {
    Nvptx,
}

#[derive(Clone, Debug)]
pub struct PlironCompiler {
    pub target: LlvmTarget,
}

#[derive(Default)]
pub struct PlironOptions {
    pub arch: Option<()>,
    pub sm_arch: Option<SmArch>,
    pub ptx_version: Option<PtxVersion>,
    pub grid_constants: bool,
}

#[non_exhaustive]
pub enum PlironArtifact {
    NvptxCode(NvptxModule),
}

#[derive(Debug)]
pub struct NvptxModule {
    pub ptx: Vec<c_char>,
    pub ir: String,
    pub shared_memory_size: usize,
    pub io: Vec<BufferIOAttr>,
}

impl PlironCompiler {
    pub fn compile(
        &mut self,
        _kernel: KernelDefinition,
        _options: &PlironOptions,
    ) -> Result<PlironArtifact, CompilationError> {
        Err(CompilationError::Generic {
            reason: "this build has no LLVM: turn CubeCL's `cuda-cpp` feature on".to_owned(),
            backtrace: Default::default(),
        })
    }

    pub fn extension(&self) -> &'static str {
        "ll"
    }

    pub fn lang_tag(&self) -> &'static str {
        "llvm"
    }
}

pub mod nvptx {
    pub mod ptx_version {
        use std::fmt;

        #[derive(Clone, Copy, Debug)]
        pub enum PtxVersion {}

        impl PtxVersion {
            pub fn for_driver(_version: i32) -> Option<Self> {
                None
            }
        }

        impl fmt::Display for PtxVersion {
            fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {}
            }
        }
    }
}

pub mod shared {
    pub mod lowered_features {
        use cubecl_core::ir::DeviceProperties;

        pub enum GpuTarget {
            Nvptx,
        }

        pub fn restrict_features(_properties: &mut DeviceProperties, _target: GpuTarget) {}
    }
}
