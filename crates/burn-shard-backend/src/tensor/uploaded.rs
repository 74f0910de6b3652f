//! What the members have uploaded of a host tensor, so that one that many ops read travels once.

use std::collections::HashMap;

use burn_backend::TensorData;
use burn_shard_kernels::MemberBackend;
use parking_lot::Mutex;

use crate::{
    layout::Region,
    member::{Member, Shard},
};

/// The last region that each member uploaded, with its shard.
#[derive(Default)]
pub(crate) struct Uploads<B: MemberBackend>(Mutex<HashMap<usize, (Region, Shard<B>)>>);

impl<B: MemberBackend> Uploads<B> {
    pub fn get(&self, data: &TensorData, member: &Member<B>, region: &Region) -> Shard<B> {
        let upload = || member.upload(region.cut(data));
        // On the CPU an upload is a copy, which the op that it is for can write over.
        if B::SYNCHRONOUS {
            return upload();
        }
        let mut uploads = self.0.lock();
        match uploads.get(&member.index) {
            Some((held, shard)) if held == region => shard.clone(),
            _ => {
                let shard = upload();
                uploads.insert(member.index, (region.clone(), shard.clone()));
                shard
            }
        }
    }
}
