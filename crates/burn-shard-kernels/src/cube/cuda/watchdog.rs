//! Ends the process when a GPU stops answering, or a collective cannot finish.
//!
//! No error can be returned then: threads are stuck inside the driver, and the other GPUs inside NCCL.
//! `ncclCommAbort` would free those, but they would compute on from buffers that were never filled, and
//! a save could keep the results.
//!
//! Every second, one thread for each GPU puts an event behind each stream's work, and another asks NCCL
//! for the errors of unfinished calls. Any call of the driver may block for ever, so the thread that
//! counts the seconds makes none.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, Write},
    iter,
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

use burn_cubecl::CubeDevice;
use cubecl::{client::Client, server::Server};
use cubecl_server::stream::WriteScoped;
use cudarc::driver::{DriverError, sys::CUresult};
use parking_lot::Mutex;

use super::{
    side_stream::{Interval, SideStream, StreamEvent},
    stream::{check_exists, index, server},
};
use crate::patience;

const PATIENCE: &str = "BURN_SHARD_GPU_PATIENCE";
const DEFAULT_PATIENCE_SECONDS: u32 = 300;
/// A GPU that answers may seem silent for a second or two.
const LEAST_PATIENCE_SECONDS: u32 = 5;
const SECOND: Duration = Duration::from_secs(1);

/// A call of NCCL that a GPU has queued.
#[derive(Clone)]
pub(super) struct QueuedCollective {
    pub interval: Arc<Interval>,
    /// Returns its communicator's asynchronous error, if any.
    pub health: Arc<dyn Fn() -> Result<(), String> + Send + Sync>,
}

#[derive(Default)]
struct Gpu {
    /// The time since its streams last reached the watchdog's events.
    silent_seconds: u32,
    /// The collectives that are not known to have ended, oldest first.
    collectives: VecDeque<QueuedCollective>,
    is_in_collective: bool,
    is_thread_in_nccl: bool,
}

/// The watched GPUs, by their index.
static GPUS: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());

fn update<R>(index: usize, change: impl FnOnce(&mut Gpu) -> R) -> Option<R> {
    GPUS.lock().get_mut(&index).map(change)
}

/// Watches a GPU from now until the process ends.
pub(crate) fn watch(device: &CubeDevice) -> Result<(), String> {
    static COUNTER: OnceLock<Result<(), String>> = OnceLock::new();
    let patience = patience(PATIENCE, DEFAULT_PATIENCE_SECONDS, LEAST_PATIENCE_SECONDS)?;
    let index = index(device).expect("a CUDA device");
    let mut gpus = GPUS.lock();
    if gpus.contains_key(&index) {
        return Ok(());
    }
    COUNTER
        .get_or_init(|| spawn(move || count_seconds(patience)))
        .clone()?;
    gpus.insert(index, Gpu::default());
    let device = device.clone();
    spawn(move || keep_asking(index, &device))?;
    spawn(move || follow_collectives(index))
}

/// Follows a collective until it ends.
pub(super) fn follow(index: usize, collective: QueuedCollective) {
    update(index, |gpu| gpu.collectives.push_back(collective));
}

/// Runs a call in which the device's thread may wait for other GPUs, so that it is not blamed for them.
pub(super) fn in_nccl<R>(index: usize, call: impl FnOnce() -> R) -> R {
    update(index, |gpu| gpu.is_thread_in_nccl = true);
    let result = call();
    update(index, |gpu| gpu.is_thread_in_nccl = false);
    result
}

/// Prints the reason, and exits with status 1.
pub(super) fn end_process(reason: &str) -> ! {
    let host = gethostname::gethostname();
    let _ = writeln!(io::stderr(), "error: on {}, {reason}", host.display());
    // Exit handlers would wait for the driver.
    signal_hook::low_level::exit(1)
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<(), String> {
    let builder = thread::Builder::new().name("burn-shard-watchdog".to_owned());
    let spawned = builder.spawn(work).map(drop);
    spawned.map_err(|error| format!("there is no thread to watch it: {error}"))
}

/// Ends the process once a GPU has been silent for too long. Counting sleeps, unlike reading a clock,
/// leaves out the time for which the process is suspended.
fn count_seconds(patience: u32) {
    loop {
        thread::sleep(SECOND);
        let mut gpus = GPUS.lock();
        gpus.values_mut().for_each(|gpu| gpu.silent_seconds += 1);
        if gpus.values().any(|gpu| gpu.silent_seconds > patience) {
            let blame = blame(&gpus, patience);
            end_process(&format!("{blame}. {PATIENCE} sets that limit"));
        }
    }
}

/// Says which GPUs are stuck, and which are only waiting for those in NCCL.
fn blame(gpus: &BTreeMap<usize, Gpu>, patience: u32) -> String {
    let silent = |in_nccl: bool| {
        let names = gpus.iter().filter(|(_, gpu)| {
            let waits = gpu.is_in_collective || gpu.is_thread_in_nccl;
            gpu.silent_seconds > patience / 2 && waits == in_nccl
        });
        let names: Vec<_> = names.map(|(index, _)| format!("cuda:{index}")).collect();
        names.join(", ")
    };
    let stuck = silent(false);
    let waiting = silent(true);
    if waiting.is_empty() {
        format!("{stuck} gave no answer for {patience} s")
    } else if stuck.is_empty() {
        format!(
            "{waiting} waited for {patience} s in NCCL, which has stalled or waits for another host"
        )
    } else {
        format!("{stuck} gave no answer for {patience} s, while {waiting} waited in NCCL")
    }
}

fn keep_asking(index: usize, device: &CubeDevice) {
    /// Stops watching a device that is not there or panics as it starts. Whoever opens it reports that.
    struct Unwatch(usize);

    impl Drop for Unwatch {
        fn drop(&mut self) {
            GPUS.lock().remove(&self.0);
        }
    }

    let _unwatch = Unwatch(index);
    if check_exists(device).is_err() {
        return;
    }
    let client = device.client();
    loop {
        for event in ends_of_streams(&client) {
            // An error is an answer too, which the next read reports.
            while event.has_passed() == Ok(false) {
                thread::sleep(SECOND / 10);
            }
        }
        update(index, |gpu| gpu.silent_seconds = 0);
        thread::sleep(SECOND);
    }
}

/// Waits for the device's thread, and gives an event behind the work of each of its streams.
fn ends_of_streams(client: &Client) -> Vec<StreamEvent> {
    let events = server(client).submit_blocking(|server| {
        let mut streams = SideStream::all();
        for id in server.stream_ids() {
            if let Ok(mut resolved) = server.write_streams().resolve(id, iter::empty())
                && !resolved.current().capturing.is_recording()
            {
                streams.push(resolved.current().sys);
            }
        }
        streams.into_iter().flat_map(StreamEvent::record).collect()
    });
    events.unwrap_or_default()
}

fn follow_collectives(index: usize) {
    while let Some(oldest) = update(index, |gpu| gpu.collectives.front().cloned()) {
        let Some(QueuedCollective { interval, health }) = oldest else {
            thread::sleep(SECOND);
            continue;
        };
        let has_passed = |event: &StreamEvent| match event.has_passed() {
            Ok(has_passed) => has_passed,
            // The process is ending.
            Err(DriverError(CUresult::CUDA_ERROR_DEINITIALIZED)) => true,
            Err(error) => end_process(&format!("cuda:{index} crashed in a collective: {error}")),
        };
        if has_passed(&interval.end) {
            update(index, |gpu| {
                gpu.is_in_collective = false;
                gpu.collectives.pop_front()
            });
            continue;
        }
        if let Err(reason) = health() {
            end_process(&format!("a collective failed on cuda:{index}: {reason}"));
        }
        let has_started = has_passed(&interval.start);
        update(index, |gpu| gpu.is_in_collective = has_started);
        thread::sleep(SECOND / 10);
    }
}
