//! The command replaces or deletes only what it wrote.

use std::fs;

use crate::support::*;

const RUN: &str =
    "finetune --model @llama --data @tokens.jsonl --devices plain --schedule constant --out out";

fn plant(scratch: &Scratch, names: &[&str]) {
    names.iter().for_each(|name| scratch.write(name, name));
}

#[track_caller]
fn assert_kept(scratch: &Scratch, names: &[&str]) {
    names
        .iter()
        .for_each(|name| assert_eq!(scratch.text(name), *name));
}

#[test]
fn another_tools_folder_is_no_run() {
    for names in [
        &[
            "out/checkpoints/epoch=1.ckpt",
            "out/metrics.jsonl",
            "out/adapter/notes.txt",
        ][..],
        &["out/checkpoints/step-5/model.pt"],
        &["out/run.json"],
        &["out/run.json", "out/summary.json"],
        &["out/exports.json"],
    ] {
        let scratch = Scratch::new();
        plant(&scratch, names);
        for resume in ["", "--resume"] {
            scratch.refuses(
                &format!("{RUN} --lora-rank 2 {resume}"),
                "`: choose another output folder",
            );
        }
        assert_kept(&scratch, names);
    }
}

#[test]
fn files_that_were_added_or_edited_stay_while_ours_are_replaced() {
    let (scratch, run) = (
        Scratch::new(),
        format!("{RUN} --lora-rank 2 --lr 0.01 --resume --keep 1"),
    );
    scratch.run(&format!("{run} --steps 1"));
    let names = [
        "out/model/README.md",
        "out/model/model.gguf",
        "out/model/.git/HEAD",
        "out/adapter/LICENSE",
        "out/adapter/generation_config.json",
        "out/.partial/notes",
    ];
    plant(&scratch, &names);
    scratch.write("out/checkpoints/step-1/notes.txt", "mine");
    for steps in [1, 3] {
        let said = scratch.run(&format!("{run} --steps {steps}")).1;
        assert!(
            said.contains("out/model/README.md stays as you have changed it"),
            "{said}"
        );
        assert_kept(&scratch, &names);
    }
    assert_eq!(
        scratch.names("out/checkpoints/step-1.kept-1"),
        ["notes.txt"]
    );
    scratch.run(&format!("{run} --steps 3 --out whole"));
    assert_eq!(scratch.weights("out"), scratch.weights("whole"));
    for file in ["adapter/adapter_model.safetensors", "adapter/README.md"] {
        assert!(scratch.bytes(&format!("out/{file}")) == scratch.bytes(&format!("whole/{file}")));
    }
}

#[test]
fn other_weights_in_an_export_are_refused_before_any_step() {
    for weights in [
        "out/model/model.safetensors",
        "out/adapter/adapter_model.safetensors",
    ] {
        let (scratch, run) = (Scratch::new(), format!("{RUN} --lora-rank 2 --resume"));
        scratch.run(&format!("{run} --steps 1"));
        plant(&scratch, &[weights]);
        for dry in ["", "--dry-run"] {
            scratch.refuses(
                &format!("{run} --steps 2 {dry}"),
                "is not as this run wrote it",
            );
        }
        assert_kept(&scratch, &[weights]);
        assert_eq!(scratch.metrics("out").len(), 1);
        fs::remove_file(scratch.path(weights)).unwrap();
        scratch.run(&format!("{run} --steps 2"));
    }
}

#[test]
fn without_a_ledger_what_is_newer_than_the_summary_is_the_users() {
    let scratch = Scratch::new();
    scratch.run(&format!("{RUN} --lora-rank 2 --resume --steps 1"));
    fs::remove_file(scratch.path("out/exports.json")).unwrap();
    let summary = fs::File::open(scratch.path("out/summary.json")).unwrap();
    let later = summary.metadata().unwrap().modified().unwrap() + std::time::Duration::from_secs(5);
    plant(&scratch, &["out/model/README.md"]);
    let card = fs::File::options()
        .append(true)
        .open(scratch.path("out/model/README.md"));
    card.unwrap().set_modified(later).unwrap();
    let before = scratch.text("out/adapter/README.md");
    scratch.run(&format!("{RUN} --lora-rank 2 --resume --steps 2"));
    assert_kept(&scratch, &["out/model/README.md"]);
    assert_ne!(scratch.text("out/adapter/README.md"), before);
}

#[test]
fn a_trace_replaces_only_a_trace() {
    let scratch = Scratch::new();
    let run = format!("{RUN} --devices cpu:1 --steps 1");
    scratch.write("rows.jsonl", r#"{"text": "Mine."}"#);
    for (path, cause) in [
        ("rows.jsonl", "is not a trace of ours"),
        ("out/metrics.jsonl", "among the run's own files"),
        ("./out/model/config.json", "among the run's own files"),
    ] {
        scratch.refuses(&format!("{run} --data rows.jsonl --trace {path}"), cause);
        scratch.refuses(&format!("{run} --trace {path} --dry-run"), cause);
    }
    assert_eq!(scratch.text("rows.jsonl"), r#"{"text": "Mine."}"#);
    scratch.run(&format!("{run} --trace out/trace.json"));
    scratch.run(&format!("{run} --trace out/trace.json --out other"));
    assert!(scratch.json("out/trace.json").as_array().unwrap().len() > 10);
}

#[test]
fn a_tilde_means_the_home_folder() {
    let scratch = Scratch::new();
    scratch.write("home/rows.jsonl", r#"{"text": "At home."}"#);
    scratch.write("run.toml", "out = '~/runs/a'\ndata = ['~/rows.jsonl']");
    let mut command =
        scratch.command("finetune --config run.toml --model @llama --offload=~/spill");
    assert!(
        command
            .env("HOME", scratch.path("home"))
            .output()
            .unwrap()
            .status
            .success()
    );
    assert_eq!(scratch.names("home"), ["rows.jsonl", "runs", "spill"]);
    scratch.refuses(
        &format!("{RUN} --out ~nobody/run"),
        "write this home folder out",
    );
    assert_eq!(scratch.names(""), ["home", "run.toml"]);
}

#[cfg(unix)]
#[test]
fn a_linked_folder_is_filled() {
    let scratch = Scratch::new();
    scratch.run(&format!("{RUN} --steps 1 --resume"));
    fs::create_dir(scratch.path("real")).unwrap();
    std::os::unix::fs::symlink("real", scratch.path("link")).unwrap();
    scratch.run("consolidate out link");
    assert_eq!(scratch.names("real"), scratch.names("out/model"));
    assert_eq!(tensors(scratch.path("real")), scratch.weights("out"));

    fs::rename(scratch.path("out/model"), scratch.path("moved")).unwrap();
    std::os::unix::fs::symlink("../moved", scratch.path("out/model")).unwrap();
    scratch.run(&format!("{RUN} --steps 2 --resume"));
    assert_eq!(tensors(scratch.path("moved")), scratch.weights("out"));
    assert_ne!(tensors(scratch.path("real")), scratch.weights("out"));
}
