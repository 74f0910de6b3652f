//! What this crate relies on in Burn 0.22.1 that Burn does not promise. This is why Burn is pinned to
//! one version. Each module has a test that fails if Burn changes what it describes. Mechanisms that are
//! built on it stay with their users: `params::{notes, overlay, slots}`, `bridge` and `ops::recompute`.

pub(crate) mod client;
pub(crate) mod groups;
pub(crate) mod messages;
pub(crate) mod modules;
pub(crate) mod params;
