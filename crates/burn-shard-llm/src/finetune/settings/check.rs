//! From the caller's settings to a [`RunRecipe`], or to the reason why they make no sense.

use super::{
    Finetune, Method,
    recipe::{EvalRows, Length, RunRecipe, Tuning},
};
use crate::{Devices, Error, Quantization, Setting, devices::Ranks};

const MAX_BATCH_SIZE: usize = 1 << 24;

impl Finetune {
    pub(crate) fn check(&self) -> Result<RunRecipe, Error> {
        self.check_ranges()?;
        if self.profile && self.devices == Devices::Plain {
            let needs = format!("a mesh, such as {} cpu:1", Setting::Devices);
            return Err(unused(Setting::Profile, needs));
        }
        let ranks = Ranks::new(self.mpi, self.hybrid)?;
        let length = self.length()?;
        let tuning = self.tuning()?;
        self.check_perturbation()?;
        let eval_rows = self.eval_rows()?;
        if self.allow_changed_data && !self.resume {
            return Err(unused(Setting::AllowChangedData, Setting::Resume));
        }
        Ok(RunRecipe {
            settings: self.clone(),
            ranks,
            length,
            tuning,
            eval_rows,
        })
    }

    fn check_ranges(&self) -> Result<(), Error> {
        use Setting::*;
        if self.batch_size > MAX_BATCH_SIZE {
            let problem = format!("the batch size must be at most {MAX_BATCH_SIZE}");
            return Err(BatchSize.refuse(problem));
        }
        for (setting, what, count) in [
            (Steps, "the number of steps", self.steps),
            (Epochs, "the number of epochs", self.epochs),
            (BatchSize, "the batch size", Some(self.batch_size)),
            (MicroBatch, "the micro-batch", self.micro_batch),
            (EvalEvery, "the steps between evaluations", self.eval_every),
            (SaveEvery, "the steps between checkpoints", self.save_every),
            (Keep, "the number of checkpoints to keep", self.keep),
        ] {
            if count == Some(0) {
                return Err(setting.refuse(format!("{what} must be at least 1, not 0")));
            }
        }
        let minutes = self.save_minutes;
        for (setting, what, value) in [
            (Lr, "the learning rate", self.lr.unwrap_or_default()),
            (WeightDecay, "the weight decay", self.weight_decay),
            (Clip, "the clip", self.clip),
            (SaveMinutes, "the minutes between checkpoints", minutes),
        ] {
            if !(0.0..=f64::from(f32::MAX)).contains(&value) {
                let problem = format!("{what} must be finite and not negative, not {value:?}");
                return Err(setting.refuse(problem));
            }
        }
        match self.eval_fraction {
            Some(share) if !(share > 0.0 && share < 1.0) => {
                let problem = format!("{EvalFraction} must be above 0 and below 1, not {share}");
                Err(EvalFraction.refuse(problem))
            }
            _ => Ok(()),
        }
    }

    fn length(&self) -> Result<Length, Error> {
        match (self.steps, self.epochs) {
            (Some(_), Some(_)) => Err(Error::Conflict(Setting::Steps, Setting::Epochs)),
            (Some(steps), None) => Ok(Length::Steps(steps)),
            (None, epochs) => Ok(Length::Epochs(epochs.unwrap_or(1))),
        }
    }

    fn tuning(&self) -> Result<Tuning, Error> {
        use Setting::{Adapter, AddTokens, LoraRank, Quantize};
        match (&self.adapter, &self.lora) {
            (Some(_), Some(_)) => Err(Error::Conflict(Adapter, LoraRank)),
            (Some(_), None) if self.add_tokens.is_empty() => Ok(Tuning::Adapter),
            (Some(_), None) => Err(Error::Conflict(Adapter, AddTokens)),
            (None, Some(_)) => Ok(Tuning::Lora),
            (None, None) if self.quantize == Some(Quantization::Nf4) => Err(Quantize.refuse(format!(
                "{Quantize} needs {LoraRank} or {Adapter}, because quantized weights cannot be trained"
            ))),
            (None, None) => Ok(Tuning::Full),
        }
    }

    /// Refuses an option that the method does not take.
    fn check_perturbation(&self) -> Result<(), Error> {
        use Setting::{PerturbAlpha, PerturbEps, PerturbInit, PerturbParams, PerturbSteps};
        let method = Setting::Perturb;
        let is_freelb = self.perturb == Some(Method::FreeLb);
        let climbs = is_freelb || self.perturb == Some(Method::Pgd);
        if self.perturb_params.is_some() && (self.perturb.is_none() || is_freelb) {
            let needs = format!("a {method} that moves weights");
            return Err(unused(PerturbParams, needs));
        } else if self.perturb_eps.is_some() && self.perturb.is_none() {
            return Err(unused(PerturbEps, method));
        } else if self.perturb_alpha.is_some() && !climbs {
            return Err(unused(PerturbAlpha, format!("{method} pgd or freelb")));
        } else if self.perturb_steps.is_some() && !climbs {
            return Err(unused(PerturbSteps, format!("{method} pgd or freelb")));
        } else if self.perturb_init.is_some() && !is_freelb {
            return Err(unused(PerturbInit, format!("{method} freelb")));
        }
        Ok(())
    }

    fn eval_rows(&self) -> Result<Option<EvalRows>, Error> {
        use Setting::{EvalData, EvalEvery, EvalFraction, KeepBest};
        let needs_rows = |setting| Err(unused(setting, format!("{EvalData} or {EvalFraction}")));
        match (&self.eval_data[..], self.eval_fraction) {
            ([], Some(fraction)) => Ok(Some(EvalRows::HeldOut(fraction))),
            ([], None) if self.eval_every.is_some() => needs_rows(EvalEvery),
            ([], None) if self.keep_best => needs_rows(KeepBest),
            ([], None) => Ok(None),
            (files, None) => Ok(Some(EvalRows::Files(files.to_vec()))),
            (_, Some(_)) => Err(Error::Conflict(EvalFraction, EvalData)),
        }
    }
}

fn unused(setting: Setting, needs: impl ToString) -> Error {
    let needs = needs.to_string();
    Error::Unused { setting, needs }
}
