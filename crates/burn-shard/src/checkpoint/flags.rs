//! A module's training flags, which are part of what is frozen.

use std::collections::HashMap;

use burn_shard_format::{Manifest, ParamRecord};

use crate::{
    Error,
    params::{Params, Role, layers},
};

pub(super) fn check_flags(params: &Params, manifest: &Manifest) -> Result<(), Error> {
    let state = |on| if on { "on" } else { "off" };
    for flag in &params.flags {
        if let Some(saved) = manifest.flags.get(&flag.name)
            && *saved != flag.is_on()
        {
            return Err(Error::param(
                &flag.name,
                format!(
                    "this flag is {} in the module, and {} in the checkpoint, as freezing a layer \
                     turns it off: say which it is to be with `Checkpoint::with_frozen_set`",
                    state(flag.is_on()),
                    state(*saved),
                ),
            ));
        }
    }
    Ok(())
}

/// Takes entries that are not loaded yet, with their records.
///
/// Formats 1 to 3 hold no flags. There a flag follows the weights of its layer, if the load freezes or
/// unfreezes all of them, as it did in `freeze_matching`.
pub(super) fn adopt_flags(
    params: &mut Params,
    pairs: &[(usize, &ParamRecord)],
    manifest: &Manifest,
) {
    let mut implied = HashMap::new();
    for (index, record) in pairs.iter().filter(|_| manifest.flags.is_empty()) {
        let entry = &params.entries[*index];
        let own = (entry.frozen != record.frozen).then_some(!record.frozen);
        for name in entry.names().filter(|_| entry.role == Role::Weight) {
            let of_layer = implied.entry(layers(name).next()).or_insert(own);
            *of_layer = own.filter(|_| *of_layer == own);
        }
    }
    for flag in &mut params.flags {
        let saved = manifest.flags.get(&flag.name).copied();
        if let Some(on) = saved.or_else(|| *implied.get(&layers(&flag.name).next())?) {
            flag.turn(on);
        }
    }
}
