//! The state of a mesh: its tensors by id, and where they are.

pub(crate) mod command;
pub(crate) mod draws;
mod expansions;
mod lineage;
mod modes;
mod ops;
mod precision;
mod reads;
mod scaling;
pub(crate) mod serve;
mod stress;
mod updates;
mod uploads;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use burn_backend::{DType, Shape, TensorData};
use burn_ir::{OperationIr, TensorId, TensorIr, TensorStatus};
use burn_shard_kernels::MemberBackend;
use burn_std::id::{IdGenerator, StreamId};
use rustc_hash::FxHashMap;

use crate::{
    autocast::Provenance,
    error::{Cause, Description, Error},
    hosts::{Hosts, Snapshots},
    layout::{Placement, Target},
    observe::Role,
    plan::{Input, Planner},
    random::Generator,
    runtime::{Promise, Runtime},
    store::Store,
    tensor::{Content, MeshTensor, Recipe, Uploads},
};
use command::Command;
use draws::Reel;
use lineage::Lineage;

/// A count for each op's name.
type Counts = BTreeMap<&'static str, u64>;

pub(crate) struct Engine<B: MemberBackend> {
    runtime: Runtime<B>,
    planner: Planner,
    tensors: FxHashMap<TensorId, Result<Planned<B>, Arc<Error>>>,
    calls: Counts,
    fallbacks: Counts,
    planning_time: Duration,
    keys: Generator,
    /// The random draws of the recomputed blocks that each stream is within, outermost first.
    reels: FxHashMap<StreamId, Vec<Reel>>,
    /// The half precision in which products run.
    autocast: Option<DType>,
    strict: bool,
    stress: Option<Generator>,
    /// The checkpoint pieces that hosts hold for each other, on a mesh of several hosts.
    snapshots: Option<Snapshots>,
}

/// A tensor whose placement is known, though its elements may be yet to come.
#[derive(Clone)]
struct Planned<B: MemberBackend> {
    shape: Shape,
    /// The dtype in which it is held. Its id may be declared [wider](crate::autocast) or [narrower](crate::wide).
    dtype: DType,
    /// If set, its elements are `f32`, and its value is what they round to in this dtype.
    rounds_to: Option<DType>,
    placement: Placement,
    /// The ops in its recipe, if it is deferred.
    steps: usize,
    content: Promise<B>,
    role: Role,
    provenance: Provenance,
    /// The weight that a stored tensor derives from, under hybrid sharding.
    lineage: Option<Lineage<B>>,
    /// For an [expansion](expansions), the ops that make it of the words, which all the above describe.
    postponed: Vec<OperationIr>,
}

impl<B: MemberBackend> Planned<B> {
    fn on_host(data: TensorData) -> Self {
        let shape = data.shape().clone();
        let dtype = data.dtype();
        Self::deferred(shape, dtype, Recipe::Host(data, Uploads::default()))
    }

    fn deferred(shape: Shape, dtype: DType, recipe: Recipe<B>) -> Self {
        Self {
            shape,
            dtype,
            rounds_to: None,
            placement: Placement::Deferred,
            steps: 0,
            content: Promise::ready(Content::Recipe(recipe.into())),
            role: Role::Activations,
            provenance: Provenance::Unrounded,
            lineage: None,
            postponed: Vec::new(),
        }
    }

    /// The tensor as the planner sees it, for an op that takes it for a `declared` dtype.
    fn as_input(&self, declared: DType) -> Input {
        Input {
            shape: self.shape.clone(),
            dtype: self.dtype,
            declared,
            placement: self.placement.clone(),
            steps: self.steps,
        }
    }

    fn describe(&self) -> Description {
        Description {
            shape: self.shape.clone(),
            placement: self.placement.clone(),
        }
    }
}

impl<B: MemberBackend> Engine<B> {
    /// Makes an engine whose members on this host have these devices.
    pub fn new(devices: Vec<B::Device>, hosts: Option<Arc<Hosts>>) -> Self {
        let runtime = Runtime::new(devices, hosts.clone());
        let mut engine = Self {
            planner: Planner::new(runtime.members.count()),
            runtime,
            tensors: FxHashMap::default(),
            calls: Counts::new(),
            fallbacks: Counts::new(),
            planning_time: Duration::ZERO,
            keys: Generator::default(),
            reels: FxHashMap::default(),
            autocast: None,
            strict: false,
            stress: None,
            snapshots: hosts.map(Snapshots::new),
        };
        engine.set_generator(Generator::new(IdGenerator::generate()));
        engine
    }

    pub fn is_idle(&self) -> bool {
        self.tensors.is_empty()
    }

    pub fn planning_time(&self) -> Duration {
        self.planning_time + self.runtime.scheduling_time
    }

    pub fn flush(&mut self) {
        self.announce(|| Command::Flush);
        self.runtime.flush();
    }

    /// Has the devices start the work that they hold back. No window runs, so no other host is told.
    pub fn start_queued(&self) {
        for member in self.runtime.members.own() {
            B::start_queued(&member.device);
        }
    }

    pub fn sync(&mut self) -> Result<(), Error> {
        self.flush();
        self.announce(|| Command::Sync);
        let synced = self.sync_own_members();
        self.agree(synced)
    }

    fn sync_own_members(&mut self) -> Result<(), Error> {
        self.runtime.settle();
        self.check_store()?;
        let waited = self.runtime.members.wait();
        waited.flatten().map_err(Error::Device)
    }

    /// Reports a write or a load of the store that has failed.
    fn check_store(&mut self) -> Result<(), Error> {
        let checked = self.runtime.store().map_or(Ok(()), Store::check);
        checked.map_err(Error::Device)
    }

    pub fn write(&mut self, id: TensorId, data: TensorData) {
        self.announce(|| Command::Write(id, data.clone()));
        let provenance = Provenance::of_data(&data, self.autocast);
        self.insert(
            id,
            Planned {
                provenance,
                ..Planned::on_host(data)
            },
        );
    }

    pub fn fail(&mut self, id: TensorId, error: Error) {
        self.announce(|| Command::Fail(id));
        self.tensors.insert(id, Err(Arc::new(error)));
    }

    pub fn alias(&mut self, new: TensorId, source: TensorId) {
        self.announce(|| Command::Alias { new, source });
        self.tensors.insert(new, self.get(source));
    }

    /// Returns whether a tensor's placement is stored, without waiting for its elements.
    pub fn is_stored(&self, id: TensorId) -> bool {
        self.get(id)
            .is_ok_and(|tensor| matches!(tensor.placement, Placement::Stored(_)))
    }

    pub fn placement(&mut self, id: TensorId) -> Result<Placement, Error> {
        let tensor = self.get(id).map_err(Arc::unwrap_or_clone)?;
        let is_expansion = !tensor.postponed.is_empty();
        let placement = self.wait_for(tensor)?.placement;
        Ok(if is_expansion {
            Placement::Deferred
        } else {
            placement
        })
    }

    /// Moves a tensor's elements between members. Its value, and so its id, stays. If that fails, the
    /// tensor stays where it was.
    pub fn place(&mut self, id: TensorId, target: Target) -> Result<(), Error> {
        self.announce(|| Command::Place(id, target.clone()));
        let tensor = self.evaluated(id).map_err(Arc::unwrap_or_clone)?;
        let members = self.runtime.members.count();
        let role = Role::of_target(&target);
        let placement = target.placement(&tensor.shape, tensor.dtype, members);
        if let Err(cause) = check(&placement, &tensor.shape, members) {
            return Err(Error::Place {
                tensor: Box::new(tensor.describe()),
                placement,
                cause,
            });
        }
        self.keep_moved(id, tensor, placement, role)
    }

    /// Gives an id the moved tensor, unless the move fails on any host.
    fn keep_moved(
        &mut self,
        id: TensorId,
        tensor: Planned<B>,
        placement: Placement,
        role: Role,
    ) -> Result<(), Error> {
        let mut placed = self.moved(Planned { role, ..tensor }, placement);
        placed.role = role;
        if role == Role::Weights {
            placed.provenance = Provenance::Parameter;
        }
        let outcome = self.wait_for(placed.clone());
        // A tensor that was there already has had no instruction to give it the role.
        self.agree(outcome)?.content.set_role(role);
        self.tensors.insert(id, Ok(placed));
        Ok(())
    }

    fn wait_for(&mut self, tensor: Planned<B>) -> Result<MeshTensor<B>, Error> {
        if tensor.content.is_pending() {
            self.flush();
        }
        let content = tensor.content.into_content();
        Ok(MeshTensor {
            shape: tensor.shape,
            dtype: tensor.dtype,
            placement: tensor.placement,
            content: content.map_err(Arc::unwrap_or_clone)?,
        })
    }

    /// Has the other hosts, if there are any, make the same call.
    fn announce(&self, command: impl FnOnce() -> Command) {
        if let Some(hosts) = self.runtime.members.hosts() {
            hosts.announce(command);
        }
    }

    /// Fails if this host or any other has.
    fn agree<T>(&self, own: Result<T, Error>) -> Result<T, Error> {
        match self.runtime.members.hosts() {
            Some(hosts) => hosts.agree(own),
            None => own,
        }
    }

    fn get(&self, id: TensorId) -> Result<Planned<B>, Arc<Error>> {
        let tensor = self.tensors.get(&id).cloned();
        tensor.unwrap_or_else(|| Err(Arc::new(Error::Missing(id))))
    }

    /// Lets go of a tensor if this is its last use.
    fn release(&mut self, ir: &TensorIr) {
        if ir.status == TensorStatus::ReadWrite {
            self.tensors.remove(&ir.id);
        }
    }

    fn insert(&mut self, id: TensorId, mut tensor: Planned<B>) {
        if let Some(draws) = &mut self.stress
            && let Some(placement) =
                stress::scramble(draws, &tensor.shape, self.runtime.members.count())
        {
            tensor = self.moved(tensor, placement);
        }
        self.tensors.insert(id, Ok(tensor));
    }
}

/// Fails if a tensor of this shape cannot be moved to the placement.
fn check(placement: &Placement, shape: &[usize], members: usize) -> Result<(), Cause> {
    match placement.partition() {
        None if *placement == Placement::Deferred => Err(Cause::NotNew),
        Some(slices) if slices.members() != members || !slices.covers(shape) => {
            Err(Cause::SlicesDoNotFit { members })
        }
        Some(_) if shape.contains(&0) => Err(Cause::NoElements),
        _ => Ok(()),
    }
}
