//! One step: its passes over each micro-batch, then the update.

use std::collections::BTreeMap;

use burn::{module::ParamGroup, prelude::*};
use burn_shard::{
    Checkpoint, Gradients, NamedParams, Optimizer, Perturbation, Policy, Profile, Report,
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::batch::{StepBatch, read};
use crate::{
    CausalLm, Error, MemberSummary, Objective, Shard, StepMetrics, Summary,
    devices::Hardware,
    finetune::{
        folder::Saved,
        identity::Choices,
        prepare::{PreparedRun, Training},
        settings::RunRecipe,
    },
    rows::Encoded,
};

/// The most times that the default size of FGM or PGD is halved.
const MAX_HALVINGS: i32 = 20;
/// A loss below this is mostly rounding, and so is its rise.
const LEAST_LOSS: f64 = 1e-3;
/// PGD's default step, as a share of its size.
const PGD_STEP: f64 = 0.3;

pub(crate) struct Trainer<'a> {
    recipe: &'a RunRecipe,
    pub objective: &'a dyn Objective,
    hardware: &'a Hardware,
    training: Training,
    /// `None` only during an update, which can work in place only on a model that it owns.
    model: Option<CausalLm>,
    pub optimizer: Optimizer,
    pub summary: Summary,
    /// The fallbacks from before a resume, which the mesh has not counted.
    earlier_fallbacks: BTreeMap<String, u64>,
    /// How often the default size of FGM or PGD has been halved.
    pub halvings: i32,
    /// The profile of the last step, until it is taken.
    pub profile: Option<Profile>,
    /// The most tokens, with padding, of a step that was measured.
    measured_size: usize,
}

impl<'a> Trainer<'a> {
    pub fn new(
        prepared: &'a PreparedRun,
        choices: &Choices,
        objective: &'a dyn Objective,
        model: CausalLm,
    ) -> Result<Self, Error> {
        let recipe = &prepared.recipe;
        Ok(Self {
            recipe,
            objective,
            hardware: &prepared.hardware,
            training: recipe.training(model.architecture(), choices)?,
            model: Some(model),
            optimizer: recipe.optimizer()?,
            summary: Summary::default(),
            earlier_fallbacks: BTreeMap::new(),
            halvings: 0,
            profile: None,
            measured_size: 0,
        })
    }

    pub fn model(&self) -> &CausalLm {
        self.model.as_ref().expect("no update is under way")
    }

    pub fn resume(&mut self, saved: &Saved) -> Result<(), Error> {
        self.summary = saved.bookmark.summary.clone();
        self.earlier_fallbacks = self.summary.fallbacks.clone();
        self.halvings = saved.bookmark.halvings;
        let model = self.model.as_mut().expect("no update is under way");
        saved.load(model, &mut self.optimizer)
    }

    /// Takes an earlier step's weights, for an export.
    pub fn go_back_to(&mut self, checkpoint: &Checkpoint) -> Result<(), Error> {
        Ok(checkpoint.load_weights(self.model.as_mut().expect("no update is under way"))?)
    }

    pub fn set_policy(&mut self) -> Result<(), Error> {
        if let (Shard::Optimizer, Some(model)) = (self.recipe.shard, &mut self.model) {
            model.set_policy(ParamGroup::all(), Policy::Whole)?;
        }
        Ok(())
    }

    /// Takes a step on examples that have targets. `before_update` is called before any weight changes.
    pub fn step(
        &mut self,
        step: usize,
        is_last: bool,
        examples: &[Encoded],
        lr: f64,
        before_update: &mut dyn FnMut() -> Result<(), Error>,
    ) -> Result<StepMetrics, Error> {
        let tokens = examples.iter().map(Encoded::target_count).sum();
        let mut metrics = StepMetrics {
            step,
            lr,
            tokens,
            ..StepMetrics::default()
        };
        if tokens == 0 {
            if is_last {
                // The peaks and the fallbacks, for the steps since the last report.
                let report = self.hardware.report()?;
                self.measure(&report, &report, &report);
            }
            return before_update().map(|()| metrics);
        }
        let batch = StepBatch {
            hardware: self.hardware,
            objective: self.objective,
            examples,
            count: self.objective.mean().count(examples),
            micro_batch: self.recipe.passes().micro_batch,
            pack: self.recipe.pack,
        };
        let failed = |error: Error| Error::Step {
            step,
            source: Box::new(error),
        };

        // A report waits for the devices, so only the steps that can add to the summary take any.
        let size = batch.padded_size();
        let hardware = self.hardware;
        let is_measured = is_last || size > self.measured_size;
        self.measured_size = self.measured_size.max(size);
        let report = || is_measured.then(|| hardware.report()).transpose();

        let before = report()?;
        let is_profiled = is_last && self.recipe.profile;
        let profiled = hardware.mesh.as_ref().filter(|_| is_profiled);
        if let Some(mesh) = profiled {
            mesh.set_profiling(true)?;
        }
        let (grads, halvings) = self.passes(&batch, &mut metrics).map_err(failed)?;
        let with_grads = report()?;
        before_update()?;
        self.update(&batch, grads, &mut metrics).map_err(failed)?;
        self.halvings = halvings;
        if let (Some(before), Some(with_grads), Some(after)) = (before, with_grads, report()?) {
            self.summary.collectives_per_step = after.collectives - before.collectives;
            self.profile = after.profile.clone();
            self.measure(&before, &with_grads, &after);
        }
        if let Some(mesh) = profiled {
            mesh.set_profiling(false)?;
        }
        Ok(metrics)
    }

    /// Returns the step's gradients, and the halvings so far, which count only once the step is taken.
    fn passes(
        &mut self,
        batch: &StepBatch<'_>,
        metrics: &mut StepMetrics,
    ) -> Result<(Gradients, i32), Error> {
        let mut halvings = self.halvings;
        let model = self.model.as_mut().expect("no update is under way");
        let mut losses = Vec::new();
        let mut grads = match &self.training {
            Training::Plain => batch.with_gradients(model, &mut losses),
            Training::Weights(method) => {
                method.gradients(model, |model| batch.with_gradients(model, &mut losses))?
            }
            Training::Shrinking { method, alpha } => loop {
                let method = halved(method, halvings, *alpha);
                let grads =
                    method.gradients(model, |model| batch.with_gradients(model, &mut losses))?;
                let clean = read(losses[0].clone(), "loss")?;
                let perturbed = read(losses[losses.len() - 1].clone(), "perturbed loss");
                let is_mild =
                    perturbed.is_ok_and(|loss| loss - clean < 0.5 * clean.abs().max(LEAST_LOSS));
                if is_mild || halvings >= MAX_HALVINGS {
                    break grads;
                }
                halvings += 1;
                losses.clear();
            },
            Training::FreeLb(freelb) => {
                let seed =
                    xxh3_64_with_seed(&(metrics.step as u64).to_le_bytes(), self.recipe.seed);
                batch.freelb(freelb, model, seed, &mut losses)?
            }
            Training::Mezo(_) => {
                metrics.loss = Some(read(batch.without_gradients(&model.valid()), "loss")?);
                return Ok((Gradients::new(), halvings));
            }
        };
        let clean = losses.remove(0);
        if let Some(perturbed) = losses.pop() {
            // If the model itself is at fault, the error should not blame the perturbation.
            let read_clean = |error| read(clean.clone(), "loss").and(Err(error));
            metrics.perturbed_loss = Some(read(perturbed, "perturbed loss").or_else(read_clean)?);
        }
        clean.into_iter().for_each(|part| grads.add_loss(part));
        Ok((grads, halvings))
    }

    fn update(
        &mut self,
        batch: &StepBatch<'_>,
        grads: Gradients,
        metrics: &mut StepMetrics,
    ) -> Result<(), Error> {
        if let (Training::Mezo(mezo), Some(model)) = (&self.training, &mut self.model) {
            let loss = |model: &CausalLm| Tensor::cat(batch.without_gradients(model), 0);
            let measured = mezo.step(metrics.step as u64, metrics.lr, model, loss)?;
            metrics.perturbed_loss = Some(measured.losses[1]);
            metrics.grad_norm = Some(measured.slope.abs());
            return Ok(());
        }
        let model = self.model.take().expect("no update is under way");
        match self.optimizer.step(metrics.lr, model, grads) {
            Ok(model) => self.model = Some(model),
            Err(rejected) => {
                let error = rejected.error().clone();
                self.model = Some(rejected.into_module());
                return Err(error.into());
            }
        }
        metrics.loss = self.optimizer.loss();
        metrics.grad_norm = self.optimizer.grad_norm();
        Ok(())
    }

    /// The ledger holds weights and moments after a step, and grew by the gradients during it.
    fn measure(&mut self, before: &Report, with_grads: &Report, after: &Report) {
        let summary = &mut self.summary;
        if summary.members.len() != after.members.len() {
            summary.members = vec![MemberSummary::default(); after.members.len()];
        }
        for (index, member) in summary.members.iter_mut().enumerate() {
            let held = |report: &Report| {
                report.members[index].held_bytes + report.members[index].offloaded_bytes
            };
            let state = held(after) + held(with_grads).saturating_sub(held(before));
            let peaks = &after.members[index];
            member.state_bytes = member.state_bytes.max(state);
            member.peak_bytes = member.peak_bytes.max(peaks.peak_bytes);
            member.offloaded_bytes = member.offloaded_bytes.max(peaks.peak_offloaded_bytes);
        }
        let moved = after.moved_bytes() - before.moved_bytes();
        summary.bytes_moved_per_step = summary.bytes_moved_per_step.max(moved);
        summary.fallbacks = self.earlier_fallbacks.clone();
        for (op, count) in &after.fallbacks {
            *summary.fallbacks.entry(op.clone()).or_default() += count;
        }
        summary.kernels = after.kernels.clone();
    }
}

/// Returns FGM or PGD with a size of 1, halved this often.
fn halved(method: &Perturbation, times: i32, alpha: Option<f64>) -> Perturbation {
    let eps = 0.5f64.powi(times);
    let alpha = alpha.unwrap_or(PGD_STEP * eps);
    method.clone().with_eps(eps).with_alpha(alpha)
}
