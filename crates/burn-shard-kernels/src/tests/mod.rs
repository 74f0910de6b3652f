//! What the tests of the kernels share.

mod flex;
mod kernels;
mod members;

use burn_backend::{DType, TensorData, tensor::FloatTensor};
use burn_ir::HandleKind;
use burn_shard_format::nf4;
use burn_std::future::block_on;

use crate::{Buffer, Kernel, Kernels, MemberBackend, descriptor::Samples, kernels::all_samples};

/// Less than a vector, odd, a multiple of every vector size, and several chunks with a rest.
const SHAPES: [[usize; 2]; 4] = [[1, 1], [7, 13], [32, 16], [263, 301]];

/// Makes a kernel's inputs on a device, with activations of one dtype.
pub(crate) struct Maker<B: Kernels> {
    device: B::Device,
    dtype: DType,
}

impl<B: Kernels> Maker<B> {
    pub fn new(device: &B::Device, dtype: DType) -> Self {
        let device = device.clone();
        Self { device, dtype }
    }

    /// Returns calls of every kernel, with sizes below a vector, odd, and over several blocks.
    pub fn calls(&self) -> Samples<Kernel, B> {
        all_samples(self)
    }

    /// Collects the calls for each of the usual shapes of a matrix.
    pub fn for_shapes<T, const N: usize>(&self, calls: impl Fn([usize; 2]) -> [T; N]) -> Vec<T> {
        SHAPES.into_iter().flat_map(calls).collect()
    }

    /// Returns activations between -1 and 1.
    pub fn wave(&self, shape: &[usize], phase: usize) -> FloatTensor<B> {
        let data = TensorData::new(wave(shape.iter().product(), phase), shape.to_vec());
        B::float_from_data(data.convert_dtype(self.dtype), &self.device)
    }

    /// Like [`Self::wave`], in column-major order.
    pub fn transposed(&self, [rows, columns]: [usize; 2], phase: usize) -> FloatTensor<B> {
        B::float_transpose(self.wave(&[columns, rows], phase))
    }

    /// Like [`Self::wave`], always in `f32`.
    pub fn wide(&self, shape: &[usize], phase: usize) -> FloatTensor<B> {
        self.exact(wave(shape.iter().product(), phase), shape)
    }

    /// Returns these values in `f32`.
    pub fn exact(&self, values: Vec<f32>, shape: &[usize]) -> FloatTensor<B> {
        B::float_from_data(TensorData::new(values, shape.to_vec()), &self.device)
    }

    /// Returns the words of a weight in four bits, joined from slices as in a gather.
    pub fn nf4(&self, weight: &[f32]) -> FloatTensor<B> {
        let slices = weight.chunks(4 * nf4::BLOCK).map(|slice| {
            let shape = nf4::packed_shape(slice.len());
            let data = TensorData::from_bytes_vec(nf4::quantize(slice), shape, DType::U32);
            B::int_from_data(data, &self.device)
        });
        B::words(B::int_cat(slices.collect(), 0))
    }
}

pub(crate) fn wave(len: usize, phase: usize) -> Vec<f32> {
    let at = |i: usize| (i as f32 * 0.37 + phase as f32 * 1.3).sin();
    (0..len).map(at).collect()
}

pub(crate) fn tensor<B: MemberBackend>(
    shape: [usize; 2],
    phase: usize,
    on: &B::Device,
) -> FloatTensor<B> {
    B::float_from_data(TensorData::new(wave(shape[0] * shape[1], phase), shape), on)
}

pub(crate) fn values<B: MemberBackend>(tensor: FloatTensor<B>) -> Vec<f32> {
    let data = block_on(B::float_into_data(tensor)).unwrap();
    data.iter().collect()
}

pub(crate) fn buffer<B: MemberBackend>(tensor: &FloatTensor<B>) -> Buffer {
    B::buffer(&HandleKind::Float(tensor.clone()))
}

#[track_caller]
pub(crate) fn assert_close(got: &[f32], want: &[f32], tolerance: f32) {
    assert_eq!(got.len(), want.len());
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        let limit = tolerance * want.abs().max(1.0);
        assert!((got - want).abs() <= limit, "[{index}]: {got} != {want}");
    }
}

/// Makes a test of each generic function for every backend of this build.
macro_rules! on_every_backend {
    ($($test:ident),+ $(,)?) => {
        on_every_backend!(flex, burn_flex::Flex, burn_flex::FlexDevice; $($test),+);
        #[cfg(feature = "wgpu")]
        on_every_backend!(wgpu, burn_cubecl::CubeBackend, cubecl::wgpu::WgpuDevice::default(); $($test),+);
        #[cfg(feature = "cuda")]
        on_every_backend!(cuda, burn_cubecl::CubeBackend, cubecl::cuda::CudaDevice::default(); $($test),+);
    };
    ($module:ident, $backend:ty, $device:expr; $($test:ident),+) => {
        mod $module {
            $(#[test]
            fn $test() {
                super::$test::<$backend>(&$device.into());
            })+
        }
    };
}
pub(crate) use on_every_backend;
