//! The calls of rank 0's engine, which the other hosts repeat.

use std::{ffi::OsString, sync::Arc};

use burn_backend::{DType, TensorData};
use burn_ir::{OperationIr, TensorId, TensorIr};
use burn_shard_kernels::MemberBackend;
use serde::{Deserialize, Serialize};

use super::{Hosts, Lane, Offer};
use crate::{Generator, Offload, Target, Use, engine::Engine, error::Error, store::Residency};

/// Each is named after its method of [`Engine`].
#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    Register(Box<OperationIr>),
    Write(TensorId, TensorData),
    Upload(TensorId, TensorData),
    /// An upload of which each host gets only its slices.
    Offer(TensorId, Offer),
    Alias {
        new: TensorId,
        source: TensorId,
    },
    /// The reason stays on rank 0, where the tensor is read.
    Fail(TensorId),
    Place(TensorId, Target),
    Read(TensorIr),
    Pieces(TensorId, DType),
    BeginUpdates(Vec<(TensorId, Use)>),
    EndUpdates,
    CheckSince(TensorId),
    Flush,
    Sync,
    Report,
    SetGenerator {
        seed: u64,
        drawn: u64,
    },
    SetHybrid,
    ForgetMirrors,
    SetStrict(bool),
    SetStress(Option<u64>),
    SetResidency {
        offloads: bool,
        folder: Option<OsString>,
        limit: Option<u64>,
    },
}

impl Command {
    pub fn set_residency(residency: &Residency) -> Self {
        Self::SetResidency {
            offloads: residency.offload.is_some(),
            folder: match &residency.offload {
                Some(Offload::Folder(folder)) => Some(folder.into()),
                Some(Offload::Host) | None => None,
            },
            limit: residency.limit,
        }
    }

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
            Self::SetGenerator { seed, drawn } => engine.set_generator(Generator { seed, drawn }),
            Self::SetHybrid => engine.set_hybrid().expect("it has rank 0's tensors"),
            Self::ForgetMirrors => engine.forget_mirrors(),
            Self::SetStrict(strict) => engine.set_strict(strict),
            Self::SetStress(seed) => engine.set_stress(seed),
            Self::SetResidency {
                offloads,
                folder,
                limit,
            } => {
                let tier = folder.map_or(Offload::Host, |folder| Offload::Folder(folder.into()));
                let offload = offloads.then_some(tier);
                drop(engine.change_residency(|now| *now = Residency { offload, limit }));
            }
        }
    }
}

/// Makes these devices members of rank 0's mesh, until the network ends the process.
pub fn serve<B: MemberBackend>(hosts: Hosts, devices: Vec<B::Device>) -> ! {
    let hosts = Arc::new(hosts);
    let mut engine = Engine::<B>::new(devices, Some(hosts.clone()));
    loop {
        for command in hosts.wait_for_rank_0::<Vec<Command>>(Lane::Commands) {
            command.obey(&mut engine);
        }
    }
}
