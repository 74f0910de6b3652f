//! Checks each fast path once, on a small input and against the CPU, before it gets any real work.

use std::{
    collections::HashMap,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{LazyLock, Mutex, PoisonError},
};

use burn_backend::{DType, TensorData, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, CubeDevice, tensor::CubeTensor};
use burn_flex::{FlexDevice, FlexTensor};
use cubecl::future::block_on;

use crate::{cube::fault, noise::mix};

pub(super) type Host = burn_flex::Flex;

/// What is checked apart, because other code runs for it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum FastPath {
    Cublas(DType),
    Flash { dtype: DType, width: usize },
    Copy { to: usize },
    Collectives(Vec<usize>),
}

impl FastPath {
    fn instead(&self) -> &'static str {
        match self {
            Self::Cublas(_) => "these products take CubeCL's kernels",
            Self::Flash { .. } => "this attention runs in blocks",
            Self::Copy { .. } => "these copies go through the host",
            Self::Collectives(_) => "these devices copy in pairs",
        }
    }
}

impl fmt::Display for FastPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cublas(dtype) => write!(f, "cuBLAS in {}", dtype.name()),
            Self::Flash { dtype, width } => {
                write!(
                    f,
                    "flash attention in {} with heads of up to {width}",
                    dtype.name()
                )
            }
            Self::Copy { to } => write!(f, "NCCL's copy to cuda:{to}"),
            Self::Collectives(devices) => write!(f, "NCCL's group of {devices:?}"),
        }
    }
}

/// Runs `check` the first time that it is asked about a path on a device, and warns if that fails.
pub(super) fn passes(
    device: &CubeDevice,
    path: FastPath,
    check: impl FnOnce() -> Result<(), String>,
) -> bool {
    static VERDICTS: LazyLock<Mutex<HashMap<(CubeDevice, FastPath), bool>>> =
        LazyLock::new(Mutex::default);

    let mut verdicts = VERDICTS.lock().unwrap_or_else(PoisonError::into_inner);
    *verdicts
        .entry((device.clone(), path.clone()))
        .or_insert_with(|| {
            let outcome = catch_unwind(AssertUnwindSafe(check));
            let Err(reason) = outcome.unwrap_or_else(|_| Err("it panicked".to_owned())) else {
                return true;
            };
            let reason: Vec<_> = reason.lines().map(str::trim).take(8).collect();
            log::warn!(
                "{path} failed its check on {device:?}, so {}, which is slower: {}",
                path.instead(),
                reason.join(" ")
            );
            false
        })
}

/// The same numbers between -1 and 1 on the device, and in `f64` on the host.
pub(super) fn input(
    device: &CubeDevice,
    shape: &[usize],
    dtype: DType,
    seed: u32,
) -> (CubeTensor, FlexTensor) {
    let on_device = CubeBackend::float_from_data(numbers(shape, dtype, seed), device);
    (on_device, on_host(shape, dtype, seed))
}

/// The second of those by itself.
pub(super) fn on_host(shape: &[usize], dtype: DType, seed: u32) -> FlexTensor {
    let data = numbers(shape, dtype, seed).convert_dtype(DType::F64);
    Host::float_from_data(data, &FlexDevice)
}

fn numbers(shape: &[usize], dtype: DType, seed: u32) -> TensorData {
    let value = |index: usize| mix(mix(seed) ^ index as u32) as i32 as f32 / i32::MAX as f32;
    let values = (0..shape.iter().product()).map(value).collect();
    TensorData::new(values, shape.to_vec()).convert_dtype(dtype)
}

/// Allows a few roundings to the dtype of `got`, at the size of the largest element.
pub(super) fn compare(got: CubeTensor, want: FlexTensor) -> Result<(), String> {
    let tolerance = match got.dtype {
        DType::BF16 => 1.0 / 64.0,
        DType::F16 => 1.0 / 512.0,
        _ => 1e-5,
    };
    fault::check(&got).map_err(|fault| format!("the device {fault}"))?;
    let got = block_on(CubeBackend::float_into_data(got)).map_err(|error| error.to_string())?;
    let want: Vec<f64> = want.into_data().iter().collect();
    let limit = tolerance * want.iter().map(|value| value.abs()).fold(0.0, f64::max);
    let is_close = |(got, want): &(f64, f64)| (got - want).abs() <= limit;
    match got.iter::<f64>().zip(want).find(|pair| !is_close(pair)) {
        None => Ok(()),
        Some((got, want)) => Err(format!("it gave {got} for {want}")),
    }
}
