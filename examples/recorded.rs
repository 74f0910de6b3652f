//! What the examples that are checked against PyTorch share.

use std::{
    error::Error,
    fs,
    path::{Path, PathBuf},
};

use burn_shard_llm::{Devices, Event, Finetune, Schedule};
use serde_json::Value;

/// A file beside the examples.
pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

/// What `tests/reference/record_examples.py` does, on three members.
pub fn settings(model: &str, data: &str, out: &Path) -> Finetune {
    let mut settings = Finetune::new(path(model), path(data), out);
    settings.devices = Devices::Cpu(3);
    settings.steps = Some(6);
    settings.batch_size = 4;
    settings.shuffle = false;
    settings.lr = Some(1e-3);
    settings.schedule = Schedule::Constant;
    settings
}

/// Each step's loss and gradient norm.
#[derive(Default)]
pub struct Steps(Vec<[f64; 2]>);

impl Steps {
    pub fn record(&mut self, event: Event<'_>) {
        if let Event::Step(step) = event {
            self.0
                .push([step.loss, step.grad_norm].map(|value| value.unwrap_or(f64::NAN)));
        }
    }

    /// Fails unless they are those that PyTorch recorded under this name.
    pub fn check(&self, name: &str, how: &str) -> Result<(), Box<dyn Error>> {
        let recorded: Value = serde_json::from_slice(&fs::read(path("data/pytorch.json"))?)?;
        let recorded: Vec<[f64; 2]> = serde_json::from_value(recorded[name].clone())?;
        assert_eq!(self.0.len(), recorded.len());
        let pairs = self.0.as_flattened().iter().zip(recorded.as_flattened());
        let errors = pairs.map(|(own, recorded)| (own / recorded - 1.0).abs());
        let worst = errors.max_by(f64::total_cmp).unwrap_or(f64::NAN);
        let (first, last) = (self.0[0][0], self.0[self.0.len() - 1][0]);
        println!(
            "{how}: loss {first:.4} -> {last:.4}; losses and norms are PyTorch's within {worst:.0e}"
        );
        assert!(worst < 1e-4);
        Ok(())
    }
}
