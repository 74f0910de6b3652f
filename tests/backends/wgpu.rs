//! What only a wgpu mesh does.

use burn::{
    prelude::*,
    tensor::{DType, FloatDType::BF16},
};
use burn_shard::{Mesh, NamedParams};

use crate::support::*;

#[test]
fn a_device_without_bf16_refuses_it() {
    let device = Device::wgpu(Default::default());
    let mesh = Mesh::new(vec![device.clone(); 2]).unwrap();
    let model = mesh.shard(Mlp::new(&plain())).unwrap();
    assert_eq!(
        model.in_precision(BF16).is_ok(),
        device.supports_dtype(DType::BF16)
    );
}
