//! A weight that comes to a mesh whole, and of which each member keeps its slice.

use burn_backend::TensorData;
use burn_ir::TensorId;
use burn_shard_kernels::MemberBackend;

use super::{Engine, Planned, command::Command};
use crate::{
    error::Error,
    hosts::{Offer, Source},
    layout::Placement,
    observe::Role,
    tensor::Recipe,
};

impl<B: MemberBackend> Engine<B> {
    /// Makes a tensor in a weight's placement. `source` says where the data was read from.
    pub fn upload(
        &mut self,
        id: TensorId,
        data: TensorData,
        source: Option<Source>,
    ) -> Result<(), Error> {
        let members = &self.runtime.members;
        let placement = Placement::at_rest(data.shape(), members.count());
        match members.hosts().zip(placement.partition()) {
            Some((hosts, slices)) => {
                let offer = Offer::new(&data, slices, source);
                hosts.announce(|| Command::Offer(id, offer.clone()));
                offer.hand_out(&data, hosts);
            }
            None => self.announce(|| Command::Upload(id, data.clone())),
        }
        self.keep_at_rest(id, Planned::on_host(data))
    }

    pub fn accept(&mut self, id: TensorId, offer: Offer) -> Result<(), Error> {
        let slices = Recipe::Slices(offer.accept(self.hosts()).into_iter().collect());
        self.keep_at_rest(id, Planned::deferred(offer.shape, offer.dtype, slices))
    }

    fn keep_at_rest(&mut self, id: TensorId, new: Planned<B>) -> Result<(), Error> {
        let placement = Placement::at_rest(&new.shape, self.runtime.members.count());
        self.keep_moved(id, new, placement, Role::Weights)
    }
}
