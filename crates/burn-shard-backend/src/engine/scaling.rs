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

/// The norm to which a gradient is scaled, unless the product could then overflow.
const SCALED_NORM: f64 = 16.0;
/// No element of a product exceeds the product of its operands' norms, which is kept below this.
const LARGEST_RESULT: f64 = 60_000.0;
/// Keeps the norm of a gradient of zeros above 0.
const LEAST_SQUARE: f64 = 1e-36;

impl<B: MemberBackend> Engine<B> {
    /// Brings these gradients among a product's inputs into range, still in `f32`, and returns the number that
    /// each was divided by. `read` has the places of the product's two operands.
    pub(super) fn scale_gradients(
        &mut self,
        inputs: &mut [Planned<B>],
        read: &[(usize, DType)],
        gradients: &[usize],
    ) -> Outcome<Vec<Planned<B>>> {
        use NumericOperationIr::{AddScalar, Div, DivScalar, Mul};

        let other = read.iter().find(|(index, _)| !gradients.contains(index));
        let mut scales = Vec::new();
        for index in gradients.iter().copied() {
            let norm = self.norm(inputs[index].clone())?;
            let scale = match other {
                Some((other, _)) => {
                    let other = self.norm(inputs[*other].clone())?;
                    let factor = self.with_scalar(DivScalar, other, LARGEST_RESULT)?;
                    let factor = self.with_scalar(AddScalar, factor, SCALED_NORM.recip())?;
                    self.combined(Mul, norm, &factor)?
                }
                None => self.with_scalar(DivScalar, norm, SCALED_NORM)?,
            };
            inputs[index] = self.combined(Div, inputs[index].clone(), &scale)?;
            scales.push(scale);
        }
        Ok(scales)
    }

    pub(super) fn scaled_back(
        &mut self,
        result: Planned<B>,
        scale: &Planned<B>,
    ) -> Outcome<Planned<B>> {
        self.combined(NumericOperationIr::Mul, result, scale)
    }

    fn norm(&mut self, tensor: Planned<B>) -> Outcome<Planned<B>> {
        let sum = Kernel::from(SumSquares).to_ir(&[tensor.unnamed()], unnamed_id);
        let sum = self.make(OperationIr::Custom(sum), vec![tensor])?;
        let sum = self.with_scalar(NumericOperationIr::AddScalar, sum, LEAST_SQUARE)?;
        let root = FloatOperationIr::Sqrt(UnaryOpIr {
            input: sum.unnamed(),
            out: unnamed_result(sum.shape.clone(), DType::F32),
        });
        self.make(OperationIr::Float(DType::F32, root), vec![sum])
    }

    fn with_scalar(
        &mut self,
        op: fn(ScalarOpIr) -> NumericOperationIr,
        tensor: Planned<B>,
        scalar: f64,
    ) -> Outcome<Planned<B>> {
        let op = op(ScalarOpIr {
            lhs: tensor.unnamed(),
            rhs: ScalarIr::Float(scalar),
            out: unnamed_result(tensor.shape.clone(), DType::F32),
        });
        self.make(OperationIr::NumericFloat(DType::F32, op), vec![tensor])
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
