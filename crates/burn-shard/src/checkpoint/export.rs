use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use burn::tensor::{Device, TensorData};
use burn_shard_format::{
    AdapterRecord, Draft, Dtype, ExportLayout, ExportRecord, ExportTensor, ParamRecord, Piece,
    PieceBytes,
};

use super::{
    convert::{loaded_dtype, saved_dtype},
    matching::records_by_name,
    snapshot::{Snapshot, value_key},
    warn,
};
use crate::{Error, tensor::AnyTensor};

/// What [`Checkpoint::consolidate`](crate::Checkpoint::consolidate) is to write, where that is not
/// simply every parameter under each of its names. It is saved with the checkpoint, so that a folder
/// for another framework can be made later without the model's code.
/// [`PyTorchExport`](crate::PyTorchExport) makes the one for PyTorch.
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
/// export.add_materialized("fc.kernel", "weight");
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
    Param {
        param: String,
        adapter: AdapterUse,
        layout: ExportLayout,
    },
    Constant(TensorData),
    Copied(Copied),
}

/// A tensor of another file. The clones of an export share its bytes.
#[derive(Clone, Debug)]
struct Copied {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Arc<[u8]>,
}

/// What becomes of a weight's LoRA adapter.
#[derive(Clone, Copy, Debug)]
enum AdapterUse {
    LeftApart,
    /// With its own scale, if there is one.
    Merged,
    MergedWith(f64),
}

/// A snapshot's parameters, by each of their names.
type Records<'a> = HashMap<&'a str, &'a ParamRecord>;

impl Export {
    /// Makes an empty export. Every parameter must be added, under at least one name.
    pub fn new() -> Self {
        Self::default()
    }

    /// Writes a parameter under this name, without any adapter that it has.
    pub fn add_param(&mut self, name: &str, param: &str) {
        self.add(name, param, AdapterUse::LeftApart, ExportLayout::Same);
    }

    /// Writes a parameter as the module computes with it: any of Burn's LoRA adapters is merged, with its
    /// own scale.
    pub fn add_materialized(&mut self, name: &str, param: &str) {
        self.add_in_layout(name, param, ExportLayout::Same);
    }

    /// Writes a weight that has one of Burn's LoRA adapters, with `scale × a × b` added. A scale other than
    /// the adapter's makes the adapter weaker or stronger. Since that may be a slip,
    /// [`Snapshot::with_export`] then prints a line to standard error.
    ///
    /// ```
    /// # let mut export = burn_shard::Export::new();
    /// // An adapter of rank 2 and alpha 4, at half its strength.
    /// export.add_merged("fc.kernel", "weight", 0.5 * 4.0 / 2.0);
    /// ```
    pub fn add_merged(&mut self, name: &str, param: &str, scale: f64) {
        self.add(
            name,
            param,
            AdapterUse::MergedWith(scale),
            ExportLayout::Same,
        );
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

    /// Like [`Export::add_materialized`], in any layout.
    pub(crate) fn add_in_layout(&mut self, name: &str, param: &str, layout: ExportLayout) {
        self.add(name, param, AdapterUse::Merged, layout);
    }

    /// Writes a tensor of another file, of any rank. The export no longer needs that file.
    pub(crate) fn add_copy(&mut self, name: &str, data: TensorData) -> Result<(), Error> {
        let dtype =
            saved_dtype(data.dtype()).ok_or_else(|| Error::param(name, "it is quantized"))?;
        let source = ExportSource::Copied(Copied {
            dtype,
            shape: data.shape().to_vec(),
            bytes: data.convert_dtype(loaded_dtype(dtype)).as_bytes().into(),
        });
        self.tensors.push((name.to_owned(), source));
        Ok(())
    }

    fn add(&mut self, name: &str, param: &str, adapter: AdapterUse, layout: ExportLayout) {
        let source = ExportSource::Param {
            param: param.to_owned(),
            adapter,
            layout,
        };
        self.tensors.push((name.to_owned(), source));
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
        let mut copied = Vec::new();
        let mut merged = Vec::new();
        let mut rescaled = None;
        for (name, source) in export.tensors {
            let mut tensor = ExportTensor::new(&name, format!("constant/{name}"));
            match source {
                ExportSource::Constant(data) => {
                    constants.push((tensor.value.clone(), on_host(data)?))
                }
                ExportSource::Copied(own) => copied.push((tensor.value.clone(), own)),
                ExportSource::Param {
                    param,
                    adapter,
                    layout,
                } => {
                    tensor.value = key_of(&param)?;
                    tensor.set_layout(layout);
                    if let Some(scale) = adapter.scale(&param, &by_name)? {
                        let left = key_of(&format!("{param}.lora.a"))?;
                        let right = key_of(&format!("{param}.lora.b"))?;
                        if let Some(merge) = self.merges.get(&param) {
                            tensor.value = format!("merged/{name}");
                            merged.push((tensor.value.clone(), merge, scale));
                        } else {
                            tensor.adapter = Some(AdapterRecord { left, right, scale });
                        }
                        if let Some(own) =
                            own_scale(&param, &by_name).filter(|own| *own as f32 != scale as f32)
                        {
                            rescaled.get_or_insert((param, own, scale));
                        }
                    }
                }
            }
            saved.tensors.push(tensor);
        }
        let params = &self.draft.manifest.params;
        if let Some(param) = params.iter().find(|param| !used.contains(&param.name)) {
            return Err(Error::param(&param.name, "the export would leave it out"));
        }
        if let Some((param, own, scale)) = rescaled {
            warn(format_args!(
                "the adapter of `{param}` has the scale {own}, but is merged with {scale}: \
                 `Export::add_materialized` merges it with its own"
            ));
        }
        for (key, merge, scale) in merged {
            merge.add_to(&mut self.draft, &key, scale);
        }
        for (key, own) in copied {
            own.add_to(&mut self.draft, &key);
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

impl AdapterUse {
    /// Returns the scale to merge the parameter's adapter with, if it is to be merged.
    fn scale(self, param: &str, records: &Records<'_>) -> Result<Option<f64>, Error> {
        match self {
            Self::MergedWith(scale) => Ok(Some(scale)),
            Self::Merged if has_adapter(param, records) => match own_scale(param, records) {
                Some(scale) => Ok(Some(scale)),
                None => Err(Error::param(
                    param,
                    "its adapter's scale is unknown, since it is tied to a weight with another \
                     adapter, or the module has other reparameterizations: give it to \
                     `Export::add_merged`",
                )),
            },
            _ => Ok(None),
        }
    }
}

fn has_adapter(param: &str, records: &Records<'_>) -> bool {
    records.contains_key(format!("{param}.lora.a").as_str())
}

fn own_scale(param: &str, records: &Records<'_>) -> Option<f64> {
    let record = records[param];
    // The fields of a tied weight have an adapter each, but one record.
    let adapters = record
        .names()
        .filter(|name| has_adapter(name, records))
        .count();
    record.lora_scale.filter(|_| adapters == 1)
}

impl Copied {
    fn add_to(self, draft: &mut Draft, key: &str) {
        let piece = Piece {
            file: "export-0".to_owned(),
            rows: 0..self.shape.first().copied().unwrap_or(1),
            read: Box::new(move || Ok(Box::new(self.bytes) as PieceBytes)),
        };
        draft.add_tensor(key, self.dtype, &self.shape, 0, vec![piece]);
    }
}
