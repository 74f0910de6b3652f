//! From the settings to a model that is ready to train, and to the way in which it is trained.

use burn::{
    module::{ParamGroup, ParamGroupError},
    tensor::Device,
};
use burn_shard::{
    AdamWConfig, FreeLb, GroupConfig, Mezo, NamedParams, Optimizer, Part, Perturbation,
};

use super::{Finetune, FrozenSlice, Method, choices::Choices};
use crate::{CausalLm, Error, Precision, Pretrained, family::Architecture};

/// How a step gets its gradient or, for MeZO, does without.
pub(super) enum Training {
    Plain,
    Weights(Perturbation),
    /// FGM or PGD, with a size that the trainer halves as need be.
    Shrinking(Perturbation),
    FreeLb(FreeLb),
    Mezo(Mezo),
}

impl Training {
    pub fn check(&self, model: &CausalLm) -> Result<(), Error> {
        Ok(match self {
            Self::Plain => Ok(()),
            Self::Weights(perturbation) | Self::Shrinking(perturbation) => {
                perturbation.check(model)
            }
            Self::FreeLb(freelb) => freelb.check(),
            Self::Mezo(mezo) => mezo.check(model),
        }?)
    }
}

fn group(pattern: &str) -> Result<ParamGroup, Error> {
    ParamGroup::from_regex(pattern)
        .map_err(|ParamGroupError::InvalidPatternError(problem)| Error::Setting(problem))
}

/// Applies a builder's setter if there is a value.
fn with<B, T>(builder: B, value: Option<T>, set: fn(B, T) -> B) -> B {
    match value {
        Some(value) => set(builder, value),
        None => builder,
    }
}

impl Finetune {
    /// The lazy model, with its adapters and with what is frozen.
    pub(super) fn set_up(
        &self,
        base: &Pretrained,
        choices: &Choices,
        device: &Device,
    ) -> Result<CausalLm, Error> {
        let mut model = base.lazy(device)?.with_recompute(self.recompute);
        if let Some(lora) = &self.lora {
            model = lora.apply(model, self.seed)?;
            if !base.added_rows().is_empty() {
                for table in base.architecture().tables() {
                    model.unfreeze_part(Part::of(table).slice(0, base.added_rows()))?;
                }
            }
        }
        let [_, head] = base.architecture().tables();
        for row in choices.stop_rows.iter().flatten().map(|id| *id as usize) {
            model.unfreeze_part(Part::of(&head).slice(0, row..row + 1))?;
        }
        let table = model.param_table()?;
        for pattern in &self.freeze {
            let group = group(pattern)?;
            model.freeze_matching(group.clone())?;
            // An adapter would change the merged weight that was to stay.
            let base = |name: &str| table.get(name.rsplit_once(".lora.")?.0);
            let factors = table.iter().filter(|row| {
                base(&row.name).is_some_and(|base| group.matches(&base.id, Some(&base.name)))
            });
            let factors: Vec<_> = factors.map(|row| row.id).collect();
            if !factors.is_empty() {
                model.freeze_matching(ParamGroup::from_ids(factors))?;
            }
        }
        for FrozenSlice { name, dim, range } in &self.freeze_slices {
            if table.get(&format!("{name}.lora.a")).is_some() {
                return Err(Error::Setting(format!(
                    "a slice of `{name}` cannot be frozen, because its adapter changes all of it: leave it out of the LoRA targets"
                )));
            }
            model.freeze_part(Part::of(name).slice(*dim, range.clone()))?;
        }
        Ok(model)
    }

    pub(super) fn optimizer(&self) -> Result<Optimizer, Error> {
        let mut optimizer = AdamWConfig::new()
            .with_weight_decay(self.weight_decay)
            .init();
        if self.clip > 0.0 {
            optimizer = optimizer.with_clip(self.clip);
        }
        for (group, config) in self.groups()? {
            optimizer = optimizer.with_group(group, config);
        }
        Ok(optimizer)
    }

    fn groups(&self) -> Result<Vec<(ParamGroup, GroupConfig)>, Error> {
        let config = |factor| GroupConfig::new().with_lr_scale(factor);
        let scales = self.lr_scales.iter();
        scales
            .map(|scale| Ok((group(&scale.pattern)?, config(scale.factor))))
            .collect()
    }

    /// Takes the model once it is set up.
    pub(super) fn check_lr_scales(&self, model: &CausalLm) -> Result<(), Error> {
        let checked = self.optimizer()?.check(model);
        checked.map_err(|error| Error::Setting(format!("--lr-scale: {error}")))?;
        let table = model.param_table()?;
        for scale in &self.lr_scales {
            let group = group(&scale.pattern)?;
            let mut trained = table.iter().filter(|row| row.trainable_elements() > 0);
            if !trained.any(|row| {
                let mut names = [&row.name].into_iter().chain(&row.aliases);
                names.any(|name| group.matches(&row.id, Some(name)))
            }) {
                return Err(Error::Setting(format!(
                    "--lr-scale {scale} does nothing, because it matches only frozen weights"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn training(
        &self,
        architecture: &Architecture,
        choices: &Choices,
    ) -> Result<Training, Error> {
        let params = self.perturb_params.as_deref().map(group).transpose()?;
        let has_default_eps = self.perturb_eps.is_none() && !choices.has_fixed_eps;
        let embedding = ParamGroup::from_path(architecture.embedding);
        let perturbation = match self.perturb {
            None => return Ok(Training::Plain),
            Some(Method::FreeLb) => {
                let freelb = with(FreeLb::new(), self.perturb_eps, FreeLb::with_eps);
                let freelb = with(freelb, self.perturb_alpha, FreeLb::with_alpha);
                let freelb = with(freelb, self.perturb_init, FreeLb::with_init);
                return Ok(Training::FreeLb(with(
                    freelb,
                    self.perturb_steps,
                    FreeLb::with_steps,
                )));
            }
            Some(Method::Mezo) if has_default_eps && self.precision == Precision::Bf16 => {
                return Err(Error::Setting(
                    "in bf16, MeZO's default move is mostly lost to rounding: use --precision f32, or choose a size with --perturb-eps".into(),
                ));
            }
            Some(Method::Mezo) => {
                let mut mezo = Mezo::new(self.seed).with_weight_decay(self.weight_decay);
                for (group, config) in self.groups()? {
                    mezo = mezo.with_group(group, config);
                }
                let mezo = with(mezo, params, Mezo::with_params);
                return Ok(Training::Mezo(with(mezo, self.perturb_eps, Mezo::with_eps)));
            }
            Some(Method::Fgm) => Perturbation::fgm(embedding),
            Some(Method::Pgd) => Perturbation::pgd(embedding),
            Some(Method::Awp) => Perturbation::awp(),
            Some(Method::Sam) => Perturbation::sam(),
            Some(Method::Asam) => Perturbation::asam(),
        };
        let perturbation = with(perturbation, params, Perturbation::with_params);
        let perturbation = with(perturbation, self.perturb_eps, Perturbation::with_eps);
        let perturbation = with(perturbation, self.perturb_alpha, Perturbation::with_alpha);
        let perturbation = with(perturbation, self.perturb_steps, Perturbation::with_steps);
        Ok(match self.perturb {
            Some(Method::Fgm | Method::Pgd) if has_default_eps => Training::Shrinking(perturbation),
            _ => Training::Weights(perturbation),
        })
    }
}
