//! Devices that NCCL has connected, in one process or in several.

use std::{ffi::c_int, ops::Range, sync::mpsc};

use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use cudarc::driver::sys::CUstream;

use super::{
    check::{Alone, check},
    copying_stream, index,
    library::{Communicator, NCCL, Nccl, UniqueId, groups, succeeded},
    packing::buffer,
};
use crate::{
    Peers, Prepared,
    cube::{
        cuda::{
            guard::{self, FastPath},
            stream::{enqueue, flush},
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

/// What one device does in a collective.
pub(super) struct Share<F> {
    pub input: CubeTensor,
    pub output_bytes: usize,
    /// Calls NCCL on the device's thread.
    pub call: F,
}

/// All that a call of NCCL takes of its device.
pub(super) struct Site {
    pub input: u64,
    pub output: u64,
    pub communicator: Communicator,
    pub stream: CUstream,
}

impl Group {
    /// `None` unless NCCL serves all these devices. It takes none twice.
    pub fn new(devices: &[CubeDevice], peers: Option<&dyn Peers>) -> Option<Self> {
        let indices = devices.iter().map(index).collect::<Option<Vec<_>>>()?;
        let repeats = (0..indices.len()).any(|nth| indices[..nth].contains(&indices[nth]));
        let Some(peers) = peers.filter(|peers| peers.members() > devices.len()) else {
            return (!repeats && indices.len() > 1).then(|| Self::in_process(devices, indices))?;
        };
        let problem = if !peers.all(!repeats) {
            "a host has several members on one GPU".to_owned()
        } else if !peers.all(NCCL.is_some()) {
            "a host lacks the library".to_owned()
        } else {
            match Self::across_hosts(devices, peers) {
                Ok(group) => return Some(group),
                Err(problem) => problem,
            }
        };
        log::warn!(
            "NCCL does not connect the hosts, so shards go through their memory and MPI, which is much \
             slower: {problem}"
        );
        None
    }

    fn in_process(devices: &[CubeDevice], indices: Vec<usize>) -> Option<Self> {
        let nccl = NCCL.as_ref()?;
        let alone = Alone(devices.len());
        let group = || Self::of(devices, &alone, groups()[&indices].clone());
        let passes = guard::passes(&devices[0], FastPath::Collectives(indices.clone()), || {
            nccl.connect(&indices)?;
            check(&group(), &alone)
        });
        passes.then(group)
    }

    fn across_hosts(devices: &[CubeDevice], peers: &dyn Peers) -> Result<Self, String> {
        let nccl = NCCL.as_ref().expect("every host has it");
        let id = match peers.own().start {
            0 => nccl.unique_id().map(|id| id.0.to_vec()),
            _ => Ok(Vec::new()),
        };
        let id = peers.of_first(agreed(id, peers)?);
        let id = UniqueId(id.try_into().expect("all hosts run one build"));

        // Each call blocks its thread until every member has made its own.
        let join = |(device, member): (&CubeDevice, usize)| {
            let (client, members) = (device.client(), peers.members());
            let (sender, joined) = mpsc::channel();
            enqueue(&client, &[], None, move |_, _| {
                let _ = sender.send(nccl.join(id, member, members));
                Ok(())
            });
            flush(&client);
            joined
        };
        let joining: Vec<_> = devices.iter().zip(peers.own()).map(join).collect();
        let skipped = |_| Err("a device has failed".to_owned());
        let joined = joining.iter().map(|own| own.recv().unwrap_or_else(skipped));
        let group = Self::of(devices, peers, agreed(joined.collect(), peers)?);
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
    /// result for a member. CubeCL keeps both buffers until the stream has done the call.
    ///
    /// `None` if any buffer has failed. CubeCL would skip that device, and the rest would wait for ever.
    pub(super) fn prepare<F, T>(
        &self,
        shares: Vec<Share<F>>,
        unpack: impl Fn(usize, &CubeTensor) -> T + 'static,
    ) -> Option<Prepared<T>>
    where
        F: FnOnce(&Nccl, Site) -> c_int + Send + 'static,
    {
        let nccl = NCCL.as_ref().expect("it has made the group");
        let mut inputs = shares.iter().map(|share| &share.input);
        inputs.try_for_each(fault::check).ok()?;
        let stream = copying_stream();
        let outputs = stream.executes(|| {
            let output = |share: &Share<F>| buffer(&share.input.device, share.output_bytes);
            let outputs: Vec<_> = shares.iter().map(output).collect();
            outputs.iter().try_for_each(fault::check).map(|()| outputs)
        });
        let outputs = outputs.ok()?;
        let (own, communicators) = (self.own.clone(), self.communicators.clone());
        Some(Box::new(move || {
            stream.executes(|| {
                let _in_one_order = groups();
                let calls = shares.into_iter().zip(&outputs).zip(communicators);
                for ((share, output), communicator) in calls {
                    share.enqueue(nccl, output, communicator);
                }
                // Each call may block its thread until the others have been made.
                for output in &outputs {
                    flush(&output.client);
                }
            });
            let results = own.zip(&outputs);
            results
                .map(|(member, output)| unpack(member, output))
                .collect()
        }))
    }
}

impl<F: FnOnce(&Nccl, Site) -> c_int + Send + 'static> Share<F> {
    fn enqueue(self, nccl: &'static Nccl, output: &CubeTensor, communicator: Communicator) {
        let Self { input, call, .. } = self;
        let (inputs, handle) = ([&input.handle], Some(&output.handle));
        enqueue(&output.client, &inputs, handle, move |stream, at| {
            let site = Site {
                input: at.inputs[0],
                output: at.output.expect("it has one"),
                communicator,
                stream,
            };
            succeeded(call(nccl, site))
        });
    }
}

/// Fails on every host if it has failed on any.
fn agreed<T>(own: Result<T, String>, peers: &dyn Peers) -> Result<T, String> {
    match peers.all(own.is_ok()) {
        true => own,
        false => own.and(Err("it has failed on another host".to_owned())),
    }
}
