use std::{error::Error, time::Instant};

use burn::backend::{Backend, DType, DispatchDevice, ir::HandleKind};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use burn_shard_kernels::{Kernel, Kernels, MemberBackend};
use burn_shard_llm::Devices;
use serde_json::{Map, Value, json};

use crate::calls::{bytes, call};

const REPEATS: u32 = 10;

/// For each memory-bound kernel, the bytes that it must read and write a second, over those of a copy.
pub fn shares(devices: &str, rows: usize) -> Result<Value, Box<dyn Error>> {
    let mesh = devices.parse::<Devices>()?.mesh()?.ok_or("name a GPU")?;
    let DispatchDevice::Cube(device) = mesh.members()[0].as_dispatch() else {
        return Err("name a GPU".into());
    };
    let dtype = if CubeBackend::supports_dtype(device, DType::BF16) {
        DType::BF16
    } else {
        DType::F32
    };
    // `run` gets the inputs, and returns those of the next run with the bytes that it wrote.
    let rate = |inputs: Vec<CubeTensor>,
                run: &dyn Fn(Vec<CubeTensor>) -> (Vec<CubeTensor>, usize)| {
        let (read, (mut inputs, written)) = (bytes(&inputs), run(inputs));
        CubeBackend::sync(device)?;
        let start = Instant::now();
        for _ in 0..REPEATS {
            inputs = run(inputs).0;
        }
        CubeBackend::sync(device)?;
        Ok::<_, Box<dyn Error>>((read + written) as f64 / (start.elapsed() / REPEATS).as_secs_f64())
    };
    let weights = |id| call::<CubeBackend>(id, rows, dtype, device).1;
    let copy = rate(weights("SumSquares"), &|x| {
        CubeBackend::copy(HandleKind::Float(x[0].clone()));
        let written = bytes(&x);
        (x, written)
    })?;

    let mut shares = Map::new();
    for id in Kernel::IDS
        .iter()
        .filter(|id| !id.contains("Attention") && !id.contains("Entropy"))
    {
        let (kernel, inputs) = call::<CubeBackend>(id, rows, dtype, device);
        let run = |x: Vec<CubeTensor>| match kernel {
            // It works in place only on tensors that it alone holds.
            Kernel::AdamW(_) => {
                let (grad, mut next) = (x[1].clone(), CubeBackend::run_kernel(&kernel, x));
                let written = bytes(&next);
                next.insert(1, grad);
                (next, written)
            }
            _ => (x.clone(), bytes(&CubeBackend::run_kernel(&kernel, x))),
        };
        shares.insert((*id).to_owned(), json!(rate(inputs, &run)? / copy));
    }
    let sum = rate(weights("Perturb"), &|x| {
        (x.clone(), bytes(&[CubeBackend::sum_shards(x)]))
    })?;
    shares.insert("sum of shards".to_owned(), json!(sum / copy));
    Ok(json!({"dtype": dtype.name(), "copy_bytes_per_second": copy, "shares": shares}))
}
