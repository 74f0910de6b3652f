//! Checks each fast path once, on a small input and against the CPU, before it gets any real work.
//!
//! A verdict holds for one device, and for the options that a path's kernels are compiled with. The usual
//! ones are checked when a mesh is made.

use std::{
    collections::HashMap,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::LazyLock,
};

use burn_backend::{DType, TensorData, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, CubeDevice, tensor::CubeTensor};
use burn_flex::{FlexDevice, FlexTensor};
use cubecl::future::block_on;
use parking_lot::Mutex;

use super::switch::{self, Switch};
use crate::{cube::fault, kernels::attention::flash, random::mix};

pub(crate) type Host = burn_flex::Flex;

/// A fast path, with the parameters that select its code. Each value is checked separately.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum FastPath {
    Cublas(DType),
    Convolution(DType),
    Flash(flash::Variant),
    Collectives(Vec<usize>),
    Pool,
}

impl FastPath {
    fn switch(&self) -> Switch {
        match self {
            Self::Cublas(_) => Switch::Cublas,
            Self::Convolution(_) => Switch::Conv,
            Self::Flash(_) => Switch::Flash,
            Self::Collectives(_) => Switch::Nccl,
            Self::Pool => Switch::Pool,
        }
    }

    fn fallback(&self) -> &'static str {
        match self {
            Self::Convolution(_) => "these convolutions run in f32, which is slower",
            Self::Cublas(_) => "these products take CubeCL's kernels, which is slower",
            Self::Flash(_) => "this attention runs in blocks, which is slower",
            Self::Collectives(_) => "these devices copy through the host, which is much slower",
            Self::Pool => "tensors lie in CubeCL's pages, which take more memory",
        }
    }
}

impl fmt::Display for FastPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Convolution(dtype) => write!(f, "convolution in {}", dtype.name()),
            Self::Cublas(dtype) => write!(f, "cuBLAS in {}", dtype.name()),
            Self::Flash(variant) => variant.fmt(f),
            Self::Collectives(devices) => write!(f, "NCCL's group of {devices:?}"),
            Self::Pool => f.write_str("CUDA's memory pool"),
        }
    }
}

#[derive(Default)]
struct Verdicts {
    passes: HashMap<(CubeDevice, FastPath), bool>,
    /// What to tell the user of each device that a check has crashed.
    crashes: HashMap<CubeDevice, String>,
}

static VERDICTS: LazyLock<Mutex<Verdicts>> = LazyLock::new(Mutex::default);

/// Runs `check` the first time that it is asked about a path on a device, and warns if that fails.
/// A path that is switched off never passes.
pub(crate) fn passes(
    device: &CubeDevice,
    path: FastPath,
    check: impl FnOnce() -> Result<(), String>,
) -> bool {
    let Verdicts { passes, crashes } = &mut *VERDICTS.lock();
    if !path.switch().is_on() || crashes.contains_key(device) {
        return false;
    }
    let verdict = passes.entry((device.clone(), path.clone()));
    *verdict.or_insert_with(|| {
        let outcome = catch_unwind(AssertUnwindSafe(check));
        let Err(reason) = outcome.unwrap_or_else(|_| Err("it panicked".to_owned())) else {
            return true;
        };
        if block_on(device.client().sync()).is_err_and(|error| error.is_device_poisoned()) {
            let crash = format!(
                "{path} crashed {device:?} in its check, and a crashed GPU is lost until the \
                 process ends. Run again with {}={}",
                switch::VARIABLE,
                path.switch()
            );
            log::error!("{crash}");
            crashes.insert(device.clone(), crash);
            return false;
        }
        let reason: Vec<_> = reason.lines().map(str::trim).take(8).collect();
        log::warn!(
            "{path} failed its check on {device:?}, so {}: {}",
            path.fallback(),
            reason.join(" ")
        );
        false
    })
}

/// Returns the message for the user if a check has crashed the device.
pub(crate) fn crash(device: &CubeDevice) -> Option<String> {
    VERDICTS.lock().crashes.get(device).cloned()
}

/// Returns the same pseudo-random numbers between -1 and 1 on the device, and in `f64` on the host.
pub(crate) fn input(
    device: &CubeDevice,
    shape: &[usize],
    dtype: DType,
    seed: u32,
) -> (CubeTensor, FlexTensor) {
    let on_device = CubeBackend::float_from_data(numbers(shape, dtype, seed), device);
    (on_device, on_host(shape, dtype, seed))
}

/// Returns only the host's copy of an [`input`].
pub(crate) fn on_host(shape: &[usize], dtype: DType, seed: u32) -> FlexTensor {
    let data = numbers(shape, dtype, seed).convert_dtype(DType::F64);
    Host::float_from_data(data, &FlexDevice)
}

fn numbers(shape: &[usize], dtype: DType, seed: u32) -> TensorData {
    let value = |index: usize| mix(mix(seed) ^ index as u32) as i32 as f32 / i32::MAX as f32;
    let values = (0..shape.iter().product()).map(value).collect();
    TensorData::new(values, shape.to_vec()).convert_dtype(dtype)
}

/// Fails if an element is off by more than a few roundings of the largest one, in the dtype of `got`.
pub(crate) fn compare(got: CubeTensor, want: FlexTensor) -> Result<(), String> {
    let tolerance = match got.dtype {
        DType::BF16 => 1.0 / 64.0,
        DType::F16 => 1.0 / 512.0,
        _ => 1e-5,
    };
    fault::check(&got).map_err(|fault| format!("the device {fault}"))?;
    let got = fault::read(got)?;
    let want: Vec<f64> = want.into_data().iter().collect();
    let limit = tolerance * want.iter().map(|value| value.abs()).fold(0.0, f64::max);
    let is_close = |(got, want): &(f64, f64)| (got - want).abs() <= limit;
    match got.iter::<f64>().zip(want).find(|pair| !is_close(pair)) {
        None => Ok(()),
        Some((got, want)) => Err(format!("it gave {got} for {want}")),
    }
}
