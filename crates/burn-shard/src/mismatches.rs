use std::fmt;

/// The ways in which a module differs from a checkpoint or from [`WeightFiles`](crate::WeightFiles).
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// # let run = tempfile::tempdir()?;
/// use burn_shard::{Checkpoint, Checkpoints, Snapshot};
///
/// let without_bias = LinearConfig::new(8, 5).with_bias(false).init(&device);
/// Checkpoints::new(run.path()).write(1, Snapshot::of(&without_bias)?)?;
/// let mismatches = Checkpoint::open(run.path())?.load_partial(&mut model, None)?;
/// assert!(!mismatches.is_empty() && mismatches.missing == ["bias"]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default, Eq)]
#[non_exhaustive]
pub struct Mismatches {
    /// In the module, but without a saved value.
    pub missing: Vec<String>,
    /// Saved, but not in the module, and so unused.
    pub unexpected: Vec<String>,
    /// In both, with how their shapes, dtypes or ties differ.
    pub misshapen: Vec<(String, String)>,
    /// Whether an error is to point to `WeightFiles::with_ignored_extras`. It is no part of the value.
    pub(crate) can_ignore_extras: bool,
}

impl Mismatches {
    /// Whether they do not differ.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl PartialEq for Mismatches {
    fn eq(&self, other: &Self) -> bool {
        self.missing == other.missing
            && self.unexpected == other.unexpected
            && self.misshapen == other.misshapen
    }
}

impl fmt::Debug for Mismatches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mismatches")
            .field("missing", &self.missing)
            .field("unexpected", &self.unexpected)
            .field("misshapen", &self.misshapen)
            .finish()
    }
}

impl fmt::Display for Mismatches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lists = Vec::new();
        for (kind, names) in [("missing", &self.missing), ("unexpected", &self.unexpected)] {
            if !names.is_empty() {
                lists.push(format!("{kind}: `{}`", names.join("`, `")));
            }
        }
        if !self.misshapen.is_empty() {
            let describe = |(name, how): &(String, String)| format!("`{name}` ({how})");
            let described: Vec<_> = self.misshapen.iter().map(describe).collect();
            lists.push(format!("misshapen: {}", described.join(", ")));
        }
        // Beside missing names, unexpected ones more likely need a remapping.
        if self.can_ignore_extras && self.missing.is_empty() && !self.unexpected.is_empty() {
            lists.push(
                "if the module has no use for a tensor, name it in `with_ignored_extras`"
                    .to_owned(),
            );
        }
        f.write_str(&lists.join("; "))
    }
}
