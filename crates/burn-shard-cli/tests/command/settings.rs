//! Lengths, schedules, orders, LoRA, the other perturbations, and what a run leaves behind.

use std::fs;

use serde_json::json;

use crate::support::*;

const RUN: &str = "finetune --model @llama --data @tokens.jsonl";

#[test]
fn schedules_warm_up_and_fall() {
    let scratch = Scratch::new();
    for (schedule, want) in [
        ("constant", [0.5, 1.0, 1.0, 1.0, 1.0]),
        ("linear", [0.5, 1.0, 1.0, 2.0 / 3.0, 1.0 / 3.0]),
        ("cosine", [0.5, 1.0, 1.0, 0.75, 0.25]),
    ] {
        scratch.run(&format!("{RUN} --out {schedule} --schedule {schedule} --steps 5 --warmup 2 --lr 0.01 --batch-size 1"));
        assert_near(
            &scratch.column(schedule, "lr"),
            &want.map(|share| 0.01 * share),
            1e-12,
        );
    }
}

#[test]
fn an_epoch_takes_every_row_once_in_the_seeds_order() {
    let scratch = Scratch::new();
    let tokens = |out: &str, flags: &str| {
        scratch.run(&format!("{RUN} --out {out} --batch-size 4 {flags}"));
        scratch.column(out, "tokens")
    };
    let (first, total) = (
        tokens("a", "--seed 1"),
        scratch.eval("--model @llama --data @tokens.jsonl")["tokens"].clone(),
    );
    assert_eq!(
        (first.len(), json!(first.iter().sum::<f64>() as u64)),
        (4, total)
    );
    assert_eq!(tokens("b", "--seed 1 --devices cpu:3"), first);
    assert_ne!(tokens("c", "--seed 2"), first);
    assert_eq!(
        tokens("d", "--epochs 2").iter().sum::<f64>(),
        2.0 * first.iter().sum::<f64>()
    );
}

#[test]
fn flags_come_from_a_file_and_the_command_line_wins() {
    let scratch = Scratch::new();
    let paths = format!(
        "model = {:?}\ndata = {:?}\n",
        case("llama"),
        case("tokens.jsonl")
    );
    scratch.write("run.toml", format!("{paths}epochs = 9\nbatch_size = 3\nno-shuffle = true\nfreeze = ['norm', 'mlp']\n[optimizer]\nlr = 1e-2"));
    scratch.run("finetune --config run.toml --out file --steps 2 --batch-size=2");
    scratch.run(&format!("{RUN} --out flags --steps 2 --batch-size 2 --no-shuffle --freeze norm --freeze mlp --lr 0.01"));
    assert_eq!(scratch.weights("file"), scratch.weights("flags"));
    scratch.write(
        "lora.toml",
        "lora-rank = 2\nlora-targets = 'q_proj, v_proj'\nschedule = 'Linear'",
    );
    scratch.run(&format!(
        "{RUN} --out lora --config lora.toml --lora-alpha 3 --dry-run"
    ));

    for (content, cause) in [
        ("learning-rate = 1", "`learning-rate` is not a flag"),
        ("resume = 'yes'", "`resume` cannot be"),
        ("lr = ", "line 1"),
        ("lr = 'fast'", "invalid value 'fast' for '--lr"),
        ("lr = [1, 2]", "`lr` has several values"),
        (
            "steps = 1\nepochs = 1",
            "give --steps or --epochs, not both",
        ),
        ("lora-alpha = 1", "do nothing without --lora-rank"),
    ] {
        scratch.write("bad.toml", content);
        scratch.refuses(&format!("{RUN} --out out --config bad.toml"), cause);
    }
}

#[test]
fn a_dry_run_predicts_the_state_and_writes_nothing() {
    for flags in ["", "--shard optimizer --freeze mlp", "--lora-rank 2"] {
        let scratch = Scratch::new();
        let run = format!("{RUN} --out out --devices cpu:4 --steps 2 {flags}");
        let plan = scratch.run(&format!("{run} --dry-run")).0;
        assert!(scratch.names("").is_empty());
        let error = scratch.run(&run).1;
        assert!(
            error.contains(&plan) && !error.contains("step 1"),
            "{error}"
        );

        let summary = scratch.json("out/summary.json");
        assert!(plan.contains(&format!(
            "{} of {} parameters",
            summary["trainable_parameters"], summary["parameters"]
        )));
        let state = summary["members"][0]["state_bytes"].as_f64().unwrap() / 1024.0;
        assert!(
            plan.contains(&format!("{state:.1} KiB of state")),
            "{plan} and {state}"
        );
    }
}

#[test]
fn a_dry_run_counts_the_activations_of_the_busiest_member() {
    let scratch = Scratch::new();
    scratch.copy_model("llama", "model", |config| {
        config["max_position_embeddings"] = json!(512);
    });
    let activations = |rows: usize, tokens: usize, members: usize| {
        let row = json!({"input_ids": vec![5; tokens + 1]});
        scratch.write("rows.jsonl", format!("{row}\n").repeat(rows));
        let run = "finetune --model model --data rows.jsonl --out out --dry-run";
        let run = format!("{run} --batch-size {rows} --devices cpu:{members}");
        let plan = scratch.run(&run).0;
        let (_, rest) = plan.split_once(" and about ").unwrap();
        rest.split_once(" of activations").unwrap().0.to_owned()
    };
    // Seven rows are even enough to stay whole, and short rows always do.
    assert_eq!(activations(7, 100, 4), activations(2, 100, 1));
    assert_eq!(activations(5, 40, 4), activations(2, 40, 1));
    assert_eq!(activations(5, 100, 4), activations(1, 125, 1));
    assert_eq!(activations(1, 100, 4), activations(1, 25, 1));
}

#[test]
fn evaluation_data_is_measured_as_eval_does_and_plotted() {
    let scratch = Scratch::new();
    let out = scratch.run(&format!("{RUN} --out out --steps 5 --lr 0.01 --devices cpu:3 --eval-data @recent/tokens.jsonl --eval-every 2")).0;
    let measured: Vec<_> = scratch
        .metrics("out")
        .iter()
        .map(|line| line["eval_loss"].as_f64())
        .collect();
    assert_eq!(
        measured.iter().map(Option::is_some).collect::<Vec<_>>(),
        [true, false, true, false, true, true]
    );
    let [before, after] = ["@llama", "out/model"].map(|model| {
        scratch.eval(&format!("--model {model} --data @recent/tokens.jsonl"))["loss"]
            .as_f64()
            .unwrap()
    });
    assert_near(
        &[measured[0].unwrap(), measured[5].unwrap()],
        &[before, after],
        1e-6,
    );
    assert!(out.contains(&format!("eval     {before:.4} -> ")), "{out}");
    let plot = fs::read_to_string(scratch.path("out/loss.svg")).unwrap();
    assert!(plot.starts_with("<svg") && plot.contains("evaluation"));
}

#[test]
fn lora_exports_an_adapter_that_makes_the_merged_model() {
    for (model, target, frozen) in [
        (
            "llama",
            "q_proj,mlp.down_proj",
            "layers.0.mlp.down_proj.weight$",
        ),
        ("gpt2", "c_attn,c_fc", "h.0.mlp"),
    ] {
        let scratch = Scratch::new();
        let run = format!(
            "finetune --model @{model} --data @tokens.jsonl --lr 0.02 --steps 4 --lora-rank 2 --lora-alpha 6 --lora-targets {target} --freeze {frozen} --eval-data @tokens.jsonl"
        );
        scratch.run(&format!("{run} --out out --devices cpu:4"));
        scratch.run(&format!("{run} --out plain --devices plain"));
        assert_near(
            &scratch.column("out", "loss"),
            &scratch.column("plain", "loss"),
            2e-5,
        );
        let [adapted, merged] = [
            scratch.json("out/summary.json")["eval"].clone(),
            scratch.eval("--model out --data @tokens.jsonl"),
        ];
        assert_near(
            &[merged["loss"].as_f64().unwrap()],
            &[adapted["loss"].as_f64().unwrap()],
            1e-6,
        );

        let (config, adapter) = (
            scratch.json("out/adapter/adapter_config.json"),
            tensors(scratch.path("out/adapter/adapter_model.safetensors")),
        );
        assert_eq!(
            (&config["r"], &config["lora_alpha"]),
            (&json!(2), &json!(6.0))
        );
        let mut changed = 0;
        for ((name, (shape, base)), (_, merged)) in tensors(case(model))
            .iter()
            .zip(scratch.weights("out").values())
        {
            let factor = |which| {
                adapter.get(&format!(
                    "base_model.model.{}.lora_{which}.weight",
                    name.trim_end_matches(".weight")
                ))
            };
            // PEFT adds `alpha / r × B A`, transposed for GPT-2.
            let update = |index: usize| {
                factor("A")
                    .zip(factor("B"))
                    .map_or(0.0, |((a_shape, a), (_, b))| {
                        let (row, column) = (index / shape[1], index % shape[1]);
                        let (to, from) = if config["fan_in_fan_out"] == true {
                            (column, row)
                        } else {
                            (row, column)
                        };
                        3.0 * (b[2 * to] * a[from] + b[2 * to + 1] * a[a_shape[1] + from])
                    })
            };
            assert!(
                (0..base.len())
                    .all(|index| (base[index] + update(index) - merged[index]).abs() < 1e-6),
                "{name}"
            );
            changed += usize::from(base != merged);
        }
        assert_eq!(changed, adapter.len() / 2 - 1);
    }
}

#[test]
fn freelb_and_mezo_do_not_depend_on_the_devices_or_the_micro_batch() {
    for flags in [
        "--perturb freelb --lr 0.004",
        "--perturb mezo --perturb-eps 0.01 --lr 0.0003",
    ] {
        let (scratch, run) = (
            Scratch::new(),
            format!("{RUN} --steps 4 --batch-size 5 --freeze-slice model.norm.weight:0:2..9"),
        );
        scratch.run(&format!("{run} {flags} --out plain --devices plain"));
        scratch.run(&format!(
            "{run} {flags} --out mesh --devices cpu:3 --micro-batch 2"
        ));
        scratch.run(&format!("{run} --out unperturbed --lr 0"));
        for key in ["loss", "perturbed_loss"] {
            assert_near(
                &scratch.column("mesh", key),
                &scratch.column("plain", key),
                2e-5,
            );
        }
        let [perturbed, still] = ["plain", "unperturbed"].map(|out| scratch.column(out, "loss"));
        assert_near(&perturbed[..1], &still[..1], 1e-6);
        let (moved, start) = (scratch.weights("mesh"), tensors(case("llama")));
        assert!(moved.iter().all(|(name, tensor)| *tensor != start[name]));
        assert_eq!(
            moved["model.norm.weight"].1[2..9],
            start["model.norm.weight"].1[2..9]
        );
    }
}

#[test]
fn a_perturbation_that_makes_the_loss_explode_is_pointed_out_once() {
    let (scratch, run) = (Scratch::new(), format!("{RUN} --steps 3 --perturb fgm"));
    assert_eq!(
        scratch
            .run(&format!("{run} --out large --perturb-eps 30"))
            .1
            .matches("explode")
            .count(),
        1
    );
    assert!(
        !scratch
            .run(&format!("{run} --out small --perturb-eps 0.1"))
            .1
            .contains("warning")
    );
}

/// vllm-project/vllm#42624 and hiyouga/LlamaFactory#10820: a rotary setting was dropped, or a table
/// was never filled.
#[test]
fn both_spellings_of_a_config_give_the_same_model() {
    let scratch = Scratch::new();
    scratch.copy_model("llama", "old", |config| {
        let mut scaling = config
            .as_object_mut()
            .unwrap()
            .remove("rope_parameters")
            .unwrap();
        config["rope_theta"] = scaling
            .as_object_mut()
            .unwrap()
            .remove("rope_theta")
            .unwrap();
        config["rope_scaling"] = scaling;
    });
    scratch.copy_model("llama", "unscaled", |config| {
        config["rope_parameters"]["rope_type"] = json!("default")
    });
    let loss = |model| {
        scratch.eval(&format!(
            "--model {model} --data @tokens.jsonl --devices cpu:3"
        ))
    };
    assert_eq!(loss("old"), loss("@llama"));
    assert_ne!(loss("unscaled"), loss("@llama"));
}

/// meta-pytorch/torchtune#1875: a micro-batch with one target weighed as much as one with nine.
#[test]
fn every_target_weighs_the_same_however_the_rows_are_divided() {
    let scratch = Scratch::new();
    let rows = [
        json!({"input_ids": [5, 6]}),
        json!({"input_ids": Vec::from_iter(10..20)}),
    ];
    let [one, nine] = rows.clone().map(|row| {
        scratch.write("row.jsonl", row.to_string());
        scratch.eval("--model @llama --data row.jsonl")["loss"]
            .as_f64()
            .unwrap()
    });
    scratch.write("rows.jsonl", json!(rows).to_string());
    for (out, flags) in [
        ("whole", "--devices plain"),
        ("members", "--devices cpu:3"),
        ("passes", "--micro-batch 1"),
    ] {
        scratch.run(&format!(
            "finetune --model @llama --data rows.jsonl --out {out} {flags}"
        ));
        assert_near(
            &scratch.column(out, "loss"),
            &[(one + 9.0 * nine) / 10.0],
            1e-6,
        );
        assert_near(
            &scratch.column(out, "grad_norm"),
            &scratch.column("whole", "grad_norm"),
            1e-5,
        );
    }
}

#[test]
fn every_data_flag_counts() {
    let scratch = Scratch::new();
    scratch.write("a.jsonl", r#"{"input_ids": [1, 2, 3, 4, 5, 6]}"#);
    scratch.write("b.jsonl", r#"{"input_ids": [7, 8, 9]}"#);
    let both = "--model @llama --data a.jsonl --data b.jsonl";
    let evaluation = scratch.eval(both);
    assert_eq!(evaluation["tokens"], 7);
    scratch.run(&format!(
        "finetune {both} --eval-data a.jsonl --eval-data b.jsonl --batch-size 1 --no-shuffle --out out"
    ));
    assert_eq!(scratch.column("out", "tokens"), [5.0, 2.0]);
    assert_eq!(scratch.json("out/summary.json")["eval"]["tokens"], 7);

    scratch.write("flags.toml", "data = ['a.jsonl', 'b.jsonl']");
    let configured = "--model @llama --config flags.toml";
    assert_eq!(scratch.eval(configured), evaluation);
    assert_eq!(
        scratch.eval(&format!("{configured} --data b.jsonl"))["tokens"],
        2
    );
}

#[test]
fn the_command_line_wins_under_either_name_of_a_flag() {
    let scratch = Scratch::new();
    scratch.write("flags.toml", "max-tokens = 24");
    let reply = |flags: &str| {
        let args = format!("generate --model @llama --prompt Count. {flags}");
        scratch.run(&args).0
    };
    let short = reply("--max-tokens 3");
    assert_ne!(reply("--config flags.toml"), short);
    assert_eq!(reply("--config flags.toml --max-new-tokens 3"), short);
}

#[test]
fn the_default_attack_raises_the_loss_by_less_than_half_also_across_a_resume() {
    let scratch = Scratch::new();
    scratch.write(
        "rows.jsonl",
        r#"{"text": "A tied model that knows its text."}"#,
    );
    scratch.run(
        "finetune --model @llama --data rows.jsonl --out base --steps 40 --batch-size 1 --lr 0.01",
    );
    let run = "finetune --model base --data rows.jsonl --batch-size 1 --schedule constant --devices cpu:3 --resume";
    let worst = |out: &str| {
        let losses = scratch
            .column(out, "loss")
            .into_iter()
            .zip(scratch.column(out, "perturbed_loss"));
        losses
            .map(|(clean, perturbed)| perturbed / clean)
            .fold(0.0, f64::max)
    };
    for method in ["fgm", "pgd"] {
        let run = format!("{run} --perturb {method}");
        scratch.run(&format!(
            "{run} --steps 1 --out given-{method} --perturb-eps 1"
        ));
        assert!(worst(&format!("given-{method}")) > 2.0);
        scratch.run(&format!("{run} --steps 4 --out whole-{method}"));
        scratch.run(&format!("{run} --steps 2 --out {method}"));
        let said = scratch.run(&format!("{run} --steps 4 --out {method}")).1;
        assert!((1.1..1.5).contains(&worst(method)), "{}", worst(method));
        assert!(!said.contains("from step 3"), "{said}");
        assert_eq!(
            scratch.metrics(method),
            scratch.metrics(&format!("whole-{method}"))
        );
    }
}

#[test]
fn mezo_in_bf16_needs_a_size() {
    let (scratch, run) = (
        Scratch::new(),
        format!("{RUN} --out out --steps 1 --perturb mezo --precision bf16"),
    );
    scratch.refuses(&run, "lost to rounding");
    scratch.run(&format!("{run} --perturb-eps 0.02"));
}
