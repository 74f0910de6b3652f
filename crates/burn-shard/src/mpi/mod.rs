//! Joins the processes that `mpirun` or `srun` has started.

mod courier;
mod wire;

use std::{
    env,
    fs::File,
    io,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use burn::backend::Flex;
use burn_shard_backend::{Greeting, Hosts, launched_ranks};
use burn_shard_kernels::{MemberBackend, patience};
use xxhash_rust::xxh3::Xxh3;

use crate::{Error, Mesh};
use courier::Post;

/// For how long a rank waits for the work of another that is alive.
const DEFAULT_PATIENCE_SECONDS: u32 = 30 * 60;

/// Waits for all ranks. It takes this one's members, or the reason for which it has none.
pub(crate) fn join<B: MemberBackend>(
    members: Result<&[B::Device], String>,
) -> Result<Hosts, Error> {
    static HAS_JOINED: AtomicBool = AtomicBool::new(false);
    let refusal = |reason: String| Err(Error::Members(reason));
    if HAS_JOINED.swap(true, SeqCst) {
        return refusal("a process can make only one mesh over MPI".to_owned());
    }
    let build = match executable_hash() {
        Ok(build) => build,
        Err(error) => return refusal(format!("this program's file cannot be read: {error}")),
    };
    let opened = patience("BURN_SHARD_PATIENCE", DEFAULT_PATIENCE_SECONDS, 1).and_then(Post::open);
    let (post, place) = opened.map_err(Error::Members)?;
    if let Some((variable, ranks)) = launched_ranks().filter(|_| place.ranks == 1) {
        return refusal(format!(
            "{variable} says that there are {ranks} ranks, but MPI finds only this one: use the \
             mpirun of the MPI that the program was built with, or srun --mpi=pmix"
        ));
    }
    if place.rank > 0 {
        leave_signals_to_rank_0();
    }
    let greeting = Greeting::new::<B>(place.name, build, members);
    Hosts::meet(Box::new(post), greeting).map_err(|error| Error::Members(error.to_string()))
}

impl Mesh {
    /// Takes the place of [`Mesh::mpi`] on a rank that could not get its members. It meets the other ranks
    /// only to give them the reason, so that none waits for this one, and returns the error that all get.
    ///
    /// ```no_run
    /// # use {burn::prelude::*, burn_shard::Mesh};
    /// # let find_members = || Ok::<_, String>([Device::flex()]);
    /// let mesh = Mesh::mpi(find_members().map_err(Mesh::refuse_mpi)?)?;
    /// # Ok::<(), burn_shard::Error>(())
    /// ```
    pub fn refuse_mpi(reason: impl std::fmt::Display) -> Error {
        refuse(reason.to_string())
    }
}

pub(crate) fn refuse(reason: String) -> Error {
    let refusal = join::<Flex>(Err(reason)).err();
    refusal.expect("a rank without members is refused")
}

fn executable_hash() -> io::Result<u64> {
    let mut hash = Xxh3::new();
    io::copy(&mut File::open(env::current_exe()?)?, &mut hash)?;
    Ok(hash.digest())
}

/// Launchers signal every rank. Rank 0 may want to save first, for which it needs the others, and
/// they end when it does.
#[expect(unsafe_code, reason = "only the C library can ignore a signal")]
fn leave_signals_to_rank_0() {
    #[cfg(unix)]
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGUSR1] {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}
