//! Devices that NCCL has connected, in one process or in several.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Barrier, Mutex, MutexGuard, PoisonError},
    thread,
};

use burn_cubecl::{CubeDevice, tensor::CubeTensor};

use super::{
    check::{Alone, check},
    library::{self, Communicator},
    packing::buffer,
    share::{Share, Site},
};
use crate::{
    Incoming, Peers, Prepared,
    cube::{
        cuda::{
            guard::{self, FastPath},
            pool,
            stream::{flush, index, on_thread},
            switch::Switch,
            watchdog,
        },
        fault,
    },
};

pub(in crate::cube) struct Group {
    /// Those of this process.
    pub(super) devices: Vec<CubeDevice>,
    /// Their numbers among all members.
    pub(super) own: Range<usize>,
    pub(super) members: usize,
    communicators: Vec<Communicator>,
}

/// The communicators of the groups within this process, by their devices' indices.
///
/// Hold this while a call is queued on all its devices. They then see their calls in one order,
/// without which they could wait for each other.
fn groups() -> MutexGuard<'static, BTreeMap<Vec<usize>, Vec<Communicator>>> {
    static GROUPS: Mutex<BTreeMap<Vec<usize>, Vec<Communicator>>> = Mutex::new(BTreeMap::new());
    GROUPS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Group {
    /// `None` unless NCCL serves all these devices. It takes none twice.
    pub fn new(devices: &[CubeDevice], peers: Option<&dyn Peers>) -> Option<Self> {
        let indices = devices.iter().map(index).collect::<Option<Vec<_>>>()?;
        let repeats = (0..indices.len()).any(|nth| indices[..nth].contains(&indices[nth]));
        let alone = Alone(devices.len());
        let peers = peers.unwrap_or(&alone);
        let is_alone = peers.members() == devices.len();
        let is_one_gpu = is_alone && indices.iter().all(|index| *index == indices[0]);
        if !peers.all(Switch::Nccl.is_on()) || repeats && is_one_gpu {
            return None;
        }
        let problem = if !peers.all(!repeats) {
            "some of the GPUs have several members".to_owned()
        } else if !peers.all(library::is_present()) {
            "libnccl.so.2 is not on the library path".to_owned()
        } else if is_alone {
            return Self::in_process(devices, indices);
        } else {
            match Self::across_hosts(devices, &indices, peers) {
                Ok(group) => return Some(group),
                Err(problem) => problem,
            }
        };
        let (ends, way) = match is_alone {
            true => ("GPUs", "the host's memory"),
            false => ("hosts", "their memory and MPI"),
        };
        log::warn!(
            "NCCL does not connect the {ends}, so shards go through {way}, which is much slower: \
             {problem}"
        );
        None
    }

    fn in_process(devices: &[CubeDevice], indices: Vec<usize>) -> Option<Self> {
        let alone = Alone(devices.len());
        let group = || Self::of(devices, &alone, groups()[&indices].clone());
        let has_pools = devices.iter().any(pool::serves);
        let passes = guard::passes(&devices[0], FastPath::Collectives(indices.clone()), || {
            // On a device's thread, so that the watchdog notices if it hangs.
            let communicators = on_thread(&devices[0].client(), || {
                share_pools(&indices, has_pools)?;
                watchdog::in_nccl(indices[0], || Communicator::of_devices(&indices))
            })?;
            groups().insert(indices.clone(), communicators);
            check(&group(), &alone)
        });
        passes.then(group)
    }

    fn across_hosts(
        devices: &[CubeDevice],
        indices: &[usize],
        peers: &dyn Peers,
    ) -> Result<Self, String> {
        let has_pools = devices.iter().any(pool::serves);
        let id = share_pools(indices, has_pools).and_then(|()| match peers.own().start {
            0 => library::unique_id(),
            _ => Ok(Vec::new()),
        });
        let id = &peers.of_first(agreed(id, peers)?);

        // Each call blocks its device's thread until every member has made its own.
        let members = peers.members();
        let joined = thread::scope(|scope| {
            let mut joining = Vec::new();
            for ((device, index), member) in devices.iter().zip(indices).zip(peers.own()) {
                let join = move || Communicator::join(id, member, members);
                let join = move || watchdog::in_nccl(*index, join);
                joining.push(scope.spawn(move || on_thread(&device.client(), join)));
            }
            let panicked = |_| Err("a device has failed".to_owned());
            let joined = joining.into_iter().map(|own| own.join());
            joined.map(|own| own.unwrap_or_else(panicked)).collect()
        });
        let group = Self::of(devices, peers, agreed(joined, peers)?);
        agreed(check(&group, peers), peers).map(|()| group)
    }

    fn of(devices: &[CubeDevice], peers: &dyn Peers, communicators: Vec<Communicator>) -> Self {
        Self {
            devices: devices.to_vec(),
            own: peers.own(),
            members: peers.members(),
            communicators,
        }
    }

    /// Prepares a collective with a share for each device, and a new output, of which `unpack` makes the
    /// result for a member.
    ///
    /// `None` if any buffer has failed. CubeCL would skip that device, and the rest would wait for ever.
    pub(super) fn prepare<F, T>(
        &self,
        shares: Vec<Share<F>>,
        unpack: impl Fn(usize, &CubeTensor) -> T + 'static,
    ) -> Option<Prepared<T>>
    where
        F: FnOnce(Site) -> Result<(), String> + Send + 'static,
    {
        let output = |share: &Share<F>| buffer(&share.input.device, share.output_bytes);
        let outputs: Vec<_> = shares.iter().map(output).collect();
        let mut buffers = shares.iter().map(|share| &share.input).chain(&outputs);
        buffers.try_for_each(fault::check).ok()?;

        let (own, communicators) = (self.own.clone(), self.communicators.clone());
        Some(Box::new(move || {
            let _in_one_order = groups();
            let barrier = Arc::new(Barrier::new(shares.len()));
            let calls = shares.into_iter().zip(&outputs).zip(communicators);
            let begin = |(member, ((share, output), communicator)): (_, ((Share<F>, _), _))| {
                let transfer = share.begin(output, communicator, barrier.clone());
                // Its thread will wait for the others, so no call may linger in a queue.
                flush(&output.client);
                Incoming {
                    result: unpack(member, output),
                    wait: Box::new(|| drop(transfer)),
                }
            };
            own.zip(calls).map(begin).collect()
        }))
    }
}

fn share_pools(indices: &[usize], has_pools: bool) -> Result<(), String> {
    if !has_pools {
        return Ok(());
    }
    pool::share(indices).map_err(|error| format!("the GPUs cannot share their pools: {error}"))
}

/// Fails on every host if it has failed on any.
fn agreed<T>(own: Result<T, String>, peers: &dyn Peers) -> Result<T, String> {
    match peers.all(own.is_ok()) {
        true => own,
        false => own.and(Err("it has failed on another host".to_owned())),
    }
}
