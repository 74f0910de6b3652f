//! What a mesh tells its user about itself. No plan and no result depends on it.

mod profile;
mod report;
mod role;

pub(crate) use profile::{Activity, Profiler};
pub use profile::{MemoryByRole, OpTime, Profile};
pub use report::{MemberReport, Report};
pub(crate) use role::Role;
