//! A [`Kernel`] as a custom op of Burn's IR.

use burn_ir::{
    CustomOpIr,
    ScalarIr::{self, Bool, Float, UInt},
    TensorId, TensorIr,
};

use crate::{AdamWStep, Causal, Gradient, Kernel, Noise};

impl Kernel {
    /// The ids of all the custom ops that [`Kernel::to_ir`] makes.
    pub const IDS: &[&str] = &[
        "AdamW",
        "SumSquares",
        "Perturb",
        "AddNoise",
        "RmsNorm",
        "RmsNormBackward",
        "Rotary",
        "SwiGlu",
        "SwiGluBackward",
        "CausalAttention",
        "CausalAttentionBackward",
        "CrossEntropy",
        "CrossEntropyBackward",
    ];

    /// Describes the call, taking an id for each output from `new_id`.
    pub fn to_ir(&self, inputs: &[TensorIr], mut new_id: impl FnMut() -> TensorId) -> CustomOpIr {
        let described = inputs.iter().map(|ir| (ir.shape.clone(), ir.dtype));
        let outputs = self.outputs(&described.collect::<Vec<_>>()).into_iter();
        let outputs = outputs.map(|(shape, dtype)| TensorIr::uninit(new_id(), shape, dtype));
        let (id, scalars) = self.encode();
        CustomOpIr::with_scalars(id, inputs, &outputs.collect::<Vec<_>>(), scalars)
    }

    /// The id and the scalars of the custom op.
    pub fn encode(&self) -> (&'static str, Vec<ScalarIr>) {
        let count = |value: usize| UInt(value as u64);
        let causal = |causal: Causal| vec![Float(causal.scale), count(causal.offset)];
        match *self {
            Self::AdamW(step) => {
                let rates = [step.lr, step.beta_1, step.beta_2];
                let floats = [rates, [step.epsilon, step.weight_decay, step.grad_scale]];
                let floats = floats.into_iter().flatten().map(Float);
                ("AdamW", floats.chain([UInt(step.time)]).collect())
            }
            Self::SumSquares => ("SumSquares", Vec::new()),
            Self::Perturb { scale, floor } => (
                "Perturb",
                [scale].into_iter().chain(floor).map(Float).collect(),
            ),
            Self::AddNoise(noise) => {
                let mut scalars = vec![UInt(noise.key), Float(noise.scale), Float(noise.shrink)];
                scalars.extend([noise.run, noise.stride, noise.start].map(count));
                ("AddNoise", scalars)
            }
            Self::RmsNorm { epsilon } => ("RmsNorm", vec![Float(epsilon)]),
            Self::RmsNormBackward { epsilon } => ("RmsNormBackward", vec![Float(epsilon)]),
            Self::Rotary { inverse } => ("Rotary", vec![Bool(inverse)]),
            Self::SwiGlu => ("SwiGlu", Vec::new()),
            Self::SwiGluBackward => ("SwiGluBackward", Vec::new()),
            Self::Attention(options) => ("CausalAttention", causal(options)),
            Self::AttentionBackward(options) => ("CausalAttentionBackward", causal(options)),
            Self::CrossEntropy { first_class } => ("CrossEntropy", vec![count(first_class)]),
            Self::CrossEntropyBackward {
                first_class,
                wanted,
            } => (
                "CrossEntropyBackward",
                vec![count(first_class), Bool(wanted.hidden), Bool(wanted.weight)],
            ),
        }
    }

    /// The call that `op` describes, if it is one of ours.
    pub fn from_ir(op: &CustomOpIr) -> Option<Self> {
        let float = |index: usize| match op.scalars.get(index)? {
            Float(value) => Some(*value),
            _ => None,
        };
        let uint = |index: usize| match op.scalars.get(index)? {
            UInt(value) => Some(*value),
            _ => None,
        };
        let count = |index| uint(index).map(|value| value as usize);
        let flag = |index: usize| matches!(op.scalars.get(index), Some(Bool(true)));
        let causal = || {
            Some(Causal {
                scale: float(0)?,
                offset: count(1)?,
            })
        };

        Some(match op.id.as_str() {
            "AdamW" => Self::AdamW(AdamWStep {
                lr: float(0)?,
                beta_1: float(1)?,
                beta_2: float(2)?,
                epsilon: float(3)?,
                weight_decay: float(4)?,
                grad_scale: float(5)?,
                time: uint(6)?,
            }),
            "SumSquares" => Self::SumSquares,
            "Perturb" => Self::Perturb {
                scale: float(0)?,
                floor: float(1),
            },
            "AddNoise" => Self::AddNoise(Noise {
                key: uint(0)?,
                scale: float(1)?,
                shrink: float(2)?,
                run: count(3)?,
                stride: count(4)?,
                start: count(5)?,
            }),
            "RmsNorm" => Self::RmsNorm { epsilon: float(0)? },
            "RmsNormBackward" => Self::RmsNormBackward { epsilon: float(0)? },
            "Rotary" => Self::Rotary { inverse: flag(0) },
            "SwiGlu" => Self::SwiGlu,
            "SwiGluBackward" => Self::SwiGluBackward,
            "CausalAttention" => Self::Attention(causal()?),
            "CausalAttentionBackward" => Self::AttentionBackward(causal()?),
            "CrossEntropy" => Self::CrossEntropy {
                first_class: count(0)?,
            },
            "CrossEntropyBackward" => Self::CrossEntropyBackward {
                first_class: count(0)?,
                wanted: Gradient {
                    hidden: flag(1),
                    weight: flag(2),
                },
            },
            _ => return None,
        })
    }
}
