//! One step: forward and backward over each micro-batch, then the update.

use burn::prelude::*;
use burn_shard::{AdamWConfig, Gradients, Mesh, Optimizer, Report};

use super::{Finetune, MemberSummary, Summary};
use crate::{CausalLm, Error, data::Row};

pub(super) struct Trainer {
    model: CausalLm,
    optimizer: Optimizer,
    device: Device,
    mesh: Option<Mesh>,
    micro_batch: usize,
    summary: Summary,
}

#[derive(Default)]
pub(super) struct Outcome {
    pub loss: Option<f64>,
    pub grad_norm: Option<f64>,
    pub tokens: usize,
}

impl Trainer {
    pub fn new(settings: &Finetune, model: CausalLm, device: Device, mesh: Option<Mesh>) -> Self {
        let mut optimizer = AdamWConfig::new()
            .with_weight_decay(settings.weight_decay)
            .init();
        if settings.clip > 0.0 {
            optimizer = optimizer.with_clip(settings.clip);
        }
        let members = mesh.as_ref().map_or(0, |mesh| mesh.members().len());
        Self {
            model,
            optimizer,
            device,
            mesh,
            micro_batch: settings.micro_batch.unwrap_or(settings.batch_size),
            summary: Summary {
                members: vec![MemberSummary::default(); members],
                ..Summary::default()
            },
        }
    }

    /// Takes the trainer by value, because the optimizer can only work in place on a model it owns.
    pub fn step(mut self, rows: &[&Row], lr: f64) -> Result<(Self, Outcome), String> {
        let failed = |error: burn_shard::Error| error.to_string();
        let rows: Vec<_> = rows
            .iter()
            .copied()
            .filter(|row| !row.targets.is_empty())
            .collect();
        let tokens = rows.iter().map(|row| row.target_count()).sum();
        if tokens == 0 {
            return Ok((self, Outcome::default()));
        }

        let before = self.report().map_err(failed)?;
        let (loss, grads) = self.gradients(&rows, tokens).map_err(failed)?;
        if !loss.is_finite() {
            return Err(format!("the loss is not finite ({loss})"));
        }
        let with_grads = self.report().map_err(failed)?;
        let stepped = self.optimizer.step(lr, self.model, grads);
        self.model = stepped.map_err(|rejected| rejected.to_string())?;
        let after = self.report().map_err(failed)?;

        // The ledger holds weights and moments after a step, and grew by the gradients during it.
        for (index, member) in self.summary.members.iter_mut().enumerate() {
            let [before, with_grads, after] =
                [&before, &with_grads, &after].map(|report| report.members[index].held_bytes);
            member.state_bytes = member
                .state_bytes
                .max(after + with_grads.saturating_sub(before));
        }
        let moved = after.moved_bytes() - before.moved_bytes();
        self.summary.bytes_moved_per_step = self.summary.bytes_moved_per_step.max(moved);

        let (loss, grad_norm) = (Some(loss), self.optimizer.grad_norm());
        Ok((
            self,
            Outcome {
                loss,
                grad_norm,
                tokens,
            },
        ))
    }

    /// Drops the optimizer's state, and returns the model.
    pub fn finish(mut self, parameters: usize) -> Result<(CausalLm, Summary), Error> {
        let report = self.report()?;
        for (member, counts) in self.summary.members.iter_mut().zip(&report.members) {
            member.peak_bytes = counts.peak_bytes;
        }
        let fallbacks = report.fallbacks;
        Ok((
            self.model,
            Summary {
                parameters,
                fallbacks,
                ..self.summary
            },
        ))
    }

    /// The mean loss over `tokens` targets, and its gradients.
    fn gradients(
        &self,
        rows: &[&Row],
        tokens: usize,
    ) -> Result<(f64, Gradients), burn_shard::Error> {
        let (mut grads, mut losses) = (Gradients::new(), Vec::new());
        for rows in rows.chunks(self.micro_batch) {
            let mut batch = collate(rows, (tokens as f32).recip(), &self.device);
            if let Some(mesh) = &self.mesh {
                batch = mesh.split(batch);
            }
            let (ids, targets, weights) = batch;
            let loss = self.model.loss(ids, targets, weights);
            grads.accumulate(&self.model, loss.backward());
            losses.push(loss.without_autodiff());
        }
        let losses = burn_shard::download(&Tensor::cat(losses, 0))?;
        Ok((losses.iter::<f64>().sum(), grads))
    }

    /// The mesh's ledger once all work is done. Without a mesh it is empty.
    fn report(&self) -> Result<Report, burn_shard::Error> {
        self.mesh
            .as_ref()
            .map_or_else(|| Ok(Report::default()), Mesh::report)
    }
}

/// Pads rows on the right, into ids, targets, and the weight of each target in the loss.
fn collate(
    rows: &[&Row],
    weight: f32,
    device: &Device,
) -> (Tensor<2, Int>, Tensor<2, Int>, Tensor<2>) {
    let len = rows.iter().map(|row| row.inputs.len()).max().unwrap_or(0);
    let (mut ids, mut targets, mut weights) = (Vec::new(), Vec::new(), Vec::new());
    for row in rows {
        for position in 0..len {
            let target = row.targets.get(position).copied().flatten();
            ids.push(row.inputs.get(position).copied().unwrap_or(0));
            targets.push(target.unwrap_or(0));
            weights.push(target.map_or(0.0, |_| weight));
        }
    }
    let shape = [rows.len(), len];
    (
        Tensor::from_data(TensorData::new(ids, shape), device),
        Tensor::from_data(TensorData::new(targets, shape), device),
        Tensor::from_data(TensorData::new(weights, shape), device),
    )
}
