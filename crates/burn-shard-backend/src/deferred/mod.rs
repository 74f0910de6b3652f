//! Tensors that are only a recipe until an op says which part each member needs.
//!
//! Autodiff makes ones and zeros at the full size of an activation, and dropout its masks. Built at
//! once, they would be whole on every member.

mod random;
mod uploads;

use burn_backend::{Distribution, Shape, TensorData};
use burn_ir::{HandleKind, OperationIr};
use burn_shard_kernels::MemberBackend;

pub use random::Generator;
use uploads::Uploads;

use crate::{
    member::{Member, Shard},
    placement::Region,
    rules::Factor,
    tensor::MeshTensor,
};

pub(crate) enum Recipe<B: MemberBackend> {
    Host(TensorData, Uploads<B>),
    Random {
        key: u64,
        distribution: Distribution,
    },
    /// Stands in for an input of which an op reads only the shape.
    Blank,
    /// A constant, or a cheap op on deferred and replicated inputs.
    Op {
        op: Box<OperationIr>,
        factors: Vec<Factor>,
        inputs: Vec<MeshTensor<B>>,
        steps: usize,
    },
}

impl<B: MemberBackend> Recipe<B> {
    pub fn host(data: TensorData) -> Self {
        Self::Host(data, Uploads::new())
    }

    /// The ops that building it takes.
    pub fn steps(&self) -> usize {
        match self {
            Self::Op { steps, .. } => *steps,
            _ => 0,
        }
    }

    /// Builds a region of `tensor`, whose recipe this is.
    pub fn build(&self, tensor: &MeshTensor<B>, member: &Member<B>, region: &Region) -> Shard<B> {
        let shape = Shape::from(region.shape(&tensor.shape));
        let (op, factors, inputs) = match self {
            Self::Host(data, uploads) => return uploads.get(data, member, region),
            Self::Random { key, distribution } => {
                if let Distribution::Bernoulli(chance) = *distribution
                    && let mask = random::mask(*key, chance, &tensor.shape, region)
                    && let Some(drawn) = B::draw_mask(&mask, shape, tensor.dtype, &member.device)
                {
                    return member.adopt(HandleKind::Float(drawn));
                }
                let data = random::draw(*key, *distribution, &tensor.shape, tensor.dtype, region);
                return member.upload(data);
            }
            Self::Blank => return member.blank(shape, tensor.dtype),
            Self::Op {
                op,
                factors,
                inputs,
                ..
            } => (op, factors, inputs),
        };
        let Some(regions) = input_regions(factors, inputs, &tensor.shape, region) else {
            return member.cut(&self.build(tensor, member, &Region::Whole), region);
        };
        let inputs = inputs.iter().zip(&regions);
        let inputs = inputs.map(|(input, region)| input.fetch(member, region));
        member.run(op, inputs.collect(), &[shape]).remove(0)
    }
}

/// The region of each input that makes `region` of the output, if there is such a thing.
fn input_regions<B: MemberBackend>(
    factors: &[Factor],
    inputs: &[MeshTensor<B>],
    output: &Shape,
    region: &Region,
) -> Option<Vec<Region>> {
    let Region::Slice(dim, range) = region else {
        return Some(vec![Region::Whole; inputs.len()]);
    };
    let factor = factors.iter().find(|f| f.outputs[0] == Some(*dim))?;
    let turn = output[*dim] / factor.len;
    let regions = inputs.iter().zip(&factor.inputs).map(|(input, dim)| {
        dim.map_or(Region::Whole, |dim| {
            let rows = input.shape[dim] / factor.len;
            Region::Slice(dim, range.start / turn * rows..range.end / turn * rows)
        })
    });
    (range.start.is_multiple_of(turn) && range.end.is_multiple_of(turn)).then(|| regions.collect())
}
