//! NCCL's all-gather and reduce-scatter, and its sends and receives as one group of calls.
//!
//! Each device first packs its tensors into a buffer, since the first two take parts of one size.

use burn_backend::TensorMetadata;
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use burn_ir::HandleKind;

use super::{
    Group, library,
    packing::{Place, Row, buffer},
    share::{Share, Site},
};
use crate::{Collectives, Outgoing, Prepared, cube::inner};

type Copies = Vec<HandleKind<CubeBackend>>;

impl Collectives<CubeBackend> for Group {
    fn all_gather(&self, tensors: Vec<Outgoing<CubeBackend>>) -> Option<Prepared<Copies>> {
        let (rows, places) = self.lay_out(tensors.iter());
        let part = rows.iter().map(Row::bytes).max()?;
        let share = |input| Share {
            input,
            output_bytes: part * self.members,
            // SAFETY: the input holds one part, and the output one for each member.
            call: move |at: Site| unsafe {
                (at.communicator).all_gather(at.input, at.output, part, at.stream)
            },
        };
        let inputs = self.pack(tensors.iter().zip(&places), |_| part);
        let in_output = |(tensor, place): (&Outgoing<_>, Place)| place.after(tensor.sender * part);
        let places: Vec<_> = tensors.iter().zip(places).map(in_output).collect();
        self.prepare(inputs.into_iter().map(share).collect(), move |_, output| {
            places.iter().map(|place| place.copy_in(output)).collect()
        })
    }

    fn reduce_scatter(&self, slices: Vec<Vec<CubeTensor>>) -> Option<Prepared<CubeTensor>> {
        let mut rows = vec![Row::default(); self.members];
        let place = |(row, slice): (&mut Row, &CubeTensor)| row.add(slice.shape(), slice.dtype);
        let places: Vec<_> = rows.iter_mut().zip(&slices[0]).map(place).collect();
        let part = rows.iter().map(Row::bytes).max()?;
        let share = |own: &Vec<CubeTensor>| {
            let input = buffer(&own[0].device, part * self.members);
            for (receiver, (slice, place)) in own.iter().zip(&places).enumerate() {
                place.clone().after(receiver * part).write(&input, slice);
            }
            Share {
                input,
                output_bytes: part,
                call: move |at: Site| {
                    let len = part / size_of::<f32>();
                    // SAFETY: the output holds one part, and the input one for each member.
                    unsafe { (at.communicator).reduce_scatter(at.input, at.output, len, at.stream) }
                },
            }
        };
        let shares = slices.iter().map(share).collect();
        self.prepare(shares, move |member, output| places[member].view(output))
    }

    fn exchange(
        &self,
        tensors: Vec<(Outgoing<CubeBackend>, Vec<usize>)>,
    ) -> Option<Prepared<Copies>> {
        let outgoing = || tensors.iter().map(|(tensor, _)| tensor);
        let (rows, places) = self.lay_out(outgoing());
        let inputs = self.pack(outgoing().zip(&places), |member| rows[member].bytes());

        let mut arriving = Vec::new();
        let share = |(member, input)| {
            let (mut sends, mut receives, mut row) = (Vec::new(), Vec::new(), Row::default());
            for ((tensor, receivers), place) in tensors.iter().zip(&places) {
                if tensor.sender == member {
                    sends.extend(receivers.iter().map(|receiver| (*receiver, place.clone())));
                }
                if receivers.contains(&member) {
                    receives.push((tensor.sender, row.add(tensor.shape.clone(), tensor.dtype)));
                }
            }
            arriving.push(receives.clone());
            Share {
                input,
                output_bytes: row.bytes(),
                call: move |at: Site| send_and_receive(&at, &sends, &receives),
            }
        };
        let shares = self.own.clone().zip(inputs).map(share).collect();
        let first = self.own.start;
        self.prepare(shares, move |member, output| {
            let places = arriving[member - first].iter();
            places.map(|(_, place)| place.copy_in(output)).collect()
        })
    }
}

impl Group {
    /// Puts the tensors of each sender in a row. Gives those rows, and each tensor's place in its own.
    fn lay_out<'a>(
        &self,
        tensors: impl Iterator<Item = &'a Outgoing<CubeBackend>>,
    ) -> (Vec<Row>, Vec<Place>) {
        let mut rows = vec![Row::default(); self.members];
        let places = tensors.map(|t| rows[t.sender].add(t.shape.clone(), t.dtype));
        let places = places.collect();
        (rows, places)
    }

    /// A buffer for each member of this host, of so many bytes and with its tensors in their places.
    fn pack<'a>(
        &self,
        tensors: impl Iterator<Item = (&'a Outgoing<CubeBackend>, &'a Place)>,
        bytes: impl Fn(usize) -> usize,
    ) -> Vec<CubeTensor> {
        let own = self.devices.iter().zip(self.own.clone());
        let buffers: Vec<_> = own.map(|(device, m)| buffer(device, bytes(m))).collect();
        for (outgoing, place) in tensors {
            if let Some(tensor) = &outgoing.tensor {
                place.write(&buffers[outgoing.sender - self.own.start], inner(tensor));
            }
        }
        buffers
    }
}

/// Takes each peer with a place in the input, or in the output.
fn send_and_receive(
    at: &Site,
    sends: &[(usize, Place)],
    receives: &[(usize, Place)],
) -> Result<(), String> {
    library::grouped(|| {
        for (peer, place) in sends {
            let start = at.input + place.start as u64;
            // SAFETY: the place lies within the input.
            unsafe { at.communicator.send(start, place.bytes(), *peer, at.stream) }?;
        }
        for (peer, place) in receives {
            let start = at.output + place.start as u64;
            // SAFETY: the place lies within the output.
            unsafe { (at.communicator).receive(start, place.bytes(), *peer, at.stream) }?;
        }
        Ok(())
    })
}
