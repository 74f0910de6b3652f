//! Gradients in half precision that add up many terms. In bf16, 256 + 1 is 256.

use burn::{
    module::Param,
    prelude::*,
    tensor::{
        FloatDType::{self, BF16, F16, F32},
        module,
        ops::{ConvOptions, ConvTransposeOptions, InterpolateMode, InterpolateOptions},
    },
};
use burn_shard::{Gradients, Mesh, NamedParams, ops};

use crate::support::*;

/// More than f16 can count to, as well.
const USES: usize = 3000;

/// From a weight of the shape `[rows, 2]` to a result that uses its first row many times.
type Use = fn(Tensor<2>) -> Tensor<1>;

fn first<const D: usize>(shape: [usize; D], weight: &Tensor<2>) -> Tensor<D, Int> {
    Tensor::zeros(shape, &weight.device())
}

/// A batch that members share out.
fn ones<const D: usize>(shape: [usize; D], weight: &Tensor<2>) -> Tensor<D> {
    noise(shape, 0, &weight.device())
        .greater_elem(-2.0)
        .float()
        .cast(weight.dtype())
}

fn row<const D: usize>(weight: &Tensor<2>, shape: [usize; D]) -> Tensor<D> {
    weight.clone().narrow(0, 0, 1).reshape(shape)
}

fn flat<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    tensor.reshape([-1])
}

const WAYS: [(&str, Use); 19] = [
    ("embedding", |w| {
        flat(module::embedding(w.clone(), first([4, USES / 4], &w)))
    }),
    ("select", |w| flat(w.clone().select(0, first([USES], &w)))),
    ("gather", |w| {
        flat(w.clone().gather(0, first([USES, 2], &w)))
    }),
    ("gather_nd", |w| {
        flat(w.clone().gather_nd::<2, 2>(first([USES, 1], &w)))
    }),
    ("add", |w| flat(ones([USES, 2], &w) + row(&w, [1, 2]))),
    ("mul", |w| {
        flat(ones([4, USES / 4, 2], &w) * row(&w, [1, 1, 2]))
    }),
    ("expand", |w| flat(row(&w, [1, 2]).expand([USES, 2]))),
    ("repeat", |w| flat(row(&w, [1, 2]).repeat_dim(0, USES))),
    ("cumsum", |w| {
        flat(Tensor::cat(vec![row(&w, [1, 2]), ones([USES - 1, 2], &w)], 0).cumsum(0))
    }),
    ("matmul", |w| {
        flat(ones([USES, 1], &w).matmul(row(&w, [1, 2])))
    }),
    ("batched matmul", |w| {
        flat(ones([USES, 1, 1], &w).matmul(row(&w, [1, 1, 2])))
    }),
    ("linear's bias", |w| {
        let (x, bias) = (ones([4, USES / 4, 3], &w), Some(row(&w, [2])));
        flat(module::linear(x, ones([3, 2], &w), bias))
    }),
    ("linear's weight", |w| {
        flat(module::linear(
            ones([USES, 1, 1], &w),
            row(&w, [1, 2]),
            None,
        ))
    }),
    ("conv1d's bias", |w| {
        let (x, options) = (
            ones([4, 1, USES / 4], &w),
            ConvOptions::new([1], [0], [1], 1),
        );
        let bias = Some(row(&w, [2]));
        flat(module::conv1d(x, ones([2, 1, 1], &w), bias, options))
    }),
    ("conv2d's weight", |w| {
        let options = ConvOptions::new([1; 2], [0; 2], [1; 2], 1);
        let x = ones([4, 1, 3, USES / 12], &w);
        flat(module::conv2d(x, row(&w, [2, 1, 1, 1]), None, options))
    }),
    ("a depthwise conv's weight", |w| {
        let (x, options) = (
            ones([4, 2, USES / 4], &w),
            ConvOptions::new([1], [0], [1], 2),
        );
        flat(module::conv1d(x, row(&w, [2, 1, 1]), None, options))
    }),
    ("a transposed conv's weight", |w| {
        let options = ConvTransposeOptions::new([1], [0], [0], [1], 1);
        let x = ones([4, 1, USES / 4], &w);
        flat(module::conv_transpose1d(
            x,
            row(&w, [1, 2, 1]),
            None,
            options,
        ))
    }),
    ("interpolate", |w| {
        let options = InterpolateOptions::new(InterpolateMode::Nearest);
        let options = options.with_output_size([3, USES / 3]);
        flat(module::interpolate(row(&w, [1, 2, 1, 1]), options))
    }),
    ("rms_norm's weight", |w| {
        flat(ops::rms_norm(ones([USES, 2], &w), row(&w, [2]), 0.0))
    }),
];

/// The gradient of the weight's first element.
fn gradient(way: Use, rows: usize, dtype: FloatDType, device: &Device) -> f32 {
    let mut weight = Param::from_tensor(noise([rows, 2], 0, &plain()));
    weight.move_to(device).unwrap();
    let result = way(weight.val().cast(dtype));
    let grads = Gradients::of(&weight, result.cast(F32).sum().backward());
    floats(&grads.read(&weight, "").unwrap())[0]
}

#[test]
fn a_weight_that_is_used_3000_times_has_that_gradient() {
    let mut wrong = Vec::new();
    // An embedding has a way of its own for a table with more rows than the batch has tokens.
    for (members, rows, dtype) in [(1, 5, BF16), (3, 5, BF16), (3, 4000, BF16), (2, 5, F16)] {
        let mesh = Mesh::cpu(members).unwrap();
        for (name, way) in WAYS {
            let got = gradient(way, rows, dtype, &mesh.device().autodiff());
            // One step of bf16.
            if (got - USES as f32).abs() > 16.0 {
                wrong.push(format!("{name} in {dtype:?} on {members}: {got}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn our_embedding_counts_as_far_on_a_plain_device() {
    let way: Use = |w| flat(ops::embedding(w.clone(), first([4, USES / 4], &w)));
    assert!((gradient(way, 5, BF16, &plain()) - USES as f32).abs() <= 16.0);
}

#[test]
fn a_view_refuses_burns_embedding_on_a_plain_device() {
    let mut table = burn::nn::EmbeddingConfig::new(5, 2).init(&plain());
    assert_says(table.in_precision(BF16), "wrong for frequent tokens");
    assert!(table.valid().in_precision(BF16).is_ok());

    let mesh = Mesh::cpu(1).unwrap();
    table.move_to(&mesh.device()).unwrap();
    let ids = Tensor::zeros([1, USES], &mesh.device());
    let vectors = table.in_precision(BF16).unwrap().forward(ids);
    let grads = Gradients::of(&table, vectors.cast(F32).sum().backward());
    assert_eq!(
        floats(&grads.read(&table, "weight").unwrap())[0],
        USES as f32
    );
}
