//! The state of a mesh: its tensors by id, and the path that every op takes.

use std::{
    any::Any,
    collections::{BTreeMap, HashMap},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use burn_backend::{DType, ExecutionError, Shape, TensorData};
use burn_ir::{OperationIr, TensorId, TensorIr, TensorStatus};
use burn_shard_kernels::MemberBackend;
use burn_std::id::IdGenerator;

use crate::{
    Partition, Placement, Report,
    deferred::{Generator, Recipe},
    gather::Gather,
    host::{self, Pieces},
    ledger,
    member::Members,
    plan::{Planner, Signature},
    repair::repaired,
    rules::{self, Call, Rule},
    runtime,
    tensor::MeshTensor,
    wide,
};

/// Where to put a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// As a weight: stored if it has two dimensions longer than 1, and otherwise replicated.
    Weight,
    /// As a batch: split along the first dimension that is longer than 1.
    Batch,
    /// Exactly here.
    Exact(Placement),
}

/// Why a tensor has no value. It passes to whatever is computed from the tensor.
type Failure = Arc<str>;

/// By the name of the op.
type Counts = BTreeMap<&'static str, u64>;

pub(crate) struct Engine<B: MemberBackend> {
    members: Members<B>,
    planner: Planner,
    tensors: HashMap<TensorId, Result<MeshTensor<B>, Failure>>,
    calls: Counts,
    fallbacks: Counts,
    keys: Generator,
    strict: bool,
    stress: Option<Generator>,
}

impl<B: MemberBackend> Engine<B> {
    pub fn new(devices: Vec<B::Device>) -> Self {
        Self {
            planner: Planner::new(devices.len()),
            members: Members::new(devices),
            tensors: HashMap::new(),
            calls: Counts::new(),
            fallbacks: Counts::new(),
            keys: Generator::new(IdGenerator::generate()),
            strict: false,
            stress: None,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.tensors.is_empty()
    }

    /// Forgets the counts, the seed and the modes of an earlier use.
    pub fn reset(&mut self) {
        for member in self.members.all() {
            member.ledger.reset();
        }
        self.calls.clear();
        self.fallbacks.clear();
        self.seed(IdGenerator::generate());
        (self.strict, self.stress) = (false, None);
    }

    pub fn set_strict(&mut self, strict: bool) {
        self.strict = strict;
    }

    pub fn set_stress(&mut self, seed: Option<u64>) {
        self.stress = seed.map(Generator::new);
    }

    pub fn seed(&mut self, seed: u64) {
        self.keys = Generator::new(seed);
    }

    pub fn generator(&mut self) -> &mut Generator {
        &mut self.keys
    }

    pub fn report(&self) -> Report {
        let members = self.members.all().iter();
        let owned = |counts: &Counts| {
            counts
                .iter()
                .map(|(op, n)| ((*op).to_owned(), *n))
                .collect()
        };
        Report {
            members: members.map(|member| member.ledger.report()).collect(),
            fallbacks: owned(&self.fallbacks),
            calls: owned(&self.calls),
            kernels: ledger::kernels(self.members.all().iter().map(|member| &*member.ledger)),
        }
    }

    pub fn sync(&self) -> Result<(), ExecutionError> {
        let mut members = self.members.all().iter();
        guarded(&self.members, || {
            members.try_for_each(|m| B::sync(&m.device))
        })
        .map_err(ExecutionError::with_context)?
    }

    pub fn write(&mut self, id: TensorId, data: TensorData) {
        let tensor = MeshTensor::deferred(data.shape().clone(), data.dtype(), Recipe::host(data));
        self.insert(id, Ok(tensor));
    }

    pub fn fail(&mut self, id: TensorId, reason: &str) {
        self.insert(id, Err(reason.into()));
    }

    pub fn read(&mut self, ir: &TensorIr) -> Result<TensorData, ExecutionError> {
        let tensor = self.take([ir].into_iter()).map_err(failed)?.remove(0);
        let data = guarded(&self.members, || host::read(&tensor, &self.members))
            .map_err(|reason| failed(format!("reading {tensor} failed: {reason}").into()))??;
        Ok(if wide::is_wider(tensor.dtype, ir.dtype) {
            data.convert_dtype(ir.dtype)
        } else {
            data
        })
    }

    pub fn pieces(&self, id: TensorId, dtype: DType) -> Result<Pieces, ExecutionError> {
        let tensor = self.get(id).map_err(failed)?;
        guarded(&self.members, || host::pieces(tensor, dtype, &self.members))
            .map_err(ExecutionError::with_context)
    }

    pub fn alias(&mut self, new: TensorId, source: TensorId) {
        self.tensors.insert(new, self.get(source));
    }

    pub fn placement(&self, id: TensorId) -> Result<Placement, ExecutionError> {
        Ok(self.get(id).map_err(failed)?.placement)
    }

    /// Moves a tensor's elements between members. Its value, and so its id, stays.
    pub fn place(&mut self, id: TensorId, target: Target) -> Result<(), ExecutionError> {
        let tensor = self.get(id).map_err(failed)?;
        let count = self.members.count();
        let placement = match target {
            Target::Weight => Placement::at_rest(&tensor.shape, count),
            Target::Batch => Placement::of_batch(&tensor.shape, count),
            Target::Exact(placement) => placement,
        };
        let refusal = |reason: &str| {
            let reason = format!("cannot make {tensor} {placement}: {reason}");
            ExecutionError::with_context(reason)
        };
        let fits = |slices: &Partition| {
            slices.ranges().len() == count && tensor.shape.get(slices.dim()) == Some(&slices.len())
        };
        match placement.partition() {
            None if placement == Placement::Deferred => {
                return Err(refusal("only a new tensor is deferred"));
            }
            Some(slices) if !fits(slices) => {
                let reason = format!("the slices must be {count} and cover the dimension");
                return Err(refusal(&reason));
            }
            Some(_) if tensor.shape.contains(&0) => return Err(refusal("it has no elements")),
            _ => {}
        }
        let place = || tensor.clone().place(placement.clone(), &self.members);
        let placed = guarded(&self.members, place).map_err(|reason| refusal(&reason))?;
        self.tensors.insert(id, Ok(placed));
        Ok(())
    }

    /// Where a tensor is, unless it has failed or does not exist.
    pub fn placement_of(&self, id: TensorId) -> Option<&Placement> {
        Some(&self.tensors.get(&id)?.as_ref().ok()?.placement)
    }

    /// On the CPU a gather would only take a core from the members. Stress mode tests it there too.
    pub fn gathers_ahead(&self) -> bool {
        self.members.count() > 1 && (!B::SYNCHRONOUS || self.stress.is_some())
    }

    /// If a gather fails here or in [`Engine::finish`], the op tries again, and reports the failure.
    pub fn begin_gather(&self, id: TensorId) -> Option<Gather<B>> {
        let stored = self.get(id).ok()?;
        guarded(&self.members, || Gather::begin(stored, &self.members)).ok()
    }

    pub fn finish(&self, gather: Gather<B>) -> Option<MeshTensor<B>> {
        guarded(&self.members, || gather.finish(&self.members)).ok()
    }

    /// Runs an op, one of whose inputs may have been `gathered`. If it fails, its outputs carry the
    /// failure, and the mesh goes on.
    pub fn register(&mut self, op: OperationIr, gathered: Option<(TensorId, MeshTensor<B>)>) {
        match &op {
            OperationIr::Init(_) => return,
            OperationIr::Drop(ir) => return drop(self.tensors.remove(&ir.id)),
            _ => {}
        }
        let op = repaired(op);
        let outputs = self.take(op.inputs()).and_then(|mut inputs| {
            let call = rules::lookup(&op);
            let name = call.name;
            *self.calls.entry(name).or_default() += 1;
            let operands: Vec<_> = (inputs.iter())
                .map(|input| (input.shape.clone(), input.placement.clone()))
                .collect();
            // Work follows a split batch wherever the weight is. Any other plan would change.
            if let Some((id, whole)) = gathered
                && let Some(index) = op.inputs().position(|ir| ir.id == id)
                && (inputs.iter()).any(|input| matches!(input.placement, Placement::Split(_)))
            {
                inputs[index] = whole;
            }
            let stream = self.members.stream();
            let run = AssertUnwindSafe(|| stream.executes(|| self.run(&op, call, inputs)));
            let outputs = catch_unwind(run).unwrap_or_else(|panic| Err(message(panic)));
            outputs.map_err(|reason| describe(name, &operands, &reason))
        });
        match outputs {
            Ok(outputs) => {
                (op.outputs().zip(outputs)).for_each(|(ir, t)| self.insert(ir.id, Ok(t)))
            }
            Err(failure) => (op.outputs()).for_each(|ir| self.insert(ir.id, Err(failure.clone()))),
        }
    }

    fn run(
        &mut self,
        op: &OperationIr,
        call: Call,
        inputs: Vec<MeshTensor<B>>,
    ) -> Result<Vec<MeshTensor<B>>, String> {
        if let Rule::Refused(reason) = call.rule {
            return Err(reason.to_owned());
        }
        let name = call.name;
        let described = inputs.iter().zip(op.inputs());
        let described = described.map(|(input, ir)| input.as_input(ir.dtype));
        let can_widen = |dtype| self.members.have_wide_matmul(dtype);
        let signature = Signature::new(op, call, described.collect(), can_widen);
        let program = self.planner.plan(signature);
        if program.falls_back {
            if self.strict {
                return Err("it would have to gather and run whole, and the mesh is strict".into());
            }
            *self.fallbacks.entry(name).or_default() += 1;
        }
        runtime::run(program, op, inputs, &self.members, &mut self.keys)
    }

    fn get(&self, id: TensorId) -> Result<MeshTensor<B>, Failure> {
        let missing = || Err(format!("{id} is not on this mesh").into());
        self.tensors.get(&id).cloned().unwrap_or_else(missing)
    }

    /// Gets the tensors, and lets go of those that are used for the last time.
    fn take<'a>(
        &mut self,
        irs: impl Iterator<Item = &'a TensorIr>,
    ) -> Result<Vec<MeshTensor<B>>, Failure> {
        let irs: Vec<_> = irs.collect();
        let tensors = irs.iter().map(|ir| self.get(ir.id)).collect();
        for ir in irs.iter().filter(|ir| ir.status == TensorStatus::ReadWrite) {
            self.tensors.remove(&ir.id);
        }
        tensors
    }

    fn insert(&mut self, id: TensorId, tensor: Result<MeshTensor<B>, Failure>) {
        let tensor = tensor.and_then(|tensor| {
            let stress = self.stress.as_mut();
            match stress.and_then(|draws| scramble(draws, &tensor.shape, self.members.count())) {
                Some(placement) => {
                    guarded(&self.members, || tensor.place(placement, &self.members))
                        .map_err(Failure::from)
                }
                None => Ok(tensor),
            }
        });
        self.tensors.insert(id, tensor);
    }
}

/// A pseudo-random placement, or `None` to leave the tensor as it is.
fn scramble(draws: &mut Generator, shape: &[usize], members: usize) -> Option<Placement> {
    let sliced = match draws.below(6) {
        0 => return None,
        _ if shape.is_empty() || shape.contains(&0) => return Some(Placement::Replicated),
        1 => return Some(Placement::Replicated),
        2 | 3 => Placement::Split,
        _ => Placement::Stored,
    };
    let dim = draws.below(shape.len());
    let mut bounds: Vec<_> = (1..members).map(|_| draws.below(shape[dim] + 1)).collect();
    bounds.extend([0, shape[dim]]);
    bounds.sort_unstable();
    let lens = bounds.windows(2).map(|pair| pair[1] - pair[0]);
    Some(sliced(Partition::new(dim, lens)))
}

/// Does member work on the mesh's stream, and turns a panic into its message.
fn guarded<B: MemberBackend, R>(
    members: &Members<B>,
    work: impl FnOnce() -> R,
) -> Result<R, String> {
    catch_unwind(AssertUnwindSafe(|| members.stream().executes(work))).map_err(message)
}

fn message(panic: Box<dyn Any + Send>) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
    text.unwrap_or("a panic without a message").to_owned()
}

fn describe(name: &str, operands: &[(Shape, Placement)], reason: &str) -> Failure {
    let operands: Vec<_> = (operands.iter())
        .map(|(shape, placement)| format!("{:?} {placement}", shape.as_slice()))
        .collect();
    format!("{name} of ({}) failed: {reason}", operands.join("; ")).into()
}

fn failed(failure: Failure) -> ExecutionError {
    ExecutionError::with_context(failure.to_string())
}
