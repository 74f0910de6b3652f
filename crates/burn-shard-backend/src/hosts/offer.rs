//! How the slices of a new weight reach their hosts. Each reads its own if it has files with the right
//! bytes, and else rank 0 sends them.

use burn_backend::{DType, Shape, TensorData};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::{Hosts, Lane, Source};
use crate::{
    error::Error,
    layout::{Partition, Region},
};

/// What rank 0 tells the others of a weight that it has in its memory.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub shape: Shape,
    pub dtype: DType,
    slices: Partition,
    /// The files that it was read from, and the checksum of each member's slice.
    source: Option<(Source, Vec<Option<u64>>)>,
}

impl Offer {
    pub fn new(data: &TensorData, slices: &Partition, source: Option<Source>) -> Self {
        let regions = (0..slices.members()).map(|member| slices.region(member));
        let checksums = regions.map(|region| Some(checksum(data, &region?)));
        Self {
            shape: data.shape().clone(),
            dtype: data.dtype(),
            slices: slices.clone(),
            source: source.map(|source| (source, checksums.collect())),
        }
    }

    /// On rank 0, sends their slices to the hosts that could not read them. Announce the offer first.
    pub fn hand_out(&self, data: &TensorData, hosts: &Hosts) {
        let have_read: Vec<bool> = hosts.answers().expect("the answer is yes or no");
        for (rank, _) in hosts.others().zip(have_read).filter(|(_, has)| !has) {
            for (_, region) in self.regions_of(rank, hosts) {
                hosts.send(rank, Lane::Answers, &region.cut(data));
            }
        }
    }

    /// On any other rank, gives the slices of its members, by their index.
    pub fn accept(&self, hosts: &Hosts) -> Vec<(usize, TensorData)> {
        let own = || self.regions_of(hosts.rank(), hosts);
        let read = |(member, region)| Some((member, self.read(member, &region)?));
        let slices: Option<Vec<_>> = own().map(read).collect();
        hosts.answer(Ok::<_, Error>(slices.is_some()));
        let receive = |(member, _)| (member, hosts.receive(0, Lane::Answers));
        slices.unwrap_or_else(|| own().map(receive).collect())
    }

    fn regions_of(&self, rank: usize, hosts: &Hosts) -> impl Iterator<Item = (usize, Region)> {
        let members = hosts.members_of(rank);
        members.filter_map(|member| Some((member, self.slices.region(member)?)))
    }

    fn read(&self, member: usize, region: &Region) -> Option<TensorData> {
        let (source, checksums) = self.source.as_ref()?;
        let slice = source.read(&self.shape, region).ok()?;
        let slice = slice.convert_dtype(self.dtype);
        (Some(checksum(&slice, &Region::Whole)) == checksums[member]).then_some(slice)
    }
}

fn checksum(data: &TensorData, region: &Region) -> u64 {
    let size = data.dtype().size();
    let mut hash = Xxh3::new();
    for run in region.runs(data.shape()) {
        hash.update(&data.as_bytes()[run.start * size..run.end * size]);
    }
    hash.digest()
}
