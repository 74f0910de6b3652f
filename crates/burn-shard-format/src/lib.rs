//! Weight files for burn-shard, read and written one tensor at a time and without Burn.

mod error;
mod reader;
mod writer;

pub use error::Error;
pub use reader::{INDEX_FILE, WEIGHTS_FILE, Weights, indexed_files};
pub use writer::Writer;
