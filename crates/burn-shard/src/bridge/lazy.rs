//! Burn's records read their files late, and on a mesh in the one task that sends the client's messages.
//! If a file has gone by then, that task panics, and every read waits for ever for its answer. Nothing but
//! the panic tells of it, so a hook passes it on and closes the connection.
//!
//! Seen in Burn 0.22.1. This ends with the first version whose client fails its reads when that task ends.

use std::{
    ops::Range,
    panic::{self, PanicHookInfo},
    sync::{Mutex, MutexGuard, Once, PoisonError},
    thread,
};

use tokio::{runtime::Runtime, task};

use super::mailbox::Mailbox;

/// How that panic's message begins.
const UNREADABLE: &str = "bytes: host access failed";

/// The tasks that were started while each mesh connected. Tokio numbers them in order.
fn clients() -> MutexGuard<'static, Vec<(Range<task::Id>, Mailbox)>> {
    static CLIENTS: Mutex<Vec<(Range<task::Id>, Mailbox)>> = Mutex::new(Vec::new());
    CLIENTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Watches the tasks that `connect` starts.
pub(super) fn watched<R>(runtime: &Runtime, mailbox: &Mailbox, connect: impl FnOnce() -> R) -> R {
    static HOOK: Once = Once::new();
    if !thread::panicking() {
        HOOK.call_once(|| {
            let earlier = panic::take_hook();
            panic::set_hook(Box::new(move |panic| {
                earlier(panic);
                break_off_at(panic);
            }));
        });
    }
    let next_task = || runtime.spawn(async {}).id();
    let (first, connected) = (next_task(), connect());
    clients().push((first..next_task(), mailbox.clone()));
    connected
}

fn break_off_at(panic: &PanicHookInfo<'_>) {
    let reason = panic
        .payload_as_str()
        .and_then(|message| message.strip_prefix(UNREADABLE));
    let (Some(reason), Some(task)) = (reason, task::try_id()) else {
        return;
    };
    if let Some((_, mailbox)) = clients().iter().find(|(tasks, _)| tasks.contains(&task)) {
        mailbox.break_off(format!(
            "the mesh has stopped, since a file that Burn reads lazily had gone{reason}; keep such a \
             file until `Device::sync` has returned"
        ));
    }
}
