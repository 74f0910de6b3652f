//! The state of a mesh: its tensors by id, and the path that every op takes.

pub(crate) mod command;
pub(crate) mod draws;
mod lineage;
mod reads;
pub(crate) mod serve;
mod stress;
pub(crate) mod updates;
mod uploads;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use burn_backend::{DType, Shape, TensorData};
use burn_ir::{OperationIr, TensorId, TensorIr, TensorStatus};
use burn_shard_kernels::MemberBackend;
use burn_std::id::{IdGenerator, StreamId};
use rustc_hash::FxHashMap;

use crate::{
    compat,
    error::{Cause, Description, Error},
    hosts::{Hosts, Snapshots},
    layout::{Placement, Target},
    observe::Role,
    plan::{self, Input, Planner, Signature},
    program::{Layout, Program, Value},
    random::Generator,
    rules::{self, Rule},
    runtime::{Job, Origin, Promise, Runtime},
    store::{Offload, Residency, Store},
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
    strict: bool,
    stress: Option<Generator>,
    /// The checkpoint pieces that hosts hold for each other, on a mesh of several hosts.
    snapshots: Option<Snapshots>,
}

/// A tensor whose placement is known, though its elements may be yet to come.
#[derive(Clone)]
struct Planned<B: MemberBackend> {
    shape: Shape,
    dtype: DType,
    placement: Placement,
    /// The ops in its recipe, if it is deferred.
    steps: usize,
    content: Promise<B>,
    role: Role,
    /// The weight that a stored tensor derives from, under hybrid sharding.
    lineage: Option<Lineage<B>>,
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
            placement: Placement::Deferred,
            steps: 0,
            content: Promise::ready(Content::Recipe(recipe.into())),
            role: Role::Activations,
            lineage: None,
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
        self.strict = false;
        self.stress = None;
    }

    /// Starts or ends a profile. No plan depends on that, so the other hosts are not told.
    pub fn set_profiling(&mut self, on: bool) {
        self.runtime.members.set_profiling(on);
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
        self.insert(id, Planned::on_host(data));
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
        Ok(self.wait_for(tensor)?.placement)
    }

    /// Moves a tensor's elements between members. Its value, and so its id, stays. If that fails, the
    /// tensor stays where it was.
    pub fn place(&mut self, id: TensorId, target: Target) -> Result<(), Error> {
        self.announce(|| Command::Place(id, target.clone()));
        let tensor = self.get(id).map_err(Arc::unwrap_or_clone)?;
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
        let outcome = self.wait_for(placed.clone());
        // A tensor that was there already has had no instruction to give it the role.
        self.agree(outcome)?.content.set_role(role);
        self.tensors.insert(id, Ok(placed));
        Ok(())
    }

    /// Plans an op, and has it run. If it fails, its outputs carry the error, and the mesh goes on.
    pub fn register(&mut self, op: OperationIr) {
        self.announce(|| Command::Register(Box::new(op.clone())));
        match &op {
            OperationIr::Init(_) => return,
            OperationIr::Drop(ir) => {
                self.tensors.remove(&ir.id);
                return;
            }
            _ => {}
        }
        let op = compat::repaired(op);
        let ids: Vec<_> = op.outputs().map(|ir| ir.id).collect();
        let inputs: Result<Vec<_>, _> = op.inputs().map(|ir| self.get(ir.id)).collect();
        for ir in op.inputs() {
            self.release(ir);
        }
        match inputs.and_then(|inputs| self.submit_op(op, inputs)) {
            Ok(outputs) => {
                for (id, output) in ids.into_iter().zip(outputs) {
                    self.insert(id, output);
                }
            }
            Err(error) => {
                let failed = ids.into_iter().map(|id| (id, Err(error.clone())));
                self.tensors.extend(failed);
            }
        }
    }

    fn submit_op(
        &mut self,
        ir: OperationIr,
        mut inputs: Vec<Planned<B>>,
    ) -> Result<Vec<Planned<B>>, Arc<Error>> {
        let call = rules::lookup(&ir);
        let name = call.name;
        let rule = call.rule;
        *self.calls.entry(name).or_default() += 1;
        let mut program = self.plan(&ir, call, &inputs);
        if program.as_ref().is_ok_and(|program| program.regroups) {
            self.regroup(&ir, &mut inputs);
            program = self.plan(&ir, rules::lookup(&ir), &inputs);
        }
        let program = program.map_err(|cause| Error::Op {
            name,
            operands: inputs.iter().map(Planned::describe).collect(),
            cause,
        })?;
        if program.falls_back {
            *self.fallbacks.entry(name).or_default() += 1;
        }
        let key = (rule == Rule::Random).then(|| self.keys.next());
        let lineage = inputs.first().and_then(|input| input.lineage.as_ref());
        let lineage = lineage.and_then(|lineage| lineage.after(name, rule, &ir, &program));
        let mut outputs = self.submit(program, Origin::Op { name, ir, key }, inputs);
        if lineage.is_some() {
            outputs[0].lineage = lineage;
        }
        Ok(outputs)
    }

    /// Gives an op's inputs whole rows for good. The next op on them is likely to need that too, as
    /// when a loop takes one token after another.
    fn regroup(&mut self, op: &OperationIr, inputs: &mut [Planned<B>]) {
        for (input, ir) in inputs.iter_mut().zip(op.inputs()) {
            if input.placement.is_in_spans() {
                *input = self.moved(input.clone(), input.placement.by_rows(&input.shape));
                if let Some(kept) = self.tensors.get_mut(&ir.id) {
                    *kept = Ok(input.clone());
                }
            }
        }
    }

    fn plan(
        &mut self,
        op: &OperationIr,
        call: rules::BoundRule,
        inputs: &[Planned<B>],
    ) -> Result<Arc<Program>, Cause> {
        if let Rule::Refused(reason) = call.rule {
            return Err(Cause::Refused(reason));
        }
        let start = Instant::now();
        let inputs = inputs.iter().zip(op.inputs());
        let inputs = inputs.map(|(input, ir)| input.as_input(ir.dtype));
        let members = &self.runtime.members;
        // Shapes that do not fit the op reach the planner too, if the caller has not checked them.
        let program = members.guard(|| {
            let can_widen = |dtype| members.have_wide_matmul(dtype);
            let signature = Signature::new(op, call, inputs.collect(), can_widen);
            self.planner.plan(signature)
        })?;
        self.planning_time += start.elapsed();
        if program.falls_back && self.strict {
            return Err(Cause::Strict);
        }
        Ok(program)
    }

    fn submit(
        &mut self,
        program: Arc<Program>,
        origin: Origin,
        inputs: Vec<Planned<B>>,
    ) -> Vec<Planned<B>> {
        let role = inputs.iter().map(|input| input.role).max();
        let job = Job::new(program.clone(), origin, role.unwrap_or(Role::Weights));
        let content = |(input, value): (Planned<B>, &Value)| match value.layout {
            Layout::Mirror(_) => self.mirror_of(&input),
            _ => input.content,
        };
        let inputs = inputs.into_iter().zip(&program.values);
        let inputs = inputs.map(content).collect();
        let has_mirrors = self.planner.has_mirrors();
        let promises = self.runtime.submit(job.clone(), inputs);
        let planned = |(index, content): (usize, _)| {
            let value = &program.values[program.outputs[index]];
            let lineage = has_mirrors.then(|| Lineage::of_own(value, &content));
            Planned {
                shape: value.shape.clone(),
                dtype: value.dtype,
                placement: value.placement().clone(),
                steps: program.steps,
                content,
                role: job.role_of(index),
                lineage: lineage.flatten(),
            }
        };
        promises.into_iter().enumerate().map(planned).collect()
    }

    /// Returns a tensor with the same value in another placement, which must not be deferred.
    fn moved(&mut self, tensor: Planned<B>, placement: Placement) -> Planned<B> {
        let input = tensor.as_input(tensor.dtype);
        let program = plan::placing(input, placement, self.runtime.members.count());
        self.submit(Arc::new(program), Origin::Place, vec![tensor])
            .remove(0)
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

/// Whether a tensor of this shape can be moved to the placement.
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
