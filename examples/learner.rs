//! A convolutional classifier, trained on three members by Burn's own `Learner`, data loader and
//! optimizer. Only the lines with `mesh` in them know of sharding.

use burn::{
    data::{
        dataloader::{DataLoaderBuilder, batcher::Batcher},
        dataset::InMemDataset,
    },
    nn::{
        BatchNorm, BatchNormConfig, Linear, LinearConfig,
        conv::{Conv2d, Conv2dConfig},
        loss::CrossEntropyLossConfig,
    },
    optim::AdamConfig,
    prelude::*,
    tensor::{Distribution, activation::relu},
    train::{
        ClassificationOutput, InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep,
        metric::{AccuracyMetric, LossMetric},
    },
};
use burn_shard::Mesh;

const SIDE: usize = 8;

type Images = (Tensor<4>, Tensor<1, Int>);

#[derive(Module, Debug)]
struct Classifier {
    conv: Conv2d,
    norm: BatchNorm,
    output: Linear,
}

impl Classifier {
    fn new(device: &Device) -> Self {
        Self {
            conv: Conv2dConfig::new([1, 8], [3, 3]).init(device),
            norm: BatchNormConfig::new(8).init(device),
            output: LinearConfig::new(8, 3).init(device),
        }
    }
}

impl InferenceStep for Classifier {
    type Input = Images;
    type Output = ClassificationOutput;

    fn step(&self, (images, classes): Images) -> ClassificationOutput {
        let features = relu(self.norm.forward(self.conv.forward(images)));
        let logits = self
            .output
            .forward(features.mean_dims(&[2, 3]).flatten(1, 3));
        let loss = CrossEntropyLossConfig::new().init(&logits.device());
        ClassificationOutput::new(
            loss.forward(logits.clone(), classes.clone()),
            logits,
            classes,
        )
    }
}

impl TrainStep for Classifier {
    type Input = Images;
    type Output = ClassificationOutput;

    fn step(&self, batch: Images) -> TrainOutput<ClassificationOutput> {
        let output = InferenceStep::step(self, batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

/// Draws noisy stripes, which run across, down or diagonally.
struct Stripes(Mesh);

impl Batcher<usize, Images> for Stripes {
    fn batch(&self, items: Vec<usize>, device: &Device) -> Images {
        let pixel = |item: usize, at: usize| {
            let (row, column) = (at / SIDE, at % SIDE);
            (([row, column, row + column][item % 3] + item / 3) % 4 / 2) as f32
        };
        let pixels = items
            .iter()
            .flat_map(|item| (0..SIDE * SIDE).map(|at| pixel(*item, at)));
        let images = Tensor::from_data(
            TensorData::new(pixels.collect(), [items.len(), 1, SIDE, SIDE]),
            device,
        );
        let noise = images.random_like(Distribution::Normal(0.0, 0.2));
        let classes = TensorData::new(
            items.iter().map(|item| (item % 3) as i32).collect(),
            [items.len()],
        );
        let Self(mesh) = self;
        mesh.split((images + noise, Tensor::from_data(classes, device)))
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mesh = Mesh::cpu(3)?;
    mesh.device().seed(0);
    let model = mesh.shard(Classifier::new(&mesh.device().autodiff()))?;
    let loader = |items: usize| {
        let builder = DataLoaderBuilder::new(Stripes(mesh.clone()))
            .batch_size(20)
            .shuffle(0)
            .num_workers(2);
        builder.build(InMemDataset::new((0..items).collect()))
    };

    let run = tempfile::tempdir()?;
    let result = SupervisedTraining::new(run.path(), loader(400), loader(40))
        .metrics((AccuracyMetric::new(), LossMetric::new()))
        .with_application_logger(None)
        .num_epochs(3)
        .launch(Learner::new(model, AdamConfig::new().init(), 0.03));

    let ClassificationOutput {
        output, targets, ..
    } = InferenceStep::step(
        &result.model,
        Stripes(mesh.clone()).batch((0..100).collect(), &mesh.device()),
    );
    let right: i32 = output
        .argmax(1)
        .flatten(0, 1)
        .equal(targets)
        .int()
        .sum()
        .into_scalar();
    println!(
        "{right} of 100 new images are classified correctly\n{}",
        mesh.report()?
    );
    assert!(right >= 90);
    Ok(())
}
