//! A module's training flags, which are part of what is frozen.

use std::collections::HashMap;

use burn_shard_format::{Manifest, ParamRecord};

use crate::{
    Error,
    params::{Params, enclosing_paths},
};

pub(super) fn check_flags(params: &Params, manifest: &Manifest) -> Result<(), Error> {
    let state = |on| if on { "on" } else { "off" };
    for flag in &params.flags {
        if let Some(saved) = manifest.flags.get(&flag.name)
            && *saved != flag.is_on()
        {
            let problem = format!(
                "this flag is {} in the module, and {} in the checkpoint, as freezing a layer turns it \
                 off: say which it is to be with `Checkpoint::with_frozen_set`",
                state(flag.is_on()),
                state(*saved),
            );
            return Err(Error::param(&flag.name, problem));
        }
    }
    Ok(())
}

/// Sets the flags as they were saved. The entries in `pairs` must not have been loaded yet.
///
/// Formats 1 to 3 hold no flags. There a flag follows the weights of its layer, if the load freezes or
/// unfreezes all of them, as it did in `freeze_matching`.
pub(super) fn adopt_flags(
    params: &mut Params,
    pairs: &[(usize, &ParamRecord)],
    manifest: &Manifest,
) {
    // By layer: the value that its flags are to get, if all its weights agree on one.
    let mut implied = HashMap::new();
    for (index, record) in pairs {
        let entry = &params.entries[*index];
        if !manifest.flags.is_empty() || !entry.is_weight() {
            continue;
        }
        let wanted = (entry.frozen != record.frozen).then_some(!record.frozen);
        for layer in entry.names().map(|name| enclosing_paths(name).next()) {
            if *implied.entry(layer).or_insert(wanted) != wanted {
                implied.insert(layer, None);
            }
        }
    }
    for flag in &mut params.flags {
        let of_layer = implied.get(&enclosing_paths(&flag.name).next());
        let saved = manifest.flags.get(&flag.name).copied();
        if let Some(on) = saved.or(of_layer.copied().flatten()) {
            flag.turn(on);
        }
    }
}
