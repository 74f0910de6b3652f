//! The settings of Burn's remote client that have no option, and the failure that it does not report.

use std::sync::Arc;

use burn_std::config::{BurnConfig, RuntimeConfig};
use parking_lot::Mutex;

/// By default the client sends every four ops, and waking the threads on the way then takes longer than
/// small ops do.
const OPS_IN_A_BATCH: usize = 256;

/// Runs `connect` under a global configuration with large batches, which Burn reads when a device is made.
/// The program's own is then put back; if that was not set yet, the program can still set it.
///
/// This ends with the first version of Burn that takes the number as an option of the device.
pub fn in_large_batches<R>(connect: impl FnOnce() -> R) -> R {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();

    let own = BurnConfig::storage().lock().clone();
    let mut fields = serde_json::json!(*BurnConfig::get());
    fields["remote"]["flush_threshold"] = OPS_IN_A_BATCH.into();
    let config = serde_json::from_value(fields).expect("a configuration reads what it writes");
    *BurnConfig::storage().lock() = Some(Arc::new(config));
    let connected = connect();
    *BurnConfig::storage().lock() = own;
    connected
}

/// If this is the message of Burn's panic at a lazily read file that has gone, returns the rest of it.
pub fn unreadable_file(panic_message: &str) -> Option<&str> {
    panic_message.strip_prefix("bytes: host access failed")
}

#[test]
fn the_batch_size_is_configured_and_a_lost_file_is_recognised() {
    let threshold = in_large_batches(|| BurnConfig::get().remote().flush_threshold);
    assert_eq!(threshold, OPS_IN_A_BATCH);

    let folder = tempfile::tempdir().unwrap();
    let read = || burn::tensor::Bytes::from_file(folder.path().join("gone"), 4, 0).to_vec();
    let panic = std::panic::catch_unwind(read).unwrap_err();
    assert!(unreadable_file(panic.downcast_ref::<String>().unwrap()).is_some());
}
