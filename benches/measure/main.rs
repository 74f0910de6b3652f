//! The measurements that `compare.py` and `gpu_check.py` cannot make through the command. Each prints
//! one JSON object.

#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod bandwidth;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
#[path = "../calls.rs"]
mod calls;
mod saves;

use std::{env, error::Error};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<_> = env::args().skip(1).collect();
    let result =
        match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["saves", model, run] => saves::time(model, run)?,
            ["enlarge", checkpoint, run] => saves::enlarge(checkpoint, run)?,
            #[cfg(any(feature = "cuda", feature = "wgpu"))]
            ["bandwidth", devices, rows] => bandwidth::shares(devices, rows.parse()?)?,
            _ => return Err(
                "usage: measure saves MODEL RUN | enlarge CHECKPOINT RUN | bandwidth DEVICE ROWS"
                    .into(),
            ),
        };
    println!("{result}");
    Ok(())
}
