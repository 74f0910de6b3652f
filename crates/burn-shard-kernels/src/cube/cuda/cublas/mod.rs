//! Matrix products through cuBLAS, which is loaded at run time.
//!
//! It reads transposed, padded and broadcast operands in place, accumulates in `f32`, and never rounds
//! `f32` operands.

#![allow(unsafe_code, reason = "cuBLAS is a C library")]

#[cfg(test)]
mod tests;

use std::{
    cell::RefCell,
    collections::HashMap,
    ffi::c_void,
    sync::{Arc, LazyLock, OnceLock},
};

use burn_backend::{DType, TensorMetadata, calculate_matmul_output, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, CubeDevice, tensor::CubeTensor};
use cubecl::logging::LaunchObserver;
use cudarc::{
    cublas::{
        result::{CublasError, create_handle, gemm_strided_batched_ex, set_stream},
        sys::{
            self, cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t,
            cublasOperation_t, cudaDataType,
        },
    },
    driver::sys::CUstream,
};

use super::{
    guard::{self, FastPath},
    stream::{Addresses, enqueue},
    switch::Switch,
};
use crate::cube::launch::{dense_copy, empty};

/// With more calls than this for one product, copying the operands is faster.
const MAX_CALLS: usize = 64;

static OBSERVER: OnceLock<Arc<dyn LaunchObserver>> = OnceLock::new();

/// Times every later product for `observer`. CubeCL tells its observers only of its own kernels.
pub fn observe_products(observer: Arc<dyn LaunchObserver>) {
    OBSERVER.get_or_init(|| observer);
}

/// Whether cuBLAS multiplies matrices of this dtype on the device.
pub(crate) fn serves(device: &CubeDevice, dtype: DType) -> bool {
    static IS_PRESENT: LazyLock<bool> = LazyLock::new(|| {
        // SAFETY: this only loads NVIDIA's library, whose initialisers are safe to run.
        let is_present = unsafe { sys::is_culib_present() };
        if !is_present {
            log::warn!(
                "cuBLAS is not on the library path, so matrix products take CubeCL's kernels, \
                 which are several times slower"
            );
        }
        is_present
    });
    matches!(device, CubeDevice::Cuda(_))
        && data_type(dtype).is_some()
        && Switch::Cublas.is_on()
        && *IS_PRESENT
        && guard::passes(device, FastPath::Cublas(dtype), || check(device, dtype))
}

/// Whether cuBLAS can multiply these tensors. Their lengths and their batch size must fit an `i32`.
pub(crate) fn takes(lhs: &CubeTensor, rhs: &CubeTensor) -> bool {
    let fits = |len: usize| (1..=i32::MAX as usize).contains(&len);
    let Ok(shape) = calculate_matmul_output(&lhs.shape(), &rhs.shape()) else {
        return false;
    };
    let (batch, matrix) = shape.split_at(shape.len() - 2);
    let inner = lhs.shape()[lhs.rank() - 1];
    [batch.iter().product(), matrix[0], matrix[1], inner]
        .into_iter()
        .all(fits)
        && lhs.dtype == rhs.dtype
        && serves(&lhs.device, lhs.dtype)
}

/// The dense product in `dtype`, which is the operands' or `f32`.
pub(crate) fn product(lhs: CubeTensor, rhs: CubeTensor, dtype: DType) -> CubeTensor {
    let shape = calculate_matmul_output(&lhs.shape(), &rhs.shape()).expect("callers ask `takes`");
    let out = empty(&lhs, shape, dtype);
    multiply(lhs, rhs, &out, Output::Replace);
    out
}

/// What a product does with the values that are in its output.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Output {
    Replace,
    Add,
}

/// Computes `lhs × rhs` into `out`, whose rows are contiguous.
pub(crate) fn multiply(lhs: CubeTensor, rhs: CubeTensor, out: &CubeTensor, mode: Output) {
    let [mut lhs, mut rhs] = [lhs, rhs].map(|operand| match MatrixLayout::of(&operand) {
        Some(_) => operand,
        None => dense_copy(operand),
    });
    let mut batches = BatchLoop::loops([&lhs, &rhs, out]);
    let calls: usize = batches.iter().skip(1).map(|batch| batch.len).product();
    if calls > MAX_CALLS {
        [lhs, rhs] = [lhs, rhs].map(|operand| for_every_batch(operand, out));
        batches = BatchLoop::loops([&lhs, &rhs, out]);
    }
    let product = Product {
        matrices: [&lhs, &rhs, out]
            .map(|x| MatrixLayout::of(x).expect("other layouts were copied")),
        batches,
        mode,
    };
    let launch = || {
        let call = move |stream, addresses| {
            let outcome = product.run(stream, addresses);
            outcome.map_err(|error| format!("cuBLAS failed with {:?}", error.0))
        };
        let inputs = [&lhs.handle, &rhs.handle];
        enqueue(&out.client, &inputs, Some(&out.handle), call);
    };
    match OBSERVER.get() {
        None => launch(),
        Some(observer) => {
            let ((), time) = (out.client.profile(launch, "cuBLAS")).expect("CUDA can be timed");
            observer.profiled("cuBLAS", time);
        }
    }
}

/// A dense copy of an operand, with a matrix for each of the output's.
fn for_every_batch(operand: CubeTensor, out: &CubeTensor) -> CubeTensor {
    let mut shape = operand.shape();
    let batch_dims = out.rank() - 2;
    shape[..batch_dims].copy_from_slice(&out.shape()[..batch_dims]);
    dense_copy(CubeBackend::float_expand(operand, shape))
}

fn data_type(dtype: DType) -> Option<cudaDataType> {
    match dtype {
        DType::F32 => Some(cudaDataType::CUDA_R_32F),
        DType::F16 => Some(cudaDataType::CUDA_R_16F),
        DType::BF16 => Some(cudaDataType::CUDA_R_16BF),
        _ => None,
    }
}

/// The last two dimensions of a tensor. cuBLAS keeps matrices by column, so it reads one that is
/// kept by row as its transpose.
#[derive(Clone, Copy)]
struct MatrixLayout {
    rows: usize,
    columns: usize,
    operation: cublasOperation_t,
    leading: usize,
    dtype: DType,
}

impl MatrixLayout {
    /// Returns `None` unless the rows or the columns are contiguous, and do not overlap.
    fn of(tensor: &CubeTensor) -> Option<Self> {
        let last = tensor.rank() - 1;
        let dim = |dim: usize| (tensor.meta.shape()[dim], tensor.meta.strides()[dim]);
        let rows = dim(last - 1);
        let columns = dim(last);
        // The stride of a dimension of length 1 means nothing.
        let leading = |(count, stride): (usize, usize), (len, step): (usize, usize)| {
            let stride = if count == 1 { len } else { stride };
            let fits = (len..=i32::MAX as usize).contains(&stride);
            (fits && (len == 1 || step == 1)).then_some(stride)
        };
        let (operation, leading) = match leading(rows, columns) {
            Some(leading) => (cublasOperation_t::CUBLAS_OP_N, leading),
            None => (cublasOperation_t::CUBLAS_OP_T, leading(columns, rows)?),
        };
        Some(Self {
            rows: rows.0,
            columns: columns.0,
            operation,
            leading,
            dtype: tensor.dtype,
        })
    }

    fn data_type(&self) -> cudaDataType {
        data_type(self.dtype).expect("callers ask `serves`")
    }
}

/// A loop over matrices, with its stride in the two operands and in the output.
#[derive(Clone, Copy)]
struct BatchLoop {
    len: usize,
    strides: [usize; 3],
}

impl BatchLoop {
    const ONCE: Self = Self {
        len: 1,
        strides: [0; 3],
    };

    /// The fewest loops that cover the leading dimensions, with the longest first.
    fn loops(tensors: [&CubeTensor; 3]) -> Vec<Self> {
        let shape = tensors[2].shape();
        let mut loops: Vec<Self> = Vec::new();
        for dim in (0..shape.len() - 2).rev().filter(|dim| shape[*dim] > 1) {
            let strides = tensors.map(|tensor| match tensor.meta.shape()[dim] {
                1 => 0,
                _ => tensor.meta.strides()[dim],
            });
            match loops.last_mut() {
                Some(inner) if inner.strides.map(|stride| stride * inner.len) == strides => {
                    inner.len *= shape[dim];
                }
                _ => loops.push(Self {
                    len: shape[dim],
                    strides,
                }),
            }
        }
        loops.sort_by_key(|batch| std::cmp::Reverse(batch.len));
        loops
    }
}

struct Product {
    matrices: [MatrixLayout; 3],
    /// cuBLAS runs the first loop, and each turn of the others is a call.
    batches: Vec<BatchLoop>,
    mode: Output,
}

impl Product {
    fn run(&self, stream: CUstream, addresses: Addresses) -> Result<(), CublasError> {
        let handle = handle_for(stream)?;
        let loops = self.batches.split_first();
        let (inner, outer) = loops.unwrap_or((&BatchLoop::ONCE, &[]));
        let output = addresses.output.expect("a product has an output");
        let starts = [addresses.inputs[0], addresses.inputs[1], output];
        for mut turn in 0..outer.iter().map(|batch| batch.len).product() {
            let mut pointers = starts;
            for batch in outer {
                for (index, matrix) in self.matrices.iter().enumerate() {
                    let elements = turn % batch.len * batch.strides[index];
                    pointers[index] += (elements * matrix.dtype.size()) as u64;
                }
                turn /= batch.len;
            }
            self.call(handle, pointers, *inner)?;
        }
        Ok(())
    }

    /// Asks for `outᵀ = rhsᵀ × lhsᵀ` by column, which is `out` by row.
    fn call(
        &self,
        handle: cublasHandle_t,
        pointers: [u64; 3],
        batch: BatchLoop,
    ) -> Result<(), CublasError> {
        let [lhs, rhs, out] = self.matrices;
        let alpha = 1.0f32;
        let beta = f32::from(self.mode == Output::Add);
        // SAFETY: the sizes and strides are those of the tensors behind the pointers, which CubeCL
        // keeps until the handle's stream has done this. The two scalars are read before it returns.
        unsafe {
            gemm_strided_batched_ex(
                handle,
                rhs.operation,
                lhs.operation,
                out.columns as i32,
                out.rows as i32,
                lhs.columns as i32,
                (&raw const alpha).cast(),
                pointers[1] as *const c_void,
                rhs.data_type(),
                rhs.leading as i32,
                batch.strides[1] as i64,
                pointers[0] as *const c_void,
                lhs.data_type(),
                lhs.leading as i32,
                batch.strides[0] as i64,
                (&raw const beta).cast(),
                pointers[2] as *mut c_void,
                out.data_type(),
                out.leading as i32,
                batch.strides[2] as i64,
                batch.len as i32,
                // Unlike its `FAST` variants, this never rounds `f32` operands.
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
    }
}

/// Returns the stream's own handle: cuBLAS is deterministic only if streams do not share one. Like
/// CubeCL's streams, the handles are never destroyed.
fn handle_for(stream: CUstream) -> Result<cublasHandle_t, CublasError> {
    thread_local! {
        static HANDLES: RefCell<HashMap<CUstream, cublasHandle_t>> = RefCell::default();
    }
    HANDLES.with_borrow_mut(|handles| {
        if let Some(handle) = handles.get(&stream) {
            return Ok(*handle);
        }
        let handle = create_handle()?;
        let sums_in_f32 = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle is new, and the stream is a live one of the current context.
        unsafe {
            set_stream(handle, stream.cast())?;
            sys::cublasSetMathMode(handle, sums_in_f32).result()?;
        }
        handles.insert(stream, handle);
        Ok(handle)
    })
}

/// Checks a batch with a transposed and broadcast operand, and a second product added to it in `f32`.
fn check(device: &CubeDevice, dtype: DType) -> Result<(), String> {
    let (lhs, host_lhs) = guard::input(device, &[3, 21, 40], dtype, 0);
    let (rhs, host_rhs) = guard::input(device, &[1, 24, 40], dtype, 1);
    let rhs = CubeBackend::float_transpose(rhs);
    let want = guard::Host::float_matmul(host_lhs, guard::Host::float_transpose(host_rhs));

    guard::compare(product(lhs.clone(), rhs.clone(), dtype), want.clone())?;
    let sum = product(lhs.clone(), rhs.clone(), DType::F32);
    multiply(lhs, rhs, &sum, Output::Add);
    guard::compare(sum, guard::Host::float_add(want.clone(), want))
}
