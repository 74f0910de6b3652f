//! The first GPU, set up as a mesh sets it up, and NCCL on all of them.

use burn::{
    backend::{DType, ops::FloatTensorOps},
    tensor::{Device, DeviceType},
};
use burn_cubecl::{CubeBackend, CubeDevice, cubecl::cuda::CudaDevice};
use burn_shard_kernels::{FusedAttention, MemberBackend, open_gpu};
use serde_json::json;

use crate::{Outcome, calls::Sizes};

fn open(index: usize) -> Outcome<CubeDevice> {
    let device = CudaDevice { index }.into();
    open_gpu(&device).map_err(|problem| format!("cuda:{index} {problem}"))?;
    Ok(device)
}

/// Fails unless cuBLAS and flash attention take these sizes, so that no plain path is measured for them.
pub fn with_fast_paths(sizes: Sizes) -> Outcome<CubeDevice> {
    let device = open(0)?;
    let shape = [1, 1, 1, sizes.width / sizes.heads].into();
    let head = CubeBackend::float_empty(shape, &device, DType::BF16.into());
    let transposed = CubeBackend::float_transpose(head.clone());
    let matmul = CubeBackend::matmul_name(&head, &transposed);
    let inputs = [head.clone(), head.clone(), head];
    let attention = CubeBackend::attention_name(&FusedAttention::causal(1.0), &inputs);
    require_fast(matmul, attention)?;
    Ok(device)
}

/// Takes the kernels' names in a report.
pub fn require_fast(matmul: &str, attention: &str) -> Outcome<()> {
    if (matmul, attention) == ("cublas", "flash") {
        return Ok(());
    }
    Err(format!("a fast path did not run: the kernels were {matmul} and {attention}").into())
}

/// A group checks each of its collectives against the CPU as it is made.
pub fn check_nccl() -> Outcome<()> {
    let count = Device::enumerate(DeviceType::Cuda).into_vec().len();
    let devices = (0..count.max(1)).map(open).collect::<Outcome<Vec<_>>>()?;
    CubeBackend::collectives(&devices, None).ok_or("NCCL does not serve the GPUs")?;
    println!("{}", json!({"gpus": count, "passed": true}));
    Ok(())
}
