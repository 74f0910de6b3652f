//! What the CubeCL kernels do to the product of one query and one key. A kernel is compiled with only
//! the steps that its call has.

use burn_backend::{FloatDType, ops::BoolTensorOps};

use super::{Extras, FusedAttention, dropout::Dropout};
use crate::cube::prelude::*;

/// A query's head, and a key.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Place {
    pub row: usize,
    pub query: usize,
    pub head: usize,
    pub key: usize,
}

/// One of the [`Extras`], with its strides. They are 0 where one value serves all.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Table {
    values: Box<[f32]>,
    row: usize,
    query: usize,
    head: usize,
}

#[cube]
impl Table {
    /// Reads a table that has one value for all keys.
    pub fn of_query(&self, place: &Place) -> f32 {
        self.values[self.line(place)]
    }

    fn of_key(&self, place: &Place) -> f32 {
        self.values[self.line(place) + place.key]
    }

    fn line(&self, place: &Place) -> usize {
        place.row * self.row + place.query * self.query + place.head * self.head
    }
}

impl Table {
    /// Returns a tensor in `f32` without gaps, and without what `expand` has repeated.
    pub fn prepare(mut tensor: CubeTensor) -> CubeTensor {
        if tensor.rank() == 2 {
            return into_contiguous(cast::<CubeBackend>(tensor, DType::F32));
        }
        for dim in 0..3 {
            if tensor.meta.strides()[dim] == 0 {
                tensor.meta.shape_mut()[dim] = 1;
            }
        }
        // Masks and biases are made with their heads first, and then need no copy.
        let by_head = CubeBackend::float_swap_dims(tensor, 1, 2);
        let by_head = into_contiguous(match by_head.dtype {
            DType::Bool(_) => CubeBackend::bool_into_float(by_head, FloatDType::F32),
            _ => cast::<CubeBackend>(by_head, DType::F32),
        });
        CubeBackend::float_swap_dims(by_head, 1, 2)
    }

    /// Returns the argument for a [prepared](Self::prepare) tensor.
    pub fn argument(tensor: &Option<CubeTensor>) -> ComptimeOptionArgs<Self> {
        let table = tensor.as_ref().map(|tensor| {
            let [row, query, head] = [0, 1, 2].map(|dim: usize| match tensor.shape().get(dim) {
                None | Some(1) => 0,
                Some(_) => tensor.meta.strides()[dim],
            });
            TableLaunch::new(buffer(tensor), row, query, head)
        });
        table.into()
    }
}

#[derive(CubeLaunch, CubeType)]
pub(super) struct Scoring {
    mask: ComptimeOption<Table>,
    bias: ComptimeOption<Table>,
    seeds: ComptimeOption<Table>,
    softcap: ComptimeOption<f32>,
    scale: f32,
    masked_score: f32,
    /// Minus infinity, which WGSL cannot spell.
    hidden: f32,
    /// Stands for the largest score of a query that sees no key.
    pub lowest: f32,
    threshold: u32,
    boost: f32,
}

/// What the backward pass knows of a query: the terms of its log-sum-exp, and the mean gradient of its
/// probabilities.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Statistics {
    pub largest: f32,
    pub rest: f32,
    pub mean: f32,
}

/// What the backward pass makes of a product.
#[derive(CubeType)]
pub(super) struct Gradient {
    pub weight: f32,
    pub dbias: f32,
    /// Of the product after it was scaled.
    pub dscaled: f32,
}

#[cube]
impl Scoring {
    pub fn score(&self, product: f32, is_seen: bool, place: &Place) -> f32 {
        let mut score = product * self.scale;
        #[comptime]
        if let ComptimeOption::Some(softcap) = &self.softcap {
            score = *softcap * tanh(score / *softcap);
        }
        #[comptime]
        if let ComptimeOption::Some(bias) = &self.bias {
            score += bias.of_key(place);
        }
        #[comptime]
        if let ComptimeOption::Some(mask) = &self.mask {
            score = select(mask.of_key(place) > 0.0f32, self.masked_score, score);
        }
        select(is_seen, score, self.hidden)
    }

    /// As [`Dropout::factor`].
    pub fn dropout(&self, place: &Place) -> f32 {
        let mut factor = 1.0f32;
        #[comptime]
        if let ComptimeOption::Some(seeds) = &self.seeds {
            let draw = mix(mix(seeds.of_query(place) as u32) ^ place.key as u32) >> 8;
            factor = select(draw >= self.threshold, self.boost, 0.0f32);
        }
        factor
    }

    pub fn gradient(
        &self,
        product: f32,
        dweight: f32,
        is_seen: bool,
        place: &Place,
        query: &Statistics,
    ) -> Gradient {
        let probability = (self.score(product, is_seen, place) - query.largest - query.rest).exp();
        let factor = self.dropout(place);
        let mut dbias = probability * (dweight * factor - query.mean);
        #[comptime]
        if let ComptimeOption::Some(mask) = &self.mask {
            dbias = select(mask.of_key(place) > 0.0f32, 0.0f32, dbias);
        }
        let mut dscaled = dbias;
        #[comptime]
        if let ComptimeOption::Some(softcap) = &self.softcap {
            let capped = tanh(product * self.scale / *softcap);
            dscaled *= 1.0f32 - capped * capped;
        }
        Gradient {
            weight: probability * factor,
            dbias,
            dscaled,
        }
    }
}

impl Scoring {
    /// Returns the argument for a call whose extras are [prepared](Table::prepare).
    pub fn argument(call: &FusedAttention, extras: &Extras<CubeTensor>) -> ScoringLaunch {
        let dropout = Dropout::of(call);
        ScoringLaunch::new(
            Table::argument(&extras.mask),
            Table::argument(&extras.bias),
            Table::argument(&extras.seeds),
            call.softcap.map(|softcap| softcap as f32).into(),
            call.scale as f32,
            call.masked_score.unwrap_or(0.0) as f32,
            f32::NEG_INFINITY,
            f32::MIN,
            dropout.threshold,
            dropout.boost as f32,
        )
    }
}

impl Extras<CubeTensor> {
    /// Returns the narrowest type that can index the mask, the bias and these products.
    pub(super) fn address_type(&self, products: &CubeTensor) -> AddressType {
        let tensors = self.mask.iter().chain(&self.bias).chain([products]);
        let types = tensors.map(CubeTensor::required_address_type);
        types.fold(AddressType::U32, AddressType::max)
    }
}

/// Some devices give NaN for a large argument. At 10, the result is already 1 in `f32`.
#[cube]
fn tanh(x: f32) -> f32 {
    select(
        x.abs() > 10.0f32,
        select(x > 0.0f32, 1.0f32, -1.0f32),
        x.tanh(),
    )
}

/// As [`crate::random::mix`].
#[cube]
fn mix(bits: u32) -> u32 {
    let bits = (bits ^ (bits >> 16)) * 0x7feb_352du32;
    let bits = (bits ^ (bits >> 15)) * 0x846c_a68bu32;
    bits ^ (bits >> 16)
}
