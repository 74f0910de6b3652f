//! An adapter and the model that it belongs on.

use std::fs;

use serde_json::json;

use crate::support::*;

const DATA: &str = "--data @tokens.jsonl";

#[test]
fn an_adapter_is_refused_on_any_copy_of_its_merged_model() {
    for base in [
        "@llama",
        "@gpt2",
        "@qwen2 --quantize nf4",
        "@gpt2 --quantize nf4",
    ] {
        let scratch = Scratch::new();
        scratch.run(&format!(
            "finetune --model {base} {DATA} --out out --lora-rank 3 --steps 4 --lr 0.02 --resume"
        ));
        scratch.copy_folder("out/adapter", "shared");
        scratch.copy_folder("out/model", "release");
        scratch.run("consolidate out half --dtype bf16");
        for merged in ["out", "release", "half"] {
            let args = format!("eval --model {merged} --adapter shared {DATA}");
            scratch.refuses(&args, "is merged into this model already");
        }
        // Another fine-tune of the base is the user's own choice.
        let model = base.split(' ').next().unwrap();
        scratch.run(&format!(
            "finetune --model {model} {DATA} --out other --steps 4 --lr 0.02"
        ));
        scratch.eval(&format!("--model other --adapter shared {DATA}"));
    }
}

#[test]
fn an_adapter_goes_on_the_quantized_base_that_it_was_trained_on() {
    let scratch = Scratch::new();
    let run =
        format!("finetune --model @llama {DATA} --eval-data @tokens.jsonl --steps 3 --lr 0.01");
    scratch.run(&format!("{run} --out out --lora-rank 2 --quantize nf4"));
    scratch.copy_folder("out/adapter", "shared");
    let trained = scratch.column("out", "loss").len();
    let want = scratch.metrics("out")[trained]["eval_loss"]
        .as_f64()
        .unwrap();
    let eval = format!("--model @llama --adapter shared {DATA}");
    assert_near(&[scratch.loss(&eval)], &[want], 1e-6);
    assert!((scratch.loss(&format!("{eval} --quantize none")) - want).abs() > 1e-3);
    scratch.run(&format!("{run} --out more --adapter shared"));
    assert_near(
        &[scratch.metrics("more")[0]["eval_loss"].as_f64().unwrap()],
        &[want],
        1e-6,
    );
}

#[test]
fn an_adapter_beside_the_weights_is_not_ignored() {
    let scratch = Scratch::new();
    scratch.copy_model("qwen2", "model", |_| ());
    scratch.copy_folder(case("adapters/names"), "model");
    for flags in ["", "--adapter @adapters/nf4"] {
        scratch.refuses(
            &format!("eval --model model {DATA} {flags}"),
            "holds an adapter beside its weights",
        );
    }
    assert_eq!(
        scratch.eval(&format!("--model model --adapter model {DATA}")),
        scratch.eval(&format!("--model @qwen2 --adapter @adapters/names {DATA}"))
    );
}

#[test]
fn an_adapter_has_its_tokenizer_and_its_stop_tokens() {
    let scratch = Scratch::new();
    scratch.copy_model("llama", "model", |config| config["eos_token_id"] = json!(3));
    fs::remove_file(scratch.path("model/generation_config.json")).unwrap();
    scratch.run(&format!(
        "finetune --model model {DATA} --out out --lora-rank 2 --steps 1"
    ));
    for file in [
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ] {
        assert_eq!(
            scratch.text(&format!("out/adapter/{file}")),
            scratch.text(&format!("model/{file}"))
        );
    }
    assert_eq!(
        scratch.json("out/adapter/generation_config.json")["eos_token_id"],
        json!([3, 256])
    );
}

#[test]
fn lora_learns_a_stop_token_that_the_base_model_never_did() {
    for (model, head) in [
        ("qwen2", "lm_head.weight"),
        ("llama", "model.embed_tokens.weight"),
    ] {
        let scratch = Scratch::new();
        // Ties go to the lowest id, so an unused token before the stop token would always win.
        scratch.copy_weights(model, "model", |all| {
            let (shape, values) = all.get_mut(head).unwrap();
            values.copy_within(256 * shape[1]..257 * shape[1], 0);
        });
        scratch.write("rows.jsonl", r#"{"prompt": "Go", "completion": "ok"}"#);
        let run = "finetune --model model --data rows.jsonl --out out --lora-rank 8 --lr 0.01 --batch-size 1 --schedule constant --resume";
        assert!(
            scratch
                .run(&format!("{run} --steps 2"))
                .1
                .contains("never learnt its stop token 256")
        );
        scratch.run(&format!("{run} --steps 80"));
        for tuned in ["out", "model --adapter out"] {
            let reply = scratch
                .run(&format!(
                    "generate --model {tuned} --prompt Go --max-tokens 5"
                ))
                .0;
            assert_eq!(reply, "ok\n");
        }
        let [(shape, before), (_, after)] =
            [tensors(scratch.path("model")), scratch.weights("out")].map(|all| all[head].clone());
        let rows = before
            .chunks(shape[1])
            .zip(after.chunks(shape[1]))
            .enumerate();
        assert!(
            rows.filter(|(_, (a, b))| a != b)
                .map(|(row, _)| row)
                .eq([256])
        );
    }
}
