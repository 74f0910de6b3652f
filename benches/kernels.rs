//! Each CPU kernel beside its version in plain tensor operations.

mod calls;

use burn::backend::{DType, Flex, FlexDevice, tensor::FloatTensor};
use burn_shard_kernels::{Kernel, KernelKind, Kernels, reference};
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

fn bench(bencher: Bencher<'_, '_>, kind: KernelKind, run: fn(&Kernel, Tensors) -> Tensors) {
    bencher
        .with_inputs(|| calls::call::<Flex>(kind, SMOLLM2, DType::F32, &FlexDevice))
        .input_counter(|(_, inputs)| BytesCount::new(calls::bytes(inputs)))
        .bench_local_values(|(kernel, inputs)| run(&kernel, inputs));
}

#[divan::bench(args = KernelKind::ALL, sample_count = 9, sample_size = 1)]
fn fused(bencher: Bencher<'_, '_>, kind: KernelKind) {
    bench(bencher, kind, Flex::run_kernel);
}

#[divan::bench(args = KernelKind::ALL, sample_count = 9, sample_size = 1)]
fn plain(bencher: Bencher<'_, '_>, kind: KernelKind) {
    bench(bencher, kind, reference::run::<Flex>);
}

fn main() {
    divan::main();
}
