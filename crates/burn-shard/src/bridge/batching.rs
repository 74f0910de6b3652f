//! Has Burn's client send its ops in large batches. By default it sends every four, and waking the
//! threads on the way then takes longer than small ops do.
//!
//! Burn 0.22.1 reads that number from its global configuration when a device is made. This ends with
//! the first version that takes it as an option of the device.

use std::sync::{Arc, Mutex, PoisonError};

use burn_std::config::{BurnConfig, RuntimeConfig};

const OPS_IN_A_BATCH: usize = 256;

/// Runs `connect` under a configuration with large batches, and then puts the program's own back. If
/// that was not set yet, the program can still set it.
pub(super) fn in_large_batches<R>(connect: impl FnOnce() -> R) -> R {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);

    let own = BurnConfig::storage().lock().clone();
    let mut fields = serde_json::json!(*BurnConfig::get());
    fields["remote"]["flush_threshold"] = OPS_IN_A_BATCH.into();
    let config = serde_json::from_value(fields).expect("a configuration reads what it writes");
    *BurnConfig::storage().lock() = Some(Arc::new(config));
    let connected = connect();
    *BurnConfig::storage().lock() = own;
    connected
}
