//! Attention that never holds all its scores.

mod blocked;
mod cpu;
#[cfg(feature = "cube")]
mod cube;
mod dropout;
#[cfg(feature = "cuda")]
pub(crate) mod flash;
#[cfg(test)]
mod samples;
#[cfg(feature = "cube")]
mod scoring;

use std::any::Any;

use burn_backend::tensor::BoolTensor;

use crate::{descriptor::prelude::*, floats::bool_dtype};

/// Attention of `[q, k, v]`, each `[rows, tokens, heads, width]`. A head of `k` and `v` serves a group
/// of consecutive heads of `q`. A query that sees no key gives zeros.
///
/// The options call for more inputs, which follow in this order:
///
/// | Input | If there is | Shape | Holds |
/// |---|---|---|---|
/// | Starts | A `reach` | `[rows, queries]` | The first key that each query sees |
/// | Ends | A `reach`, and it is not causal | `[rows, queries]` | The first key after those |
/// | Mask | A `masked_score` | `[rows, queries, heads, keys]` | True, or 1, where that replaces the score |
/// | Bias | `has_bias` | `[rows, queries, heads, keys]` | What is added to the scores |
/// | Seeds | `dropout` | `[rows, queries, heads, 1]` | Random numbers below [`Self::SEEDS`] |
///
/// The first three dimensions of the mask and of the bias may be 1.
///
/// It gives `[y, log_sums]`. The second is `[rows, queries, heads]`, and has the log-sum-exp of each
/// query's scores. If the call [adjusts its scores](Self::adjusts_scores), a last dimension keeps two
/// terms apart: the largest score, and the rest, which a score such as `-1e9` would swallow.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FusedAttention {
    /// Multiplies the products of queries and keys.
    pub scale: f64,
    /// The position of the first query among the keys.
    pub offset: usize,
    /// Whether a query sees no key after its own position.
    pub is_causal: bool,
    /// If set, each query has bounds of its own, as in packed rows or a sliding window. The bounds never
    /// fall along a row. They include the query's position, and no key that is this far from it.
    pub reach: Option<usize>,
    /// Limits a scaled product to `softcap × tanh(product / softcap)`, before the bias is added.
    pub softcap: Option<f64>,
    /// The score of a masked key: minus infinity, or a number, which leaves the key some weight.
    pub masked_score: Option<f64>,
    /// Whether a bias is added to the scores.
    pub has_bias: bool,
    /// The probability that a weight is dropped after the softmax.
    pub dropout: Option<f64>,
}

/// `[q, k, v, y, log_sums, dy]`, and the other inputs of the forward pass, to `[dq, dk, dv]`.
///
/// The versions other than flash attention hold all scores of a query at once. They shift them by the saved
/// log-sum-exp, but divide by the sum of what that gives, since the forward pass may have run in another
/// precision. They do not read `y`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FusedAttentionBackward {
    /// The call that gave `y`.
    pub forward: FusedAttention,
    /// Whether the gradient of the bias follows the others.
    pub wants_bias: bool,
}

impl FusedAttention {
    /// The number of seeds for dropout. Each is exact in `f32`.
    pub const SEEDS: u32 = 1 << 24;

    /// Causal attention with no other option, whose first query is at the first key.
    pub fn causal(scale: f64) -> Self {
        Self {
            scale,
            offset: 0,
            is_causal: true,
            reach: None,
            softcap: None,
            masked_score: None,
            has_bias: false,
            dropout: None,
        }
    }

    /// Returns whether the weights are anything but the softmax of the scaled products.
    pub fn adjusts_scores(&self) -> bool {
        let options = [self.softcap, self.masked_score, self.dropout];
        self.has_bias || options.iter().any(Option::is_some)
    }

    /// Returns the number of terms in a log-sum-exp.
    fn terms(&self) -> usize {
        1 + usize::from(self.adjusts_scores())
    }

    fn shape_of_log_sums(&self, queries: &[usize]) -> Shape {
        let mut shape = queries[..3].to_vec();
        if self.adjusts_scores() {
            shape.push(self.terms());
        }
        shape.into()
    }

    /// Splits the inputs into those that every call has, and the rest.
    fn unpack<T, const N: usize>(&self, mut inputs: Vec<T>) -> ([T; N], Extras<T>) {
        let mut rest = inputs.split_off(N).into_iter();
        let mut next_if =
            |is_there: bool| is_there.then(|| rest.next().expect("an option lacks its input"));
        let extras = Extras {
            starts: next_if(self.reach.is_some()),
            ends: next_if(self.reach.is_some() && !self.is_causal),
            mask: next_if(self.masked_score.is_some()),
            bias: next_if(self.has_bias),
            seeds: next_if(self.dropout.is_some()),
        };
        (fixed(inputs), extras)
    }
}

impl From<FusedAttention> for FusedAttentionBackward {
    fn from(forward: FusedAttention) -> Self {
        Self {
            forward,
            wants_bias: false,
        }
    }
}

impl Descriptor for FusedAttention {
    const RULE: Rule = Rule::Factors("bsh_ b_h_ b_h_ bsh* bsh* bsh* bsh* bsh* -> bsh_ bsh*");
    const ACTIVATIONS: &[usize] = &[0, 1, 2];
    const HAS_PRODUCTS: bool = true;

    fn outputs(&self, inputs: &[TensorSpec]) -> Vec<TensorSpec> {
        let queries = &inputs[0];
        let log_sums = queries.sums(&self.shape_of_log_sums(&queries.shape));
        vec![queries.clone(), log_sums]
    }

    fn narrow(&mut self, slice: &InputSlice<'_>) {
        if slice.input == 0 && slice.dim == 1 {
            self.offset += slice.range.start;
        }
    }

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        blocked::forward::<B, blocked::Plain>(*self, inputs)
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        samples::forward(make)
    }
}

impl Descriptor for FusedAttentionBackward {
    const RULE: Rule = Rule::Factors(
        "bsh_ b_h_ b_h_ bsh_ bsh* bsh_ bsh* bsh* bsh* bsh* bsh* -> bsh_ b_h_ b_h_ bsh_",
    );
    const ACTIVATIONS: &[usize] = &[0, 1, 2, 3, 5];
    const HAS_PRODUCTS: bool = true;

    fn outputs(&self, inputs: &[TensorSpec]) -> Vec<TensorSpec> {
        let ([q, k, v, _, _, _], extras) = self.forward.unpack(inputs.to_vec());
        let bias = extras.bias.filter(|_| self.wants_bias);
        [q, k, v].into_iter().chain(bias).collect()
    }

    fn narrow(&mut self, slice: &InputSlice<'_>) {
        self.forward.narrow(slice);
    }

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        blocked::backward::<B, blocked::Plain>(*self, inputs)
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        samples::backward(make)
    }
}

/// The inputs that only some calls have. [`FusedAttention`] describes them.
struct Extras<T> {
    starts: Option<T>,
    ends: Option<T>,
    mask: Option<T>,
    bias: Option<T>,
    seeds: Option<T>,
}

impl<T> Extras<T> {
    fn map<U>(self, convert: impl Fn(T) -> U) -> Extras<U> {
        Extras {
            starts: self.starts.map(&convert),
            ends: self.ends.map(&convert),
            mask: self.mask.map(&convert),
            bias: self.bias.map(&convert),
            seeds: self.seeds.map(&convert),
        }
    }
}

/// Returns a mask as booleans. It may be those already, on a backend with one type for both kinds.
fn as_booleans<B: Backend>(mask: FloatTensor<B>) -> BoolTensor<B> {
    if !mask.dtype().is_bool() {
        let flag = bool_dtype(&mask);
        return B::float_greater_elem(mask, Scalar::Float(0.0), flag);
    }
    let mask: Box<dyn Any> = Box::new(mask);
    *mask.downcast().expect("the kinds have one type")
}

/// The sizes of an attention, in which each of `groups` key heads serves `group` query heads.
#[derive(Clone, Copy)]
struct Heads {
    rows: usize,
    queries: usize,
    keys: usize,
    groups: usize,
    group: usize,
    width: usize,
}

impl Heads {
    fn of(q: &impl TensorMetadata, k: &impl TensorMetadata) -> Self {
        let [rows, queries, heads, width] = q.shape().dims();
        let [_, keys, groups, _] = k.shape().dims();
        Self {
            rows,
            queries,
            keys,
            groups,
            group: heads / groups,
            width,
        }
    }

    fn query_heads(&self) -> usize {
        self.groups * self.group
    }
}
