//! What leaves a mesh: values, the pieces of checkpoints, and the report. Rank 0 gets all of it, and the
//! other hosts answer with their part.

use std::sync::Arc;

use burn_backend::{DType, TensorData};
use burn_ir::{TensorId, TensorIr};
use burn_shard_kernels::MemberBackend;
use serde::de::DeserializeOwned;

use super::{Engine, Planned, command::Command};
use crate::{
    error::Error,
    hosts::Hosts,
    layout::Placement,
    member::ledger,
    observe::{MemberReport, Report},
    tensor::read::{self, Pieces},
    wide,
};

impl<B: MemberBackend> Engine<B> {
    /// Reads a tensor into a new one, which any thread can then read without running an instruction.
    /// No other host has that one, so it is only for reading.
    pub fn download(&mut self, ir: &TensorIr, copy: TensorId) {
        let tensor = self.read(ir).map(Planned::on_host);
        self.tensors.insert(copy, tensor.map_err(Arc::new));
    }

    pub fn read(&mut self, ir: &TensorIr) -> Result<TensorData, Error> {
        self.value_of(ir).inspect_err(|_| self.forget_mirrors())
    }

    fn value_of(&mut self, ir: &TensorIr) -> Result<TensorData, Error> {
        self.announce(|| Command::Read(ir.clone()));
        let planned = self.take(ir)?;
        let described = Box::new(planned.describe());
        let is_in_slices = planned.placement.partition().is_some();
        let tensor = self.wait_for(planned);
        let of_other_hosts = is_in_slices.then(|| self.answers()).transpose();
        let tensor = tensor?;
        self.check_store()?;
        let of_other_hosts = of_other_hosts?;

        let members = &self.runtime.members;
        let first = &members.own()[0];
        let data = members.guard(|| read::read(&tensor, first, of_other_hosts.unwrap_or_default()));
        let data = data.map_err(|cause| Error::Read {
            tensor: described,
            cause,
        })?;
        let data = data.map_err(Error::Device)?;
        if wide::is_wider(tensor.dtype, ir.dtype) || wide::is_wider(ir.dtype, tensor.dtype) {
            return Ok(data.convert_dtype(ir.dtype));
        }
        Ok(data)
    }

    pub fn answer_read(&mut self, ir: &TensorIr) {
        let Ok(planned) = self.take(ir) else { return };
        if planned.placement.partition().is_none() {
            return;
        }
        let shards = self.wait_for(planned).and_then(|tensor| {
            self.check_store()?;
            let shards = self.runtime.members.guard(|| read::shards(tensor));
            shards.flatten().map_err(Error::Device)
        });
        self.hosts().answer(shards);
    }

    pub fn pieces(&mut self, id: TensorId, dtype: DType) -> Result<Pieces, Error> {
        self.announce(|| Command::Pieces(id, dtype));
        let mut tensor = self.evaluated(id).map_err(Arc::unwrap_or_clone)?;
        if tensor.placement == Placement::Deferred || tensor.placement.is_in_spans() {
            let at_rest = Placement::at_rest(&tensor.shape, self.runtime.members.count());
            tensor = self.moved(tensor, at_rest);
        }
        let placement = tensor.placement.clone();
        let stream = self.runtime.members.stream;
        let tensor = self.wait_for(tensor);
        let mut pieces = tensor.map(|tensor| read::pieces(tensor, dtype, stream));
        if let Some(snapshots) = &mut self.snapshots {
            pieces = snapshots.join(pieces);
        }
        Ok((placement, pieces?))
    }

    pub fn report(&self) -> Report {
        self.announce(|| Command::Report);
        let ledgers = || self.runtime.members.own().iter().map(|m| &*m.ledger);
        let others: Vec<MemberReport> = self.answers().expect("a report cannot fail");
        let entry = |(op, count): (&&str, &u64)| ((*op).to_owned(), *count);
        Report {
            members: ledgers().map(|own| own.report()).chain(others).collect(),
            fallbacks: self.fallbacks.iter().map(entry).collect(),
            calls: self.calls.iter().map(entry).collect(),
            collectives: self.runtime.collectives,
            kernels: ledger::kernels(ledgers()),
            profile: self.runtime.members.profile(),
        }
    }

    pub fn answer_report(&self) {
        let members = self.runtime.members.own().iter();
        let reports: Vec<_> = members.map(|m| m.ledger.report()).collect();
        self.hosts().answer(Ok::<_, Error>(reports));
    }

    fn take(&mut self, ir: &TensorIr) -> Result<Planned<B>, Error> {
        let planned = self.evaluated(ir.id);
        self.release(ir);
        planned.map_err(Arc::unwrap_or_clone)
    }

    /// What the other hosts answer for their members, in member order.
    fn answers<T: DeserializeOwned>(&self) -> Result<Vec<T>, Error> {
        let Some(hosts) = self.runtime.members.hosts() else {
            return Ok(Vec::new());
        };
        let answers = hosts.answers::<Vec<T>>().map_err(Error::Device)?;
        Ok(answers.into_iter().flatten().collect())
    }

    pub(super) fn hosts(&self) -> &Hosts {
        let hosts = self.runtime.members.hosts();
        hosts.expect("only one of several hosts answers")
    }
}
