//! `manifest.json`: what a checkpoint holds, and where.

use std::collections::BTreeMap;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::header::element_bytes;

/// The name of a checkpoint's manifest.
pub const MANIFEST_FILE: &str = "manifest.json";

/// The description of a checkpoint. Its records name tensors by their key in [`Manifest::tensors`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    /// The number that the checkpoint was saved under.
    pub step: u64,
    /// Whether the caller chose to leave the values of wholly frozen weights out.
    pub frozen_omitted: bool,
    /// Every weight and buffer, in the module's order.
    pub params: Vec<ParamRecord>,
    /// By its path, whether each of the module's training flags is on, such as a batch norm's.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub flags: BTreeMap<String, bool>,
    /// The optimizer's state, if it was saved.
    pub optimizer: Option<OptimizerRecord>,
    /// The numbers of a learning-rate scheduler's record, if one was saved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheduler: Option<BTreeMap<String, ScalarRecord>>,
    /// The random counter of each mesh that the module was on.
    pub random: Vec<RandomRecord>,
    /// The caller's own state.
    pub state: Value,
    /// What consolidation writes, if not simply every parameter under each of its names.
    pub export: Option<ExportRecord>,
    /// Every tensor, by its key.
    pub tensors: BTreeMap<String, TensorRecord>,
    /// Every safetensors file, by its name.
    pub files: BTreeMap<String, FileRecord>,
    /// Further modules and optimizers by name, each with tensors and files of its own.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parts: BTreeMap<String, Manifest>,
}

impl Manifest {
    /// Returns the weight whose value has this key, if that is in four bits.
    pub(crate) fn quantized(&self, key: &str) -> Option<&ParamRecord> {
        let mut quantized = self.params.iter().filter(|param| param.is_quantized());
        quantized.find(|param| param.value.as_deref() == Some(key))
    }

    /// Returns the shape and the dtype of the weight that the tensor with this key stands for.
    pub(crate) fn stands_for<'a>(
        &'a self,
        key: &str,
        own: &'a TensorRecord,
    ) -> (&'a [usize], Dtype) {
        match self.quantized(key) {
            Some(param) => (&param.shape, param.dtype),
            None => (&own.shape, own.dtype),
        }
    }
}

/// How a frozen weight that stands for `f32` is held in less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Storage {
    /// In the half-precision dtype of the file that it came from.
    Half,
    /// In [four bits](crate::nf4), with blocks that run along its rows.
    Nf4,
    /// In four bits, with blocks that run along the rows of its transpose.
    Nf4Transposed,
}

impl Storage {
    /// Whether the value is packed words, in another shape than the weight's.
    pub fn is_quantized(self) -> bool {
        self != Self::Half
    }
}

/// A weight or a buffer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ParamRecord {
    /// Its path in the module.
    pub name: String,
    /// The paths of the other fields that share it.
    pub aliases: Vec<String>,
    /// Its whole shape.
    pub shape: Vec<usize>,
    /// The type of its elements.
    pub dtype: Dtype,
    /// Where it was, in words. Loading does not depend on it.
    pub placement: String,
    /// Whether it is not a weight, but running statistics, integers or booleans.
    pub buffer: bool,
    /// Whether it is a weight that is wholly frozen.
    pub frozen: bool,
    /// How many elements are frozen.
    pub frozen_elements: u64,
    /// Its values, unless they were left out.
    pub value: Option<String>,
    /// Booleans that are true where a partly frozen weight is frozen.
    pub mask: Option<String>,
    /// How it is held, if it stands for `f32` and is held in less.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage: Option<Storage>,
    /// What the product of its LoRA factors is multiplied by, if it has any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lora_scale: Option<f64>,
}

impl ParamRecord {
    /// A trainable weight, as yet without a value.
    pub fn new(name: impl Into<String>, shape: Vec<usize>, dtype: Dtype) -> Self {
        Self {
            name: name.into(),
            aliases: Vec::new(),
            shape,
            dtype,
            placement: String::new(),
            buffer: false,
            frozen: false,
            frozen_elements: 0,
            value: None,
            mask: None,
            storage: None,
            lora_scale: None,
        }
    }

    /// Whether its value is in four bits.
    pub fn is_quantized(&self) -> bool {
        self.storage.is_some_and(Storage::is_quantized)
    }

    /// Its name and its aliases.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        [&self.name].into_iter().chain(&self.aliases)
    }
}

/// An optimizer's state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OptimizerRecord {
    /// Which optimizer it is.
    pub kind: String,
    /// By the name of the weight.
    pub state: BTreeMap<String, StateRecord>,
}

/// An optimizer's state for one weight.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StateRecord {
    /// Which optimizer it is from, if its group has another than [`OptimizerRecord::kind`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// Tensors, by the optimizer's name for each.
    pub tensors: BTreeMap<String, String>,
    /// Numbers, such as the count of updates.
    pub scalars: BTreeMap<String, ScalarRecord>,
}

/// A number of an optimizer's or a scheduler's state.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum ScalarRecord {
    Int(i64),
    Uint(u64),
    Float(f64),
    Bool(bool),
}

/// The position of a mesh in its stream of random keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RandomRecord {
    /// Chooses the stream.
    pub seed: u64,
    /// How many keys were taken.
    pub drawn: u64,
}

/// The content of a consolidated folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ExportRecord {
    /// The tensors, in order.
    pub tensors: Vec<ExportTensor>,
    /// Files to put beside them: a tensor of bytes for each name.
    pub files: BTreeMap<String, String>,
}

/// A tensor of a consolidated folder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ExportTensor {
    /// Its name there.
    pub name: String,
    /// Its values.
    pub value: String,
    /// What is added to them.
    pub adapter: Option<AdapterRecord>,
    /// Whether the sum is a matrix that is written transposed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub transposed: bool,
    /// Whether it has the shape `[1]`, and is written with the shape `[]`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub scalar: bool,
}

impl ExportTensor {
    /// A tensor that is written as it is.
    pub fn new(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            value: value.into(),
            adapter: None,
            transposed: false,
            scalar: false,
        }
    }

    /// Sets `transposed` and `scalar`.
    pub fn set_layout(&mut self, layout: ExportLayout) {
        self.transposed = layout == ExportLayout::Transposed;
        self.scalar = layout == ExportLayout::Scalar;
    }
}

/// How consolidation writes a saved tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportLayout {
    /// As it is saved.
    Same,
    /// A matrix, with its rows as columns.
    Transposed,
    /// With the shape `[]` for `[1]`.
    Scalar,
}

/// The low-rank matrix `scale × left × right`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct AdapterRecord {
    pub left: String,
    pub right: String,
    pub scale: f64,
}

/// A tensor, in consecutive slices of one dimension.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TensorRecord {
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its whole shape.
    pub shape: Vec<usize>,
    /// The dimension that is cut.
    pub dim: usize,
    /// The slices, in order.
    pub pieces: Vec<PieceRecord>,
}

impl TensorRecord {
    /// The size of the whole tensor.
    pub fn bytes(&self) -> u64 {
        self.shape.iter().product::<usize>() as u64 * element_bytes(self.dtype) as u64
    }

    /// The length of the dimension that is cut. A tensor of rank 0 has one row.
    pub(crate) fn rows(&self) -> usize {
        self.shape.get(self.dim).copied().unwrap_or(1)
    }

    pub(crate) fn piece_bytes(&self, piece: &PieceRecord) -> u64 {
        self.bytes() / self.rows() as u64 * (piece.end - piece.start) as u64
    }
}

/// A slice of a tensor, in row-major order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PieceRecord {
    /// Its first index along the dimension that is cut.
    pub start: usize,
    /// The index after its last.
    pub end: usize,
    /// The file that holds it.
    pub file: String,
    /// Where it begins, from the start of that file.
    pub offset: u64,
    /// The XXH3-64 of its bytes, in hexadecimal.
    pub checksum: String,
}

/// A safetensors file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileRecord {
    /// Its length.
    pub bytes: u64,
    /// The length of all that precedes its first tensor.
    pub header_bytes: u64,
    /// The XXH3-64 of those bytes, in hexadecimal.
    pub header_checksum: String,
}

pub(crate) fn hexadecimal(checksum: u64) -> String {
    format!("{checksum:016x}")
}
