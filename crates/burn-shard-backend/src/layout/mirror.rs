use std::{ops::Range, sync::Arc};

use super::{partition::Partition, placement::Placement, region::Region};

/// A copy of a stored tensor on every host, in even slices among that host's members.
#[derive(Clone, Debug)]
pub(crate) struct Mirror {
    /// Where the tensor itself is. The same dimension is cut.
    pub home: Placement,
    /// The number of each host's members.
    pub hosts: Arc<[usize]>,
}

impl Mirror {
    /// The members that have one copy together with this one.
    pub fn host_of(&self, member: usize) -> Range<usize> {
        let mut host = 0..0;
        for members in self.hosts.iter() {
            if host.end <= member {
                host = host.end..host.end + members;
            }
        }
        host
    }

    pub fn region(&self, member: usize) -> Option<Region> {
        let home = self.home.partition()?;
        let host = self.host_of(member);
        Partition::even(home.dim(), home.len(), host.len()).region(member - host.start)
    }
}
