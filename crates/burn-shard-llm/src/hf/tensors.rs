//! Which tensor of a folder is which parameter of the model.

use std::{collections::BTreeMap, iter, path::Path};

use burn::tensor::Device;
use burn_shard::NamedParams;
use burn_shard_format::Weights;

use crate::{Error, error::InFile, model::ModelConfig};

/// What wrappers such as `DistributedDataParallel` and `torch.compile` put before every name.
const WRAPPERS: [&str; 3] = ["module.", "_forward_module.", "_orig_mod."];

#[derive(Debug)]
pub(super) struct TensorMap {
    /// In the order in which a visit first meets them.
    pub weights: Vec<MappedWeight>,
    /// Stale tables that some files have. They are not used, but an export keeps them.
    pub extras: Vec<FileTensor>,
}

/// One weight of the model.
#[derive(Debug)]
pub(super) struct MappedWeight {
    /// Its tensors in an export, as in the folder: one, or for a tied weight possibly two.
    pub stored: Vec<FileTensor>,
    /// The tensors that it is read from, which must be equal.
    pub tensors: Vec<String>,
    /// Whether those are an adapter's.
    pub is_in_adapter: bool,
    /// Its first name in the model.
    pub param: String,
}

#[derive(Clone, Debug)]
pub(super) struct FileTensor {
    pub name: String,
    pub shape: Vec<usize>,
}

impl FileTensor {
    /// The name that transformers can load.
    pub fn unwrapped_name(&self) -> &str {
        let mut name = self.name.as_str();
        while let Some(rest) = WRAPPERS.iter().find_map(|own| name.strip_prefix(own)) {
            name = rest;
        }
        name
    }
}

impl TensorMap {
    /// Finds every parameter in `weights`, and fails on a missing, misshapen or unknown tensor.
    pub fn match_up(config: &ModelConfig, weights: &Weights, folder: &Path) -> Result<Self, Error> {
        let fail = |problem: String| Err(Error::file(folder, problem));
        let layers = config.architecture.layers;
        let count = weights.shapes().len();
        if layers > count {
            return fail(format!(
                "the config has {layers} layers, but there are {count} tensors"
            ));
        }
        config.check().in_file(folder)?;
        let backbone = format!("{}.", config.architecture.backbone());
        let head = format!("{}.", config.architecture.head);

        let mut unclaimed = BTreeMap::new();
        for (name, shape) in weights.shapes() {
            let name = name.to_owned();
            let shape = shape.to_vec();
            let stored = FileTensor { name, shape };
            // A backbone that was saved without its head has no prefix.
            let full_name = match stored.unwrapped_name() {
                name if name.starts_with(&backbone) || name.starts_with(&head) => name.into(),
                name => format!("{backbone}{name}"),
            };
            if let Some(twin) = unclaimed.insert(full_name.clone(), stored) {
                return fail(format!(
                    "`{full_name}` is there twice, once as `{}`",
                    twin.name
                ));
            }
        }

        let mut found = Vec::new();
        let mut missing = Vec::new();
        for param in config.init(&Device::flex()).param_table()?.iter() {
            let names = iter::once(&param.name).chain(&param.aliases);
            let stored: Vec<_> = names.filter_map(|name| unclaimed.remove(name)).collect();
            if let Some(wrong) = stored.iter().find(|own| own.shape != param.shape) {
                return fail(format!(
                    "`{}` has shape {:?}, but the config gives {:?}",
                    wrong.name, wrong.shape, param.shape
                ));
            }
            if stored.is_empty() {
                missing.push(param.name.clone());
            }
            found.push(MappedWeight {
                tensors: stored.iter().map(|own| own.name.clone()).collect(),
                is_in_adapter: false,
                stored,
                param: param.name.clone(),
            });
        }
        if !missing.is_empty() {
            return fail(format!("missing from the weights: {}", listed(&missing)));
        }

        unclaimed.retain(|name, _| !config.family.ignores_tensor(name));
        let (extras, unknown): (Vec<_>, Vec<_>) = (unclaimed.into_values())
            .partition(|stored| stored.name.ends_with("rotary_emb.inv_freq"));
        if !unknown.is_empty() {
            let names: Vec<_> = unknown.into_iter().map(|stored| stored.name).collect();
            return fail(format!("the config has no place for {}", listed(&names)));
        }
        Ok(Self {
            weights: found,
            extras,
        })
    }

    /// Makes the output layer a weight of its own, which starts as the embedding.
    pub fn untie(&mut self, [embedding, head]: [String; 2]) {
        let tied = self.weights.iter_mut().find(|own| own.param == embedding);
        let tied = tied.expect("the model has an embedding");
        let shape = tied.stored[0].shape.clone();
        tied.stored.retain(|stored| stored.unwrapped_name() != head);
        if tied.stored.is_empty() {
            let name = embedding;
            let shape = shape.clone();
            tied.stored.push(FileTensor { name, shape });
        }
        let name = head.clone();
        let tensors = tied.tensors.clone();
        self.weights.push(MappedWeight {
            stored: vec![FileTensor { name, shape }],
            tensors,
            is_in_adapter: false,
            param: head,
        });
    }
}

pub(super) fn listed(names: &[String]) -> String {
    const SHOWN: usize = 5;
    let quoted = names.iter().map(|name| format!("`{name}`"));
    let shown: Vec<_> = quoted.take(SHOWN).collect();
    match names.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
