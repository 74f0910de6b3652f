//! Several tensors in one buffer, as a collective takes and gives them.

use burn_backend::{DType, Shape};
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use cubecl::std::tensor::copy_into;

use crate::cube::launch::element;

/// A kernel's buffer must start where its widest vector may.
const ALIGNMENT: usize = 256;

/// Allocates uninitialised memory on the current stream.
pub(super) fn buffer(device: &CubeDevice, bytes: usize) -> CubeTensor {
    let client = device.client();
    let handle = client.empty(bytes);
    let shape = Shape::new([bytes]);
    CubeTensor::new_contiguous(client, device.clone(), shape, handle, DType::U8)
}

/// Hands out the aligned segments of a buffer, one after another.
#[derive(Clone, Default)]
pub(super) struct Packer {
    end: usize,
}

impl Packer {
    pub fn add(&mut self, shape: Shape, dtype: DType) -> Segment {
        let start = self.end;
        let segment = Segment {
            start,
            shape,
            dtype,
        };
        self.end += segment.bytes().next_multiple_of(ALIGNMENT);
        segment
    }

    /// Returns the size of a buffer that holds the segments. It is never zero.
    pub fn bytes(&self) -> usize {
        self.end.max(ALIGNMENT)
    }
}

/// Where a dense tensor lies in a buffer.
#[derive(Clone)]
pub(super) struct Segment {
    pub start: usize,
    shape: Shape,
    dtype: DType,
}

impl Segment {
    pub fn bytes(&self) -> usize {
        self.shape.num_elements() * self.dtype.size()
    }

    /// Moves the segment `bytes` further into its buffer.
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

    /// Copies a tensor into a buffer of its device.
    pub fn write(&self, buffer: &CubeTensor, tensor: &CubeTensor) {
        let source = tensor.clone().binding();
        let target = self.view(buffer).binding();
        copy_into(&buffer.client, source, target, element(tensor));
    }
}
