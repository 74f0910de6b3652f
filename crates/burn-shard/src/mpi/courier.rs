//! The one thread that calls MPI. It carries messages while the members compute, sends a heartbeat every
//! second, notices a rank that has fallen silent, and ends MPI with the program. The backend sees only its
//! [`Network`] trait, and does not depend on MPI. Polling less often, or pinning ranks to cores, gains nothing.

use std::{
    fmt,
    io::{self, Write},
    process,
    sync::{
        Arc, OnceLock,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use burn_shard_backend::{Lane, Message, Network};
use mpi::{Threading, topology::SimpleCommunicator, traits::Communicator};
use parking_lot::Mutex;

use super::wire::{Wire, WireEvent};

/// Ranks may come this much later than one another.
const START: Duration = Duration::from_secs(300);
const BEAT: Duration = Duration::from_secs(1);
/// The deadline. It counts our own beats, so a job that was suspended as a whole goes on.
const BEATS_OF_SILENCE: u32 = 30;

/// MPI's own waits spin on a core, so the courier naps: briefly at first, and longer while it is idle.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// The kinds of message beyond the lanes. A beat has its sender's name.
const BEAT_KIND: usize = Lane::ALL.len();
const FAREWELL_KIND: usize = BEAT_KIND + 1;

enum Errand {
    Send(usize, Lane, Message),
    /// A rank is alive, but what it owes has not come in so many seconds.
    GiveUp(usize, u32),
    /// The program has ended, and waits until this is dropped.
    Close(Sender<()>),
}

/// Where this process is in the job.
pub(super) struct RankInfo {
    pub rank: usize,
    pub ranks: usize,
    pub name: String,
}

/// The other threads' end of the courier.
pub(super) struct Post {
    rank: usize,
    /// In beats.
    patience: u32,
    errands: Sender<Errand>,
    /// By rank and lane.
    inboxes: Vec<[Mutex<Receiver<Vec<u8>>>; Lane::ALL.len()]>,
}

impl Post {
    /// Starts MPI, which waits for all ranks.
    pub fn open(patience: u32) -> Result<(Self, RankInfo), String> {
        let (opened, is_open) = mpsc::channel();
        let run = move || {
            let Some((universe, _)) = mpi::initialize_with_threading(Threading::Funneled) else {
                return;
            };
            let (post, place, courier) = Courier::new(&universe.world(), patience);
            let _ = opened.send((post, place));
            let program = courier.run();
            drop(universe);
            if program.is_none() {
                process::exit(0);
            }
        };
        let builder = thread::Builder::new().name("burn-shard-mpi".to_owned());
        builder.spawn(run).expect("a thread can be started");
        let (post, place) = is_open.recv_timeout(START).map_err(|error| match error {
            RecvTimeoutError::Timeout => format!(
                "MPI has not started in {} seconds: does every rank make this mesh, and can the \
                 hosts reach each other?",
                START.as_secs()
            ),
            RecvTimeoutError::Disconnected => {
                "MPI was started before the mesh, which must start it itself".to_owned()
            }
        })?;
        if place.rank == 0 {
            close_at_exit(post.errands.clone());
        }
        Ok((post, place))
    }
}

impl Network for Post {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.inboxes.len()
    }

    fn send(&self, to: usize, lane: Lane, message: Message) {
        // Without a courier, the process is ending.
        let _ = self.errands.send(Errand::Send(to, lane, message));
    }

    fn receive(&self, from: usize, lane: Lane, is_due: bool) -> Vec<u8> {
        let inbox = self.inboxes[from][lane as usize].lock();
        let mut beats = 0;
        loop {
            match inbox.recv_timeout(BEAT) {
                Ok(message) => return message,
                Err(RecvTimeoutError::Timeout) => beats += u32::from(is_due),
                // The process is ending.
                Err(RecvTimeoutError::Disconnected) => thread::park(),
            }
            if beats == self.patience {
                let _ = self.errands.send(Errand::GiveUp(from, beats));
            }
        }
    }
}

/// A mesh's device outlives the mesh, so the job lasts as long as rank 0's program.
#[expect(unsafe_code, reason = "only the C library has a hook at the exit")]
fn close_at_exit(errands: Sender<Errand>) {
    static ERRANDS: OnceLock<Sender<Errand>> = OnceLock::new();
    extern "C" fn close() {
        let (closing, closed) = mpsc::channel();
        if let Some(errands) = ERRANDS.get() {
            let _ = errands.send(Errand::Close(closing));
            let _ = closed.recv();
        }
    }
    ERRANDS.get_or_init(|| errands);
    // SAFETY: the function does not exit or unwind, and uses only a static.
    unsafe { libc::atexit(close) };
}

struct Peer {
    rank: usize,
    /// Known from its first beat on.
    name: String,
    wire: Wire,
    inboxes: [Sender<Vec<u8>>; Lane::ALL.len()],
    silent_beats: u32,
    has_left: bool,
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (rank {})", self.name, self.rank)
    }
}

struct Courier {
    rank: usize,
    name: Message,
    errands: Receiver<Errand>,
    /// All ranks but this one.
    peers: Vec<Peer>,
    next_beat: Instant,
    /// After its farewell, a rank sends nothing.
    has_left: bool,
}

impl Courier {
    fn new(world: &SimpleCommunicator, patience: u32) -> (Post, RankInfo, Self) {
        let place = RankInfo {
            rank: world.rank() as usize,
            ranks: world.size() as usize,
            name: mpi::environment::processor_name().unwrap_or_default(),
        };
        let mut peers = Vec::new();
        let mut inboxes = Vec::new();
        for rank in 0..place.ranks {
            let channels = Lane::ALL.map(|_| mpsc::channel());
            let senders = channels.each_ref().map(|(sender, _)| sender.clone());
            inboxes.push(channels.map(|(_, receiver)| Mutex::new(receiver)));
            if rank != place.rank {
                peers.push(Peer {
                    rank,
                    name: "a host".to_owned(),
                    wire: Wire::new(rank),
                    inboxes: senders,
                    silent_beats: 0,
                    has_left: false,
                });
            }
        }
        let (sender, errands) = mpsc::channel();
        let post = Post {
            rank: place.rank,
            patience,
            errands: sender,
            inboxes,
        };
        let courier = Self {
            rank: place.rank,
            name: Arc::new(place.name.clone().into_bytes()),
            errands,
            peers,
            next_beat: Instant::now(),
            has_left: false,
        };
        (post, place, courier)
    }

    /// Runs until all ranks have left. On rank 0, it returns the sender that the program waits on.
    fn run(mut self) -> Option<Sender<()>> {
        let mut nap = SHORTEST_NAP;
        let mut program = None;
        loop {
            self.beat();
            let has_news = self.receive();
            let mut is_sending = false;
            for peer in &mut self.peers {
                is_sending |= !peer.wire.has_sent_all();
            }
            if self.has_left && !is_sending && self.peers.iter().all(|peer| peer.has_left) {
                return program;
            }
            let is_receiving = self.peers.iter().any(|peer| peer.wire.is_receiving());
            nap = match has_news || is_sending || is_receiving {
                true => SHORTEST_NAP,
                false => (nap + nap / 4).min(LONGEST_NAP),
            };
            match self.errands.recv_timeout(nap) {
                Ok(Errand::Send(..)) if self.has_left => {}
                Ok(Errand::Send(to, lane, message)) => {
                    let peer = self.index_of(to);
                    self.peers[peer].wire.send(lane as usize, message);
                    nap = SHORTEST_NAP;
                }
                Ok(Errand::GiveUp(rank, seconds)) => self.abort(&format!(
                    "has waited for the work of {} for {seconds} seconds (BURN_SHARD_PATIENCE)",
                    self.peers[self.index_of(rank)]
                )),
                Ok(Errand::Close(waiting)) => {
                    program = Some(waiting);
                    self.leave();
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => thread::sleep(nap),
            }
        }
    }

    /// Returns whether anything has come.
    fn receive(&mut self) -> bool {
        let mut has_news = false;
        for peer in &mut self.peers {
            loop {
                match peer.wire.receive() {
                    WireEvent::Nothing => break,
                    WireEvent::Chunk => {}
                    WireEvent::Message { kind, bytes } => match kind {
                        BEAT_KIND => peer.name = String::from_utf8_lossy(&bytes).into_owned(),
                        FAREWELL_KIND => peer.has_left = true,
                        lane => drop(peer.inboxes[lane].send(bytes)),
                    },
                }
                has_news = true;
                peer.silent_beats = 0;
            }
        }
        if self.peers.iter().any(|peer| peer.has_left) {
            self.leave();
        }
        has_news
    }

    fn beat(&mut self) {
        if Instant::now() < self.next_beat {
            return;
        }
        self.next_beat = Instant::now() + BEAT;
        for peer in &mut self.peers {
            if !self.has_left {
                peer.wire.send(BEAT_KIND, self.name.clone());
            }
            peer.silent_beats += 1;
        }
        // A rank that has left is silent, but may still be lost with our farewell on its way.
        let peers = self.peers.iter();
        let lost = peers.filter(|peer| peer.silent_beats > BEATS_OF_SILENCE);
        if let Some(peer) = lost.min_by_key(|peer| peer.has_left) {
            self.abort(&format!(
                "has not heard from {peer} for {BEATS_OF_SILENCE} seconds"
            ));
        }
    }

    fn abort(&self, reason: &str) -> ! {
        let name = String::from_utf8_lossy(&self.name);
        let rank = self.rank;
        // Not through `log`: the process ends here, and may have no logger.
        let line = format!("error: {name} (rank {rank}) {reason}, and ends the job\n");
        let _ = io::stderr().write_all(line.as_bytes());
        SimpleCommunicator::world().abort(1)
    }

    fn index_of(&self, rank: usize) -> usize {
        rank - usize::from(rank > self.rank)
    }

    fn leave(&mut self) {
        if !self.has_left {
            self.has_left = true;
            for peer in &mut self.peers {
                peer.wire.send(FAREWELL_KIND, Arc::new(Vec::new()));
            }
        }
    }
}
