//! A step, in two halves: one that checks everything and changes no weight, and one that cannot fail.

use burn_shard_backend::Target;

use super::{
    Gradients, Optimizer, Rule, Setting,
    gradients::{check_none_foreign, fitted},
};
use crate::{
    Error, Placement,
    params::{Entry, Params, Role},
    tensor::{AnyTensor, read_numbers, site},
};

struct Update {
    entry: usize,
    grad: AnyTensor,
    setting: Setting,
    /// Where the weight must return to. The fused kernel's rule sees to that without being told.
    home: Option<Placement>,
}

impl Optimizer {
    pub(super) fn step_params(
        &mut self,
        lr: f64,
        params: &mut Params,
        mut grads: Gradients,
    ) -> Result<(), Error> {
        let terms = std::mem::take(&mut grads.loss);
        params.check_none_lost_its_adapter()?;
        params.store_deferred();
        let updates = self.survey(params, grads)?;
        let squares = updates.iter().map(|update| update.grad.sum_squares());
        let numbers = read_numbers(squares.chain(terms).collect())?;
        let (squares, terms) = numbers.split_at(updates.len());

        let loss = terms.iter().copied().reduce(|sum, term| sum + term);
        if let Some(loss) = loss.filter(|loss| !loss.is_finite()) {
            return Err(Error::NonFiniteLoss { loss });
        }
        if let Some(index) = squares.iter().position(|square| !square.is_finite()) {
            let name = params.entries[updates[index].entry].name().to_owned();
            return Err(Error::NonFiniteGradient { name });
        }
        let norm = squares.iter().sum::<f64>().sqrt();
        let scale = self
            .clip
            .map_or(1.0, |clip| (clip / (norm + 1e-6)).min(1.0));
        (self.grad_norm, self.loss) = (Some(norm), loss);

        let last = updates.len() - 1;
        for (index, update) in updates.into_iter().enumerate() {
            let entry = &mut params.entries[update.entry];
            self.apply(lr, scale, entry, update);
            // The read has left the members idle, so the first batches are small. After the last, the
            // caller may send no ops for a while.
            if (index + 1).is_power_of_two() || index == last {
                site::send_ops(&entry.device());
            }
        }
        for entry in params.entries.iter_mut().filter(|entry| entry.frozen) {
            if entry.fields.len() > 1 {
                // Burn's own freezing may have reached only one field of a declared tie.
                entry.set_frozen(true);
            }
            if let Some(state) = self.state.get_mut(entry.name()) {
                // It waits there for the weight to be unfrozen, or else where it is.
                let _ = state.move_to(&site::waiting_room(&entry.device()));
            }
        }
        Ok(())
    }

    fn survey(&mut self, params: &Params, mut grads: Gradients) -> Result<Vec<Update>, Error> {
        let mut updates = Vec::new();
        let entries = params.entries.iter().zip(self.settings(params)?);
        for (index, (entry, setting)) in entries.enumerate() {
            if entry.role != Role::Weight {
                continue;
            }
            let grad = grads.sums.remove(&entry.id);
            if entry.frozen {
                continue;
            }
            if entry.stranded || grads.stranded.contains(&entry.id) {
                return Err(entry.error(
                    "it is the result of an op, such as `to_device`, so it gets no gradient; move \
                     modules with `move_to` or `Mesh::shard`",
                ));
            }
            let Some(grad) = grad else { continue };
            let grad = fitted(grad, entry)?;
            if let Some(state) = self.state.get_mut(entry.name()) {
                if state.owner.is_some_and(|owner| owner != entry.lasting_id()) {
                    return Err(entry.error(
                        "the optimizer holds state of this name for another module's weight: give \
                         each module its own optimizer, or call `Optimizer::hand_over` if this module \
                         replaces that one",
                    ));
                }
                if state.shape != entry.shape {
                    let (own, other) = (&entry.shape, &state.shape);
                    return Err(entry.error(format!(
                        "its shape is {own:?}, but its optimizer state has {other:?}: after \
                         `resize_param`, call `Optimizer::resize_state`"
                    )));
                }
                let (was, now) = (state.rule.kind(), setting.rule.kind());
                if was != now {
                    return Err(entry.error(format!(
                        "it has the state of {was}, but is now to be updated by {now}"
                    )));
                }
                state
                    .move_to(&entry.device())
                    .map_err(|error| entry.error(error))?;
            }
            let is_placed_by_rule =
                matches!(setting.rule, Rule::Fused(_)) && entry.mask().is_none();
            let home = if is_placed_by_rule {
                None
            } else {
                entry.value().placement()?
            };
            updates.push(Update {
                entry: index,
                grad,
                setting,
                home,
            });
        }
        check_none_foreign(grads.sums.len())?;
        if updates.is_empty() {
            let reason = "no trainable parameter has a gradient: is the module frozen, or on a device without autodiff?";
            return Err(Error::InvalidArgument(reason.to_owned()));
        }
        Ok(updates)
    }

    fn apply(&mut self, lr: f64, scale: f64, entry: &mut Entry, update: Update) {
        if update.home.is_some() {
            // The state of Burn's optimizers takes the placement of the gradient.
            update.grad.place(Target::OptimizerState);
        }
        entry.keep_lasting_id();
        let (weight, context) = entry.take();
        let kept = entry.mask().map(|mask| (mask, weight.clone()));
        let state = self.state.remove(entry.name());
        let Setting { rule, lr_scale } = update.setting;
        let (mut weight, state) = rule.update(lr * lr_scale, scale, weight, update.grad, state);
        if let Some((mask, kept)) = kept {
            weight = weight.replace_where(mask, kept);
        }
        if update.home.is_some() {
            weight.place_as(update.home);
        }
        if let Some(mut state) = state {
            state.owner = Some(entry.lasting_id());
            self.state.insert(entry.name().to_owned(), state);
        }
        entry.set(weight, &context);
    }
}
