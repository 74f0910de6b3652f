use burn_backend::DType;
use burn_shard_kernels::MemberBackend;
use serde::{Deserialize, Serialize};

use crate::error::{Cause, Error};

/// What a process tells the others about itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub(super) name: String,
    build: u64,
    pub(super) members: usize,
    /// The properties of its devices on which plans depend, in words, or why it has no devices.
    devices: Result<String, String>,
}

impl Greeting {
    /// Makes one of a machine's name, a number that identifies the build, and its devices or why it has none.
    pub fn new<B: MemberBackend>(
        name: String,
        build: u64,
        members: Result<&[B::Device], String>,
    ) -> Self {
        Self {
            name,
            build,
            members: members.as_ref().map_or(0, |members| members.len()),
            devices: members.map(describe::<B>),
        }
    }

    /// Fails unless its host can share a mesh with rank 0.
    pub(super) fn check(&self, first: &Self, host: String) -> Result<(), Error> {
        if self.build != first.build {
            return Err(Error::OtherBuild { host });
        }
        match (self.devices.clone(), first.devices.clone()) {
            (Err(message), _) => Err(Error::Device(Cause::Host { host, message })),
            (Ok(devices), Ok(on_rank_0)) if devices != on_rank_0 => Err(Error::OtherDevices {
                host,
                devices,
                on_rank_0,
            }),
            _ => Ok(()),
        }
    }
}

fn describe<B: MemberBackend>(devices: &[B::Device]) -> String {
    let mut words = format!("`{}` devices", B::name(&devices[0]));
    for dtype in [DType::BF16, DType::F16] {
        let has = |test: fn(&B::Device, DType) -> bool| devices.iter().all(|d| test(d, dtype));
        if !has(B::supports_dtype) {
            words += &format!(", without {}", dtype.name());
        } else if has(B::has_wide_matmul) {
            words += &format!(", with cuBLAS in {}", dtype.name());
        }
    }
    words
}
