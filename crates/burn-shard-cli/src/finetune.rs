use std::{process::ExitCode, sync::atomic::Ordering::Relaxed};

use burn_shard_backend::launched_ranks;
use burn_shard_llm::{Event, Outcome};

use crate::{
    args::FinetuneArgs,
    progress::Progress,
    signals::Signals,
    terminal::{say, warn},
    trace::Trace,
};

pub fn run(args: FinetuneArgs) -> crate::Exit {
    let is_dry = args.dry_run;
    let mut progress = Progress::default();
    let trace_path = args.trace.clone();
    let settings = args.into_settings()?;
    if let Some((variable, ranks)) = launched_ranks().filter(|_| !settings.mpi) {
        return Err(format!(
            "this is one of {ranks} ranks, which would each train by themselves into {}: add --mpi \
             for one run on all of them, or unset {variable} if each has an --out of its own",
            settings.out.display()
        )
        .into());
    }
    if let Some(path) = &trace_path {
        Trace::check(path, &settings)?;
    }
    if is_dry {
        let plan = settings.plan(|event| progress.show(event))?;
        plan.to_string().lines().for_each(say);
        return Ok(ExitCode::SUCCESS);
    }

    let signals = Signals::register()?;
    let mut trace = None;
    let mut profile = None;
    let outcome = settings.run_until(&signals.stop, |event| {
        match event {
            // Only rank 0 comes this far, and the run's folder is there by now.
            Event::Started { .. } => {
                signals.defer();
                trace = trace_path.as_deref().map(Trace::start);
                let has_failed = matches!(trace, Some(Err(_)));
                signals.stop.fetch_or(has_failed, Relaxed);
            }
            Event::Profiled(own) => profile = Some(own.to_string()),
            _ => {}
        }
        progress.show(event);
    });
    progress.finish();
    let traced = trace.map(|trace| trace?.finish());
    let outcome = outcome?;
    traced.transpose()?;

    match outcome {
        Outcome::Finished(summary) => {
            for (op, count) in &summary.fallbacks {
                warn(&format!("{op} ran unsharded {count} times"));
            }
            match profile {
                Some(profile) => profile.lines().for_each(say),
                None if settings.profile => {
                    warn("no profile: the last step had nothing to train on, or was taken earlier")
                }
                None => {}
            }
            if let Some([first, last]) = summary.losses {
                say(format_args!("loss     {first:.4} -> {last:.4}"));
            }
            if let (Some(first), Some(last)) = (summary.first_eval_loss, summary.eval) {
                say(format_args!("eval     {first:.4} -> {:.4}", last.loss));
            }
            if let (Some(step), Some(loss)) = (summary.best_step, summary.best_eval_loss) {
                say(format_args!("best     {loss:.4}, after step {step}"));
            }
            let export = |name| say(format!("{name:8} {}", settings.out.join(name).display()));
            export("model");
            if settings.lora.is_some() || settings.adapter.is_some() {
                export("adapter");
            }
            Ok(ExitCode::SUCCESS)
        }
        Outcome::Stopped {
            step,
            checkpoint: Some(checkpoint),
            ..
        } => {
            say(format_args!(
                "stopped after step {step}, and saved {}: go on with --resume",
                checkpoint.display()
            ));
            Ok(signals.exit_code())
        }
        _ => Ok(signals.exit_code()),
    }
}
