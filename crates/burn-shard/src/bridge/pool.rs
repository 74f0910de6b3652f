//! Burn never frees a remote device: each keeps a socket and a polling thread. So links are kept,
//! and a new mesh takes over an unused one that has the same members.

use std::{
    ops::Deref,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use burn::{backend::DeviceOps, tensor::Device};
use parking_lot::Mutex;

use super::{Link, server};
use crate::Error;

struct PooledLink {
    link: Arc<Link>,
    leased: bool,
    /// False if it has members in other processes.
    can_be_taken_over: bool,
}

static POOL: Mutex<Vec<PooledLink>> = Mutex::new(Vec::new());

/// Returns the link behind a device, if the device is a mesh's.
pub(crate) fn find(device: &Device) -> Option<Arc<Link>> {
    let device = device.clone().without_autodiff();
    let pool = POOL.lock();
    let entry = pool.iter().find(|entry| entry.link.device == device)?;
    Some(entry.link.clone())
}

/// A link that no other mesh can take.
pub(crate) struct Lease(Arc<Link>);

impl Lease {
    pub fn new(members: Vec<Device>) -> Result<Self, Error> {
        // Asking a link waits for its device, so it is leased first and asked without the lock.
        // Links that cannot be taken over stay leased until the search ends.
        let mut busy = Vec::new();
        while let Some(lease) = Self::any_free(&members) {
            match lease.control() {
                Ok(control) if control.is_idle() && lease.has_default_dtypes() => {
                    control.reset();
                    lease.offloads.store(false, Relaxed);
                    lease.is_limited.store(false, Relaxed);
                    return Ok(lease);
                }
                _ => busy.push(lease),
            }
        }
        Ok(Self::of_new(server::connect(members)?, true))
    }

    /// Takes this rank's members.
    #[cfg(feature = "mpi")]
    pub fn over_mpi(own: Vec<Device>) -> Result<Self, Error> {
        Ok(Self::of_new(super::ranks::connect(own)?, false))
    }

    fn of_new(link: Link, can_be_taken_over: bool) -> Self {
        let link = Arc::new(link);
        POOL.lock().push(PooledLink {
            link: link.clone(),
            leased: true,
            can_be_taken_over,
        });
        Self(link)
    }

    /// A device that was configured cannot be reused, since Burn has no way to undo that.
    fn has_default_dtypes(&self) -> bool {
        self.device.settings() == self.device.as_dispatch().defaults()
    }

    fn any_free(members: &[Device]) -> Option<Self> {
        let mut pool = POOL.lock();
        let is_free = |entry: &&mut PooledLink| {
            entry.can_be_taken_over && !entry.leased && entry.link.members == members
        };
        let entry = pool.iter_mut().find(is_free)?;
        entry.leased = true;
        Some(Self(entry.link.clone()))
    }
}

impl Deref for Lease {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.offloads() {
            // Tensors that were dropped take space on the disk until the backend hears of it.
            let _ = self.device.flush();
        }
        let mut pool = POOL.lock();
        let entry = pool.iter_mut().find(|e| Arc::ptr_eq(&e.link, &self.0));
        entry.expect("links never leave the pool").leased = false;
    }
}
