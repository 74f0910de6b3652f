//! What a run will hold where, from the shapes of its weights, and whether that fits.

use burn_shard::{Footprint, Offload, ParamInfo, Policy};
use bytesize::{ByteSize, KIB, MIB};

use crate::{
    Devices, Error, Method, OffloadPlan, Precision, Setting, Shard,
    data::Dataset,
    devices::Ranks,
    family::Architecture,
    finetune::{
        report::rounded_up,
        settings::{Passes, RunRecipe},
    },
    hf::Storages,
    rows::MOST_SHARED_ROWS,
};

/// The bytes of an element of a trained weight, a gradient or a moment.
const F32: u64 = 4;
/// The default number of PGD's and FreeLB's inner steps.
const INNER_STEPS: usize = 3;

/// What a run's memory depends on, beside its settings.
pub(crate) struct Workload<'a> {
    pub table: &'a [ParamInfo],
    pub architecture: &'a Architecture,
    pub storages: &'a Storages,
    pub data: &'a Dataset,
    pub eval_data: Option<&'a Dataset>,
    pub members: usize,
}

/// What a run needs, in bytes, on the member that has the most.
pub(crate) struct Needs<'a> {
    recipe: &'a RunRecipe,
    passes: Passes,
    /// The members on this host, which share its memory and its limit.
    members: u64,
    weights: u64,
    gradients: u64,
    /// Its share of its host's copy of the weights, under hybrid sharding.
    mirrors: u64,
    /// The largest shard of one weight.
    largest_shard: u64,
    /// Activations and gathered weights, in a pass of the longest rows.
    pub working: u64,
    /// What the largest single op holds. All else can be offloaded meanwhile.
    largest_op: u64,
    /// The number of weights.
    tensors: u64,
    /// The tokens of a step, which the host holds once for all members.
    batch: u64,
}

impl<'a> Needs<'a> {
    /// Estimates a run of the recipe with these passes in place of its own.
    pub fn new(recipe: &'a RunRecipe, passes: Passes, work: &Workload<'_>) -> Self {
        let Workload {
            table,
            architecture: config,
            storages,
            data,
            members,
            ..
        } = *work;
        let has_gradients = recipe.perturb != Some(Method::Mezo);
        let policy = match recipe.shard {
            Shard::Full => Policy::Stored,
            _ => Policy::Whole,
        };
        let mesh = match is_on_cpu(&recipe.devices) {
            true => Footprint::on_cpus(members, policy),
            false => Footprint::on_gpus(members, policy),
        };
        let share = |row: &ParamInfo| F32 * mesh.state_elements(&row.shape);
        let weight = |row: &ParamInfo| {
            let (shape, size) = storages.held(row);
            size * mesh.weight_elements(&shape)
        };
        // An op may widen a frozen weight.
        let widened = |row: &ParamInfo| F32 * mesh.weight_elements(&row.shape);
        let is_trained = |row: &&ParamInfo| has_gradients && row.trainable_elements() > 0;
        let largest_shard = table.iter().map(widened).max().unwrap_or(0);

        let busiest = |data: &Dataset| {
            let rows = passes.micro_batch * data.most_rows;
            most(rows, members, |rows| mesh.tokens(rows, data.longest) as u64)
        };
        let both = || [data].into_iter().chain(work.eval_data);
        let most_tokens = both().map(busiest).max().unwrap_or(0);
        let longest = both().map(|own| own.longest).max().unwrap_or(0);
        let rows = passes.micro_batch * both().map(|own| own.most_rows).max().unwrap_or(1);
        let per_token = match has_gradients {
            true if passes.recompute => config.layers * config.width + 2 * config.activations,
            true => (config.layers + 1) * config.activations,
            false => config.activations,
        };
        let in_blocks = table.iter().filter(|row| row.shape[0] != config.vocab_size);
        let widths = in_blocks.clone().flat_map(|row| row.shape.iter().copied());
        let widest = widths.max().unwrap_or(0);
        let largest = in_blocks.max_by_key(|row| row.elements());
        let [from, to] =
            largest.map_or([1; 2], |row| [row.shape[0], row.elements() / row.shape[0]]);
        let size = match recipe.precision {
            Precision::F32 => 4,
            Precision::Bf16 => 2,
        };
        let working = busiest(data).saturating_mul(per_token as u64);
        let working = working.max(most_tokens.saturating_mul(config.activations as u64));
        let gathered = 2 * (from * to) as u64;
        let working = working.saturating_add(gathered).saturating_mul(size);

        // An op on a weight has two inputs and a result. A mask or a move is a third input. Under wgpu an
        // update is not taken in chunks.
        let has_mask = |row: &ParamInfo| row.frozen_elements > 0 && row.trainable_elements() > 0;
        let has_third_input = table.iter().any(has_mask)
            || recipe.perturb.is_some()
            || recipe.shard == Shard::Optimizer;
        let shards =
            3 + u64::from(has_third_input) + u64::from(matches!(recipe.devices, Devices::Wgpu(_)));
        let head = mesh.cross_entropy(most_tokens as usize, [config.vocab_size, config.width]);
        let on_weight = (shards * largest_shard).max(head.saturating_add(largest_shard));

        let width = config.attention_width.max(config.width);
        let mut in_attention = most(rows, members, |rows| mesh.attention(rows, longest, width));
        if recipe.pack {
            let len = longest * rows.min(MOST_SHARED_ROWS);
            let packed = mesh.attention(rows.div_ceil(MOST_SHARED_ROWS), len, width);
            in_attention = in_attention.max(packed);
        }
        // In the backward pass, a gate has five tensors of its width.
        let per_token = F32 * config.activations.max(5 * widest) as u64;
        let in_block = most_tokens.saturating_mul(per_token).max(in_attention);
        let in_block = in_block.saturating_add(mesh.linear([from, to]));
        let on_this_host = recipe.devices.count() as u64;
        let has_mirrors = recipe.ranks == Ranks::Hybrid && recipe.shard == Shard::Full;
        let mirrored = table
            .iter()
            .filter(|_| has_mirrors && members as u64 > on_this_host);
        let gathered_bytes = |row: &ParamInfo| match storages.of(&row.name) {
            Some(storage) if storage.is_nf4() => storages.bytes(row),
            _ => size * row.elements() as u64,
        };
        let mirrored: u64 = mirrored.map(gathered_bytes).sum();
        Self {
            recipe,
            passes,
            members: on_this_host,
            weights: table.iter().map(weight).sum(),
            gradients: table.iter().filter(is_trained).map(share).sum(),
            mirrors: mirrored.div_ceil(on_this_host),
            largest_shard,
            working,
            largest_op: on_weight.max(in_block),
            tensors: table.len() as u64,
            batch: (recipe.batch_size * data.most_rows) as u64 * (8 * data.longest as u64 + 256),
        }
    }

    /// Weights, gradients and moments, and any mirrors.
    pub fn state(&self) -> u64 {
        self.weights + self.mirrors + 3 * self.gradients
    }

    /// Returns the number of forward and backward passes in a step.
    fn pass_count(&self) -> u64 {
        let recipe = self.recipe;
        let inner = recipe.perturb_steps.unwrap_or(INNER_STEPS);
        let each = match recipe.perturb {
            None | Some(Method::Mezo) => 1,
            Some(Method::Pgd) => inner.saturating_add(1),
            Some(Method::FreeLb) => inner,
            Some(_) => 2,
        };
        let micro_batches = recipe.batch_size.div_ceil(self.passes.micro_batch);
        micro_batches.saturating_mul(each) as u64
    }

    /// The state at its largest: with a later pass's gradients, perturbed weights and saved casts.
    fn peak_state(&self) -> u64 {
        let recipe = self.recipe;
        let params = &recipe.perturb_params;
        let perturbed = match recipe.perturb {
            None | Some(Method::Mezo | Method::FreeLb) => 0,
            Some(Method::Fgm | Method::Pgd) if params.is_none() => 2 * self.largest_shard,
            Some(_) => 2 * self.gradients,
        };
        let has_casts = recipe.precision != Precision::F32 && !self.passes.recompute;
        let casts = if has_casts { self.weights / 2 } else { 0 };
        self.state() + self.gradients * u64::from(self.pass_count() > 1) + perturbed + casts
    }

    /// Returns a limit for all members that leaves each of them these bytes.
    fn limit_for(&self, bytes: u64) -> u64 {
        let limit = Footprint::limit_for(bytes).saturating_mul(self.members);
        let unit = if limit < 16 * MIB { KIB } else { MIB };
        limit.div_ceil(unit).saturating_mul(unit)
    }

    fn least_limit(&self) -> u64 {
        self.limit_for(self.largest_op)
    }

    /// All but the state, at its largest.
    fn peak_working(&self) -> u64 {
        self.working.saturating_add(self.largest_op)
    }

    fn limit_without_offload(&self) -> u64 {
        self.limit_for(self.peak_working().saturating_add(self.peak_state()))
    }

    /// The most that is offloaded at any time. What has come back to a member keeps its copy, and an
    /// update's results lie beside its inputs.
    fn offload_space(&self) -> u64 {
        let activations = match self.recipe.memory_limit {
            Some(limit) if limit >= self.limit_without_offload() => return 0,
            Some(limit) if limit < self.limit_for(self.peak_working()) => self.peak_working(),
            _ => 0,
        };
        let padding = Footprint::offload_padding(6 * self.tensors);
        let state = self.peak_state() + 3 * self.largest_shard + padding;
        self.members
            .saturating_mul(state.saturating_add(activations))
    }

    /// The most bytes of tensors and tokens that this host's memory holds.
    pub fn host_bytes(&self) -> u64 {
        let recipe = self.recipe;
        let on_cpu = is_on_cpu(&recipe.devices);
        let working = self.peak_working().saturating_mul(self.members);
        let state = self.members * self.peak_state();
        let all = working.saturating_add(state);
        let tensors = match (&recipe.offload, recipe.memory_limit, on_cpu) {
            (Some(Offload::Folder(_)), Some(limit), true) => all.min(limit),
            (Some(Offload::Folder(_)), None, true) => working,
            (_, _, true) => all,
            (Some(Offload::Host), limit, false) => state.saturating_sub(limit.unwrap_or(0)),
            (_, _, false) => 0,
        };
        tensors.saturating_add(self.batch)
    }

    pub fn offload_plan(&self) -> Option<OffloadPlan> {
        let state = self.members * self.state();
        let working = self.members.saturating_mul(self.working);
        let room = self.recipe.memory_limit.unwrap_or(0);
        let resident = room.saturating_sub(working).min(state);
        let offloaded = state - resident;

        let weights = self.weights as f64;
        let gradients = self.gradients as f64;
        let passes = self.pass_count() as f64;
        // A pass reads the weights twice and writes gradients, which are added to the earlier ones.
        // The norm reads them again, and the update reads four tensors and writes three.
        let [read, written] = match self.recipe.perturb {
            Some(Method::Mezo) => [(3.0 * passes + 1.0) * weights, weights],
            _ => [
                2.0 * passes * weights + (2.0 * passes + 3.0) * gradients,
                (2.0 * passes + 2.0) * gradients,
            ],
        };
        let moved = |bytes: f64| (bytes * offloaded as f64 / self.state() as f64) as u64;
        Some(OffloadPlan {
            to: self.recipe.offload.clone()?,
            resident_bytes: resident,
            offloaded_bytes: offloaded,
            space_bytes: self.offload_space(),
            read_bytes_per_step: moved(read),
            written_bytes_per_step: moved(written),
            least_limit: self.least_limit(),
        })
    }

    /// Refuses a run that cannot keep its limit.
    pub fn check_limit(&self) -> Result<(), Error> {
        use Setting::{MemoryLimit, Offload};
        let Some(limit) = self.recipe.memory_limit else {
            return Ok(());
        };
        let least = self.least_limit();
        let problem = match self.recipe.offload {
            Some(_) if limit < least => format!(
                "is too low for the run's largest op: the least that would do is {MemoryLimit} {}",
                rounded_up(least)
            ),
            None if limit < self.limit_without_offload() => format!(
                "is too low for a run that offloads nothing: raise it to {}, or use {Offload} DIR \
                 {MemoryLimit} {}",
                rounded_up(self.limit_without_offload()),
                rounded_up(limit.max(least))
            ),
            _ => return Ok(()),
        };
        let limit = ByteSize(limit);
        Err(MemoryLimit.refuse(format!("a memory limit of {limit} {problem}")))
    }

    /// Refuses a run that needs more than `room` of the machine's `memory`. `passes` names the
    /// settings with which it would not.
    pub fn check_host(&self, memory: u64, room: u64, passes: Option<String>) -> Result<(), Error> {
        use Setting::{
            BatchSize, Freeze, LoraRank, MemoryLimit, MicroBatch, Offload, Quantize, SeqLen,
        };
        if self.host_bytes() <= room {
            return Ok(());
        }
        let mesh = match self.recipe.devices {
            Devices::Plain => format!("{} cpu:1 ", Setting::Devices),
            _ => String::new(),
        };
        let limit = (memory / 2).max(self.least_limit());
        let advice = match passes {
            Some(passes) => format!("use {passes}"),
            None if self.batch > room / 2 => format!("lower {BatchSize}"),
            None if limit > room => format!("lower {SeqLen} or {MicroBatch}"),
            None => format!(
                "use {mesh}{Offload} DIR {MemoryLimit} {}, or train less with {LoraRank}, {Quantize} or {Freeze}",
                rounded_up(limit)
            ),
        };
        let [needed, memory] = [self.host_bytes(), memory].map(ByteSize);
        Err(MemoryLimit.refuse(format!(
            "the run would need {needed} of memory for its state and activations, but this machine has \
             {memory}, of which the program needs some: {advice}"
        )))
    }
}

/// Returns the largest size of a pass of up to `rows` rows. It has fewer at the end of a batch, or if some
/// have no target. Members may then share rows, or one of them may have more tokens.
fn most(rows: usize, members: usize, size: impl Fn(usize) -> u64) -> u64 {
    let counts = rows.saturating_sub(members).max(1)..=rows;
    counts.map(size).max().unwrap_or(0)
}

fn is_on_cpu(devices: &Devices) -> bool {
    matches!(devices, Devices::Plain | Devices::Cpu(_))
}

#[cfg(test)]
mod tests {
    use bytesize::GIB;

    use super::*;
    use crate::Finetune;

    /// What a machine with 10 GiB says to 16 GiB of state on two members.
    fn refusal(devices: Devices, offload: Option<Offload>, limit: Option<u64>) -> Option<String> {
        let mut settings = Finetune::new("model", "data", "out");
        (settings.devices, settings.offload, settings.memory_limit) = (devices, offload, limit);
        let recipe = settings.check().unwrap();
        let needs = Needs {
            recipe: &recipe,
            passes: recipe.passes(),
            members: 2,
            weights: 2 * GIB,
            gradients: 2 * GIB,
            mirrors: 0,
            largest_shard: 100 * MIB,
            working: 512 * MIB,
            largest_op: 400 * MIB,
            tensors: 100,
            batch: MIB,
        };
        let checked = needs.check_host(10 * GIB, 10 * GIB, None);
        checked.err().map(|error| error.to_string())
    }

    #[test]
    fn state_beyond_the_hosts_memory_is_refused_with_settings_that_fit() {
        let cpu = || Devices::Cpu(2);
        let gpus = || Devices::Cuda(vec![0, 1]);
        let disk = || Some(Offload::Folder("spill".into()));
        let host = Offload::Host;
        for (devices, offload, limit) in [
            (cpu(), None, None),
            (cpu(), Some(host.clone()), None),
            (cpu(), disk(), Some(12 * GIB)),
            (gpus(), Some(host.clone()), None),
        ] {
            let refusal = refusal(devices, offload, limit).unwrap();
            assert!(refusal.contains("`offload` DIR `memory_limit` 5120MiB"));
        }
        assert_eq!(refusal(cpu(), disk(), Some(5 * GIB)), None);
        assert_eq!(refusal(gpus(), Some(host), Some(8 * GIB)), None);
        assert_eq!(refusal(gpus(), None, None), None);
    }
}
