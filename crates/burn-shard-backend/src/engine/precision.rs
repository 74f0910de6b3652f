//! Runs an op whose inputs may be held narrower than they are declared, with the casts that
//! [autocast](crate::autocast) asks for. Each cast is an ordinary op, so it is planned, scheduled and counted
//! like any other, and a weight is rounded before it is gathered.

use std::sync::Arc;

use burn_backend::{DType, Shape};
use burn_ir::{BaseOperationIr, CastOpIr, OperationIr, TensorId, TensorIr, TensorStatus};
use burn_shard_kernels::{Kernel, MemberBackend};

use super::{Engine, Planned};
use crate::{
    autocast::{Operand, Results, Treatment},
    error::Error,
    layout::Placement,
    observe::Role,
    rules, wide,
};

pub(super) type Outcome<T> = Result<T, Arc<Error>>;

impl<B: MemberBackend> Engine<B> {
    /// Returns a tensor whose elements are its value, to read or to move. Every host must make this call.
    pub(super) fn evaluated(&mut self, id: TensorId) -> Outcome<Planned<B>> {
        self.round_kept(id)?;
        self.expanded(id)
    }

    pub(super) fn submit_in_precision(
        &mut self,
        op: OperationIr,
        mut inputs: Vec<Planned<B>>,
    ) -> Outcome<Vec<Planned<B>>> {
        match &op {
            OperationIr::BaseFloat(BaseOperationIr::Cast(cast)) if inputs[0].stands_for(cast) => {
                return Ok(inputs);
            }
            // Burn reshapes between a layer's product and its bias.
            OperationIr::BaseFloat(BaseOperationIr::Reshape(reshape))
                if inputs[0].rounds_to.is_some()
                    && reshape.input.status == TensorStatus::ReadWrite =>
            {
                let Planned {
                    rounds_to,
                    provenance,
                    ..
                } = inputs[0];
                let reshaped = self.make(op, inputs)?;
                return Ok(vec![Planned {
                    rounds_to,
                    provenance,
                    ..reshaped
                }]);
            }
            _ => {}
        }
        let is_narrow =
            |(input, ir): (&Planned<B>, &TensorIr)| wide::is_wider(ir.dtype, input.held());
        if self.autocast.is_none() && !inputs.iter().zip(op.inputs()).any(is_narrow) {
            return self.submit_op(op, inputs);
        }

        let kernel = match &op {
            OperationIr::Custom(custom) => Kernel::from_ir(custom),
            _ => None,
        };
        let operands = operands(&op, &inputs);
        let treatment = Treatment::of(&op, kernel.as_ref(), &operands, self.autocast);
        let read = Vec::from_iter(operands.iter().map(|own| (own.index, own.ir.dtype)));
        let declared: Vec<_> = op.outputs().map(|ir| ir.dtype).collect();
        let mut op = match (treatment.runs_in, treatment.results) {
            (Some(half), Results::RoundedInBatch(_)) => {
                wide::with_result_in_f32(&wide::in_half(&op, kernel.as_ref(), half))
            }
            (Some(half), _) => wide::in_half(&op, kernel.as_ref(), half),
            (None, _) => op,
        };

        let scales = self.scale_gradients(&mut inputs, &read, &treatment.scaled)?;
        self.convert_inputs(&mut op, &mut inputs, &read, treatment.takes_unrounded)?;
        let mut outputs = Vec::new();
        for (mut output, declared) in self.submit_op(op, inputs)?.into_iter().zip(declared) {
            if declared == DType::F32 {
                output = self.held_as(output, treatment.results)?;
            }
            for scale in &scales {
                output = self.scaled_back(output, scale)?;
            }
            if declared.is_float() {
                output.provenance = treatment.provenance.at(&output.placement);
            }
            outputs.push(output);
        }
        Ok(outputs)
    }

    /// Casts the inputs that the op reads to the dtypes that it now declares. `read` has the place of each,
    /// and the dtype that the op declared at first.
    fn convert_inputs(
        &mut self,
        op: &mut OperationIr,
        inputs: &mut [Planned<B>],
        read: &[(usize, DType)],
        takes_unrounded: bool,
    ) -> Outcome<()> {
        let wanted: Vec<_> = op.inputs().map(|ir| (ir.id, ir.dtype)).collect();
        let mut converted: Vec<usize> = Vec::new();
        for (index, declared) in read.iter().copied() {
            let (id, dtype) = wanted[index];
            let mut input = inputs[index].clone();
            // The planner rounds a gradient that was kept wide.
            let is_planned = dtype == declared && wide::is_wider(input.dtype, dtype);
            if input.held() == dtype && input.rounds_to.is_none() || is_planned {
                continue;
            }
            let twin = converted
                .iter()
                .find(|other| wanted[**other] == wanted[index]);
            if let Some(twin) = twin {
                input = inputs[*twin].clone();
            } else if let Some(half) = input.rounds_to.take() {
                match self.round_kept(id)? {
                    _ if takes_unrounded => {}
                    Some(rounded) => input = rounded,
                    None => input = self.cast(input, half)?,
                }
            }
            inputs[index] = self.cast(input, dtype)?;
            converted.push(index);
        }
        // A copy must not take the place of the tensor that has the id.
        wide::edit_tensors(op, |place, ir| {
            if converted.contains(&place) {
                ir.id = unnamed_id();
            }
        });
        Ok(())
    }

    fn held_as(&mut self, result: Planned<B>, results: Results) -> Outcome<Planned<B>> {
        match (results, &result.placement) {
            (Results::AsMade, _) | (Results::AsMadeInBatch, Placement::Split(_)) => Ok(result),
            (Results::RoundedInBatch(half), Placement::Split(_)) => Ok(Planned {
                rounds_to: Some(half),
                ..result
            }),
            _ => self.cast(result, DType::F32),
        }
    }

    /// Rounds the tensor that has an id and returns it, if there is one and it was yet to be rounded.
    fn round_kept(&mut self, id: TensorId) -> Outcome<Option<Planned<B>>> {
        let Some(Ok(
            tensor @ Planned {
                rounds_to: Some(half),
                ..
            },
        )) = self.tensors.get(&id)
        else {
            return Ok(None);
        };
        let provenance = tensor.provenance;
        let rounded = Planned {
            provenance,
            ..self.cast(tensor.clone(), *half)?
        };
        self.tensors.insert(id, Ok(rounded.clone()));
        Ok(Some(rounded))
    }

    /// Converts a tensor's elements, whatever it is yet to be rounded to.
    pub(super) fn cast(&mut self, tensor: Planned<B>, dtype: DType) -> Outcome<Planned<B>> {
        if tensor.dtype == dtype {
            return Ok(tensor);
        }
        let cast = BaseOperationIr::Cast(CastOpIr {
            input: tensor.unnamed(),
            out: unnamed_result(tensor.shape.clone(), dtype),
        });
        self.make(OperationIr::BaseFloat(cast), vec![tensor])
    }

    /// Runs an op that has one result.
    pub(super) fn make(&mut self, op: OperationIr, inputs: Vec<Planned<B>>) -> Outcome<Planned<B>> {
        Ok(self.submit_op(op, inputs)?.remove(0))
    }
}

impl<B: MemberBackend> Planned<B> {
    fn held(&self) -> DType {
        self.rounds_to.unwrap_or(self.dtype)
    }

    /// Whether the tensor can serve as the result of its own cast. A weight in half precision can, so that no
    /// widened copy of it is kept for the backward pass.
    fn stands_for(&self, cast: &CastOpIr) -> bool {
        let from = cast.input.dtype;
        let to = cast.out.dtype;
        let is_weight = self.role == Role::Weights && self.placement != Placement::Deferred;
        let is_narrowed_already = self.dtype == to && wide::is_wider(from, to);
        is_narrowed_already || is_weight && self.dtype == from && wide::is_wider(to, from)
    }

    /// Describes it as an input of an op of the engine's own.
    pub(super) fn unnamed(&self) -> TensorIr {
        TensorIr {
            status: TensorStatus::ReadWrite,
            ..unnamed_result(self.shape.clone(), self.dtype)
        }
    }
}

fn operands<'a, B: MemberBackend>(
    op: &'a OperationIr,
    inputs: &'a [Planned<B>],
) -> Vec<Operand<'a>> {
    let call = rules::lookup(op);
    let mut operands = Vec::new();
    for (index, (input, ir)) in inputs.iter().zip(op.inputs()).enumerate() {
        if ir.dtype.is_float() && !call.ignores_values_of(index) {
            operands.push(Operand {
                index,
                ir,
                held: input.held(),
                placement: &input.placement,
                provenance: input.provenance,
                role: input.role,
            });
        }
    }
    operands
}

/// The id of every tensor that the engine makes for itself. No live tensor has it.
pub(super) fn unnamed_id() -> TensorId {
    TensorId::new(u64::MAX)
}

pub(super) fn unnamed_result(shape: Shape, dtype: DType) -> TensorIr {
    TensorIr::uninit(unnamed_id(), shape, dtype)
}
