use std::{fmt, str::FromStr};

use burn::tensor::{Device, FloatDType};
use burn_shard::{Mesh, NamedParams, Offload, Report, View};
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use crate::{CausalLm, Error, Setting};

/// Where to train, written as `cpu:N`, `cuda:0,1`, `wgpu:0,0` or `plain`.
///
/// ```
/// let devices: burn_shard_llm::Devices = "cpu:3".parse()?;
/// assert_eq!(devices.mesh()?.unwrap().members().len(), 3);
/// # Ok::<(), burn_shard_llm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Devices {
    /// The CPU, without a mesh.
    Plain,
    /// This many members on the CPU.
    Cpu(usize),
    /// One member on each of these CUDA devices, which may repeat.
    Cuda(Vec<usize>),
    /// One member on each of these wgpu adapters, which may repeat.
    Wgpu(Vec<usize>),
}

/// The dtype of the forward and backward passes. [`Finetune`](crate::Finetune) has an example.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Precision {
    /// That of the weights.
    F32,
    /// Weights are cast at each use. Sums, norms and rotary angles are still `f32`.
    Bf16,
}

/// The processes whose devices make up the mesh.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ranks {
    One,
    /// Every rank of an MPI job, with each weight sharded over all of them.
    Mpi,
    /// The same, with each weight sharded within a host and replicated between hosts.
    Hybrid,
}

impl Ranks {
    pub fn new(mpi: bool, hybrid: bool) -> Result<Self, Error> {
        match (mpi, hybrid) {
            (false, false) => Ok(Self::One),
            (true, false) => Ok(Self::Mpi),
            (true, true) => Ok(Self::Hybrid),
            (false, true) => Err(Setting::Hybrid.refuse(format!(
                "{} replicates weights between hosts, so it needs {}",
                Setting::Hybrid,
                Setting::Mpi
            ))),
        }
    }
}

/// The devices of a job, which can compute in its precision.
pub(crate) struct Hardware {
    pub mesh: Option<Mesh>,
    /// Without autodiff.
    pub device: Device,
    dtype: FloatDType,
}

impl Hardware {
    /// With several ranks, only rank 0 returns.
    pub fn new(devices: &Devices, ranks: Ranks, precision: Precision) -> Result<Self, Error> {
        let mesh = match ranks {
            Ranks::One => devices.mesh()?,
            Ranks::Mpi => Some(devices.mesh_over_mpi()?),
            Ranks::Hybrid => Some(devices.mesh_over_mpi()?.with_hybrid_sharding()?),
        };
        let dtype = match precision {
            Precision::F32 => FloatDType::F32,
            Precision::Bf16 => FloatDType::BF16,
        };
        let mut members = mesh.iter().flat_map(Mesh::members);
        if !members.all(|member| member.supports_dtype(dtype)) {
            let problem = format!("{devices} does not support {precision}");
            return Err(Setting::Precision.refuse(problem));
        }
        let device = mesh.as_ref().map_or_else(Device::flex, Mesh::device);
        Ok(Self {
            mesh,
            device,
            dtype,
        })
    }

    pub fn check_residency(
        &self,
        offload: Option<&Offload>,
        limit: Option<u64>,
    ) -> Result<(), Error> {
        if self.mesh.is_none() && (offload.is_some() || limit.is_some()) {
            use Setting::{Devices, MemoryLimit, Offload};
            return Err(Devices.refuse(format!(
                "{Offload} and {MemoryLimit} need a mesh: use {Devices} cpu:1 in place of plain"
            )));
        }
        Ok(())
    }

    /// Call it before any tensor is made. It makes the folder to offload to.
    pub fn set_residency(
        &self,
        offload: Option<&Offload>,
        limit: Option<u64>,
    ) -> Result<(), Error> {
        self.check_residency(offload, limit)?;
        let Some(mut mesh) = self.mesh.clone() else {
            return Ok(());
        };
        if offload == Some(&Offload::Host) && mesh.members()[0] == Device::flex() {
            log::warn!(
                "{} host saves no memory on the CPU: give it a folder",
                Setting::Offload
            );
        }
        if let Some(limit) = limit {
            mesh = mesh.with_memory_limit(limit)?;
        }
        if let Some(offload) = offload {
            mesh.with_offload(offload.clone())?;
        }
        Ok(())
    }

    pub fn members(&self) -> usize {
        self.mesh.as_ref().map_or(1, |mesh| mesh.members().len())
    }

    pub fn view<'a>(&self, model: &'a CausalLm) -> Result<View<'a, CausalLm>, Error> {
        Ok(model.weights_in_precision(self.dtype)?)
    }

    /// The mesh's ledger once all work is done. Without a mesh it only names the CPU's kernels.
    pub fn report(&self) -> Result<Report, Error> {
        if let Some(mesh) = &self.mesh {
            return Ok(mesh.report()?);
        }
        let mut report = Report::default();
        for (op, name) in [("matmul", "cpu"), ("attention", "blocked")] {
            report.kernels.insert(op.to_owned(), name.to_owned());
        }
        Ok(report)
    }
}

impl Devices {
    /// Makes the mesh, or `None` for [`Devices::Plain`].
    pub fn mesh(&self) -> Result<Option<Mesh>, Error> {
        match self {
            Self::Plain => Ok(None),
            _ => Ok(Some(Mesh::new(self.members()?)?)),
        }
    }

    /// The number of members in this process.
    pub(crate) fn count(&self) -> usize {
        match self {
            Self::Plain => 1,
            Self::Cpu(members) => *members,
            Self::Cuda(indices) | Self::Wgpu(indices) => indices.len(),
        }
    }

    fn members(&self) -> Result<Vec<Device>, Error> {
        let not_compiled_in = |kind| {
            Setting::Devices.refuse(format!(
                "{self} needs {kind}, which is not compiled in: build with `--features {kind}`"
            ))
        };
        match self {
            Self::Plain => Err(Setting::Devices.refuse(format!(
                "{} needs a mesh: use {} cpu:1 in place of plain",
                Setting::Mpi,
                Setting::Devices
            ))),
            // One too many is enough for the mesh to refuse.
            Self::Cpu(count) => Ok(vec![Device::flex(); (Mesh::MAX_MEMBERS + 1).min(*count)]),
            Self::Cuda(indices) => {
                let member =
                    |index: &usize| cuda_device(*index).ok_or_else(|| not_compiled_in("cuda"));
                indices.iter().map(member).collect()
            }
            Self::Wgpu(indices) => {
                let found = wgpu_devices().ok_or_else(|| not_compiled_in("wgpu"))?;
                let member = |index: &usize| {
                    found.get(*index).cloned().ok_or_else(|| {
                        let count = found.len();
                        let problem = format!("there is no wgpu device {index}: {count} found");
                        Setting::Devices.refuse(problem)
                    })
                };
                indices.iter().map(member).collect()
            }
        }
    }

    fn mesh_over_mpi(&self) -> Result<Mesh, Error> {
        cfg_select! {
            feature = "mpi" => {
                Ok(Mesh::mpi(self.members().map_err(Mesh::refuse_mpi)?)?)
            }
            _ => Err(Setting::Mpi.refuse(format!(
                "{} is not compiled in: build with `--features mpi`",
                Setting::Mpi
            ))),
        }
    }
}

/// The mesh finds out whether it exists, since listing the devices hangs if their driver does.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
fn cuda_device(index: usize) -> Option<Device> {
    cfg_select! {
        feature = "cuda" => Some(Device::cuda(index)),
        _ => None,
    }
}

fn wgpu_devices() -> Option<Vec<Device>> {
    cfg_select! {
        feature = "wgpu" => Some(Device::enumerate(burn::tensor::DeviceType::Wgpu).into_vec()),
        _ => None,
    }
}

impl FromStr for Devices {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let index = |text: &str| text.trim().parse().ok();
        let indices = |list: &str| list.split(',').map(index).collect::<Option<_>>();
        let lower = text.trim().to_lowercase();
        let devices = match lower.split_once(':') {
            Some(("cpu", members)) => members.parse().ok().filter(|n| *n > 0).map(Self::Cpu),
            Some(("cuda", list)) => indices(list).map(Self::Cuda),
            Some(("wgpu", list)) => indices(list).map(Self::Wgpu),
            Some(_) => None,
            None => match lower.as_str() {
                "plain" => Some(Self::Plain),
                "cpu" => Some(Self::Cpu(1)),
                "cuda" => Some(Self::Cuda(vec![0])),
                "wgpu" => Some(Self::Wgpu(vec![0])),
                _ => None,
            },
        };
        let problem = "names no devices: write cpu:N for N members (at least 1), cuda:0,1 or \
                       wgpu:0,0 for devices by index, or plain";
        devices.ok_or_else(|| Error::parse(text, problem))
    }
}

impl fmt::Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |indices: &[usize]| {
            let indices: Vec<_> = indices.iter().map(usize::to_string).collect();
            indices.join(",")
        };
        match self {
            Self::Plain => f.write_str("plain"),
            Self::Cpu(members) => write!(f, "cpu:{members}"),
            Self::Cuda(indices) => write!(f, "cuda:{}", list(indices)),
            Self::Wgpu(indices) => write!(f, "wgpu:{}", list(indices)),
        }
    }
}
