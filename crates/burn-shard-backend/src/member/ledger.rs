//! Bytes held and moved, counted from the allocations that exist, and never estimated from a formula.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed},
    },
};

use burn_shard_kernels::Buffer;
use parking_lot::Mutex;
use strum::VariantArray;

use crate::observe::{MemberReport, MemoryByRole, Role};

/// One member's counters.
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    held: AtomicU64,
    held_by_role: [AtomicU64; Role::VARIANTS.len()],
    is_profiled: AtomicBool,
    /// Since the profile began.
    peak_by_role: Mutex<MemoryByRole>,
    peak: AtomicU64,
    received: AtomicU64,
    offloaded: AtomicU64,
    peak_offloaded: AtomicU64,
    written: AtomicU64,
    read: AtomicU64,
    /// Pairs of an op and what ran it.
    kernels: Mutex<BTreeSet<[&'static str; 2]>>,
}

/// The [`Report::kernels`](crate::Report::kernels) of all members.
pub(crate) fn kernels<'a>(ledgers: impl Iterator<Item = &'a Ledger>) -> BTreeMap<String, String> {
    let pairs = BTreeSet::from_iter(ledgers.flat_map(|ledger| ledger.kernels.lock().clone()));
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
    pub fn allocate(self: &Arc<Self>, buffer: Buffer, role: Role) -> Arc<Allocation> {
        let held = self.held.fetch_add(buffer.bytes, Relaxed) + buffer.bytes;
        self.peak.fetch_max(held, Relaxed);
        self.held_by_role[role as usize].fetch_add(buffer.bytes, Relaxed);
        self.note_roles();
        Arc::new(Allocation {
            buffer,
            role: AtomicU8::new(role as u8),
            ledger: self.clone(),
        })
    }

    /// Starts the peak by role afresh, or stops following it.
    pub fn set_profiled(&self, on: bool) {
        *self.peak_by_role.lock() = MemoryByRole::default();
        self.is_profiled.store(on, Relaxed);
        self.note_roles();
    }

    pub fn peak_by_role(&self) -> MemoryByRole {
        *self.peak_by_role.lock()
    }

    fn note_roles(&self) {
        if self.is_profiled.load(Relaxed) {
            let now = MemoryByRole::new(|role| self.held_by_role[role as usize].load(Relaxed));
            let mut peak = self.peak_by_role.lock();
            if now.total() >= peak.total() {
                *peak = now;
            }
        }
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
        self.kernels.lock().insert([op, kernel]);
    }

    pub fn reset(&self) {
        self.kernels.lock().clear();
        self.peak.store(self.held.load(Relaxed), Relaxed);
        self.received.store(0, Relaxed);
        self.peak_offloaded.store(0, Relaxed);
        self.written.store(0, Relaxed);
        self.read.store(0, Relaxed);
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
    /// The discriminant of its [`Role`].
    role: AtomicU8,
    ledger: Arc<Ledger>,
}

impl Allocation {
    pub fn role(&self) -> Role {
        Role::VARIANTS[usize::from(self.role.load(Relaxed))]
    }

    /// An op may write its result over an input, so the role can change.
    pub fn set_role(&self, role: Role) {
        let earlier = usize::from(self.role.swap(role as u8, Relaxed));
        if earlier != role as usize {
            let by_role = &self.ledger.held_by_role;
            by_role[earlier].fetch_sub(self.buffer.bytes, Relaxed);
            by_role[role as usize].fetch_add(self.buffer.bytes, Relaxed);
            self.ledger.note_roles();
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.ledger.held.fetch_sub(self.buffer.bytes, Relaxed);
        self.ledger.held_by_role[self.role() as usize].fetch_sub(self.buffer.bytes, Relaxed);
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
