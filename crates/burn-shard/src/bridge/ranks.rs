//! The link of a mesh over MPI. Only rank 0 has one.

use burn::{backend::Flex, tensor::Device};
use burn_shard_backend::Group;
use burn_shard_kernels::MemberBackend;

use super::{Link, inner::Inner, server};
use crate::{Error, mpi};

/// Takes this rank's members.
pub(super) fn connect(own: Vec<Device>) -> Result<Link, Error> {
    match Inner::of(&own).map_err(mpi::refuse)? {
        Inner::Flex(devices) => lead_or_serve::<Flex>(devices, own),
        #[cfg(feature = "cube")]
        Inner::Cube(devices) => lead_or_serve::<burn_cubecl::CubeBackend>(devices, own),
    }
}

fn lead_or_serve<B: MemberBackend>(
    devices: Vec<B::Device>,
    mut members: Vec<Device>,
) -> Result<Link, Error> {
    let hosts = mpi::join::<B>(Ok(&devices))?;
    super::check_count(hosts.members()).map_err(Error::Members)?;
    if hosts.rank() > 0 {
        burn_shard_backend::serve::<B>(hosts, devices);
    }
    let own_members = members.len();
    members.resize(hosts.members(), members[0].clone());
    let link = server::serve(Group::<B>::on_hosts(devices, Some(hosts)), members)?;
    Ok(Link {
        own_members,
        ..link
    })
}
