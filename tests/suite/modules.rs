//! Burn's own modules, trained on a mesh and on a plain device.

use burn::{
    module::Lora,
    nn::{
        BatchNorm, BatchNormConfig, Embedding, EmbeddingConfig, Linear, LinearConfig, Lstm,
        LstmConfig, PaddingConfig2d,
        attention::generate_autoregressive_mask,
        conv::{Conv2d, Conv2dConfig},
        loss::CrossEntropyLossConfig,
        pool::{AdaptiveAvgPool2dConfig, MaxPool2dConfig},
        transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput},
    },
    optim::{GradientsParams, SgdConfig, momentum::MomentumConfig},
    prelude::*,
    tensor::activation::relu,
};
use burn_shard::{Batch, Mesh, download};

use crate::support::*;

const CLASSES: usize = 7;

trait Classifier: Module {
    type Input: Batch;
    fn new(device: &Device) -> Self;
    fn input(rows: usize, seed: usize, device: &Device) -> Self::Input;
    fn forward(&self, input: Self::Input) -> Tensor<2>;
}

#[derive(Module, Debug)]
struct Cnn {
    first: Conv2d,
    norm: BatchNorm,
    second: Conv2d,
    output: Linear,
}

impl Classifier for Cnn {
    type Input = Tensor<4>;

    fn new(device: &Device) -> Self {
        let conv =
            |channels| Conv2dConfig::new(channels, [3, 3]).with_padding(PaddingConfig2d::Same);
        Self {
            first: conv([3, 5]).with_bias(false).init(device),
            norm: BatchNormConfig::new(5).init(device),
            second: conv([5, 11]).init(device),
            output: LinearConfig::new(11 * 4, CLASSES).init(device),
        }
    }

    fn input(rows: usize, seed: usize, device: &Device) -> Tensor<4> {
        noise([rows, 3, 8, 6], seed, device)
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<2> {
        let x = relu(self.norm.forward(self.first.forward(x)));
        let x = self
            .second
            .forward(MaxPool2dConfig::new([2, 2]).init().forward(x));
        let x = AdaptiveAvgPool2dConfig::new([2, 2])
            .init()
            .forward(x.tanh());
        self.output.forward(x.flatten(1, 3))
    }
}

#[derive(Module, Debug)]
struct Encoder {
    embedding: Embedding,
    encoder: TransformerEncoder,
    output: Linear,
}

impl Classifier for Encoder {
    type Input = Tensor<2, Int>;

    fn new(device: &Device) -> Self {
        Self {
            embedding: EmbeddingConfig::new(17, 10).init(device),
            encoder: TransformerEncoderConfig::new(10, 13, 2, 2)
                .with_dropout(0.0)
                .init(device),
            output: LinearConfig::new(10, CLASSES).init(device),
        }
    }

    fn input(rows: usize, seed: usize, device: &Device) -> Tensor<2, Int> {
        // Longer than the model is wide, so that `Linear` keeps three dimensions.
        indices([rows, 11], 17, seed, device)
    }

    fn forward(&self, ids: Tensor<2, Int>) -> Tensor<2> {
        let [rows, tokens] = ids.dims();
        let causal = generate_autoregressive_mask(rows, tokens, &ids.device());
        let padding = ids
            .clone()
            .equal_scalar(0)
            .slice_fill([0..rows, 0..1], false);
        let input = TransformerEncoderInput::new(self.embedding.forward(ids));
        let encoded = self
            .encoder
            .forward(input.mask_attn(causal).mask_pad(padding));
        self.output.forward(encoded.mean_dim(1).squeeze_dim(1))
    }
}

#[derive(Module, Debug)]
struct Recurrent {
    lstm: Lstm,
    output: Linear,
}

impl Classifier for Recurrent {
    type Input = Tensor<3>;

    fn new(device: &Device) -> Self {
        Self {
            lstm: LstmConfig::new(3, 11, true).init(device),
            output: LinearConfig::new(11, CLASSES).init(device),
        }
    }

    fn input(rows: usize, seed: usize, device: &Device) -> Tensor<3> {
        noise([rows, 4, 3], seed, device)
    }

    fn forward(&self, x: Tensor<3>) -> Tensor<2> {
        let (outputs, state) = self.lstm.forward(x, None);
        self.output
            .forward(outputs.sum_dim(1).squeeze_dim(1) + state.hidden)
    }
}

/// Three steps of Burn's SGD with momentum. Returns the weights, the running statistics, and the
/// output in inference mode.
fn train<M: Classifier>(
    mesh: Option<&Mesh>,
    device: &Device,
    rows: usize,
    prepare: fn(M) -> M,
) -> Named {
    let mut model = seeded(prepare(seeded(M::new(device))));
    if let Some(mesh) = mesh {
        model = mesh.shard(model).unwrap();
    }
    let batch = |seed, device: &Device| {
        let batch = (
            M::input(rows, seed, device),
            indices([rows], CLASSES, seed, device),
        );
        match mesh {
            Some(mesh) => mesh.split(batch),
            None => batch,
        }
    };
    let mut optimizer = SgdConfig::new()
        .with_momentum(Some(MomentumConfig::new()))
        .init();
    for step in 0..3 {
        let (input, targets) = batch(step, device);
        let loss = CrossEntropyLossConfig::new().init(device);
        let backward = loss.forward(model.forward(input), targets).backward();
        let grads = GradientsParams::from_grads(backward, &model);
        if let Some(mesh) = mesh {
            assert_none_whole(mesh, &model, Some(&grads));
        }
        model = optimizer.step(0.1, model, grads);
    }
    let model = model.valid();
    let output = model.forward(batch(9, &device.clone().without_autodiff()).0);
    if let Some(mesh) = mesh {
        assert_none_whole(mesh, &model, None);
    }
    let mut results = weights(&model);
    results.insert("output".into(), download(&output).unwrap());
    results
}

fn matches_a_plain_device<M: Classifier>(context: fn(Device) -> Device, prepare: fn(M) -> M) {
    // Uneven slices, fewer rows than members, and a batch of one.
    for (members, rows) in [(3, 7), (5, 3), (4, 1)] {
        let mesh = Mesh::cpu(members).unwrap();
        mesh.set_strict(true).unwrap();
        let got = train(
            Some(&mesh),
            &context(mesh.device().autodiff()),
            rows,
            prepare,
        );
        assert_all_close(&got, &train(None, &context(plain()), rows, prepare), 2e-5);
    }
}

#[test]
fn a_cnn_with_batch_norm() {
    matches_a_plain_device::<Cnn>(|device| device, |model| model);
}

#[test]
fn a_transformer_encoder() {
    matches_a_plain_device::<Encoder>(|device| device, |model| model);
}

#[test]
fn an_lstm() {
    matches_a_plain_device::<Recurrent>(|device| device, |model| model);
}

#[test]
fn gradient_checkpointing() {
    matches_a_plain_device::<Cnn>(Device::gradient_checkpointing, |model| model);
    matches_a_plain_device::<Encoder>(Device::gradient_checkpointing, |model| model);
}

#[test]
fn lora() {
    matches_a_plain_device::<Encoder>(|device| device, |model| model.apply_lora(Lora::new(2, 4.0)));
}
