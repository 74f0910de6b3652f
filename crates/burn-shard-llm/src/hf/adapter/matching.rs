//! Which tensor of an adapter's file belongs to which weight of the model.
//!
//! PEFT passes over a tensor that it has no place for, and keeps the random start of one that is missing.
//! Here both are errors.

use std::collections::BTreeMap;

use burn::tensor::Device;
use burn_shard::NamedParams;
use burn_shard_format::Weights;

use super::{
    config::AdapterConfig,
    factors::{AdaptedLayer, PREFIX, Replaced},
};
use crate::{Error, family::WeightLayout, hf::tensors::listed, model::ModelConfig};

/// The rows of the adapter's own embedding or output layer, if it has either.
pub(super) fn vocab_size(model: &ModelConfig, weights: &Weights) -> Option<usize> {
    let tables = model.architecture.tables();
    let names: Vec<_> = tables.iter().flat_map(|table| whole_names(table)).collect();
    let mut shapes = weights.shapes();
    match shapes.find(|(name, _)| names.iter().any(|own| own == name))? {
        (_, &[rows, width]) if rows > 0 && width == model.architecture.width => Some(rows),
        _ => None,
    }
}

/// A weight that has factors too is in PEFT's `base_layer`.
fn whole_names(param: &str) -> [String; 2] {
    let (module, field) = param.rsplit_once('.').unwrap_or_default();
    [
        format!("{PREFIX}{param}"),
        format!("{PREFIX}{module}.base_layer.{field}"),
    ]
}

/// `refuse` makes an error of a problem.
pub(super) fn match_up(
    config: &AdapterConfig,
    model: &ModelConfig,
    weights: &Weights,
    refuse: impl Fn(String) -> Error,
) -> Result<(Vec<AdaptedLayer>, Vec<Replaced>), Error> {
    let lazy = model.untied(&Device::flex());
    let layouts = lazy.linear_weights();
    let [embedding, head] = model.architecture.tables();
    let mut unclaimed: BTreeMap<_, _> = weights.shapes().collect();
    let mut claim = |name: &str, wanted: &[usize]| match unclaimed.remove(name) {
        Some(shape) if shape != wanted => Err(refuse(format!(
            "`{name}` has shape {shape:?}, but the model and the adapter's config give {wanted:?}"
        ))),
        found => Ok(found.is_some()),
    };

    let mut adapted = Vec::new();
    let mut replaced = Vec::new();
    let mut missing = Vec::new();
    for row in lazy.param_table()?.iter() {
        let (module, field) = row.name.rsplit_once('.').unwrap_or_default();
        let [plain, in_base_layer] = whole_names(&row.name);
        let is_trained = config.saves(module);
        let mut tensor = None;
        for name in [&plain, &in_base_layer] {
            if tensor.is_none() && claim(name, &row.shape)? {
                tensor = Some(name.clone());
            }
        }
        // With a resized table, PEFT saves both of its wrapper's copies too.
        for copy in ["modules_to_save", "original_module"] {
            if is_trained && tensor.is_some() {
                claim(&format!("{PREFIX}{module}.{copy}.{field}"), &row.shape)?;
            }
        }
        match tensor {
            Some(tensor) => replaced.push(Replaced {
                param: row.name.clone(),
                tensor,
                is_trained,
            }),
            None if is_trained => missing.push(plain),
            None => {}
        }

        let layout = match layouts.get(&row.name) {
            Some(layout) => Some(*layout),
            None if row.name == head => Some(WeightLayout::OutIn),
            None if row.name == embedding => None,
            None => continue,
        };
        if !config.targets(module, layouts.contains_key(&row.name)) {
            continue;
        }
        let rank = config.rank(module);
        let target = AdaptedLayer {
            module: module.to_owned(),
            layout,
            scale: config.scale(module),
        };
        let shapes = [[row.shape[0], rank], [rank, row.shape[1]]];
        for (name, mut shape) in target.names().into_iter().zip(shapes) {
            if target.is_transposed() {
                shape.reverse();
            }
            if !claim(&name, &shape)? {
                missing.push(name);
            }
        }
        adapted.push(target);
    }

    let unknown: Vec<_> = unclaimed.into_keys().map(str::to_owned).collect();
    let problem = if !unknown.is_empty() {
        let names = listed(&unknown);
        format!("the model and the adapter's config have no place for {names}")
    } else if !missing.is_empty() {
        let names = listed(&missing);
        format!("the adapter's config asks for {names}, which it lacks")
    } else if adapted.is_empty() {
        "`target_modules` matches no layer of the model".to_owned()
    } else {
        return Ok((adapted, replaced));
    };
    Err(refuse(problem))
}
