//! Which member holds which elements of a tensor. All of it is plain data, without a device.

mod mirror;
mod partition;
mod placement;
mod region;

pub(crate) use mirror::Mirror;
pub use partition::Partition;
pub use placement::{Placement, Target, weight_placement};
pub use region::zeroed;
pub(crate) use region::{Extent, Region, Segment, Sequence, overlap};
