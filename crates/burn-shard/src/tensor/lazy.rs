//! A tensor on the CPU whose elements are computed when an op first reads them. Burn's own calls on a
//! module, such as `valid` and `apply_lora`, pass its weights on without reading them.

use std::{mem::MaybeUninit, ptr, sync::OnceLock};

use burn::{
    backend::{Dispatch, ops::FloatTensorOps},
    tensor::{Bytes, DType, Device, TensorData},
};
use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty};

use super::AnyTensor;

impl AnyTensor {
    /// Makes a tensor of `f32` on Flex. `compute` must return one of this shape.
    #[expect(unsafe_code, reason = "only a controller makes `Bytes` lazy")]
    pub fn lazy_on_flex(
        shape: &[usize],
        compute: impl Fn() -> Self + Send + Sync + 'static,
    ) -> Self {
        let len = shape.iter().product::<usize>() * size_of::<f32>();
        let controller = Box::new(LazyFloats {
            len,
            compute: Box::new(compute),
            bytes: OnceLock::new(),
        });
        // SAFETY: the controller has `len` initialised bytes, and is `Send` and `Sync`.
        let bytes = unsafe { Bytes::from_controller(controller, len) };
        let data = TensorData::from_bytes(bytes, shape.to_vec(), DType::F32);
        Self(Dispatch::float_from_data(
            data,
            Device::flex().as_dispatch(),
        ))
    }
}

struct LazyFloats {
    len: usize,
    compute: Box<dyn Fn() -> AnyTensor + Send + Sync>,
    bytes: OnceLock<Bytes>,
}

impl LazyFloats {
    fn bytes(&self) -> &Bytes {
        if let Some(bytes) = self.bytes.get() {
            return bytes;
        }
        // Outside the lock, since rayon may meanwhile give this thread a task that reads the same tensor.
        let data = (self.compute)().download().expect("the CPU can be read");
        let bytes = data.into_bytes();
        assert!(bytes.len() == self.len && bytes.align() >= align_of::<f32>());
        self.bytes.get_or_init(|| bytes)
    }
}

#[expect(
    unsafe_code,
    reason = "a controller hands out its bytes as `MaybeUninit`"
)]
impl AllocationController for LazyFloats {
    fn alloc_align(&self) -> usize {
        align_of::<f32>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Other
    }

    fn capacity(&self) -> usize {
        self.len
    }

    fn memory(&self, policy: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        if !policy.copy_allowed() && self.bytes.get().is_none() {
            return Err(AccessError::WouldCopy);
        }
        // SAFETY: `MaybeUninit<u8>` has the layout of `u8`.
        Ok(unsafe { &*(ptr::from_ref::<[u8]>(self.bytes()) as *const [MaybeUninit<u8>]) })
    }

    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        self.bytes();
        let bytes = self.bytes.get_mut().expect("they were just computed");
        // SAFETY: as above, and the caller promises to leave every byte initialised.
        Ok(unsafe { &mut *(ptr::from_mut::<[u8]>(bytes) as *mut [MaybeUninit<u8>]) })
    }
}
