//! The end of a run: its model, its adapter and its summary.

use std::path::{Path, PathBuf};

use burn_shard::{Checkpoint, Consolidation};

use super::Session;
use crate::{
    Error, Event, ExportDtype, Outcome, Summary,
    finetune::{
        card::replace_card,
        disk::{is_full, patiently},
    },
    hf::consolidate,
};

impl Session<'_> {
    pub(super) fn finish(mut self) -> Result<Outcome, Error> {
        let status = format!("writing {}", self.settings.out.join("model").display());
        (self.notify)(Event::Status(&status));
        let checkpoint = (self.settings.keeps_checkpoints())
            .then(|| self.save_now())
            .transpose()?;
        let best = self.state.best.clone();
        let best_folder = best.as_ref().map(|best| best.folder.clone());
        if let Err(error) = self.write_model(best_folder.or(checkpoint)) {
            // A value may not fit the dtype, which must not cost the run.
            if self.settings.export_dtype != ExportDtype::F32 && !is_full(&error) {
                let folder = self.save_now()?;
                (self.notify)(Event::Warning(&format!(
                    "the run is saved in {}: finish it with --resume and another --export-dtype",
                    folder.display()
                )));
            }
            return Err(error);
        }
        if self.settings.has_adapters() {
            if let Some(best) = best.as_ref().filter(|best| best.step != self.state.step) {
                self.state
                    .trainer
                    .go_back_to(&Checkpoint::open(&best.folder)?)?;
            }
            self.write_adapter()?;
        }
        self.state.clean_up_checkpoints()?;
        let (state, pretrained) = (&self.state, &self.inputs.pretrained);
        let summary = Summary {
            steps: state.step,
            parameters: self.inputs.plan.parameters,
            trainable_parameters: self.inputs.plan.trainable,
            revision: pretrained.commit().map(str::to_owned),
            best_step: best.as_ref().map(|best| best.step),
            best_eval_loss: best.map(|best| best.loss),
            ..state.trainer.summary.clone()
        };
        patiently(self.notify, || state.output.plot())?;
        patiently(self.notify, || state.output.finish(&summary))?;
        Ok(Outcome::Finished(summary))
    }

    /// From a checkpoint, or else from the weights as they are.
    fn write_model(&mut self, checkpoint: Option<PathBuf>) -> Result<(), Error> {
        let (state, options) = (
            &self.state,
            Consolidation::new().with_precision(self.settings.export_dtype),
        );
        let write = |folder: &Path| {
            let Some(checkpoint) = &checkpoint else {
                return consolidate(state.weights()?, folder, options);
            };
            Checkpoint::open(checkpoint)?.consolidate(folder, options)?;
            // The checkpoint may be from before a resume with other settings.
            replace_card(folder, &state.card.of_model())
        };
        patiently(self.notify, || state.output.replace("model", write))
    }

    fn write_adapter(&mut self) -> Result<(), Error> {
        let (state, base) = (&self.state, &self.inputs.pretrained);
        let write = |folder: &Path| {
            match (&self.settings.lora, &base.adapter) {
                (Some(lora), _) => lora.export(state.trainer.model(), base, folder)?,
                (_, Some(adapter)) => adapter.export(state.trainer.model(), base, folder)?,
                (None, None) => unreachable!("the run has adapters"),
            }
            replace_card(folder, &state.card.of_adapter())
        };
        patiently(self.notify, || state.output.replace("adapter", write))
    }
}
