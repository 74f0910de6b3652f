//! The output layer together with its loss, which never holds all the logits.

mod blocked;
mod cpu;
#[cfg(feature = "cube")]
mod cube;

use crate::descriptor::prelude::*;

/// `[hidden, weight, targets]` to the log-sum-exp of each row of `hidden × weightᵀ`, and its target's logit,
/// which is 0 if that class is not here. Both are `[rows]`, like the targets. A weight of a smaller dtype
/// than `hidden` is cast a block at a time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CrossEntropy {
    /// The class of the weight's first row.
    pub first_class: usize,
}

/// `[hidden, weight, targets, log_sum_exp, dloss]` to the wanted ones of `[dhidden, dweight]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CrossEntropyBackward {
    /// The options of the forward pass.
    pub forward: CrossEntropy,
    /// Whether to compute `dhidden`.
    pub wants_hidden: bool,
    /// Whether to compute `dweight`.
    pub wants_weight: bool,
}

impl Descriptor for CrossEntropy {
    const RULE: Rule = Rule::Head("n_ v_ n -> n n", Combine::LogSumExp);
    const ACTIVATIONS: &[usize] = &[0, 1];
    const HAS_PRODUCTS: bool = true;

    fn outputs(&self, inputs: &[TensorSpec]) -> Vec<TensorSpec> {
        let hidden = &inputs[0];
        vec![hidden.sums(&hidden.shape[..1]); 2]
    }

    fn narrow(&mut self, slice: &InputSlice<'_>) {
        if slice.input == 1 && slice.dim == 0 {
            self.first_class += slice.range.start;
        }
    }

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        blocked::forward::<B, blocked::Plain>(self, fixed(inputs))
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        let call = |[rows, classes, width]: [usize; 3]| {
            // Some targets belong to the classes before these, and some to those after.
            let targets = (0..rows).map(|row| (row * 53 % (classes + 20)) as f32);
            let hidden = make.wave(&[rows, width], 0);
            let weight = make.wave(&[classes, width], 1);
            let inputs = vec![hidden, weight, make.exact(targets.collect(), &[rows])];
            (Self { first_class: 9 }, inputs)
        };
        [[1, 1, 1], [37, 263, 5], [8, 64, 4]].map(call).into()
    }
}

impl Descriptor for CrossEntropyBackward {
    const RULE: Rule = Rule::Head("n_ v_ n n n -> n_ v_", Combine::Sum);
    const ACTIVATIONS: &[usize] = CrossEntropy::ACTIVATIONS;
    const HAS_PRODUCTS: bool = true;

    fn outputs(&self, inputs: &[TensorSpec]) -> Vec<TensorSpec> {
        let mut outputs = Vec::new();
        if self.wants_hidden {
            outputs.push(inputs[0].clone());
        }
        if self.wants_weight {
            outputs.push(inputs[1].clone());
        }
        outputs
    }

    fn rule(&self) -> Rule {
        if self.wants_hidden {
            Self::RULE
        } else {
            Rule::Head("n_ v_ n n n -> v_", Combine::Sum)
        }
    }

    fn narrow(&mut self, slice: &InputSlice<'_>) {
        self.forward.narrow(slice);
    }

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        blocked::backward::<B, blocked::Plain>(self, fixed(inputs))
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        let mut calls = Vec::new();
        for (forward, mut inputs) in CrossEntropy::samples(make) {
            let rows = inputs[2].shape();
            inputs.push(B::float_add_scalar(make.wide(&rows, 2), 6.0.into()));
            inputs.push(make.wide(&rows, 3));
            for (wants_hidden, wants_weight) in [(true, true), (true, false), (false, true)] {
                let call = Self {
                    forward,
                    wants_hidden,
                    wants_weight,
                };
                calls.push((call, inputs.clone()));
            }
        }
        calls
    }
}
