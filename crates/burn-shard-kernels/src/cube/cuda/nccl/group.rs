//! Devices that NCCL has connected, in one process or in several.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Barrier},
    thread,
};

use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use parking_lot::Mutex;

use super::{
    check::{Alone, check},
    device_call::DeviceCall,
    library::{self, CallArgs, NcclComm},
    packing::buffer,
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

pub(crate) struct Group {
    /// The devices of this process.
    pub(super) devices: Vec<CubeDevice>,
    /// Their numbers among all members.
    pub(super) own: Range<usize>,
    pub(super) members: usize,
    communicators: Vec<NcclComm>,
}

/// The communicators of the groups within this process, by their devices' indices.
///
/// Hold this while a call is queued on all its devices. They then see their calls in one order,
/// without which they could wait for each other.
static GROUPS: Mutex<BTreeMap<Vec<usize>, Vec<NcclComm>>> = Mutex::new(BTreeMap::new());

impl Group {
    /// Connects the devices, or returns `None` if NCCL cannot, as when a device is named twice.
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
        let ends = if is_alone { "GPUs" } else { "hosts" };
        let way = if is_alone {
            "the host's memory"
        } else {
            "their memory and MPI"
        };
        log::warn!(
            "NCCL does not connect the {ends}, so shards go through {way}, which is much slower: \
             {problem}"
        );
        None
    }

    fn in_process(devices: &[CubeDevice], indices: Vec<usize>) -> Option<Self> {
        let alone = Alone(devices.len());
        let group = || Self::of(devices, &alone, GROUPS.lock()[&indices].clone());
        let has_pools = devices.iter().any(pool::serves);
        let passes = guard::passes(&devices[0], FastPath::Collectives(indices.clone()), || {
            // On a device's thread, so that the watchdog notices if it hangs.
            let communicators = on_thread(&devices[0].client(), || {
                share_pools(&indices, has_pools)?;
                watchdog::in_nccl(indices[0], || NcclComm::of_devices(&indices))
            })?;
            GROUPS.lock().insert(indices.clone(), communicators);
            check(&group(), devices, &alone)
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
                let join = move || NcclComm::join(id, member, members);
                let join = move || watchdog::in_nccl(*index, join);
                joining.push(scope.spawn(move || on_thread(&device.client(), join)));
            }
            let panicked = |_| Err("a device has failed".to_owned());
            let joined = joining.into_iter().map(|own| own.join());
            joined.map(|own| own.unwrap_or_else(panicked)).collect()
        });
        let group = Self::of(devices, peers, agreed(joined, peers)?);
        agreed(check(&group, devices, peers), peers).map(|()| group)
    }

    fn of(devices: &[CubeDevice], peers: &dyn Peers, communicators: Vec<NcclComm>) -> Self {
        Self {
            devices: devices.to_vec(),
            own: peers.own(),
            members: peers.members(),
            communicators,
        }
    }

    /// Prepares a collective of one call for each device. `unpack` makes a member's result of its output.
    ///
    /// Returns `None` if any buffer has failed, as when a device is out of memory. CubeCL would skip that
    /// device, and the rest would wait for ever.
    pub(super) fn prepare<F, T>(
        &self,
        calls: Vec<DeviceCall<F>>,
        unpack: impl Fn(usize, &CubeTensor) -> T + 'static,
    ) -> Option<Prepared<T>>
    where
        F: FnOnce(CallArgs) -> Result<(), String> + Send + 'static,
    {
        let output = |call: &DeviceCall<F>| buffer(&call.input.device, call.output_bytes);
        let outputs: Vec<_> = calls.iter().map(output).collect();
        let mut buffers = calls.iter().map(|call| &call.input).chain(&outputs);
        buffers.try_for_each(fault::check).ok()?;

        let first = self.own.start;
        let communicators = self.communicators.clone();
        Some(Box::new(move || {
            let _in_one_order = GROUPS.lock();
            let barrier = Arc::new(Barrier::new(calls.len()));
            let mut results = Vec::with_capacity(calls.len());
            for (nth, (call, output)) in calls.into_iter().zip(&outputs).enumerate() {
                let transfer = call.begin(output, communicators[nth], barrier.clone());
                // Its thread will wait for the others, so no call may linger in a queue.
                flush(&output.client);
                results.push(Incoming {
                    result: unpack(first + nth, output),
                    wait: Box::new(|| drop(transfer)),
                });
            }
            results
        }))
    }
}

fn share_pools(indices: &[usize], has_pools: bool) -> Result<(), String> {
    if !has_pools {
        return Ok(());
    }
    pool::share(indices).map_err(|error| format!("the GPUs cannot share their pools: {error}"))
}

/// Returns this host's result, or an error if any host has one.
fn agreed<T>(own: Result<T, String>, peers: &dyn Peers) -> Result<T, String> {
    match peers.all(own.is_ok()) {
        true => own,
        false => own.and(Err("it has failed on another host".to_owned())),
    }
}
