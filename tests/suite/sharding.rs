//! `Mesh::shard` and `Mesh::split`.

use burn::{
    module::{Param, ParamId},
    nn::LinearConfig,
    prelude::*,
    tensor::DType,
};
use burn_shard::{Error, Gradients, Mesh, Partition, Placement, download, upload};

use crate::support::*;

#[test]
fn weights_are_stored_along_their_longest_dimension() {
    let mesh = Mesh::cpu(3).unwrap();
    let model = mesh.shard(Mlp::new(&mesh.device().autodiff())).unwrap();
    let stored = |dim| Placement::Stored(Partition::new(dim, [5, 4, 4]));
    assert_eq!(mesh.placement(&model.hidden.weight.val()), Ok(stored(1)));
    assert_eq!(mesh.placement(&model.output.weight.val()), Ok(stored(0)));
    assert_eq!(
        mesh.placement(&model.output.bias.clone().unwrap().val()),
        Ok(Placement::Replicated)
    );
    assert_eq!(
        held(&mesh),
        [5, 4, 4].map(|rows| 4 * (rows * (7 + 11) + 13 + 11))
    );
}

#[test]
fn a_lazy_model_is_never_whole_on_a_member() {
    let whole = 4 * 300 * 200;
    for on_mesh in [true, false] {
        let mesh = Mesh::cpu(4).unwrap();
        let device = if on_mesh {
            mesh.device()
        } else {
            Device::flex()
        };
        let layer = |_| LinearConfig::new(300, 200).with_bias(false).init(&device);
        let model = mesh.shard((0..3).map(layer).collect::<Vec<_>>()).unwrap();
        for member in mesh.report().unwrap().members {
            assert_eq!(member.held_bytes, 3 * whole / 4);
            assert!(member.peak_bytes < whole * 4 / 3, "{member:?}");
        }
        assert_ne!(weights(&model[0]), weights(&model[1]));
    }
}

#[test]
fn a_model_from_another_device_keeps_its_values_ids_and_frozen_state() {
    let (small, large) = (Mesh::cpu(2).unwrap(), Mesh::cpu(5).unwrap());
    let mut source = Mlp::new(&plain().gradient_checkpointing());
    source.hidden = source.hidden.no_grad();
    let model = large.shard(small.shard(source.clone()).unwrap()).unwrap();

    assert_eq!(weights(&model), weights(&source));
    assert_eq!(model.output.weight.id, source.output.weight.id);
    assert_eq!(
        model.output.weight.gradient_checkpointing_strategy(),
        source.output.weight.gradient_checkpointing_strategy()
    );
    assert_none_whole(&large, &model, None);
    assert_eq!(held(&small), [0, 0]);

    let x = noise([6, 7], 0, &plain().gradient_checkpointing());
    let want = gradients(&source, &source.gradients(x.clone()));
    assert!(want.keys().eq(["output.bias", "output.weight"]));
    assert_all_close(
        &gradients(&model, &model.gradients(large.split(x))),
        &want,
        1e-6,
    );
}

#[derive(Module, Debug)]
struct WithTables {
    counts: Param<Tensor<2, Int>>,
    mask: Param<Tensor<2, Bool>>,
}

#[test]
fn integer_and_boolean_parameters_are_sharded_too() {
    let mesh = Mesh::cpu(3).unwrap();
    let counts = indices([7, 2], 3, 0, &Device::flex());
    let model = WithTables {
        counts: Param::initialized(ParamId::new(), counts.clone()),
        mask: Param::initialized(ParamId::new(), counts.clone().bool()),
    };
    let model = mesh.shard(model).unwrap();
    assert!(is_spread(&mesh.placement(&model.counts.val()).unwrap()));
    assert!(is_spread(&mesh.placement(&model.mask.val()).unwrap()));
    assert_eq!(download(&model.counts.val()), download(&counts));
    assert_eq!(download(&model.mask.val()), download(&counts.bool()));
}

#[test]
fn a_batch_is_split_along_its_first_long_dimension() {
    let mesh = Mesh::cpu(4).unwrap();
    let split = |shape: [usize; 3]| {
        mesh.placement(&mesh.split(noise(shape, 0, &plain())))
            .unwrap()
    };
    assert_eq!(
        split([6, 2, 2]),
        Placement::Split(Partition::new(0, [2, 2, 1, 1]))
    );
    assert_eq!(
        split([2, 9, 9]),
        Placement::Split(Partition::new(0, [1, 1, 0, 0]))
    );
    assert_eq!(
        split([1, 5, 9]),
        Placement::Split(Partition::new(1, [2, 1, 1, 1]))
    );
    assert_eq!(split([1, 1, 1]), Placement::Replicated);
}

#[test]
fn forgetting_to_split_the_batch_changes_nothing() {
    let traffic = |split: bool| {
        let mesh = Mesh::cpu(3).unwrap();
        let device = mesh.device().autodiff();
        let model = mesh.shard(Mlp::new(&device)).unwrap();
        let x = noise([8, 7], 0, &device);
        let grads: Gradients = model.gradients(if split { mesh.split(x) } else { x });
        assert_none_whole(&mesh, &model, Some(&grads));
        (
            gradients(&model, &grads),
            mesh.report().unwrap().moved_bytes(),
        )
    };
    assert_eq!(traffic(false), traffic(true));
}

#[test]
fn bad_arguments_are_named() {
    let message = |error: Error| error.to_string();
    assert!(message(Mesh::cpu(0).unwrap_err()).contains("1 to 1024 members"));
    assert!(message(Mesh::cpu(usize::MAX).unwrap_err()).contains("1 to 1024 members"));

    let mesh = Mesh::cpu(2).unwrap();
    assert!(message(Mesh::new([mesh.device()]).unwrap_err()).contains("must all be Flex"));
    assert!(
        message(mesh.placement(&noise([2], 0, &plain())).unwrap_err()).contains("not on this mesh")
    );

    let x = noise([5, 3], 0, &mesh.device());
    for slices in [
        Partition::new(0, [5]),
        Partition::new(0, [2, 2]),
        Partition::new(2, [2, 3]),
    ] {
        let error = mesh.place(&x, Placement::Split(slices)).unwrap_err();
        assert!(message(error).contains("must be 2 and cover the dimension"));
    }
    let data = download(&x).unwrap();
    assert!(message(upload::<3>(data.clone(), &mesh.device()).unwrap_err()).contains("rank 3"));
    let ints = data.convert_dtype(DType::I32);
    assert!(message(upload::<2>(ints, &mesh.device()).unwrap_err()).contains("I32"));
}
