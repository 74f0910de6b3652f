//! How the work of an op may be divided among the members of a mesh.

use std::fmt;

/// How the members' partial results make the result, when the shared loop is a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Combine {
    /// The sum. For booleans, any.
    Sum,
    /// The mean, weighted by the length of each member's slice.
    Mean,
    /// The product.
    Prod,
    /// The largest. For booleans, any.
    Max,
    /// The smallest. For booleans, all.
    Min,
    /// The logarithm of the sum of the exponentials.
    LogSumExp,
}

/// The loops of an op that members may divide, which are its *factors*. The *axes* are the dimensions that
/// a call names, such as that of a softmax. A kernel names none, unless it reduces: then it names all.
///
/// Some rules spell their factors out, as in `..mk ..kn -> ..mn`:
///
/// | Sign | Meaning |
/// |---|---|
/// | `m` | A factor. If an output lacks it, that output is a sum over it. |
/// | `M` | The same, but only if the op's options allow it. |
/// | `_` | A dimension that stays whole. |
/// | `..` | Leading dimensions, each a factor, matched from the right. |
/// | `*` | Trailing dimensions that stay whole. |
/// | `?` | Marks an input of which only the shape is read. |
///
/// A call may have fewer operands than its rule, when the last ones are optional.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    /// Any dimension may be divided. Operands broadcast.
    Pointwise,
    /// Any dimension but the axes.
    Along,
    /// Any dimension, with partial results along the axes.
    Reduce(Combine),
    /// Any dimension. The axes are the order of the output's.
    Permute,
    /// Dimensions that start at the same row-major offset in the input and the output.
    Reshape,
    /// Any dimension but the axis, or the list of indices.
    Select,
    /// Any dimension but the axis, or, when the update is a sum, the list of indices.
    SelectAssign,
    /// The factors are spelled out.
    Factors(&'static str),
    /// Like `Factors`, for an op that applies a weight or makes a weight's gradient. It is worth
    /// dividing even when no input is split.
    Contraction(&'static str),
    /// Like `Factors`, for the output layer, whose second operand is its weight. That is usually
    /// larger than the batch, so the batch may go to it. The first output is combined as given.
    Head(&'static str, Combine),
    /// A fused optimizer, from `[weight, gradient, state..]` to the next `[weight, state..]`. It is pointwise
    /// in the placement of the state, and works in place. The weight returns to the placement that it had.
    Update,
    /// Drawn from a counter, wherever it is needed.
    Random,
    /// Gathers its inputs, runs whole on every member, and is counted.
    Fallback,
    /// Fails, for this reason.
    Refused(&'static str),
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Factors(spec) => write!(f, "Factors `{spec}`"),
            Self::Contraction(spec) => write!(f, "Contraction `{spec}`"),
            Self::Head(spec, _) => write!(f, "Head `{spec}`"),
            Self::Refused(reason) => write!(f, "Refused: {reason}"),
            other => write!(f, "{other:?}"),
        }
    }
}
