//! Adapters on weights that files have in another layout, as `LinearLayout::Col` does.
//!
//! Consolidation adds an adapter's product to its weight as it is saved, and knows no layouts. So
//! these weights are merged on their device instead, each when its turn to be written comes.

use std::{collections::HashMap, fmt};

use burn::tensor::{DType, Tensor};
use burn_shard_format::{Draft, Dtype, Piece, PieceBytes};

use crate::{
    params::{AnyParam, ParamSlot, Params},
    tensor::{AnyTensor, Packed},
};

pub(super) struct Merge {
    weight: Box<dyn AnyParam>,
    /// What a weight that is held in less than `f32` is expanded from, so that it keeps no copy.
    packed: Option<Packed>,
    factors: [Tensor<2>; 2],
}

impl Merge {
    /// Returns the merges that a module needs, by the name of the weight.
    pub fn all_in(params: &Params) -> HashMap<String, Self> {
        let fields: Vec<_> = params.fields().collect();
        let mut merges = HashMap::new();
        // A visit meets the factors straight after their weight.
        for [(entry, weight), (_, a), (_, b)] in fields.array_windows() {
            if weight.slot == ParamSlot::Lora && weight.param.has_save_mapper() {
                let merge = Self {
                    weight: weight.param.boxed_clone(),
                    packed: entry.packed().cloned(),
                    factors: [a, b].map(|factor| factor.param.value().plain().typed()),
                };
                merges.insert(weight.name.clone(), merge);
            }
        }
        merges
    }

    pub fn add_to(&self, draft: &mut Draft, key: &str, scale: f64) {
        let param = self.weight.boxed_clone();
        let packed = self.packed.clone();
        let factors = self.factors.clone();
        let shape = param.to_saved(param.value().plain()).shape();
        let read = move || {
            let [a, b] = factors.map(|factor| factor.cast(DType::F32));
            let weight = packed.map_or_else(|| param.value().plain(), |own| own.expanded());
            let weight: Tensor<2> = weight.typed();
            let update = (a.matmul(b) * scale).to_device(&weight.device());
            let merged = AnyTensor::from(weight.cast(DType::F32) + update);
            match param.to_saved(merged).download() {
                Ok(data) => Ok(Box::new(data.convert::<f32>().into_bytes()) as PieceBytes),
                Err(error) => Err(error.to_string()),
            }
        };
        let piece = Piece {
            file: "export-0".to_owned(),
            rows: 0..shape[0],
            read: Box::new(read),
        };
        draft.add_tensor(key, Dtype::F32, &shape, 0, vec![piece]);
    }
}

impl fmt::Debug for Merge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Merge")
    }
}
