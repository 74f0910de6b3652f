//! The calls of the engine that are not ops, for callers that do not know the members' backend.

use std::time::Duration;

use burn_backend::{DType, TensorData};
use burn_ir::{TensorId, TensorIr};
use burn_router::RouterClient;
use burn_shard_kernels::MemberBackend;

use crate::{
    Error, Generator, MeshClient, Offload, Pieces, Placement, Report, Source, Taping, Target, Use,
};

/// Declares [`Control`], with methods that each call the engine's method of the same name.
macro_rules! control {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {
        /// What can be asked of a [`Group`](crate::Group), whatever its backend.
        pub trait Control: Send + Sync {
            /// Hands out the id of a new tensor.
            fn next_id(&self) -> TensorId;
            $($(#[$doc])* fn $name(&self, $($argument: $type),*) $(-> $output)?;)*
        }

        impl<B: MemberBackend> Control for MeshClient<B> {
            fn next_id(&self) -> TensorId {
                self.create_empty_handle()
            }

            $(fn $name(&self, $($argument: $type),*) $(-> $output)? {
                self.lock().$name($($argument),*)
            })*
        }
    };
}

control! {
    /// Makes a tensor in a weight's placement. Other hosts look for their slices in the `source`.
    fn upload(id: TensorId, data: TensorData, source: Option<Source>) -> Result<(), Error>;
    /// Reads a tensor's whole value, whatever the [limit](MeshClient::set_read_limit).
    fn read(tensor: &TensorIr) -> Result<TensorData, Error>;
    /// Takes a snapshot of a tensor, to be read a slice at a time and on any thread.
    fn pieces(id: TensorId, dtype: DType) -> Result<Pieces, Error>;
    /// Returns where a tensor is.
    fn placement(id: TensorId) -> Result<Placement, Error>;
    /// Moves a tensor's elements between members. Its clones move with it.
    fn place(id: TensorId, target: Target) -> Result<(), Error>;
    /// Fails if a live tensor that was made after this id was handed out has failed.
    fn check_since(mark: TensorId) -> Result<(), Error>;

    /// Returns the source of the keys of random tensors.
    fn generator() -> Generator;
    /// Sets the source of the keys of random tensors.
    fn set_generator(generator: Generator);
    /// Records or replays the random numbers that the current stream draws.
    fn set_taping(taping: Taping);

    /// Finds room for these updates. If there is any, no op is refused room until they end.
    fn begin_updates(uses: Vec<(TensorId, Use)>) -> Result<(), Error>;
    /// Runs the ops so far, and then has the memory limit hold again.
    fn end_updates();
    /// Has the members start on the work that they have been given, since no more may come soon.
    fn start_queued();

    /// Returns what the members hold and have moved, as of the last flush.
    fn report() -> Report;
    /// Returns the time that has gone into planning and scheduling, for benchmarks.
    fn planning_time() -> Duration;
    /// Whether no tensor is left.
    fn is_idle() -> bool;

    /// Starts the counts, the seed and the modes afresh.
    fn reset();
    /// Starts a new profile for the report, or ends the present one.
    fn set_profiling(on: bool);
    /// Has the products of later ops on `f32` run in this half precision, or with `None` in `f32`.
    fn set_autocast(half: Option<DType>);
    /// Makes an op that would fall back fail instead.
    fn set_strict(strict: bool);
    /// Gives every new tensor a pseudo-random placement, drawn from this seed.
    fn set_stress(seed: Option<u64>);
    /// Has each host keep a mirror of the weights that it gathers. The group must have no tensor.
    fn set_hybrid() -> Result<(), Error>;
    /// Keeps state off the members' devices. The group must have no tensor.
    fn set_offload(offload: Offload) -> Result<(), Error>;
    /// Limits what the members hold together. The group must have no tensor.
    fn set_memory_limit(bytes: u64) -> Result<(), Error>;
}
