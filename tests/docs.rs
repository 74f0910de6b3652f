//! Runs the Rust code of the README and the manual as documentation tests.

#[cfg(doctest)]
mod pages {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/guide.md")]
    struct Guide;
    #[doc = include_str!("../docs/optimizers.md")]
    struct Optimizers;
    #[doc = include_str!("../docs/weights.md")]
    struct Weights;
    #[doc = include_str!("../docs/profiling.md")]
    struct Profiling;
    #[doc = include_str!("../docs/sharding.md")]
    struct Sharding;
    #[doc = include_str!("../docs/mixed-precision.md")]
    struct MixedPrecision;
    #[doc = include_str!("../docs/lora.md")]
    struct Lora;
    #[doc = include_str!("../docs/fused-ops.md")]
    struct FusedOps;
    #[doc = include_str!("../docs/large-models.md")]
    struct LargeModels;
    #[doc = include_str!("../docs/editing.md")]
    struct Editing;
    #[doc = include_str!("../docs/perturbation.md")]
    struct Perturbation;
    #[doc = include_str!("../docs/checkpoints.md")]
    struct Checkpoints;
}
