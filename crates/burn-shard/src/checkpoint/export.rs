use std::collections::HashSet;

use burn::tensor::{Device, TensorData};
use burn_shard_format::{AdapterRecord, ExportRecord, ExportTensor};

use super::{
    matching::records_by_name,
    snapshot::{Snapshot, value_key},
};
use crate::{Error, tensor::AnyTensor};

/// What [`Checkpoint::consolidate`](crate::Checkpoint::consolidate) is to write, where that is not
/// simply every parameter under each of its names. It is saved with the checkpoint, so that a folder
/// for another framework can be made later without the model's code.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// use burn::module::Lora;
/// use burn_shard::{Export, Snapshot};
///
/// let model = model.apply_lora(Lora::new(2, 4.0));
/// let mut export = Export::new();
/// export.add_merged("fc.kernel", "weight", 4.0 / 2.0);
/// export.add_param("fc.offset", "bias");
/// export.add_constant("temperature", TensorData::from([0.07f32]));
/// export.add_file("README.md", b"One layer.".to_vec());
/// let snapshot = Snapshot::of(&model)?.with_export(export)?;
/// # Ok::<(), burn_shard::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Export {
    tensors: Vec<(String, ExportSource)>,
    files: Vec<(String, Vec<u8>)>,
}

#[derive(Clone, Debug)]
enum ExportSource {
    /// With the scale of its LoRA factors, if they are to be merged.
    Param(String, Option<f64>),
    Constant(TensorData),
}

impl Export {
    /// Makes an empty export. Every parameter must be added, under at least one name.
    pub fn new() -> Self {
        Self::default()
    }

    /// Writes a parameter under this name.
    pub fn add_param(&mut self, name: &str, param: &str) {
        let source = ExportSource::Param(param.to_owned(), None);
        self.tensors.push((name.to_owned(), source));
    }

    /// Writes a weight that has one of Burn's LoRA adapters, with `scale × a × b` added.
    pub fn add_merged(&mut self, name: &str, param: &str, scale: f64) {
        let source = ExportSource::Param(param.to_owned(), Some(scale));
        self.tensors.push((name.to_owned(), source));
    }

    /// Writes a tensor that the module does not have.
    pub fn add_constant(&mut self, name: &str, values: TensorData) {
        let source = ExportSource::Constant(values);
        self.tensors.push((name.to_owned(), source));
    }

    /// Puts a file beside the tensors, or as `FOLDER/NAME` one level below. In a `config.json`, any
    /// `dtype` and `torch_dtype` are set to those of the tensors.
    pub fn add_file(&mut self, name: &str, content: Vec<u8>) {
        self.files.push((name.to_owned(), content));
    }
}

impl Snapshot {
    /// Sets what consolidation writes. It is an error if that would leave a parameter out.
    ///
    /// [`Export`] has an example.
    pub fn with_export(mut self, export: Export) -> Result<Self, Error> {
        if self.draft.manifest.export.is_some() {
            return Err(Error::invalid("a snapshot holds one export"));
        }
        let by_name = records_by_name(&self.draft.manifest);
        let mut used = HashSet::new();
        let mut key_of = |name: &str| {
            let param = by_name.get(name).copied().ok_or_else(|| {
                Error::param(name, "the export names it, but the module has none")
            })?;
            used.insert(&param.name);
            Ok::<_, Error>(value_key(&param.name))
        };
        let on_host = |data| AnyTensor::upload(data, &Device::flex());
        let mut saved = ExportRecord::default();
        let mut constants = Vec::new();
        let mut merged = Vec::new();
        for (name, source) in export.tensors {
            let mut tensor = ExportTensor::new(&name, format!("constant/{name}"));
            match source {
                ExportSource::Constant(data) => {
                    constants.push((tensor.value.clone(), on_host(data)?))
                }
                ExportSource::Param(param, None) => tensor.value = key_of(&param)?,
                ExportSource::Param(param, Some(scale)) => {
                    tensor.value = key_of(&param)?;
                    let left = key_of(&format!("{param}.lora.a"))?;
                    let right = key_of(&format!("{param}.lora.b"))?;
                    if let Some(merge) = self.merges.get(&param) {
                        tensor.value = format!("merged/{name}");
                        merged.push((tensor.value.clone(), merge, scale));
                    } else {
                        tensor.adapter = Some(AdapterRecord { left, right, scale });
                    }
                }
            }
            saved.tensors.push(tensor);
        }
        let params = &self.draft.manifest.params;
        if let Some(param) = params.iter().find(|param| !used.contains(&param.name)) {
            return Err(Error::param(&param.name, "the export would leave it out"));
        }
        for (key, merge, scale) in merged {
            merge.add_to(&mut self.draft, &key, scale);
        }
        for (name, content) in export.files {
            let key = format!("file/{name}");
            let shape = [content.len()];
            constants.push((key.clone(), on_host(TensorData::new(content, shape))?));
            saved.files.insert(name, key);
        }
        // Damage to a shared file spoils every checkpoint that has it. Without frozen weights, the
        // little room that sharing would save is not worth that.
        let has_frozen = self.draft.manifest.params.iter().any(|param| param.frozen);
        self.add("export", constants, has_frozen)?;
        self.draft.manifest.export = Some(saved);
        Ok(self)
    }
}
