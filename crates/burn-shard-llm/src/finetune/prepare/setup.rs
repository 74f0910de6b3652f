//! From a recipe to a model that is ready to train, and to the way in which it is trained.
//!
//! A model is set up while it is lazy, with its adapters and what is frozen, and is loaded afterwards. So
//! each weight goes from its file straight into the form in which it is held.

use burn::{
    module::{ParamGroup, ParamGroupError},
    tensor::Device,
};
use burn_shard::{
    AdamWConfig, FreeLb, GroupConfig, Mezo, NamedParams, Optimizer, Part, Perturbation,
};

use crate::{
    CausalLm, Error, FrozenSlice, Method, Precision, Pretrained, Setting,
    family::Architecture,
    finetune::{identity::Choices, settings::RunRecipe},
};

/// How a step gets its gradient or, for MeZO, does without.
pub(crate) enum Training {
    Plain,
    Weights(Perturbation),
    /// FGM or PGD, with a size that the trainer halves as need be.
    Shrinking {
        method: Perturbation,
        alpha: Option<f64>,
    },
    FreeLb(FreeLb),
    Mezo(Mezo),
}

impl Training {
    pub fn check(&self, model: &CausalLm) -> Result<(), Error> {
        Ok(match self {
            Self::Plain => Ok(()),
            Self::Weights(method) | Self::Shrinking { method, .. } => method.check(model),
            Self::FreeLb(freelb) => freelb.check(),
            Self::Mezo(mezo) => mezo.check(model),
        }?)
    }
}

fn group(setting: Setting, pattern: &str) -> Result<ParamGroup, Error> {
    ParamGroup::from_regex(pattern)
        .map_err(|ParamGroupError::InvalidPatternError(problem)| setting.refuse(problem))
}

/// Applies a builder's setter if there is a value.
fn with<B, T>(builder: B, value: Option<T>, set: fn(B, T) -> B) -> B {
    match value {
        Some(value) => set(builder, value),
        None => builder,
    }
}

impl RunRecipe {
    /// Returns the lazy model, with its adapters and with what is frozen.
    pub(crate) fn set_up(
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
            let group = group(Setting::Freeze, pattern)?;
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
                return Err(Setting::FreezeSlices.refuse(format!(
                    "a slice of `{name}` cannot be frozen, because its adapter changes all of it: \
                     leave it out of the LoRA targets"
                )));
            }
            model.freeze_part(Part::of(name).slice(*dim, range.clone()))?;
        }
        Ok(model)
    }

    pub(crate) fn training(
        &self,
        architecture: &Architecture,
        choices: &Choices,
    ) -> Result<Training, Error> {
        let Some(perturb) = self.perturb else {
            return Ok(Training::Plain);
        };
        let to_group = |pattern| group(Setting::PerturbParams, pattern);
        let params = self.perturb_params.as_deref().map(to_group).transpose()?;
        let eps = self.perturb_eps;
        let alpha = self.perturb_alpha;
        let steps = self.perturb_steps;
        let has_default_eps = eps.is_none() && !choices.has_fixed_eps;
        let embedding = ParamGroup::from_path(architecture.embedding);
        let method = match perturb {
            Method::FreeLb => {
                let freelb = with(FreeLb::new(), eps, FreeLb::with_eps);
                let freelb = with(freelb, alpha, FreeLb::with_alpha);
                let freelb = with(freelb, self.perturb_init, FreeLb::with_init);
                return Ok(Training::FreeLb(with(freelb, steps, FreeLb::with_steps)));
            }
            Method::Mezo if has_default_eps && self.precision == Precision::Bf16 => {
                return Err(Setting::Precision.refuse(format!(
                    "in bf16, MeZO's default move is mostly lost to rounding: use {} f32, or choose \
                     a size with {}",
                    Setting::Precision,
                    Setting::PerturbEps
                )));
            }
            Method::Mezo => {
                let mut mezo = Mezo::new(self.seed).with_weight_decay(self.weight_decay);
                for (group, config) in self.groups()? {
                    mezo = mezo.with_group(group, config);
                }
                let mezo = with(mezo, params, Mezo::with_params);
                return Ok(Training::Mezo(with(mezo, eps, Mezo::with_eps)));
            }
            Method::Fgm => Perturbation::fgm(embedding),
            Method::Pgd => Perturbation::pgd(embedding),
            Method::Awp => Perturbation::awp(),
            Method::Sam => Perturbation::sam(),
            Method::Asam => Perturbation::asam(),
        };
        let method = with(method, params, Perturbation::with_params);
        let method = with(method, eps, Perturbation::with_eps);
        let method = with(method, alpha, Perturbation::with_alpha);
        let method = with(method, steps, Perturbation::with_steps);
        Ok(match perturb {
            Method::Fgm | Method::Pgd if has_default_eps => Training::Shrinking { method, alpha },
            _ => Training::Weights(method),
        })
    }

    pub(crate) fn optimizer(&self) -> Result<Optimizer, Error> {
        let config = AdamWConfig::new().with_weight_decay(self.weight_decay);
        let mut optimizer = config.init();
        if self.clip > 0.0 {
            optimizer = optimizer.with_clip(self.clip);
        }
        for (group, config) in self.groups()? {
            optimizer = optimizer.with_group(group, config);
        }
        Ok(optimizer)
    }

    fn groups(&self) -> Result<Vec<(ParamGroup, GroupConfig)>, Error> {
        let mut groups = Vec::new();
        for scale in &self.lr_scales {
            let config = GroupConfig::new().with_lr_scale(scale.factor);
            groups.push((group(Setting::LrScales, &scale.pattern)?, config));
        }
        Ok(groups)
    }

    /// Refuses scales that overlap or that match no trained weight of the model, which must be set up.
    pub(crate) fn check_lr_scales(&self, model: &CausalLm) -> Result<(), Error> {
        let setting = Setting::LrScales;
        if let Err(error) = self.optimizer()?.check(model) {
            let problem = format!("{setting}: {error}");
            return Err(setting.refuse(problem).with_source(error));
        }
        let table = model.param_table()?;
        for scale in &self.lr_scales {
            let group = group(Setting::LrScales, &scale.pattern)?;
            let mut trained = table.iter().filter(|row| row.trainable_elements() > 0);
            if !trained.any(|row| {
                let mut names = [&row.name].into_iter().chain(&row.aliases);
                names.any(|name| group.matches(&row.id, Some(name)))
            }) {
                return Err(setting.refuse(format!(
                    "{setting} {scale} does nothing, because it matches only frozen weights"
                )));
            }
        }
        Ok(())
    }
}
