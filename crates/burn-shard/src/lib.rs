//! Sharded (ZeRO-3 style) training for [Burn](https://burn.dev).
//!
//! A [`Mesh`] makes several devices act as one Burn device. Weights, gradients and optimizer state
//! are stored in slices across its members, and a program means what it means on one device.
//! The rest of the crate also works on a plain device:
//!
//! - [`Optimizer`] updates a module, with one global clip and with [groups](GroupConfig) of parameters.
//! - [`NamedParams`] reads, edits, freezes, resizes and moves parameters by name, and holds frozen
//!   ones in a smaller [`Storage`].
//! - [`WeightFiles`] loads pretrained weights straight into shards.
//! - [`Checkpoints`] saves and resumes any number of modules and optimizers.
//! - [`Ema`] averages weights over the steps, and [`Perturbation`] moves them for a pass.
//!
//! ```
//! use burn::{nn::LinearConfig, prelude::*, tensor::Distribution};
//! use burn_shard::{AdamWConfig, Gradients, Mesh};
//!
//! # fn main() -> Result<(), burn_shard::Error> {
//! let mesh = Mesh::cpu(3)?;
//! let device = mesh.device().autodiff();
//! let mut model = mesh.shard(LinearConfig::new(64, 10).init(&device))?;
//! let mut optimizer = AdamWConfig::new().init().with_clip(1.0);
//!
//! for _ in 0..3 {
//!     let batch = mesh.split(Tensor::<2>::random([8, 64], Distribution::Default, &device));
//!     let loss = model.forward(batch).square().mean();
//!     let grads = Gradients::of(&model, loss.backward());
//!     model = optimizer.step(1e-3, model, grads)?;
//! }
//! assert!(mesh.report()?.fallbacks.is_empty());
//! # Ok(())
//! # }
//! ```

mod autodiff;
mod batch;
mod bridge;
mod checkpoint;
mod compat;
mod ema;
mod error;
mod footprint;
mod mesh;
mod mismatches;
#[cfg(feature = "mpi")]
mod mpi;
mod named;
pub mod ops;
mod optim;
mod params;
mod perturb;
mod tensor;
mod transfer;
mod weights;

pub use batch::Batch;
pub use burn_shard_backend::{
    MemberReport, MemoryByRole, Offload, OpTime, Partition, Placement, Profile, Report,
};
pub use burn_shard_format::{Consolidation, Precision};
pub use checkpoint::{Checkpoint, Checkpoints, Export, FrozenSet, Saving, Snapshot};
pub use ema::Ema;
pub use error::{Error, Rejected, SharedIoError};
pub use footprint::Footprint;
pub use mesh::Mesh;
pub use mismatches::Mismatches;
pub use named::NamedParams;
pub use optim::{AdamWConfig, Gradients, GroupConfig, Optimizer};
pub use params::{Fill, ParamData, ParamInfo, ParamTable, Part, Policy, Storage, View};
pub use perturb::{FreeLb, Mezo, MezoStep, Perturbation, Perturbed};
pub use transfer::{download, upload};
pub use weights::{PyTorchExport, WeightFiles};
