//! All that is done one way on a mesh and another on a plain device. Only this module asks the bridge
//! which of the two a device is.

use std::sync::Arc;

use burn::{
    backend::{
        BackendTensor, Dispatch, DispatchDevice, DispatchKindConversion, DispatchTensor, Flex,
        TensorMetadata,
        ir::{HandleKind, TensorId},
        ops::{BoolTensorOps, FloatTensorOps, IntTensorOps},
        tensor::FloatTensor,
    },
    tensor::{Bool, DType, Device, Int, TensorData},
};
use burn_shard_backend::{Generator, Pieces, Placement, Source, Taping, Target, Use};
use burn_shard_kernels::{Kernel, Kernels, MemberBackend, reference};

use super::AnyTensor;
use crate::{
    Error,
    bridge::{self, Link},
};

pub(crate) fn is_mesh(device: &Device) -> bool {
    bridge::find(device).is_some()
}

pub(crate) fn offloads(device: &Device) -> bool {
    bridge::find(device).is_some_and(|link| link.offloads())
}

/// Returns the device on which unused optimizer state waits: the host, unless its mesh offloads it.
pub(crate) fn waiting_room(device: &Device) -> Device {
    if offloads(device) {
        return device.clone().without_autodiff();
    }
    Device::flex()
}

/// Counts the members. A plain device is one.
pub(crate) fn members(device: &Device) -> usize {
    bridge::find(device).map_or(1, |link| link.members.len())
}

/// Counts the members that are in this process.
pub(crate) fn own_members(device: &Device) -> usize {
    bridge::find(device).map_or(1, |link| link.own_members)
}

/// Asks a mesh's first member, since the mesh itself would answer only after all the ops sent so far.
fn supports_dtype(device: &Device, dtype: DType) -> bool {
    match bridge::find(device) {
        Some(link) => link.members[0].supports_dtype(dtype),
        None => device.supports_dtype(dtype),
    }
}

/// Has a mesh start on the ops so far, which would otherwise wait for a full batch.
pub(crate) fn send_ops(device: &Device) {
    if let Some(link) = bridge::find(device) {
        link.flush();
    }
}

impl AnyTensor {
    /// Makes a tensor without autodiff. On a mesh it has a weight's placement.
    pub fn upload(data: TensorData, device: &Device) -> Result<Self, Error> {
        Self::upload_from(data, None, device)
    }

    /// Like [`Self::upload`], for data that was read from files in which other hosts may find their slices.
    pub fn upload_from(
        mut data: TensorData,
        source: Option<Source>,
        device: &Device,
    ) -> Result<Self, Error> {
        let device = device.clone().without_autodiff();
        Self::check_dtype(data.dtype(), &device)?;
        // Burn's records read their files late.
        let unreadable = |error| Error::invalid(format!("its values cannot be read: {error}"));
        data.bytes().read(Default::default()).map_err(unreadable)?;
        if data.dtype().is_bool() {
            // Devices store booleans in different ways.
            data = data.convert_dtype(device.settings().bool_dtype.into());
        }
        Ok(Self(match (bridge::find(&device), data.dtype()) {
            (Some(link), _) => link.upload(data, source)?,
            (None, DType::Bool(_)) => Dispatch::bool_from_data(data, device.as_dispatch()),
            (None, dtype) if dtype.is_float() => {
                Dispatch::float_from_data(data, device.as_dispatch())
            }
            (None, _) => Dispatch::int_from_data(data, device.as_dispatch()),
        }))
    }

    /// Refuses a dtype that the device lacks, in which some devices compute wrong values without an error.
    pub fn check_dtype(dtype: DType, device: &Device) -> Result<(), Error> {
        let reason = match dtype {
            DType::QFloat(_) if is_mesh(device) => "a mesh holds no quantized tensors".into(),
            DType::QFloat(_) => "quantized tensors are not supported".into(),
            _ if dtype.is_bool() || supports_dtype(device, dtype) => return Ok(()),
            _ => format!("the device does not support {dtype:?}"),
        };
        Err(Error::invalid(reason))
    }

    pub fn download(&self) -> Result<TensorData, Error> {
        let tensor = self.clone().plain();
        match bridge::find(&tensor.device()) {
            Some(link) => link.ask([tensor.0], |backend, own| backend.read(&own[0])),
            None => Ok(by_kind!(tensor, |tensor| tensor.try_into_data())?),
        }
    }

    /// [`Self::download`] for a reader that soon drops the result, which may share the tensor's memory.
    pub fn view(&self) -> Result<TensorData, Error> {
        let lent = (self.float_on_flex()).and_then(|own| Flex::lend(&HandleKind::Float(own)));
        lent.map_or_else(|| self.download(), Ok)
    }

    pub fn is_on_flex(&self) -> bool {
        matches!(self.0.device(), DispatchDevice::Flex(_))
    }

    /// Returns a number that the clones of a tensor without autodiff share, on a mesh or for floats on the CPU.
    pub(super) fn address(&self) -> Option<u64> {
        if is_mesh(&self.device()) {
            return Some(bridge::id_of(self.0.clone()).value());
        }
        Some(Arc::as_ptr(&self.float_on_flex()?.data_arc()).addr() as u64)
    }

    pub(super) fn float_on_flex(&self) -> Option<FloatTensor<Flex>> {
        match <DispatchTensor as DispatchKindConversion<Flex>>::try_into_backend(self.0.clone()) {
            Ok(BackendTensor::Float(tensor)) => Some(tensor),
            _ => None,
        }
    }

    /// Returns the value on a device, without autodiff. To or from a mesh it goes through the mailbox.
    pub fn on(&self, device: &Device) -> Result<Self, Error> {
        let tensor = self.clone().plain();
        let device = device.clone().without_autodiff();
        if tensor.device() == device {
            Ok(tensor)
        } else if is_mesh(&device) || is_mesh(&tensor.device()) {
            Self::upload(tensor.download()?, &device)
        } else {
            Ok(tensor.moved_to(&device))
        }
    }

    /// Whether both are the same tensor. It reads no element, and may miss a clone.
    pub fn is_clone_of(&self, other: &Self) -> bool {
        if is_mesh(&self.device()) {
            let id = |tensor: &Self| bridge::id_of(tensor.clone().plain().0);
            let is_beside = self.clone().plain().device() == other.clone().plain().device();
            return is_beside && id(self) == id(other);
        }
        match [self, other].map(|tensor| tensor.clone().plain().float_on_flex()) {
            [Some(own), Some(other)] => {
                Arc::ptr_eq(&own.data_arc(), &other.data_arc()) && own.layout() == other.layout()
            }
            _ => false,
        }
    }

    /// Where it is, if it is on a mesh.
    pub fn placement(&self) -> Result<Option<Placement>, Error> {
        let Some(link) = bridge::find(&self.device()) else {
            return Ok(None);
        };
        let tensor = self.clone().plain().0;
        link.ask([tensor], |backend, own| {
            backend.placement(own[0].id).map(Some)
        })
    }

    /// Moves it between the members, if it is on a mesh, without waiting for that. No value changes, so
    /// autodiff need not know. A tensor that has failed keeps its failure for whoever reads it.
    pub fn place(&self, target: Target) {
        if let Some(link) = bridge::find(&self.device()) {
            let tensor = self.clone().plain().0;
            link.tell([tensor], |backend, own| {
                drop(backend.place(own[0].id, target))
            });
        }
    }

    /// Like [`Self::place`], but waits to see whether that can be done.
    pub fn place_now(&self, target: Target) -> Result<(), Error> {
        let Some(link) = bridge::find(&self.device()) else {
            return Ok(());
        };
        let tensor = self.clone().plain().0;
        link.ask([tensor], |backend, own| backend.place(own[0].id, target))
    }

    /// Puts it where the weight that it replaces was.
    pub fn place_as(&self, placement: Option<Placement>) {
        self.place(match placement {
            None | Some(Placement::Deferred) => Target::Weight,
            Some(placement) => Target::Exact(placement),
        });
    }
}

/// Places those of a device's tensors that are deferred, without waiting for that.
pub(crate) fn place_deferred(device: &Device, tensors: impl Iterator<Item = (AnyTensor, Target)>) {
    let Some(link) = bridge::find(device) else {
        return;
    };
    let (tensors, targets): (Vec<_>, Vec<_>) = tensors.map(|(own, to)| (own.0, to)).unzip();
    link.tell(tensors, |backend, tensors| {
        for (tensor, target) in tensors.iter().zip(targets) {
            if let Ok(Placement::Deferred) = backend.placement(tensor.id) {
                let _ = backend.place(tensor.id, target);
            }
        }
    });
}

/// Snapshots of a device's tensors, to be read a slice at a time. A plain device gives none.
pub(crate) fn pieces(
    device: &Device,
    tensors: impl Iterator<Item = AnyTensor>,
) -> Result<Vec<Result<Pieces, Error>>, Error> {
    let Some(link) = bridge::find(device) else {
        return Ok(Vec::new());
    };
    link.ask(tensors.map(|tensor| tensor.0), |backend, tensors| {
        let pieces = tensors.iter().map(|own| backend.pieces(own.id, own.dtype));
        Ok(pieces.map(|own| own.map_err(Error::from)).collect())
    })
}

/// The meshes among these devices, each once.
fn links(devices: impl Iterator<Item = Device>) -> Vec<Arc<Link>> {
    let mut distinct = Vec::new();
    for device in devices {
        if !distinct.contains(&device) {
            distinct.push(device);
        }
    }
    distinct.iter().filter_map(bridge::find).collect()
}

/// Finds the failures of tensors that cannot be read, such as the state of Burn's optimizers. A mesh
/// reports a failed op only to whoever reads its result.
pub(crate) struct Watch(Vec<(Arc<Link>, TensorId)>);

impl Watch {
    pub fn from_now(devices: impl Iterator<Item = Device>) -> Result<Self, Error> {
        let mut marks = Vec::new();
        for link in links(devices) {
            let mark = link.control()?.next_id();
            marks.push((link, mark));
        }
        Ok(Self(marks))
    }

    /// Fails if a tensor that was made since then, and is still there, has failed.
    pub fn check(self) -> Result<(), Error> {
        for (link, mark) in self.0 {
            link.control()?.check_since(mark)?;
        }
        Ok(())
    }
}

/// Room for updates in place. While it lives, its meshes refuse no op for lack of room.
pub(crate) struct Room(Vec<Arc<Link>>);

impl Room {
    /// `uses` is called only if one of the devices could refuse.
    pub fn find(
        devices: impl Iterator<Item = Device>,
        uses: impl FnOnce() -> Vec<(AnyTensor, Use)>,
    ) -> Result<Self, Error> {
        let mut links = links(devices);
        links.retain(|link| link.may_refuse_room());
        let uses = if links.is_empty() { Vec::new() } else { uses() };
        let mut room = Self(Vec::new());
        for link in links {
            let own = uses.iter().filter(|(t, _)| t.device() == link.device);
            let own = own.map(|(tensor, using)| (tensor.0.clone(), *using));
            link.begin_updates(own.collect())?;
            room.0.push(link);
        }
        Ok(room)
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.0.iter().for_each(|link| link.end_updates());
    }
}

/// The source of a mesh's random numbers.
pub(crate) struct MeshGenerator(Arc<Link>);

impl MeshGenerator {
    pub fn of(device: &Device) -> Option<Self> {
        bridge::find(device).map(Self)
    }

    /// Returns the generators of the meshes among these devices, each once and in their order.
    pub fn of_all(devices: impl Iterator<Item = Device>) -> impl Iterator<Item = Self> {
        let devices = devices.map(Device::without_autodiff);
        links(devices).into_iter().map(Self)
    }

    pub fn get(&self) -> Result<Generator, Error> {
        Ok(self.0.control()?.generator())
    }

    pub fn set(&self, generator: Generator) -> Result<(), Error> {
        self.0.control()?.set_generator(generator);
        Ok(())
    }

    /// Records or replays what this thread draws in `run`.
    pub fn taped<R>(&self, taping: Taping, run: impl FnOnce() -> R) -> R {
        /// Ends the taping, also after a panic.
        struct End<'a>(&'a Link);
        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0
                    .tell([], |backend, _| backend.set_taping(Taping::End));
            }
        }
        self.0.tell([], |backend, _| backend.set_taping(taping));
        let _end = End(&self.0);
        run()
    }
}

/// Runs a fused op on tensors of one device, without autodiff.
pub(crate) fn run(
    kernel: impl Into<Kernel>,
    inputs: impl IntoIterator<Item = AnyTensor>,
) -> Vec<AnyTensor> {
    let kernel = kernel.into();
    let inputs: Vec<_> = inputs.into_iter().map(|input| input.0).collect();
    let outputs = match inputs[0].device() {
        DispatchDevice::Flex(_) => run_on::<Flex>(kernel, inputs),
        #[cfg(feature = "cube")]
        DispatchDevice::Cube(_) => run_on::<burn::backend::Cube>(kernel, inputs),
        device => match bridge::find(&Device::new(device)) {
            Some(link) => link.run(kernel, inputs),
            None => reference::run::<Dispatch>(&kernel, inputs),
        },
    };
    outputs.into_iter().map(AnyTensor).collect()
}

fn run_on<B: Kernels>(kernel: Kernel, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    let unwrap = |tensor| match DispatchTensor::try_into_backend(tensor) {
        Ok(BackendTensor::Float(tensor)) => tensor,
        Ok(BackendTensor::Int(words)) => B::words(words),
        Ok(BackendTensor::Bool(mask)) => B::mask(mask),
        _ => unreachable!("the inputs are plain tensors of one device"),
    };
    let outputs = B::run_kernel(&kernel, inputs.into_iter().map(unwrap).collect());
    let wrap = |tensor| DispatchTensor::from_backend(BackendTensor::Float(tensor));
    outputs.into_iter().map(wrap).collect()
}
