//! Several tensors in one buffer, as a collective takes and gives them.

use burn_backend::{DType, Shape};
use burn_cubecl::{CubeBackend, CubeDevice, tensor::CubeTensor};
use burn_ir::HandleKind;
use cubecl::std::tensor::copy_into;

use crate::cube::launch::element;

/// A kernel's buffer must start where its widest vector may.
const ALIGNMENT: usize = 256;

/// Memory on the current stream, which is not written yet.
pub(super) fn buffer(device: &CubeDevice, bytes: usize) -> CubeTensor {
    let client = device.client();
    let handle = client.empty(bytes);
    CubeTensor::new_contiguous(
        client,
        device.clone(),
        Shape::new([bytes]),
        handle,
        DType::U8,
    )
}

/// Places for tensors, one after another.
#[derive(Clone, Default)]
pub(super) struct Row {
    end: usize,
}

impl Row {
    pub fn add(&mut self, shape: Shape, dtype: DType) -> Place {
        let start = self.end;
        let place = Place {
            start,
            shape,
            dtype,
        };
        self.end += place.bytes().next_multiple_of(ALIGNMENT);
        place
    }

    /// The size of a buffer for them, which is never empty.
    pub fn bytes(&self) -> usize {
        self.end.max(ALIGNMENT)
    }
}

/// Where a dense tensor lies in a buffer.
#[derive(Clone)]
pub(super) struct Place {
    pub start: usize,
    shape: Shape,
    dtype: DType,
}

impl Place {
    pub fn bytes(&self) -> usize {
        self.shape.num_elements() * self.dtype.size()
    }

    /// The same in a row that starts so many bytes into its buffer.
    pub fn after(mut self, bytes: usize) -> Self {
        self.start += bytes;
        self
    }

    pub fn view(&self, buffer: &CubeTensor) -> CubeTensor {
        let end = self.start + self.bytes();
        let handle = buffer.handle.clone().offset_start(self.start as u64);
        CubeTensor::new_contiguous(
            buffer.client.clone(),
            buffer.device.clone(),
            self.shape.clone(),
            handle.offset_end(buffer.handle.size_in_used() - end as u64),
            self.dtype,
        )
    }

    /// The view, as a tensor of its dtype's kind.
    pub fn copy_in(&self, buffer: &CubeTensor) -> HandleKind<CubeBackend> {
        match self.dtype {
            DType::Bool(_) => HandleKind::Bool(self.view(buffer)),
            dtype if dtype.is_float() => HandleKind::Float(self.view(buffer)),
            _ => HandleKind::Int(self.view(buffer)),
        }
    }

    /// Copies a tensor into a buffer of its device.
    pub fn write(&self, buffer: &CubeTensor, tensor: &CubeTensor) {
        let (source, place) = (tensor.clone().binding(), self.view(buffer).binding());
        copy_into(&buffer.client, source, place, element(tensor));
    }
}
