//! What the examples on language models share.

use std::env;

use burn::prelude::*;
use burn_shard::Mesh;
use burn_shard_llm::{Error, Pretrained};

/// The folder or hub id that is the first argument, or else a tiny Llama with random weights.
pub fn pretrained() -> Result<Pretrained, Error> {
    Pretrained::open(
        env::args()
            .nth(1)
            .unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/model").into()),
    )
}

/// Five rows of tokens, split over the mesh.
pub fn batch(pretrained: &Pretrained, mesh: &Mesh) -> Result<Tensor<2, Int>, Error> {
    let text = "A sharded program means what the program on one device means. ".repeat(10);
    let ids = TensorData::new(pretrained.tokenize(&text)?[..80].to_vec(), [5, 16]);
    Ok(mesh.split(Tensor::from_data(ids, &mesh.device().autodiff())))
}
