//! The fused operations, one in each folder, together with its backward pass.
//!
//! To add one, write its folder, declare its module, and list its types in `kernels!` below. The rule
//! table, the IR, the dispatch to each backend and the tests against the plain version all follow from that
//! list. To time it, and to check it on a GPU at a real size, add a call to `benches/calls.rs`.
//!
//! | File | Implements | Has |
//! |---|---|---|
//! | `mod.rs` | [`Descriptor`](crate::descriptor::Descriptor) | The options, the outputs' shapes, the sharding rule, the plain version and test inputs |
//! | `cpu.rs` | [`OnCpu`](crate::cpu::OnCpu) | The version for Flex |
//! | `cube.rs` | `OnCube` | The version in CubeCL |
//!
//! An empty `impl` of either of the last two runs the plain version. A fused optimizer is a kernel whose
//! rule is [`Update`](crate::Rule::Update), and which has a `rounding_probe`.

mod adamw;
mod add_noise;
mod add_product;
pub(crate) mod attention;
mod cross_entropy;
mod nf4_product;
mod norm;
mod perturb;
mod registry;
mod rotary;
mod sum_squares;
mod swiglu;

registry::kernels! {
    adamw: AdamW;
    sum_squares: SumSquares;
    perturb: Perturb;
    add_noise: AddNoise;
    norm: RowNorm, RowNormBackward;
    rotary: Rotary;
    add_product: AddProduct;
    nf4_product: Nf4Expansion, Nf4Product;
    swiglu: SwiGlu, SwiGluBackward;
    attention: FusedAttention, FusedAttentionBackward;
    cross_entropy: CrossEntropy, CrossEntropyBackward;
}
