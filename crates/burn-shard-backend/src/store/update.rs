//! Runs a fused optimizer on the CPU, for state that is not on the device. That is the only op that may
//! run where its inputs are: it does so for any state that has left a GPU, and for a CPU member's large
//! shards. From a file it takes a chunk at a time.
//!
//! The GPU's kernel rounds each product as the CPU's does. A mesh checks that before it relies on it.

use std::sync::Arc;

use burn_backend::{DType, TensorData};
use burn_ir::HandleKind;
use burn_shard_kernels::{Kernel, MemberBackend, Strided, update_on_host};

use super::{
    block::{MemoryBlock, Parked},
    file::{CHUNK_BYTES, SpillFile},
    tier::{Spill, Tier},
};
use crate::{
    error::Cause,
    member::{Member, download},
};

/// Takes one member's weight, gradient and state in `f32`, and returns the new weight and state, which are
/// away. If the file fails they stay in host memory, and the failure comes with them.
pub(super) fn update<B: MemberBackend>(
    tier: &Tier,
    optimizer: &Kernel,
    inputs: Vec<Parked<B>>,
) -> Result<(Vec<Parked<B>>, Option<Cause>), Cause> {
    let member = inputs[0].block.member.clone();
    let shape = inputs[0].strided.shape.clone();
    let len = shape.num_elements() * DType::F32.size();
    let mut failure = None;
    // Each input is dropped once it is read, so that the update may write over its bytes.
    let in_memory = |inputs: Vec<Parked<B>>| {
        let runs = inputs.into_iter().map(|input| dense(&input)?.read(len));
        let outputs = update_on_host(optimizer, runs.collect::<Result<_, _>>()?);
        Ok::<_, Cause>(outputs.into_iter().map(Spill::Host).collect())
    };
    let spills: Vec<Spill> = match tier {
        Tier::Host => in_memory(inputs)?,
        Tier::File(file) => match in_chunks(file, optimizer, &inputs, len) {
            Ok(spills) => {
                member.ledger.count_written((spills.len() * len) as u64);
                drop(inputs);
                spills
            }
            Err(cause) => {
                failure = Some(cause);
                in_memory(inputs)?
            }
        },
    };
    let outputs = spills.into_iter().map(|spill| Parked {
        block: MemoryBlock::away(&member, len as u64, spill),
        strided: Strided::dense(shape.clone(), DType::F32),
    });
    Ok((outputs.collect(), failure))
}

fn in_chunks<B: MemberBackend>(
    file: &Arc<SpillFile>,
    optimizer: &Kernel,
    inputs: &[Parked<B>],
    len: usize,
) -> Result<Vec<Spill>, Cause> {
    let sources: Vec<_> = inputs.iter().map(dense).collect::<Result<_, _>>()?;
    for _ in sources.iter().filter(|s| matches!(s, Spill::File(_))) {
        inputs[0].block.member.ledger.count_read(len as u64);
    }
    let mut outputs: Vec<_> = (1..inputs.len()).map(|_| Vec::new()).collect();
    for index in 0..len.div_ceil(CHUNK_BYTES) {
        let runs = sources.iter().map(|source| source.read_chunk(index));
        let results = update_on_host(optimizer, runs.collect::<Result<_, _>>()?);
        for (chunks, bytes) in outputs.iter_mut().zip(results) {
            chunks.push(file.write(&bytes)?);
        }
    }
    let spill = |chunks: Vec<_>| Spill::File(chunks.into());
    Ok(outputs.into_iter().map(spill).collect())
}

/// Returns a shard's elements in row-major order, where the CPU can get at them.
fn dense<B: MemberBackend>(shard: &Parked<B>) -> Result<Spill, Cause> {
    if !shard.is_dense() {
        let data = shard.read(download)?;
        return Ok(Spill::Host(Arc::new(data.into_bytes())));
    }
    match shard.block.copies() {
        (_, Some(spill @ Spill::Host(_))) | (None, Some(spill)) => Ok(spill),
        (Some(memory), _) => shard.block.member.to_host(memory).map(Spill::Host),
        (None, None) => unreachable!("a block that is away has a spill"),
    }
}

/// Returns whether the member's own version of every fused optimizer gives the CPU's bits.
pub(super) fn agrees_with_cpu<B: MemberBackend>(member: &Member<B>) -> Result<bool, Cause> {
    for (optimizer, inputs) in Kernel::rounding_probes() {
        let upload = |data: &TensorData| B::float_from_data(data.clone(), &member.device);
        let on_device = B::run_kernel(&optimizer, inputs.iter().map(upload).collect());
        let runs = inputs.into_iter().map(|data| data.into_bytes().into());
        let on_cpu = update_on_host(&optimizer, runs.collect());
        for (tensor, expected) in on_device.into_iter().zip(on_cpu) {
            let data = download::<B>(HandleKind::Float(tensor), member.index)?;
            if data.as_bytes() != &expected[..] {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
