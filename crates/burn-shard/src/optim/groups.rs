//! Settings that differ between the weights of one module.

use burn::module::ParamGroup;

use super::{Optimizer, UpdateRule};
use crate::{Error, compat::groups::Selector, error::require, params::Params};

/// How one group of weights is trained differently from the rest: see [`Optimizer::with_group`].
///
/// ```
/// use burn::{module::ParamGroup, nn::LinearConfig, optim::SgdConfig, prelude::*};
/// use burn_shard::{AdamWConfig, GroupConfig, Optimizer};
///
/// let layer = |_| LinearConfig::new(4, 4).init(&Device::flex().autodiff());
/// let model: Vec<_> = (0..3).map(layer).collect();
///
/// let gentle = GroupConfig::new().with_lr_scale(0.1).with_weight_decay(0.0);
/// let sgd = GroupConfig::new().with_optimizer(Optimizer::from(SgdConfig::new()));
/// let optimizer = AdamWConfig::new().with_weight_decay(0.01).init()
///     .with_group(ParamGroup::from_predicate("0."), gentle)
///     .with_group(ParamGroup::from_predicate("2."), sgd)
///     .with_clip(1.0);
/// optimizer.check(&model)?;
/// # Ok::<(), burn_shard::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GroupConfig {
    pub(crate) lr_scale: f64,
    pub(crate) weight_decay: Option<f64>,
    pub(crate) optimizer: Option<Optimizer>,
}

impl Default for GroupConfig {
    fn default() -> Self {
        Self::new()
    }
}

impl GroupConfig {
    /// Settings that are the same as those of the other weights.
    pub fn new() -> Self {
        Self {
            lr_scale: 1.0,
            weight_decay: None,
            optimizer: None,
        }
    }

    /// Multiplies each step's learning rate.
    #[must_use]
    pub fn with_lr_scale(self, lr_scale: f64) -> Self {
        Self { lr_scale, ..self }
    }

    /// Sets the decoupled decay of every weight in the group. Unlike
    /// [`AdamWConfig::with_weight_decay`](crate::AdamWConfig::with_weight_decay), it also applies to
    /// biases and other vectors. One of Burn's optimizers takes its decay from its own config instead.
    #[must_use]
    pub fn with_weight_decay(mut self, weight_decay: f64) -> Self {
        self.weight_decay = Some(weight_decay);
        self
    }

    /// Updates the group by another optimizer's rule. That optimizer must be new, and have no clip and
    /// no groups: the one that holds the group clips all gradients together, and keeps all the state.
    #[must_use]
    pub fn with_optimizer(mut self, optimizer: Optimizer) -> Self {
        self.optimizer = Some(optimizer);
        self
    }

    /// Returns the group's rule, in an optimizer whose other weights follow `base`.
    pub(super) fn rule(&self, base: &UpdateRule) -> Result<UpdateRule, Error> {
        let rule = match &self.optimizer {
            None => base,
            Some(own) if own.is_rule_alone() => &own.rule,
            Some(_) => {
                let reason = "a group's optimizer cannot have a clip, groups or state of its own";
                return Err(Error::invalid(reason));
            }
        };
        rule.validate()?;
        match (rule, self.weight_decay) {
            (_, None) => Ok(rule.clone()),
            (UpdateRule::Fused(config), Some(decay)) => {
                Ok(UpdateRule::Fused(config.decaying_all(decay)))
            }
            (UpdateRule::Burn { kind, .. }, Some(_)) => Err(Error::invalid(format!(
                "a group cannot set the weight decay of Burn's {kind}: give the group an optimizer \
                 whose own config has that decay"
            ))),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Groups(Vec<(Selector, GroupConfig)>);

impl Groups {
    pub fn push(&mut self, group: ParamGroup, config: GroupConfig) {
        self.0.push((group.into(), config));
    }

    pub fn configs(&self) -> impl Iterator<Item = &GroupConfig> {
        self.0.iter().map(|(_, config)| config)
    }

    /// Returns, for each entry, the config of the one group that has it.
    pub fn assign(&self, params: &Params) -> Result<Vec<Option<&GroupConfig>>, Error> {
        let mut claims: Vec<Option<usize>> = vec![None; params.entries.len()];
        for (number, (group, config)) in self.0.iter().enumerate() {
            let scale = config.lr_scale;
            require("a group's learning-rate scale", scale, 0.0..f64::INFINITY)?;
            if let Some(decay) = config.weight_decay {
                require("a group's weight decay", decay, 0.0..f64::INFINITY)?;
            }
            for index in params.select_weights(group)? {
                if let Some(earlier) = claims[index].replace(number) {
                    let entry = &params.entries[index];
                    let tie = match Vec::from_iter(entry.names().skip(1)) {
                        aliases if aliases.is_empty() => String::new(),
                        aliases => format!(" (it is tied to `{}`)", aliases.join("`, `")),
                    };
                    return Err(entry.error(format!(
                        "groups {} and {} both claim it{tie}: exclude it from one of them",
                        earlier + 1,
                        number + 1
                    )));
                }
            }
        }
        let config = |claim: Option<usize>| claim.map(|number| &self.0[number].1);
        Ok(claims.into_iter().map(config).collect())
    }
}
