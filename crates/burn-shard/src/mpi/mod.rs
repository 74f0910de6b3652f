//! Joins the processes that `mpirun` or `srun` has started.

mod courier;
mod wire;

use std::{
    env,
    fs::File,
    io::{self, Read},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use burn_shard_backend::{Greeting, Hosts, launched_ranks};
use xxhash_rust::xxh3::Xxh3;

use crate::Error;
use courier::Post;

/// Waits for all ranks. This one has so many members.
pub(crate) fn join(members: usize) -> Result<Hosts, Error> {
    static HAS_JOINED: AtomicBool = AtomicBool::new(false);
    let refusal = |reason: String| Err(Error::Members(reason));
    if HAS_JOINED.swap(true, SeqCst) {
        return refusal("a process can make only one mesh over MPI".to_owned());
    }
    let build = match build() {
        Ok(build) => build,
        Err(error) => return refusal(format!("this program's file cannot be read: {error}")),
    };
    let (post, place) = Post::open().map_err(Error::Members)?;
    if let Some((variable, ranks)) = launched_ranks().filter(|_| place.ranks == 1) {
        return refusal(format!(
            "{variable} says that there are {ranks} ranks, but MPI finds only this one: use the \
             mpirun of the MPI that the program was built with, or srun --mpi=pmix"
        ));
    }
    if place.rank > 0 {
        leave_signals_to_rank_0();
    }
    let greeting = Greeting {
        name: place.name,
        build,
        members,
    };
    Hosts::meet(Box::new(post), greeting).map_err(|error| Error::Members(error.to_string()))
}

/// A hash of this program's file.
fn build() -> io::Result<u64> {
    let (mut file, mut hash) = (File::open(env::current_exe()?)?, Xxh3::new());
    let mut chunk = vec![0; 1 << 20];
    loop {
        match file.read(&mut chunk)? {
            0 => return Ok(hash.digest()),
            len => hash.update(&chunk[..len]),
        }
    }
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
