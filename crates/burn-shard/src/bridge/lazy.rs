//! Closes the connection when a file that Burn reads lazily has gone.
//!
//! On a mesh, a record's file is read in the one task that sends the client's messages. If the file has
//! gone, that task panics, and every read would wait for ever. Only the panic tells of it, so this adds a
//! hook that runs after the program's own.
//!
//! Seen in Burn 0.22.1. This ends with the first version whose client fails its reads when that task ends.

use std::{
    ops::Range,
    panic::{self, PanicHookInfo},
    sync::Once,
    thread,
};

use parking_lot::Mutex;
use tokio::{runtime::Runtime, task};

use super::mailbox::Mailbox;
use crate::compat::client::unreadable_file;

/// The tasks that were started while each mesh connected. Tokio numbers them in order.
static CLIENTS: Mutex<Vec<(Range<task::Id>, Mailbox)>> = Mutex::new(Vec::new());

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
    let first = next_task();
    let connected = connect();
    CLIENTS.lock().push((first..next_task(), mailbox.clone()));
    connected
}

fn break_off_at(panic: &PanicHookInfo<'_>) {
    if let Some(reason) = panic.payload_as_str().and_then(unreadable_file)
        && let Some(task) = task::try_id()
        && let Some((_, mailbox)) = CLIENTS.lock().iter().find(|(ids, _)| ids.contains(&task))
    {
        mailbox.break_off(format!(
            "the mesh has stopped, since a file that Burn reads lazily had gone{reason}; keep such a \
             file until `Device::sync` has returned"
        ));
    }
}
