//! Which tensor of an adapter's file is which factor of a module.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs,
};

use super::{
    AdaptedLayer, CONFIG_FILE, METADATA_KEY, PEFT_PREFIX, config::Config, parse, split_component,
    split_factor, transposed,
};
use crate::{
    Error, WeightFiles,
    params::Params,
    weights::{files::in_file, matching::Matches, names::Paths},
};

/// A file's configs, by the prefix of the tensors that each is for.
#[derive(Default)]
struct Configs(BTreeMap<String, Config>);

impl Configs {
    /// Returns a tensor's config, and its name without that config's prefix.
    fn find<'a>(&self, name: &'a str) -> Option<(&Config, &'a str)> {
        let mut configs = self.0.iter();
        configs.find_map(|(prefix, config)| Some((config, name.strip_prefix(prefix.as_str())?)))
    }
}

impl WeightFiles {
    /// Pairs each LoRA factor with its tensor, and checks the scales.
    pub(in crate::weights) fn match_factors(
        &self,
        params: &Params,
        paths: &Paths,
        scales: &HashMap<String, f64>,
    ) -> Result<Matches, Error> {
        let configs = self.configs()?;
        let tensors = self.remapped(|name| self.factor_key(name, &configs))?;
        let mut found = vec![None; params.entries.len()];
        let mut used = HashSet::new();
        for layer in AdaptedLayer::all_in(params, paths, scales)? {
            let name = self.naming.name(layer.path);
            let name = name.strip_suffix(".weight").unwrap_or_default();
            let keys = layer.suffixes().map(|suffix| format!("{name}{suffix}"));
            if let Some(a) = tensors.get(&keys[0])
                && let [rank, _] = *a.shape.as_slice()
                && rank == params.entries[layer.factors[0]].shape[1]
            {
                self.check_scale(&layer, &a.name, rank, &configs)?;
            }
            for (key, index) in keys.into_iter().zip(layer.factors) {
                let tensor = tensors.get(&key).map(|own| transposed((*own).clone()));
                found[index].get_or_insert_with(Vec::new).extend(tensor);
                used.insert(key);
            }
        }
        let mut matches = Matches::default();
        for (index, found) in found.into_iter().enumerate() {
            if let Some(found) = found {
                self.pair(index, &params.entries[index], found, &mut matches)?;
            }
        }
        matches.mismatches.unexpected = self.unexpected(tensors, &used);
        Ok(matches)
    }

    /// Remaps a factor's name as that of its weight would be.
    fn factor_key(&self, name: &str, configs: &Configs) -> String {
        // The prefixes of several components are all that tells their layers apart.
        let unprefixed = configs.find(name).filter(|_| configs.0.len() == 1);
        let name = unprefixed.map_or(name, |(_, name)| name);
        let Some((layer, suffix)) = split_factor(name) else {
            return self.naming.remap(name);
        };
        let weight = self.naming.remap(&format!("{layer}.weight"));
        let layer = weight.strip_suffix("weight").unwrap_or(&weight);
        format!("{}{suffix}", layer.trim_end_matches('.'))
    }

    fn check_scale(
        &self,
        layer: &AdaptedLayer<'_>,
        factor: &str,
        rank: usize,
        configs: &Configs,
    ) -> Result<(), Error> {
        // Without a config, diffusers takes alpha to be the rank.
        let mut saved = 1.0;
        if let Some((config, name)) = configs.find(factor) {
            let name = split_factor(name).map_or(name, |(layer, _)| layer);
            let scale = config.check().and_then(|()| config.scale(name, rank));
            saved = scale.map_err(|problem| self.error(format!("the adapter {problem}")))?;
        }
        if saved as f32 == layer.scale as f32 {
            return Ok(());
        }
        Err(Error::param(
            layer.weight,
            format!(
                "its adapter's scale is {saved} in the files, but {} in the module: make it with \
                 `Lora::new({rank}, {:?})`",
                layer.scale,
                saved * rank as f64
            ),
        ))
    }

    fn configs(&self) -> Result<Configs, Error> {
        let tensors = &self.content.tensors;
        if tensors.iter().any(|own| own.name.starts_with(PEFT_PREFIX)) {
            let path = self.path.with_file_name(CONFIG_FILE);
            let text = fs::read_to_string(&path).map_err(|error| Error::io(&path, error))?;
            let settings = parse(&text).map_err(|problem| in_file(&path, problem))?;
            return Ok(Configs(
                [(PEFT_PREFIX.to_owned(), Config::new(settings))].into(),
            ));
        }
        let Some(text) = self.content.metadata.get(METADATA_KEY) else {
            return Ok(Configs::default());
        };
        let settings = parse(text).map_err(|e| self.error(format!("`{METADATA_KEY}` {e}")))?;
        let mut configs = Configs::default();
        for (key, value) in settings {
            let (prefix, key) = split_component(&key);
            let config = configs.0.entry(prefix.to_owned()).or_default();
            config.settings.insert(key.to_owned(), value);
        }
        Ok(configs)
    }
}
