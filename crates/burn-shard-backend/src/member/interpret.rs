//! Runs one op on one member's device.

use burn_backend::{DType, Shape, Slice, TensorMetadata};
use burn_ir::{
    BaseOperationIr, FloatOperationIr, HandleKind, IrVisitorMut, ModuleOperationIr,
    NumericOperationIr, OperationIr, TensorId, TensorIr, TensorStatus,
};
use burn_router::TensorInterpreter;
use burn_shard_kernels::MemberBackend;

use super::{Member, float, metadata, reshape};
use crate::{
    compat::{self, as_declared},
    rules::{self, Rule},
    wide,
};

impl<B: MemberBackend> Member<B> {
    /// Runs an op whose outputs have these shapes here.
    pub fn interpret(
        &self,
        op: &OperationIr,
        inputs: Vec<HandleKind<B>>,
        outputs: &[Shape],
    ) -> Vec<HandleKind<B>> {
        let floats = |inputs: Vec<HandleKind<B>>| inputs.into_iter().map(float).collect::<Vec<_>>();
        match op {
            OperationIr::Module(convolution)
                if !B::SYNCHRONOUS && compat::is_half_convolution(op) =>
            {
                match B::convolve_on_tensor_cores(convolution, &floats(inputs.clone())) {
                    Some(result) => vec![B::repair(HandleKind::Float(result))],
                    None => self.in_f32(op, inputs, outputs),
                }
            }
            _ if compat::adds_in_its_own_dtype(op) => self.in_f32(op, inputs, outputs),
            OperationIr::Float(_, FloatOperationIr::Matmul(product)) => {
                let mut inputs = floats(inputs);
                let lhs = inputs.remove(0);
                let rhs = inputs.remove(0);
                self.ledger.ran("matmul", B::matmul_name(&lhs, &rhs));
                let product = B::member_matmul(lhs, rhs, product.out.dtype);
                vec![HandleKind::Float(product)]
            }
            // A GPU would rather see these as vectors, further down.
            OperationIr::BaseFloat(BaseOperationIr::Cast(cast)) if B::SYNCHRONOUS => {
                let input = floats(inputs).remove(0);
                vec![HandleKind::Float(B::member_cast(input, cast.out.dtype))]
            }
            OperationIr::NumericFloat(DType::BF16, NumericOperationIr::Add(_))
                if B::SYNCHRONOUS =>
            {
                let mut inputs = floats(inputs);
                let sum = B::member_add(inputs.remove(0), inputs.remove(0));
                vec![HandleKind::Float(sum)]
            }
            OperationIr::Module(ModuleOperationIr::EmbeddingBackward(_)) => {
                let Ok([_, grad, HandleKind::Int(ids)]) = <[_; 3]>::try_from(inputs) else {
                    unreachable!("it takes the table, a gradient and the ids");
                };
                let sums = B::embedding_gradient(outputs[0][0], float(grad), ids);
                vec![HandleKind::Float(sums)]
            }
            OperationIr::NumericFloat(_, NumericOperationIr::Sum(_)) => {
                vec![HandleKind::Float(B::member_sum(floats(inputs).remove(0)))]
            }
            // In half precision the sum could overflow, and Burn's means have a fixed order.
            OperationIr::NumericFloat(DType::F32, NumericOperationIr::Mean(_)) => {
                let input = floats(inputs).remove(0);
                let count = input.shape().num_elements() as f64;
                let mean = B::float_div_scalar(B::member_sum(input), count.into());
                vec![HandleKind::Float(mean)]
            }
            // Burn's interpreter lacks this op.
            OperationIr::BaseInt(BaseOperationIr::Cast(cast)) => {
                let cast = |tensor| as_declared(tensor, cast.out.dtype);
                inputs.into_iter().map(cast).collect()
            }
            _ if is_better_flat(op, &inputs, outputs) => {
                let flat = Shape::new([outputs[0].num_elements()]);
                let inputs = inputs.into_iter().map(|input| reshape(input, flat.clone()));
                let result = self.by_burn(op, inputs.collect(), &[flat]).remove(0);
                vec![reshape(result, outputs[0].clone())]
            }
            _ => self.by_burn(op, inputs, outputs),
        }
    }

    /// Runs a half-precision op in `f32`, and rounds only its results.
    fn in_f32(
        &self,
        op: &OperationIr,
        inputs: Vec<HandleKind<B>>,
        outputs: &[Shape],
    ) -> Vec<HandleKind<B>> {
        let cast = |tensor, dtype: DType| match tensor {
            HandleKind::Float(tensor) => HandleKind::Float(B::member_cast(tensor, dtype)),
            other => other,
        };
        let call = rules::lookup(op);
        let widen = |(index, input)| match call.ignores_values_of(index) {
            true => self.blank(metadata(&input).0, DType::F32).into_tensor(),
            false => cast(input, DType::F32),
        };
        let inputs = inputs.into_iter().enumerate().map(widen).collect();
        let results = self.by_burn(&wide::in_f32(op), inputs, outputs).into_iter();
        let round = |(result, ir): (_, &TensorIr)| B::repair(cast(result, ir.dtype));
        results.zip(op.outputs()).map(round).collect()
    }

    fn by_burn(
        &self,
        op: &OperationIr,
        inputs: Vec<HandleKind<B>>,
        outputs: &[Shape],
    ) -> Vec<HandleKind<B>> {
        let mut op = op.clone();
        let whole = op.inputs().next().map(|input| input.shape.clone());
        let shapes: Vec<_> = inputs.iter().map(|input| metadata(input).0).collect();
        op.visit_mut(&mut Localize {
            inputs: &shapes,
            outputs,
            whole: whole.as_ref(),
            tensors: 0,
            slices: 0,
        });
        // One interpreter per op costs a small map, and a panic leaves nothing behind.
        let mut interpreter = TensorInterpreter::<B>::new(self.device.clone());
        for (ir, tensor) in op.inputs().zip(inputs) {
            interpreter.register_tensor_to_device(ir.id, tensor);
        }
        let outputs: Vec<_> = op.outputs().cloned().collect();
        interpreter.register_op(op);
        let take = |mut ir: TensorIr| {
            ir.status = TensorStatus::ReadWrite;
            B::repair(as_declared(interpreter.get_tensor(&ir), ir.dtype))
        };
        outputs.into_iter().map(take).collect()
    }
}

fn is_better_flat<B: MemberBackend>(
    op: &OperationIr,
    inputs: &[HandleKind<B>],
    outputs: &[Shape],
) -> bool {
    B::prefers_flat(inputs)
        && matches!(outputs, [shape] if inputs.iter().all(|input| metadata(input).0 == *shape))
        && rules::lookup(op).rule == Rule::Pointwise
}

/// Rewrites an op for one member. Every operand gets an id of its own, because one tensor may be
/// two operands that are sliced differently.
struct Localize<'a> {
    inputs: &'a [Shape],
    outputs: &'a [Shape],
    /// The logical shape of the first input, which slices refer to.
    whole: Option<&'a Shape>,
    tensors: usize,
    slices: usize,
}

impl IrVisitorMut for Localize<'_> {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        tensor.id = TensorId::new(self.tensors as u64);
        (tensor.shape, tensor.status) = match self.tensors.checked_sub(self.inputs.len()) {
            None => (self.inputs[self.tensors].clone(), TensorStatus::ReadWrite),
            Some(output) => (self.outputs[output].clone(), TensorStatus::NotInit),
        };
        self.tensors += 1;
    }

    fn visit_range_mut(&mut self, slice: &mut Slice) {
        let local = self.inputs[0][self.slices];
        if self.whole.is_some_and(|whole| whole[self.slices] != local) {
            *slice = (0..local).into();
        }
        self.slices += 1;
    }
}
