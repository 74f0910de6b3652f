//! The calls of rank 0's engine, which the other hosts repeat.

use std::ffi::OsString;

use burn_backend::{DType, TensorData};
use burn_ir::{OperationIr, TensorId, TensorIr};
use serde::{Deserialize, Serialize};

use crate::{hosts::Offer, layout::Target, random::Generator};

/// A call of the [`Engine`](super::Engine)'s method of the same name.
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
    SetGenerator(Generator),
    SetHybrid,
    ForgetMirrors,
    SetAutocast(Option<DType>),
    SetStrict(bool),
    SetStress(Option<u64>),
    /// The folder, or `None` for the host's memory. Serde would refuse a path that is not UTF-8.
    SetOffload(Option<OsString>),
    SetMemoryLimit(u64),
}

/// What an update does with a tensor. [`Use::Weight`] is the last of each update.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Use {
    /// It is written over, unless something else holds it.
    Overwritten,
    /// The caller has other holders of it, so it is copied.
    Copied,
    /// It is freed.
    Consumed,
    /// The update is of this weight.
    Weight {
        /// How many tensors of the weight's size it makes on the way.
        scratch: u64,
    },
}
