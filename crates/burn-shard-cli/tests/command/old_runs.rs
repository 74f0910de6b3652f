//! What users saved with a release must open in every later one, so the folders of these runs never change.

use serde_json::{Value, json};

use crate::support::*;

const V1: &str = "finetune --model @recent/mistral --lora-rank 2 --lora-targets v_proj --schedule constant --steps 4";
const V3: &str = "finetune --model @windows/mistral --lora-rank 2 --lora-targets v_proj --quantize nf4 \
    --schedule constant --steps 4 --batch-size 5 --lr 0.004";

const V4: &str = r"finetune --model @windows/mistral --lora-rank 2 --lora-targets v_proj --quantize nf4
    --schedule constant --steps 4 --batch-size 5 --lr-scale layers\.0=0.5 --no-shuffle --eval-fraction 0.3
    --freeze-slice model.norm.weight:0:2..9 --perturb pgd --perturb-params lora --perturb-eps 0.05
    --perturb-steps 2";

fn with_run(run: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.copy_run(run);
    scratch
}

#[test]
fn a_run_of_each_format_goes_on() {
    for (stored, run) in [
        ("run-v1", V1),
        ("run-v3", V3),
        ("run-v4", V4),
        ("run-v4-identity-1", V4),
    ] {
        let (scratch, run) = (with_run(stored), format!("{run} --data @tokens.jsonl"));
        let error = scratch.run(&format!("{run} --out out --resume")).1;
        assert!(error.contains("has only 0 of the first 2 steps"), "{error}");
        assert!(!error.contains(", and is now "), "{error}");
        scratch.run(&format!("{run} --out whole"));
        for key in ["loss", "grad_norm"] {
            let whole = scratch.column("whole", key);
            assert_near(&scratch.column("out", key), &whole[2..], 2e-5);
        }
    }
}

/// Its texts were cut, a system message was dropped, copies were held out, and FGM had the size 1.
/// `whole.jsonl` has the metrics that its release gave without a stop.
#[test]
fn a_run_keeps_the_defaults_that_it_had() {
    let scratch = with_run("run-v3-defaults");
    let run = "finetune --model @llama --data out/rows.jsonl --chat-template out/template.jinja --seq-len 24 \
        --eval-fraction 0.3 --eval-every 1 --batch-size 2 --perturb fgm --perturb-params lora --lora-rank 2 \
        --lora-targets v_proj --lr 0.05 --schedule constant --quantize nf4 --out out --resume";
    scratch.run(&format!("{run} --steps 4"));
    scratch.run(&format!("{run} --steps 6"));
    scratch.write("whole/metrics.jsonl", scratch.text("out/whole.jsonl"));
    for key in ["loss", "perturbed_loss", "eval_loss", "tokens"] {
        assert_near(
            &scratch.column("out", key),
            &scratch.column("whole", key),
            2e-5,
        );
    }
}

#[test]
fn other_tokens_need_a_flag() {
    let scratch = with_run("run-v1");
    let with_mask = |line: &str| {
        let mut row: Value = serde_json::from_str(line).unwrap();
        let tokens = 0..row["input_ids"].as_array().unwrap().len();
        row["completion_mask"] = json!(Vec::from_iter(tokens.map(|index| index > 2)));
        row
    };
    let rows = std::fs::read_to_string(case("tokens.jsonl")).unwrap();
    scratch.write_rows("masked.jsonl", rows.lines().map(with_mask));
    let run = format!("{V1} --out out --resume --data");
    for data in [
        "@chats.jsonl",
        "@recent/tokens.jsonl @tokens.jsonl",
        "masked.jsonl",
    ] {
        scratch.refuses(&format!("{run} {data}"), "add --allow-changed-data");
    }
    let error = scratch
        .run(&format!("{run} masked.jsonl --allow-changed-data"))
        .1;
    assert!(error.contains("warning: the data's tokens was"), "{error}");
    assert_eq!(scratch.metrics("out").len(), 2);
    scratch.run(&format!("{run} masked.jsonl --steps 5"));
}

#[test]
fn a_run_keeps_the_default_rates_that_it_stored() {
    let scratch = Scratch::new();
    let run = "finetune --model @llama --data @tokens.jsonl --schedule linear --steps 4 --out out --resume";
    scratch.run(run);
    // Without a checkpoint or a model, the run starts again, with what `run.json` says.
    for result in ["out/checkpoints", "out/model"] {
        std::fs::remove_dir_all(scratch.path(result)).unwrap();
    }
    scratch.edit_json("out/run.json", |identity| {
        identity["choices"]["default_lr"]["full"] = json!(0.004);
        identity["choices"]["warmup_share"] = json!(1.0);
    });
    scratch.run(run);
    assert_near(
        &scratch.column("out", "lr"),
        &[0.001, 0.002, 0.003, 0.004],
        1e-12,
    );

    scratch.edit_json("out/run.json", |identity| identity["version"] = json!(2));
    std::fs::remove_dir_all(scratch.path("out/checkpoints")).unwrap();
    scratch.refuses(run, "choose another output folder");
}
