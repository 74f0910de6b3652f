use std::fmt;

/// Why a member's tensor has no value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The device had no room for it, or for something that it was computed from.
    OutOfMemory {
        /// The bytes of the allocation that failed.
        wanted: u64,
        /// The bytes that this process has of the device, with its allocator's reserve.
        held: u64,
    },
    /// Anything else, in the backend's words.
    Other(String),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfMemory { wanted, held } => write!(
                f,
                "is out of memory: it wanted {wanted} more bytes, and holds {held}. Try fewer rows \
                 in a pass (--micro-batch), recomputation (--recompute), bf16 (--precision bf16), \
                 LoRA (--lora-rank), offloading (--offload) or more devices, and see that nothing \
                 else uses this one"
            ),
            Self::Other(reason) => write!(f, "failed: {reason}"),
        }
    }
}

/// Why a copy between devices was not begun, and at which end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SendFault {
    /// There is nothing to send.
    Sender(Fault),
    /// There is nowhere to put it.
    Receiver(Fault),
}
