//! LoRA on a language model's linear layers.

use std::collections::HashMap;

use burn::{
    module::{LoraAdapter, Param, ParamGroup, Reparameterizer},
    prelude::*,
};
use burn_shard::{NamedParams, ParamInfo, upload};
use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{CausalLm, Error, Setting, family::WeightLayout};

/// Low-rank adapters (Hu et al., 2021) on a frozen model.
///
/// They are Burn's `LoraAdapter`s, so the factors of a weight `W` are the parameters `W.lora.a` and
/// `W.lora.b`. They start as PEFT's do, and the model never forms their dense product.
///
/// ```no_run
/// use burn::prelude::*;
/// use burn_shard_llm::{Lora, Pretrained};
///
/// let base = Pretrained::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
/// let mut lora = Lora::new(8);
/// lora.targets = vec!["q_proj".into(), "v_proj".into()];
/// let model = lora.apply(base.load(&Device::flex().autodiff())?, 0)?;
/// // Train it here.
/// lora.export(&model, &base, "runs/adapter")?;
/// # Ok::<(), burn_shard_llm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Lora {
    /// The inner dimension of the factors.
    pub rank: usize,
    /// The product is scaled by this over the rank.
    pub alpha: f64,
    /// The linear layers to adapt, each by the end of its name, such as `q_proj`. None means all those
    /// in the blocks.
    pub targets: Vec<String>,
}

impl Lora {
    /// An alpha of twice the rank, on every linear layer in the blocks.
    pub fn new(rank: usize) -> Self {
        Self {
            rank,
            alpha: 2.0 * rank as f64,
            targets: Vec::new(),
        }
    }

    /// Freezes the model and adds the adapters, whose start depends only on the seed and their names.
    /// A weight that was frozen in part is wholly frozen like the others, and its adapter changes all of it.
    pub fn apply(&self, model: CausalLm, seed: u64) -> Result<CausalLm, Error> {
        let mut adapters = HashMap::new();
        let layouts = model.linear_weights();
        for weight in self.adapted(&model)? {
            let [rows, columns] = [weight.shape[0], weight.shape[1]];
            let is_a_first = layouts[&weight.name] == WeightLayout::InOut;
            let inputs = if is_a_first { rows } else { columns };
            let bound = (inputs as f64).sqrt().recip();
            let mut draws =
                Xoshiro256PlusPlus::seed_from_u64(xxh3_64_with_seed(weight.name.as_bytes(), seed));
            // The factor that meets the input is random and the other is zero, so nothing changes yet.
            let mut factor = |shape: [usize; 2], is_first: bool| {
                let mut draw = || {
                    (bound * ((draws.next_u64() >> 11) as f64 / (1u64 << 52) as f64 - 1.0)) as f32
                };
                let values = (0..shape[0] * shape[1]).map(|_| if is_first { draw() } else { 0.0 });
                upload(TensorData::new(values.collect(), shape), &weight.device)
                    .map(Param::from_tensor)
            };
            let a = factor([rows, self.rank], is_a_first)?;
            let b = factor([self.rank, columns], !is_a_first)?;
            let scale = self.scale();
            adapters.insert(weight.name, LoraAdapter { a, b, scale });
        }
        attach(model, adapters)
    }

    pub(crate) fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }

    fn adapted(&self, model: &CausalLm) -> Result<Vec<ParamInfo>, Error> {
        let table = model.param_table()?;
        if let Some(row) = table.iter().find(|row| row.name.contains(".lora.")) {
            return Err(Error::Invalid(format!(
                "the model has adapters already, such as `{}`",
                row.name
            )));
        }
        let layouts = model.linear_weights();
        let is_linear = |row: &&ParamInfo| layouts.contains_key(&row.name);
        let layer = |row: &ParamInfo| format!(".{}", row.name.trim_end_matches(".weight"));
        let is_hit = |row: &ParamInfo, target: &String| layer(row).ends_with(&format!(".{target}"));
        let linears: Vec<_> = table.iter().filter(is_linear).collect();
        let is_found = |target: &String| linears.iter().any(|row| is_hit(row, target));
        if let Some(target) = self.targets.iter().find(|target| !is_found(target)) {
            let names = linears.iter().filter_map(|row| row.name.rsplit('.').nth(1));
            let mut names: Vec<_> = names.collect();
            names.sort_unstable();
            names.dedup();
            return Err(Setting::LoraTargets.refuse(format!(
                "the LoRA target `{target}` is none of the linear layers {}",
                names.join(", ")
            )));
        }
        let sizes = linears.iter().flat_map(|row| &row.shape);
        let widest = sizes.max().copied().unwrap_or(0);
        if !(1..=widest).contains(&self.rank) {
            return Err(Setting::LoraRank.refuse(format!(
                "the LoRA rank must be from 1 to {widest}, not {}",
                self.rank
            )));
        }
        if !(self.alpha > 0.0 && self.alpha.is_finite()) {
            return Err(Setting::LoraAlpha.refuse(format!(
                "the LoRA alpha must be finite and positive, not {}",
                self.alpha
            )));
        }
        let is_target = |row: &&ParamInfo| {
            self.targets.is_empty() || self.targets.iter().any(|t| is_hit(row, t))
        };
        Ok(linears.into_iter().filter(is_target).cloned().collect())
    }
}

/// Freezes the model, and gives the weights with these names their adapters.
pub(crate) fn attach(
    mut model: CausalLm,
    adapters: HashMap<String, LoraAdapter>,
) -> Result<CausalLm, Error> {
    // A mask would keep the place that the adapter needs. A weight that was loaded frozen has none, and
    // unfreezing would widen it.
    let table = model.param_table()?;
    let may_have_mask = |row: &&ParamInfo| row.trainable_elements() > 0 || row.storage.is_none();
    let rows = table.iter().filter(may_have_mask);
    let ids: Vec<_> = rows.map(|row| row.id).collect();
    if !ids.is_empty() {
        model.unfreeze_matching(ParamGroup::from_ids(ids))?;
    }
    Ok(model.no_grad().apply_reparameterization(Attach(adapters)))
}

struct Attach(HashMap<String, LoraAdapter>);

impl Reparameterizer for Attach {
    type Reparam = LoraAdapter;

    fn reparameterize<const D: usize>(
        &mut self,
        path: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<LoraAdapter>) {
        (param, self.0.remove(path))
    }
}
