//! Which text of a conversation is trained, under templates with the traits of real ones.

use serde_json::{Value, json};

use crate::support::*;

const PREVIEW: &str = "--model model --data rows.jsonl";
const CUE: &str = "{% if add_generation_prompt %}[assistant]{% endif %}";

fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn call() -> Value {
    json!({"role": "assistant", "content": null, "tool_calls": [{"name": "tide", "arguments": {}}]})
}

fn with_template(template: &str, row: Value) -> Scratch {
    let scratch = Scratch::new();
    scratch.copy_model("llama", "model", |_| ());
    scratch.write("model/chat_template.jinja", template);
    scratch.write_rows("rows.jsonl", [row]);
    scratch
}

fn rows(template: &str, messages: &[Value]) -> Vec<String> {
    with_template(template, json!({"messages": messages})).rows(PREVIEW)
}

fn two_turns() -> Vec<Value> {
    vec![
        turn("user", "a"),
        turn("assistant", "b"),
        turn("user", "c"),
        turn("assistant", "d"),
    ]
}

#[test]
fn reasoning_that_is_written_only_into_a_last_reply_gets_a_row_for_each() {
    let template = format!(
        "{{% for m in messages %}}[{{{{ m.role }}}}]{{% if loop.last %}}{{{{ m.reasoning_content }}}}{{% endif %}}\
         {{{{ m.content }}}}<|end|>{{% endfor %}}{CUE}"
    );
    let mut messages = two_turns();
    messages[1]["reasoning_content"] = json!("(hm)");
    messages[3]["thinking"] = json!("(ah)");
    let scratch = with_template(&template, json!({"messages": messages}));
    assert_eq!(
        scratch.rows(PREVIEW),
        [
            "[user]a<|end|>[assistant]⟦(hm)b<|end|>⟧",
            "[user]a<|end|>[assistant]b<|end|>[user]c<|end|>[assistant]⟦(ah)d<|end|>⟧"
        ]
    );
    assert_eq!(
        scratch.rows(&format!("{PREVIEW} --allow-dropped")),
        ["[user]a<|end|>[assistant]⟦b<|end|>⟧[user]c<|end|>[assistant]⟦(ah)d<|end|>⟧"]
    );
}

#[test]
fn reasoning_that_is_always_cut_is_refused() {
    let template = ["{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}", CUE].concat();
    let row = json!({"prompt": "6*7?", "completion": "<think>Six sevens.</think>42"});
    let scratch = with_template(&template, row);
    for command in ["preview", "eval", "finetune --out out"] {
        scratch.refuses(&format!("{command} {PREVIEW}"), "line 1: it has reasoning");
        scratch.run(&format!("{command} {PREVIEW} --allow-dropped"));
    }
}

#[test]
fn a_system_message_that_only_a_prompt_has_is_kept() {
    let template = "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]\
        {% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}:{% endif %}{{ m.content }}[/INST]\
        {% else %} {{ m.content }}<|end|>{% endif %}{% endfor %}";
    assert_eq!(
        rows(
            template,
            &[vec![turn("system", "Welsh")], two_turns()].concat()
        ),
        [
            "[INST]Welsh:a[/INST]⟦ b<|end|>⟧",
            "[INST]a[/INST] b<|end|>[INST]Welsh:c[/INST]⟦ d<|end|>⟧"
        ]
    );
    let scratch = with_template("{{ messages[-1].content }}", json!({}));
    scratch.refuses(
        "generate --model model --prompt a --system b",
        "leaves the system message out",
    );
}

#[test]
fn a_call_that_is_written_only_without_content_is_kept() {
    let template = ["{% for m in messages %}[{{ m.role }}]{% if m.content is none %}{{ m.tool_calls[0].function.name }}()\
        {% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}", CUE].concat();
    assert_eq!(
        rows(
            &template,
            &[
                turn("user", "a"),
                call(),
                turn("tool", "7"),
                turn("assistant", "b")
            ]
        ),
        ["[user]a<|end|>[assistant]⟦tide()<|end|>⟧[tool]7<|end|>[assistant]⟦b<|end|>⟧"]
    );
}

#[test]
fn a_template_that_checks_the_order_of_roles_takes_a_user_after_a_call() {
    let template = "{% for m in messages if m.role != 'tool' and not m.tool_calls %}\
        {% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('alternate') }}{% endif %}{% endfor %}\
        {% set last = messages | selectattr('role', 'eq', 'user') | list | last %}\
        {% for m in messages %}{% if m == last %}*{% endif %}[{{ m.role }}]\
        {{ m.tool_calls[0].function.name if m.tool_calls else m.content }}<|end|>{% endfor %}";
    let messages = [
        vec![turn("user", "a"), call(), turn("tool", "7")],
        two_turns()[1..].to_vec(),
    ]
    .concat();
    assert_eq!(
        rows(&[template, CUE].concat(), &messages),
        [
            "*[user]a<|end|>[assistant]⟦tide<|end|>⟧[tool]7<|end|>[assistant]⟦b<|end|>⟧",
            "[user]a<|end|>[assistant]tide<|end|>[tool]7<|end|>[assistant]b<|end|>*[user]c<|end|>[assistant]⟦d<|end|>⟧"
        ]
    );
}

#[test]
fn every_end_of_turn_is_trained_and_no_header() {
    let ends_otherwise = "{% for m in messages %}[{{ m.role }}]{{ m.content }}\
        {{ '<|end|>' if loop.last and m.role == 'assistant' else '<|start|>' }}{% endfor %}";
    assert_eq!(
        rows(&[ends_otherwise, CUE].concat(), &two_turns()),
        ["[user]a<|start|>[assistant]⟦b<|start|>⟧[user]c<|start|>[assistant]⟦d<|end|>⟧"]
    );
    let each = "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}";
    let start = "<|start|>user:a<|end|><|start|>assistant:⟦b<|end|>⟧<|start|>user:c<|end|><|start|>assistant:";
    assert_eq!(
        rows(&[each, "<|start|>assistant:"].concat(), &two_turns()),
        [format!("{start}⟦d<|end|>⟧")]
    );
    let adds_eos = "{{ '<|start|>assistant:' if add_generation_prompt else '<|end|>' }}";
    assert_eq!(
        rows(&[each, adds_eos].concat(), &two_turns()),
        [format!("{start}⟦d<|end|><|end|>⟧")]
    );
}

#[test]
fn replies_within_a_prompt_are_only_context() {
    let template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}";
    let row = json!({"system": "s", "prompt": two_turns()[..3], "completion": two_turns()[3..]});
    assert_eq!(
        with_template(template, row).rows(PREVIEW),
        ["s<|end|>a<|end|>b<|end|>c<|end|>⟦d<|end|>⟧"]
    );
}

#[test]
fn a_row_that_was_templated_before_is_not_templated_again() {
    let scratch = Scratch::new();
    let (question, cue) = ("<|start|>user\nTea?<|end|>\n", "<|start|>assistant\n");
    let both = [question, cue].concat();
    scratch.write_rows(
        "rows.jsonl",
        [
            json!({"prompt": "Tea?", "completion": "Yes."}),
            json!({"prompt": both, "completion": "Yes.<|end|>\n"}),
            json!({"instruction": both, "output": "Yes."}),
            json!({"prompt": question, "completion": ([cue, "Yes.<|end|>\n"].concat())}),
        ],
    );
    let shown = scratch.rows("--model @llama --data rows.jsonl");
    assert_eq!(shown, [shown[0].as_str(); 4]);

    scratch.write_rows(
        "rows.jsonl",
        [json!({"prompt": format!("What is {both} for?"), "completion": "Chat."})],
    );
    assert!(
        scratch.rows("--model @llama --data rows.jsonl")[0].starts_with("<|start|>user\nWhat is")
    );
    scratch.write_rows(
        "rows.jsonl",
        [json!({"system": "s", "prompt": both, "completion": "Yes."})],
    );
    scratch.refuses(
        "preview --model @llama --data rows.jsonl",
        "has been through the chat template already",
    );
}

#[test]
fn a_rejected_row_and_one_of_no_weight_are_not_trained() {
    let scratch = Scratch::new();
    let args = "--model @llama --data rows.csv";
    let write = |name: &str, no: &str, yes: &str| {
        scratch.write(
            "rows.csv",
            format!("prompt,completion,{name}\n2+2?,Five,{no}\n2+2?,Four!,{yes}\n"),
        );
    };
    for (name, no, yes) in [
        ("label", "False", "True"),
        ("Label", "0", "1"),
        ("kto_tag", "0.0", "TRUE"),
        ("label", "-1", "Chosen"),
    ] {
        write(name, no, yes);
        scratch.refuses(&format!("eval {args}"), "--data-format completion");
        assert_eq!(
            scratch.eval(&format!("{args} --data-format completion"))["tokens"],
            7
        );
    }
    write("weight", "0", "1");
    assert_eq!(scratch.eval(args)["tokens"], 7);
    write("sample_weight", "0.5", "1");
    scratch.refuses(&format!("eval {args}"), "rows cannot be weighted");
    write("weight", "light", "heavy");
    assert_eq!(scratch.eval(args)["tokens"], 13);
    scratch.write("rows.csv", "text,label\nDull.,0\n");
    assert_eq!(scratch.eval(args)["tokens"], 5);
}

#[test]
fn the_tokenizers_template_comes_before_a_processors() {
    let scratch = with_template("", json!({"prompt": "a", "completion": "b"}));
    std::fs::remove_file(scratch.path("model/chat_template.jinja")).unwrap();
    let template = |end: &str| {
        json!(
            [
                "{% for m in messages %}{{ m.content }}",
                end,
                "{% endfor %}"
            ]
            .concat()
        )
    };
    scratch.write(
        "model/chat_template.json",
        json!({"chat_template": template("?")}).to_string(),
    );
    assert_eq!(scratch.rows(PREVIEW), ["a?⟦b?⟧"]);
    scratch.edit_json("model/tokenizer_config.json", |config| {
        config["chat_template"] = template("!")
    });
    assert_eq!(scratch.rows(PREVIEW), ["a!⟦b!⟧"]);
}
