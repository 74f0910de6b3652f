//! The way of an op: from its rule to a program, which the runtime is given.

use std::{sync::Arc, time::Instant};

use burn_ir::OperationIr;
use burn_shard_kernels::{Kernel, MemberBackend};

use super::{Engine, Planned, command::Command, lineage::Lineage};
use crate::{
    autocast::Provenance,
    compat,
    error::{Cause, Error},
    layout::Placement,
    observe::Role,
    plan::{self, Signature},
    program::{Layout, Program, Value},
    rules::{self, Rule},
    runtime::{Job, Origin},
};

impl<B: MemberBackend> Engine<B> {
    /// Plans an op, and has it run. If it fails, its outputs carry the error, and the mesh goes on.
    pub fn register(&mut self, op: OperationIr) {
        self.announce(|| Command::Register(Box::new(op.clone())));
        match &op {
            OperationIr::Init(_) => return,
            OperationIr::Drop(ir) => {
                self.tensors.remove(&ir.id);
                return;
            }
            _ if self.postpones(&op) => return,
            _ => {}
        }
        let op = compat::repaired(op);
        let ids: Vec<_> = op.outputs().map(|ir| ir.id).collect();
        let inputs: Result<Vec<_>, _> = op.inputs().map(|ir| self.expanded(ir.id)).collect();
        for ir in op.inputs() {
            self.release(ir);
        }
        match inputs.and_then(|inputs| self.submit_in_precision(op, inputs)) {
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

    pub(super) fn submit_op(
        &mut self,
        ir: OperationIr,
        mut inputs: Vec<Planned<B>>,
    ) -> Result<Vec<Planned<B>>, Arc<Error>> {
        let kernel = match &ir {
            OperationIr::Custom(custom) => Kernel::from_ir(custom),
            _ => None,
        };
        let bind = || match &kernel {
            Some(kernel) => rules::of_kernel(kernel, &ir),
            None => rules::lookup(&ir),
        };
        let call = bind();
        let name = call.name;
        let rule = call.rule;
        *self.calls.entry(name).or_default() += 1;
        let mut program = self.plan(&ir, kernel.as_ref(), call, &inputs);
        if program.as_ref().is_ok_and(|program| program.regroups) {
            self.regroup(&ir, &mut inputs);
            program = self.plan(&ir, kernel.as_ref(), bind(), &inputs);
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
        let origin = Origin::Op {
            name,
            ir,
            kernel,
            key,
        };
        let mut outputs = self.submit(program, origin, inputs);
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
        kernel: Option<&Kernel>,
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
            let signature = Signature::new(op, kernel, call, inputs.collect(), can_widen);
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
                rounds_to: None,
                placement: value.placement().clone(),
                steps: program.steps,
                content,
                role: job.role_of(index),
                provenance: Provenance::Unrounded,
                lineage: lineage.flatten(),
                postponed: Vec::new(),
            }
        };
        promises.into_iter().enumerate().map(planned).collect()
    }

    /// Returns a tensor with the same value in another placement, which must not be deferred.
    pub(super) fn moved(&mut self, tensor: Planned<B>, placement: Placement) -> Planned<B> {
        let input = tensor.as_input(tensor.dtype);
        let program = plan::placing(input, placement, self.runtime.members.count());
        let provenance = tensor
            .provenance
            .at(program.values[program.outputs[0]].placement());
        let rounds_to = tensor.rounds_to;
        let mut moved = self.submit(Arc::new(program), Origin::Place, vec![tensor]);
        Planned {
            provenance,
            rounds_to,
            ..moved.remove(0)
        }
    }
}
