//! The conformance cases on three members, under a sample of placements.

#[cfg(feature = "fusion")]
mod fusion {
    use burn::tensor::Device;

    use crate::conformance::{self, harness::*};

    fn check(cases: &[Case]) {
        sweep(cases, &[Device::flex()], None, Sweep::Sample);
    }

    conformance::test_families!(check);
}

#[cfg(feature = "wgpu")]
mod wgpu {
    use burn::tensor::Device;

    use crate::conformance::{self, harness::*};

    fn check(cases: &[Case]) {
        sweep(
            cases,
            &[Device::wgpu(Default::default())],
            None,
            Sweep::Sample,
        );
    }

    conformance::test_families!(check);
}

#[cfg(feature = "cuda")]
mod cuda {
    use burn::tensor::{Device, DeviceType};

    use crate::conformance::{self, harness::*};

    fn check(cases: &[Case]) {
        let gpus = Device::enumerate(DeviceType::Cuda).into_vec();
        // A plain CUDA device multiplies matrices in TF32, where a mesh agrees with the CPU.
        sweep(cases, &gpus, Some(Device::flex()), Sweep::Sample);
    }

    conformance::test_families!(
        #[ignore = "slow on the simulator, which compiles each kernel with g++"]
        check
    );

    #[test]
    fn five_cases() {
        for name in ["rms_norm", "masks", "along a dimension", "cat", "linear"] {
            let case = conformance::cases().find(|case| case.name == name);
            check(std::slice::from_ref(case.unwrap()));
        }
    }
}
