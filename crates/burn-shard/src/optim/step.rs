//! A step, in two halves: one that checks everything and changes no weight, and one that cannot fail.
//!
//! A fused rule writes over a weight, so in the first half each host works out the most that the updates
//! will add to each member, and makes that room or refuses. No op is then refused room until the last
//! update, so an estimate that falls short exceeds the limit but loses no weight. The needs and panics of
//! Burn's optimizers cannot be predicted, so the first half computes their results beside the old values.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::tensor::{DType, Device, Tensor};
use burn_shard_backend::{Cause, Target, Use};

use super::{
    Gradients, Optimizer, UpdateRule, WeightState,
    gradients::{check_none_foreign, fitted},
};
use crate::{
    Error, Placement,
    params::{Entry, Params},
    tensor::{
        AnyTensor, read_numbers,
        site::{self, Room, Watch},
    },
};

/// The tensors of a weight's size that an update makes on the way: for a mask, the new values before and
/// after it is applied, and for a weight in half precision, three of twice its size.
const SCRATCH_FOR_MASK: u64 = 2;
const SCRATCH_FOR_HALF: u64 = 6;

struct Update {
    entry: usize,
    grad: AnyTensor,
    rule: UpdateRule,
    lr: f64,
    /// The placement that the weight must return to. `None` if the fused kernel keeps it there.
    home: Option<Placement>,
    /// The state to start from, if the optimizer has none yet.
    initial: Option<WeightState>,
}

/// A new weight and its state.
type Updated = (AnyTensor, Option<WeightState>);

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
        let updates = self.survey(lr, params, grads)?;
        let (norm, loss) = measure(params, &updates, terms)?;
        let clipped = |clip: f64| (clip / (norm + 1e-6)).min(1.0);
        let grad_scale = self.clip.map_or(1.0, clipped);
        let is_fused = |update: &Update| matches!(update.rule, UpdateRule::Fused(_));
        let (in_place, others): (Vec<_>, _) = updates.into_iter().partition(is_fused);
        let computed = self.compute_beside(grad_scale, params, others)?;
        place_initial_states(params, &in_place)?;
        let _room = self.find_room(params, &in_place)?;

        for (index, updated) in computed {
            let entry = &mut params.entries[index];
            self.install(entry, &entry.device(), updated);
        }
        self.update_in_place(grad_scale, params, in_place);
        self.grad_norm = Some(norm);
        self.loss = loss;
        params.settle_statistics(|_| true);
        for entry in params.entries.iter_mut().filter(|entry| entry.frozen) {
            if entry.fields.len() > 1 {
                // Burn's own freezing may have reached only one field of a declared tie.
                entry.set_frozen(true);
            }
            if let Some(state) = self.state.get_mut(entry.name()) {
                // If the move fails, the state waits where it is.
                let _ = state.move_to(&site::waiting_room(&entry.device()));
            }
        }
        Ok(())
    }

    fn survey(
        &mut self,
        lr: f64,
        params: &Params,
        mut grads: Gradients,
    ) -> Result<Vec<Update>, Error> {
        let mut updates = Vec::new();
        let entries = params.entries.iter().zip(self.settings(params)?);
        for (index, (entry, setting)) in entries.enumerate() {
            if !entry.is_weight() {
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
            if entry.dtype() == DType::F16 {
                return Err(entry.error(
                    "it is in F16, in which small gradients underflow to zero: hold it in F32 or BF16",
                ));
            }
            let grad = fitted(grad, entry)?;
            if let Some(state) = self.state.get_mut(entry.name()) {
                check_state_fits(state, entry, &setting.rule)?;
                state.move_to(&entry.device()).map_err(|e| entry.error(e))?;
            }
            let is_placed_by_rule = matches!(setting.rule, UpdateRule::Fused(_))
                && entry.mask().is_none()
                && !entry.value().is_half();
            let home = if is_placed_by_rule {
                None
            } else {
                entry.value().placement()?
            };
            let initial = match self.state.get(entry.name()) {
                Some(_) => None,
                None => setting.rule.initial(&entry.value()),
            };
            updates.push(Update {
                entry: index,
                grad,
                rule: setting.rule,
                lr: lr * setting.lr_scale,
                home,
                initial,
            });
        }
        check_none_foreign(grads.sums.len())?;
        if updates.is_empty() {
            let reason = "no trainable parameter has a gradient: is the module frozen, or on a device without autodiff?";
            return Err(Error::invalid(reason));
        }
        Ok(updates)
    }

    /// Holds the old weights and state until all the new ones are known to be there, and finite.
    fn compute_beside(
        &self,
        grad_scale: f64,
        params: &Params,
        updates: Vec<Update>,
    ) -> Result<Vec<(usize, Updated)>, Error> {
        let watch = Watch::from_now(updates.iter().map(|update| update.grad.device()))?;
        let mut computed = Vec::new();
        for update in updates {
            let index = update.entry;
            let kind = update.rule.kind();
            let entry = &params.entries[index];
            let state = self.state.get(entry.name()).cloned();
            let compute = || update.compute(grad_scale, entry.value(), entry.mask(), state);
            // Burn's optimizers panic at a weight that they do not take.
            let updated = catch_unwind(AssertUnwindSafe(compute)).map_err(|panic| {
                let cause = Cause::of_panic(&*panic);
                entry.error(format!("{kind} cannot update it: {cause}"))
            })?;
            computed.push((index, updated));
        }
        let squares = computed.iter().map(|(_, (weight, _))| weight.sum_squares());
        let squares = read_numbers(squares.collect())?;
        watch.check()?;
        match squares.iter().position(|square| !square.is_finite()) {
            Some(index) => Err(Error::NonFiniteUpdate {
                name: params.entries[computed[index].0].name().to_owned(),
            }),
            None => Ok(computed),
        }
    }

    fn find_room(&self, params: &mut Params, updates: &[Update]) -> Result<Room, Error> {
        let uses_of = |update: &Update| {
            let entry = &mut params.entries[update.entry];
            let state = update.initial.as_ref().or(self.state.get(entry.name()));
            let moments = state.into_iter().flat_map(WeightState::moments);
            let mut uses: Vec<_> = moments.map(AnyTensor::overwritten).collect();
            if let (grad, Use::Overwritten) = update.grad.overwritten() {
                uses.push((grad, Use::Consumed));
            }
            let mut scratch = entry.mask().map_or(0, |_| SCRATCH_FOR_MASK);
            if entry.value().is_half() {
                scratch = SCRATCH_FOR_HALF + 2 * scratch;
            }
            uses.extend(entry.uses_in_update(scratch));
            uses
        };
        let devices = updates.iter().map(|update| update.grad.device());
        Room::find(devices, || updates.iter().flat_map(uses_of).collect())
    }

    fn update_in_place(&mut self, grad_scale: f64, params: &mut Params, updates: Vec<Update>) {
        let count = updates.len();
        for (done, mut update) in (1..).zip(updates) {
            let entry = &mut params.entries[update.entry];
            let state = self.state.remove(entry.name()).or(update.initial.take());
            let (weight, context) = entry.take();
            let updated = update.compute(grad_scale, weight, entry.mask(), state);
            self.install(entry, &context, updated);
            // The read has left the members idle, so the first batches are small. After the last, the
            // caller may send no ops for a while.
            if usize::is_power_of_two(done) || done == count {
                site::send_ops(&context);
            }
        }
    }

    fn install(&mut self, entry: &mut Entry, context: &Device, (weight, state): Updated) {
        entry.set(weight, context);
        entry.keep_lasting_id();
        match state {
            Some(mut state) => {
                state.owner = Some(entry.lasting_id());
                self.state.insert(entry.name().to_owned(), state)
            }
            None => self.state.remove(entry.name()),
        };
    }
}

impl Update {
    fn compute(
        self,
        grad_scale: f64,
        weight: AnyTensor,
        mask: Option<&AnyTensor>,
        state: Option<WeightState>,
    ) -> Updated {
        if self.home.is_some() {
            // The state of Burn's optimizers takes the placement of the gradient.
            self.grad.place(Target::OptimizerState);
        }
        let kept = mask.map(|mask| (mask, weight.clone()));
        let rule = self.rule;
        let (mut weight, state) = rule.update(self.lr, grad_scale, weight, self.grad, state);
        if let Some((mask, kept)) = kept {
            weight = weight.replace_where(mask, kept);
        }
        if self.home.is_some() {
            weight.place_as(self.home);
        }
        (weight, state)
    }
}

fn check_state_fits(state: &WeightState, entry: &Entry, rule: &UpdateRule) -> Result<(), Error> {
    if state.owner.is_some_and(|owner| owner != entry.lasting_id()) {
        return Err(entry.error(
            "the optimizer holds state of this name for another module's weight: give each module its \
             own optimizer, or call `Optimizer::hand_over` if this module replaces that one",
        ));
    }
    if state.shape != entry.shape {
        return Err(entry.error(format!(
            "its shape is {:?}, but its optimizer state has {:?}: after `resize_param`, call \
             `Optimizer::resize_state`",
            entry.shape, state.shape
        )));
    }
    let [was, now] = [&state.rule, rule].map(UpdateRule::kind);
    if was != now {
        let problem = format!("it has the state of {was}, but is now to be updated by {now}");
        return Err(entry.error(problem));
    }
    Ok(())
}

/// Reads the gradients' norm and the loss at once. They and the running statistics must be finite.
fn measure(
    params: &Params,
    updates: &[Update],
    terms: Vec<Tensor<1>>,
) -> Result<(f64, Option<f64>), Error> {
    let statistics: Vec<_> = params.statistics().collect();
    let squares = updates.iter().map(|update| update.grad.sum_squares());
    let squares = squares.chain(statistics.iter().map(|entry| entry.value().sum_squares()));
    let numbers = read_numbers(squares.chain(terms).collect())?;
    let (squares, terms) = numbers.split_at(updates.len() + statistics.len());
    let (squares, of_statistics) = squares.split_at(updates.len());

    let loss = terms.iter().copied().reduce(|sum, term| sum + term);
    if let Some(loss) = loss.filter(|loss| !loss.is_finite()) {
        return Err(Error::NonFiniteLoss { loss });
    }
    if let Some(index) = squares.iter().position(|square| !square.is_finite()) {
        let name = params.entries[updates[index].entry].name().to_owned();
        return Err(Error::NonFiniteGradient { name });
    }
    if let Some(index) = of_statistics.iter().position(|square| !square.is_finite()) {
        let name = statistics[index].name().to_owned();
        return Err(Error::NonFiniteUpdate { name });
    }
    Ok((squares.iter().sum::<f64>().sqrt(), loss))
}

/// Gives new states their memory before any weight changes, since a device may have none. A mesh that
/// offloads is passed over, because it would only write their zeros out.
fn place_initial_states(params: &Params, updates: &[Update]) -> Result<(), Error> {
    for update in updates {
        let entry = &params.entries[update.entry];
        let moments = update.initial.iter().flat_map(WeightState::moments);
        for moment in moments.filter(|moment| !site::offloads(&moment.device())) {
            moment.place_now(Target::OptimizerState).map_err(|e| {
                entry.error(format!("there is no room for its optimizer state: {e}"))
            })?;
        }
    }
    Ok(())
}
