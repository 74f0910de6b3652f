//! What the members do for one op, as plain data. The planner writes it, and the runtime follows it.

use std::{fmt, ops::Range};

use burn_backend::{DType, Shape};

use crate::{
    Partition, Placement,
    placement::Region,
    rules::{Combine, Factor},
};

/// Instructions on values. Each value is made once and used at most once, so an instruction may
/// write over its inputs.
#[derive(Debug)]
pub(crate) struct Program {
    /// The op's inputs come first.
    pub values: Vec<Value>,
    pub instructions: Vec<Instruction>,
    pub outputs: Vec<ValueId>,
    /// Whether it gathers its inputs and runs the op whole, for want of a better way.
    pub falls_back: bool,
}

/// An index into [`Program::values`].
pub(crate) type ValueId = usize;

/// A tensor without its elements.
#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub shape: Shape,
    pub dtype: DType,
    pub layout: Layout,
}

/// What each member has of a value.
#[derive(Clone, Debug)]
pub(crate) enum Layout {
    /// A tensor that could outlast the program.
    Placed(Placement),
    /// An operand: the region that each member reads, if any.
    Regions(Vec<Option<Region>>),
    /// A partial result from each member that took turns of a loop.
    Partial(Partition),
}

impl Layout {
    pub fn region(&self, member: usize) -> Option<Region> {
        match self {
            Self::Placed(placement) => placement.region(member),
            Self::Regions(regions) => regions[member].clone(),
            Self::Partial(turns) => turns.region(member).map(|_| Region::Whole),
        }
    }
}

impl Value {
    /// # Panics
    ///
    /// If it is an operand or a partial result.
    pub fn placement(&self) -> &Placement {
        match &self.layout {
            Layout::Placed(placement) => placement,
            other => panic!("a value that is {other} has no placement"),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Instruction {
    pub action: Action,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
}

#[derive(Debug)]
pub(crate) enum Action {
    /// Makes a recipe of the op's random numbers.
    Draw,
    /// Makes a recipe of zeros, for an input of which the op reads only the shape.
    Blank,
    /// Makes a recipe of the op on the inputs. `steps` counts its ops, with those of the inputs.
    Defer { factors: Vec<Factor>, steps: usize },
    /// Rounds a tensor that was kept in `f32` to the output's dtype.
    Round,
    /// Passes ids on, or fails if one is outside a table of this many rows.
    CheckIds { rows: usize },
    /// Gives the input the output's layout.
    Move(Movement),
    /// Each member that has a region of the outputs makes it from its regions of the inputs.
    Compute(Work),
    /// Combines partial results in member order: a reduce-scatter, or an all-reduce.
    Reduce(Combine),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Movement {
    /// The members have their regions already.
    Keep,
    /// From a recipe.
    Build,
    /// From each member's own replica.
    Cut,
    /// From slices to the whole.
    AllGather,
    /// From slices to other slices.
    Exchange,
}

#[derive(Debug)]
pub(crate) enum Work {
    /// The op itself. A member that has no region of an input takes zeros.
    Op,
    /// The op's assignment, to those rows of the `window` along `dim` that are the member's.
    Assign { dim: usize, window: Range<usize> },
    /// Joins the regions that the member has along `dim`.
    Join { dim: usize },
    /// `[table, ids]` to the vectors of the ids among the member's rows, and zeros for the others.
    LookUp,
    /// `[grad, ids]` to the member's rows of the table's gradient.
    AddUp,
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = |ids: &[ValueId]| ids.iter().map(|id| format!(" %{id}")).collect::<String>();
        for (id, value) in self.values.iter().enumerate() {
            let mut instructions = self.instructions.iter();
            let source = match instructions.find(|instruction| instruction.outputs.contains(&id)) {
                Some(made) => format!("{}{}", made.action.name(value), names(&made.inputs)),
                None => "input".to_owned(),
            };
            let (dtype, shape) = (value.dtype.name(), value.shape.as_slice());
            writeln!(f, "%{id} = {source:<18} {dtype}{shape:?} {}", value.layout)?;
        }
        write!(f, "return{}", names(&self.outputs))
    }
}

impl Action {
    fn name(&self, output: &Value) -> &'static str {
        match self {
            Self::Draw => "draw",
            Self::Blank => "blank",
            Self::Defer { .. } => "defer",
            Self::Round => "round",
            Self::CheckIds { .. } => "check-ids",
            Self::Move(Movement::Keep) => "keep",
            Self::Move(Movement::Build) => "build",
            Self::Move(Movement::Cut) => "cut",
            Self::Move(Movement::AllGather) => "all-gather",
            Self::Move(Movement::Exchange) => "exchange",
            Self::Compute(Work::Op) => "compute",
            Self::Compute(Work::Assign { .. }) => "assign",
            Self::Compute(Work::Join { .. }) => "join",
            Self::Compute(Work::LookUp) => "look-up",
            Self::Compute(Work::AddUp) => "add-up",
            Self::Reduce(_) if *output.placement() == Placement::Replicated => "all-reduce",
            Self::Reduce(_) => "reduce-scatter",
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let regions = match self {
            Self::Placed(placement) => return placement.fmt(f),
            Self::Partial(_) => return f.write_str("partial"),
            Self::Regions(regions) => regions.iter(),
        };
        let regions = regions.map(|region| match region {
            None => "-".to_owned(),
            Some(Region::Whole) => "all".to_owned(),
            Some(Region::Slice(dim, rows)) => format!("[{}{rows:?}]", ".., ".repeat(*dim)),
        });
        f.write_str(&regions.collect::<Vec<_>>().join(" | "))
    }
}
