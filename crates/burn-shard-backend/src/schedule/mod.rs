//! Orders a window of instructions so that collectives are few, and travel beside other work.
//!
//! Weights are gathered in buckets, and a bucket starts when the one before it is first needed.
//! Gradients wait until they fill a bucket, whose sum finishes when the next one starts. The work that
//! needs those sums is postponed meanwhile. A bucket, and what postponed work keeps alive, are each
//! held to a budget of bytes a member. The order changes no value.
//!
//! Consecutive exchanges, such as those of attention's keys and values, are fused into one call. A
//! tensor larger than the budget is a bucket by itself, and the sums that are held back start before
//! work on it, so that their inputs do not add to the peak. At most two buckets of each kind are in
//! flight.

mod task;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, mem};

pub(crate) use task::Task;
use task::TaskKind;

/// The most tasks that run early for the sake of one gather.
const MAX_PREPARATIONS: usize = 16;

/// One step of a schedule, which names tasks by their index in the window.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Run(usize),
    /// Starts collectives, as one call.
    Start(Vec<usize>),
    Finish(usize),
}

/// Takes tasks in the order of the program, and gives steps that complete them all. Without `prefetch`,
/// a bucket of gathers starts only when it is needed.
pub(crate) fn schedule(tasks: &[Task], budget: usize, prefetch: bool) -> Vec<Step> {
    let is_gather = |task: &usize| tasks[*task].kind == TaskKind::Gather;
    let mut scheduler = Scheduler {
        tasks,
        budget,
        prefetch,
        states: vec![State::Waiting; tasks.len()],
        gathers: (0..tasks.len()).filter(is_gather).collect(),
        ..Scheduler::default()
    };
    for task in 0..tasks.len() {
        scheduler.visit(task);
        scheduler.resume();
    }
    while !scheduler.queued_sums.is_empty() || !scheduler.started_sums.is_empty() {
        scheduler.start_sums();
        scheduler.finish_sums();
        scheduler.resume();
    }
    scheduler.steps
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Not reached yet.
    Waiting,
    /// Passed over, since it needs a sum that is not finished.
    Postponed,
    /// A sum that waits for its bucket to fill.
    Queued,
    Started,
    Done,
}

#[derive(Default)]
struct Scheduler<'a> {
    tasks: &'a [Task],
    budget: usize,
    prefetch: bool,
    states: Vec<State>,
    steps: Vec<Step>,
    /// The gathers that are yet to start.
    gathers: VecDeque<usize>,
    /// The first task of the last bucket of gathers to start.
    latest_gathers: usize,
    queued_sums: Vec<usize>,
    queued_bytes: usize,
    started_sums: Vec<usize>,
    /// Each task with the bytes that it keeps alive.
    postponed: Vec<(usize, usize)>,
    postponed_bytes: usize,
    /// Whether a sum has finished since the postponed tasks were last looked at.
    has_new_sums: bool,
}

impl Scheduler<'_> {
    /// Deals with the task that is next in the program.
    fn visit(&mut self, task: usize) {
        match self.tasks[task].kind {
            TaskKind::Gather => {
                // In this order, or waiting for this bucket would mean waiting for the next too.
                self.complete(task);
                if self.prefetch && task == self.latest_gathers {
                    self.start_gathers();
                }
            }
            TaskKind::Batch | TaskKind::Exchange => self.complete(task),
            TaskKind::Weights | TaskKind::Other | TaskKind::Sum => {
                if self.states[task] == State::Waiting && !self.postpone(task) {
                    self.issue(task);
                }
            }
        }
    }

    /// Takes all the steps that the task's outputs still need.
    fn complete(&mut self, task: usize) {
        if matches!(self.states[task], State::Waiting | State::Postponed) {
            self.issue(task);
        }
        if self.states[task] == State::Queued {
            self.start_sums();
        }
        if self.states[task] == State::Started {
            self.steps.push(Step::Finish(task));
            self.states[task] = State::Done;
            self.has_new_sums |= self.tasks[task].kind == TaskKind::Sum;
        }
    }

    fn complete_inputs(&mut self, task: usize) {
        for producer in self.tasks[task].producers() {
            self.complete(producer);
        }
    }

    /// Runs a task, or starts or queues a collective.
    fn issue(&mut self, task: usize) {
        self.complete_inputs(task);
        // Memory peaks at the largest weight's gradient, and partial results need not add to that.
        let Task { kind, bytes, .. } = self.tasks[task];
        if kind == TaskKind::Weights && bytes > self.budget && !self.queued_sums.is_empty() {
            self.start_sums();
        }
        match kind {
            TaskKind::Batch | TaskKind::Weights | TaskKind::Other => {
                self.steps.push(Step::Run(task));
                self.states[task] = State::Done;
            }
            TaskKind::Gather => self.start_gathers(),
            TaskKind::Sum => self.queue_sum(task),
            TaskKind::Exchange => self.start_exchanges(task),
        }
    }

    fn start(&mut self, bucket: Vec<usize>) {
        for task in &bucket {
            self.states[*task] = State::Started;
        }
        self.steps.push(Step::Start(bucket));
    }

    /// Starts as many of the next gathers as the budget holds, or else one, if their inputs can be had.
    fn start_gathers(&mut self) {
        let mut bucket = Vec::new();
        let mut bytes = 0;
        while let Some(&gather) = self.gathers.front() {
            bytes += self.tasks[gather].bytes;
            let is_full = !bucket.is_empty() && bytes > self.budget;
            if is_full || !self.can_prepare(gather) {
                break;
            }
            self.complete_inputs(gather);
            self.gathers.pop_front();
            bucket.push(gather);
        }
        if let Some(first) = bucket.first() {
            self.latest_gathers = *first;
            self.start(bucket);
        }
    }

    /// Whether a gather's input exists, or takes only a little work on weights.
    fn can_prepare(&self, gather: usize) -> bool {
        let mut needed: Vec<_> = self.missing_inputs(gather).collect();
        for _ in 0..MAX_PREPARATIONS {
            let Some(task) = needed.pop() else {
                break;
            };
            if self.tasks[task].kind != TaskKind::Weights || self.states[task] != State::Waiting {
                return false;
            }
            needed.extend(self.missing_inputs(task));
        }
        needed.is_empty()
    }

    /// Starts an exchange with those that follow it directly, such as the keys' and the values'.
    fn start_exchanges(&mut self, first: usize) {
        let can_join = |task: &usize| {
            self.tasks[*task].kind == TaskKind::Exchange
                && self.missing_inputs(*task).next().is_none()
        };
        self.start((first..self.tasks.len()).take_while(can_join).collect());
    }

    fn queue_sum(&mut self, sum: usize) {
        self.states[sum] = State::Queued;
        self.queued_sums.push(sum);
        self.queued_bytes += self.tasks[sum].bytes;
        // The next partial result is held before it is queued, so leave room for one like this.
        if self.queued_bytes + self.tasks[sum].bytes > self.budget {
            self.start_sums();
        }
    }

    fn start_sums(&mut self) {
        self.finish_sums();
        self.started_sums = mem::take(&mut self.queued_sums);
        self.queued_bytes = 0;
        if !self.started_sums.is_empty() {
            self.start(self.started_sums.clone());
        }
    }

    fn finish_sums(&mut self) {
        for sum in mem::take(&mut self.started_sums) {
            self.complete(sum);
        }
    }

    /// Passes over a task that needs an unfinished sum, if the budget holds its other inputs.
    fn postpone(&mut self, task: usize) -> bool {
        let is_done = |producer: usize| self.states[producer] == State::Done;
        let inputs = self.tasks[task].inputs.iter();
        let kept = inputs.filter(|input| input.producer.is_none_or(is_done));
        let bytes: usize = kept.map(|input| input.bytes).sum();
        if self.missing_inputs(task).next().is_none() || self.postponed_bytes + bytes > self.budget
        {
            return false;
        }
        self.states[task] = State::Postponed;
        self.postponed.push((task, bytes));
        self.postponed_bytes += bytes;
        true
    }

    /// Issues the postponed tasks whose inputs have come.
    fn resume(&mut self) {
        while mem::take(&mut self.has_new_sums) {
            for (task, bytes) in mem::take(&mut self.postponed) {
                if self.states[task] == State::Postponed {
                    if self.missing_inputs(task).next().is_some() {
                        self.postponed.push((task, bytes));
                        continue;
                    }
                    self.issue(task);
                }
                self.postponed_bytes -= bytes;
            }
        }
    }

    fn missing_inputs(&self, task: usize) -> impl Iterator<Item = usize> {
        let producers = self.tasks[task].producers();
        producers.filter(|producer| self.states[*producer] != State::Done)
    }
}
