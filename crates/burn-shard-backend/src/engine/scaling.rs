//! Keeps gradients within the range of `f16`. A scaled loss would need the training loop's help, a state to
//! save, and steps that are skipped. Instead each gradient is scaled for one product, by its own norm.

use burn_backend::DType;
use burn_ir::{
    BaseOperationIr, BinaryOpIr, FloatOperationIr, NumericOperationIr, OperationIr, ScalarIr,
    ScalarOpIr, ShapeOpIr, UnaryOpIr,
};
use burn_shard_kernels::{Kernel, MemberBackend, SumSquares};

use super::{
    Engine, Planned,
    precision::{Outcome, unnamed_id, unnamed_result},
};

/// The norm to which a gradient is scaled. A product's result is at most this many times the norm of one row
/// or column of the other operand, which may thus reach 4,000 before anything overflows.
const SCALED_NORM: f64 = 16.0;
/// Keeps the scale of a gradient of zeros above 0.
const LEAST_SQUARE: f64 = 1e-36;

impl<B: MemberBackend> Engine<B> {
    /// Returns a gradient in range, though still in `f32`, and the number that it was divided by.
    pub(super) fn scaled_into_f16(
        &mut self,
        gradient: Planned<B>,
    ) -> Outcome<(Planned<B>, Planned<B>)> {
        let scale = self.scale_of(gradient.clone())?;
        Ok((
            self.combined(NumericOperationIr::Div, gradient, &scale)?,
            scale,
        ))
    }

    pub(super) fn scaled_back(
        &mut self,
        result: Planned<B>,
        scale: &Planned<B>,
    ) -> Outcome<Planned<B>> {
        self.combined(NumericOperationIr::Mul, result, scale)
    }

    /// Returns the one number by which a tensor is divided to have the [`SCALED_NORM`].
    fn scale_of(&mut self, tensor: Planned<B>) -> Outcome<Planned<B>> {
        let sum = Kernel::from(SumSquares).to_ir(&[tensor.unnamed()], unnamed_id);
        let mut scale = self.make(OperationIr::Custom(sum), vec![tensor])?;
        let input = scale.unnamed();
        let out = unnamed_result(scale.shape.clone(), DType::F32);
        let by = |scalar| ScalarOpIr {
            lhs: input.clone(),
            rhs: ScalarIr::Float(scalar),
            out: out.clone(),
        };
        let root = FloatOperationIr::Sqrt(UnaryOpIr {
            input: input.clone(),
            out: out.clone(),
        });
        for step in [
            OperationIr::NumericFloat(DType::F32, NumericOperationIr::AddScalar(by(LEAST_SQUARE))),
            OperationIr::Float(DType::F32, root),
            OperationIr::NumericFloat(DType::F32, NumericOperationIr::DivScalar(by(SCALED_NORM))),
        ] {
            scale = self.make(step, vec![scale])?;
        }
        Ok(scale)
    }

    /// Multiplies or divides a tensor by one number, in `f32`.
    fn combined(
        &mut self,
        op: fn(BinaryOpIr) -> NumericOperationIr,
        tensor: Planned<B>,
        number: &Planned<B>,
    ) -> Outcome<Planned<B>> {
        let tensor = self.cast(tensor, DType::F32)?;
        let reshape = BaseOperationIr::Reshape(ShapeOpIr {
            input: number.unnamed(),
            out: unnamed_result(vec![1; tensor.shape.num_dims()].into(), DType::F32),
        });
        let number = self.make(OperationIr::BaseFloat(reshape), vec![number.clone()])?;
        let op = op(BinaryOpIr {
            lhs: tensor.unnamed(),
            rhs: number.unnamed(),
            out: unnamed_result(tensor.shape.clone(), DType::F32),
        });
        self.make(
            OperationIr::NumericFloat(DType::F32, op),
            vec![tensor, number],
        )
    }
}
