//! The programs of [hybrid sharding](crate::engine::lineage). An op is planned as usual, and then takes
//! the mirrors of the weights that it would gather, so no placement and no order of a sum changes.

use std::sync::Arc;

use burn_backend::DType;

use super::Planner;
use crate::{
    layout::{Mirror, Placement},
    program::{Action, Collective, Layout, Program, Value, Work},
};

/// Whether a value is one of which hosts can keep a mirror.
pub(crate) fn mirrored(value: &Value) -> bool {
    matches!(&value.layout, Layout::Placed(home @ Placement::Stored(_)) if !home.is_in_spans())
}

/// Whether a program does one thing to each slice of a stored tensor, and leaves it the same indices.
pub(crate) fn keeps_slices(program: &Program) -> bool {
    let ([instruction], [input, output]) = (&program.instructions[..], &program.values[..]) else {
        return false;
    };
    let len = |value: &Value| Some(value.placement().partition()?.len());
    matches!(instruction.action, Action::Compute(Work::Op))
        && mirrored(input)
        && mirrored(output)
        && len(input) == len(output)
}

impl Planner {
    /// From now on, programs gather from mirrors. It takes the number of each host's members.
    pub fn mirror_on(&mut self, hosts: Arc<[usize]>) {
        self.programs.clear();
        self.hosts = Some(hosts);
    }

    pub fn has_mirrors(&self) -> bool {
        self.hosts.is_some()
    }

    /// The program that makes a weight's mirror. It casts first, so that fewer bytes travel.
    pub fn mirroring(&self, weight: &Value, dtype: DType) -> Program {
        let cast = Value {
            dtype,
            ..weight.clone()
        };
        let mirror = self.as_mirror(&cast);
        let round = (dtype != weight.dtype).then_some((Action::Round, cast));
        let exchange = (Action::Collective(Collective::Exchange), mirror);
        chain(weight.clone(), round.into_iter().chain([exchange]))
    }

    /// Repeats on a mirror of this dtype a program that [keeps slices](keeps_slices).
    pub fn view_of_mirror(&self, view: &Program, dtype: DType) -> Program {
        let [input, output] = [0, 1].map(|id| Value {
            dtype,
            ..self.as_mirror(&view.values[id])
        });
        chain(input, [(Action::Compute(Work::Op), output)])
    }

    /// Has a program take the mirrors of those of its first `inputs` values that it gathers.
    pub(super) fn gather_from_mirrors(&self, program: &mut Program, inputs: usize) {
        for instruction in &program.instructions {
            if let Action::Collective(Collective::AllGather) = instruction.action
                && let id = instruction.inputs[0]
                && id < inputs
                && mirrored(&program.values[id])
            {
                program.values[id] = self.as_mirror(&program.values[id]);
            }
        }
    }

    fn as_mirror(&self, value: &Value) -> Value {
        let hosts = self.hosts.clone().expect("the mesh has mirrors");
        let home = value.placement().clone();
        value.in_layout(Layout::Mirror(Mirror { home, hosts }))
    }
}

/// A program in which each action makes a value of the one before.
fn chain(input: Value, steps: impl IntoIterator<Item = (Action, Value)>) -> Program {
    let mut program = Program::default();
    program.values.push(input);
    let mut last = vec![0];
    for (action, value) in steps {
        last = program.push(action, &last, vec![value]);
    }
    program.outputs = last;
    program
}
