//! Each CPU kernel beside its version in plain tensor operations.

mod calls;

use burn::backend::{DType, Flex, FlexDevice, tensor::FloatTensor};
use burn_shard_kernels::{Kernel, Kernels, reference};
use divan::{Bencher, counter::BytesCount};

#[global_allocator]
static ALLOCATOR: burn_shard_cli::TensorHeap = burn_shard_cli::TensorHeap::new();

const SMOLLM2: calls::Sizes = calls::Sizes {
    rows: 4,
    tokens: 128,
    width: 576,
    inner_width: 1536,
    heads: 9,
    kv_heads: 3,
    classes: 49152,
};

type Tensors = Vec<FloatTensor<Flex>>;

fn names() -> Vec<&'static str> {
    calls::kernels(SMOLLM2).iter().map(Kernel::name).collect()
}

fn bench(bencher: Bencher<'_, '_>, name: &str, run: fn(&Kernel, Tensors) -> Tensors) {
    let mut kernels = calls::kernels(SMOLLM2).into_iter();
    let kernel = kernels
        .find(|own| own.name() == name)
        .expect("it is listed");
    bencher
        .with_inputs(|| calls::inputs::<Flex>(kernel, SMOLLM2, DType::F32, &FlexDevice))
        .input_counter(|inputs| BytesCount::new(calls::bytes(inputs)))
        .bench_local_values(|inputs| run(&kernel, inputs));
}

#[divan::bench(args = names(), sample_count = 9, sample_size = 1)]
fn fused(bencher: Bencher<'_, '_>, name: &str) {
    bench(bencher, name, Flex::run_kernel);
}

#[divan::bench(args = names(), sample_count = 9, sample_size = 1)]
fn plain(bencher: Bencher<'_, '_>, name: &str) {
    bench(bencher, name, reference::run::<Flex>);
}

fn main() {
    divan::main();
}
