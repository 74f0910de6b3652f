//! The notation of [`Rule::Factors`](super::Rule::Factors), as in `..mk ..kn -> ..mn`.
//!
//! | Sign | Meaning |
//! |---|---|
//! | `m` | A factor. If an output lacks it, that output is a sum over it. |
//! | `M` | The same, but only if the call is [unrestricted](super::Call::unrestricted). |
//! | `_` | A dimension that stays whole. |
//! | `..` | Leading dimensions, each a factor, matched from the right. |
//! | `*` | Trailing dimensions that stay whole. |
//! | `?` | Marks an input of which only the shape is read. |
//!
//! A call may have fewer operands than its rule, when the last ones are optional.

/// Dimensions with one label belong to one factor.
pub(super) type Label = isize;

fn sides(spec: &str) -> (&str, &str) {
    spec.split_once(" -> ").expect("a rule has an arrow")
}

pub(super) fn is_shape_only(spec: &str, input: usize) -> bool {
    let operand = sides(spec).0.split(' ').nth(input);
    operand.is_some_and(|operand| operand.starts_with('?'))
}

/// The label of every dimension of every input, then of every output.
pub(super) fn labels(
    spec: &str,
    unrestricted: bool,
    inputs: &[&[usize]],
    outputs: &[&[usize]],
) -> Vec<Vec<Option<Label>>> {
    let (left, right) = sides(spec);
    let inputs = left.split(' ').zip(inputs);
    let outputs = right.split(' ').zip(outputs);
    inputs
        .chain(outputs)
        .map(|(operand, shape)| operand_labels(operand, shape.len(), unrestricted))
        .collect()
}

fn operand_labels(operand: &str, rank: usize, unrestricted: bool) -> Vec<Option<Label>> {
    let operand = operand.trim_matches(['?', '*']);
    let (leading, letters) = match operand.strip_prefix("..") {
        Some(letters) => (rank.saturating_sub(letters.len()), letters),
        None => (0, operand),
    };
    let named = letters.bytes().map(|letter| {
        let usable = letter.is_ascii_lowercase() || letter.is_ascii_uppercase() && unrestricted;
        usable.then_some(Label::from(letter))
    });
    let leading = (-(leading as Label)..0).map(Some);
    let whole = std::iter::repeat(None);
    leading.chain(named).chain(whole).take(rank).collect()
}
