//! `--offload` and `--memory-limit`, against the same runs without them.

use std::fs;

use serde_json::Value;

use crate::{recordings, support::*};

const RUN: &str = "finetune --model @llama --data @tokens.jsonl --batch-size 5 --devices cpu:3 --schedule constant";

fn members(scratch: &Scratch, out: &str, key: &str) -> Vec<u64> {
    let summary = scratch.json(&format!("{out}/summary.json"));
    let members = summary["members"].as_array().unwrap().iter();
    members
        .map(|member| member[key].as_u64().unwrap())
        .collect()
}

#[track_caller]
fn assert_same_bits(scratch: &Scratch, got: &str, want: &str) {
    let bytes = |out| fs::read(scratch.path(out).join("model/model.safetensors")).unwrap();
    assert_eq!(scratch.metrics(got), scratch.metrics(want));
    assert!(bytes(got) == bytes(want), "the weights differ");
}

/// The size after these words in the refusal of a limit of one byte.
fn advised_kib(scratch: &Scratch, args: &str, words: &str) -> u64 {
    let mut command = scratch.command(&format!("{args} --memory-limit 1"));
    let error = String::from_utf8(command.output().unwrap().stderr).unwrap();
    let (_, advice) = error.split_once(words).expect(&error);
    advice.split_once("KiB").unwrap().0.parse().unwrap()
}

fn least_kib(scratch: &Scratch, args: &str) -> u64 {
    advised_kib(scratch, args, "the least that would do is --memory-limit ")
}

#[track_caller]
fn run_within(scratch: &Scratch, args: &str, out: &str, kib: u64) {
    scratch.run(&format!("{args} --out {out} --memory-limit {kib}KiB"));
    let peaks = members(scratch, out, "peak_bytes");
    let share = (kib << 10) / peaks.len() as u64;
    assert!(peaks.iter().all(|peak| *peak <= share), "{peaks:?}");
}

#[test]
fn every_recorded_case_gives_the_same_bits_with_its_state_on_disk() {
    for case in recordings::cases() {
        let scratch = Scratch::new();
        let args = format!("{} --devices cpu:3", recordings::args(&case));
        scratch.run(&format!("{args} --out resident"));
        scratch.run(&format!("{args} --offload spill"));
        recordings::assert_matches(&scratch, &case);
        assert_same_bits(&scratch, "out", "resident");

        // What is in use, or on its way, is on the member.
        let [state, offloaded] = ["state_bytes", "offloaded_bytes"]
            .map(|key| members(&scratch, "out", key).iter().sum::<u64>());
        assert!(offloaded > state * 8 / 10, "{offloaded} of {state}");
        assert!(scratch.names("spill").is_empty());
    }
}

#[test]
fn the_limits_that_a_refusal_names_are_kept_with_the_same_bits() {
    for flags in [
        "--save-every 1",
        "--devices cpu:4 --precision bf16 --recompute --freeze embed",
        "--devices cpu:2 --shard optimizer --micro-batch 2",
        "--lora-rank 3 --perturb freelb",
        "--perturb pgd --freeze-slice model.embed_tokens.weight:0:5..90",
        "--devices cpu:1 --perturb mezo",
    ] {
        println!("{flags}");
        let (scratch, args) = (Scratch::new(), format!("{RUN} --steps 2 {flags}"));
        let kib = advised_kib(&scratch, &format!("{args} --out out"), "raise it to ");
        run_within(&scratch, &args, "resident", kib);

        let args = format!("{args} --offload spill");
        let kib = least_kib(&scratch, &format!("{args} --out out"));
        let too_low = format!("{args} --out out --memory-limit {}KiB", kib - 1);
        scratch.refuses(&too_low, "too low for the run's largest op");
        assert!(!scratch.path("out").exists() && !scratch.path("spill").exists());
        run_within(&scratch, &args, "out", kib);
        assert_same_bits(&scratch, "out", "resident");
    }
}

#[test]
fn a_run_resumes_with_or_without_offload() {
    let scratch = Scratch::new();
    scratch.run(&format!("{RUN} --steps 4 --out whole"));
    let limited = "--offload spill --memory-limit 1MiB";
    for (steps, flags) in (1..).zip(["--offload spill", "", limited, "--offload host"]) {
        scratch.run(&format!("{RUN} --steps {steps} --out out --resume {flags}"));
    }
    assert_same_bits(&scratch, "out", "whole");
}

#[test]
fn a_dry_run_says_what_will_live_where() {
    let scratch = Scratch::new();
    let plan = |flags| scratch.run(&format!("{RUN} --out out --dry-run {flags}")).0;
    assert!(!plan("").contains("offload"));
    let all = plan("--offload spill");
    assert!(all.contains("a file in spill, while 0 B stays"), "{all}");
    assert!(all.contains("written a step, in up to"), "{all}");
    let none = plan("--offload HOST --memory-limit 1GB");
    assert!(none.contains("0 B of all the state to host memory"));
    assert!(scratch.names("").is_empty());
}

#[test]
fn flags_that_cannot_be_honoured_are_refused() {
    let scratch = Scratch::new();
    scratch.write("taken", "");
    for (flags, cause) in [
        ("--offload taken/spill", "taken: is not a folder"),
        ("--offload cpu", "write host for the host's memory"),
        ("--offload spill --devices plain", "need a mesh"),
        ("--memory-limit lots", "write a size"),
        ("--memory-limit 100KiB", "or use --offload DIR"),
    ] {
        scratch.refuses(&format!("{RUN} --out out {flags}"), cause);
    }
    assert_eq!(scratch.names(""), ["taken"]);
}

#[test]
fn eval_and_generate_offload_too() {
    let scratch = Scratch::new();
    let eval = "--model @llama --data @tokens.jsonl --devices cpu:3";
    let [want, got]: [Value; 2] =
        ["", "--offload spill"].map(|flags| scratch.eval(&format!("{eval} {flags}")));
    assert_eq!(got, want);
    let too_low = format!("eval {eval} --offload spill --memory-limit 1KiB");
    scratch.refuses(&too_low, "needs a memory limit of at least");

    let generate = "generate --model @llama --prompt Hello --max-tokens 5 --devices cpu:3";
    let [want, got] = ["", "--offload spill"].map(|f| scratch.run(&format!("{generate} {f}")).0);
    assert_eq!(got, want);
}

#[cfg(target_os = "linux")]
mod the_spill_file {
    use std::{
        os::unix::fs::{FileExt, MetadataExt},
        path::PathBuf,
        process::{Child, Output},
    };

    use super::*;

    const ENDLESS: &str = "--steps 100000 --out out --offload spill --save-every 2 --keep 2";

    /// The only way to a file without a name.
    fn of(scratch: &Scratch, child: &Child) -> PathBuf {
        let folder = scratch.path("spill").canonicalize().unwrap();
        let handles = fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap();
        let mut handles = handles.map(|entry| entry.unwrap().path());
        let is_spill = |path: &PathBuf| path.read_link().is_ok_and(|to| to.starts_with(&folder));
        handles.find(is_spill).unwrap()
    }

    fn assert_resumes_to_the_unbroken_run(scratch: &Scratch) {
        assert!(scratch.names("spill").is_empty());
        scratch.run("verify out");
        let run = format!("{RUN} --steps {}", scratch.metrics("out").len() + 2);
        scratch.run(&format!("{run} --out out --resume --offload spill"));
        scratch.run(&format!("{run} --out whole"));
        assert_same_bits(scratch, "out", "whole");
    }

    fn assert_failed_and_resumes(scratch: &Scratch, output: Output, cause: &str) {
        let error = String::from_utf8_lossy(&output.stderr);
        let is_named = error.contains(cause) && error.contains("the spill file in");
        assert!(is_named && !error.contains("panicked"), "{error}");
        assert_eq!(output.status.code(), Some(1));
        assert_resumes_to_the_unbroken_run(scratch);
    }

    #[test]
    fn is_private_and_shares_its_folder_and_is_gone_after_a_kill() {
        let scratch = Scratch::new();
        let mut child = scratch.start(scratch.command(&format!("{RUN} {ENDLESS}")), 5);
        let file = of(&scratch, &child).metadata().unwrap();
        assert_eq!((file.mode() & 0o777, file.nlink()), (0o600, 0));

        let other = format!("{RUN} --steps 3 --lr 0.1");
        scratch.run(&format!("{other} --out beside --offload spill"));
        child.kill().unwrap();
        child.wait().unwrap();
        scratch.run(&format!("{other} --out alone"));
        assert_same_bits(&scratch, "beside", "alone");
        assert_resumes_to_the_unbroken_run(&scratch);
    }

    #[test]
    fn is_checked_when_it_is_read() {
        let scratch = Scratch::new();
        let child = scratch.start(scratch.command(&format!("{RUN} {ENDLESS}")), 5);
        let file = fs::File::options().write(true).open(of(&scratch, &child));
        let file = file.unwrap();
        let zeros = vec![0; file.metadata().unwrap().len() as usize];
        file.write_all_at(&zeros, 0).unwrap();
        assert_failed_and_resumes(&scratch, child.wait_with_output().unwrap(), "checksum");
    }

    #[test]
    #[ignore = "mounts a small disk, which many containers refuse"]
    fn may_find_its_disk_too_small_or_full() {
        let scratch = Scratch::new();
        scratch.run(&format!("{RUN} --steps 2 --out out --resume"));
        fs::create_dir(scratch.path("spill")).unwrap();
        let state: u64 = members(&scratch, "out", "state_bytes").iter().sum();
        let args = format!("{RUN} {ENDLESS} --resume --offload disk");
        let refusal = scratch.on_small_disk(&format!("size={state}"), r#""$@""#, &args);
        let refusal = String::from_utf8(refusal.stderr).unwrap();
        assert!(refusal.contains("disk: the run will need"), "{refusal}");

        // The run waits for a reader of its trace, by which time its room has been checked.
        const FILL: &str = r#"
            mkfifo trace
            "$@" --trace trace 2>log &
            until grep -q resuming log; do kill -0 $! || exit; sleep 0.01; done
            cat /dev/zero >disk/filler 2>/dev/null
            cat trace >/dev/null; cat trace >/dev/null
            wait $!; code=$?; cat log >&2; exit $code"#;
        let output = scratch.on_small_disk("size=8m", FILL, &args);
        assert_failed_and_resumes(&scratch, output, "No space left");
    }
}
