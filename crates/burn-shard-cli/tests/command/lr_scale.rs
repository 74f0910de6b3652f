//! `--lr-scale`. A first step moves each weight in proportion to its rate, whatever the others' are.

use crate::support::*;

const RUN: &str =
    "finetune --model @llama --data @tokens.jsonl --devices cpu:3 --steps 1 --schedule constant";

#[test]
fn each_weight_moves_as_in_a_run_at_its_own_rate() {
    for method in [
        "--weight-decay 0.1",
        "--perturb sam --micro-batch 3",
        "--perturb mezo",
    ] {
        let scratch = Scratch::new();
        let scales = "--lr-scale mlp=4 --lr-scale q_proj=0";
        scratch.run(&format!("{RUN} {method} --lr 0.001 {scales} --out scaled"));
        scratch.run(&format!("{RUN} {method} --lr 0.001 --out usual"));
        scratch.run(&format!("{RUN} {method} --lr 0.004 --out fast"));
        let (usual, fast) = (scratch.weights("usual"), scratch.weights("fast"));
        let start = tensors(case("llama"));
        for (name, weight) in scratch.weights("scaled") {
            let want = match &name {
                name if name.contains("mlp") => &fast,
                name if name.contains("q_proj") => &start,
                _ => &usual,
            };
            assert_eq!(weight, want[&name], "{method}: {name}");
            assert_ne!(usual[&name], fast[&name]);
        }
    }
}

#[test]
fn a_scale_that_is_unclear_or_would_do_nothing_is_refused() {
    let scratch = Scratch::new();
    for (flags, cause) in [
        ("mlp", "`mlp` is not REGEX=FACTOR"),
        ("=2", "is not REGEX=FACTOR"),
        ("mlp=0,5", "is not REGEX=FACTOR"),
        ("mlp=-1", "scale cannot be -1"),
        ("mlp=inf", "scale cannot be inf"),
        ("(=2", "regex"),
        ("mpl=2", "--lr-scale: no parameter matches `mpl`"),
        (
            "mlp=2 --lr-scale layers.0=3",
            "groups 1 and 2 both claim it",
        ),
        ("norm=2 --lora-rank 2", "--lr-scale norm=2 does nothing"),
    ] {
        scratch.refuses(&format!("{RUN} --out out --lr-scale {flags}"), cause);
    }
    assert!(!scratch.path("out").exists());
}

#[test]
fn a_resume_may_change_it_and_says_so() {
    let scratch = Scratch::new();
    scratch.write("run.toml", "lr-scale = ['lora\\.a = 16', 'lora\\.b=0.5']");
    scratch.run(&format!("{RUN} --out out --resume --lora-rank 2"));
    let (_, said) = scratch.run(&format!(
        "{RUN} --out out --resume --lora-rank 2 --steps 2 --config run.toml"
    ));
    assert!(said.contains("--lr-scale was none, and is now"), "{said}");
}
