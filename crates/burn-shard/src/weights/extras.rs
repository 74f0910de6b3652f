//! What an export does with the tensors of the files that no parameter uses.
//!
//! A state dict has a tied weight under each of its names, and `load_state_dict` keeps the last that it
//! meets. So a stale copy under an ignored name would undo the training. Files do not record ties, which
//! leaves equal values as their only sign.

use std::collections::{HashMap, HashSet};

use burn::tensor::TensorData;
use burn_pack::Tensor as Stored;
use burn_shard_format::ExportLayout;

use super::WeightFiles;
use crate::{Error, Export, params::Entry};

/// A tensor of the files that is to be exported under this name, though no parameter uses it.
pub(super) struct Extra<'a> {
    pub name: String,
    pub tensor: &'a Stored,
}

/// A tensor of the files, and how its parameter is exported.
pub(super) struct Used<'a> {
    pub tensor: &'a Stored,
    pub entry: &'a Entry,
    pub param: &'a str,
    pub layout: ExportLayout,
}

impl WeightFiles {
    /// Adds each extra as the parameter that it is tied to, or else as it is.
    pub(super) fn add_extras(
        &self,
        extras: Vec<Extra<'_>>,
        used: &[Used<'_>],
        export: &mut Export,
    ) -> Result<(), Error> {
        let values = extras.iter().map(|own| self.read_as_stored(own.tensor));
        let values = values.collect::<Result<Vec<_>, _>>()?;
        let equals = self.equals(&values, used)?;
        for ((extra, data), equals) in extras.iter().zip(values).zip(equals) {
            let Some(first) = equals.first() else {
                export.add_copy(&extra.name, data)?;
                continue;
            };
            if is_uniform(&data)
                || equals
                    .iter()
                    .any(|own| own.entry.name() != first.entry.name())
            {
                let names: Vec<_> = equals.iter().map(|own| own.tensor.name.as_str()).collect();
                return Err(self.error(format!(
                    "the ignored `{}` equals `{}`, which may be a tie or chance: export like files \
                     that do not ignore it, and add it to the `Export` yourself",
                    extra.tensor.name,
                    names.join("`, `")
                )));
            }
            export.add_in_layout(&extra.name, first.param, first.layout);
        }
        Ok(())
    }

    /// Returns the used tensors that each extra may be tied to. None is read twice.
    fn equals<'a>(
        &self,
        extras: &[TensorData],
        used: &'a [Used<'a>],
    ) -> Result<Vec<Vec<&'a Used<'a>>>, Error> {
        let mut kinds = HashSet::new();
        let mut indices = HashMap::<_, Vec<_>>::new();
        for (index, data) in extras.iter().enumerate() {
            // Biases and norms start as zeros or ones, so they are often equal without a tie.
            if data.dtype().is_float() && (data.shape().len() > 1 || !is_uniform(data)) {
                let kind = (data.dtype(), data.shape().as_slice());
                kinds.insert(kind);
                indices
                    .entry((kind, data.as_bytes()))
                    .or_default()
                    .push(index);
            }
        }
        let mut equals = vec![Vec::new(); extras.len()];
        for own in used {
            let kind = (own.tensor.dtype, own.tensor.shape.as_slice());
            if kinds.contains(&kind) {
                let data = self.read_as_stored(own.tensor)?;
                for index in indices.get(&(kind, data.as_bytes())).into_iter().flatten() {
                    equals[*index].push(own);
                }
            }
        }
        Ok(equals)
    }
}

fn is_uniform(data: &TensorData) -> bool {
    let mut elements = data.as_bytes().chunks(data.dtype().size());
    let first = elements.next();
    elements.all(|own| Some(own) == first)
}
