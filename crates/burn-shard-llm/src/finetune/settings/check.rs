//! From the caller's settings to a [`RunRecipe`], or to the reason why they make no sense.

use super::{
    Finetune, Method,
    perturb::{Ascent, Perturb, WeightMove},
    recipe::*,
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
        Ok(RunRecipe {
            model: self.model.clone(),
            revision: self.revision.clone(),
            chat_template: self.chat_template.clone(),
            out: self.out.clone(),
            seed: self.seed,
            data: Data {
                files: self.data.clone(),
                format: self.data_format,
                columns: self.columns.clone(),
                seq_len: self.seq_len,
                long_rows: self.long_rows,
                allow_dropped: self.allow_dropped,
                shuffle: self.shuffle,
            },
            compute: Compute {
                devices: self.devices.clone(),
                ranks: Ranks::new(self.mpi, self.hybrid)?,
                shard: self.shard,
                precision: self.precision,
                offload: self.offload.clone(),
                memory_limit: self.memory_limit,
                profile: self.profile,
            },
            batching: Batching {
                batch_size: self.batch_size,
                micro_batch: self.micro_batch,
                recompute: self.recompute,
                pack: self.pack,
            },
            length: self.length()?,
            tuning: self.tuning()?,
            freeze: self.freeze.clone(),
            freeze_slices: self.freeze_slices.clone(),
            update: UpdateRule {
                lr: self.lr,
                lr_scales: self.lr_scales.clone(),
                schedule: self.schedule,
                warmup: self.warmup,
                weight_decay: self.weight_decay,
                clip: self.clip,
                perturb: self.perturbation()?,
            },
            validation: self.validation()?,
            saving: SavePolicy {
                every: self.save_every,
                minutes: self.save_minutes,
                keep: self.keep,
                resume: self.resumption()?,
                export_dtype: self.export_dtype,
            },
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
        for (setting, what, value) in [
            (Lr, "the learning rate", self.lr.unwrap_or_default()),
            (WeightDecay, "the weight decay", self.weight_decay),
            (Clip, "the clip", self.clip),
            (
                SaveMinutes,
                "the minutes between checkpoints",
                self.save_minutes,
            ),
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
        let add_tokens = self.add_tokens.clone();
        let quantize = self.quantize;
        match (self.adapter.clone(), self.lora.clone()) {
            (Some(_), Some(_)) => Err(Error::Conflict(Adapter, LoraRank)),
            (Some(_), None) if !add_tokens.is_empty() => Err(Error::Conflict(Adapter, AddTokens)),
            (Some(folder), None) => Ok(Tuning::Adapter { folder, quantize }),
            (None, Some(lora)) => Ok(Tuning::Lora { lora, add_tokens, quantize }),
            (None, None) if quantize == Some(Quantization::Nf4) => Err(Quantize.refuse(format!(
                "{Quantize} needs {LoraRank} or {Adapter}, because quantized weights cannot be trained"
            ))),
            (None, None) => Ok(Tuning::Full { add_tokens }),
        }
    }

    fn perturbation(&self) -> Result<Option<Perturb>, Error> {
        let eps = self.perturb_eps;
        let init = self.perturb_init;
        let params = self.perturb_params.clone();
        let weights = WeightMove { params, eps };
        let ascent = Ascent {
            alpha: self.perturb_alpha,
            steps: self.perturb_steps,
        };
        let perturb = self.perturb.map(|method| match method {
            Method::Fgm => Perturb::Fgm(weights),
            Method::Pgd => Perturb::Pgd { weights, ascent },
            Method::Awp => Perturb::Awp(weights),
            Method::Sam => Perturb::Sam(weights),
            Method::Asam => Perturb::Asam(weights),
            Method::FreeLb => Perturb::FreeLb { eps, init, ascent },
            Method::Mezo => Perturb::Mezo(weights),
        });

        // An option that the method has no place for would do nothing.
        let kept = perturb.as_ref();
        let method = Setting::Perturb;
        let climbs = kept.and_then(Perturb::ascent).is_some();
        let (setting, needs) = if self.perturb_params.as_deref() != kept.and_then(Perturb::params) {
            (
                Setting::PerturbParams,
                format!("a {method} that moves weights"),
            )
        } else if eps.is_some() && kept.is_none() {
            (Setting::PerturbEps, method.to_string())
        } else if ascent.alpha.is_some() && !climbs {
            (Setting::PerturbAlpha, format!("{method} pgd or freelb"))
        } else if ascent.steps.is_some() && !climbs {
            (Setting::PerturbSteps, format!("{method} pgd or freelb"))
        } else if init.is_some() && kept.and_then(Perturb::init).is_none() {
            (Setting::PerturbInit, format!("{method} freelb"))
        } else {
            return Ok(perturb);
        };
        Err(unused(setting, needs))
    }

    fn validation(&self) -> Result<Option<Validation>, Error> {
        use Setting::{EvalData, EvalEvery, EvalFraction, KeepBest};
        let needs_rows = |setting| Err(unused(setting, format!("{EvalData} or {EvalFraction}")));
        let rows = match (&self.eval_data[..], self.eval_fraction) {
            ([], Some(fraction)) => EvalRows::HeldOut(fraction),
            ([], None) if self.eval_every.is_some() => return needs_rows(EvalEvery),
            ([], None) if self.keep_best => return needs_rows(KeepBest),
            ([], None) => return Ok(None),
            (files, None) => EvalRows::Files(files.to_vec()),
            (_, Some(_)) => return Err(Error::Conflict(EvalFraction, EvalData)),
        };
        Ok(Some(Validation {
            rows,
            every: self.eval_every,
            keep_best: self.keep_best,
        }))
    }

    fn resumption(&self) -> Result<Resume, Error> {
        match (self.resume, self.allow_changed_data) {
            (false, false) => Ok(Resume::Never),
            (true, false) => Ok(Resume::WithSameData),
            (true, true) => Ok(Resume::WithAnyData),
            (false, true) => Err(unused(
                Setting::AllowChangedData,
                Setting::Resume.to_string(),
            )),
        }
    }
}

fn unused(setting: Setting, needs: String) -> Error {
    Error::Unused { setting, needs }
}
