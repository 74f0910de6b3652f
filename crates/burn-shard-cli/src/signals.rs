//! The signals at which a run saves and stops.

use std::{
    ffi::c_int,
    io,
    process::ExitCode,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use signal_hook::{consts::signal::*, flag};

/// A signal ends the process at once until [`Signals::defer`]. After that, only a second Ctrl-C does.
pub struct Signals {
    pub stop: Arc<AtomicBool>,
    is_starting: Arc<AtomicBool>,
    /// Whether Ctrl-C ends the process.
    at_once: Arc<AtomicBool>,
    last: Arc<AtomicUsize>,
}

impl Signals {
    pub fn register() -> io::Result<Self> {
        let signals = Self {
            stop: Arc::default(),
            is_starting: Arc::new(AtomicBool::new(true)),
            at_once: Arc::new(AtomicBool::new(true)),
            last: Arc::default(),
        };
        for number in stopping_signals() {
            // Only Ctrl-C insists. A scheduler or a closing terminal may add signals of its own,
            // which must not cost the save.
            let insists = number == SIGINT;
            let ends = if insists {
                &signals.at_once
            } else {
                &signals.is_starting
            };
            flag::register_conditional_default(number, ends.clone())?;
            flag::register_usize(number, signals.last.clone(), number as usize)?;
            flag::register(number, signals.stop.clone())?;
            if insists {
                flag::register(number, signals.at_once.clone())?;
            }
        }
        Ok(signals)
    }

    /// From now on, there is something to save.
    pub fn defer(&self) {
        self.is_starting.store(false, SeqCst);
        self.at_once.store(false, SeqCst);
    }

    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(128 + self.last.load(SeqCst) as u8)
    }
}

#[cfg(unix)]
fn stopping_signals() -> Vec<c_int> {
    let mut signals = vec![SIGINT, SIGTERM, SIGUSR1];
    // `nohup` asks for the run to outlive its terminal.
    if !is_ignored(SIGHUP) {
        signals.push(SIGHUP);
    }
    signals
}

#[cfg(not(unix))]
fn stopping_signals() -> Vec<c_int> {
    vec![SIGINT, SIGTERM]
}

#[cfg(unix)]
#[expect(
    unsafe_code,
    reason = "only the C library tells how a signal is handled"
)]
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
