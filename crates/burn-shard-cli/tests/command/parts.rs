//! A checkpoint with parts, from the shell.

use crate::support::*;

const CHECKPOINT: &str = "@../checkpoints/v2";

#[test]
fn every_part_is_listed_and_verified_and_one_is_consolidated() {
    let scratch = Scratch::new();
    let (listed, _) = scratch.run(&format!("inspect {CHECKPOINT}"));
    assert!(listed.contains("actor/hidden.weight") && listed.contains("critic/output.bias"));
    let files = std::fs::read_dir(case("../checkpoints/v2/step-2"))
        .unwrap()
        .count()
        - 1;
    assert!(
        scratch
            .run(&format!("verify {CHECKPOINT}"))
            .0
            .contains(&format!("in {files} files"))
    );

    scratch.refuses(
        &format!("consolidate {CHECKPOINT} out"),
        "choose one of `actor`, `critic`",
    );
    scratch.refuses(
        &format!("consolidate {CHECKPOINT} out --part second"),
        "`second` holds no module",
    );
    scratch.run(&format!("consolidate {CHECKPOINT} out --part critic"));
    let names = [
        "hidden.bias",
        "hidden.weight",
        "output.bias",
        "output.weight",
    ];
    assert!(tensors(scratch.path("out")).keys().eq(names));
}
