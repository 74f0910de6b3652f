//! What `--dry-run` accepts, runs.

use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};
use serde_json::json;

use crate::support::*;

/// The size after these words.
fn size_after(text: &str, words: &str) -> u64 {
    let (_, rest) = text.split_once(words).expect(text);
    let size = &rest[..=rest.find('B').unwrap()];
    size.parse::<bytesize::ByteSize>().unwrap().0
}

fn write_rows(scratch: &Scratch, name: &str, lengths: &[usize]) {
    let row = |len: &usize| json!({"input_ids": Vec::from_iter((0..*len).map(|index| (index * 7 + len) % 256))});
    scratch.write_rows(name, lengths.iter().map(row));
}

/// A model, rows and flags, of which some shapes are far from any real model's.
fn random_run(scratch: &Scratch, seed: u64) -> String {
    let mut draws = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut pick = |choices: &[usize]| choices[draws.next_u64() as usize % choices.len()];
    let shape = [
        &[1, 2][..],
        &[16, 32, 64],
        &[24, 96, 384],
        &[1, 4, 8],
        &[8, 16],
    ]
    .map(&mut pick);
    scratch.make_llama("model", shape);
    let longest = pick(&[8, 60, 300]);
    write_rows(
        scratch,
        "rows.jsonl",
        &[longest, longest, pick(&[1, 5, longest]), 4, longest],
    );
    write_rows(scratch, "eval.jsonl", &[2 * longest; 2]);
    let mut args = format!(
        "finetune --model model --data rows.jsonl --steps 3 --batch-size {} --devices cpu:{}",
        pick(&[1, 2, 3, 5]),
        pick(&[1, 2, 3, 5])
    );
    for flags in [
        "--pack",
        "--recompute",
        "--precision bf16",
        "--micro-batch 2",
        "--shard optimizer",
        "--lora-rank 4",
        "--perturb sam",
        "--save-every 2",
        "--save-minutes 1e-9",
        "--eval-data eval.jsonl --eval-every 1 --keep-best",
    ] {
        if pick(&[0, 0, 0, 1]) == 1 {
            args += &format!(" {flags}");
        }
    }
    args
}

/// Returns a random run under the least limit without offloading, and under the least with it.
fn runs_at_their_limits(scratch: &Scratch, seed: u64) -> [String; 2] {
    let run = random_run(scratch, seed);
    println!("{seed}: {run}");
    let mut command = scratch.command(&format!("{run} --out out --memory-limit 1"));
    let refusal = String::from_utf8(command.output().unwrap().stderr).unwrap();
    let resident = size_after(&refusal, "raise it to ");
    let least = size_after(&refusal, "--memory-limit ");
    [
        format!("{run} --memory-limit {resident} --out disk/resident"),
        format!("{run} --memory-limit {least} --out offloaded --offload disk"),
    ]
}

#[test]
fn random_runs_keep_the_limits_that_their_plans_name() {
    for seed in 12..24 {
        let scratch = Scratch::new();
        for args in runs_at_their_limits(&scratch, seed) {
            scratch.run(&args);
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "mounts a small disk, which many containers refuse"]
fn random_runs_fit_the_disks_that_their_plans_name() {
    for seed in 0..12 {
        let scratch = Scratch::new();
        for args in runs_at_their_limits(&scratch, seed) {
            let on_disk = |bytes: u64, args: &str| {
                scratch.on_small_disk(&format!("size={bytes}"), r#""$@""#, args)
            };
            let refusal = on_disk(4096, &format!("{args} --dry-run")).stderr;
            // The message rounds to a tenth of its unit.
            let needed =
                size_after(&String::from_utf8(refusal).unwrap(), "will need ") + (52 << 10);
            let output = on_disk(needed, &args);
            assert!(output.status.success(), "{args}: {output:?}");
        }
    }
}

#[test]
fn members_that_share_rows_with_wide_attention_keep_the_least_limit() {
    let scratch = Scratch::new();
    scratch.make_llama("model", [1, 32, 96, 4, 16]);
    write_rows(&scratch, "rows.jsonl", &[300; 2]);
    let run = "finetune --model model --data rows.jsonl --out out --batch-size 2 --devices cpu:5 --offload spill";
    let least = size_after(&scratch.run(&format!("{run} --dry-run")).0, "limit is ");
    scratch.run(&format!("{run} --memory-limit {least}"));
}

#[test]
fn terabytes_of_activations_are_split_up_or_refused() {
    let scratch = Scratch::new();
    write_rows(&scratch, "rows.jsonl", &[256; 4]);
    let run = "finetune --model @llama --data rows.jsonl --out out --steps 1 --batch-size 500000 --dry-run";
    let (plan, said) = scratch.run(run);
    assert!(
        said.contains("using --micro-batch ") && !plan.contains("TiB"),
        "{said}{plan}"
    );
    scratch.refuses(
        &format!("{run} --micro-batch 500000"),
        "of which the program needs some: use --micro-batch ",
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_resume_keeps_the_micro_batch_that_was_chosen() {
    let scratch = Scratch::new();
    scratch.make_llama("model", [2, 16, 2048, 2, 8]);
    write_rows(&scratch, "rows.jsonl", &[250; 16]);
    let run =
        "finetune --model model --data rows.jsonl --batch-size 24 --schedule constant --resume";
    let limited = scratch
        .in_shell(
            r#"ulimit -d 800000; exec "$@""#,
            &format!("{run} --out out --steps 1"),
        )
        .output()
        .unwrap();
    let said = String::from_utf8(limited.stderr).unwrap();
    assert!(limited.status.success(), "{said}");
    let (_, rest) = said.split_once("using ").expect(&said);
    let (flags, _) = rest.split_once(',').unwrap();
    assert!(
        scratch
            .run(&format!("{run} --out out --steps 2"))
            .1
            .contains(flags)
    );
    scratch.run(&format!("{run} --out whole --steps 2 {flags}"));
    assert_eq!(scratch.weights("out"), scratch.weights("whole"));
}
