//! The launches of one bf16 step on the first GPU, and their time there, by kernel.

use std::{
    collections::BTreeMap,
    mem,
    sync::{Arc, Mutex},
};

use burn_cubecl::cubecl::{
    config::{TypeNameFormatLevel, type_name_format},
    future::block_on,
    logging::{LaunchObservation, LaunchObserver, ProfileDuration, TimingRequest},
};
use burn_shard_llm::{Devices, Event, Finetune, Precision};
use serde_json::json;

use crate::{Outcome, gpu};

/// The steps before it compile kernels and reserve memory. The last one takes reports.
const PROFILED_STEP: usize = 3;

#[derive(Default)]
struct Timings(Mutex<Vec<(&'static str, ProfileDuration)>>);

impl LaunchObserver for Timings {
    fn launched(&self, _kernel: &'static str) {}

    fn timing(&self) -> TimingRequest {
        TimingRequest::Deferred
    }

    fn profiled(&self, kernel: &'static str, time: ProfileDuration) {
        self.0.lock().unwrap().push((kernel, time));
    }
}

pub fn print(model: &str, data: &str, run: &str, rows: usize) -> Outcome<()> {
    let mut settings = Finetune::new(model, data, run);
    (settings.devices, settings.precision) = (Devices::Cuda(vec![0]), Precision::Bf16);
    (settings.batch_size, settings.steps) = (rows, Some(PROFILED_STEP + 1));

    let timings = Arc::new(Timings::default());
    let _observation = LaunchObservation::new(timings.clone());
    burn_shard_kernels::observe_products(timings.clone());
    // A step returns before its update is launched, so this is one step's update and the next one's passes.
    let mut launches = Vec::new();
    let outcome = settings.run(|event| {
        if let Event::Step(metrics) = event {
            let since_last = mem::take(&mut *timings.0.lock().unwrap());
            if metrics.step == PROFILED_STEP {
                launches = since_last;
            }
        }
    })?;
    let burn_shard_llm::Outcome::Finished(summary) = outcome else {
        return Err("the run has stopped".into());
    };
    gpu::require_fast(&summary.kernels["matmul"], &summary.kernels["attention"])?;

    let mut kernels = BTreeMap::<String, (usize, f64)>::new();
    for (name, time) in launches {
        let ticks = block_on(time.resolve()).ok_or("a launch was not timed")?;
        let name = type_name_format(name, TypeNameFormatLevel::Short);
        let (count, ms) = kernels.entry(name).or_default();
        *count += 1;
        *ms += ticks.duration().as_secs_f64() * 1e3;
    }
    let total = kernels
        .values()
        .fold((0, 0.0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
    let mut kernels: Vec<_> = kernels
        .into_iter()
        .chain([("all".to_owned(), total)])
        .collect();
    kernels.sort_by(|(_, a), (_, b)| b.1.total_cmp(&a.1));
    for (name, (launches, ms)) in kernels {
        println!(
            "{}",
            json!({"kernel": name, "launches": launches, "ms": ms})
        );
    }
    Ok(())
}
