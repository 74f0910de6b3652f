//! Issues the next weight's gather ahead of its use.
//!
//! Nothing says which weight is next, so the work is put off instead: a product with a stored weight,
//! and the ops after it, are held until the next such product arrives. Its gather is issued first, and
//! travels while they run. No plan and no value changes, and at most two weights are gathered at once.

use burn_ir::{FloatOperationIr, OperationIr, TensorId, TensorIr};
use burn_shard_kernels::MemberBackend;

use crate::{Placement, engine::Engine, gather::Gather};

/// The most ops that wait for a next weight, which may never come.
const MAX_HELD: usize = 256;

pub(crate) struct Lookahead<B: MemberBackend> {
    engine: Engine<B>,
    /// Starts with a product.
    held: Vec<OperationIr>,
    /// That product's weight.
    gather: Option<(TensorId, Gather<B>)>,
}

impl<B: MemberBackend> Lookahead<B> {
    pub fn new(engine: Engine<B>) -> Self {
        Self {
            engine,
            held: Vec::new(),
            gather: None,
        }
    }

    /// The engine, once it has run every op.
    pub fn engine(&mut self) -> &mut Engine<B> {
        self.advance(None);
        &mut self.engine
    }

    pub fn register(&mut self, op: OperationIr) {
        if let Some(weight) = self.weight_of(&op) {
            self.advance(Some(weight));
        } else if self.held.is_empty() || self.prepares_a_weight(&op) {
            return self.engine.register(op, None);
        }
        self.held.push(op);
        if self.held.len() == MAX_HELD {
            self.advance(None);
        }
    }

    /// Runs the held ops, after it has begun to gather the next weight.
    fn advance(&mut self, next: Option<TensorId>) {
        // In this order, or waiting for the first gather would mean waiting for both.
        let gather = self.gather.take();
        let mut whole = gather.and_then(|(id, gather)| Some((id, self.engine.finish(gather)?)));
        self.gather = next.and_then(|id| Some((id, self.engine.begin_gather(id)?)));
        for op in self.held.drain(..) {
            self.engine.register(op, whole.take());
        }
    }

    /// The stored operand of a product whose other operand is a batch. One that a held op is yet to
    /// make passes for a batch.
    fn weight_of(&self, op: &OperationIr) -> Option<TensorId> {
        let OperationIr::Float(_, FloatOperationIr::Matmul(product)) = op else {
            return None;
        };
        let is_batch = |ir: &TensorIr| match self.engine.placement_of(ir.id) {
            Some(placement) => matches!(placement, Placement::Split(_)),
            None => Placement::is_matrix(&ir.shape),
        };
        [(&product.rhs, &product.lhs), (&product.lhs, &product.rhs)]
            .into_iter()
            .find(|(weight, other)| self.is_stored(weight) && is_batch(other))
            .map(|(weight, _)| weight.id)
            .filter(|_| self.engine.gathers_ahead())
    }

    /// Whether the op is such as a weight's cast or transpose, and can pass the held ones.
    fn prepares_a_weight(&self, op: &OperationIr) -> bool {
        // An op may be the last to use its input, which then goes.
        let is_held = |ir: &TensorIr| {
            let mut inputs = self.held.iter().flat_map(OperationIr::inputs);
            inputs.any(|input| input.id == ir.id)
        };
        op.inputs().next().is_some() && op.inputs().all(|ir| self.is_stored(ir) && !is_held(ir))
    }

    fn is_stored(&self, ir: &TensorIr) -> bool {
        matches!(self.engine.placement_of(ir.id), Some(Placement::Stored(_)))
    }
}
