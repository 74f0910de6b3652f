//! What the members do for one op, as plain data. The planner writes it, and the runtime follows it.

use std::{fmt, ops::Range};

use burn_backend::{DType, Shape};
use strum::IntoStaticStr;

use crate::{
    layout::{Mirror, Partition, Placement, Region},
    rules::{Combine, Factor},
};

/// Instructions on values. Each value is made once and used at most once, so an instruction may
/// write over its inputs.
#[derive(Debug, Default)]
pub(crate) struct Program {
    /// The op's inputs come first.
    pub values: Vec<Value>,
    pub instructions: Vec<Instruction>,
    pub outputs: Vec<ValueId>,
    /// Whether it gathers its inputs and runs the op whole, for want of a better way.
    pub falls_back: bool,
    /// Whether it first moves inputs from spans to whole rows.
    pub regroups: bool,
    /// The ops in the recipe that it makes, with those of its inputs.
    pub steps: usize,
}

impl Program {
    /// Appends an instruction, and returns the ids of the values that it makes.
    pub fn push(&mut self, action: Action, inputs: &[ValueId], made: Vec<Value>) -> Vec<ValueId> {
        let first = self.values.len();
        self.values.extend(made);
        let outputs: Vec<_> = (first..self.values.len()).collect();
        self.instructions.push(Instruction {
            action,
            inputs: inputs.to_vec(),
            outputs: outputs.clone(),
        });
        outputs
    }

    pub fn values_of(&self, ids: &[ValueId]) -> impl Iterator<Item = &Value> {
        ids.iter().map(|id| &self.values[*id])
    }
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
    /// A partial result from each member that took turns of a loop. If the turns are spans, it is for
    /// the member's rows alone.
    Partial(Partition),
    /// Under hybrid sharding, what a weight is gathered from.
    Mirror(Mirror),
}

impl Layout {
    /// Whether it is a layout of weights, gradients or optimizer state.
    pub fn is_state(&self) -> bool {
        matches!(
            self,
            Self::Placed(Placement::Stored(_) | Placement::Replicated) | Self::Mirror(_)
        )
    }

    pub fn region(&self, member: usize) -> Option<Region> {
        match self {
            Self::Placed(placement) => placement.region(member),
            Self::Regions(regions) => regions[member].clone(),
            Self::Mirror(mirror) => mirror.region(member),
            Self::Partial(turns) => match turns.region(member)? {
                Region::Span(span) => Some(span.whole_rows()),
                _ => Some(Region::Whole),
            },
        }
    }
}

impl Value {
    /// Returns a value with this one's shape and dtype.
    pub fn in_layout(&self, layout: Layout) -> Self {
        Self {
            layout,
            ..self.clone()
        }
    }

    /// The size of the whole.
    pub fn bytes(&self) -> usize {
        self.shape.num_elements() * self.dtype.size()
    }

    /// A mirror has that of its tensor.
    ///
    /// # Panics
    ///
    /// If it is an operand or a partial result.
    pub fn placement(&self) -> &Placement {
        match &self.layout {
            Layout::Placed(placement) => placement,
            Layout::Mirror(mirror) => &mirror.home,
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

#[derive(Debug, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Action {
    /// Makes a recipe of the op's random numbers.
    Draw,
    /// Makes a recipe of zeros, for an input of which the op reads only the shape.
    Blank,
    /// Makes a recipe of the op on the inputs.
    Defer { factors: Vec<Factor> },
    /// Rounds a tensor that was kept in `f32` to the output's dtype.
    Round,
    /// Passes ids on, or fails if one is outside a table of this many rows.
    CheckIds { rows: usize },
    /// Each member keeps its shard, which is its region of the output already, or lets go of it.
    Keep,
    /// Each member builds its region from a recipe.
    Build,
    /// Each member cuts its region from its own replica.
    Cut,
    /// Each member that has a region of the outputs makes it from its regions of the inputs.
    #[strum(transparent)]
    Compute(Work),
    #[strum(transparent)]
    Collective(Collective),
}

/// An instruction in which members send to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Collective {
    /// From slices to the whole.
    AllGather,
    /// From slices to other slices.
    Exchange,
    /// From partial results to slices.
    ReduceScatter(Combine),
    /// From partial results to the whole.
    AllReduce(Combine),
}

impl Collective {
    pub fn reduces(self) -> bool {
        matches!(self, Self::ReduceScatter(_) | Self::AllReduce(_))
    }
}

#[derive(Debug, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Work {
    /// The op itself. A member that has no region of an input takes zeros.
    #[strum(serialize = "compute")]
    Op,
    /// The op, once for each row of the member's span.
    ByRow(Box<ByRow>),
    /// The op's assignment, to those rows of the `window` along `dim` that are the member's.
    Assign { dim: usize, window: Range<usize> },
    /// Joins the regions that the member has along `dim`.
    Join { dim: usize },
    /// `[table, ids]` to the vectors of the ids among the member's rows, and zeros for the others.
    LookUp,
    /// `[grad, ids]` to the member's rows of the table's gradient.
    AddUp,
}

/// Two loops of an op, which the members share as one.
#[derive(Debug)]
pub(crate) struct ByRow {
    /// Each member's turns of both. Its dimensions mean nothing.
    pub spans: Partition,
    pub inputs: Vec<Indexed>,
    /// Each output, and how to combine its partial results if a loop does not index it.
    pub outputs: Vec<(Indexed, Combine)>,
}

/// The dimensions of an operand that the loops over rows and over tokens index.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Indexed {
    pub rows: Option<usize>,
    pub tokens: Option<usize>,
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = |ids: &[ValueId]| ids.iter().map(|id| format!(" %{id}")).collect::<String>();
        for (id, value) in self.values.iter().enumerate() {
            let mut instructions = self.instructions.iter();
            let source = match instructions.find(|instruction| instruction.outputs.contains(&id)) {
                Some(made) => format!("{}{}", <&str>::from(&made.action), names(&made.inputs)),
                None => "input".to_owned(),
            };
            let dtype = value.dtype.name();
            let shape = value.shape.as_slice();
            writeln!(f, "%{id} = {source:<18} {dtype}{shape:?} {}", value.layout)?;
        }
        write!(f, "return{}", names(&self.outputs))
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let regions = match self {
            Self::Placed(placement) => return placement.fmt(f),
            Self::Mirror(mirror) => return write!(f, "mirrored on hosts of {:?}", mirror.hosts),
            Self::Partial(_) => return f.write_str("partial"),
            Self::Regions(regions) => regions.iter(),
        };
        let regions = regions.map(|region| match region {
            None => "-".to_owned(),
            Some(region) => region.to_string(),
        });
        f.write_str(&regions.collect::<Vec<_>>().join(" | "))
    }
}
