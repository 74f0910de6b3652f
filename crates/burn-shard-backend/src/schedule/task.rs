//! An instruction, as far as scheduling goes.

use crate::{
    layout::Placement,
    program::{Action, Collective, Instruction, Layout, Program, Value, ValueId},
};

#[derive(Clone, Debug)]
pub(crate) struct Task {
    pub kind: TaskKind,
    pub inputs: Vec<TaskInput>,
    /// The size of the whole of its first output.
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct TaskInput {
    /// The task that makes it, unless it exists already.
    pub producer: Option<usize>,
    /// About what a member holds of it.
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TaskKind {
    /// Work on the batch. It keeps its order, since the rest of the pass waits for it.
    Batch,
    /// Work that makes stored slices, such as a weight's cast. It may run early or late.
    Weights,
    /// Any other work. It may run late.
    Other,
    /// An all-gather of a stored tensor, or the making of its mirror. It may start early.
    Gather,
    /// A reduction that gives no activation, such as a gradient's. It may start and finish late.
    Sum,
    /// Any other collective.
    Exchange,
}

impl Task {
    /// Describes an instruction, given the task that produces each of its inputs.
    pub fn new(
        program: &Program,
        instruction: &Instruction,
        producers: impl Iterator<Item = Option<usize>>,
    ) -> Self {
        let inputs = program.values_of(&instruction.inputs).zip(producers);
        let inputs = inputs.map(|(value, producer)| TaskInput {
            producer,
            bytes: bytes_held(value),
        });
        Self {
            kind: TaskKind::of(program, instruction),
            inputs: inputs.collect(),
            bytes: program.values[instruction.outputs[0]].bytes(),
        }
    }

    pub fn producers(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().filter_map(|input| input.producer)
    }
}

impl TaskKind {
    fn of(program: &Program, instruction: &Instruction) -> Self {
        let inputs = &instruction.inputs;
        let outputs = &instruction.outputs;
        let layout = |id: &ValueId| &program.values[*id].layout;
        let is_split = |id| matches!(layout(id), Layout::Placed(Placement::Split(_)));
        let is_mirror = |id| matches!(layout(id), Layout::Mirror(_));
        let is_stored =
            |id| matches!(layout(id), Layout::Placed(Placement::Stored(_))) || is_mirror(id);
        match &instruction.action {
            Action::Collective(Collective::AllGather) if is_stored(&inputs[0]) => Self::Gather,
            Action::Collective(_) if is_mirror(&outputs[0]) => Self::Gather,
            Action::Collective(sum) if sum.reduces() && !is_split(&outputs[0]) => Self::Sum,
            Action::Collective(_) => Self::Exchange,
            _ if inputs.iter().chain(outputs).any(is_split) => Self::Batch,
            _ if outputs.iter().all(is_stored) => Self::Weights,
            _ => Self::Other,
        }
    }
}

fn bytes_held(value: &Value) -> usize {
    match &value.layout {
        Layout::Placed(Placement::Deferred) => 0,
        Layout::Placed(Placement::Split(slices) | Placement::Stored(slices)) => {
            value.bytes() / slices.members()
        }
        Layout::Mirror(mirror) => value.bytes() / mirror.host_of(0).len(),
        _ => value.bytes(),
    }
}
