//! The measurements that `performance.py` and `gpu_check.py` cannot make through the command. They print
//! JSON, an object a line. It is also that command, so that a GPU's machine needs one binary.

mod attention;
mod autocast;
#[cfg(feature = "cuda")]
#[path = "../calls.rs"]
mod calls;
#[cfg(feature = "cuda")]
mod errors;
#[cfg(feature = "cuda")]
mod gpu;
mod long_rows;
mod peak;
mod planning;
#[cfg(feature = "cuda")]
mod profile;
#[cfg(feature = "cuda")]
mod rates;
mod saves;
mod small_ops;

use std::{env, error::Error, process::ExitCode};

#[global_allocator]
static ALLOCATOR: burn_shard_cli::TensorHeap = burn_shard_cli::TensorHeap::new();

const USAGE: &str =
    "usage: measure burn-shard ARGUMENT... | saves MODEL RUN | enlarge CHECKPOINT RUN | small-ops
| peak | planning MEMBERS | long-rows MODEL ROWS MEMBERS | autocast MODEL DTYPE WEIGHTS | attention OP
with the cuda feature: nccl | errors SIZES | rates SIZES | profile MODEL DATA RUN ROWS
SIZES is ROWS,TOKENS,WIDTH,INNER_WIDTH,HEADS,KV_HEADS,CLASSES";

type Outcome<T> = Result<T, Box<dyn Error>>;

fn main() -> Outcome<ExitCode> {
    let args: Vec<_> = env::args().skip(1).collect();
    if args.first().is_some_and(|first| first == "burn-shard") {
        return Ok(burn_shard_cli::main(env::args_os().skip(1).collect()));
    }
    burn_shard_cli::install_logger();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["saves", model, run] => println!("{}", saves::time(model, run)?),
        ["enlarge", checkpoint, run] => println!("{}", saves::enlarge(checkpoint, run)?),
        ["autocast", model, dtype, weights] => {
            println!("{}", autocast::train(model, dtype, weights)?)
        }
        ["attention", op] => println!("{}", attention::time(op)?),
        ["small-ops"] => println!("{}", small_ops::time()?),
        ["peak"] => println!("{}", peak::rate()?),
        ["planning", members] => println!("{}", planning::time(members.parse()?)?),
        ["long-rows", model, rows, members] => {
            println!(
                "{}",
                long_rows::share(model, rows.parse()?, members.parse()?)?
            );
        }
        #[cfg(feature = "cuda")]
        ["nccl"] => gpu::check_nccl()?,
        #[cfg(feature = "cuda")]
        ["errors", sizes] => errors::print(parse(sizes)?)?,
        #[cfg(feature = "cuda")]
        ["rates", sizes] => rates::print(parse(sizes)?)?,
        #[cfg(feature = "cuda")]
        ["profile", model, data, run, rows] => profile::print(model, data, run, rows.parse()?)?,
        _ => {
            eprintln!("{USAGE}");
            return Ok(ExitCode::FAILURE);
        }
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(feature = "cuda")]
fn parse(sizes: &str) -> Outcome<calls::Sizes> {
    let sizes: Vec<usize> = sizes.split(',').map(str::parse).collect::<Result<_, _>>()?;
    let [rows, tokens, width, inner_width, heads, kv_heads, classes] = sizes[..] else {
        return Err(USAGE.into());
    };
    Ok(calls::Sizes {
        rows,
        tokens,
        width,
        inner_width,
        heads,
        kv_heads,
        classes,
    })
}
