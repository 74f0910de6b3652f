//! A checkpoint that a run can go on from. Checkpoints share the files of their frozen weights, so one
//! flipped bit there damages them all, but the base model has the same bytes.

use std::{collections::HashMap, path::Path};

use burn_shard::{Checkpoint, FrozenSet, Optimizer};
use burn_shard_format::Checkpoint as Files;

use super::bookmark::Bookmark;
use crate::{CausalLm, Error, Pretrained};

#[derive(Clone)]
pub(crate) struct Saved {
    pub step: usize,
    pub checkpoint: Checkpoint,
    pub bookmark: Bookmark,
    /// The number of frozen elements, by the weight's name.
    pub frozen: HashMap<String, u64>,
    /// Its first fault. A load then passes over what is damaged, so the base model must be loaded first.
    pub damage: Option<String>,
}

impl Saved {
    /// Fails with the checkpoint's first fault, unless the base model makes up for all of them.
    pub fn open(folder: &Path, base: &Pretrained) -> Result<Self, Error> {
        let files = Files::open(folder)?;
        let (checkpoint, fault) = Checkpoint::open(files.folder())?.salvage();
        let damage = fault.as_ref().map(ToString::to_string);
        if let Some(fault) = fault {
            for key in files.damaged_tensors() {
                if !is_replaceable(key, &files, base)? {
                    return Err(fault.into());
                }
            }
        }
        let params = files.manifest().params.iter();
        Ok(Self {
            step: files.manifest().step as usize,
            bookmark: Bookmark::of(&files)?,
            frozen: params
                .map(|own| (own.name.clone(), own.frozen_elements))
                .collect(),
            checkpoint: checkpoint.with_frozen_set(FrozenSet::AsInModule),
            damage,
        })
    }

    pub fn load(&self, model: &mut CausalLm, optimizer: &mut Optimizer) -> Result<(), Error> {
        if self.damage.is_none() {
            return Ok(self.checkpoint.load(model, optimizer)?);
        }
        let mut mismatches = self.checkpoint.load_partial(model, Some(optimizer))?;
        // Those that the checkpoint lists are missing only because they are damaged.
        mismatches
            .missing
            .retain(|name| !self.frozen.contains_key(name));
        match mismatches.is_empty() {
            true => Ok(()),
            false => Err(burn_shard::Error::Mismatch(mismatches).into()),
        }
    }
}

fn is_replaceable(key: &str, files: &Files, base: &Pretrained) -> Result<bool, Error> {
    let manifest = files.manifest();
    let mut params = manifest.params.iter();
    if let Some(param) = params.find(|own| own.value.as_deref() == Some(key)) {
        let held = base.held(&param.name, param.storage)?;
        return Ok(held.is_some_and(|data| files.was_saved_as(key, data.as_bytes())));
    }
    // What only an export needs is made anew for each checkpoint.
    Ok(manifest.export.as_ref().is_some_and(|export| {
        export.files.values().any(|own| own == key)
            || export.tensors.iter().any(|own| own.value == key)
    }))
}
