//! Carries out [programs](crate::program) on the members.
//!
//! Burn sends ops without waiting until something is read. So from the first collective on,
//! instructions collect in a window, in which the [scheduler](crate::schedule) knows exactly what comes
//! next.

mod by_row;
mod call;
mod compute;
mod embedding;
mod job;
mod promise;

use std::{
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use burn_shard_kernels::MemberBackend;
pub(crate) use job::{Job, Origin};
pub(crate) use promise::Promise;
use promise::Slot;

use crate::{
    comm::{self, Communicator, Request, Transfer},
    error::Error,
    members::Members,
    program::Action,
    schedule::{self, Step, Task},
};
use call::Call;

/// The instructions at which a window is run, though nothing is read.
const WINDOW: usize = 512;

/// The scheduler's budget is this fraction of all that the mesh holds, which is about one layer's
/// weights, within the limits below.
const BUDGET_DIVISOR: u64 = 48;
const MIN_BUDGET: u64 = 4 << 10;
/// Beyond these, a larger call saves no more time on the CPU, and on GPUs.
const MAX_BUDGET_IN_MEMORY: u64 = 16 << 20;
const MAX_BUDGET_BETWEEN_DEVICES: u64 = 64 << 20;

pub(crate) struct Runtime<B: MemberBackend> {
    pub members: Members<B>,
    /// The calls of the communicator so far.
    pub collectives: u64,
    pub scheduling_time: Duration,
    communicator: Box<dyn Communicator<B>>,
    window: Vec<Pending<B>>,
}

/// An instruction that is yet to run.
struct Pending<B: MemberBackend> {
    job: Arc<Job>,
    index: usize,
    inputs: Vec<Promise<B>>,
    outputs: Vec<Promise<B>>,
    /// Set when a collective starts.
    transfer: Option<Result<Transfer<B>, Arc<Error>>>,
}

impl<B: MemberBackend> Runtime<B> {
    pub fn new(devices: Vec<B::Device>) -> Self {
        let members = Members::new(devices);
        Self {
            communicator: comm::communicator(&members),
            members,
            collectives: 0,
            scheduling_time: Duration::ZERO,
            window: Vec::new(),
        }
    }

    /// Promises the outputs of a job. If it fails, they carry its error.
    pub fn submit(&mut self, job: Job, inputs: Vec<Promise<B>>) -> Vec<Promise<B>> {
        let job = Arc::new(job);
        let mut values: Vec<_> = inputs.into_iter().map(Some).collect();
        let take = |value: &mut Option<_>| value.take().expect("a value is used once");
        for (index, instruction) in job.program.instructions.iter().enumerate() {
            let inputs = instruction.inputs.iter().map(|id| take(&mut values[*id]));
            let outputs = instruction.outputs.iter();
            let pending = Pending {
                job: job.clone(),
                index,
                inputs: inputs.collect(),
                outputs: outputs.map(|_| Promise::new(self.window.len())).collect(),
                transfer: None,
            };
            // Values are numbered in the order in which they are made.
            values.extend(pending.outputs.iter().cloned().map(Some));
            if self.window.is_empty() && !matches!(instruction.action, Action::Collective(_)) {
                pending.run(&self.members);
            } else {
                self.window.push(pending);
            }
        }
        let outputs = job.program.outputs.iter();
        let outputs = outputs.map(|id| take(&mut values[*id])).collect();
        if self.window.len() >= WINDOW {
            self.flush();
        }
        outputs
    }

    /// Keeps every promise. A GPU has then only queued the work.
    pub fn flush(&mut self) {
        if self.window.is_empty() {
            return;
        }
        let start = Instant::now();
        let tasks: Vec<_> = self.window.iter().map(Pending::as_task).collect();
        let steps = schedule::schedule(&tasks, self.budget(), self.communicator.overlaps());
        self.scheduling_time += start.elapsed();

        let mut window: Vec<_> = self.window.drain(..).map(Some).collect();
        let take = |pending: &mut Option<Pending<B>>| pending.take().expect("a task ends once");
        for step in steps {
            match step {
                Step::Run(task) => take(&mut window[task]).run(&self.members),
                Step::Start(bucket) => self.start(&bucket, &mut window),
                Step::Finish(task) => take(&mut window[task]).finish(&self.members),
            }
        }
    }

    fn budget(&self) -> usize {
        let members = self.members.all().iter();
        let held: u64 = members.map(|m| m.ledger.report().held_bytes).sum();
        let most = if B::SYNCHRONOUS {
            MAX_BUDGET_IN_MEMORY
        } else {
            MAX_BUDGET_BETWEEN_DEVICES
        };
        (held / BUDGET_DIVISOR).clamp(MIN_BUDGET, most) as usize
    }

    fn start(&mut self, bucket: &[usize], window: &mut [Option<Pending<B>>]) {
        let mut started = Vec::new();
        let mut requests = Vec::new();
        for &task in bucket {
            let pending = window[task].as_mut().expect("a task starts before it ends");
            match pending.request() {
                Ok(request) => {
                    started.push(task);
                    requests.push(request);
                }
                Err(error) => pending.transfer = Some(Err(error)),
            }
        }
        self.collectives += 1;
        let start = || self.communicator.start(requests, &self.members);
        let transfers = self.members.guard(start);
        let transfers = transfers.unwrap_or_else(|cause| vec![Err(cause); started.len()]);
        for (task, transfer) in started.into_iter().zip(transfers) {
            let pending = window[task].as_mut().expect("it has just started");
            pending.transfer = Some(transfer.map_err(|cause| pending.job.error(cause)));
        }
    }
}

impl<B: MemberBackend> Pending<B> {
    fn as_task(&self) -> Task {
        let program = &self.job.program;
        let producers = self.inputs.iter().map(Promise::producer);
        Task::new(program, &program.instructions[self.index], producers)
    }

    fn take_inputs(&mut self) -> Result<Vec<Slot<B>>, Arc<Error>> {
        let inputs = mem::take(&mut self.inputs);
        inputs.into_iter().map(Promise::take).collect()
    }

    fn run(mut self, members: &Members<B>) {
        let outputs = self.take_inputs().and_then(|inputs| {
            let call = Call::new(&self.job, self.index, members);
            let outputs = members.guard(|| call.run(inputs)).flatten();
            outputs.map_err(|cause| self.job.error(cause))
        });
        self.keep_promises(outputs);
    }

    fn request(&mut self) -> Result<Request<B>, Arc<Error>> {
        let shards = self.take_inputs()?.remove(0).into_shards();
        let program = &self.job.program;
        let instruction = &program.instructions[self.index];
        let Action::Collective(collective) = instruction.action else {
            unreachable!("only collectives are started");
        };
        Ok(Request {
            collective,
            input: program.values[instruction.inputs[0]].clone(),
            shards,
            output: program.values[instruction.outputs[0]].layout.clone(),
        })
    }

    fn finish(mut self, members: &Members<B>) {
        let transfer = self.transfer.take().expect("it was started");
        let outputs = transfer.and_then(|transfer| {
            let call = Call::new(&self.job, self.index, members);
            let outputs = members.guard(|| vec![call.deliver(transfer)]);
            outputs.map_err(|cause| self.job.error(cause))
        });
        self.keep_promises(outputs);
    }

    fn keep_promises(self, outputs: Result<Vec<Slot<B>>, Arc<Error>>) {
        match outputs {
            Ok(slots) => {
                for (promise, slot) in self.outputs.iter().zip(slots) {
                    promise.keep(Ok(slot));
                }
            }
            Err(error) => {
                for promise in &self.outputs {
                    promise.keep(Err(error.clone()));
                }
            }
        }
    }
}
