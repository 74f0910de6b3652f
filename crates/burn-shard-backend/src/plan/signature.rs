//! All that the planner may know of an op. Ops with one signature share one program.

use burn_backend::{DType, Shape, Slice};
use burn_ir::{BaseOperationIr, FloatOperationIr, ModuleOperationIr, OperationIr};
use burn_shard_kernels::Kernel;

use crate::{layout::Placement, rules::BoundRule, wide::is_half};

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Signature {
    pub call: BoundRule,
    pub kind: OpKind,
    pub inputs: Vec<Input>,
    pub outputs: Vec<Output>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Input {
    pub shape: Shape,
    pub dtype: DType,
    /// The dtype that the op takes it for, which may be [narrower](crate::wide).
    pub declared: DType,
    pub placement: Placement,
    /// The ops in its recipe, if it is deferred.
    pub steps: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Output {
    pub shape: Shape,
    pub dtype: DType,
}

/// The ops for which the planner has more ways than their rules say.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) enum OpKind {
    CastToF32,
    /// A matrix product in half precision, whose result the members could give in `f32`.
    WideProduct,
    Embedding,
    EmbeddingGradient,
    Kernel {
        uses_indices: bool,
    },
    Cat {
        dim: usize,
    },
    Slice(Vec<Slice>),
    SliceAssign(Vec<Slice>),
    Other,
}

impl Signature {
    /// `can_widen` says whether the members have such a [product](OpKind::WideProduct) of a dtype.
    pub fn new(
        op: &OperationIr,
        kernel: Option<&Kernel>,
        call: BoundRule,
        inputs: Vec<Input>,
        can_widen: impl Fn(DType) -> bool,
    ) -> Self {
        let outputs = op.outputs().map(|ir| Output {
            shape: ir.shape.clone(),
            dtype: ir.dtype,
        });
        Self {
            call,
            kind: match kernel.map(Kernel::uses_indices) {
                Some(uses_indices) => OpKind::Kernel { uses_indices },
                None => OpKind::of(op, can_widen),
            },
            inputs,
            outputs: outputs.collect(),
        }
    }
}

impl OpKind {
    fn of(op: &OperationIr, can_widen: impl Fn(DType) -> bool) -> Self {
        use OperationIr::{BaseBool, BaseFloat, BaseInt, Float, Module};
        match op {
            BaseFloat(BaseOperationIr::Cast(cast)) if cast.out.dtype == DType::F32 => {
                Self::CastToF32
            }
            BaseFloat(op) | BaseInt(op) | BaseBool(op) => match op {
                BaseOperationIr::Cat(cat) => Self::Cat { dim: cat.dim },
                BaseOperationIr::Slice(slice) => Self::Slice(slice.ranges.clone()),
                BaseOperationIr::SliceAssign(assign) => Self::SliceAssign(assign.ranges.clone()),
                _ => Self::Other,
            },
            Float(dtype, FloatOperationIr::Matmul(_)) if is_half(*dtype) && can_widen(*dtype) => {
                Self::WideProduct
            }
            Module(ModuleOperationIr::Embedding(_)) => Self::Embedding,
            Module(ModuleOperationIr::EmbeddingBackward(_)) => Self::EmbeddingGradient,
            _ => Self::Other,
        }
    }
}
