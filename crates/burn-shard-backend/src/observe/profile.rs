//! Where a mesh's time and memory go.
//!
//! One thread runs all of a mesh's instructions, so that thread is timed: around each op, each start
//! and finish of a collective, and each wait for the store. The rest is overhead. A CPU member joins a
//! gathered weight just before it computes, so such an op's time is divided in the proportion that the
//! members measure.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fmt,
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use parking_lot::Mutex;
use tracing::{info_span, span::EnteredSpan};

use super::role::Role;

/// How many ops a profile prints.
const SHOWN_OPS: usize = 8;

/// Where a mesh's time and memory have gone since `Mesh::set_profiling`. It prints as a table.
///
/// The four times add up to the time that has passed.
///
/// ```
/// # use burn_shard_backend::Report;
/// /// Takes what `Mesh::report` returns after `Mesh::set_profiling` and a step.
/// fn summarise(report: &Report) {
///     let Some(profile) = &report.profile else { return };
///     println!("{:.2} of the time waits", profile.collectives.div_duration_f64(profile.total()));
///     for op in profile.ops.iter().take(3) {
///         println!("{} takes {:?}", op.name, op.compute);
///     }
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Profile {
    /// The members' work on ops.
    pub compute: Duration,
    /// Starting collectives and waiting for them. On the CPU that includes their copies and sums.
    pub collectives: Duration,
    /// Waiting for offloaded tensors to be loaded or written, and updating them where they are.
    pub offload: Duration,
    /// The rest, in which the members are idle: the program itself, autodiff, planning and reads.
    pub overhead: Duration,
    /// Every op that has run, the slowest first.
    pub ops: Vec<OpTime>,
    /// What the member that held the most was holding at that moment.
    pub peak_memory: MemoryByRole,
}

/// One kind of op in a [`Profile`], which has an example.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpTime {
    /// Its name, as in [`Report::calls`](crate::Report::calls). `Place` moves a tensor between members.
    pub name: String,
    /// Its share of [`Profile::compute`].
    pub compute: Duration,
}

/// A member's bytes, by what they are for.
///
/// The first three are told apart by what `burn_shard::Optimizer` does with them. If one of Burn's
/// optimizers updates the module by itself, all three count as gradients.
///
/// ```
/// # use burn_shard_backend::MemoryByRole;
/// fn recomputing_would_help(peak: &MemoryByRole) -> bool {
///     peak.activations > peak.total() / 2
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryByRole {
    /// Weights, with their casts, masks, perturbed copies and averages.
    pub weights: u64,
    /// The gradients of sharded weights.
    pub gradients: u64,
    /// An optimizer's moments.
    pub optimizer_state: u64,
    /// The batch and what is computed from it, including the gradients of replicated vectors.
    pub activations: u64,
    /// Gathered weights, partial sums, and the results of the op that is under way.
    pub buffers: u64,
}

impl MemoryByRole {
    pub(crate) fn new(bytes: impl Fn(Role) -> u64) -> Self {
        Self {
            weights: bytes(Role::Weights),
            gradients: bytes(Role::Gradients),
            optimizer_state: bytes(Role::OptimizerState),
            activations: bytes(Role::Activations),
            buffers: bytes(Role::Buffers),
        }
    }

    /// The bytes of all roles.
    pub fn total(&self) -> u64 {
        self.weights + self.gradients + self.optimizer_state + self.activations + self.buffers
    }
}

impl Profile {
    /// The time that it covers.
    pub fn total(&self) -> Duration {
        self.compute + self.collectives + self.offload + self.overhead
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = self.total().max(Duration::from_nanos(1));
        let mut line = |name: &str, time: Duration| {
            let millis = 1e3 * time.as_secs_f64();
            let share = time.div_duration_f64(total);
            writeln!(f, "{name:<30}{millis:>10.1} ms{:>7.1}%", 100.0 * share)
        };
        line("time", total)?;
        line("  compute", self.compute)?;
        for op in self.ops.iter().take(SHOWN_OPS) {
            line(&format!("    {}", op.name), op.compute)?;
        }
        line("  waiting for collectives", self.collectives)?;
        line("  waiting for offload", self.offload)?;
        line("  overhead", self.overhead)?;

        let memory = &self.peak_memory;
        let roles = [
            ("peak memory of a member", memory.total()),
            ("  weights", memory.weights),
            ("  gradients", memory.gradients),
            ("  optimizer state", memory.optimizer_state),
            ("  activations", memory.activations),
            ("  buffers", memory.buffers),
        ];
        let lines = roles.map(|(name, bytes)| format!("{name:<30}{:>13}", ByteSize(bytes)));
        f.write_str(&lines.join("\n"))
    }
}

/// What the engine's thread is busy with.
#[derive(Clone, Copy)]
pub(crate) enum Activity {
    /// Running the op of this name.
    Compute(&'static str),
    /// Starting or finishing the collective of this name.
    Collective(&'static str),
    Offload,
}

impl Activity {
    pub fn enter(self) -> EnteredSpan {
        let span = match self {
            Self::Compute(op) => info_span!(target: "burn_shard", "compute", op),
            Self::Collective(op) => info_span!(target: "burn_shard", "collective", op),
            Self::Offload => info_span!(target: "burn_shard", "offload"),
        };
        span.entered()
    }
}

/// The clock of a mesh that is being profiled.
pub(crate) struct Profiler {
    start: Instant,
    times: Mutex<Times>,
}

#[derive(Default)]
struct Times {
    ops: BTreeMap<&'static str, Duration>,
    collectives: Duration,
    offload: Duration,
    /// The time that all members together have spent on the current instruction.
    working: Duration,
    gathering: Duration,
}

impl Profiler {
    pub fn new() -> Self {
        Self {
            start: Instant::now(),
            times: Mutex::default(),
        }
    }

    pub fn add(&self, activity: Activity, time: Duration) {
        let times = &mut *self.times.lock();
        match activity {
            Activity::Compute(op) => {
                let mut waiting = Duration::ZERO;
                if !times.gathering.is_zero() {
                    let share = times.gathering.div_duration_f64(times.working);
                    waiting = time.mul_f64(share.min(1.0)).min(time);
                }
                (times.working, times.gathering) = Default::default();
                times.collectives += waiting;
                *times.ops.entry(op).or_default() += time - waiting;
            }
            Activity::Collective(_) => times.collectives += time,
            Activity::Offload => times.offload += time,
        }
    }

    /// Adds one member's time in the current instruction.
    pub fn add_member(&self, working: Duration, of_which_gathering: Duration) {
        let mut times = self.times.lock();
        times.working += working;
        times.gathering += of_which_gathering;
    }

    pub fn profile(&self, peak_memory: MemoryByRole) -> Profile {
        let times = self.times.lock();
        let op = |(name, compute): (&&str, &Duration)| OpTime {
            name: (*name).to_owned(),
            compute: *compute,
        };
        let mut ops: Vec<_> = times.ops.iter().map(op).collect();
        ops.sort_by_key(|op| Reverse(op.compute));
        let compute = times.ops.values().sum();
        let busy = compute + times.collectives + times.offload;
        Profile {
            compute,
            collectives: times.collectives,
            offload: times.offload,
            overhead: self.start.elapsed().saturating_sub(busy),
            ops,
            peak_memory,
        }
    }
}
