use std::{fmt, sync::Arc};

use burn::{
    module::Module,
    tensor::{DType, Device, FloatDType, Tensor, kind::Autodiff},
};
use burn_shard_backend::Target;

use crate::{
    Error, Offload, Placement, Policy, Rejected, Report,
    bridge::{self, Lease},
    params,
    tensor::AnyTensor,
};

/// Several devices, its members, that act as one Burn device.
///
/// Keep the mesh, or a clone, for as long as you use its [device](Mesh::device). Once the mesh and
/// all its tensors are dropped, a new mesh with the same members may take that device over.
///
/// ```
/// use burn::{nn::LinearConfig, prelude::*};
/// use burn_shard::{Mesh, Offload, Placement};
///
/// let mesh = Mesh::new([Device::flex(), Device::flex(), Device::flex()])?; // or `Mesh::cpu(3)?`
/// let mesh = mesh.with_offload(Offload::Host)?.with_memory_limit(1 << 30)?.with_hybrid_sharding()?;
/// assert!(mesh.members().len() <= Mesh::MAX_MEMBERS);
/// mesh.set_strict(true)?;
/// mesh.set_stress(None)?;
/// mesh.set_profiling(true)?;
///
/// let layer = mesh.shard(LinearConfig::new(8, 5).init(&mesh.device()))?;
/// let output = layer.forward(mesh.split(Tensor::<2>::ones([7, 8], &mesh.device())));
/// assert_eq!(mesh.placement(&output)?.to_string(), "split on dim 0 as [3, 2, 2]");
/// mesh.place(&output, Placement::Replicated)?;
/// println!("{}", mesh.report()?);
/// # Ok::<(), burn_shard::Error>(())
/// ```
#[derive(Clone)]
pub struct Mesh {
    link: Arc<Lease>,
}

impl Mesh {
    /// The most members that a mesh can have.
    pub const MAX_MEMBERS: usize = bridge::MAX_MEMBERS;

    /// A mesh of these devices, which are all Flex or all GPUs. A device may repeat.
    pub fn new(members: impl IntoIterator<Item = Device>) -> Result<Self, Error> {
        let link = Arc::new(Lease::new(Self::counted(members).map_err(Error::Members)?)?);
        Ok(Self { link })
    }

    /// One mesh of the devices of every rank that `mpirun` or `srun` has started, in the order of the
    /// ranks. Each rank gives its own. They are of one kind on all ranks, but their number may differ.
    ///
    /// **Only rank 0 gets the mesh.** The others serve it until rank 0's program ends, and never return,
    /// so call this before anything that only one process should do. If any rank is refused, every rank
    /// gets the error. A process can call it once. If a rank is silent for 30 seconds, the job ends with
    /// a message that names its host.
    ///
    /// ```no_run
    /// # use burn::prelude::*;
    /// let mesh = burn_shard::Mesh::mpi([Device::flex(), Device::flex()])?;
    /// println!("rank 0 leads {} members", mesh.members().len());
    /// # Ok::<(), burn_shard::Error>(())
    /// ```
    #[cfg(feature = "mpi")]
    pub fn mpi(members: impl IntoIterator<Item = Device>) -> Result<Self, Error> {
        let own = Self::counted(members).map_err(crate::mpi::refuse)?;
        let link = Arc::new(Lease::over_mpi(own)?);
        Ok(Self { link })
    }

    fn counted(members: impl IntoIterator<Item = Device>) -> Result<Vec<Device>, String> {
        let members = members.into_iter().take(Self::MAX_MEMBERS + 1);
        let members: Vec<_> = members.map(Device::without_autodiff).collect();
        bridge::check_count(members.len()).map(|()| members)
    }

    /// A mesh of members that share the CPU, and run in parallel.
    pub fn cpu(members: usize) -> Result<Self, Error> {
        Self::new(std::iter::repeat_n(Device::flex(), members))
    }

    /// Keeps weights, gradients and optimizer state in host memory or in a file, and brings each to its
    /// member for the ops that use it. No result changes by a bit. Under a
    /// [memory limit](Mesh::with_memory_limit), as much stays on the members as fits. Without one,
    /// none stays.
    ///
    /// Call it before the mesh has any tensor. A write or a load that fails is an error at the next
    /// read, which names the folder.
    pub fn with_offload(self, offload: Offload) -> Result<Self, Error> {
        self.link.set_offload(offload)?;
        Ok(self)
    }

    /// Limits the bytes of tensors on all members together, of which each has an equal share. On
    /// several hosts, each host has this limit for its own members. An op for which no room can be
    /// made fails, and its error says what limit it needs.
    ///
    /// Call it before the mesh has any tensor. The limit counts what a [report](Mesh::report) does.
    pub fn with_memory_limit(self, bytes: u64) -> Result<Self, Error> {
        self.link.set_memory_limit(bytes)?;
        Ok(self)
    }

    /// Shards weights within each host and replicates them between hosts, for slow links. A weight then
    /// crosses the network once after each update, and not at each use. Gradients and optimizer state
    /// stay sharded over all members. Results are the same up to rounding.
    ///
    /// Call it before the mesh has any tensor. On one host it changes nothing.
    pub fn with_hybrid_sharding(self) -> Result<Self, Error> {
        self.link.control()?.set_hybrid()?;
        Ok(self)
    }

    /// Turns on mixed precision for programs that are written in `f32`, in `BF16` or `F16`. `F32` turns it
    /// off again, for this mesh and its clones.
    ///
    /// Products and convolutions run in half precision, weights are gathered in it, and activations are held
    /// in it. Every tensor is still `f32` to Burn, and weights, gradients and optimizer state are held so.
    /// In `F16`, each gradient is scaled into range for its product, so the loss needs no scaling.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// use burn::tensor::{DType, FloatDType};
    ///
    /// let mesh = burn_shard::Mesh::cpu(3)?.with_autocast(FloatDType::BF16)?;
    /// let device = mesh.device().autodiff();
    /// let model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
    /// let output = model.forward(mesh.split(Tensor::<2>::zeros([7, 8], &device)));
    /// assert_eq!(output.dtype(), DType::F32);
    /// # Ok::<(), burn_shard::Error>(())
    /// ```
    pub fn with_autocast(self, dtype: FloatDType) -> Result<Self, Error> {
        let half = match DType::from(dtype) {
            DType::F32 => None,
            half @ (DType::BF16 | DType::F16) => Some(half),
            other => {
                let reason = format!("autocast takes BF16, F16 or F32, and not {other:?}");
                return Err(Error::invalid(reason));
            }
        };
        for member in &self.members()[..self.link.own_members] {
            AnyTensor::check_dtype(dtype.into(), member)?;
        }
        self.link.control()?.set_autocast(half);
        Ok(self)
    }

    /// The mesh as an ordinary Burn device. Call `autodiff()` on it to train.
    pub fn device(&self) -> Device {
        self.link.device.clone()
    }

    /// The members' devices, in order. The first also stands for each member on another host.
    pub fn members(&self) -> &[Device] {
        &self.link.members
    }

    /// Stores a module's weights in slices across the members. Parameters with fewer than two
    /// dimensions longer than 1 are replicated.
    ///
    /// The module may be on this mesh, on another or on a plain device, and keeps its ids, its
    /// autodiff settings and its frozen parameters. Weights are initialised and moved one at a time.
    /// [Tied](crate::NamedParams) fields become one tensor.
    pub fn shard<M: Module>(&self, mut module: M) -> Result<M, Rejected<M>> {
        let mut vacated = module.devices();
        vacated.retain(|device| self.members().contains(device));
        let outcome = params::move_all(&mut module, &self.link.device, Some(Policy::Stored));
        // A plain GPU would keep the memory that the module has left, for its own later tensors.
        vacated.iter().for_each(Device::memory_cleanup);
        Rejected::unless(outcome, module)
    }

    /// Where a tensor of this mesh is.
    pub fn placement<const D: usize, K: Autodiff>(
        &self,
        tensor: &Tensor<D, K>,
    ) -> Result<Placement, Error> {
        Ok(self.own(tensor)?.placement()?.expect("it is on a mesh"))
    }

    /// Moves a tensor of this mesh, and with it its clones, to a placement. No value changes, and
    /// autodiff records nothing.
    pub fn place<const D: usize, K: Autodiff>(
        &self,
        tensor: &Tensor<D, K>,
        placement: Placement,
    ) -> Result<(), Error> {
        self.own(tensor)?.place_now(Target::Exact(placement))
    }

    /// Waits for the ops so far, and reports bytes held, bytes moved and fallbacks.
    pub fn report(&self) -> Result<Report, Error> {
        Ok(self.link.control()?.report())
    }

    /// Starts a new [profile](crate::Profile), which each later [report](Mesh::report) holds, or with
    /// `false` ends it. Start it just before the step that is to be measured.
    ///
    /// While it is on, each piece of work is also a `tracing` span. A mesh of GPUs then waits for every
    /// op to finish, which slows it down. On several hosts, only rank 0's members are measured.
    pub fn set_profiling(&self, on: bool) -> Result<(), Error> {
        self.link.control()?.set_profiling(on);
        Ok(())
    }

    /// In strict mode, an op that would gather its inputs and run whole fails instead. The error
    /// comes when its result, or anything computed from it, is read.
    pub fn set_strict(&self, strict: bool) -> Result<(), Error> {
        self.link.control()?.set_strict(strict);
        Ok(())
    }

    /// In stress mode, every new tensor gets a pseudo-random placement, drawn from the seed. It is
    /// slow, and is for showing that a program's results do not depend on placements.
    pub fn set_stress(&self, seed: Option<u64>) -> Result<(), Error> {
        self.link.control()?.set_stress(seed);
        Ok(())
    }

    pub(crate) fn holds<const D: usize, K: Autodiff>(&self, tensor: &Tensor<D, K>) -> bool {
        tensor.device().without_autodiff() == self.link.device
    }

    fn own<const D: usize, K: Autodiff>(&self, tensor: &Tensor<D, K>) -> Result<AnyTensor, Error> {
        if self.holds(tensor) {
            return Ok(tensor.clone().into());
        }
        let reason = format!("the tensor is on {:?}, not on this mesh", tensor.device());
        Err(Error::invalid(reason))
    }
}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mesh").field(&self.members()).finish()
    }
}
