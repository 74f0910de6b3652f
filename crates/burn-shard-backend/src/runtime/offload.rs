//! A window's steps on a mesh that has a [store](crate::store): inputs are brought, and results parked.

use std::sync::Arc;

use burn_backend::DType;
use burn_shard_kernels::MemberBackend;
use rustc_hash::FxHashMap;

use super::{Pending, Promise, promise::Slot, room::on_each};
use crate::{
    error::{Cause, Error},
    member::Members,
    observe::Activity,
    program::Value,
    schedule::Step,
    store::{ParkedShards, Store},
    tensor::Content,
};

pub(super) struct Offloading<B: MemberBackend> {
    pub store: Store<B>,
    /// The steps that use each value that the window is yet to make, by the id of its promise.
    pub uses: FxHashMap<usize, Vec<u64>>,
}

impl<B: MemberBackend> Offloading<B> {
    /// Tells the store what each step will need.
    pub fn begin(&mut self, steps: &[Step], window: &[Pending<B>], members: &Members<B>) {
        self.uses.clear();
        for (step, number) in steps.iter().zip(self.store.next_step()..) {
            let tasks = match step {
                Step::Run(task) if self.may_update_away(&window[*task], members) => continue,
                Step::Run(task) => std::slice::from_ref(task),
                Step::Start(bucket) => bucket,
                Step::Finish(_) => continue,
            };
            for input in tasks.iter().flat_map(|task| &window[*task].inputs) {
                if input.is_pending() {
                    self.uses.entry(input.id()).or_default().push(number);
                } else if let Some(shards) = input.parked() {
                    self.store.expect(shards, number);
                }
            }
        }
    }

    /// Takes a step in which an instruction runs.
    pub fn run(&mut self, mut pending: Pending<B>, members: &Members<B>) {
        let outputs = match pending.take_inputs() {
            Ok(inputs) => {
                let outputs = self.outputs_of(&pending, inputs, members);
                outputs.map_err(|cause| pending.job.error(cause))
            }
            Err(error) => {
                self.store.skip_step();
                Err(error)
            }
        };
        self.keep_promises(pending, outputs);
    }

    fn outputs_of(
        &mut self,
        pending: &Pending<B>,
        inputs: Vec<Slot<B>>,
        members: &Members<B>,
    ) -> Result<Vec<Slot<B>>, Cause> {
        let growth = on_each(members, |growth| pending.growth_of_run(&inputs, growth));
        if self.may_update_away(pending, members) {
            let shards = || inputs.iter().filter_map(Slot::parked);
            let is_here = shards().flatten().flatten().all(|s| s.is_on_device());
            if !is_here || !self.store.can_keep(&growth) {
                return self.update_away(pending, inputs, members);
            }
            let step = self.store.next_step();
            shards().for_each(|shards| self.store.expect(shards, step));
        }
        self.take_step(&growth, members)?;
        pending.call(inputs.into_iter().map(Slot::unparked).collect(), members)
    }

    fn take_step(&mut self, growth: &[u64], members: &Members<B>) -> Result<(), Cause> {
        members.timed(Activity::Offload, || self.store.take_step(growth))
    }

    fn may_update_away(&self, pending: &Pending<B>, members: &Members<B>) -> bool {
        if pending.optimizer().is_none() || pending.input_values().any(|v| v.dtype != DType::F32) {
            return false;
        }
        let weight = pending.input_values().next().expect("it has a weight");
        let sizes = on_each(members, |growth| growth.regions([weight]));
        let largest = sizes.into_iter().max();
        largest.is_some_and(|bytes| bytes > 0 && self.store.updates_away(bytes))
    }

    fn update_away(
        &mut self,
        pending: &Pending<B>,
        inputs: Vec<Slot<B>>,
        members: &Members<B>,
    ) -> Result<Vec<Slot<B>>, Cause> {
        self.store.skip_step();
        let optimizer = pending.optimizer().expect("it is an update");
        let shards = |slot: Slot<B>| match slot.into_content() {
            Content::Parked(shards) => shards,
            _ => unreachable!("an update's inputs are placed first"),
        };
        let inputs: Vec<ParkedShards<B>> = inputs.into_iter().map(shards).collect();
        let outputs = members.timed(Activity::Offload, || {
            self.store.update(optimizer, inputs, members)
        })?;
        let outputs = outputs.into_iter().map(Content::Parked);
        Ok(outputs.map(Slot::Held).collect())
    }

    /// Takes a step in which collectives start, before they take their inputs.
    pub fn prepare_start(
        &mut self,
        bucket: &[&Pending<B>],
        members: &Members<B>,
    ) -> Result<(), Cause> {
        let growth = on_each(members, |growth| {
            let of_start =
                |own: &&Pending<B>| growth.of_start(own.collective(), own.collective_output());
            bucket.iter().map(of_start).sum()
        });
        self.take_step(&growth, members)
    }

    /// Takes a step in which a collective finishes.
    pub fn finish(&mut self, mut pending: Pending<B>, members: &Members<B>) {
        let growth = on_each(members, |growth| {
            growth.of_finish(pending.collective(), pending.collective_output())
        });
        let has_room = self.take_step(&growth, members);
        let outputs = match has_room {
            Err(cause) if matches!(pending.transfer, Some(Ok(_))) => Err(pending.job.error(cause)),
            _ => pending.deliver(members),
        };
        self.keep_promises(pending, outputs);
    }

    fn keep_promises(&mut self, pending: Pending<B>, outputs: Result<Vec<Slot<B>>, Arc<Error>>) {
        let outputs = outputs.map(|slots| {
            let outputs = pending.output_values().zip(&pending.outputs).zip(slots);
            let park = |((value, promise), slot): ((&Value, _), _)| {
                self.park(slot, promise, value.layout.is_state())
            };
            outputs.map(park).collect()
        });
        pending.keep_promises(outputs);
    }

    fn park(&mut self, slot: Slot<B>, promise: &Promise<B>, is_state: bool) -> Slot<B> {
        let shards = match slot {
            Slot::Held(Content::Shards(shards)) => self.store.park(shards, is_state),
            Slot::Held(Content::Parked(shards)) => shards,
            other => return other,
        };
        for step in self.uses.remove(&promise.id()).unwrap_or_default() {
            self.store.expect(&shards, step);
        }
        Slot::Held(Content::Parked(shards))
    }
}
