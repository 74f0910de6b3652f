//! Weights in four bits, which a program sees as ordinary `f32` tensors.
//!
//! Their expansion is not run when it is registered. Its result keeps the packed words and the ops that are
//! still to do, which later views and casts of it join. Any other use gathers the words and runs those ops
//! anew, so neither a module nor autodiff ever keeps an expanded weight alive.

use std::{mem, sync::Arc};

use burn_ir::{BaseOperationIr, OperationIr, TensorId};
use burn_shard_kernels::{Kernel, MemberBackend};

use super::{Engine, Planned};
use crate::{error::Error, layout::Placement};

/// A loop that reshapes a tensor must not grow its list for ever.
const MAX_POSTPONED: usize = 16;

impl<B: MemberBackend> Engine<B> {
    /// Postpones an op that expands a weight, or views or casts such an expansion. Returns whether it did.
    pub(super) fn postpones(&mut self, op: &OperationIr) -> bool {
        use BaseOperationIr::{Cast, Expand, Permute, Reshape, SwapDims};
        let after = match op {
            OperationIr::Custom(custom) if custom.id == Kernel::EXPANSION => 0..1,
            OperationIr::BaseFloat(Cast(_) | Expand(_) | Permute(_) | Reshape(_) | SwapDims(_)) => {
                1..MAX_POSTPONED
            }
            _ => return false,
        };
        let Some((input, output)) = op.inputs().zip(op.outputs()).next() else {
            return false;
        };
        let mut words = match self.tensors.get(&input.id) {
            Some(Ok(tensor)) if after.contains(&tensor.postponed.len()) => tensor.clone(),
            _ => return false,
        };
        words.postponed.push(op.clone());
        self.release(input);
        self.tensors.insert(output.id, Ok(words));
        true
    }

    /// Returns a tensor with its postponed ops done, for one use. Every host must make this call.
    pub(super) fn expanded(&mut self, id: TensorId) -> Result<Planned<B>, Arc<Error>> {
        let mut tensor = self.get(id)?;
        let postponed = mem::take(&mut tensor.postponed);
        if !postponed.is_empty() {
            tensor = self.moved(tensor, Placement::Replicated);
        }
        for op in postponed {
            tensor = self.submit_op(op, vec![tensor])?.remove(0);
        }
        Ok(tensor)
    }
}
