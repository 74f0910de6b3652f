//! NCCL's all-gather and reduce-scatter, and its sends and receives as one group of calls.
//!
//! Each device first packs its tensors into a buffer, since the first two take parts of one size.

use burn_backend::TensorMetadata;
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use burn_ir::HandleKind;

use super::{
    Group,
    device_call::DeviceCall,
    library::{self, CallArgs},
    packing::{Packer, Segment, buffer},
};
use crate::{Collectives, Outgoing, Prepared, cube::inner, strided::as_handle};

type Copies = Vec<HandleKind<CubeBackend>>;

impl Collectives<CubeBackend> for Group {
    fn all_gather(&self, tensors: Vec<Outgoing<CubeBackend>>) -> Option<Prepared<Copies>> {
        let (packers, segments) = self.lay_out(tensors.iter());
        let part = packers.iter().map(Packer::bytes).max()?;
        let call = |input| DeviceCall {
            input,
            output_bytes: part * self.members,
            // SAFETY: the input holds one part, and the output one for each member.
            call: move |at: CallArgs| unsafe { at.all_gather(part) },
        };
        let inputs = self.pack(tensors.iter().zip(&segments), |_| part);
        let in_output =
            |(tensor, segment): (&Outgoing<_>, Segment)| segment.after(tensor.sender * part);
        let segments: Vec<_> = tensors.iter().zip(segments).map(in_output).collect();
        self.prepare(inputs.into_iter().map(call).collect(), move |_, output| {
            let views = segments.iter().map(|segment| segment.view(output));
            views.map(as_handle).collect()
        })
    }

    fn reduce_scatter(&self, slices: Vec<Vec<CubeTensor>>) -> Option<Prepared<CubeTensor>> {
        let mut packers = vec![Packer::default(); self.members];
        let segment =
            |(packer, slice): (&mut Packer, &CubeTensor)| packer.add(slice.shape(), slice.dtype);
        let segments: Vec<_> = packers.iter_mut().zip(&slices[0]).map(segment).collect();
        let part = packers.iter().map(Packer::bytes).max()?;
        let call = |own: &Vec<CubeTensor>| {
            let input = buffer(&own[0].device, part * self.members);
            for (receiver, (slice, segment)) in own.iter().zip(&segments).enumerate() {
                segment.clone().after(receiver * part).write(&input, slice);
            }
            DeviceCall {
                input,
                output_bytes: part,
                // SAFETY: the output holds one part, and the input one for each member.
                call: move |at: CallArgs| unsafe { at.reduce_scatter(part / size_of::<f32>()) },
            }
        };
        let calls = slices.iter().map(call).collect();
        self.prepare(calls, move |member, output| segments[member].view(output))
    }

    fn exchange(
        &self,
        tensors: Vec<(Outgoing<CubeBackend>, Vec<usize>)>,
    ) -> Option<Prepared<Copies>> {
        let outgoing = || tensors.iter().map(|(tensor, _)| tensor);
        let (packers, segments) = self.lay_out(outgoing());
        let inputs = self.pack(outgoing().zip(&segments), |member| packers[member].bytes());

        let mut arriving = Vec::new();
        let call = |(member, input)| {
            let mut sends = Vec::new();
            let mut receives = Vec::new();
            let mut packer = Packer::default();
            for ((tensor, receivers), segment) in tensors.iter().zip(&segments) {
                if tensor.sender == member {
                    sends.extend(receivers.iter().map(|to| (*to, segment.clone())));
                }
                if receivers.contains(&member) {
                    let segment = packer.add(tensor.shape.clone(), tensor.dtype);
                    receives.push((tensor.sender, segment));
                }
            }
            arriving.push(receives.clone());
            DeviceCall {
                input,
                output_bytes: packer.bytes(),
                call: move |at: CallArgs| send_and_receive(&at, &sends, &receives),
            }
        };
        let calls = self.own.clone().zip(inputs).map(call).collect();
        let first = self.own.start;
        self.prepare(calls, move |member, output| {
            let segments = arriving[member - first].iter();
            let views = segments.map(|(_, segment)| segment.view(output));
            views.map(as_handle).collect()
        })
    }
}

impl Group {
    /// Returns a packer for each sender, and each tensor's segment in its sender's buffer.
    fn lay_out<'a>(
        &self,
        tensors: impl Iterator<Item = &'a Outgoing<CubeBackend>>,
    ) -> (Vec<Packer>, Vec<Segment>) {
        let mut packers = vec![Packer::default(); self.members];
        let segments = tensors.map(|t| packers[t.sender].add(t.shape.clone(), t.dtype));
        let segments = segments.collect();
        (packers, segments)
    }

    /// Returns a buffer of `bytes(member)` for each member of this host, with its tensors written.
    fn pack<'a>(
        &self,
        tensors: impl Iterator<Item = (&'a Outgoing<CubeBackend>, &'a Segment)>,
        bytes: impl Fn(usize) -> usize,
    ) -> Vec<CubeTensor> {
        let own = self.devices.iter().zip(self.own.clone());
        let buffers: Vec<_> = own.map(|(device, m)| buffer(device, bytes(m))).collect();
        for (outgoing, segment) in tensors {
            if let Some(tensor) = &outgoing.tensor {
                segment.write(&buffers[outgoing.sender - self.own.start], inner(tensor));
            }
        }
        buffers
    }
}

/// Sends segments of the input to their peers, and receives segments of the output from theirs.
fn send_and_receive(
    at: &CallArgs,
    sends: &[(usize, Segment)],
    receives: &[(usize, Segment)],
) -> Result<(), String> {
    library::grouped(|| {
        for (peer, segment) in sends {
            // SAFETY: the segment lies within the input.
            unsafe { at.send(segment.start, segment.bytes(), *peer) }?;
        }
        for (peer, segment) in receives {
            // SAFETY: the segment lies within the output.
            unsafe { at.receive(segment.start, segment.bytes(), *peer) }?;
        }
        Ok(())
    })
}
