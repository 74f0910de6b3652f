//! Progress and warnings, on standard error.

use std::io::{self, Write};

use burn_shard_llm::{Event, StepMetrics};
use indicatif::{ProgressBar, ProgressStyle};

/// About this many steps leave a line, so that the fall of the loss stays on the screen or in a log.
const LINES: usize = 20;

#[derive(Default)]
pub struct Progress {
    /// Draws nothing unless standard error is a terminal.
    bar: Option<ProgressBar>,
    steps: usize,
    /// The first loss and the latest.
    losses: Option<(f64, f64)>,
}

impl Progress {
    pub fn show(&mut self, event: Event<'_>) {
        match event {
            Event::Status(text) => self.above_bar(|| note(text)),
            Event::Warning(text) => self.above_bar(|| warn(text)),
            Event::Started {
                steps,
                parameters,
                rows,
                ..
            } => {
                let millions = parameters as f64 / 1e6;
                note(&format!(
                    "training {millions:.2} M parameters on {rows} rows for {steps} steps"
                ));
                let style =
                    ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left");
                let bar =
                    ProgressBar::new(steps as u64).with_style(style.expect("a valid template"));
                bar.tick();
                (self.bar, self.steps) = (Some(bar), steps);
            }
            Event::Step(metrics) => self.step(metrics),
            _ => {}
        }
    }

    /// Removes the bar, and returns the first loss and the last.
    pub fn finish(self) -> Option<(f64, f64)> {
        self.bar.inspect(ProgressBar::finish_and_clear);
        self.losses
    }

    fn step(&mut self, metrics: &StepMetrics) {
        let Some(bar) = &self.bar else { return };
        bar.inc(1);
        let Some(loss) = metrics.loss else { return };
        self.losses = Some((self.losses.map_or(loss, |(first, _)| first), loss));

        let (step, steps) = (metrics.step, self.steps);
        let status = format!(
            "loss {loss:.4}  {:.0} tokens/s",
            metrics.tokens as f64 / metrics.seconds
        );
        if step == 1 || step == steps || step.is_multiple_of(steps.div_ceil(LINES)) {
            let width = steps.to_string().len();
            bar.suspend(|| note(&format!("step {step:>width$}/{steps}  {status}")));
        }
        bar.set_message(status);
    }

    fn above_bar(&self, print: impl FnOnce()) {
        match &self.bar {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }
}

pub fn warn(text: &str) {
    note(&format!("warning: {text}"));
}

fn note(text: &str) {
    // Training goes on when nobody reads its progress.
    let _ = writeln!(io::stderr(), "{text}");
}
