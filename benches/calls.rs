//! Each kernel, with random inputs of the sizes that a step of a Llama gives it.

use burn::backend::{DType, Distribution, TensorData, TensorMetadata, tensor::FloatTensor};
use burn_shard_format::nf4;
use burn_shard_kernels::{
    AdamW, AddNoise, AddProduct, CrossEntropy, CrossEntropyBackward, FusedAttention,
    FusedAttentionBackward, Kernel, Kernels, Nf4Product, Perturb, Rotary, RowNorm, RowNormBackward,
    SumSquares, SwiGlu, SwiGluBackward, split_mix,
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

/// Returns the calls that are measured.
pub fn kernels(sizes: Sizes) -> Vec<Kernel> {
    let epsilon = 1e-5;
    let attention = FusedAttention::causal(1.0 / ((sizes.width / sizes.heads) as f64).sqrt());
    let forward = CrossEntropy { first_class: 0 };
    let adamw = AdamW {
        lr: 1e-2,
        beta_1: 0.9,
        beta_2: 0.999,
        epsilon,
        weight_decay: 0.0,
        grad_scale: 1.0,
        time: 1,
    };
    let perturb = Perturb {
        scale: 0.1,
        floor: None,
    };
    let norm = RowNorm {
        epsilon,
        centered: false,
    };
    let norm_backward = RowNormBackward {
        forward: norm,
        frozen: false,
    };
    let nf4 = Nf4Product {
        shape: [sizes.inner_width, sizes.width],
        transposed: true,
    };
    let loss_backward = CrossEntropyBackward {
        forward,
        wants_hidden: true,
        wants_weight: true,
    };
    vec![
        adamw.into(),
        SumSquares.into(),
        perturb.into(),
        AddNoise::new(1, 0.1, 1.0).into(),
        norm.into(),
        norm_backward.into(),
        Rotary { inverse: false }.into(),
        AddProduct.into(),
        nf4.into(),
        SwiGlu.into(),
        SwiGluBackward.into(),
        attention.into(),
        FusedAttentionBackward::from(attention).into(),
        forward.into(),
        loss_backward.into(),
    ]
}

pub fn inputs<B: Kernels>(
    kernel: Kernel,
    sizes: Sizes,
    dtype: DType,
    device: &B::Device,
) -> Vec<FloatTensor<B>> {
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
    let tokens = rows * sizes.tokens;
    let head_width = width / sizes.heads;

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

    match kernel {
        Kernel::AdamW(_) => weights(4),
        Kernel::SumSquares(_) | Kernel::AddNoise(_) => weights(1),
        Kernel::Perturb(_) => weights(2),
        Kernel::RowNorm(_) => vec![hidden(), new(&[width])],
        Kernel::RowNormBackward(_) => vec![hidden(), new(&[width]), hidden()],
        Kernel::Rotary(_) => vec![queries(), angles(), angles()],
        Kernel::AddProduct(_) => {
            let factor = B::float_transpose(new(&[width, LORA_RANK]));
            vec![hidden(), new(&[tokens, LORA_RANK]), factor]
        }
        Kernel::Nf4Product(_) => {
            let len = inner_width * width;
            let weight: Vec<_> = (0..len).map(|at| (at as f64).sin() as f32).collect();
            let words = TensorData::from_bytes_vec(
                nf4::quantize(&weight),
                nf4::packed_shape(len),
                DType::U32,
            );
            vec![hidden(), B::words(B::int_from_data(words, device))]
        }
        Kernel::SwiGlu(_) => inner(2),
        Kernel::SwiGluBackward(_) => inner(3),
        Kernel::FusedAttention(_) => vec![queries(), keys(), keys()],
        Kernel::FusedAttentionBackward(backward) => {
            let qkv = vec![queries(), keys(), keys()];
            let saved = B::run_kernel(&backward.forward.into(), qkv.clone());
            [qkv, saved, vec![queries()]].concat()
        }
        Kernel::CrossEntropy(_) => output_layer(),
        Kernel::CrossEntropyBackward(_) => {
            let log_sum_exp = B::float_add_scalar(wide(&[tokens]), (classes as f64).ln().into());
            [output_layer(), vec![log_sum_exp, wide(&[tokens])]].concat()
        }
        #[allow(unreachable_patterns, reason = "a kernel need not be measured")]
        _ => unreachable!("only the kernels above are listed"),
    }
}

pub fn bytes(tensors: &[impl TensorMetadata]) -> usize {
    tensors
        .iter()
        .map(|tensor| tensor.shape().num_elements() * tensor.dtype().size())
        .sum()
}
