//! A mesh's members as the devices of one backend.

use burn::{
    backend::{DispatchDevice, FlexDevice},
    tensor::Device,
};

pub(super) enum Inner {
    Flex(Vec<FlexDevice>),
    #[cfg(feature = "cube")]
    Cube(Vec<burn_cubecl::CubeDevice>),
}

impl Inner {
    /// Opens each GPU, to find one that cannot be used.
    pub fn of(members: &[Device]) -> Result<Self, String> {
        let flex = |device: &Device| match device.as_dispatch() {
            DispatchDevice::Flex(device) => Some(*device),
            _ => None,
        };
        if let Some(devices) = members.iter().map(flex).collect() {
            return Ok(Self::Flex(devices));
        }
        #[cfg(feature = "cube")]
        {
            let cube = |device: &Device| match device.as_dispatch() {
                DispatchDevice::Cube(device) => Some(device.clone()),
                _ => None,
            };
            if let Some(devices) = members.iter().map(cube).collect::<Option<Vec<_>>>() {
                for (index, device) in devices.iter().enumerate() {
                    if !devices[..index].contains(device) {
                        burn_shard_kernels::open_gpu(device)
                            .map_err(|problem| format!("member {index} {problem}"))?;
                    }
                }
                return Ok(Self::Cube(devices));
            }
        }
        Err(format!(
            "the members must all be Flex devices, or all GPUs with burn-shard's `cuda` or `wgpu` \
             feature on, but they are {members:?}"
        ))
    }
}
