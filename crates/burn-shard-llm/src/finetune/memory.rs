//! What a run will hold where, from the shapes of its weights, and whether that fits.

use burn_shard::{NamedParams, Offload, ParamInfo};
use burn_shard_backend::{tokens_of_busiest, weight_placement};
use bytesize::{ByteSize, KIB, MIB};
use sysinfo::System;

use super::{Finetune, Method, OffloadPlan, Shard};
use crate::{
    CausalLm, Devices, Error, Precision,
    data::{Dataset, MOST_SHARED_ROWS},
    hf::Storages,
};

/// The bytes of an element of a trained weight, a gradient or a moment.
const F32: u64 = 4;
/// Those of PGD and FreeLB, unless they are set.
const INNER_STEPS: usize = 3;

/// The sizes are in bytes, and for the member that has the most.
pub(super) struct Needs<'a> {
    settings: &'a Finetune,
    /// Those on this host, which share its memory and its limit.
    members: u64,
    weights: u64,
    gradients: u64,
    /// Its share of its host's copy of the weights, under hybrid sharding.
    mirrors: u64,
    /// Of one weight.
    largest_shard: u64,
    /// Activations and gathered weights, in a pass of the longest rows.
    pub working: u64,
    /// What the largest single op holds. All else can be offloaded meanwhile.
    largest_op: u64,
}

impl<'a> Needs<'a> {
    pub fn new(
        settings: &'a Finetune,
        model: &CausalLm,
        storages: &Storages,
        data: &Dataset,
        members: usize,
    ) -> Result<Self, Error> {
        let (table, config) = (model.param_table()?, model.architecture());
        let has_gradients = settings.perturb != Some(Method::Mezo);
        let elements = |shape: &[usize], shard| match weight_placement(shape, members).partition() {
            Some(slices) if shard == Shard::Full => {
                slices.elements(shape).max().unwrap_or(0) as u64
            }
            _ => shape.iter().product::<usize>() as u64,
        };
        let share = |row: &ParamInfo| F32 * elements(&row.shape, Shard::Full);
        let weight = |row: &ParamInfo| {
            let (shape, size) = storages.held(row);
            size * elements(&shape, settings.shard)
        };
        // An op may widen a frozen weight.
        let widened = |row: &ParamInfo| F32 * elements(&row.shape, settings.shard);
        let is_trained = |row: &&ParamInfo| has_gradients && row.trainable_elements() > 0;
        let largest_shard = table.iter().map(widened).max().unwrap_or(0);

        let rows = settings.rows_per_pass();
        let rows = rows.min(data.len().max(settings.batch_size)) * data.most_rows;
        let tokens = tokens_of_busiest(rows, data.longest, members) as u64;
        let per_token = match has_gradients {
            true if settings.recompute => config.layers * config.width + 2 * config.activations,
            true => (config.layers + 1) * config.activations,
            false => config.activations,
        };
        let in_blocks = table.iter().filter(|row| row.shape[0] != config.vocab_size);
        let gathered = in_blocks.map(ParamInfo::elements).max().unwrap_or(0) as u64;
        let size = match settings.precision {
            Precision::F32 => 4,
            Precision::Bf16 => 2,
        };
        let working = tokens.saturating_mul(per_token as u64);
        let working = working.saturating_add(2 * gathered).saturating_mul(size);

        // An op on a weight has two inputs and a result. A mask is a third input. Under wgpu an update
        // is not taken in chunks. Every member also sees every token of the embedding and the loss.
        let is_on_cpu = is_on_cpu(&settings.devices);
        let has_mask = |row: &ParamInfo| row.frozen_elements > 0 && row.trainable_elements() > 0;
        let shards = 3
            + u64::from(table.iter().any(has_mask) || settings.shard == Shard::Optimizer)
            + u64::from(matches!(settings.devices, Devices::Wgpu(_)));
        let row = F32 * (data.longest * config.width) as u64;
        let on_weight =
            (shards * largest_shard).saturating_add(row.saturating_mul(4 * rows as u64));
        // GPUs have the next weight and the last gradient under way too. Members that share a row each
        // hold all its keys and values, and their gradients.
        let copies = if is_on_cpu { 4 } else { 10 };
        let shared_rows = if settings.pack && members > 1 {
            12 * row * rows.min(MOST_SHARED_ROWS) as u64
        } else if rows.is_multiple_of(members) {
            0
        } else {
            12 * row
        };
        let in_block = tokens.saturating_mul(F32 * config.activations as u64);
        let in_block = in_block.saturating_add(copies * F32 * gathered + shared_rows);
        let on_this_host = settings.devices.count() as u64;
        let has_mirrors = settings.hybrid && settings.shard == Shard::Full;
        let mirrored = table
            .iter()
            .filter(|_| has_mirrors && members as u64 > on_this_host);
        let gathered_bytes = |row: &ParamInfo| match storages.of(&row.name) {
            Some(storage) if storage.is_quantized() => storages.bytes(row),
            _ => size * row.elements() as u64,
        };
        let mirrored: u64 = mirrored.map(gathered_bytes).sum();
        Ok(Self {
            settings,
            members: on_this_host,
            weights: table.iter().map(weight).sum(),
            gradients: table.iter().filter(is_trained).map(share).sum(),
            mirrors: mirrored.div_ceil(on_this_host),
            largest_shard,
            working,
            largest_op: on_weight.max(in_block),
        })
    }

    /// Weights, gradients and moments, and any mirrors.
    pub fn state(&self) -> u64 {
        self.weights + self.mirrors + 3 * self.gradients
    }

    /// The forward and backward passes of a step.
    fn passes(&self) -> u64 {
        let settings = self.settings;
        let inner = settings.perturb_steps.unwrap_or(INNER_STEPS);
        let each = match settings.perturb {
            None | Some(Method::Mezo) => 1,
            Some(Method::Pgd) => inner.saturating_add(1),
            Some(Method::FreeLb) => inner,
            Some(_) => 2,
        };
        let micro_batches = settings.batch_size.div_ceil(settings.rows_per_pass());
        micro_batches.saturating_mul(each) as u64
    }

    /// The state at its largest: with a later pass's gradients, perturbed weights and saved casts.
    fn peak_state(&self) -> u64 {
        let settings = self.settings;
        let perturbed = match settings.perturb {
            None | Some(Method::Mezo | Method::FreeLb) => 0,
            Some(Method::Fgm | Method::Pgd) if settings.perturb_params.is_none() => {
                2 * self.largest_shard
            }
            Some(_) => 2 * self.gradients,
        };
        let has_casts = settings.precision != Precision::F32 && !settings.recompute;
        let casts = if has_casts { self.weights / 2 } else { 0 };
        self.state() + self.gradients * u64::from(self.passes() > 1) + perturbed + casts
    }

    /// A limit for all members, in which each has these bytes and an eighth more for its collectives.
    fn limit_for(&self, bytes: u64) -> u64 {
        let limit = bytes.saturating_add(bytes / 8).saturating_mul(self.members);
        let unit = if limit < 16 * MIB { KIB } else { MIB };
        limit.div_ceil(unit).saturating_mul(unit)
    }

    fn least_limit(&self) -> u64 {
        self.limit_for(self.largest_op)
    }

    fn limit_without_offload(&self) -> u64 {
        let at_peak = self.working.saturating_add(self.largest_op);
        self.limit_for(at_peak.saturating_add(self.peak_state()))
    }

    pub fn offload_plan(&self) -> Option<OffloadPlan> {
        let state = self.members * self.state();
        let working = self.members.saturating_mul(self.working);
        let room = self.settings.memory_limit.unwrap_or(0);
        let resident = room.saturating_sub(working).min(state);
        let offloaded = state - resident;

        let (weights, gradients) = (self.weights as f64, self.gradients as f64);
        let passes = self.passes() as f64;
        // A pass reads the weights twice and writes gradients, which are added to the earlier ones.
        // The norm reads them again, and the update reads four tensors and writes three.
        let [read, written] = match self.settings.perturb {
            Some(Method::Mezo) => [(3.0 * passes + 1.0) * weights, weights],
            _ => [
                2.0 * passes * weights + (2.0 * passes + 3.0) * gradients,
                (2.0 * passes + 2.0) * gradients,
            ],
        };
        let moved = |bytes: f64| (bytes * offloaded as f64 / self.state() as f64) as u64;
        // What has come back to a member keeps its copy, and an update's results lie beside its inputs.
        let space = self.members * (self.peak_state() + 3 * self.largest_shard);
        Some(OffloadPlan {
            to: self.settings.offload.clone()?,
            resident_bytes: resident,
            offloaded_bytes: offloaded,
            space_bytes: if offloaded > 0 { space } else { 0 },
            read_bytes_per_step: moved(read),
            written_bytes_per_step: moved(written),
            least_limit: self.least_limit(),
        })
    }

    /// Refuses a run that cannot keep its limit, or whose state is more than this machine's memory.
    pub fn check(&self) -> Result<(), Error> {
        self.check_limit()?;
        host_memory().map_or(Ok(()), |memory| self.check_host(memory))
    }

    fn check_limit(&self) -> Result<(), Error> {
        let Some(limit) = self.settings.memory_limit else {
            return Ok(());
        };
        let least = self.least_limit();
        let problem = match self.settings.offload {
            Some(_) if limit < least => format!(
                "is too low for the run's largest op: the least that would do is --memory-limit {}",
                as_flag(least)
            ),
            None if limit < self.limit_without_offload() => format!(
                "is too low for a run that offloads nothing: raise it to {}, or use --offload DIR \
                 --memory-limit {}",
                as_flag(self.limit_without_offload()),
                as_flag(limit.max(least))
            ),
            _ => return Ok(()),
        };
        let limit = ByteSize(limit);
        Err(Error::Setting(format!(
            "a memory limit of {limit} {problem}"
        )))
    }

    fn check_host(&self, memory: u64) -> Result<(), Error> {
        let state = self.members * self.state();
        let on_host = match (self.offload_plan(), is_on_cpu(&self.settings.devices)) {
            (Some(plan), true) if plan.to != Offload::Host => plan.resident_bytes,
            (Some(plan), false) if plan.to == Offload::Host => plan.offloaded_bytes,
            (_, true) => state,
            (_, false) => 0,
        };
        if on_host <= memory {
            return Ok(());
        }
        let mesh = match self.settings.devices {
            Devices::Plain => "--devices cpu:1 ",
            _ => "",
        };
        Err(Error::Setting(format!(
            "the run would keep {} of weights, gradients and moments in memory, but this machine has \
             {}: use {mesh}--offload DIR --memory-limit {}, or train less with --lora-rank, --quantize or --freeze",
            ByteSize(on_host),
            ByteSize(memory),
            as_flag((memory / 2).max(self.least_limit())),
        )))
    }
}

fn is_on_cpu(devices: &Devices) -> bool {
    matches!(devices, Devices::Plain | Devices::Cpu(_))
}

/// With swap, and within a container's limit. `None` where the system does not say.
fn host_memory() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    let limits = system.cgroup_limits();
    let memory = limits.map_or(system.total_memory(), |limits| limits.total_memory);
    (memory > 0).then(|| memory + system.total_swap())
}

/// A size as `--memory-limit` takes it, rounded up.
pub(super) fn as_flag(bytes: u64) -> String {
    if bytes < 16 * MIB {
        format!("{}KiB", bytes.div_ceil(KIB))
    } else {
        format!("{}MiB", bytes.div_ceil(MIB))
    }
}

#[cfg(test)]
mod tests {
    use bytesize::GIB;

    use super::*;

    /// What a machine with 10 GiB says to 16 GiB of state on two members.
    fn refusal(devices: Devices, offload: Option<Offload>, limit: Option<u64>) -> Option<String> {
        let mut settings = Finetune::new("model", "data", "out");
        (settings.devices, settings.offload, settings.memory_limit) = (devices, offload, limit);
        let needs = Needs {
            settings: &settings,
            members: 2,
            weights: 2 * GIB,
            gradients: 2 * GIB,
            mirrors: 0,
            largest_shard: 100 * MIB,
            working: 512 * MIB,
            largest_op: 400 * MIB,
        };
        needs.check_host(10 * GIB).err().map(|e| e.to_string())
    }

    #[test]
    fn state_beyond_the_hosts_memory_is_refused_with_flags_that_fit() {
        let (cpu, gpus) = (|| Devices::Cpu(2), || Devices::Cuda(vec![0, 1]));
        let (disk, host) = (|| Some(Offload::Folder("spill".into())), Offload::Host);
        for (devices, offload, limit) in [
            (cpu(), None, None),
            (cpu(), Some(host.clone()), None),
            (cpu(), disk(), Some(12 * GIB)),
            (gpus(), Some(host.clone()), None),
        ] {
            let refusal = refusal(devices, offload, limit).unwrap();
            assert!(refusal.contains("--offload DIR --memory-limit 5120MiB"));
        }
        assert_eq!(refusal(cpu(), disk(), Some(5 * GIB)), None);
        assert_eq!(refusal(gpus(), Some(host), Some(8 * GIB)), None);
        assert_eq!(refusal(gpus(), None, None), None);
    }
}
