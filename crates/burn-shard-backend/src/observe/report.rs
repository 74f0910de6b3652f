//! What a mesh tells its user about itself.

use std::{collections::BTreeMap, fmt};

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::Profile;

/// What a mesh holds, has moved, and could not shard.
///
/// ```
/// # use burn_shard_backend::Report;
/// /// Takes what `Mesh::report` returns.
/// fn summarise(report: &Report) {
///     let peak = report.members.iter().map(|member| member.peak_bytes).max();
///     println!("{peak:?} bytes at the peak, and {} moved", report.moved_bytes());
///     assert!(report.fallbacks.is_empty());
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// One entry per member, in order.
    pub members: Vec<MemberReport>,
    /// How often each op had to gather its sharded inputs and run whole on every member.
    pub fallbacks: BTreeMap<String, u64>,
    /// How often each op was called, fallbacks included.
    pub calls: BTreeMap<String, u64>,
    /// How often the members have begun an all-gather, a reduce-scatter, an all-reduce or an exchange.
    /// Several that were fused into one call count once.
    pub collectives: u64,
    /// What has run `matmul` (`cublas`, `cubecl` or `cpu`) and the fused `attention` (`flash` or
    /// `blocked`). Where several have, their names are joined by `+`.
    pub kernels: BTreeMap<String, String>,
    /// Where the time and the memory have gone, while the mesh is being profiled.
    pub profile: Option<Profile>,
}

/// One member's part of a [`Report`], which has an example.
///
/// It counts the allocations behind tensors, so a view costs nothing, but not the scratch memory
/// inside an op or what an allocator keeps in reserve.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemberReport {
    /// Bytes held now.
    pub held_bytes: u64,
    /// The most bytes held at once.
    pub peak_bytes: u64,
    /// Bytes received from other members.
    pub received_bytes: u64,
    /// Bytes that are [offloaded](crate::Offload) now, and so are not among those held.
    pub offloaded_bytes: u64,
    /// The most bytes offloaded at once.
    pub peak_offloaded_bytes: u64,
    /// Bytes written to the place of offloading.
    pub written_bytes: u64,
    /// Bytes read back from there.
    pub read_bytes: u64,
}

impl Report {
    /// Bytes that have moved between members.
    pub fn moved_bytes(&self) -> u64 {
        self.members.iter().map(|own| own.received_bytes).sum()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "member        held        peak    received")?;
        for (index, member) in self.members.iter().enumerate() {
            let [held, peak, received] =
                [member.held_bytes, member.peak_bytes, member.received_bytes].map(ByteSize);
            writeln!(f, "{index:>6}{held:>12}{peak:>12}{received:>12}")?;
        }
        let total = |bytes: fn(&MemberReport) -> u64| self.members.iter().map(bytes).sum();
        if total(|member| member.peak_offloaded_bytes) > 0 {
            let now = ByteSize(total(|member| member.offloaded_bytes));
            let written = ByteSize(total(|member| member.written_bytes));
            let read = ByteSize(total(|member| member.read_bytes));
            write!(f, "offloaded: {now}, ")?;
            writeln!(f, "with {written} written and {read} read")?;
        }
        writeln!(f, "collectives: {}", self.collectives)?;
        for (op, names) in &self.kernels {
            writeln!(f, "{op}: {names}")?;
        }
        if let Some(profile) = &self.profile {
            writeln!(f, "{profile}")?;
        }
        if self.fallbacks.is_empty() {
            return f.write_str("fallbacks: none");
        }
        let counts = self.fallbacks.iter().map(|(op, n)| format!("{op} × {n}"));
        write!(f, "fallbacks: {}", counts.collect::<Vec<_>>().join(", "))
    }
}
