//! The settings that make no sense, by themselves or together.

use super::{Finetune, Method};
use crate::{Devices, Error, Quantization};

impl Finetune {
    pub(super) fn validate(&self) -> Result<(), Error> {
        const MAX_BATCH_SIZE: usize = 1 << 24;
        let invalid = |problem: String| Err(Error::Setting(problem));
        if self.steps.is_some() && self.epochs.is_some() {
            return invalid("give a number of steps or of epochs, not both".into());
        }
        if self.batch_size > MAX_BATCH_SIZE {
            return invalid(format!("the batch size must be at most {MAX_BATCH_SIZE}"));
        }
        for (what, value) in [
            ("the number of steps", self.steps),
            ("the number of epochs", self.epochs),
            ("the batch size", Some(self.batch_size)),
            ("the micro-batch", self.micro_batch),
            ("the steps between evaluations", self.eval_every),
            ("the steps between checkpoints", self.save_every),
            ("the number of checkpoints to keep", self.keep),
        ] {
            if value == Some(0) {
                return invalid(format!("{what} must be at least 1, not 0"));
            }
        }
        for (what, value) in [
            ("the learning rate", self.peak_lr()),
            ("the weight decay", self.weight_decay),
            ("the clip", self.clip),
            ("the minutes between checkpoints", self.save_minutes),
        ] {
            if !(0.0..=f64::from(f32::MAX)).contains(&value) {
                return invalid(format!(
                    "{what} must be finite and not negative, not {value:?}"
                ));
            }
        }
        if let Some(fraction) = self.eval_fraction.filter(|own| !(*own > 0.0 && *own < 1.0)) {
            return invalid(format!(
                "--eval-fraction must be above 0 and below 1, not {fraction}"
            ));
        }
        let has_eval_files = !self.eval_data.is_empty();
        let has_adapter = self.adapter.is_some();
        for (first, second, has_both) in [
            (
                "--eval-fraction",
                "--eval-data",
                self.eval_fraction.is_some() && has_eval_files,
            ),
            (
                "--adapter",
                "--lora-rank",
                has_adapter && self.lora.is_some(),
            ),
            (
                "--adapter",
                "--add-tokens",
                has_adapter && !self.add_tokens.is_empty(),
            ),
        ] {
            if has_both {
                return invalid(format!("give {first} or {second}, not both"));
            }
        }
        if self.quantize == Some(Quantization::Nf4) && !self.has_adapters() {
            return invalid("--quantize needs --lora-rank or --adapter, because quantized weights cannot be trained".into());
        }
        let evaluates = has_eval_files || self.eval_fraction.is_some();
        // A setting that would do nothing is more likely a mistake than not.
        let is = |methods: &[Method]| self.perturb.is_some_and(|method| methods.contains(&method));
        let (any, iterates) = (self.perturb.is_some(), is(&[Method::Pgd, Method::FreeLb]));
        for (flag, is_set, applies, needs) in [
            (
                "--perturb-params",
                self.perturb_params.is_some(),
                any && !is(&[Method::FreeLb]),
                "a --perturb that moves weights",
            ),
            (
                "--perturb-eps",
                self.perturb_eps.is_some(),
                any,
                "--perturb",
            ),
            (
                "--perturb-alpha",
                self.perturb_alpha.is_some(),
                iterates,
                "--perturb pgd or freelb",
            ),
            (
                "--perturb-steps",
                self.perturb_steps.is_some(),
                iterates,
                "--perturb pgd or freelb",
            ),
            (
                "--perturb-init",
                self.perturb_init.is_some(),
                is(&[Method::FreeLb]),
                "--perturb freelb",
            ),
            (
                "--profile",
                self.profile,
                self.devices != Devices::Plain,
                "a mesh, such as --devices cpu:1",
            ),
            (
                "--allow-changed-data",
                self.allow_changed_data,
                self.resume,
                "--resume",
            ),
            (
                "--eval-every",
                self.eval_every.is_some(),
                evaluates,
                "--eval-data or --eval-fraction",
            ),
            (
                "--keep-best",
                self.keep_best,
                evaluates,
                "--eval-data or --eval-fraction",
            ),
        ] {
            if is_set && !applies {
                return invalid(format!("{flag} does nothing without {needs}"));
            }
        }
        Ok(())
    }
}
