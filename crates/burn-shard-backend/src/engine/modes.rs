//! The settings of a mesh.

use burn_backend::DType;
use burn_shard_kernels::MemberBackend;
use burn_std::id::IdGenerator;

use super::{Engine, command::Command};
use crate::{
    error::Error,
    random::Generator,
    store::{Offload, Residency, Store},
};

impl<B: MemberBackend> Engine<B> {
    /// Forgets the counts, the seed and the modes of an earlier use. The mesh must have one host.
    pub fn reset(&mut self) {
        self.runtime.set_store(None);
        for member in self.runtime.members.all() {
            member.ledger.reset();
        }
        self.runtime.members.set_profiling(false);
        self.runtime.collectives = 0;
        self.calls.clear();
        self.fallbacks.clear();
        self.keys = Generator::new(IdGenerator::generate());
        self.autocast = None;
        self.strict = false;
        self.stress = None;
    }

    /// Starts or ends a profile. No plan depends on that, so the other hosts are not told.
    pub fn set_profiling(&mut self, on: bool) {
        self.runtime.members.set_profiling(on);
    }

    pub fn set_autocast(&mut self, half: Option<DType>) {
        self.announce(|| Command::SetAutocast(half));
        self.autocast = half;
    }

    pub fn set_strict(&mut self, strict: bool) {
        self.announce(|| Command::SetStrict(strict));
        self.strict = strict;
    }

    pub fn set_stress(&mut self, seed: Option<u64>) {
        self.announce(|| Command::SetStress(seed));
        self.stress = seed.map(Generator::new);
    }

    pub fn set_offload(&mut self, offload: Offload) -> Result<(), Error> {
        let command = Command::SetOffload(match &offload {
            Offload::Folder(folder) => Some(folder.into()),
            Offload::Host => None,
        });
        self.change_residency(command, |now| now.offload = Some(offload))
    }

    pub fn set_memory_limit(&mut self, bytes: u64) -> Result<(), Error> {
        let command = Command::SetMemoryLimit(bytes);
        self.change_residency(command, |now| now.limit = Some(bytes))
    }

    /// Changes where shards may be kept. Those that exist would not follow, so there must be none.
    fn change_residency(
        &mut self,
        command: Command,
        change: impl FnOnce(&mut Residency),
    ) -> Result<(), Error> {
        if !self.is_idle() {
            return Err(Error::HasTensors("offloading and the memory limit"));
        }
        let store = self.runtime.store();
        let mut residency = store.map(|s| s.residency.clone()).unwrap_or_default();
        change(&mut residency);
        self.announce(|| command);
        let store = Store::new(residency, &self.runtime.members).map_err(Error::Device);
        let store = self.agree(store)?;
        self.runtime.set_store(Some(store));
        Ok(())
    }

    pub fn generator(&self) -> Generator {
        self.keys
    }

    pub fn set_generator(&mut self, keys: Generator) {
        self.announce(|| Command::SetGenerator(keys));
        self.keys = keys;
    }
}
