//! A [`Kernel`] as a custom op of Burn's IR.

use burn_ir::{
    CustomOpIr,
    ScalarIr::{self, Bool, Float, UInt},
    TensorId, TensorIr,
};

use crate::{AdamWStep, Causal, Gradient, Kernel, KernelKind, Nf4Product, Noise};

impl Kernel {
    /// Describes the call, taking an id for each output from `new_id`.
    pub fn to_ir(&self, inputs: &[TensorIr], mut new_id: impl FnMut() -> TensorId) -> CustomOpIr {
        let described = inputs.iter().map(|ir| (ir.shape.clone(), ir.dtype));
        let outputs = self.outputs(&described.collect::<Vec<_>>()).into_iter();
        let outputs = outputs.map(|(shape, dtype)| TensorIr::uninit(new_id(), shape, dtype));
        let id = KernelKind::from(self).name();
        CustomOpIr::with_scalars(id, inputs, &outputs.collect::<Vec<_>>(), self.scalars())
    }

    /// The options, as the scalars of the custom op.
    pub fn scalars(&self) -> Vec<ScalarIr> {
        let count = |value: usize| UInt(value as u64);
        match *self {
            Self::AdamW(step) => vec![
                Float(step.lr),
                Float(step.beta_1),
                Float(step.beta_2),
                Float(step.epsilon),
                Float(step.weight_decay),
                Float(step.grad_scale),
                UInt(step.time),
            ],
            Self::SumSquares | Self::AddProduct | Self::SwiGlu | Self::SwiGluBackward => Vec::new(),
            Self::Perturb { scale, floor } => [scale].into_iter().chain(floor).map(Float).collect(),
            Self::AddNoise(noise) => vec![
                UInt(noise.key),
                Float(noise.scale),
                Float(noise.shrink),
                count(noise.run),
                count(noise.stride),
                count(noise.start),
            ],
            Self::RmsNorm { epsilon } => vec![Float(epsilon)],
            Self::RmsNormBackward { epsilon, frozen } => vec![Float(epsilon), Bool(frozen)],
            Self::Rotary { inverse } => vec![Bool(inverse)],
            Self::Nf4Product(Nf4Product { shape, transposed }) => {
                vec![count(shape[0]), count(shape[1]), Bool(transposed)]
            }
            Self::Attention(causal) | Self::AttentionBackward(causal) => {
                let mut scalars = vec![Float(causal.scale), count(causal.offset)];
                scalars.extend(causal.reach.map(count));
                scalars
            }
            Self::CrossEntropy { first_class } => vec![count(first_class)],
            Self::CrossEntropyBackward {
                first_class,
                wanted,
            } => vec![count(first_class), Bool(wanted.hidden), Bool(wanted.weight)],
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
                reach: count(2),
            })
        };

        Some(match op.id.parse().ok()? {
            KernelKind::AdamW => Self::AdamW(AdamWStep {
                lr: float(0)?,
                beta_1: float(1)?,
                beta_2: float(2)?,
                epsilon: float(3)?,
                weight_decay: float(4)?,
                grad_scale: float(5)?,
                time: uint(6)?,
            }),
            KernelKind::SumSquares => Self::SumSquares,
            KernelKind::Perturb => Self::Perturb {
                scale: float(0)?,
                floor: float(1),
            },
            KernelKind::AddNoise => Self::AddNoise(Noise {
                key: uint(0)?,
                scale: float(1)?,
                shrink: float(2)?,
                run: count(3)?,
                stride: count(4)?,
                start: count(5)?,
            }),
            KernelKind::RmsNorm => Self::RmsNorm { epsilon: float(0)? },
            KernelKind::RmsNormBackward => Self::RmsNormBackward {
                epsilon: float(0)?,
                frozen: flag(1),
            },
            KernelKind::AddProduct => Self::AddProduct,
            KernelKind::Rotary => Self::Rotary { inverse: flag(0) },
            KernelKind::Nf4Product => Self::Nf4Product(Nf4Product {
                shape: [count(0)?, count(1)?],
                transposed: flag(2),
            }),
            KernelKind::SwiGlu => Self::SwiGlu,
            KernelKind::SwiGluBackward => Self::SwiGluBackward,
            KernelKind::Attention => Self::Attention(causal()?),
            KernelKind::AttentionBackward => Self::AttentionBackward(causal()?),
            KernelKind::CrossEntropy => Self::CrossEntropy {
                first_class: count(0)?,
            },
            KernelKind::CrossEntropyBackward => Self::CrossEntropyBackward {
                first_class: count(0)?,
                wanted: Gradient {
                    hidden: flag(1),
                    weight: flag(2),
                },
            },
        })
    }
}
