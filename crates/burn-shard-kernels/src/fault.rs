/// Why a member's tensor has no value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The device had no room for it, or for something that it was computed from.
    #[error(
        "is out of memory: it wanted {wanted} more bytes. Try fewer rows in a pass, recomputation, \
         bf16, LoRA, offloading or more devices, and see that nothing else uses this one"
    )]
    OutOfMemory {
        /// The bytes of the allocation that failed.
        wanted: u64,
    },
    /// The device's allocator takes no tensor of this size, however much memory is free.
    #[error(
        "cannot hold a tensor of {wanted} bytes: its allocator takes at most {limit} at once, however \
         much memory is free. Try fewer rows in a pass, bf16 or more devices"
    )]
    TooLarge {
        /// The bytes of the allocation that failed.
        wanted: u64,
        /// The most that one allocation may have.
        limit: u64,
    },
    /// Anything else, in the backend's words.
    #[error("failed: {0}")]
    Other(String),
}
