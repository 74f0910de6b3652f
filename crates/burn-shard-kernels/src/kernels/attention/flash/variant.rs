//! What selects the code of the kernels. Each choice is [checked](super::check) before its first use.

use std::fmt;

use burn_backend::{DType, TensorMetadata, cubecl::dtype_to_storage_type};
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use cubecl::{features::MmaConfig, prelude::AddressType};

use super::{
    check::check,
    tiles::{Cores, PACKET},
};
use crate::{
    FusedAttention, FusedAttentionBackward,
    cube::cuda::guard::{self, FastPath},
};

/// The options with which the kernels of both passes are compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub dtype: DType,
    /// The padded width of a head.
    pub width: usize,
    pub address: AddressType,
    pub is_causal: bool,
    pub has_softcap: bool,
    pub has_mask: bool,
    pub has_bias: bool,
    pub wants_bias: bool,
    pub has_dropout: bool,
}

impl Variant {
    /// Returns that of a language model, if the device has the kernels. Tensor cores would round `f32`,
    /// so there is none for it.
    pub(super) fn causal(device: &CubeDevice, dtype: DType, width: usize) -> Option<Self> {
        let (CubeDevice::Cuda(_), DType::BF16 | DType::F16) = (device, dtype) else {
            return None;
        };
        let instruction = MmaConfig {
            a_type: dtype_to_storage_type(dtype),
            b_type: dtype_to_storage_type(dtype),
            cd_type: dtype_to_storage_type(DType::F32),
            m: 16,
            n: 8,
            k: 16,
        };
        let has_cores = device.client().features().matmul.mma.contains(&instruction);
        has_cores.then_some(Self {
            dtype,
            width: Cores::of(device).padded(width)?,
            address: AddressType::U32,
            is_causal: true,
            has_softcap: false,
            has_mask: false,
            has_bias: false,
            wants_bias: false,
            has_dropout: false,
        })
    }

    pub(super) fn of(backward: &FusedAttentionBackward, inputs: &[CubeTensor]) -> Option<Self> {
        let call = backward.forward;
        let q = &inputs[0];
        let causal = Self::causal(&q.device, q.dtype, q.shape()[3])?;
        Some(Self {
            address: address_type(inputs, backward.wants_bias),
            is_causal: call.is_causal,
            has_softcap: call.softcap.is_some(),
            has_mask: call.masked_score.is_some(),
            has_bias: call.has_bias,
            wants_bias: backward.wants_bias,
            has_dropout: call.dropout.is_some(),
            ..causal
        })
    }

    /// Any backward pass can vouch for a forward pass. This takes the one that gives every gradient.
    pub(super) fn of_forward(call: &FusedAttention, inputs: &[CubeTensor]) -> Option<Self> {
        let wants_bias = call.has_bias;
        Self::of(&(*call).into(), inputs).map(|variant| Self {
            wants_bias,
            ..variant
        })
    }

    pub(super) fn passes(self, device: &CubeDevice) -> bool {
        guard::passes(device, FastPath::Flash(self), || check(device, self))
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dtype = self.dtype.name();
        write!(
            f,
            "flash attention in {dtype} with heads of up to {}",
            self.width
        )?;
        let options = [
            (!self.is_causal, "not causal"),
            (self.has_softcap, "a soft cap"),
            (self.has_mask, "a mask"),
            (self.has_bias, "a bias"),
            (self.wants_bias, "its gradient"),
            (self.has_dropout, "dropout"),
            (self.address != AddressType::U32, "64-bit addresses"),
        ];
        let names = options
            .into_iter()
            .filter_map(|(is_set, name)| is_set.then_some(name));
        match Vec::from_iter(names).as_slice() {
            [] => Ok(()),
            names => write!(f, " ({})", names.join(", ")),
        }
    }
}

/// Returns the narrowest type that can index what either pass makes of its inputs.
pub(super) fn address_type(inputs: &[CubeTensor], wants_bias: bool) -> AddressType {
    let lines = |x: &CubeTensor| x.shape()[..3].iter().product::<usize>();
    let in_packets = |x: &CubeTensor| lines(x) * x.shape()[3].next_multiple_of(PACKET);
    // A table stays broadcast in all dimensions but that of the keys.
    let as_table = |x: &CubeTensor| -> usize {
        let held = (0..x.rank()).filter(|dim| *dim == 3 || x.meta.strides()[*dim] != 0);
        held.map(|dim| x.shape()[dim]).product()
    };
    let dscores = wants_bias.then(|| lines(&inputs[0]) * inputs[1].shape()[1]);
    let (qkv, rest) = inputs.split_at(3);
    let lens = qkv.iter().map(in_packets).chain(rest.iter().map(as_table));
    let made = lens.chain(dscores).map(AddressType::from_len);
    let given = inputs.iter().map(CubeTensor::required_address_type);
    made.chain(given).fold(AddressType::U32, AddressType::max)
}
