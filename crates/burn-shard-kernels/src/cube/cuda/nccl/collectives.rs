//! NCCL's all-gather and reduce-scatter.
//!
//! Both take parts of one size, so each device first packs its tensors into a buffer. That is also a
//! buffer that is new to the copying stream, which waits for no other.

use std::ffi::c_int;

use burn_backend::{DType, ops::FloatTensorOps};
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use burn_flex::FlexTensor;
use cudarc::driver::sys::CUstream;

use super::{
    copying_stream, index,
    library::{BYTES, Communicator, FLOAT32, NCCL, Nccl, SUM, groups, succeeded},
    packing::{buffer, in_a_row, room_for, view, write},
};
use crate::cube::{
    cuda::{
        guard::{self, FastPath, Host},
        stream::{enqueue, flush},
    },
    fault,
};

/// Whether NCCL serves these devices as a group. It takes no device twice.
pub(in crate::cube) fn serve(devices: &[CubeDevice]) -> bool {
    let Some(indices) = devices.iter().map(index).collect::<Option<Vec<_>>>() else {
        return false;
    };
    let repeats = (0..indices.len()).any(|nth| indices[..nth].contains(&indices[nth]));
    if repeats || indices.len() < 2 {
        return false;
    }
    NCCL.as_ref().is_some_and(|nccl| {
        guard::passes(&devices[0], FastPath::Collectives(indices.clone()), || {
            nccl.connect(&indices)?;
            check(devices)
        })
    })
}

/// Runs both on parts of unequal lengths, in buffers that CubeCL rounds up.
fn check(devices: &[CubeDevice]) -> Result<(), String> {
    let parts_of = |(sender, device): (usize, &CubeDevice)| -> (Vec<_>, Vec<_>) {
        let seed = |part: usize| (sender * devices.len() + part) as u32;
        let part = |part| guard::input(device, &[900 + 4 * part], DType::F32, seed(part));
        (0..devices.len()).map(part).unzip()
    };
    let (parts, on_host): (Vec<_>, Vec<Vec<FlexTensor>>) =
        devices.iter().enumerate().map(parts_of).unzip();
    let no_memory = "a device has no memory for it";

    for copies in all_gather(devices, &parts).ok_or(no_memory)? {
        for (got, want) in copies.into_iter().zip(on_host.iter().flatten()) {
            guard::compare(got, want.clone())?;
        }
    }
    let sums = reduce_scatter(&parts).ok_or(no_memory)?;
    for (receiver, got) in sums.into_iter().enumerate() {
        let terms = on_host.iter().map(|parts| parts[receiver].clone());
        guard::compare(
            got,
            terms.reduce(Host::float_add).expect("there are devices"),
        )?;
    }
    Ok(())
}

/// See [`MemberBackend::all_gather`](crate::MemberBackend::all_gather).
pub(in crate::cube) fn all_gather(
    devices: &[CubeDevice],
    tensors: &[Vec<CubeTensor>],
) -> Option<Vec<Vec<CubeTensor>>> {
    let room = |own: &Vec<CubeTensor>| own.iter().map(room_for).sum();
    let part: usize = tensors.iter().map(room).max()?;
    let pack = |(device, own): (&CubeDevice, &Vec<CubeTensor>)| {
        let packed = buffer(device, part);
        for (start, tensor) in in_a_row(own, 0) {
            write(&packed, start, tensor);
        }
        packed
    };
    let inputs: Vec<_> = devices.iter().zip(tensors).map(pack).collect();
    let outputs = call(
        &inputs,
        part * devices.len(),
        move |nccl, at, own, stream| {
            // SAFETY: the input holds one part, and the output one for each device.
            unsafe { (nccl.all_gather)(at[0], at[1], part, BYTES, own.handle(), stream) }
        },
    )?;
    let unpack = |output: &CubeTensor| {
        let senders = tensors.iter().enumerate();
        let places = senders.flat_map(|(sender, own)| in_a_row(own, sender * part));
        places
            .map(|(start, like)| view(output, start, like))
            .collect()
    };
    Some(outputs.iter().map(unpack).collect())
}

/// See [`MemberBackend::reduce_scatter`](crate::MemberBackend::reduce_scatter).
pub(in crate::cube) fn reduce_scatter(slices: &[Vec<CubeTensor>]) -> Option<Vec<CubeTensor>> {
    let part = slices[0].iter().map(room_for).max()?;
    let pack = |own: &Vec<CubeTensor>| {
        let packed = buffer(&own[0].device, part * own.len());
        for (receiver, slice) in own.iter().enumerate() {
            write(&packed, receiver * part, slice);
        }
        packed
    };
    let inputs: Vec<_> = slices.iter().map(pack).collect();
    let len = part / size_of::<f32>();
    let outputs = call(&inputs, part, move |nccl, at, own, stream| {
        // SAFETY: the output holds one part, and the input one for each device.
        unsafe { (nccl.reduce_scatter)(at[0], at[1], len, FLOAT32, SUM, own.handle(), stream) }
    })?;
    let sums = outputs.iter().zip(&slices[0]);
    Some(sums.map(|(output, like)| view(output, 0, like)).collect())
}

/// Queues a collective on the device of each input, with the addresses of that and of a new output.
/// CubeCL keeps both until the stream has done it.
///
/// `None` if any buffer has failed. CubeCL would skip that device, and the rest would wait for ever.
fn call<F>(inputs: &[CubeTensor], output_bytes: usize, collective: F) -> Option<Vec<CubeTensor>>
where
    F: Fn(&Nccl, [u64; 2], Communicator, CUstream) -> c_int + Copy + Send + 'static,
{
    let nccl = NCCL.as_ref().expect("callers ask `serve`");
    let indices = inputs.iter().map(|input| index(&input.device));
    let indices: Vec<_> = indices.collect::<Option<_>>()?;
    inputs.iter().try_for_each(fault::check).ok()?;
    copying_stream().executes(|| {
        let output = |input: &CubeTensor| buffer(&input.device, output_bytes);
        let outputs: Vec<_> = inputs.iter().map(output).collect();
        outputs.iter().try_for_each(fault::check).ok()?;

        let groups = groups();
        for ((input, output), &own) in inputs.iter().zip(&outputs).zip(&groups[&indices]) {
            let handle = Some(&output.handle);
            enqueue(
                &output.client,
                &[&input.handle],
                handle,
                move |stream, at| {
                    let buffers = [at.inputs[0], at.output.expect("it has one")];
                    succeeded(collective(nccl, buffers, own, stream))
                },
            );
        }
        // Each call may block its thread until the others have been made.
        for output in &outputs {
            flush(&output.client);
        }
        Some(outputs)
    })
}
