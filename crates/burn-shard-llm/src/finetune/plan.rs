use std::fmt;

use burn_shard::{NamedParams, ParamInfo};
use burn_shard_backend::{tokens_of_busiest, weight_placement};
use bytesize::ByteSize;

use super::{Finetune, Method, Shard};
use crate::{CausalLm, Devices, Error, Precision, data::Dataset};

/// What a run will train, on what, and in how much memory. It prints as a few lines.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// The number of weights' elements, with any adapters, counting a tied weight once.
    pub parameters: usize,
    /// How many of them are not frozen.
    pub trainable: usize,
    /// The weights that are wholly frozen.
    pub frozen: Vec<String>,
    /// The weights of which only some elements are.
    pub partly_frozen: Vec<String>,
    /// The rows in the data.
    pub rows: usize,
    /// Their target tokens.
    pub tokens: usize,
    /// The steps of the whole run.
    pub steps: usize,
    /// Where it runs.
    pub devices: Devices,
    /// The bytes of weights, gradients and moments on the member that has the most.
    pub state_bytes: u64,
    /// An estimate of that member's activations and gathered weights, in a pass of the longest rows.
    pub working_bytes: u64,
}

impl Plan {
    pub(super) fn new(
        settings: &Finetune,
        model: &CausalLm,
        data: &Dataset,
        steps: usize,
        members: usize,
    ) -> Result<Self, Error> {
        let (table, config) = (model.param_table()?, model.config());
        let names = |keep: fn(&ParamInfo) -> bool| {
            table
                .iter()
                .filter(|row| keep(row))
                .map(|row| row.name.clone())
                .collect()
        };
        let has_gradients = settings.perturb != Some(Method::Mezo);
        let state = |row: &ParamInfo| {
            let placement = weight_placement(&row.shape, members);
            let share = match placement.partition() {
                Some(slices) => slices.elements(&row.shape).max().unwrap_or(0),
                None => row.elements(),
            };
            let weight = if settings.shard == Shard::Full {
                share
            } else {
                row.elements()
            };
            4 * (weight
                + if has_gradients && row.trainable_elements() > 0 {
                    3 * share
                } else {
                    0
                })
        };

        let rows = settings
            .rows_per_pass()
            .min(data.len().max(settings.batch_size));
        let tokens = tokens_of_busiest(rows, data.longest, members);
        let per_token = match has_gradients {
            true if settings.recompute => config.layers * config.width + 2 * config.activations(),
            true => (config.layers + 1) * config.activations(),
            false => config.activations(),
        };
        let in_blocks = table.iter().filter(|row| row.shape[0] != config.vocab_size);
        let gathered = 2 * in_blocks.map(ParamInfo::elements).max().unwrap_or(0);
        let size = if settings.precision == Precision::F32 {
            4
        } else {
            2
        };
        Ok(Self {
            parameters: table.iter().map(ParamInfo::elements).sum(),
            trainable: table.iter().map(ParamInfo::trainable_elements).sum(),
            frozen: names(|row| row.trainable_elements() == 0),
            partly_frozen: names(|row| row.trainable_elements() > 0 && row.frozen_elements > 0),
            rows: data.len(),
            tokens: data.targets,
            steps,
            devices: settings.devices.clone(),
            state_bytes: table.iter().map(state).sum::<usize>() as u64,
            working_bytes: (tokens as u64)
                .saturating_mul(per_token as u64)
                .saturating_add(gathered as u64)
                .saturating_mul(size),
        })
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            parameters,
            trainable,
            rows,
            tokens,
            steps,
            devices,
            ..
        } = self;
        let share = 100.0 * *trainable as f64 / *parameters as f64;
        writeln!(
            f,
            "train   {trainable} of {parameters} parameters ({share:.1}%)"
        )?;
        let some = |names: &[String]| match names {
            [] => "nothing".to_owned(),
            [first, second, _, _, ..] => format!("{first}, {second} and {} more", names.len() - 2),
            few => few.join(", "),
        };
        match (&self.frozen[..], &self.partly_frozen[..]) {
            (whole, []) => writeln!(f, "frozen  {}", some(whole))?,
            ([], parts) => writeln!(f, "frozen  parts of {}", some(parts))?,
            (whole, parts) => writeln!(f, "frozen  {}; parts of {}", some(whole), some(parts))?,
        }
        writeln!(
            f,
            "data    {rows} rows with {tokens} target tokens, for {steps} steps"
        )?;
        let [state, working] = [self.state_bytes, self.working_bytes].map(ByteSize);
        write!(
            f,
            "memory  {state} of state and about {working} of activations on each member of {devices}"
        )
    }
}
