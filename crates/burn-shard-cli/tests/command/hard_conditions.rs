//! Signals, a full disk, and a lack of file handles.

use std::process::{Child, Command};

use crate::support::*;

const RUN: &str = "finetune --model @llama --data @tokens.jsonl --batch-size 3 --devices cpu:3 --schedule constant";

fn send(signal: i32, child: &Child) {
    let kill = format!("kill -{signal} {}", child.id());
    let status = Command::new("sh").args(["-c", &kill]).status();
    assert!(status.unwrap().success());
}

/// The tests may run under `nohup`, which a child would inherit.
#[expect(
    unsafe_code,
    reason = "only the C library sets how a signal is handled"
)]
fn heeding_hangups(mut command: Command) -> Command {
    use std::os::unix::process::CommandExt;
    let heed = || {
        // SAFETY: `signal` may be called between `fork` and `exec`.
        unsafe { libc::signal(libc::SIGHUP, libc::SIG_DFL) };
        Ok(())
    };
    // SAFETY: the closure does nothing else.
    unsafe { command.pre_exec(heed) };
    command
}

#[test]
fn a_signal_saves_and_a_second_run_is_kept_out() {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGUSR1] {
        let (scratch, endless) = (Scratch::new(), format!("{RUN} --steps 100000 --out out"));
        let child = scratch.start(heeding_hangups(scratch.command(&endless)), 2);
        scratch.refuses(&format!("{endless} --resume"), "is in use by another run");
        send(signal, &child);
        let output = child.wait_with_output().unwrap();
        let step = scratch.metrics("out").len();
        assert_eq!(
            (output.status.code(), scratch.names("out/checkpoints")),
            (Some(128 + signal), vec![format!("step-{step}")])
        );

        scratch.run(&format!("{RUN} --steps {} --out out --resume", step + 2));
        scratch.run(&format!("{RUN} --steps {} --out whole", step + 2));
        assert_eq!(scratch.weights("out"), scratch.weights("whole"));
    }
}

#[test]
fn an_ignored_hangup_stays_ignored() {
    let (scratch, args) = (Scratch::new(), format!("{RUN} --steps 100000 --out out"));
    let mut child = scratch.start(scratch.in_shell(r#"trap '' HUP; exec "$@""#, &args), 1);
    send(libc::SIGHUP, &child);
    let later = scratch.wait_for_steps(&mut child, 0) + 3;
    assert!(scratch.wait_for_steps(&mut child, later) >= later);
    send(libc::SIGTERM, &child);
    assert_eq!(child.wait().unwrap().code(), Some(128 + libc::SIGTERM));
}

#[test]
fn a_disk_that_cannot_hold_the_run_is_refused_at_the_start() {
    let scratch = Scratch::new();
    let run = format!("{RUN} --steps 1000000000000 --save-every 1 --out out");
    scratch.refuses(&run, "but the disk has");
    scratch.refuses(&format!("{run} --dry-run"), "but the disk has");
    scratch.run(&format!("{run} --dry-run --keep 2"));
    assert!(!scratch.path("out").exists());
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "mounts a small disk, which many containers refuse"]
fn a_run_waits_for_room_on_a_disk_that_has_filled() {
    const FILL_AND_FREE: &str = r#"
        "$@" 2>log &
        until [ -s disk/out/metrics.jsonl ]; do kill -0 $! || exit; sleep 0.01; done
        kill -STOP $!; cat /dev/zero >disk/filler; kill -CONT $!
        until grep -q 'the disk is full' log; do kill -0 $! || exit; sleep 0.05; done
        rm disk/filler
        wait $! && cp -r disk/out out"#;
    for saving in ["", "--save-every 4 --keep 2"] {
        let (scratch, run) = (Scratch::new(), format!("{RUN} --steps 30 {saving}"));
        let args = format!("{run} --out disk/out");
        let output = scratch.on_small_disk("size=8m", FILL_AND_FREE, &args);
        assert!(output.status.success(), "{}", scratch.text("log"));
        scratch.run(&format!("{run} --out whole"));
        assert_eq!(scratch.weights("out"), scratch.weights("whole"));
        assert_eq!(scratch.metrics("out"), scratch.metrics("whole"));
    }
}

#[test]
fn too_few_file_handles_are_an_error() {
    let scratch = Scratch::new();
    let is_enough = |limit: &usize| {
        let args = format!("{RUN} --steps 2 --save-every 1 --out out-{limit}");
        let script = format!(r#"ulimit -n {limit}; exec "$@""#);
        let output = scratch.in_shell(&script, &args).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        let is_clear = output.status.code() == Some(1) && error.contains("open files");
        assert!(
            (output.status.success() || is_clear) && !error.contains("panicked"),
            "{limit} handles: {error}"
        );
        output.status.success()
    };
    assert!((5..100).find(is_enough) > Some(5));
}
