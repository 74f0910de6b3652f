//! Every layer and loss of `burn::nn`, in `bf16` and in `f16`, against the same mesh in `f32`.

use std::cell::{Cell, RefCell};

use burn::{
    module::{ModuleVisitor, Param},
    nn::{
        activation::*, attention::*, conv::*, interpolate::*, loss::*, pool::*, transformer::*, *,
    },
    prelude::*,
    tensor::{
        FloatDType::{self, BF16, F16, F32},
        Gradients,
        activation::{log_softmax, sigmoid},
    },
};
use burn_shard::Mesh;

use crate::support::*;

type ReadGradient = Box<dyn Fn(&Gradients) -> Option<Tensor<1>>>;

/// Makes a case's inputs and layers, and remembers whatever gets a gradient.
struct Bench {
    mesh: Mesh,
    device: Device,
    seed: Cell<usize>,
    leaves: RefCell<Vec<ReadGradient>>,
}

impl ModuleVisitor for &Bench {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.watch(param.val());
    }
}

impl Bench {
    fn watch<const D: usize>(&self, leaf: Tensor<D>) {
        let read = move |grads: &Gradients| Some(leaf.grad(grads)?.reshape([-1]));
        self.leaves.borrow_mut().push(Box::new(read));
    }

    fn put<M: Module>(&self, module: M) -> M {
        let module = self.mesh.shard(seeded(module)).unwrap();
        module.visit(&mut &*self);
        module
    }

    fn target<const D: usize>(&self, shape: [usize; D]) -> Tensor<D> {
        let seed = self.seed.replace(self.seed.get() + 1);
        let values = (noise(shape, seed, &plain()) * 3.0).cast(BF16).cast(F32);
        self.mesh
            .split(Tensor::from_data(values.into_data(), &self.device))
    }

    /// The result of a product, as a layer's input usually is. It is exact, so no kink is crossed.
    fn x<const D: usize>(&self, shape: [usize; D]) -> Tensor<D> {
        let leaf = self.target(shape).require_grad();
        self.watch(leaf.clone());
        let identity = Tensor::<2>::eye(shape[D - 1], &plain()).into_data();
        let identity = Tensor::<2>::from_data(identity, &self.device);
        leaf.reshape([-1, shape[D - 1] as i32])
            .matmul(identity)
            .reshape(shape)
    }

    fn rows(&self) -> Tensor<2> {
        self.x([5, 8])
    }

    fn tokens(&self) -> Tensor<3> {
        self.x([5, 4, 8])
    }

    fn images(&self) -> Tensor<4> {
        self.x([5, 4, 6, 6])
    }

    fn volumes(&self) -> Tensor<5> {
        self.x([5, 4, 3, 4, 4])
    }

    fn ids<const D: usize>(&self, shape: [usize; D], bound: usize) -> Tensor<D, Int> {
        self.mesh.split(indices(shape, bound, 7, &self.device))
    }

    fn signs<const D: usize>(&self, shape: [usize; D]) -> Tensor<D, Int> {
        self.ids(shape, 2) * 2 - 1
    }

    fn lengths(&self, len: i32) -> Tensor<1, Int> {
        Tensor::full([5], len, &self.device)
    }
}

/// Returns the case's output, and all its gradients joined.
fn run(case: fn(&Bench, &Device) -> Tensor<1>, dtype: FloatDType) -> [Vec<f32>; 2] {
    let mesh = Mesh::cpu(3).unwrap().with_autocast(dtype).unwrap();
    let bench = Bench {
        device: mesh.device().autodiff(),
        mesh,
        seed: Cell::new(0),
        leaves: RefCell::default(),
    };
    bench.device.seed(1);
    let output = case(&bench, &bench.device);
    // Gradients of this size are all 0 in `f16`.
    let loss = (output.clone() * noise(output.dims(), 99, &bench.device)).sum() * 1e-9;
    let grads = loss.backward();
    let leaves = bench.leaves.borrow();
    let grads = leaves.iter().filter_map(|read| read(&grads));
    let grads = grads.flat_map(|grad| floats(&grad.into_data()));
    [floats(&output.into_data()), grads.collect()]
}

/// Declares a test of cases, each of which is named by the layers that it covers.
macro_rules! layers {
    ($test:ident, |$t:ident, $d:ident| { $($name:literal => $output:expr,)+ }) => {
        #[test]
        #[allow(unused_variables, reason = "few cases need the device")]
        fn $test() {
            check(&[$(($name, |$t, $d| $output.reshape([-1]))),+]);
        }
    };
}

type Case = (&'static str, fn(&Bench, &Device) -> Tensor<1>);

fn check(cases: &[Case]) {
    let mut failures = Vec::new();
    for (name, case) in cases {
        let want = run(*case, F32);
        // About eight and sixteen times the rounding error of one number.
        for (dtype, tolerance) in [(BF16, 0.03), (F16, 0.008)] {
            let got = run(*case, dtype);
            let errors = [0, 1].map(|index| relative_error(&got[index], &want[index]));
            if !errors.iter().all(|error| *error < tolerance) {
                failures.push(format!("{name} in {dtype:?}: {errors:?}"));
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

layers!(dense_layers, |t, d| {
    "Linear" => t.put(LinearConfig::new(8, 7).init(d)).forward(t.tokens()),
    "Embedding" => t.put(EmbeddingConfig::new(11, 8).init(d)).forward(t.ids([5, 4], 11)) * t.tokens(),
    "SwiGlu" => t.put(SwiGluConfig::new(8, 7).init(d)).forward(t.tokens()),
    "RotaryEncoding" => t.put(RotaryEncodingConfig::new(600, 8).init(d)).apply(t.tokens(), 590),
    "PositionalEncoding" => t.put(PositionalEncodingConfig::new(8).init(d)).forward(t.tokens()),
    "Identity" => Identity::new().forward(t.rows()),
    "Dropout" => DropoutConfig::new(0.3).init().forward(t.tokens()),
    "GaussianNoise" => GaussianNoiseConfig::new(0.3).init().forward(t.tokens()),
    "CosineSimilarity" => CosineSimilarityConfig::new().init().forward(t.rows(), t.rows()),
    "PairwiseDistance" => PairwiseDistanceConfig::new().init().forward(t.rows(), t.rows()),
});

layers!(convolutions_and_pools, |t, d| {
    "Conv1d" => t.put(Conv1dConfig::new(4, 7, 3).init(d)).forward(t.tokens()),
    "Conv2d" => t.put(Conv2dConfig::new([4, 7], [3, 3]).init(d)).forward(t.images()),
    "Conv2d in groups" => t.put(Conv2dConfig::new([4, 4], [3, 3]).with_groups(4).init(d)).forward(t.images()),
    "Conv3d" => t.put(Conv3dConfig::new([4, 2], [2, 2, 2]).init(d)).forward(t.volumes()),
    "ConvTranspose1d" => t.put(ConvTranspose1dConfig::new([4, 7], 3).init(d)).forward(t.tokens()),
    "ConvTranspose2d" => t.put(ConvTranspose2dConfig::new([4, 2], [2, 2]).init(d)).forward(t.images()),
    "ConvTranspose3d" => t.put(ConvTranspose3dConfig::new([4, 2], [2, 2, 2]).init(d)).forward(t.volumes()),
    "DeformConv2d" => t.put(DeformConv2dConfig::new([4, 2], [2, 2]).init(d)).forward(t.images(), t.x([5, 8, 5, 5]), None),
    "AvgPool1d" => AvgPool1dConfig::new(2).init().forward(t.tokens()),
    "AvgPool2d" => AvgPool2dConfig::new([2, 2]).init().forward(t.images()),
    "MaxPool1d" => MaxPool1dConfig::new(2).init().forward(t.tokens()),
    "MaxPool2d" => MaxPool2dConfig::new([2, 2]).init().forward(t.images()),
    "AdaptiveAvgPool1d" => AdaptiveAvgPool1dConfig::new(3).init().forward(t.tokens()),
    "AdaptiveAvgPool2d" => AdaptiveAvgPool2dConfig::new([2, 4]).init().forward(t.images()),
    "AdaptiveAvgPool3d" => AdaptiveAvgPool3dConfig::new([2, 2, 3]).init().forward(t.volumes()),
    "Interpolate1d" => Interpolate1dConfig::new().with_output_size(Some(11)).init().forward(t.tokens()),
    "Interpolate2d" => Interpolate2dConfig::new().with_output_size(Some([7, 9])).init().forward(t.images()),
    "Unfold4d" => Unfold4dConfig::new([2, 2]).init().forward(t.images()),
    "Fold4d" => Fold4dConfig::new([3, 5], [2, 2]).init().forward(t.tokens()),
    "PixelShuffle" => PixelShuffleConfig::new(2).init().forward(t.images()),
    "PixelUnshuffle" => PixelUnshuffleConfig::new(2).init().forward(t.images()),
});

layers!(norms, |t, d| {
    "BatchNorm" => t.put(BatchNormConfig::new(4).init(d)).forward(t.images()),
    "BatchNorm from its statistics" => {
        let norm = t.put(BatchNormConfig::new(4).init(d));
        let trained = norm.forward(t.images());
        trained + Tensor::from_inner(norm.valid().forward(t.images().inner()))
    },
    "LayerNorm" => t.put(LayerNormConfig::new(8).init(d)).forward(t.tokens()),
    "LayerNorm of large values" => t.put(LayerNormConfig::new(8).init(d)).forward(t.tokens() * 1024.0),
    "RmsNorm" => t.put(RmsNormConfig::new(8).init(d)).forward(t.tokens()),
    "GroupNorm" => t.put(GroupNormConfig::new(2, 4).init(d)).forward(t.images()),
    "InstanceNorm" => t.put(InstanceNormConfig::new(4).init(d)).forward(t.images()),
    "LocalResponseNorm" => LocalResponseNormConfig::new(3).init().forward(t.images()),
    "Normalization" => t.put(norm::NormalizationConfig::from(LayerNormConfig::new(8)).init(d)).forward(t.tokens()),
});

layers!(recurrent_layers, |t, d| {
    "Rnn" => t.put(RnnConfig::new(8, 7, true).init(d)).forward(t.tokens(), None).0,
    "BiRnn" => t.put(BiRnnConfig::new(8, 7, true).init(d)).forward(t.tokens(), None).0,
    "Lstm, GateController" => t.put(LstmConfig::new(8, 7, true).init(d)).forward(t.tokens(), None).0,
    "BiLstm" => t.put(BiLstmConfig::new(8, 7, true).init(d)).forward(t.tokens(), None).0,
    "Gru" => t.put(GruConfig::new(8, 7, true).init(d)).forward(t.tokens(), None),
    "BiGru" => t.put(BiGruConfig::new(8, 7, true).init(d)).forward(t.tokens(), None).0,
});

layers!(transformers, |t, d| {
    "MultiHeadAttention with rows that are all padding" => {
        let layer = MultiHeadAttentionConfig::new(8, 2).with_min_float(f32::MIN.into());
        let padding = t.ids([5, 1], 2).expand([5, 4]).equal_elem(0);
        t.put(layer.init(d)).forward(MhaInput::self_attn(t.tokens()).mask_pad(padding)).context
    },
    "CrossAttention" => t.put(CrossAttentionConfig::new(8, 8, 2, 1, 4).init(d)).forward(t.tokens(), t.x([5, 3, 8]), None),
    "PositionWiseFeedForward" => t.put(PositionWiseFeedForwardConfig::new(8, 13).init(d)).forward(t.tokens()),
    "TransformerEncoder and its layer" => {
        let input = TransformerEncoderInput::new(t.tokens()).mask_attn(generate_autoregressive_mask(5, 4, d));
        t.put(TransformerEncoderConfig::new(8, 13, 2, 1).init(d)).forward(input)
    },
    "TransformerDecoder and its layer" => {
        let input = TransformerDecoderInput::new(t.tokens(), t.x([5, 3, 8]));
        t.put(TransformerDecoderConfig::new(8, 13, 2, 1).with_norm_first(true).init(d)).forward(input)
    },
});

layers!(activations, |t, d| {
    "Activation" => t.put(ActivationConfig::Gelu.init(d)).forward(t.rows()),
    "Celu" => CeluConfig::new().init().forward(t.rows()),
    "Elu" => EluConfig::new().init().forward(t.rows()),
    "Gelu" => Gelu::new().forward(t.rows()) + Gelu::new_approximate().forward(t.rows()),
    "GLU" => GLU::new(1).forward(t.rows()),
    "HardShrink" => HardShrinkConfig::new().init().forward(t.rows()),
    "HardSigmoid" => HardSigmoidConfig::new().init().forward(t.rows()),
    "HardSwish" => HardSwish::new().forward(t.rows()),
    "Hardtanh" => HardtanhConfig::new().init().forward(t.rows()),
    "LeakyRelu" => LeakyReluConfig::new().init().forward(t.rows()),
    "LogSigmoid" => LogSigmoid::new().forward(t.rows()),
    "Mish" => Mish::new().forward(t.rows()),
    "PRelu" => t.put(PReluConfig::new().init(d)).forward(t.rows()),
    "Relu" => Relu::new().forward(t.rows()),
    "Relu6" => Relu6::new().forward(t.rows()),
    "RRelu" => RReluConfig::new().init().forward(t.rows()),
    "Selu" => Selu::new().forward(t.rows()),
    "Shrink" => ShrinkConfig::new().init().forward(t.rows()),
    "Sigmoid" => Sigmoid::new().forward(t.rows()),
    "SiLU" => SiLU::new().forward(t.rows()),
    "Softplus" => SoftplusConfig::new().init().forward(t.rows()),
    "SoftShrink" => SoftShrinkConfig::new().init().forward(t.rows()),
    "Softsign" => Softsign::new().forward(t.rows()),
    "Tanh" => Tanh::new().forward(t.rows()),
    "Tanhshrink" => Tanhshrink::new().forward(t.rows()),
    "Threshold" => ThresholdConfig::new(0.5, 2.0).init().forward(t.rows()),
    "ThresholdedRelu" => ThresholdedReluConfig::new().init().forward(t.rows()),
});

layers!(losses, |t, d| {
    "BinaryCrossEntropyLoss" => BinaryCrossEntropyLossConfig::new().init(d).forward(sigmoid(t.rows() * 2.0), t.ids([5, 8], 2)),
    "CosineEmbeddingLoss" => CosineEmbeddingLoss::new().forward(t.rows(), t.rows(), t.signs([5])),
    "CrossEntropyLoss" => CrossEntropyLossConfig::new().init(d).forward(t.rows(), t.ids([5], 8)),
    "CrossEntropyLoss with smoothing" => CrossEntropyLossConfig::new().with_smoothing(Some(0.1)).init(d).forward(t.rows(), t.ids([5], 8)),
    "CTCLoss" => CTCLossConfig::new().init().forward(log_softmax(t.x([6, 5, 8]), 2), t.ids([5, 2], 7) + 1, t.lengths(6), t.lengths(2)),
    "GaussianNLLLoss" => GaussianNLLLossConfig::new().init().forward(t.rows(), t.target([5, 8]), t.rows().exp(), Reduction::Mean),
    "HingeEmbeddingLoss" => HingeEmbeddingLossConfig::new().init().forward(t.rows(), t.signs([5, 8]).float(), Reduction::Mean),
    "HuberLoss" => HuberLossConfig::new(1.0).init().forward(t.rows(), t.target([5, 8]), Reduction::Mean),
    "KLDivLoss" => KLDivLossConfig::new().init().forward(log_softmax(t.rows(), 1), sigmoid(t.target([5, 8])), Reduction::Mean),
    "LpLoss" => LpLossConfig::new(3.0).init().forward(t.rows(), t.target([5, 8]), Reduction::Mean),
    "MarginRankingLoss" => MarginRankingLossConfig::new().init().forward(t.rows(), t.rows(), t.signs([5, 8]).float(), Reduction::Mean),
    "MseLoss" => MseLoss::new().forward(t.rows(), t.target([5, 8]), Reduction::Mean),
    "MultiMarginLoss" => MultiMarginLossConfig::new().init().forward(t.rows(), t.ids([5], 8), Reduction::Mean),
    "PoissonNllLoss" => PoissonNllLossConfig::new().init().forward(t.rows(), t.ids([5, 8], 4).float(), Reduction::Mean),
    "RNNTLoss" => RNNTLossConfig::new().init().forward(t.x([5, 3, 3, 8]), t.ids([5, 2], 7) + 1, t.lengths(3), t.lengths(2)),
    "SmoothL1Loss" => SmoothL1LossConfig::new().init().forward(t.rows(), t.target([5, 8])),
    "SoftMarginLoss" => SoftMarginLoss::new().forward(t.rows(), t.signs([5, 8]).float(), Reduction::Mean),
    "TripletMarginLoss" => TripletMarginLossConfig::new().init().forward(t.rows(), t.rows(), t.rows(), Reduction::Mean),
});
