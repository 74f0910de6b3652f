//! The end of a run: its model, its adapter and its summary.

use std::path::{Path, PathBuf};

use burn_shard::{Checkpoint, Consolidation};

use super::{Session, card::replace_card, saver::Reason, state::RunState};
use crate::{
    Error, Event, Outcome, Summary, Warning,
    finetune::folder::{ADAPTER, MODEL, patiently},
    hf::consolidate,
};

impl Session<'_> {
    pub(crate) fn finish(&mut self) -> Result<Outcome, Error> {
        let model = self.recipe.out.join(MODEL);
        (self.notify)(Event::Status(&format!("writing {}", model.display())));
        let checkpoint = (self.recipe.keeps_checkpoints())
            .then(|| self.save_now(Reason::Asked))
            .transpose()?;
        match self.state.best.clone() {
            None => self.export(self.state.step, checkpoint)?,
            Some(best) if best.folder.is_some() => self.export(best.step, best.folder)?,
            Some(best) => {
                let step = best.step;
                (self.notify)(Event::Warning(Warning::BestOnlyInExport { model, step }));
            }
        }

        let metrics = self.state.output.metrics()?;
        let losses = Vec::from_iter(metrics.iter().filter_map(|line| line.loss));
        let ends = losses.first().zip(losses.last());
        let summary = Summary {
            steps: self.state.step,
            parameters: self.prepared.plan.parameters,
            trainable_parameters: self.prepared.plan.trainable,
            revision: self.prepared.pretrained.commit().map(str::to_owned),
            losses: ends.map(|(first, last)| [*first, *last]),
            first_eval_loss: metrics.iter().find_map(|line| line.eval_loss),
            ..self.state.summary()
        };
        patiently(self.notify, || self.state.output.plot())?;
        patiently(self.notify, || self.state.output.finish(&summary))?;
        self.state.clean_up_checkpoints()?;
        Ok(Outcome::Finished(summary))
    }

    /// Exports a step from its checkpoint, or else from the weights as they are.
    fn export(&mut self, step: usize, checkpoint: Option<PathBuf>) -> Result<(), Error> {
        let options = Consolidation::new().with_precision(self.recipe.export_dtype);
        self.write(MODEL, |state, folder| {
            let Some(checkpoint) = &checkpoint else {
                return consolidate(state.weights(Some(step))?, folder, options);
            };
            Checkpoint::open(checkpoint)?.consolidate(folder, options)?;
            // The checkpoint may be from before a resume with other settings.
            replace_card(folder, &state.card.of_model(Some(step)))
        })?;
        if !self.recipe.has_adapters() {
            return Ok(());
        }
        if let Some(earlier) = checkpoint.filter(|_| step != self.state.step) {
            self.has_gone_back = true;
            self.state.trainer.go_back_to(&Checkpoint::open(earlier)?)?;
        }
        let lora = &self.recipe.lora;
        let base = &self.prepared.pretrained;
        self.write(ADAPTER, |state, folder| {
            match (lora, &base.adapter) {
                (Some(lora), _) => lora.export(state.trainer.model(), base, folder)?,
                (_, Some(adapter)) => adapter.export(state.trainer.model(), base, folder)?,
                (None, None) => unreachable!("the run has adapters"),
            }
            replace_card(folder, &state.card.of_adapter(step))
        })
    }

    fn write(
        &mut self,
        name: &str,
        write: impl Fn(&RunState<'_>, &Path) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let state = &self.state;
        let mut exports = self.state.output.exports.clone();
        let kept = patiently(self.notify, || {
            exports.write(name, |folder| write(state, folder))
        })?;
        self.state.output.exports = exports;
        for path in kept {
            (self.notify)(Event::Warning(Warning::EditedFileKept(path)));
        }
        Ok(())
    }
}
