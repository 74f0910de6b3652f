//! An instruction that is yet to run.

use std::{mem, sync::Arc};

use burn_shard_kernels::{Kernel, MemberBackend, Rule};

use super::{Job, Promise, execution::Execution, promise::Slot};
use crate::{
    comm::{Arrival, Request},
    error::{Cause, Error},
    member::{Members, Shard},
    observe::Activity,
    program::{Action, Collective, Instruction, Value},
    schedule::Task,
};

pub(super) struct Pending<B: MemberBackend> {
    pub job: Arc<Job>,
    pub index: usize,
    pub inputs: Vec<Promise<B>>,
    pub outputs: Vec<Promise<B>>,
    /// Set when a collective starts.
    pub transfer: Option<Result<Arrival<B>, Arc<Error>>>,
}

impl<B: MemberBackend> Pending<B> {
    pub fn instruction(&self) -> &Instruction {
        &self.job.program.instructions[self.index]
    }

    pub fn input_values(&self) -> impl Iterator<Item = &Value> {
        self.job.program.values_of(&self.instruction().inputs)
    }

    pub fn output_values(&self) -> impl Iterator<Item = &Value> {
        self.job.program.values_of(&self.instruction().outputs)
    }

    /// Returns the fused optimizer, if that is what it computes.
    pub fn optimizer(&self) -> Option<&Kernel> {
        let computes = matches!(self.instruction().action, Action::Compute(_));
        let kernel = self.job.kernel()?;
        (computes && kernel.rule() == Rule::Update).then_some(kernel)
    }

    pub fn collective_output(&self) -> &Value {
        &self.job.program.values[self.instruction().outputs[0]]
    }

    pub fn collective(&self) -> Collective {
        match self.instruction().action {
            Action::Collective(collective) => collective,
            _ => unreachable!("only collectives are started"),
        }
    }

    pub fn as_task(&self) -> Task {
        let producers = self.inputs.iter().map(Promise::producer);
        Task::new(&self.job.program, self.instruction(), producers)
    }

    pub fn take_inputs(&mut self) -> Result<Vec<Slot<B>>, Arc<Error>> {
        let inputs = mem::take(&mut self.inputs);
        inputs.into_iter().map(Promise::take).collect()
    }

    pub fn run(mut self, members: &Members<B>) {
        let outputs = self.take_inputs().and_then(|inputs| {
            let outputs = self.call(inputs, members);
            outputs.map_err(|cause| self.job.error(cause))
        });
        self.keep_promises(outputs);
    }

    fn on<'a>(&'a self, members: &'a Members<B>) -> Execution<'a, B> {
        Execution {
            job: &self.job,
            instruction: self.instruction(),
            members,
        }
    }

    pub fn call(&self, inputs: Vec<Slot<B>>, members: &Members<B>) -> Result<Vec<Slot<B>>, Cause> {
        let call = self.on(members);
        let run = || members.guard(|| call.run(inputs)).flatten();
        members.timed(Activity::Compute(self.job.name()), run)
    }

    pub fn request(&self, number: u64, shards: Vec<Option<Shard<B>>>) -> Request<B> {
        Request {
            number,
            collective: self.collective(),
            input: self.job.program.values[self.instruction().inputs[0]].clone(),
            shards,
            output: self.collective_output().layout.clone(),
        }
    }

    pub fn finish(mut self, members: &Members<B>) {
        let outputs = self.deliver(members);
        self.keep_promises(outputs);
    }

    /// The output of a collective that has started.
    pub fn deliver(&mut self, members: &Members<B>) -> Result<Vec<Slot<B>>, Arc<Error>> {
        let arrive = self.transfer.take().expect("it was started")?;
        let call = self.on(members);
        let deliver = || members.guard(|| Ok(vec![call.deliver(arrive(members)?)]));
        let outputs = members.timed(Activity::Collective(self.collective().into()), deliver);
        outputs.flatten().map_err(|cause| self.job.error(cause))
    }

    pub fn keep_promises(self, outputs: Result<Vec<Slot<B>>, Arc<Error>>) {
        match outputs {
            Ok(slots) => {
                let ids = &self.instruction().outputs;
                for ((promise, slot), id) in self.outputs.iter().zip(slots).zip(ids) {
                    let output = self.job.program.outputs.iter().position(|own| own == id);
                    if let (Some(output), Slot::Held(content)) = (output, &slot) {
                        content.set_role(self.job.role_of(output));
                    }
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
