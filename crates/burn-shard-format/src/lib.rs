//! The files of burn-shard, read and written without Burn: safetensors weights, and checkpoints with
//! their verification and consolidation. `docs/checkpoint-format.md` specifies the format.
//!
//! This crate is an internal part of `burn-shard`, which is the one to depend on.

mod checkpoint;
mod consolidate;
mod disk;
mod error;
mod finite;
mod header;
mod manifest;
pub mod nf4;
mod open;
mod order;
mod run;
mod save;
mod seal;
mod sharing;
mod stream;
mod transpose;
mod validate;
mod weights;

pub use checkpoint::Checkpoint;
pub use consolidate::{Consolidation, Precision};
pub use error::Error;
pub use manifest::{
    AdapterRecord, ExportLayout, ExportRecord, ExportTensor, FileRecord, MANIFEST_FILE, Manifest,
    OptimizerRecord, ParamRecord, PieceRecord, RandomRecord, ScalarRecord, StateRecord, Storage,
    TensorRecord,
};
pub use order::{Delegate, FileOrder, PieceBytes};
pub use run::Run;
pub use safetensors::Dtype;
pub use save::{Draft, Piece};
pub use validate::is_part_name;
pub use weights::{
    INDEX_FILE, RawTensor, WEIGHTS_FILE, Weights, indexed_files, replace_file, serialize_weights,
    write_noted_weights, write_weights,
};

/// The newest version of the format. This release also reads every earlier one.
pub const VERSION: u64 = 5;

#[cfg(test)]
mod tests;
