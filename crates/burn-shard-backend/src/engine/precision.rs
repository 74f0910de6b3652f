//! Runs an op whose inputs may be held narrower than they are declared, with the casts that
//! [autocast](crate::autocast) asks for. Each cast is an ordinary op, so it is planned, scheduled and counted
//! like any other, and a weight is rounded before it is gathered.

use std::sync::Arc;

use burn_backend::{DType, Shape};
use burn_ir::{
    BaseOperationIr, BinaryOpIr, CastOpIr, FloatOperationIr, NumericOperationIr, OperationIr,
    ScalarIr, ScalarOpIr, ShapeOpIr, TensorId, TensorIr, TensorStatus, UnaryOpIr,
};
use burn_shard_kernels::{Kernel, MemberBackend, SumSquares};

use super::{Engine, Planned};
use crate::{
    autocast::{Operand, Treatment},
    error::Error,
    layout::Placement,
    observe::Role,
    rules, wide,
};

/// The id of every tensor that is made here. No live tensor has it.
const UNNAMED: u64 = u64::MAX;

/// The norm to which a gradient is scaled for a product in `f16`. A result is at most this many times the
/// norm of one row or column of the other operand, which leaves that 4,000 before it overflows.
const SCALED_NORM: f64 = 16.0;
/// Keeps the scale of a gradient of zeros finite.
const LEAST_SQUARE: f64 = 1e-36;

type Outcome<T> = Result<T, Arc<Error>>;

impl<B: MemberBackend> Engine<B> {
    pub(super) fn submit_in_precision(
        &mut self,
        op: OperationIr,
        mut inputs: Vec<Planned<B>>,
    ) -> Outcome<Vec<Planned<B>>> {
        if let OperationIr::BaseFloat(BaseOperationIr::Cast(cast)) = &op
            && inputs[0].stands_for(cast.out.dtype, cast.input.dtype)
        {
            return Ok(inputs);
        }
        let is_narrow =
            |(input, ir): (&Planned<B>, &TensorIr)| wide::is_wider(ir.dtype, input.dtype);
        if self.autocast.is_none() && !inputs.iter().zip(op.inputs()).any(is_narrow) {
            return self.submit_op(op, inputs);
        }

        let kernel = match &op {
            OperationIr::Custom(custom) => Kernel::from_ir(custom),
            _ => None,
        };
        let call = kernel.is_none().then(|| rules::lookup(&op));
        let is_read = |index| {
            call.as_ref()
                .is_none_or(|call| !call.ignores_values_of(index))
        };
        let operands = inputs.iter().zip(op.inputs()).enumerate();
        let operands: Vec<_> = operands
            .filter(|(index, (_, ir))| ir.dtype.is_float() && is_read(*index))
            .map(|(index, (input, ir))| Operand {
                index,
                ir,
                held: input.dtype,
                placement: &input.placement,
                provenance: input.provenance,
                role: input.role,
            })
            .collect();
        let treatment = Treatment::of(&op, kernel.as_ref(), &operands, self.autocast);
        let read: Vec<_> = operands
            .iter()
            .map(|own| (own.index, own.ir.clone()))
            .collect();
        let declared: Vec<_> = op.outputs().map(|ir| ir.dtype).collect();

        let mut op = match treatment.runs_in {
            Some(half) => wide::in_half(&op, kernel.as_ref(), half),
            None => op,
        };
        let mut scales = Vec::new();
        for index in &treatment.scaled {
            let scale = self.scale_of(inputs[*index].clone())?;
            inputs[*index] =
                self.combined(NumericOperationIr::Div, inputs[*index].clone(), &scale)?;
            scales.push(scale);
        }
        self.convert_inputs(&mut op, &mut inputs, &read)?;

        let mut outputs = Vec::new();
        for (mut output, declared) in self.submit_op(op, inputs)?.into_iter().zip(declared) {
            if declared == DType::F32 {
                let dtype = treatment.results.dtype(output.dtype, &output.placement);
                output = self.cast(output, dtype)?;
            }
            for scale in &scales {
                output = self.combined(NumericOperationIr::Mul, output, scale)?;
            }
            if declared.is_float() {
                output.provenance = treatment.provenance.at(&output.placement);
            }
            outputs.push(output);
        }
        Ok(outputs)
    }

    /// Casts the inputs that the op reads to the dtypes that it now declares. `read` has each with its place,
    /// as the op declared it at first.
    fn convert_inputs(
        &mut self,
        op: &mut OperationIr,
        inputs: &mut [Planned<B>],
        read: &[(usize, TensorIr)],
    ) -> Outcome<()> {
        let wanted: Vec<_> = op.inputs().map(|ir| ir.dtype).collect();
        let mut converted: Vec<(usize, TensorId)> = Vec::new();
        for (index, ir) in read {
            let dtype = wanted[*index];
            // The planner rounds a gradient that was kept wide.
            let is_planned = dtype == ir.dtype && wide::is_wider(inputs[*index].dtype, dtype);
            if inputs[*index].dtype == dtype || is_planned {
                continue;
            }
            let is_twin =
                |(other, id): &&(usize, TensorId)| *id == ir.id && wanted[*other] == dtype;
            inputs[*index] = match converted.iter().find(is_twin) {
                Some((twin, _)) => inputs[*twin].clone(),
                None => self.cast(inputs[*index].clone(), dtype)?,
            };
            converted.push((*index, ir.id));
        }
        // A copy must not take the place of the tensor that has the id.
        wide::edit_tensors(op, |place, ir| {
            if converted.iter().any(|(index, _)| *index == place) {
                ir.id = TensorId::new(UNNAMED);
            }
        });
        Ok(())
    }

    fn cast(&mut self, tensor: Planned<B>, dtype: DType) -> Outcome<Planned<B>> {
        if tensor.dtype == dtype {
            return Ok(tensor);
        }
        let cast = CastOpIr {
            input: tensor.unnamed(),
            out: result(tensor.shape.clone(), dtype),
        };
        self.make(
            OperationIr::BaseFloat(BaseOperationIr::Cast(cast)),
            vec![tensor],
        )
    }

    /// Returns the one number by which a tensor is divided to have the [`SCALED_NORM`].
    fn scale_of(&mut self, tensor: Planned<B>) -> Outcome<Planned<B>> {
        let sum = Kernel::from(SumSquares).to_ir(&[tensor.unnamed()], || TensorId::new(UNNAMED));
        let mut scale = self.make(OperationIr::Custom(sum), vec![tensor])?;
        let input = scale.unnamed();
        let out = result(scale.shape.clone(), DType::F32);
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
            out: result(vec![1; tensor.shape.num_dims()].into(), DType::F32),
        });
        let number = self.make(OperationIr::BaseFloat(reshape), vec![number.clone()])?;
        let op = op(BinaryOpIr {
            lhs: tensor.unnamed(),
            rhs: number.unnamed(),
            out: result(tensor.shape.clone(), DType::F32),
        });
        self.make(
            OperationIr::NumericFloat(DType::F32, op),
            vec![tensor, number],
        )
    }

    fn make(&mut self, op: OperationIr, inputs: Vec<Planned<B>>) -> Outcome<Planned<B>> {
        Ok(self.submit_op(op, inputs)?.remove(0))
    }
}

impl<B: MemberBackend> Planned<B> {
    /// Whether the tensor, which is declared `from`, can serve as its own cast `to` another dtype. A weight
    /// in half precision can, so that no widened copy of it is kept for the backward pass.
    fn stands_for(&self, to: DType, from: DType) -> bool {
        let is_weight = self.role == Role::Weights && self.placement != Placement::Deferred;
        let is_narrowed_already = self.dtype == to && wide::is_wider(from, to);
        is_narrowed_already || is_weight && self.dtype == from && wide::is_wider(to, from)
    }

    fn unnamed(&self) -> TensorIr {
        TensorIr {
            status: TensorStatus::ReadWrite,
            ..result(self.shape.clone(), self.dtype)
        }
    }
}

fn result(shape: Shape, dtype: DType) -> TensorIr {
    TensorIr::uninit(TensorId::new(UNNAMED), shape, dtype)
}
