//! Each kernel, with random inputs of the sizes that a step of a Llama gives it.

use burn::backend::{DType, Distribution, TensorData, TensorMetadata, tensor::FloatTensor};
use burn_shard_format::nf4;
use burn_shard_kernels::{
    AdamWStep, Causal, Gradient, Kernel, KernelKind, Kernels, Nf4Product, Noise, split_mix,
};

const LORA_RANK: usize = 16;

/// A batch, and a model's shape.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub rows: usize,
    pub tokens: usize,
    pub width: usize,
    pub inner_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub classes: usize,
}

pub fn call<B: Kernels>(
    kind: KernelKind,
    sizes: Sizes,
    dtype: DType,
    device: &B::Device,
) -> (Kernel, Vec<FloatTensor<B>>) {
    let between = |low: f64, high: f64, shape: &[usize], dtype: DType| {
        let uniform = Distribution::Uniform(low, high);
        B::float_random(shape.to_vec().into(), uniform, device, dtype.into())
    };
    let new = |shape: &[usize]| between(-1.0, 1.0, shape, dtype);
    let wide = |shape: &[usize]| between(0.0, 1.0, shape, DType::F32);
    let Sizes {
        rows,
        width,
        inner_width,
        classes,
        ..
    } = sizes;
    let (tokens, head_width) = (rows * sizes.tokens, width / sizes.heads);

    let weights = |count| {
        (0..count)
            .map(|_| wide(&[width * rows, inner_width]))
            .collect()
    };
    let inner = |count| (0..count).map(|_| new(&[tokens, inner_width])).collect();
    let hidden = || new(&[tokens, width]);
    let queries = || new(&[rows, sizes.tokens, sizes.heads, head_width]);
    let keys = || new(&[rows, sizes.tokens, sizes.kv_heads, head_width]);
    let angles = || wide(&[sizes.tokens, head_width / 2]);
    let output_layer = || {
        let bound = 3.0 / (width as f64).sqrt();
        let targets = between(0.0, classes as f64 - 1.0, &[tokens], DType::F32);
        // Rows that CubeCL draws are correlated, and would give logits that no model has.
        let value = |index| split_mix(0, index as u64) as i64 as f32 / i64::MAX as f32;
        let values = TensorData::new((0..tokens * width).map(value).collect(), [tokens, width]);
        vec![
            B::float_from_data(values.convert_dtype(dtype), device),
            between(-bound, bound, &[classes, width], dtype),
            B::float_floor(targets),
        ]
    };
    let epsilon = 1e-5;
    let causal = Causal {
        scale: 1.0 / (head_width as f64).sqrt(),
        offset: 0,
        reach: None,
    };
    let step = AdamWStep {
        lr: 1e-2,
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

    match kind {
        KernelKind::AdamW => (Kernel::AdamW(step), weights(4)),
        KernelKind::SumSquares => (Kernel::SumSquares, weights(1)),
        KernelKind::Perturb => (
            Kernel::Perturb {
                scale: 0.1,
                floor: None,
            },
            weights(2),
        ),
        KernelKind::AddNoise => (Kernel::AddNoise(Noise::new(1, 0.1, 1.0)), weights(1)),
        KernelKind::RmsNorm => (Kernel::RmsNorm { epsilon }, vec![hidden(), new(&[width])]),
        KernelKind::RmsNormBackward => (
            Kernel::RmsNormBackward {
                epsilon,
                frozen: false,
            },
            vec![hidden(), new(&[width]), hidden()],
        ),
        KernelKind::Rotary => (
            Kernel::Rotary { inverse: false },
            vec![queries(), angles(), angles()],
        ),
        KernelKind::AddProduct => {
            let factor = B::float_transpose(new(&[width, LORA_RANK]));
            (
                Kernel::AddProduct,
                vec![hidden(), new(&[tokens, LORA_RANK]), factor],
            )
        }
        KernelKind::Nf4Product => {
            let (shape, len) = ([inner_width, width], inner_width * width);
            let weight: Vec<_> = (0..len).map(|at| (at as f64).sin() as f32).collect();
            let words = TensorData::from_bytes_vec(
                nf4::quantize(&weight),
                nf4::packed_shape(len),
                DType::F32,
            );
            let product = Nf4Product {
                shape,
                transposed: true,
            };
            (
                Kernel::Nf4Product(product),
                vec![hidden(), B::float_from_data(words, device)],
            )
        }
        KernelKind::SwiGlu => (Kernel::SwiGlu, inner(2)),
        KernelKind::SwiGluBackward => (Kernel::SwiGluBackward, inner(3)),
        KernelKind::Attention => (Kernel::Attention(causal), vec![queries(), keys(), keys()]),
        KernelKind::AttentionBackward => {
            let qkv = vec![queries(), keys(), keys()];
            let saved = B::run_kernel(&Kernel::Attention(causal), qkv.clone());
            (
                Kernel::AttentionBackward(causal),
                [qkv, saved, vec![queries()]].concat(),
            )
        }
        KernelKind::CrossEntropy => (Kernel::CrossEntropy { first_class: 0 }, output_layer()),
        KernelKind::CrossEntropyBackward => {
            let log_sum_exp = B::float_add_scalar(wide(&[tokens]), (classes as f64).ln().into());
            let kernel = Kernel::CrossEntropyBackward {
                first_class: 0,
                wanted,
            };
            (
                kernel,
                [output_layer(), vec![log_sum_exp, wide(&[tokens])]].concat(),
            )
        }
    }
}

pub fn bytes(tensors: &[impl TensorMetadata]) -> usize {
    tensors
        .iter()
        .map(|tensor| tensor.shape().num_elements() * tensor.dtype().size())
        .sum()
}
