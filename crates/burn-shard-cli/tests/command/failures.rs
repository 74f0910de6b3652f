//! What a failure costs, and that no result is reported which is not whole.

use crate::support::*;

const RUN: &str = "finetune --model @llama --data @tokens.jsonl --batch-size 3 --schedule constant --devices cpu:3";
const EVERY_STEP: &str = "--save-minutes 1e-9";

#[test]
fn saves_by_the_clock_survive_a_kill_and_only_the_latest_is_kept() {
    let scratch = Scratch::new();
    let endless = scratch.command(&format!("{RUN} --steps 100000 --out out {EVERY_STEP}"));
    let mut child = scratch.start(endless, 6);
    child.kill().unwrap();
    child.wait().unwrap();
    let saved = scratch.names("out/checkpoints");
    assert!((1..=2).contains(&saved.len()), "{saved:?}");

    let steps = scratch.metrics("out").len() + 3;
    let said = scratch
        .run(&format!(
            "{RUN} --steps {steps} --out out --resume {EVERY_STEP}"
        ))
        .1;
    assert!(said.contains("resuming from"), "{said}");
    assert_eq!(scratch.names("out/checkpoints"), [format!("step-{steps}")]);
    scratch.run(&format!("{RUN} --steps {steps} --out whole {EVERY_STEP}"));
    assert_eq!(scratch.weights("out"), scratch.weights("whole"));
    assert!(scratch.names("whole/checkpoints").is_empty());
}

#[test]
fn they_do_not_count_among_the_checkpoints_to_keep() {
    let scratch = Scratch::new();
    scratch.run(&format!(
        "{RUN} --steps 9 --out out --save-every 3 --keep 2 {EVERY_STEP}"
    ));
    assert_eq!(scratch.names("out/checkpoints"), ["step-6", "step-9"]);
}

#[test]
fn a_run_that_diverges_keeps_its_good_steps_and_its_earlier_checkpoint() {
    for flags in [
        "",
        "--devices plain",
        "--perturb mezo",
        "--save-every 1 --keep 1",
    ] {
        let scratch = Scratch::new();
        let run = format!("{RUN} --out out --clip 0 --weight-decay 0.1 {flags}");
        scratch.refuses(
            &format!("{run} --steps 200 --lr 3e7"),
            "the run is saved in out/checkpoints",
        );
        let steps = scratch.metrics("out").len();
        assert_eq!(scratch.names("out/checkpoints"), [format!("step-{steps}")]);
        scratch.run("verify out");
    }
    let scratch = Scratch::new();
    let run = format!("{RUN} --out out --resume --keep 1 --clip 0 --weight-decay 0.1");
    scratch.run(&format!("{run} --steps 1"));
    scratch.refuses(
        &format!("{run} --steps 200 --lr 3e7"),
        "the run is saved in",
    );
    assert_eq!(scratch.names("out/checkpoints").len(), 2);
}

#[test]
fn no_export_is_not_finite() {
    for flags in ["--lr 1e39", "--lr 1e25 --lora-rank 2 --lora-alpha 1e20"] {
        let scratch = Scratch::new();
        scratch.refuses(
            &format!("{RUN} --steps 1 --out out --clip 0 {flags}"),
            "finite",
        );
        assert!(!scratch.path("out/model").exists() && !scratch.path("out/adapter").exists());
    }
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "mounts a small disk, which many containers refuse"]
fn a_run_waits_for_a_disk_that_cannot_even_make_a_folder() {
    const FILL_AND_FREE: &str = r#"
        "$@" 2>log &
        until [ -s disk/out/metrics.jsonl ]; do kill -0 $! || exit; sleep 0.01; done
        kill -STOP $!
        mkdir disk/filler; n=0; while touch disk/filler/$n 2>/dev/null; do n=$((n + 1)); done
        rm disk/filler/0; kill -CONT $!
        until grep -q 'the disk is full' log; do kill -0 $! || exit; sleep 0.05; done
        rm -r disk/filler
        wait $! && cp -r disk/out out"#;
    let (scratch, run) = (Scratch::new(), format!("{RUN} --steps 30"));
    let output = scratch.on_small_disk(
        "size=8m,nr_inodes=100",
        FILL_AND_FREE,
        &format!("{run} --out disk/out"),
    );
    assert!(output.status.success(), "{}", scratch.text("log"));
    scratch.run(&format!("{run} --out whole"));
    assert_eq!(scratch.weights("out"), scratch.weights("whole"));
}

#[cfg(target_os = "linux")]
#[test]
fn a_result_that_cannot_be_written_is_an_error_unless_nobody_reads_it() {
    let scratch = Scratch::new();
    for args in [
        &format!("{RUN} --steps 1 --out out --resume"),
        &format!("{RUN} --out other --dry-run"),
        "preview --json --model @llama --data @tokens.jsonl",
        "eval --model @llama --data @tokens.jsonl",
        "generate --model @llama --prompt hi --max-tokens 3",
        "inspect --json @llama",
        "verify out",
        "--help",
    ] {
        let output = scratch
            .in_shell(r#""$@" >/dev/full"#, args)
            .output()
            .unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && error.contains("standard output: No space"),
            "{args}: {error}"
        );
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert!(
            scratch
                .command(args)
                .stdout(writer)
                .output()
                .unwrap()
                .status
                .success(),
            "{args}"
        );
    }
}

#[test]
fn a_summary_after_a_resume_covers_the_whole_run() {
    let scratch = Scratch::new();
    let run = format!("{RUN} --eval-data @tokens.jsonl --eval-every 1 --resume");
    let whole = scratch.run(&format!("{run} --steps 3 --out whole")).0;
    scratch.run(&format!("{run} --steps 2 --out out"));
    let peak = || {
        scratch.json("out/summary.json")["members"][0]["peak_bytes"]
            .as_u64()
            .unwrap()
    };
    let earlier_peak = peak();
    let resumed = scratch
        .run(&format!(
            "{run} --steps 3 --out out --offload spill --recompute"
        ))
        .0;
    assert!(
        resumed.lines().take(2).eq(whole.lines().take(2)),
        "{resumed}{whole}"
    );
    assert_eq!(peak(), earlier_peak);
    assert_eq!(scratch.metrics("out"), scratch.metrics("whole"));
}
