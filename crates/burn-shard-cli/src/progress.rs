//! Progress and warnings, on standard error. Without a terminal there, the steps are not shown.

use std::io::{self, IsTerminal};

use burn_shard_llm::{Event, StepMetrics};
use indicatif::{ProgressBar, ProgressStyle};

use crate::terminal::note;

/// About this many steps leave a line, so that the fall of the loss stays on the screen.
const LINES: usize = 20;

#[derive(Default)]
pub struct Progress {
    bar: Option<ProgressBar>,
}

impl Progress {
    pub fn show(&mut self, event: Event<'_>) {
        match event {
            Event::Status(text) => self.above_bar(text),
            Event::Warning(text) => self.above_bar(&format!("warning: {text}")),
            Event::Planned(plan) => {
                for line in plan.to_string().lines() {
                    self.above_bar(line);
                }
            }
            Event::Started { done, steps, .. } if io::stderr().is_terminal() => {
                let style =
                    ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left");
                let bar =
                    ProgressBar::new(steps as u64).with_style(style.expect("a valid template"));
                bar.set_position(done as u64);
                bar.reset_eta();
                self.bar = Some(bar);
            }
            Event::Step(metrics) => self.step(metrics),
            Event::Evaluated {
                step, evaluation, ..
            } if self.bar.is_some() => {
                let loss = evaluation.loss;
                let text = format!("after step {step}, the evaluation loss is {loss:.4}");
                self.above_bar(&text);
            }
            _ => {}
        }
    }

    /// Removes the bar.
    pub fn finish(self) {
        self.bar.inspect(ProgressBar::finish_and_clear);
    }

    fn step(&mut self, metrics: &StepMetrics) {
        let Some(bar) = &self.bar else { return };
        bar.inc(1);
        let Some(loss) = metrics.loss else { return };

        let step = metrics.step;
        let steps = bar.length().unwrap_or(0) as usize;
        let speed = metrics.tokens as f64 / metrics.seconds;
        let status = format!("loss {loss:.4}  {speed:.0} tokens/s");
        if step == 1 || step == steps || step.is_multiple_of(steps.div_ceil(LINES)) {
            let width = steps.to_string().len();
            self.above_bar(&format!("step {step:>width$}/{steps}  {status}"));
        }
        bar.set_message(status);
    }

    fn above_bar(&self, text: &str) {
        match &self.bar {
            Some(bar) => bar.suspend(|| note(text)),
            None => note(text),
        }
    }
}
