//! Each kernel, with inputs of the sizes that a step of SmolLM2-135M has for `rows` rows of 128 tokens.

use burn::backend::{DType, Distribution, TensorMetadata, tensor::FloatTensor};
use burn_shard_kernels::{AdamWStep, Causal, Gradient, Kernel, Kernels, Noise};

pub fn call<B: Kernels>(
    id: &str,
    rows: usize,
    dtype: DType,
    device: &B::Device,
) -> (Kernel, Vec<FloatTensor<B>>) {
    let random = |shape: &[usize], dtype: DType| {
        B::float_random(
            shape.to_vec().into(),
            Distribution::Default,
            device,
            dtype.into(),
        )
    };
    let (new, wide) = (
        |shape: &[usize]| random(shape, dtype),
        |shape: &[usize]| random(shape, DType::F32),
    );
    let tokens = rows * 128;
    let weights = |count| (0..count).map(|_| wide(&[576 * rows, 1536])).collect();
    let inner = |count| (0..count).map(|_| new(&[tokens, 1536])).collect();
    let (hidden, heads) = (|| new(&[tokens, 576]), |count| new(&[rows, 128, count, 64]));
    let head = |columns| {
        [hidden(), new(&[49152, 576])]
            .into_iter()
            .chain((0..columns).map(|_| wide(&[tokens])))
            .collect()
    };
    let (epsilon, causal) = (
        1e-5,
        Causal {
            scale: 0.125,
            offset: 0,
        },
    );
    let step = AdamWStep {
        lr: 1e-4,
        beta_1: 0.9,
        beta_2: 0.999,
        epsilon,
        weight_decay: 0.0,
        grad_scale: 1.0,
        time: 1,
    };
    let wanted = Gradient {
        hidden: true,
        weight: true,
    };

    match id {
        "AdamW" => (Kernel::AdamW(step), weights(4)),
        "SumSquares" => (Kernel::SumSquares, weights(1)),
        "Perturb" => (
            Kernel::Perturb {
                scale: 0.1,
                floor: None,
            },
            weights(2),
        ),
        "AddNoise" => (Kernel::AddNoise(Noise::new(1, 0.1, 1.0)), weights(1)),
        "RmsNorm" => (Kernel::RmsNorm { epsilon }, vec![hidden(), new(&[576])]),
        "RmsNormBackward" => (
            Kernel::RmsNormBackward { epsilon },
            vec![hidden(), new(&[576]), hidden()],
        ),
        "Rotary" => (
            Kernel::Rotary { inverse: false },
            vec![heads(9), wide(&[128, 32]), wide(&[128, 32])],
        ),
        "SwiGlu" => (Kernel::SwiGlu, inner(2)),
        "SwiGluBackward" => (Kernel::SwiGluBackward, inner(3)),
        "CausalAttention" => (Kernel::Attention(causal), [9, 3, 3].map(heads).into()),
        "CausalAttentionBackward" => (
            Kernel::AttentionBackward(causal),
            [9, 3, 3, 9].map(heads).into(),
        ),
        "CrossEntropy" => (Kernel::CrossEntropy { first_class: 0 }, head(1)),
        "CrossEntropyBackward" => (
            Kernel::CrossEntropyBackward {
                first_class: 0,
                wanted,
            },
            head(3),
        ),
        other => panic!("{other} has no benchmark"),
    }
}

pub fn bytes(tensors: &[impl TensorMetadata]) -> usize {
    tensors
        .iter()
        .map(|tensor| tensor.shape().num_elements() * tensor.dtype().size())
        .sum()
}
