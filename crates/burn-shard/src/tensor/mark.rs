//! Knowing a tensor again, on the CPU or on a mesh.

use std::{
    collections::BTreeSet,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use super::{AnyTensor, site};

/// The [addresses](AnyTensor::address) of the tensors that have a mark.
static MARKED: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

fn marked() -> MutexGuard<'static, BTreeSet<u64>> {
    MARKED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Tells the clones of one tensor from all other tensors. On the CPU, it does not keep the elements alive.
pub(crate) struct Mark {
    address: u64,
    is_on: Box<dyn Fn(&AnyTensor) -> bool + Send + Sync>,
}

impl Mark {
    /// Marks a new tensor without autodiff. Those of a plain GPU cannot be marked.
    pub fn new(tensor: &AnyTensor) -> Option<Self> {
        let address = tensor.address()?;
        marked().insert(address);
        let is_on: Box<dyn Fn(&AnyTensor) -> bool + Send + Sync> = match tensor.float_on_flex() {
            Some(own) => {
                // An op that writes in place first moves the elements out of reach of this.
                let data = Arc::downgrade(&own.data_arc());
                let layout = own.layout().clone();
                Box::new(move |other| {
                    other.float_on_flex().is_some_and(|other| {
                        data.as_ptr() == Arc::as_ptr(&other.data_arc()) && layout == *other.layout()
                    })
                })
            }
            None => {
                let own = tensor.clone();
                Box::new(move |other| own.is_clone_of(other))
            }
        };
        Some(Self { address, is_on })
    }

    pub fn is_on(&self, tensor: &AnyTensor) -> bool {
        (self.is_on)(tensor)
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        marked().remove(&self.address);
    }
}

impl fmt::Debug for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mark({})", self.address)
    }
}

impl AnyTensor {
    pub fn can_be_marked(&self) -> bool {
        self.is_on_flex() || site::is_mesh(&self.device())
    }

    /// False if there is no mark on this tensor, which has no autodiff.
    pub fn may_be_marked(&self) -> bool {
        self.address().is_some_and(|own| marked().contains(&own))
    }
}
