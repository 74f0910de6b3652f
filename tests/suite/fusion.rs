//! Ops that Burn's fusion sends to a mesh in another form. The target `backends` runs these with it.

use burn::{module::Param, prelude::*, tensor::module::embedding};
use burn_shard::{Mesh, Policy, download};

use crate::support::*;

#[test]
fn floats_and_booleans_are_permuted_and_flipped() {
    let moved = |x: Tensor<2>| {
        let x = x.permute([1, 0]).flip([0]);
        [download(&x), download(&x.greater_scalar(0).permute([1, 0]))]
    };
    let x = noise([5, 4], 0, &Device::flex());
    assert_eq!(moved(Mesh::cpu(3).unwrap().split(x.clone())), moved(x));
}

#[test]
fn an_embedding_leaves_its_table_where_it_is() {
    const TABLE_BYTES: u64 = 1001 * 16 * 4;
    let run = |site: &Site| {
        let table = site.put(Param::from_tensor(noise([1001, 16], 0, &plain())));
        let ids = site.split(indices([4, 5], 1001, 1, &site.device));
        let vectors = embedding(table.val(), ids);
        let grads = vectors.clone().square().sum().backward();
        [vectors.into_data(), table.grad(&grads).unwrap().into_data()]
    };
    let site = Site::mesh(3, Policy::Stored);
    for (got, want) in run(&site).iter().zip(run(&Site::plain())) {
        assert_close(got, &want, 1e-6, "the vectors or the gradient");
    }
    // A third of the table and of its gradient, and never the whole of either.
    for member in site.mesh.unwrap().report().unwrap().members {
        assert!(member.peak_bytes < TABLE_BYTES, "{member:?}");
    }
}
