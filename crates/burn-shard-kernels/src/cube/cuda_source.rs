//! Compiles kernels to CUDA C++, which takes no GPU. They are defined by launching them on wgpu.

use std::{cell::RefCell, collections::BTreeMap, env, fs, path::Path};

use burn_backend::{
    DType, FloatDType,
    ops::{FloatTensorOps, IntTensorOps},
};
use burn_cubecl::CubeBackend;
use cubecl::{Compiler, CubeKernel};
use cubecl_cpp::{shared::CppCompiler, target::Cuda};

use crate::{Kernels, Mask, MemberBackend, tests::Maker};

thread_local! {
    /// Each kernel's source by its name, on the thread that asks for them.
    static SOURCES: RefCell<Option<BTreeMap<&'static str, String>>> = const { RefCell::new(None) };
}

pub(crate) fn record(name: &'static str, kernel: impl CubeKernel) {
    SOURCES.with_borrow_mut(|sources| {
        if let Some(sources) = sources {
            let compiled =
                CppCompiler::<Cuda>::default().compile(kernel.define(), &Default::default());
            let source = compiled.unwrap_or_else(|error| panic!("{name}: {error}"));
            sources.insert(name, source.to_string());
        }
    });
}

/// With `CUDA_SOURCES` set to a folder, it also writes the sources there, for a CUDA compiler.
#[test]
fn every_kernel_compiles_to_cuda() {
    let kernels = count_kernels(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let device = cubecl::wgpu::WgpuDevice::default().into();

    for (dtype, spelling) in [(DType::F32, "float"), (DType::F16, "__half")] {
        SOURCES.set(Some(BTreeMap::new()));
        for (kernel, inputs) in Maker::<CubeBackend>::new(&device, dtype).calls() {
            let shard = CubeBackend::float_cast(inputs[0].clone(), FloatDType::from(dtype));
            CubeBackend::sum_shards(vec![shard; 3]);
            CubeBackend::run_kernel(&kernel, inputs);
        }
        let mask = Mask {
            key: 1,
            chance: 0.5,
            run: 8,
            stride: 8,
            start: 0,
        };
        CubeBackend::draw_mask(&mask, [8].into(), dtype, &device);
        let grad = CubeBackend::float_zeros([1, 1, 8].into(), &device, dtype.into());
        let ids = CubeBackend::int_zeros([1, 1].into(), &device, DType::I32.into());
        CubeBackend::embedding_gradient(3, grad, ids);
        let sources = SOURCES.take().unwrap();
        assert_eq!(sources.len(), kernels, "{:?}", sources.keys());
        assert!(sources["swiglu_kernel"].contains(spelling));
        for (name, source) in sources {
            assert!(source.contains("__global__"), "{name}");
            if let Some(folder) = env::var_os("CUDA_SOURCES") {
                fs::write(
                    Path::new(&folder).join(format!("{name}_{dtype:?}.cu")),
                    source,
                )
                .unwrap();
            }
        }
    }
}

/// Counts the kernels in a file or a folder that `launch!` can record.
fn count_kernels(path: &Path) -> usize {
    if let Ok(entries) = fs::read_dir(path) {
        return entries
            .map(|entry| count_kernels(&entry.unwrap().path()))
            .sum();
    }
    let is_kernel = |line: &&str| line.starts_with("#[cube(launch, create_dummy_kernel");
    fs::read_to_string(path)
        .unwrap()
        .lines()
        .filter(is_kernel)
        .count()
}
