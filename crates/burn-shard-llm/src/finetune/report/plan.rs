use std::fmt;

use burn_shard::Offload;
use bytesize::{ByteSize, KIB, MIB};

use crate::Devices;

/// What a run will train, on what, and in how much memory. It prints as a few lines.
///
/// [`Finetune`](crate::Finetune) has an example.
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
    /// Where the state will be, if the run offloads.
    pub offload: Option<OffloadPlan>,
}

/// Estimates for a run that offloads, in bytes and for all members together.
///
/// [`Finetune`](crate::Finetune) has an example.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct OffloadPlan {
    /// Where it offloads to.
    pub to: Offload,
    /// The state that stays on the members.
    pub resident_bytes: u64,
    /// The rest of it.
    pub offloaded_bytes: u64,
    /// The most room that this takes on the disk or in host memory.
    pub space_bytes: u64,
    /// What a step reads from there.
    pub read_bytes_per_step: u64,
    /// What a step writes there.
    pub written_bytes_per_step: u64,
    /// The lowest memory limit that the run accepts.
    pub least_limit: u64,
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let trainable = self.trainable;
        let all = self.parameters;
        let share = 100.0 * trainable as f64 / all as f64;
        writeln!(f, "train   {trainable} of {all} parameters ({share:.1}%)")?;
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
            "data    {} rows with {} target tokens, for {} steps",
            self.rows, self.tokens, self.steps
        )?;
        let [state, working] = [self.state_bytes, self.working_bytes].map(ByteSize);
        write!(
            f,
            "memory  {state} of state and about {working} of activations on each member of {}",
            self.devices
        )?;
        match &self.offload {
            Some(offload) => write!(f, "\n{offload}"),
            None => Ok(()),
        }
    }
}

impl fmt::Display for OffloadPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (place, space) = match &self.to {
            Offload::Folder(folder) => (format!("a file in {}", folder.display()), "the disk"),
            _ => ("host memory".to_owned(), "host memory"),
        };
        writeln!(
            f,
            "offload {} of all the state to {place}, while {} stays on the members; the least \
             memory limit is {}",
            ByteSize(self.offloaded_bytes),
            ByteSize(self.resident_bytes),
            rounded_up(self.least_limit),
        )?;
        write!(
            f,
            "moves   about {} read and {} written a step, in up to {} of {space}",
            ByteSize(self.read_bytes_per_step),
            ByteSize(self.written_bytes_per_step),
            ByteSize(self.space_bytes),
        )
    }
}

/// Returns a size in whole units, as a user would write a memory limit.
pub(crate) fn rounded_up(bytes: u64) -> String {
    if bytes < 16 * MIB {
        format!("{}KiB", bytes.div_ceil(KIB))
    } else {
        format!("{}MiB", bytes.div_ceil(MIB))
    }
}
