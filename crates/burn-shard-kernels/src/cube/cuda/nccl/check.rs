//! Checks a group's collectives against the CPU, on parts of unequal lengths in buffers that CubeCL
//! rounds up.

use std::ops::Range;

use burn_backend::{DType, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use burn_flex::FlexTensor;
use burn_ir::HandleKind;

use super::Group;
use crate::{
    Collectives, Incoming, Outgoing, Peers, Prepared,
    cube::{
        cuda::guard::{self, Host},
        unwrap,
    },
};

/// The peers of a process that holds all the members, with their number.
pub(super) struct Alone(pub usize);

impl Peers for Alone {
    fn own(&self) -> Range<usize> {
        0..self.0
    }

    fn members(&self) -> usize {
        self.0
    }

    fn all(&self, own: bool) -> bool {
        own
    }

    fn of_first(&self, own: Vec<u8>) -> Vec<u8> {
        own
    }
}

/// A sender's `index`th test input, whose values every host can compute.
#[derive(Clone, Copy)]
struct TestTensor {
    sender: usize,
    index: usize,
}

impl TestTensor {
    fn shape(self) -> [usize; 1] {
        [900 + 4 * (self.index % 8)]
    }

    fn seed(self) -> u32 {
        ((self.sender << 16) + self.index) as u32
    }

    fn on_host(self) -> FlexTensor {
        guard::on_host(&self.shape(), DType::F32, self.seed())
    }

    fn on_device(self, group: &Group) -> Option<CubeTensor> {
        let device = group
            .devices
            .get(self.sender.checked_sub(group.own.start)?)?;
        Some(guard::input(device, &self.shape(), DType::F32, self.seed()).0)
    }

    fn outgoing(self, group: &Group) -> Outgoing<CubeBackend> {
        Outgoing {
            sender: self.sender,
            shape: self.shape().into(),
            dtype: DType::F32,
            tensor: self.on_device(group).map(HandleKind::Float),
        }
    }
}

/// Checks all three collectives. Every host makes every call before it looks at a result, so that a
/// wrong result on one host leaves no other waiting.
pub(super) fn check(group: &Group, peers: &dyn Peers) -> Result<(), String> {
    let members = group.members;
    let of_two = |sender| [sender, sender + 1].map(|index| TestTensor { sender, index });
    let tensors = || (0..members).flat_map(of_two);

    let outgoing = tensors().map(|tensor| tensor.outgoing(group));
    let gathered = begin(group.all_gather(outgoing.collect()), peers)?;

    let slices_of = |sender| {
        let slices = (0..members).map(|index| TestTensor { sender, index });
        slices.filter_map(|slice| slice.on_device(group)).collect()
    };
    let slices = group.own.clone().map(slices_of).collect();
    let sums = begin(group.reduce_scatter(slices), peers)?;

    let next = |tensor: &TestTensor| (tensor.sender + 1) % members;
    let outgoing = tensors().map(|tensor| (tensor.outgoing(group), vec![next(&tensor)]));
    let passed_on = begin(group.exchange(outgoing.collect()), peers)?;

    for copies in gathered {
        compare(copies, tensors())?;
    }
    for (index, sum) in group.own.clone().zip(sums) {
        let terms = (0..members).map(|sender| TestTensor { sender, index }.on_host());
        guard::compare(
            sum,
            terms.reduce(Host::float_add).expect("there are members"),
        )?;
    }
    for (member, copies) in group.own.clone().zip(passed_on) {
        compare(copies, tensors().filter(|tensor| next(tensor) == member))?;
    }
    Ok(())
}

fn begin<T>(prepared: Option<Prepared<T>>, peers: &dyn Peers) -> Result<Vec<T>, String> {
    let all_are_ready = peers.all(prepared.is_some());
    let begin = prepared.filter(|_| all_are_ready);
    let results = begin.ok_or("a device has no memory for it")?();
    let arrived = |incoming: Incoming<T>| {
        (incoming.wait)();
        incoming.result
    };
    Ok(results.into_iter().map(arrived).collect())
}

fn compare(
    copies: Vec<HandleKind<CubeBackend>>,
    tensors: impl Iterator<Item = TestTensor>,
) -> Result<(), String> {
    let mut pairs = copies.into_iter().zip(tensors);
    pairs.try_for_each(|(copy, tensor)| guard::compare(unwrap(copy).0, tensor.on_host()))
}
