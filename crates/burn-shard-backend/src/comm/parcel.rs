//! What one host sends another in a collective.

use std::{hint, sync::Arc};

use burn_backend::{Bytes, DType, Shape, TensorData};
use burn_ir::HandleKind;
use burn_shard_kernels::MemberBackend;
use serde::{Deserialize, Serialize};

use super::SMALL_BYTES;
use crate::{
    error::Cause,
    hosts::{Hosts, Lane},
    member::{Member, Shard, download},
};

/// The parts that a host sends, or why it has none.
pub(super) type Parcel = Result<Vec<Packed>, String>;

/// A part on its way. The layout of a joined tensor follows that of its parts, and decides the order
/// of later sums, so a transposed part arrives transposed.
#[derive(Serialize, Deserialize)]
pub(super) struct Packed {
    shape: Shape,
    dtype: DType,
    is_transposed: bool,
    /// `None` while they travel as a message of their own, right after the parcel.
    bytes: Option<Bytes>,
}

impl Packed {
    pub fn new<B: MemberBackend>(shard: Shard<B>) -> Result<Self, Cause> {
        let member = shard.member;
        let tensor = shard.into_tensor();
        let (tensor, is_transposed) = match tensor {
            HandleKind::Float(float) if B::take_apart(tensor.clone()).1.is_transposed() => {
                (HandleKind::Float(B::float_transpose(float)), true)
            }
            tensor => (tensor, false),
        };
        let (bytes, shape, dtype) = download::<B>(tensor, member)?.into_parts();
        // A GPU's bytes are read when they are first looked at, which must not be left to MPI's thread.
        hint::black_box(&*bytes);
        Ok(Self {
            shape,
            dtype,
            is_transposed,
            bytes: Some(bytes),
        })
    }

    /// Returns it as a shard of its sender, whose ledger on this host nobody reads.
    pub fn unpack<B: MemberBackend>(self, sender: &Member<B>) -> Shard<B> {
        let bytes = self.bytes.expect("it was received whole");
        let shard = sender.upload(TensorData::from_bytes(bytes, self.shape, self.dtype));
        if !self.is_transposed {
            return shard;
        }
        sender.adopt(HandleKind::Float(B::float_transpose(shard.into_float())))
    }
}

/// Sends the parcel for the request with this number.
pub(super) fn send(hosts: &Hosts, to: usize, number: u64, mut parcel: Parcel) {
    let take_large = |part: &mut Packed| part.bytes.take_if(|bytes| bytes.len() > SMALL_BYTES);
    let large: Vec<_> = parcel.iter_mut().flatten().filter_map(take_large).collect();
    hosts.send(to, Lane::Shards, &(number, parcel));
    for bytes in large {
        hosts.send_bytes(to, Lane::Shards, Arc::new(bytes));
    }
}

/// The next parcel from a host, with the number of its request.
pub(super) fn receive(hosts: &Hosts, from: usize) -> (u64, Parcel) {
    let (number, mut parcel): (u64, Parcel) = hosts.receive(from, Lane::Shards);
    for part in parcel.iter_mut().flatten() {
        let receive = || Bytes::from_bytes_vec(hosts.receive_bytes(from, Lane::Shards));
        part.bytes.get_or_insert_with(receive);
    }
    (number, parcel)
}
