//! The examples of a step, and the passes over their micro-batches.

use burn::prelude::*;
use burn_shard::{FreeLb, Gradients, download};

use crate::{
    CausalLm, Error, MicroBatch, Objective,
    devices::Hardware,
    rows::{Arrangement, Encoded},
};

pub(crate) struct StepBatch<'a> {
    pub hardware: &'a Hardware,
    pub objective: &'a dyn Objective,
    pub examples: &'a [Encoded],
    /// What the sum of the step's loss is divided by.
    pub count: usize,
    pub micro_batch: usize,
    pub pack: bool,
}

/// The parts of a pass's loss, which are read only once all passes are under way.
type Loss = Vec<Tensor<1>>;

impl StepBatch<'_> {
    pub fn padded_size(&self) -> usize {
        let mesh = self.hardware.mesh.as_ref();
        let parts = self.examples.chunks(self.micro_batch);
        parts
            .map(|part| Arrangement::new(part, mesh, self.pack).size())
            .sum()
    }

    /// Returns one micro-batch's share of the step's mean loss.
    fn loss(
        &self,
        model: &CausalLm,
        part: &[Encoded],
        device: &Device,
        offset: Option<Tensor<3>>,
    ) -> Tensor<1> {
        let batch = MicroBatch::new(model, part, self.hardware, self.pack, device, offset);
        self.objective.loss(&batch).sum() / self.count as f64
    }

    pub fn without_gradients(&self, model: &CausalLm) -> Loss {
        let parts = self.examples.chunks(self.micro_batch);
        parts
            .map(|part| self.loss(model, part, &self.hardware.device, None))
            .collect()
    }

    pub fn with_gradients(&self, model: &CausalLm, losses: &mut Vec<Loss>) -> Gradients {
        let device = self.hardware.device.clone().autodiff();
        let mut grads = Gradients::new();
        let mut terms = Vec::new();
        for part in self.examples.chunks(self.micro_batch) {
            let loss = self.loss(model, part, &device, None);
            grads.accumulate(model, loss.backward());
            terms.push(loss.without_autodiff());
        }
        losses.push(terms);
        grads
    }

    /// FreeLB has no clean pass of its own, so one without gradients gives the loss to report.
    pub fn freelb(
        &self,
        freelb: &FreeLb,
        model: &CausalLm,
        mut seed: u64,
        losses: &mut Vec<Loss>,
    ) -> Result<Gradients, Error> {
        losses.push(self.without_gradients(&model.valid()));
        let device = self.hardware.device.clone().autodiff();
        let mut grads = Gradients::new();
        let mut terms = Vec::new();
        for part in self.examples.chunks(self.micro_batch) {
            let rows = part.iter().flat_map(|example| &example.rows);
            let lengths: Vec<_> = rows.map(|row| row.inputs.len()).collect();
            let longest = lengths.iter().copied().max().unwrap_or(0);
            let is_token = |len| (0..longest).map(move |position| position < len);
            let tokens = lengths.iter().copied().flat_map(is_token).collect();
            let tokens =
                Tensor::from_data(TensorData::new(tokens, [lengths.len(), longest]), &device);

            let mut last = None;
            let loss = |offset| {
                let loss = self.loss(model, part, &device, Some(offset));
                last = Some(loss.clone().without_autodiff());
                loss
            };
            let width = model.architecture().width;
            grads.merge(freelb.gradients(model, tokens, width, seed, loss)?);
            terms.extend(last);
            // Each row has a seed of its own, wherever the micro-batches end.
            seed = seed.wrapping_add(lengths.len() as u64);
        }
        losses.push(terms);
        Ok(grads)
    }
}

pub(crate) fn read(loss: Loss, what: &str) -> Result<f64, Error> {
    match download(&Tensor::cat(loss, 0))?.iter::<f64>().sum::<f64>() {
        loss if loss.is_finite() => Ok(loss),
        loss => Err(Error::NonFinite(format!(
            "the {what} is not finite ({loss})"
        ))),
    }
}
