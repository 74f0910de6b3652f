//! What a step needs to be whole. An update in place that failed would take its weight with it, so the
//! room for all of them is found before the first, and none is refused afterwards.

use std::mem;

use burn_ir::TensorId;
use burn_shard_kernels::MemberBackend;

use super::{
    Engine, Planned,
    command::{Command, Use},
};
use crate::{
    error::Error,
    layout::{Placement, Region},
};

/// A replicated weight is updated in slices, which are then gathered and joined.
const GATHERED_COPIES: u64 = 2;

impl<B: MemberBackend> Engine<B> {
    /// Fails if a tensor has failed, or if the memory limit has no room for the updates. Otherwise no
    /// op is refused room until [`Engine::end_updates`].
    pub fn begin_updates(&mut self, uses: Vec<(TensorId, Use)>) -> Result<(), Error> {
        self.flush();
        self.announce(|| Command::BeginUpdates(uses.clone()));
        let has_room = self.find_room(&uses);
        self.agree(has_room)?;
        if let Some(store) = self.runtime.store() {
            store.updating += 1;
        }
        Ok(())
    }

    pub fn end_updates(&mut self) {
        self.flush();
        self.announce(|| Command::EndUpdates);
        if let Some(store) = self.runtime.store() {
            store.updating -= 1;
        }
    }

    /// Fails if a live tensor with this id or a later one has failed.
    pub fn check_since(&mut self, first: TensorId) -> Result<(), Error> {
        self.flush();
        self.announce(|| Command::CheckSince(first));
        let ids = self.tensors.keys().filter(|id| **id >= first);
        let failed = ids.filter(|id| self.intact(**id).is_err()).min();
        self.agree(failed.map_or(Ok(()), |id| self.intact(*id).map(drop)))
    }

    /// Returns a tensor that is not pending, or the error with which it has failed.
    fn intact(&self, id: TensorId) -> Result<&Planned<B>, Error> {
        let tensor = self.tensors.get(&id).ok_or(Error::Missing(id))?;
        let tensor = tensor.as_ref().map_err(|error| Error::clone(error))?;
        tensor.content.failure().map_or(Ok(tensor), Err)
    }

    fn find_room(&mut self, uses: &[(TensorId, Use)]) -> Result<(), Error> {
        let peak = |member| self.peak_growth(uses, member);
        let peaks = (0..self.runtime.members.count()).map(peak);
        let peaks = peaks.collect::<Result<Vec<_>, _>>()?;
        let store = self.runtime.store();
        let has_room = store.map_or(Ok(()), |store| store.take_step(&peaks));
        has_room.map_err(Error::Update)
    }

    /// The most that the updates add to what a member holds now.
    fn peak_growth(&self, uses: &[(TensorId, Use)], member: usize) -> Result<u64, Error> {
        let store = self.runtime.store_ref();
        let store = store.filter(|store| store.residency.offload.is_some());
        let mut peak = 0;
        let mut grown = 0;
        let mut freed = 0;
        let mut freed_after = 0;
        // The tensors of the present update: its weight and its moments.
        let mut written = 0;
        for (id, using) in uses {
            let tensor = self.intact(*id)?;
            let size =
                |region: Region| B::allocated_bytes(&region.shape(&tensor.shape), tensor.dtype);
            let bytes = tensor.placement.region(member).map_or(0, size);
            let is_alone = tensor.content.is_alone_on(member);
            written += u64::from(matches!(using, Use::Overwritten | Use::Copied));
            match using {
                Use::Overwritten if is_alone => {}
                Use::Overwritten | Use::Copied => grown += bytes,
                Use::Consumed => freed_after += if is_alone { bytes } else { 0 },
                Use::Weight { scratch } => {
                    let gathered = u64::from(tensor.placement == Placement::Replicated);
                    let scratch = (scratch + gathered * GATHERED_COPIES) * bytes;
                    let with_gradient = mem::take(&mut written) + 1;
                    peak = peak.max(match store {
                        // Earlier updates can be offloaded again, so only this one counts.
                        Some(store) if store.updates_away(bytes) => scratch,
                        Some(_) => scratch + with_gradient * bytes,
                        None => (grown + scratch).saturating_sub(freed),
                    });
                    freed += mem::take(&mut freed_after);
                }
            }
        }
        Ok(peak)
    }
}
