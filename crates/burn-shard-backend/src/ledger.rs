//! Bytes held and moved, counted from the tensors that exist.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use burn_shard_kernels::Buffer;
use serde::{Deserialize, Serialize};

/// What a mesh holds, has moved, and could not shard.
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
}

/// One member's part of a [`Report`].
///
/// It counts the allocations behind tensors, so a view costs nothing, but not the scratch memory
/// inside an op or what an allocator keeps in reserve.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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

/// A [`MemberReport`] on its way between hosts, without a promise to users that it serialises.
#[derive(Serialize, Deserialize)]
pub(crate) struct SentReport(#[serde(with = "MemberReportForm")] pub MemberReport);

#[derive(Serialize, Deserialize)]
#[serde(remote = "MemberReport")]
struct MemberReportForm {
    held_bytes: u64,
    peak_bytes: u64,
    received_bytes: u64,
    offloaded_bytes: u64,
    peak_offloaded_bytes: u64,
    written_bytes: u64,
    read_bytes: u64,
}

impl Report {
    /// Bytes that have moved between members.
    pub fn moved_bytes(&self) -> u64 {
        self.members
            .iter()
            .map(|member| member.received_bytes)
            .sum()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "member        held        peak    received")?;
        for (index, member) in self.members.iter().enumerate() {
            let [held, peak, received] =
                [member.held_bytes, member.peak_bytes, member.received_bytes].map(readable);
            writeln!(f, "{index:>6}{held:>12}{peak:>12}{received:>12}")?;
        }
        let total = |bytes: fn(&MemberReport) -> u64| self.members.iter().map(bytes).sum();
        if total(|member| member.peak_offloaded_bytes) > 0 {
            let now = readable(total(|member| member.offloaded_bytes));
            let written = readable(total(|member| member.written_bytes));
            let read = readable(total(|member| member.read_bytes));
            writeln!(
                f,
                "offloaded: {now}, with {written} written and {read} read"
            )?;
        }
        writeln!(f, "collectives: {}", self.collectives)?;
        for (op, names) in &self.kernels {
            writeln!(f, "{op}: {names}")?;
        }
        if self.fallbacks.is_empty() {
            return f.write_str("fallbacks: none");
        }
        let counts = self.fallbacks.iter().map(|(op, n)| format!("{op} × {n}"));
        write!(f, "fallbacks: {}", counts.collect::<Vec<_>>().join(", "))
    }
}

fn readable(bytes: u64) -> String {
    match bytes.max(1).ilog(1024).min(4) {
        0 => format!("{bytes} B"),
        power => {
            let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
            format!("{:.1} {unit}", bytes as f64 / 1024f64.powi(power as i32))
        }
    }
}

/// One member's counters.
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    held: AtomicU64,
    peak: AtomicU64,
    received: AtomicU64,
    offloaded: AtomicU64,
    peak_offloaded: AtomicU64,
    written: AtomicU64,
    read: AtomicU64,
    /// Pairs of an op and what ran it.
    kernels: Mutex<BTreeSet<[&'static str; 2]>>,
}

/// The [`Report::kernels`] of all members.
pub(crate) fn kernels<'a>(ledgers: impl Iterator<Item = &'a Ledger>) -> BTreeMap<String, String> {
    let pairs: BTreeSet<_> = ledgers
        .flat_map(|ledger| ledger.kernels().clone())
        .collect();
    let mut kernels = BTreeMap::<String, String>::new();
    for [op, name] in pairs {
        let names = kernels.entry(op.to_owned()).or_default();
        if !names.is_empty() {
            names.push('+');
        }
        names.push_str(name);
    }
    kernels
}

impl Ledger {
    pub fn allocate(self: &Arc<Self>, buffer: Buffer) -> Arc<Allocation> {
        let held = self.held.fetch_add(buffer.bytes, Relaxed) + buffer.bytes;
        self.peak.fetch_max(held, Relaxed);
        Arc::new(Allocation {
            buffer,
            ledger: self.clone(),
        })
    }

    pub fn offload(self: &Arc<Self>, bytes: u64) -> Absence {
        let offloaded = self.offloaded.fetch_add(bytes, Relaxed) + bytes;
        self.peak_offloaded.fetch_max(offloaded, Relaxed);
        Absence {
            bytes,
            ledger: self.clone(),
        }
    }

    pub fn count_written(&self, bytes: u64) {
        self.written.fetch_add(bytes, Relaxed);
    }

    pub fn count_read(&self, bytes: u64) {
        self.read.fetch_add(bytes, Relaxed);
    }

    pub fn receive(&self, bytes: usize) {
        self.received.fetch_add(bytes as u64, Relaxed);
    }

    pub fn ran(&self, op: &'static str, kernel: &'static str) {
        self.kernels().insert([op, kernel]);
    }

    fn kernels(&self) -> MutexGuard<'_, BTreeSet<[&'static str; 2]>> {
        self.kernels.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn reset(&self) {
        self.kernels().clear();
        self.peak.store(self.held.load(Relaxed), Relaxed);
        for counter in [
            &self.received,
            &self.peak_offloaded,
            &self.written,
            &self.read,
        ] {
            counter.store(0, Relaxed);
        }
    }

    pub fn report(&self) -> MemberReport {
        MemberReport {
            held_bytes: self.held.load(Relaxed),
            peak_bytes: self.peak.load(Relaxed),
            received_bytes: self.received.load(Relaxed),
            offloaded_bytes: self.offloaded.load(Relaxed),
            peak_offloaded_bytes: self.peak_offloaded.load(Relaxed),
            written_bytes: self.written.load(Relaxed),
            read_bytes: self.read.load(Relaxed),
        }
    }
}

/// Keeps a buffer on the ledger for as long as any shard views it.
#[derive(Debug)]
pub(crate) struct Allocation {
    pub buffer: Buffer,
    ledger: Arc<Ledger>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.ledger.held.fetch_sub(self.buffer.bytes, Relaxed);
    }
}

/// Keeps bytes on the ledger for as long as they are offloaded.
#[derive(Debug)]
pub(crate) struct Absence {
    bytes: u64,
    ledger: Arc<Ledger>,
}

impl Drop for Absence {
    fn drop(&mut self) {
        self.ledger.offloaded.fetch_sub(self.bytes, Relaxed);
    }
}
