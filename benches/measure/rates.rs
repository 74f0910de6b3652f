//! The speed of each kernel in bf16 on the first GPU.

use std::time::Instant;

use burn::backend::{Backend, DType, Distribution, ir::HandleKind, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, CubeDevice, tensor::CubeTensor};
use burn_shard_kernels::{Kernel, Kernels, MemberBackend, SumSquares};
use serde_json::json;

use crate::{
    Outcome,
    calls::{self, Sizes, bytes},
    gpu,
};

const REPEATS: u32 = 10;

pub fn print(sizes: Sizes) -> Outcome<()> {
    let device = gpu::with_fast_paths(sizes)?;
    // A step's tensors would stay in the cache, and their kernels would be over before the next launch.
    let rows = 8 * sizes.rows;
    memory_bound(Sizes { rows, ..sizes }, &device)?;
    compute_bound(sizes, &device)?;
    products(sizes, &device)
}

/// Of one run, after a first that compiles.
fn seconds(device: &CubeDevice, mut run: impl FnMut()) -> Outcome<f64> {
    run();
    CubeBackend::sync(device)?;
    let start = Instant::now();
    (0..REPEATS).for_each(|_| run());
    CubeBackend::sync(device)?;
    Ok((start.elapsed() / REPEATS).as_secs_f64())
}

/// The arithmetic that the kernel's result takes, without what it computes again.
fn flops(kernel: &Kernel, sizes: Sizes) -> Option<usize> {
    let product = 2 * sizes.rows * sizes.tokens * sizes.width;
    match kernel {
        Kernel::Nf4Product(_) => Some(product * sizes.inner_width),
        Kernel::FusedAttention(_) => Some(2 * product * sizes.tokens / 2),
        Kernel::FusedAttentionBackward(_) => Some(4 * product * sizes.tokens / 2),
        Kernel::CrossEntropy(_) => Some(product * sizes.classes),
        Kernel::CrossEntropyBackward(_) => Some(2 * product * sizes.classes),
        _ => None,
    }
}

/// The bytes that a kernel must read and write a second, over those of a copy.
fn memory_bound(sizes: Sizes, device: &CubeDevice) -> Outcome<()> {
    let rate = |inputs: &[CubeTensor], run: &dyn Fn(Vec<CubeTensor>) -> usize| {
        let mut written = 0;
        let seconds = seconds(device, || written = run(inputs.to_vec()))?;
        Outcome::Ok((bytes(inputs) + written) as f64 / seconds)
    };
    let inputs = |kernel| calls::inputs::<CubeBackend>(kernel, sizes, DType::BF16, device);
    let copy = rate(&inputs(SumSquares.into()), &|x| {
        CubeBackend::copy(HandleKind::Float(x[0].clone()));
        bytes(&x)
    })?;
    println!("{}", json!({"kernel": "copy", "gb_per_second": copy / 1e9}));
    let report = |kernel: &str, rate: f64| {
        println!(
            "{}",
            json!({"kernel": kernel, "share_of_copy": rate / copy})
        );
    };

    for kernel in calls::kernels(sizes) {
        let mut inputs = calls::inputs::<CubeBackend>(kernel, sizes, DType::BF16, device);
        if let Kernel::AdamW(_) = kernel {
            // It works in place only on tensors that it alone holds.
            let (moved, grad) = (bytes(&inputs) / 4 * 7, inputs[1].clone());
            let seconds = seconds(device, || {
                inputs = CubeBackend::run_kernel(&kernel, std::mem::take(&mut inputs));
                inputs.insert(1, grad.clone());
            })?;
            report(kernel.name(), moved as f64 / seconds);
        } else if flops(&kernel, sizes).is_none() {
            report(
                kernel.name(),
                rate(&inputs, &|x| bytes(&CubeBackend::run_kernel(&kernel, x)))?,
            );
        }
    }
    let sum = |shards| bytes(&[CubeBackend::sum_shards(shards)]);
    let shards = [(); 2].map(|()| inputs(SumSquares.into())).concat();
    report("sum of shards", rate(&shards, &sum)?);
    Ok(())
}

fn compute_bound(sizes: Sizes, device: &CubeDevice) -> Outcome<()> {
    for kernel in calls::kernels(sizes) {
        let inputs = calls::inputs::<CubeBackend>(kernel, sizes, DType::BF16, device);
        if let Some(flops) = flops(&kernel, sizes) {
            let run = || drop(CubeBackend::run_kernel(&kernel, inputs.clone()));
            report_flops(kernel.name(), flops, seconds(device, run)?);
        }
    }
    Ok(())
}

/// The three products of the widest layer, with the layouts and dtypes of a step.
fn products(sizes: Sizes, device: &CubeDevice) -> Outcome<()> {
    let (tokens, from, to) = (sizes.rows * sizes.tokens, sizes.width, sizes.inner_width);
    let [x, weight, dy] = [[tokens, from], [to, from], [tokens, to]].map(|shape| {
        let normal = Distribution::Normal(0.0, 1.0);
        CubeBackend::float_random(shape.into(), normal, device, DType::BF16.into())
    });
    let transposed = |x: &CubeTensor| CubeBackend::float_transpose(x.clone());
    for (name, lhs, rhs, dtype) in [
        ("output", &x, &transposed(&weight), DType::BF16),
        ("input's gradient", &dy, &weight, DType::BF16),
        ("weight's gradient", &transposed(&dy), &x, DType::F32),
    ] {
        let run = || drop(CubeBackend::member_matmul(lhs.clone(), rhs.clone(), dtype));
        let name = format!("{}: {name}", CubeBackend::matmul_name(lhs, rhs));
        report_flops(&name, 2 * tokens * from * to, seconds(device, run)?);
    }
    Ok(())
}

fn report_flops(kernel: &str, flops: usize, seconds: f64) {
    let tflops = flops as f64 / seconds / 1e12;
    println!(
        "{}",
        json!({"kernel": kernel, "ms": seconds * 1e3, "tflop_per_second": tflops})
    );
}
