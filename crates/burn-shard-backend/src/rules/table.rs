//! The rule of every op in Burn's IR. The matches are exhaustive, so a new op does not compile
//! until it has a rule or is listed as a fallback.

use burn_backend::{Slice, tensor::IndexingUpdateOp};
use burn_ir::{
    ActivationOperationIr, BaseOperationIr, BoolOperationIr, FloatOperationIr, IntOperationIr,
    ModuleOperationIr, NumericOperationIr, OperationIr, TensorIr,
};
use burn_shard_kernels::Kernel;

use super::{
    BoundRule,
    Combine::*,
    Rule::{self, *},
};

pub(crate) const MATMUL: Rule = Contraction("..mk ..kn -> ..mn");

/// Declares rows of `Op | Op => rule, { details };` for one enum of the IR. The details are
/// `op => axes`, `op if unrestricted`, both as `op if unrestricted => axes`, or nothing.
macro_rules! rules {
    ($lookup:ident, $rows:ident, $family:ident; $($($op:ident)|+ => $rule:expr, $details:tt;)+) => {
        const $rows: &[(&str, Rule)] = &[$($((stringify!($op), $rule),)+)+];

        fn $lookup(op: &$family) -> BoundRule {
            match op {
                $($($family::$op(_op) => rules!(@call stringify!($op), $rule, _op, $details),)+)+
            }
        }
    };
    (@call $name:expr, $rule:expr, $value:ident, {}) => {
        BoundRule::new($name, $rule)
    };
    (@call $name:expr, $rule:expr, $value:ident, { $op:ident $(if $free:expr)? $(=> $axes:expr)? }) => {{
        let $op = $value;
        BoundRule {
            name: $name,
            rule: $rule,
            axes: [].into_iter()$(.chain($axes))?.collect(),
            unrestricted: [$($free)?].into_iter().all(|free| free),
        }
    }};
}

rules! { base, BASE, BaseOperationIr;
    Empty | Zeros | Ones | Cast | Expand => Pointwise, {};
    Equal | EqualElem | NotEqual | NotEqualElem | MaskWhere | MaskFill => Pointwise, {};
    Reshape => Reshape, {};
    SwapDims => Permute, { op => swapped(&op.input, op.dim1, op.dim2) };
    Permute => Permute, { op => op.axes.clone() };
    Flip => Along, { op => op.axes.clone() };
    Slice | SliceAssign => Along, { op => sliced(&op.tensor, &op.ranges) };
    Cat | RepeatDim | Unfold | Gather | Scatter => Along, { op => [op.dim] };
    Select => Select, { op => [op.dim] };
    SelectAssign => SelectAssign, { op if op.update == IndexingUpdateOp::Add => [op.dim] };
    Any => Reduce(Max), { op => all(&op.input) };
    All => Reduce(Min), { op => all(&op.input) };
    AnyDim => Reduce(Max), { op => [op.axis] };
    AllDim => Reduce(Min), { op => [op.axis] };
    GatherNd | ScatterNd => Fallback, {};
}

rules! { numeric, NUMERIC, NumericOperationIr;
    Full | Abs | Neg | Sign | Clamp | ClampMin | ClampMax | Powi | PowiScalar => Pointwise, {};
    Add | Sub | Mul | Div | Rem => Pointwise, {};
    AddScalar | SubScalar | MulScalar | DivScalar | RemScalar => Pointwise, {};
    Greater | GreaterEqual | Lower | LowerEqual => Pointwise, {};
    GreaterElem | GreaterEqualElem | LowerElem | LowerEqualElem => Pointwise, {};
    IntRandom => Random, {};
    Sum => Reduce(Sum), { op => all(&op.input) };
    Mean => Reduce(Mean), { op => all(&op.input) };
    Prod => Reduce(Prod), { op => all(&op.input) };
    Max | MaxAbs => Reduce(Max), { op => all(&op.input) };
    Min => Reduce(Min), { op => all(&op.input) };
    SumDim => Reduce(Sum), { op => [op.axis] };
    SumDims => Reduce(Sum), { op => op.axes.clone() };
    MeanDim => Reduce(Mean), { op => [op.axis] };
    ProdDim => Reduce(Prod), { op => [op.axis] };
    MaxDim | MaxAbsDim => Reduce(Max), { op => [op.axis] };
    MinDim => Reduce(Min), { op => [op.axis] };
    ArgMax | ArgMin | TopK | ArgTopK => Along, { op => [op.axis] };
    CumSum | CumProd | CumMin | CumMax => Along, { op => [op.axis] };
    MaxDimWithIndices | MinDimWithIndices | TopKWithIndices => Along, { op => [op.dim] };
    Sort | SortWithIndices | ArgSort => Along, { op => [op.dim] };
    Pad => Along, { op => resized(&op.input, &op.out) };
}

rules! { float, FLOAT, FloatOperationIr;
    Exp | Log | Log1p | Erf | Sqrt | Recip | Powf | PowfScalar | Hypot => Pointwise, {};
    Cos | Sin | Tan | Cosh | Sinh | Tanh => Pointwise, {};
    ArcCos | ArcSin | ArcTan | ArcCosh | ArcSinh | ArcTanh | ArcTan2 => Pointwise, {};
    Round | Floor | Ceil | Trunc | IntoInt | IsNan | IsInf => Pointwise, {};
    Random => Random, {};
    Matmul => MATMUL, {};
    Cross => Along, { op => [op.dim] };
    GridSample2d => Factors("nc* n* -> nc*"), {};
    Quantize | Dequantize => Refused("a mesh holds no quantized tensors"), {};
}

rules! { int, INT, IntOperationIr;
    IntoFloat | BitwiseNot | BitwiseAnd | BitwiseOr | BitwiseXor => Pointwise, {};
    BitwiseAndScalar | BitwiseOrScalar | BitwiseXorScalar => Pointwise, {};
    BitwiseLeftShift | BitwiseLeftShiftScalar => Pointwise, {};
    BitwiseRightShift | BitwiseRightShiftScalar => Pointwise, {};
    Matmul => MATMUL, {};
}

rules! { boolean, BOOL, BoolOperationIr;
    IntoFloat | IntoInt | Not | And | Or | Xor => Pointwise, {};
}

rules! { activation, ACTIVATION, ActivationOperationIr;
    Relu | LeakyRelu | PRelu | Gelu | Sigmoid | HardSigmoid | LogSigmoid => Pointwise, {};
    ReluBackward | GeluBackward | SigmoidBackward | LogSigmoidBackward => Pointwise, {};
    Softmax | LogSoftmax | Softmin => Along, { op => [op.axis] };
}

rules! { module, MODULE, ModuleOperationIr;
    Embedding => Contraction("_d bs -> bsd"), {};
    EmbeddingBackward => Contraction("?_d bsd bs -> _d"), {};
    Linear => Contraction(".._ _o o -> ..o"), {};
    LinearXBackward => Contraction("io ..o -> ..i"), {};
    LinearWeightBackward => Contraction("..i ..o -> io"), {};
    LinearBiasBackward => Factors("..o -> o"), {};
    Conv1d | Conv2d | Conv3d
        => Contraction("n* O* O -> nO*"), { op if op.options.groups == 1 };
    Conv1dXBackward | Conv2dXBackward | Conv3dXBackward
        => Contraction("?nC* OC* nO* -> nC*"), { op if op.options.groups == 1 };
    Conv1dWeightBackward | Conv2dWeightBackward | Conv3dWeightBackward
        => Contraction("nC* ?OC* nO* -> OC*"), { op if op.options.groups == 1 };
    ConvTranspose1d | ConvTranspose2d | ConvTranspose3d
        => Contraction("n* _O* O -> nO*"), { op if op.options.groups == 1 };
    ConvTranspose1dWeightBackward | ConvTranspose2dWeightBackward | ConvTranspose3dWeightBackward
        => Contraction("nC* ?CO* nO* -> CO*"), { op if op.options.groups == 1 };
    Conv1dBiasBackward | Conv2dBiasBackward | Conv3dBiasBackward
        | ConvTranspose1dBiasBackward | ConvTranspose2dBiasBackward | ConvTranspose3dBiasBackward
        => Factors("?n* ?o no* -> o"), {};
    AvgPool1d | AvgPool2d | AdaptiveAvgPool1d | AdaptiveAvgPool2d | AdaptiveAvgPool3d
        | MaxPool1d | MaxPool2d | Interpolate => Factors("nc* -> nc*"), {};
    MaxPool1dWithIndices | MaxPool2dWithIndices => Factors("nc* -> nc* nc*"), {};
    AvgPool1dBackward | AvgPool2dBackward | InterpolateBackward | AdaptiveAvgPool1dBackward
        | AdaptiveAvgPool2dBackward | AdaptiveAvgPool3dBackward => Factors("nc* nc* -> nc*"), {};
    MaxPool1dWithIndicesBackward | MaxPool2dWithIndicesBackward
        => Factors("nc* nc* nc* -> nc*"), {};
    Unfold4d => Factors("n* -> n*"), {};
    BatchNorm => Factors("nc* c c c c -> nc*"), {};
    LayerNorm => Factors(".._ _ _ -> .._"), {};
    Attention => Factors("bh* bh* bh* bh* bh* -> bh*"), {};
    CtcLoss => Factors("_n_ n_ n n -> n"), {};
    CtcLossBackward => Factors("_n_ n_ n n n -> _n_"), {};
    DeformableConv2d | DeformableConv2dBackward => Fallback, {};
}

pub(super) const ROWS: [(&str, &[(&str, Rule)]); 7] = [
    ("Base", BASE),
    ("Numeric", NUMERIC),
    ("Float", FLOAT),
    ("Int", INT),
    ("Bool", BOOL),
    ("Activation", ACTIVATION),
    ("Module", MODULE),
];

/// Returns the rule of a kernel that is called as this op.
pub(crate) fn of_kernel(kernel: &Kernel, op: &OperationIr) -> BoundRule {
    let mut call = BoundRule::new(kernel.name(), kernel.rule());
    if let Reduce(_) = call.rule {
        call.axes.extend(op.inputs().take(1).flat_map(all));
    }
    call
}

/// Returns the rule of an op that is no kernel.
pub(crate) fn lookup(op: &OperationIr) -> BoundRule {
    match op {
        OperationIr::BaseFloat(op) | OperationIr::BaseInt(op) | OperationIr::BaseBool(op) => {
            base(op)
        }
        OperationIr::NumericFloat(_, op) => numeric(op),
        OperationIr::NumericInt(_, op) => {
            let mut call = numeric(op);
            if call.rule == Reduce(Mean) {
                // An integer mean is rounded, so it cannot be made from the means of its parts.
                call.rule = Along;
            }
            call
        }
        OperationIr::Float(_, op) => float(op),
        OperationIr::Int(op) => int(op),
        OperationIr::Bool(op) => boolean(op),
        OperationIr::Activation(op) => activation(op),
        OperationIr::Module(op) => module(op),
        OperationIr::Custom(_) => BoundRule::new("Custom", Refused("a mesh has no such op")),
        OperationIr::Distributed(_) => {
            let reason = "a mesh is one device, and reduces its own gradients";
            BoundRule::new("AllReduce", Refused(reason))
        }
        OperationIr::Init(_) | OperationIr::Drop(_) => unreachable!("the engine keeps these"),
    }
}

/// Whether it is a convolution, transposed or not, or the gradient of its input or its weight.
pub(crate) fn is_convolution(op: &ModuleOperationIr) -> bool {
    let call = module(op);
    call.name.starts_with("Conv") && matches!(call.rule, Contraction(_))
}

fn all(tensor: &TensorIr) -> std::ops::Range<usize> {
    0..tensor.shape.num_dims()
}

fn swapped(tensor: &TensorIr, first: usize, second: usize) -> Vec<usize> {
    let mut axes: Vec<_> = all(tensor).collect();
    axes.swap(first, second);
    axes
}

/// The dimensions that are not taken whole and in order.
fn sliced(tensor: &TensorIr, slices: &[Slice]) -> Vec<usize> {
    let is_whole = |dim: usize| {
        let len = tensor.shape[dim];
        slices[dim].to_range_and_step(len) == (0..len, 1)
    };
    (0..slices.len()).filter(|dim| !is_whole(*dim)).collect()
}

fn resized(input: &TensorIr, output: &TensorIr) -> Vec<usize> {
    let differs = |dim: &usize| input.shape[*dim] != output.shape[*dim];
    all(input).filter(differs).collect()
}
