use burn::tensor::TensorData;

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
    pub(super) tensors: Vec<(String, ExportSource)>,
    pub(super) files: Vec<(String, Vec<u8>)>,
}

#[derive(Clone, Debug)]
pub(super) enum ExportSource {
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
