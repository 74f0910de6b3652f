//! Runs the Rust code of the README and the manual as documentation tests.

#[cfg(doctest)]
mod pages {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/sharding.md")]
    struct Sharding;
    #[doc = include_str!("../docs/large-models.md")]
    struct LargeModels;
    #[doc = include_str!("../docs/editing.md")]
    struct Editing;
    #[doc = include_str!("../docs/perturbation.md")]
    struct Perturbation;
    #[doc = include_str!("../docs/checkpoints.md")]
    struct Checkpoints;
}
