//! A tensor apart from its memory, so that the memory can leave the device and come back.

use std::{ops::Range, sync::Arc};

use burn_backend::{Bytes, DType, Shape, TensorData, TensorMetadata};
use burn_flex::{FlexTensor, Layout};
use burn_ir::{BackendIr, HandleKind};

/// Where a tensor's elements lie in an allocation. The order of a backend's sums can depend on that.
#[derive(Clone, Debug)]
pub struct Strided {
    /// The tensor's shape.
    pub shape: Shape,
    /// The tensor's dtype.
    pub dtype: DType,
    /// In elements.
    pub(crate) strides: Vec<isize>,
    /// In bytes, from the first element to the end of what the tensor may read.
    pub(crate) window: Range<usize>,
}

impl Strided {
    /// Row-major elements that fill an allocation.
    pub fn dense(shape: Shape, dtype: DType) -> Self {
        Self {
            strides: Layout::contiguous(shape.clone()).strides().to_vec(),
            window: 0..shape.num_elements() * dtype.size(),
            shape,
            dtype,
        }
    }

    /// Whether an allocation of this size is exactly the elements, in row-major order.
    pub fn fills(&self, bytes: usize) -> bool {
        let has_every_byte = self.shape.num_elements() * self.dtype.size() == bytes;
        has_every_byte && self.window.start == 0 && self.layout().is_contiguous()
    }

    /// Whether it is row-major only once its last two dimensions are swapped.
    pub fn is_transposed(&self) -> bool {
        let layout = self.layout();
        let rank = self.shape.num_dims();
        rank >= 2 && !layout.is_contiguous() && layout.transpose(rank - 2, rank - 1).is_contiguous()
    }

    /// The elements in row-major order, from the bytes of the allocation.
    pub fn read(&self, bytes: Arc<Bytes>) -> TensorData {
        // Flex cannot copy every backend's booleans.
        let dtype = match (self.dtype, self.dtype.size()) {
            (DType::Bool(_), 1) => DType::U8,
            (DType::Bool(_), _) => DType::U32,
            (dtype, _) => dtype,
        };
        let data = FlexTensor::from_arc(bytes, self.layout(), dtype).into_data();
        TensorData::from_bytes(data.into_bytes(), self.shape.clone(), self.dtype)
    }

    pub(crate) fn layout(&self) -> Layout {
        let first = self.window.start / self.dtype.size();
        Layout::new(self.shape.clone(), self.strides.clone(), first)
    }
}

/// Gives a tensor the kind of its dtype, on a backend with one type for all three.
pub(crate) fn as_handle<B, T: TensorMetadata>(tensor: T) -> HandleKind<B>
where
    B: BackendIr<FloatTensorPrimitive = T, IntTensorPrimitive = T, BoolTensorPrimitive = T>,
{
    match tensor.dtype() {
        DType::Bool(_) => HandleKind::Bool(tensor),
        dtype if dtype.is_float() => HandleKind::Float(tensor),
        _ => HandleKind::Int(tensor),
    }
}
