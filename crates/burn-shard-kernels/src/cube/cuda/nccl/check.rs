//! Checks a group's collectives against the CPU, on parts of unequal lengths in buffers that CubeCL
//! rounds up.

use std::ops::Range;

use burn_backend::{DType, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_flex::FlexTensor;
use burn_ir::HandleKind;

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
}

/// Checks all three collectives. Every host makes every call before it looks at a result, so that a
/// wrong result on one host leaves no other waiting.
pub(super) fn check(
    group: &dyn Collectives<CubeBackend>,
    devices: &[CubeDevice],
    peers: &dyn Peers,
) -> Result<(), String> {
    let on_device = |tensor: TestTensor| {
        let device = devices.get(tensor.sender.checked_sub(peers.own().start)?)?;
        Some(guard::input(device, &tensor.shape(), DType::F32, tensor.seed()).0)
    };
    let to_send = |tensor: TestTensor| Outgoing {
        sender: tensor.sender,
        shape: tensor.shape().into(),
        dtype: DType::F32,
        tensor: on_device(tensor).map(HandleKind::Float),
    };
    let members = peers.members();
    let of_two = |sender| [sender, sender + 1].map(|index| TestTensor { sender, index });
    let tensors = || (0..members).flat_map(of_two);

    let gathered = begin(group.all_gather(tensors().map(to_send).collect()), peers)?;

    let slices_of = |sender| {
        let slices = (0..members).map(|index| TestTensor { sender, index });
        slices.filter_map(on_device).collect()
    };
    let slices = peers.own().map(slices_of).collect();
    let sums = begin(group.reduce_scatter(slices), peers)?;

    let next = |tensor: &TestTensor| (tensor.sender + 1) % members;
    let outgoing = tensors().map(|tensor| (to_send(tensor), vec![next(&tensor)]));
    let passed_on = begin(group.exchange(outgoing.collect()), peers)?;

    for copies in gathered {
        compare(copies, tensors())?;
    }
    for (index, sum) in peers.own().zip(sums) {
        let terms = (0..members).map(|sender| TestTensor { sender, index }.on_host());
        let want = terms.reduce(Host::float_add).expect("there are members");
        guard::compare(sum, want)?;
    }
    for (member, copies) in peers.own().zip(passed_on) {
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
