//! Ops that Burn's fusion takes apart before a mesh sees them, and that are put together again here.
//!
//! - An embedding comes as a `select` of flattened ids, which would gather the table. Its gradient comes as
//!   a sum into zeros, which every member would make whole, and in half precision.
//! - GELU's gradient comes as that of the approximation by `tanh`, although the forward pass is exact.
//!
//! Seen in Burn 0.22.1. Each ends with the first version whose fusion sends the op itself.

use burn_backend::{Shape, tensor::IndexingUpdateOp};
use burn_ir::{
    ActivationOperationIr, BaseOperationIr, BinaryOpIr, EmbeddingBackwardOpIr, EmbeddingOpIr,
    ModuleOperationIr, NumericOperationIr, OperationIr, ScalarOpIr, ShapeOpIr, TensorId, TensorIr,
    TensorStatus,
};
use rustc_hash::FxHashMap;

/// In the approximation, the factors of `x³` and of `x` in the term that multiplies `sech²`.
const GELU_FACTORS: [f32; 2] = [0.0535161, 0.398942];

/// What takes the ops.
pub(crate) trait Sink {
    fn new_id(&self) -> TensorId;
    fn is_stored(&self, id: TensorId) -> bool;
    fn register(&mut self, op: OperationIr);
}

#[derive(Default)]
pub(crate) struct Decomposed {
    /// The latest matrix of integers that was flattened, and its shape before.
    flat_ids: Option<(TensorId, Shape)>,
    /// The latest float tensor of zeros.
    zeros: Option<TensorId>,
    /// The tensors on the way to GELU's gradient.
    terms: FxHashMap<TensorId, Term>,
}

/// A term of `(0.5 tanh + ((a x³ + b x) sech² + 0.5)) × gradient`.
enum Term {
    Cubic,
    /// `b x` or what this many more ops have made of it, with a copy of `x`.
    Linear(usize, TensorIr),
}

impl Decomposed {
    /// Passes an op on. The last of a decomposed op's parts becomes that op.
    pub fn pass_on(&mut self, op: OperationIr, sink: &mut impl Sink) {
        let op = match op {
            OperationIr::NumericFloat(dtype, numeric) => match self.gelu_gradient(&numeric, sink) {
                Some(whole) => whole,
                None => OperationIr::NumericFloat(dtype, numeric),
            },
            OperationIr::BaseInt(BaseOperationIr::Reshape(ShapeOpIr { ref input, ref out }))
                if (input.shape.num_dims(), out.shape.num_dims()) == (2, 1) =>
            {
                self.flat_ids = Some((out.id, input.shape.clone()));
                op
            }
            OperationIr::BaseFloat(base) => self.embedding(base, sink),
            op => op,
        };
        sink.register(op);
    }

    fn embedding(&mut self, op: BaseOperationIr, sink: &mut impl Sink) -> OperationIr {
        let batch_of = |ids: &TensorIr, table: &TensorIr, dim: usize| {
            let (_, batch) = self.flat_ids.as_ref().filter(|(id, _)| *id == ids.id)?;
            let [rows, tokens] = batch.dims();
            (dim == 0 && table.shape.num_dims() == 2)
                .then(|| (batch.clone(), Shape::new([rows, tokens, table.shape[1]])))
        };
        match op {
            BaseOperationIr::Select(op)
                if let Some((batch, vectors)) = batch_of(&op.indices, &op.tensor, op.dim)
                    && sink.is_stored(op.tensor.id) =>
            {
                let found = TensorIr::uninit(sink.new_id(), vectors, op.out.dtype);
                let embedding = EmbeddingOpIr {
                    weights: op.tensor,
                    indices: reshaped(op.indices, batch, sink),
                    out: found.clone(),
                };
                sink.register(OperationIr::Module(ModuleOperationIr::Embedding(embedding)));
                OperationIr::BaseFloat(BaseOperationIr::Reshape(ShapeOpIr {
                    input: last_use(found),
                    out: op.out,
                }))
            }
            BaseOperationIr::SelectAssign(op)
                if let Some((batch, vectors)) = batch_of(&op.indices, &op.tensor, op.dim)
                    && op.update == IndexingUpdateOp::Add
                    && self.zeros == Some(op.tensor.id) =>
            {
                let gradient = EmbeddingBackwardOpIr {
                    weights: op.tensor,
                    out_grad: reshaped(op.value, vectors, sink),
                    indices: reshaped(op.indices, batch, sink),
                    out: op.out,
                };
                OperationIr::Module(ModuleOperationIr::EmbeddingBackward(gradient))
            }
            op => {
                if let BaseOperationIr::Zeros(zeros) = &op {
                    self.zeros = Some(zeros.out.id);
                }
                OperationIr::BaseFloat(op)
            }
        }
    }

    /// Follows the terms, and gives the op that replaces the last product.
    fn gelu_gradient(
        &mut self,
        op: &NumericOperationIr,
        sink: &mut impl Sink,
    ) -> Option<OperationIr> {
        use NumericOperationIr::{Add, AddScalar, Mul, MulScalar};

        let is_by = |op: &ScalarOpIr, scalar: f32| op.rhs.elem::<f32>() == scalar;
        let (stage, term, out) = match op {
            MulScalar(op) if is_by(op, GELU_FACTORS[0]) => {
                self.terms.insert(op.out.id, Term::Cubic);
                return None;
            }
            _ if self.terms.is_empty() => return None,
            MulScalar(op) if is_by(op, GELU_FACTORS[1]) => {
                let x = TensorIr {
                    status: TensorStatus::ReadOnly,
                    ..op.lhs.clone()
                };
                let x = reshaped(x, op.lhs.shape.clone(), sink);
                self.terms.insert(op.out.id, Term::Linear(0, x));
                return None;
            }
            Add(op) if let Some(Term::Cubic) = self.terms.remove(&op.lhs.id) => {
                (0, &op.rhs, &op.out)
            }
            AddScalar(op) if is_by(op, 0.5) => (2, &op.lhs, &op.out),
            Add(op) => (3, &op.rhs, &op.out),
            Mul(op) => (1, &op.lhs, &op.out),
            _ => return None,
        };
        match (self.terms.remove(&term.id)?, op) {
            (Term::Linear(4, x), Mul(product)) => {
                if term.status == TensorStatus::ReadWrite {
                    sink.register(OperationIr::Drop(term.clone()));
                }
                let gradient = BinaryOpIr {
                    lhs: x,
                    ..product.clone()
                };
                let gradient = ActivationOperationIr::GeluBackward(gradient);
                return Some(OperationIr::Activation(gradient));
            }
            (Term::Linear(done, x), _) if done == stage => {
                self.terms.insert(out.id, Term::Linear(done + 1, x));
            }
            (Term::Linear(_, x), _) => sink.register(OperationIr::Drop(x)),
            (Term::Cubic, _) => {}
        }
        None
    }
}

/// A new tensor, for one use.
fn reshaped(input: TensorIr, shape: Shape, sink: &mut impl Sink) -> TensorIr {
    let out = TensorIr::uninit(sink.new_id(), shape, input.dtype);
    let result = last_use(out.clone());
    let reshape = BaseOperationIr::Reshape(ShapeOpIr { input, out });
    sink.register(match result.dtype.is_float() {
        true => OperationIr::BaseFloat(reshape),
        false => OperationIr::BaseInt(reshape),
    });
    result
}

fn last_use(tensor: TensorIr) -> TensorIr {
    TensorIr {
        status: TensorStatus::ReadWrite,
        ..tensor
    }
}
