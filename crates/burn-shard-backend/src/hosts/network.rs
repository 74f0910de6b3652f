use std::{env, ops::Deref, sync::Arc};

/// Bytes that stay where they are until they have been sent.
pub type Message = Arc<dyn Deref<Target = [u8]> + Send + Sync>;

/// If a launcher has started several ranks of this program, the variable that says so, and how many.
pub fn launched_ranks() -> Option<(&'static str, usize)> {
    // Open MPI's, MPICH's and Intel MPI's, and that of Slurm's `srun`.
    let variables = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];
    let count = |name| Some((name, env::var(name).ok()?.parse().ok()?));
    let first = variables.into_iter().find_map(count);
    first.filter(|(_, ranks)| *ranks > 1)
}

/// Carries messages between the processes of a job.
///
/// It has no errors. A job cannot go on without one of its processes, so a network that has lost one
/// says so, and ends the job.
pub trait Network: Send + Sync {
    /// This process's number. Rank 0 runs the user's program.
    fn rank(&self) -> usize;

    /// The number of processes.
    fn ranks(&self) -> usize;

    /// Queues a message, and does not wait for it to leave.
    fn send(&self, to: usize, lane: Lane, message: Message);

    /// Waits for the next message that a rank has sent on a lane. If one that `is_due` does not come, the
    /// rank counts as lost.
    fn receive(&self, from: usize, lane: Lane, is_due: bool) -> Vec<u8>;
}

/// Messages keep their order within a lane, and never wait for those of another to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// What rank 0 tells the others to do.
    Commands,
    /// What a command has the ranks tell each other.
    Answers,
    /// The parts of collectives.
    Shards,
    /// What a checkpoint reads, while the mesh works on.
    Pieces,
}

impl Lane {
    /// Every lane, at the index of its number.
    pub const ALL: [Self; 4] = [Self::Commands, Self::Answers, Self::Shards, Self::Pieces];
}
