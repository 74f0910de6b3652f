//! The crate's own families, one file each, and what several of them share.

mod attention;
pub(super) mod gemma3;
pub(super) mod gpt2;
pub(super) mod llama;
mod mlp;
