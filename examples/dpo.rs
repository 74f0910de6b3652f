//! Direct preference optimisation (Rafailov et al., 2023) as a loss of one's own, with a frozen
//! reference model. The data files, micro-batches, checkpoints and export are those of any run.

mod recorded;

use std::sync::atomic::AtomicBool;

use burn::{prelude::*, tensor::activation::log_sigmoid};
use burn_shard_llm::{CausalLm, Error, Example, Mean, MicroBatch, Objective, Pretrained};
use serde_json::{Value, json};

struct Dpo {
    beta: f64,
    reference: Option<CausalLm>,
}

impl Objective for Dpo {
    fn name(&self) -> String {
        format!("DPO with a beta of {}", self.beta)
    }

    fn fields(&self) -> &[&str] {
        &["prompt", "chosen", "rejected"]
    }

    fn example(&self, record: Value) -> Result<Example, String> {
        let row = |reply: &str| json!({"prompt": record["prompt"], "completion": record[reply]});
        Ok(Example::new([row("chosen"), row("rejected")]))
    }

    fn mean(&self) -> Mean {
        Mean::OverExamples
    }

    fn start(&mut self, base: &Pretrained, device: &Device) -> Result<(), Error> {
        self.reference = Some(base.load(device)?);
        Ok(())
    }

    fn loss(&self, batch: &MicroBatch<'_>) -> Tensor<1> {
        let reference = batch.with_frozen(self.reference.as_ref().expect("the run has started"));
        // How much the log-probability of each reply has grown, with a line for each pair.
        let gains = (reference.token_losses() - batch.token_losses())
            .sum_dim(1)
            .reshape([-1, 2]);
        let margins = gains.clone().narrow(1, 0, 1) - gains.narrow(1, 1, 1);
        -log_sigmoid(margins * self.beta).flatten(0, 1)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut dpo = Dpo {
        beta: 0.1,
        reference: None,
    };
    let (runs, never) = (tempfile::tempdir()?, AtomicBool::new(false));
    let settings =
        |out| recorded::settings("model", "data/preferences.jsonl", &runs.path().join(out));

    let mut steps = recorded::Steps::default();
    settings("padded").run_with(&mut dpo, &never, |event| steps.record(event))?;
    steps.check("dpo", "padded rows")?;

    let mut settings = settings("packed");
    settings.pack = true;
    settings.micro_batch = Some(3);
    settings.resume = true;
    let mut steps = recorded::Steps::default();
    for last in [2, 6] {
        settings.steps = Some(last);
        settings.run_with(&mut dpo, &never, |event| steps.record(event))?;
    }
    steps.check("dpo", "packed micro-batches, resumed")
}
