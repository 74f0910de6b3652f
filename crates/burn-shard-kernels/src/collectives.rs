//! The collectives that a group of devices has of its own. Members are numbered across all hosts.

use std::ops::Range;

use burn_backend::{DType, Shape, tensor::FloatTensor};
use burn_ir::{BackendIr, HandleKind};

/// The processes that share a mesh. All of them make the same calls, in the same order.
pub trait Peers {
    /// The members of this process.
    fn own(&self) -> Range<usize>;

    /// The number of all members.
    fn members(&self) -> usize;

    /// Whether every process says yes.
    fn all(&self, own: bool) -> bool;

    /// What the first process says.
    fn of_first(&self, own: Vec<u8>) -> Vec<u8>;
}

/// A tensor that a member sends.
pub struct Outgoing<B: BackendIr> {
    /// The member.
    pub sender: usize,
    /// The tensor's shape.
    pub shape: Shape,
    /// The tensor's dtype.
    pub dtype: DType,
    /// `None` if the member is on another host.
    pub tensor: Option<HandleKind<B>>,
}

/// A collective that has its buffers. Calling it begins the transfers, and gives a result for each member
/// of this host. Either every host must call its own, or none.
pub type Prepared<T> = Box<dyn FnOnce() -> Vec<Incoming<T>>>;

/// A member's result of a collective that is under way.
pub struct Incoming<T> {
    /// It may only be read, and only after `wait`.
    pub result: T,
    /// Has the member's later work wait for the result.
    pub wait: Wait,
}

/// See [`Incoming::wait`]. The calling thread does not wait.
pub type Wait = Box<dyn FnOnce() + Send>;

/// Each method gives `None` if a tensor or a buffer has failed.
pub trait Collectives<B: BackendIr>: Send {
    /// Gives each member a copy of every tensor, in order. The copies on a device view one buffer.
    fn all_gather(&self, tensors: Vec<Outgoing<B>>) -> Option<Prepared<Vec<HandleKind<B>>>>;

    /// Takes from each member of this host a slice in `f32` for each member, and gives each the sum of
    /// those for it.
    fn reduce_scatter(&self, slices: Vec<Vec<FloatTensor<B>>>) -> Option<Prepared<FloatTensor<B>>>;

    /// Like [`Collectives::all_gather`], but each tensor goes only to the members that come with it.
    fn exchange(
        &self,
        tensors: Vec<(Outgoing<B>, Vec<usize>)>,
    ) -> Option<Prepared<Vec<HandleKind<B>>>>;
}
