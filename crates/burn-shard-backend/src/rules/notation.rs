//! Reads the notation in which a [`Rule`](burn_shard_kernels::Rule) spells out its factors.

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
