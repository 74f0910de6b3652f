//! The engine of every host but rank 0.

use std::sync::Arc;

use burn_shard_kernels::MemberBackend;

use super::{Engine, command::Command};
use crate::{error::Error, hosts::Hosts, store::Offload};

/// Makes these devices members of rank 0's mesh, until the network ends the process.
pub fn serve<B: MemberBackend>(hosts: Hosts, devices: Vec<B::Device>) -> ! {
    let hosts = Arc::new(hosts);
    let mut engine = Engine::<B>::new(devices, Some(hosts.clone()));
    loop {
        for command in hosts.wait_for_commands::<Command>() {
            command.obey(&mut engine);
        }
    }
}

impl Command {
    /// A failure reaches rank 0 within the call, or else through what is computed from it.
    fn obey<B: MemberBackend>(self, engine: &mut Engine<B>) {
        match self {
            Self::Register(op) => engine.register(*op),
            Self::Write(id, data) => engine.write(id, data),
            Self::Upload(id, data) => drop(engine.upload(id, data, None)),
            Self::Offer(id, offer) => drop(engine.accept(id, offer)),
            Self::Alias { new, source } => engine.alias(new, source),
            Self::Fail(id) => engine.fail(id, Error::Missing(id)),
            Self::Place(id, target) => drop(engine.place(id, target)),
            Self::Read(tensor) => engine.answer_read(&tensor),
            Self::Pieces(id, dtype) => drop(engine.pieces(id, dtype)),
            Self::BeginUpdates(uses) => drop(engine.begin_updates(uses)),
            Self::EndUpdates => engine.end_updates(),
            Self::CheckSince(first) => drop(engine.check_since(first)),
            Self::Flush => engine.flush(),
            Self::Sync => drop(engine.sync()),
            Self::Report => engine.answer_report(),
            Self::SetGenerator(keys) => engine.set_generator(keys),
            Self::SetHybrid => engine.set_hybrid().expect("it has rank 0's tensors"),
            Self::ForgetMirrors => engine.forget_mirrors(),
            Self::SetAutocast(half) => engine.set_autocast(half),
            Self::SetStrict(strict) => engine.set_strict(strict),
            Self::SetStress(seed) => engine.set_stress(seed),
            Self::SetOffload(None) => drop(engine.set_offload(Offload::Host)),
            Self::SetOffload(Some(path)) => drop(engine.set_offload(Offload::Folder(path.into()))),
            Self::SetMemoryLimit(bytes) => drop(engine.set_memory_limit(bytes)),
        }
    }
}
