use super::{
    BoundRule, Rule,
    notation::{self, Label},
};

/// A loop of an op that members can share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Factor {
    /// The number of turns. Each dimension below is a multiple of it.
    pub len: usize,
    /// The dimension of each input that the loop indexes. The other inputs are needed whole.
    pub inputs: Vec<Option<usize>>,
    /// The dimension of each output that the loop indexes. The other outputs are partial results.
    pub outputs: Vec<Option<usize>>,
    /// Whether the first input is added to a partial result, so that only one member may count it.
    pub first_input_is_addend: bool,
}

impl BoundRule {
    /// The factors of this call that have more than one turn, outermost first.
    pub fn factors(&self, inputs: &[&[usize]], outputs: &[&[usize]]) -> Vec<Factor> {
        let shapes = [inputs, outputs].concat();
        if shapes.iter().any(|shape| shape.contains(&0)) {
            return Vec::new();
        }
        let labels = self.labels(inputs, outputs);

        let mut order: Vec<Label> = Vec::new();
        for label in labels.iter().flatten().flatten() {
            if !order.contains(label) {
                order.push(*label);
            }
        }
        // Leading dimensions are negative, and a later operand may have more of them.
        order.sort_by_key(|label| *label.min(&0));

        let factor = |label: Label| {
            // A dimension of length 1 is broadcast, so the loop does not index it.
            let mut dims: Vec<Option<usize>> = (labels.iter().zip(&shapes))
                .map(|(labels, shape)| {
                    let dim = labels.iter().position(|other| *other == Some(label));
                    dim.filter(|dim| shape[*dim] > 1)
                })
                .collect();
            let lens = dims.iter().zip(&shapes);
            let len = lens
                .filter_map(|(dim, shape)| Some(shape[(*dim)?]))
                .fold(0, gcd);
            let outputs = dims.split_off(inputs.len());
            (len > 1).then(|| Factor {
                len,
                first_input_is_addend: self.rule == Rule::SelectAssign && outputs[0].is_none(),
                inputs: dims,
                outputs,
            })
        };
        order.into_iter().filter_map(factor).collect()
    }

    fn labels(&self, inputs: &[&[usize]], outputs: &[&[usize]]) -> Vec<Vec<Option<Label>>> {
        let operands = || inputs.iter().chain(outputs);
        let by_position = |rank: usize, keep: &dyn Fn(usize) -> bool| -> Vec<Option<Label>> {
            let label = |dim| keep(dim).then_some(dim as Label);
            (0..rank).map(label).collect()
        };
        let every = |shape: &[usize]| by_position(shape.len(), &|_| true);
        let off_axes = |shape: &[usize]| by_position(shape.len(), &|dim| !self.axes.contains(&dim));

        match self.rule {
            Rule::Pointwise | Rule::Update => operands()
                .map(|shape| (-(shape.len() as Label)..0).map(Some).collect())
                .collect(),
            Rule::Along => {
                // A dimension that the op appends, such as a window, is not the input's to share.
                let keep = |dim| dim < inputs[0].len() && !self.axes.contains(&dim);
                operands()
                    .map(|shape| by_position(shape.len(), &keep))
                    .collect()
            }
            Rule::Reduce(_) => vec![every(inputs[0]), off_axes(outputs[0])],
            Rule::Permute => {
                let permuted = self.axes.iter().map(|dim| Some(*dim as Label));
                vec![every(inputs[0]), permuted.collect()]
            }
            Rule::Reshape => {
                let from = offsets(inputs[0]);
                let to = offsets(outputs[0]);
                let shared = |these: &[Option<Label>], those: &[Option<Label>]| {
                    let keep = |label: &Option<Label>| label.filter(|_| those.contains(label));
                    these.iter().map(keep).collect()
                };
                vec![shared(&from, &to), shared(&to, &from)]
            }
            Rule::Select => {
                let indices = vec![Some(self.axes[0] as Label)];
                vec![off_axes(inputs[0]), indices, every(outputs[0])]
            }
            Rule::SelectAssign if self.unrestricted => {
                let indices = vec![Some(self.axes[0] as Label)];
                let target = off_axes(inputs[0]);
                vec![target.clone(), indices, every(inputs[2]), target]
            }
            Rule::SelectAssign => {
                let target = off_axes(inputs[0]);
                vec![target.clone(), vec![None], target.clone(), target]
            }
            Rule::Factors(spec) | Rule::Contraction(spec) | Rule::Head(spec, _) => {
                notation::labels(spec, self.unrestricted, inputs, outputs)
            }
            Rule::Random | Rule::Fallback | Rule::Refused(_) => Vec::new(),
        }
    }
}

/// Labels each dimension longer than 1 with the product of those before it.
fn offsets(shape: &[usize]) -> Vec<Option<Label>> {
    let label = |before: &mut usize, len: &usize| {
        let label = (*len > 1).then_some(*before as Label);
        *before *= len;
        Some(label)
    };
    shape.iter().scan(1, label).collect()
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
