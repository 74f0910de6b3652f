use std::{
    process::ExitCode,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use burn_shard_llm::{Event, Outcome};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
};

use crate::{
    args::FinetuneArgs,
    progress::{Progress, warn},
    say,
};

pub fn run(args: FinetuneArgs) -> crate::Outcome {
    let (is_dry, mut progress) = (args.dry_run, Progress::default());
    let settings = args.into_settings();
    if is_dry {
        say(settings.plan(|event| progress.show(event))?);
        return Ok(ExitCode::SUCCESS);
    }

    // A signal ends the process at once until training starts, and again after a first signal.
    let (stop, at_once, signal) = (
        Arc::<AtomicBool>::default(),
        Arc::new(AtomicBool::new(true)),
        Arc::<AtomicUsize>::default(),
    );
    for number in [SIGINT, SIGTERM] {
        flag::register_conditional_default(number, at_once.clone())?;
        flag::register_usize(number, signal.clone(), number as usize)?;
        flag::register(number, stop.clone())?;
        // A scheduler may repeat SIGTERM, which must not cost the save.
        if number == SIGINT {
            flag::register(number, at_once.clone())?;
        }
    }
    let outcome = settings.run_until(&stop, |event| {
        if let Event::Started { .. } = event {
            at_once.store(false, SeqCst);
        }
        progress.show(event);
    });
    let losses = progress.finish();

    match outcome? {
        Outcome::Finished(summary) => {
            for (op, count) in &summary.fallbacks {
                warn(&format!("{op} ran unsharded {count} times"));
            }
            losses.iter().for_each(say);
            say(format_args!(
                "model    {}",
                settings.out.join("model").display()
            ));
            if settings.lora.is_some() {
                say(format_args!(
                    "adapter  {}",
                    settings.out.join("adapter").display()
                ));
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
            Ok(ExitCode::from(128 + signal.load(SeqCst) as u8))
        }
        _ => Ok(ExitCode::from(128 + signal.load(SeqCst) as u8)),
    }
}
