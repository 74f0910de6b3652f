//! AdamW on the CPU, for state that is not on the device. From a file it takes a chunk at a time.

use std::sync::Arc;

use burn_backend::{Bytes, DType, TensorData};
use burn_ir::HandleKind;
use burn_shard_kernels::{AdamWStep, Kernel, MemberBackend, Strided, adamw_on_host, split_mix};

use super::{
    block::{Block, Parked},
    file::{CHUNK_BYTES, SpillFile},
    tier::{Spill, Tier},
};
use crate::{error::Cause, host, member::Member};

/// Takes one member's weight, gradient and moments in `f32`, and gives the new weight and moments,
/// which are away. If the file fails they stay in host memory, and the failure comes with them.
pub(super) fn update<B: MemberBackend>(
    tier: &Tier,
    step: &AdamWStep,
    inputs: [Parked<B>; 4],
) -> Result<([Parked<B>; 3], Option<Cause>), Cause> {
    let member = inputs[0].block.member.clone();
    let shape = inputs[0].shape().clone();
    let len = shape.num_elements() * DType::F32.size();
    let mut failure = None;
    let in_memory = |inputs: [Parked<B>; 4]| {
        let [weight, grad, first, second] = inputs.map(|input| dense(&input)?.read(len));
        Ok::<_, Cause>(adamw_on_host(step, [weight?, grad?, first?, second?]).map(Spill::Host))
    };
    let spills = match tier {
        Tier::Host => in_memory(inputs)?,
        Tier::File(file) => match in_chunks(file, step, &inputs, len) {
            Ok(spills) => {
                member.ledger.count_written(3 * len as u64);
                drop(inputs);
                spills
            }
            Err(cause) => {
                failure = Some(cause);
                in_memory(inputs)?
            }
        },
    };
    let outputs = spills.map(|spill| Parked {
        block: Block::away(&member, len as u64, spill),
        strided: Strided::dense(shape.clone(), DType::F32),
    });
    Ok((outputs, failure))
}

fn in_chunks<B: MemberBackend>(
    file: &Arc<SpillFile>,
    step: &AdamWStep,
    inputs: &[Parked<B>; 4],
    len: usize,
) -> Result<[Spill; 3], Cause> {
    let [weight, grad, first, second] = inputs.each_ref().map(dense);
    let sources = [weight?, grad?, first?, second?];
    for _ in sources.iter().filter(|s| matches!(s, Spill::File(_))) {
        inputs[0].block.member.ledger.count_read(len as u64);
    }
    let mut outputs = [Vec::new(), Vec::new(), Vec::new()];
    for index in 0..len.div_ceil(CHUNK_BYTES) {
        let [weight, grad, first, second] = sources.each_ref().map(|s| s.read_chunk(index));
        let results = adamw_on_host(step, [weight?, grad?, first?, second?]);
        for (chunks, bytes) in outputs.iter_mut().zip(results) {
            chunks.push(file.write(&bytes)?);
        }
    }
    Ok(outputs.map(|chunks| Spill::File(chunks.into())))
}

/// A shard's elements in row-major order, where the CPU can get at them.
fn dense<B: MemberBackend>(shard: &Parked<B>) -> Result<Spill, Cause> {
    if !shard.is_dense() {
        let data = shard.read(host::download)?;
        return Ok(Spill::Host(Arc::new(data.into_bytes())));
    }
    let status = shard.block.status();
    let (memory, spill) = (status.memory(), status.spill.clone());
    drop(status);
    match (memory, spill) {
        (_, Some(spill @ Spill::Host(_))) | (None, Some(spill)) => Ok(spill),
        (Some(memory), _) => shard.block.member.to_host(memory).map(Spill::Host),
        (None, None) => unreachable!("a block that is away has a spill"),
    }
}

/// Whether the member's own kernel gives the CPU's bits, on numbers of all sizes. A device whose roots
/// or quotients are approximate does not, and nor does one that flushes tiny numbers to zero.
pub(super) fn agrees_with_cpu<B: MemberBackend>(member: &Member<B>) -> Result<bool, Cause> {
    const ELEMENTS: u64 = 4096;
    let step = AdamWStep {
        lr: 1e-3,
        beta_1: 0.9,
        beta_2: 0.999,
        epsilon: 1e-8,
        weight_decay: 0.1,
        grad_scale: 0.7,
        time: 3,
    };
    // The weight, the gradient and the two moments, of which the last is like a square.
    let inputs = [0, 1, 2, 3].map(|input| {
        let value = |index: u64| {
            let draw = split_mix(input, index) as i32 as f32 / i32::MAX as f32;
            let value = draw * 0.5f32.powi((index % 80) as i32);
            if input == 3 { value * value } else { value }
        };
        TensorData::new((0..ELEMENTS).map(value).collect(), [ELEMENTS as usize])
    });
    let upload = |data: &TensorData| B::float_from_data(data.clone(), &member.device);
    let on_device = B::run_kernel(&Kernel::AdamW(step), inputs.iter().map(upload).collect());
    let on_cpu: [Arc<Bytes>; 3] = adamw_on_host(&step, inputs.map(|data| data.into_bytes().into()));
    for (tensor, expected) in on_device.into_iter().zip(on_cpu) {
        let data = host::download::<B>(HandleKind::Float(tensor), member.index)?;
        if data.as_bytes() != &expected[..] {
            return Ok(false);
        }
    }
    Ok(true)
}
