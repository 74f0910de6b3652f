//! Stock Burn models under autocast. `autocast_peer.py` has the same models, data and steps.

use std::time::Instant;

use burn::{
    nn::{
        BatchNorm, BatchNormConfig, Embedding, EmbeddingConfig, Linear, LinearConfig,
        PaddingConfig2d,
        conv::{Conv2d, Conv2dConfig},
        loss::CrossEntropyLossConfig,
        pool::MaxPool2dConfig,
        transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput},
    },
    prelude::*,
    store::PyTorchToBurnAdapter,
    tensor::{FloatDType, activation::relu},
};
use burn_shard::{AdamWConfig, Gradients, Mesh, WeightFiles};
use serde_json::{Value, json};

use crate::Outcome;

const STEPS: usize = 20;
const CLASSES: usize = 1000;

trait Classifier: Module {
    fn new(device: &Device) -> Self;
    /// Returns the logits and the labels of a step's batch.
    fn classify(&self, step: usize, mesh: &Mesh) -> (Tensor<2>, Tensor<1, Int>);
}

/// Trains from the weights in a file, and returns each step's loss, the median step's
/// seconds, and the bytes of the last step.
pub fn train(model: &str, dtype: &str, weights: &str) -> Outcome<Value> {
    let dtype = match dtype {
        "f32" => FloatDType::F32,
        "bf16" => FloatDType::BF16,
        "f16" => FloatDType::F16,
        _ => return Err("the dtype is f32, bf16 or f16".into()),
    };
    let mesh = Mesh::cpu(3)?.with_autocast(dtype)?;
    let files = WeightFiles::open(weights)?.with_from_adapter(PyTorchToBurnAdapter);
    match model {
        "encoder" => steps::<Encoder>(&mesh, &files),
        "resnet" => steps::<ResNet>(&mesh, &files),
        _ => Err("the model is encoder or resnet".into()),
    }
}

fn steps<M: Classifier>(mesh: &Mesh, files: &WeightFiles) -> Outcome<Value> {
    let device = mesh.device().autodiff();
    let mut model = M::new(&device);
    files.load(&mut model)?;
    let mut optimizer = AdamWConfig::new()
        .with_weight_decay(0.0)
        .with_epsilon(1e-8)
        .init();
    let criterion = CrossEntropyLossConfig::new().init(&device);
    let mut losses = Vec::new();
    let mut seconds = Vec::new();
    let mut bytes = Value::Null;
    for step in 0..STEPS {
        let before = mesh.report()?;
        mesh.set_profiling(step == STEPS - 1)?;
        let start = Instant::now();
        let (logits, labels) = model.classify(step, mesh);
        let loss = criterion.forward(logits, labels);
        let saved = mesh.report()?.members[0].held_bytes - before.members[0].held_bytes;
        let mut grads = Gradients::of(&model, loss.backward());
        grads.add_loss(loss);
        model = optimizer
            .step(1e-4, model, grads)
            .map_err(burn_shard::Error::from)?;
        let after = mesh.report()?;
        seconds.push(start.elapsed().as_secs_f64());
        losses.push(optimizer.loss());
        let moved = after.moved_bytes() - before.moved_bytes();
        let peak = after.profile.map(|profile| profile.peak_memory.activations);
        bytes = json!({"saved": saved, "peak": peak, "moved": moved});
    }
    seconds.sort_by(f64::total_cmp);
    Ok(json!({"losses": losses, "seconds": seconds[STEPS / 2], "bytes": bytes}))
}

/// Pseudo-random numbers below [`CLASSES`], which differ from step to step.
fn numbers<const D: usize>(shape: [usize; D], step: usize, mesh: &Mesh) -> Tensor<D, Int> {
    let count = shape.iter().product::<usize>();
    let number = |index: usize| (index * index % 1_000_003 % CLASSES) as i32;
    let numbers = (count * step..count * (step + 1)).map(|index| number(index + 12_345));
    let data = TensorData::new(numbers.collect(), shape);
    mesh.split(Tensor::from_data(data, &mesh.device().autodiff()))
}

#[derive(Module, Debug)]
struct Encoder {
    embedding: Embedding,
    encoder: TransformerEncoder,
    head: Linear,
}

impl Classifier for Encoder {
    fn new(device: &Device) -> Self {
        let encoder = TransformerEncoderConfig::new(256, 1024, 4, 6).with_dropout(0.0);
        Self {
            embedding: EmbeddingConfig::new(CLASSES, 256).init(device),
            encoder: encoder.with_layer_norm_eps(1e-5).init(device),
            head: LinearConfig::new(256, CLASSES).init(device),
        }
    }

    fn classify(&self, step: usize, mesh: &Mesh) -> (Tensor<2>, Tensor<1, Int>) {
        let ids = numbers([6, 128], step, mesh);
        let input = TransformerEncoderInput::new(self.embedding.forward(ids.clone()));
        let logits = self.head.forward(self.encoder.forward(input).flatten(0, 1));
        (logits, ids.flatten::<1>(0, 1) / 8)
    }
}

/// ResNet-18.
#[derive(Module, Debug)]
struct ResNet {
    stem: Normed,
    blocks: Vec<Block>,
    head: Linear,
}

#[derive(Module, Debug)]
struct Block {
    first: Normed,
    second: Normed,
    shortcut: Option<Normed>,
}

#[derive(Module, Debug)]
struct Normed {
    conv: Conv2d,
    norm: BatchNorm,
}

impl Normed {
    fn new(channels: [usize; 2], kernel: usize, stride: usize, device: &Device) -> Self {
        let conv = Conv2dConfig::new(channels, [kernel; 2]).with_stride([stride; 2]);
        let conv = conv.with_padding(padding(kernel / 2)).with_bias(false);
        Self {
            conv: conv.init(device),
            norm: BatchNormConfig::new(channels[1]).init(device),
        }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        self.norm.forward(self.conv.forward(x))
    }
}

fn padding(width: usize) -> PaddingConfig2d {
    PaddingConfig2d::Explicit(width, width, width, width)
}

impl Classifier for ResNet {
    fn new(device: &Device) -> Self {
        let block = |&[from, to]: &[usize; 2]| Block {
            first: Normed::new([from, to], 3, to / from, device),
            second: Normed::new([to, to], 3, 1, device),
            shortcut: (from != to).then(|| Normed::new([from, to], 1, 2, device)),
        };
        let widths = [64, 64, 64, 128, 128, 256, 256, 512, 512];
        Self {
            stem: Normed::new([3, 64], 7, 2, device),
            blocks: widths.array_windows().map(block).collect(),
            head: LinearConfig::new(512, CLASSES).init(device),
        }
    }

    fn classify(&self, step: usize, mesh: &Mesh) -> (Tensor<2>, Tensor<1, Int>) {
        let images = numbers([12, 3, 96, 96], step, mesh).float() / 500.0 - 1.0;
        let pool = MaxPool2dConfig::new([3, 3])
            .with_strides([2, 2])
            .with_padding(padding(1));
        let mut x = pool.init().forward(relu(self.stem.forward(images)));
        for block in &self.blocks {
            let residual = block.second.forward(relu(block.first.forward(x.clone())));
            if let Some(shortcut) = &block.shortcut {
                x = shortcut.forward(x);
            }
            x = relu(x + residual);
        }
        let features = x.flatten::<3>(2, 3).mean_dim(2).flatten(1, 2);
        (self.head.forward(features), numbers([12], step, mesh) / 100)
    }
}
