//! Carries out [programs](crate::program) on the members.
//!
//! Burn sends ops without waiting until something is read. So from the first collective on,
//! instructions collect in a window, in which the [scheduler](crate::schedule) knows exactly what comes
//! next. On a mesh that offloads they always do, so that it can load ahead, and on several hosts,
//! so that all work at the same time.

mod by_row;
mod compute;
mod embedding;
mod execution;
mod job;
mod offload;
mod pending;
mod promise;
mod room;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use burn_shard_kernels::MemberBackend;
pub(crate) use job::{Job, Origin};
pub(crate) use promise::Promise;
use rustc_hash::FxHashMap;

use crate::{
    comm::{self, Communicator},
    hosts::Hosts,
    member::Members,
    observe::Activity,
    program::Action,
    schedule::{self, Step},
    store::Store,
};
use offload::Offloading;
use pending::Pending;

/// The instructions at which a window is run, though nothing is read.
const WINDOW: usize = 512;

/// The scheduler's budget is this fraction of all that the mesh holds, which is about one layer's
/// weights, within the limits below.
pub(crate) const BUDGET_DIVISOR: u64 = 48;
const MIN_BUDGET: u64 = 4 << 10;
/// Beyond these, a larger call saves no more time on the CPU, and on GPUs.
const MAX_BUDGET_IN_MEMORY: u64 = 16 << 20;
const MAX_BUDGET_BETWEEN_DEVICES: u64 = 64 << 20;

pub(crate) struct Runtime<B: MemberBackend> {
    pub members: Members<B>,
    /// The calls of the communicator so far.
    pub collectives: u64,
    pub scheduling_time: Duration,
    /// The collectives so far, fused or not.
    requests: u64,
    communicator: Box<dyn Communicator<B>>,
    window: Vec<Pending<B>>,
    offloading: Option<Offloading<B>>,
}

impl<B: MemberBackend> Runtime<B> {
    pub fn new(devices: Vec<B::Device>, hosts: Option<Arc<Hosts>>) -> Self {
        let members = Members::new(devices, hosts);
        Self {
            communicator: comm::communicator(&members),
            members,
            collectives: 0,
            requests: 0,
            scheduling_time: Duration::ZERO,
            window: Vec::new(),
            offloading: None,
        }
    }

    /// Promises the outputs of a job. If it fails, they carry its error.
    pub fn submit(&mut self, job: Arc<Job>, inputs: Vec<Promise<B>>) -> Vec<Promise<B>> {
        let always_waits = self.offloading.is_some() || self.members.hosts().is_some();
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
            let is_collective = matches!(instruction.action, Action::Collective(_));
            if self.window.is_empty() && !is_collective && !always_waits {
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

    /// Schedules and runs all pending instructions. A GPU has then only queued the work.
    pub fn flush(&mut self) {
        if self.window.is_empty() {
            return;
        }
        if let Some(hosts) = self.members.hosts() {
            hosts.send_commands();
        }
        let start = Instant::now();
        let tasks: Vec<_> = self.window.iter().map(Pending::as_task).collect();
        let steps = schedule::schedule(&tasks, self.budget(), self.communicator.overlaps());
        if let Some(offloading) = &mut self.offloading {
            offloading.begin(&steps, &self.window, &self.members);
        }
        self.scheduling_time += start.elapsed();

        let mut window: Vec<_> = self.window.drain(..).map(Some).collect();
        let take = |pending: &mut Option<Pending<B>>| pending.take().expect("a task ends once");
        for step in steps {
            let members = &self.members;
            match (step, &mut self.offloading) {
                (Step::Run(task), None) => take(&mut window[task]).run(members),
                (Step::Run(task), Some(offloading)) => {
                    offloading.run(take(&mut window[task]), members);
                }
                (Step::Start(bucket), _) => self.start(&bucket, &mut window),
                (Step::Finish(task), None) => take(&mut window[task]).finish(members),
                (Step::Finish(task), Some(offloading)) => {
                    offloading.finish(take(&mut window[task]), members);
                }
            }
        }
        self.communicator.forget_before(self.requests);
    }

    pub fn store(&mut self) -> Option<&mut Store<B>> {
        Some(&mut self.offloading.as_mut()?.store)
    }

    pub fn store_ref(&self) -> Option<&Store<B>> {
        Some(&self.offloading.as_ref()?.store)
    }

    /// Waits until all that need not stay on the members has left.
    pub fn settle(&mut self) {
        if let Some(offloading) = &mut self.offloading {
            self.members
                .timed(Activity::Offload, || offloading.store.settle());
        }
    }

    /// Replaces the store. The mesh must have no tensors.
    pub fn set_store(&mut self, store: Option<Store<B>>) {
        self.flush();
        self.offloading = store.map(|store| Offloading {
            store,
            uses: FxHashMap::default(),
        });
    }

    fn budget(&self) -> usize {
        let most = if B::SYNCHRONOUS {
            MAX_BUDGET_IN_MEMORY
        } else {
            MAX_BUDGET_BETWEEN_DEVICES
        };
        if let Some(hosts) = self.members.hosts() {
            // All must schedule alike, and none knows what the others hold.
            let limit = self.store_ref().and_then(|store| store.residency.limit);
            let least_share = limit.unwrap_or(u64::MAX) / hosts.most_members() as u64;
            return (least_share / BUDGET_DIVISOR).min(most) as usize;
        }
        let reports = self.members.all().iter().map(|m| m.ledger.report());
        let total: u64 = reports.map(|r| r.held_bytes + r.offloaded_bytes).sum();
        let share = self.store_ref().and_then(Store::share);
        let within_limit = share.unwrap_or(u64::MAX) / BUDGET_DIVISOR;
        (total / BUDGET_DIVISOR)
            .clamp(MIN_BUDGET, most)
            .min(within_limit) as usize
    }

    fn start(&mut self, bucket: &[usize], window: &mut [Option<Pending<B>>]) {
        let mut has_room = Ok(());
        if let Some(offloading) = &mut self.offloading {
            let bucket: Vec<_> = bucket.iter().flat_map(|task| &window[*task]).collect();
            has_room = offloading.prepare_start(&bucket, &self.members);
        }
        let mut started = Vec::new();
        let mut requests = Vec::new();
        for &task in bucket {
            let pending = window[task].as_mut().expect("a task starts before it ends");
            let inputs = pending.take_inputs().and_then(|inputs| match &has_room {
                Ok(()) => Ok(inputs),
                Err(cause) => Err(pending.job.error(cause.clone())),
            });
            match inputs {
                Ok(mut inputs) => {
                    let shards = inputs.remove(0).unparked().into_shards();
                    started.push(task);
                    requests.push(pending.request(self.requests, shards));
                }
                Err(error) => {
                    let request = pending.request(self.requests, vec![None; self.members.count()]);
                    self.communicator.abandon(&request, &error);
                    pending.transfer = Some(Err(error));
                }
            }
            self.requests += 1;
        }
        self.collectives += 1;
        let members = &self.members;
        let name = requests.first().map_or("none", |own| own.collective.into());
        let start = || members.guard(|| self.communicator.start(requests, members));
        let transfers = members.timed(Activity::Collective(name), start);
        let transfers =
            transfers.unwrap_or_else(|cause| started.iter().map(|_| Err(cause.clone())).collect());
        for (task, transfer) in started.into_iter().zip(transfers) {
            let pending = window[task].as_mut().expect("it has just started");
            pending.transfer = Some(transfer.map_err(|cause| pending.job.error(cause)));
        }
    }
}
