//! A model with a batch norm, through bad batches, lack of memory and rollbacks. It must always equal one
//! on a plain device to which only the good things have happened.

use burn::{
    optim::{SgdConfig, momentum::MomentumConfig},
    prelude::*,
};
use burn_shard::{
    AdamWConfig, Checkpoints, FrozenSet, Gradients, Mesh, NamedParams, Optimizer, Part, Placement,
};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use crate::support::*;

const SHARE: u64 = 16 << 10;
const CALLS: u8 = 12;

#[derive(Clone, Copy, Debug)]
enum Event {
    Step(usize),
    FreezeNorm(bool),
    FreezeRow(usize),
    WriteMean(usize),
}

struct Run {
    model: Normed,
    optimizer: Optimizer,
}

impl Run {
    fn new(is_fused: bool) -> Self {
        let optimizer = match is_fused {
            // With the usual epsilon, rounding would decide the sign of some updates.
            true => AdamWConfig::new()
                .with_epsilon(1e-2)
                .with_weight_decay(0.5)
                .init(),
            false => SgdConfig::new()
                .with_momentum(Some(MomentumConfig::new()))
                .into(),
        };
        let model = Normed::new(&plain());
        Self { model, optimizer }
    }

    fn batch(&self, seed: usize) -> Tensor<2> {
        noise([5, 7], seed, &self.model.layer.weight.device())
    }

    /// Whether it was taken.
    fn step(&mut self, grads: Gradients) -> bool {
        let model = std::mem::replace(&mut self.model, Normed::new(&plain()));
        let stepped = self.optimizer.step(0.05, model, grads);
        let is_taken = stepped.is_ok();
        self.model = stepped.unwrap_or_else(|rejected| rejected.into_module());
        is_taken
    }

    fn undergo(&mut self, event: Event) {
        let model = &mut self.model;
        match event {
            Event::Step(seed) => assert!(self.step(self.model.gradients(self.batch(seed)))),
            Event::FreezeNorm(true) => model.freeze_matching(regex("norm")).unwrap(),
            Event::FreezeNorm(false) => model.unfreeze_matching(regex("norm")).unwrap(),
            Event::FreezeRow(row) => model
                .freeze_part(Part::of("layer.weight").slice(0, row..row + 1))
                .unwrap(),
            Event::WriteMean(seed) => {
                let values = noise([13], seed, &plain()).into_data();
                model.write_param("norm.running_mean", values).unwrap();
            }
        }
    }
}

/// Leaves about this many bytes on the fullest member.
fn ballast(mesh: &Mesh, spare: usize) -> Tensor<1> {
    let free = (SHARE - held(mesh).into_iter().max().unwrap()) as usize;
    let ballast = noise([(free - spare) / 4], 0, &mesh.device());
    mesh.place(&ballast, Placement::Replicated).unwrap();
    ballast
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        max_shrink_iters: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn only_the_good_steps_since_the_last_rollback_leave_a_trace(
        is_fused: bool,
        calls in vec((0..CALLS, 0..1000usize), 1..16),
    ) {
        let meshes = [3, 4].map(|members| Mesh::cpu(members).unwrap().with_memory_limit(members as u64 * SHARE).unwrap());
        let folder = tempfile::tempdir().unwrap();
        let checkpoints = Checkpoints::new(folder.path());
        let (mut run, mut mesh) = (Run::new(is_fused), &meshes[0]);
        run.model.move_to(&mesh.device()).unwrap();
        // What has happened, and for each checkpoint, its step and how much of that it has.
        let (mut history, mut saves) = (Vec::new(), Vec::<(u64, usize)>::new());

        for (call, n) in calls {
            let event = match call {
                0 | 1 => Some(Event::Step(n)),
                2 => Some(Event::FreezeNorm(n % 2 == 0)),
                3 => Some(Event::FreezeRow(n % 6)),
                4 => Some(Event::WriteMean(n)),
                _ => None,
            };
            event.into_iter().for_each(|event| run.undergo(event));
            history.extend(event);
            match call {
                5 | 6 => {
                    let outside = Tensor::from_ints([0, 99], &run.batch(n).device());
                    let bad = if call == 5 { run.batch(n) * f32::NAN } else { run.batch(n).select(0, outside) };
                    let mut grads = run.model.gradients(bad);
                    (0..n % 3).for_each(|seed| grads.merge(run.model.gradients(run.batch(seed))));
                    assert!(!run.step(grads));
                }
                7 | 8 => {
                    // The memory runs out in the passes, in the step, or not at all.
                    let early = (call == 7).then(|| ballast(mesh, 1000 + 4 * n));
                    let grads = run.model.gradients(run.batch(n));
                    let _ballast = early.unwrap_or_else(|| ballast(mesh, 2 * n));
                    history.extend(run.step(grads).then_some(Event::Step(n)));
                }
                9 => {
                    let step = saves.last().map_or(1, |(step, _)| step + 1);
                    checkpoints.save(step, &run.model, &run.optimizer).unwrap();
                    saves.push((step, history.len()));
                }
                10 if !saves.is_empty() => {
                    saves.truncate(1 + n % saves.len());
                    let (step, events) = saves[saves.len() - 1];
                    let checkpoint = checkpoints.roll_back(step).unwrap().with_frozen_set(FrozenSet::AsSaved);
                    checkpoint.load(&mut run.model, &mut run.optimizer).unwrap();
                    history.truncate(events);
                }
                11 => {
                    mesh = &meshes[n % 2];
                    run.model.move_to(&mesh.device()).unwrap();
                }
                _ => {}
            }
        }
        // A last step shows the optimizer's state and what is frozen.
        history.push(Event::Step(0));
        run.undergo(Event::Step(0));
        let mut want = Run::new(is_fused);
        history.into_iter().for_each(|event| want.undergo(event));
        assert_all_close(&weights(&run.model.valid()), &weights(&want.model.valid()), 1e-5);
        assert!(checkpoints.steps().unwrap().iter().eq(saves.iter().map(|(step, _)| step)));
    }
}
