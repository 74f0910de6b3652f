//! Losses of one's own in a fine-tuning run, against the usual loss and against their definitions. The
//! example `dpo` is checked against PyTorch.

use std::{fs, path::Path, sync::atomic::AtomicBool};

use burn::{prelude::*, tensor::activation::log_softmax};
use burn_shard_llm::{
    Devices, Error, Event, Example, Finetune, Lora, Mean, Method, MicroBatch, Objective, Precision,
    Schedule,
};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::support::*;

fn settings(folder: &TempDir, data: &Path) -> Finetune {
    let out = tempfile::tempdir_in(folder).unwrap().keep();
    let mut settings = Finetune::new(open("llama").folder(), data, out);
    settings.devices = Devices::Cpu(3);
    settings.steps = Some(2);
    settings.batch_size = 5;
    settings.shuffle = false;
    settings.lr = Some(1e-3);
    settings.schedule = Schedule::Constant;
    settings
}

/// The evaluation losses, and each step's loss and norm, in the order in which they come.
fn numbers(run: impl FnOnce(&mut dyn FnMut(Event<'_>)) -> Result<(), Error>) -> TensorData {
    let mut numbers = Vec::new();
    let mut record = |event: Event<'_>| match event {
        Event::Step(step) => numbers.extend([step.loss.unwrap(), step.grad_norm.unwrap()]),
        Event::Evaluated { evaluation, .. } => numbers.push(evaluation.loss),
        _ => {}
    };
    run(&mut record).unwrap();
    numbers.as_slice().into()
}

fn run(settings: &Finetune, objective: &mut dyn Objective) -> TensorData {
    numbers(|notify| {
        settings
            .run_with(objective, &AtomicBool::new(false), notify)
            .map(drop)
    })
}

struct FromLogits;

impl Objective for FromLogits {
    fn name(&self) -> String {
        "from logits".into()
    }

    fn loss(&self, batch: &MicroBatch<'_>) -> Tensor<1> {
        let targets = batch.targets();
        let chosen =
            log_softmax(batch.logits(), 2).gather(2, targets.clone().clamp_min(0).unsqueeze_dim(2));
        -chosen
            .squeeze_dim::<2>(2)
            .mask_fill(targets.lower_scalar(0), 0.0)
            .flatten(0, 1)
    }
}

#[test]
fn the_cross_entropy_of_the_logits_trains_like_the_usual_loss() {
    let folder = tempdir().unwrap();
    let data = open("llama").folder().with_file_name("chats.jsonl");
    let variants: [fn(&mut Finetune); 5] = [
        |settings| settings.devices = Devices::Plain,
        |settings| (settings.pack, settings.micro_batch) = (true, Some(4)),
        |settings| (settings.lora, settings.perturb) = (Some(Lora::new(2)), Some(Method::Sam)),
        |settings| (settings.pack, settings.perturb) = (true, Some(Method::FreeLb)),
        |settings| settings.precision = Precision::Bf16,
    ];
    for vary in variants {
        let [usual, own] = [(); 2].map(|()| {
            let mut settings = settings(&folder, &data);
            settings.eval_data = vec![data.clone()];
            vary(&mut settings);
            settings
        });
        let want = numbers(|notify| usual.run(notify).map(drop));
        let tolerance = if own.precision == Precision::Bf16 {
            2e-2
        } else {
            1e-5
        };
        assert_close(
            &run(&own, &mut FromLogits),
            &want,
            tolerance,
            &format!("{own:?}"),
        );
    }
}

/// The mean over the records of `reward × (the loss of good - the loss of bad)`.
struct Contrast(&'static str);

impl Objective for Contrast {
    fn name(&self) -> String {
        self.0.into()
    }

    fn fields(&self) -> &[&str] {
        &["good", "bad", "reward"]
    }

    fn example(&self, record: Value) -> Result<Example, String> {
        let reward = record["reward"]
            .as_f64()
            .or_else(|| record["reward"].as_str()?.parse().ok());
        let rows = ["good", "bad"].map(|name| json!({"text": record[name]}));
        Ok(Example::new(rows).with_data(reward.ok_or("the reward is not a number")?))
    }

    fn mean(&self) -> Mean {
        Mean::OverExamples
    }

    fn loss(&self, batch: &MicroBatch<'_>) -> Tensor<1> {
        let losses: Tensor<1> = batch.token_losses().sum_dim(1).flatten(0, 1);
        let rewards = batch.data().map(|reward| reward.as_f64().unwrap() as f32);
        let factors: Vec<_> = rewards.flat_map(|reward| [reward, -reward]).collect();
        Tensor::from_floats(factors.as_slice(), &losses.device()) * losses
    }
}

const RECORDS: [(&str, &str, f64); 5] = [
    ("A mesh of devices.", "A net.", 2.0),
    ("Yes.", "No, and never will be.", 0.5),
    ("Slices", "Whole tensors", -1.0),
    ("It resumes anywhere", "It is lost", 1.0),
    ("Ok", "Not at all, sorry", 3.0),
];

fn write_records(folder: &TempDir) -> std::path::PathBuf {
    let line = |(good, bad, reward)| {
        format!(
            "{}\n",
            json!({"Good": good, "bad": bad, "reward": reward, "id": 1})
        )
    };
    let path = folder.path().join("records.jsonl");
    fs::write(&path, RECORDS.map(line).concat()).unwrap();
    path
}

#[test]
fn an_examples_rows_and_data_reach_the_loss_in_order_from_any_file() {
    let (folder, base) = (tempdir().unwrap(), open("llama"));
    let model = base.load(&Device::flex()).unwrap();
    let loss = |text: &str| {
        let ids = base.tokenize(&format!("{text}<|end|>")).unwrap();
        let (len, ids) = (ids.len(), TensorData::from(ids.as_slice()));
        let ids = Tensor::<1, Int>::from_data(ids, &Device::flex()).unsqueeze();
        model.loss(ids).into_scalar::<f64>() * (len - 1) as f64
    };
    let terms = RECORDS.map(|(good, bad, reward)| reward * (loss(good) - loss(bad)));
    let want = terms.iter().sum::<f64>() / 5.0;

    let first = run(
        &settings(&folder, &write_records(&folder)),
        &mut Contrast("a"),
    );
    let got = first.iter::<f64>().next().unwrap();
    assert!((got / want - 1.0).abs() < 1e-5, "{got} is not {want}");

    let table = folder.path().join("records.csv");
    let lines = RECORDS.map(|(good, bad, reward)| format!("{reward};{good};{bad}\r\n"));
    fs::write(
        &table,
        format!("My pairs\r\nReward;GOOD;bad\r\n{}", lines.concat()),
    )
    .unwrap();
    let mut packed = settings(&folder, &table);
    (packed.pack, packed.micro_batch) = (true, Some(2));
    assert_close(
        &run(&packed, &mut Contrast("a")),
        &first,
        1e-4,
        "from a table",
    );
}

#[test]
fn bad_records_and_a_resume_under_another_loss_are_refused() {
    let folder = tempdir().unwrap();
    let mut settings = settings(&folder, &write_records(&folder));
    settings.resume = true;
    let mut warnings = Vec::new();
    let warn = |event: Event<'_>| {
        if let Event::Warning(text) = event {
            warnings.push(text.to_string());
        }
    };
    settings
        .run_with(&mut Contrast("a"), &AtomicBool::new(false), warn)
        .unwrap();
    assert!(
        warnings
            .concat()
            .contains(r#"the fields ["id"] are not used"#),
        "{warnings:?}"
    );
    assert_says(
        settings.plan_with(&Contrast("b"), |_| ()),
        "the loss was a, and is now b",
    );

    let good = json!({"good": "a", "bad": "b", "reward": 1});
    for (name, text, cause) in [
        (
            "lacks.jsonl",
            format!("{good}\n{}", json!({"good": "a", "reward": 1})),
            "line 2: its field `bad` is missing",
        ),
        (
            "word.csv",
            "good,bad,reward\na,b,high".into(),
            "line 2: the reward is not a number",
        ),
        (
            "other.csv",
            "good,bad\na,b".into(),
            r#"no header with the columns ["good", "bad", "reward"]"#,
        ),
        (
            "empty.jsonl",
            json!({"good": "a", "bad": "", "reward": 1}).to_string(),
            "no row has a token to predict",
        ),
    ] {
        settings.data = vec![folder.path().join(name)];
        fs::write(&settings.data[0], text).unwrap();
        assert_says(settings.plan_with(&Contrast("a"), |_| ()), cause);
    }
}
