use super::{
    Step, schedule,
    task::{Task, TaskInput, TaskKind},
};
use crate::random::Generator;

const WEIGHT: usize = 100;

#[derive(Default)]
struct Window(Vec<Task>);

impl Window {
    fn push(&mut self, kind: TaskKind, bytes: usize, inputs: &[Option<usize>]) -> Option<usize> {
        let input = |producer: &Option<usize>| TaskInput {
            producer: *producer,
            bytes: bytes / 4,
        };
        self.0.push(Task {
            kind,
            inputs: inputs.iter().map(input).collect(),
            bytes,
        });
        Some(self.0.len() - 1)
    }

    /// Each layer casts its weight, gathers it and multiplies. It then makes a gradient, sums it and
    /// adds it to an earlier one.
    fn backward(layers: usize) -> Vec<Task> {
        let mut window = Self::default();
        let mut dy = None;
        for _ in 0..layers {
            let partial = window.push(TaskKind::Batch, WEIGHT, &[dy]);
            let sum = window.push(TaskKind::Sum, WEIGHT, &[partial]);
            window.push(TaskKind::Weights, WEIGHT, &[None, sum]);
            let cast = window.push(TaskKind::Weights, WEIGHT, &[None]);
            let whole = window.push(TaskKind::Gather, WEIGHT, &[cast]);
            dy = window.push(TaskKind::Batch, WEIGHT, &[dy, whole]);
        }
        window.0
    }
}

fn is_collective(task: &Task) -> bool {
    matches!(
        task.kind,
        TaskKind::Gather | TaskKind::Sum | TaskKind::Exchange
    )
}

fn in_program_order(tasks: &[Task]) -> Vec<Step> {
    let steps = |(index, task)| match is_collective(task) {
        true => vec![Step::Start(vec![index]), Step::Finish(index)],
        false => vec![Step::Run(index)],
    };
    tasks.iter().enumerate().flat_map(steps).collect()
}

/// When a member is done, if a product and a weight's transfer each take a unit of time, and the
/// link carries one call after another.
fn duration(tasks: &[Task], steps: &[Step]) -> usize {
    let mut now = 0;
    let mut link_is_free = 0;
    let mut arrivals = vec![0; tasks.len()];
    for step in steps {
        match step {
            Step::Run(task) => now += usize::from(tasks[*task].kind == TaskKind::Batch),
            Step::Start(bucket) => {
                link_is_free = link_is_free.max(now) + bucket.len();
                for task in bucket {
                    arrivals[*task] = link_is_free;
                }
            }
            Step::Finish(task) => now = now.max(arrivals[*task]),
        }
    }
    now
}

fn calls(steps: &[Step]) -> usize {
    let starts = steps.iter().filter(|step| matches!(step, Step::Start(_)));
    starts.count()
}

#[test]
fn transfers_hide_behind_the_products() {
    // 80 products, and 80 transfers.
    let tasks = Window::backward(40);
    assert_eq!(duration(&tasks, &in_program_order(&tasks)), 160);
    for budget in [WEIGHT / 2, WEIGHT, 2 * WEIGHT] {
        let duration = duration(&tasks, &schedule(&tasks, budget, true));
        assert!(duration <= 88, "{duration} with {budget}");
    }
    assert!(duration(&tasks, &schedule(&tasks, WEIGHT, false)) >= 120);
}

#[test]
fn small_collectives_are_fused_up_to_the_budget() {
    let tasks = Window::backward(40);
    assert_eq!(calls(&schedule(&tasks, WEIGHT, true)), 80);
    assert_eq!(calls(&schedule(&tasks, 10 * WEIGHT, true)), 8);
}

#[test]
fn the_sums_of_a_norm_are_one_call() {
    let mut window = Window::default();
    let mut total = None;
    for _ in 0..50 {
        let squares = window.push(TaskKind::Other, 4, &[None]);
        let sum = window.push(TaskKind::Sum, 4, &[squares]);
        total = window.push(TaskKind::Other, 4, &[total, sum]);
    }
    assert_eq!(calls(&schedule(&window.0, 1000, true)), 1);
}

#[test]
fn at_most_two_buckets_of_each_kind_are_under_way() {
    let tasks = Window::backward(40);
    for kind in [TaskKind::Gather, TaskKind::Sum] {
        let is_of_kind = |task: &usize| tasks[*task].kind == kind;
        let mut under_way = 0;
        for step in schedule(&tasks, 3 * WEIGHT, true) {
            match step {
                // A partial result is held from the moment that it is made.
                Step::Run(task) if kind == TaskKind::Sum && task % 6 == 0 => under_way += 1,
                Step::Start(bucket) if kind == TaskKind::Gather => {
                    under_way += bucket.into_iter().filter(is_of_kind).count();
                }
                Step::Finish(task) if is_of_kind(&task) => under_way -= 1,
                _ => {}
            }
            assert!(under_way <= 6, "{under_way} of {kind:?}");
        }
    }
}

#[test]
fn postponed_work_keeps_no_more_alive_than_the_budget() {
    let mut window = Window::default();
    let sum = window.push(TaskKind::Sum, 4, &[None]);
    for _ in 0..20 {
        let large = window.push(TaskKind::Weights, 4 * WEIGHT, &[]);
        window.push(TaskKind::Weights, 4 * WEIGHT, &[large, sum]);
    }
    let steps = schedule(&window.0, 3 * WEIGHT, true);
    let finish = steps.iter().position(|step| *step == Step::Finish(0));
    assert_eq!(finish, Some(5), "{steps:?}");
}

#[test]
fn no_partial_result_waits_while_a_large_weights_gradient_is_made() {
    let mut window = Window::default();
    window.push(TaskKind::Sum, WEIGHT, &[None]);
    window.push(TaskKind::Weights, 20 * WEIGHT, &[None]);
    let steps = schedule(&window.0, 10 * WEIGHT, false);
    assert_eq!(steps[..2], [Step::Start(vec![0]), Step::Run(1)]);
}

#[test]
fn any_window_completes_each_task_once_and_after_its_inputs() {
    use TaskKind::*;
    let mut draws = Generator::new(0);
    for _ in 0..2000 {
        let mut window = Window::default();
        for index in 0..draws.below(40) {
            let kind = [Batch, Weights, Weights, Other, Gather, Sum, Exchange][draws.below(7)];
            let inputs: Vec<_> = (0..draws.below(3))
                .map(|_| index.checked_sub(1 + draws.below(8)))
                .collect();
            window.push(kind, draws.below(WEIGHT), &inputs);
        }
        let tasks = window.0;
        let mut begun = vec![false; tasks.len()];
        let mut done = vec![false; tasks.len()];
        for step in schedule(&tasks, draws.below(4 * WEIGHT), draws.below(2) == 0) {
            let beginning = match &step {
                Step::Run(task) => vec![*task],
                Step::Start(bucket) => bucket.clone(),
                Step::Finish(_) => Vec::new(),
            };
            for task in beginning {
                assert_eq!(is_collective(&tasks[task]), matches!(step, Step::Start(_)));
                assert!(!begun[task] && tasks[task].producers().all(|input| done[input]));
                begun[task] = true;
            }
            if let Step::Run(task) | Step::Finish(task) = step {
                assert!(begun[task] && !done[task]);
                done[task] = true;
            }
        }
        assert!(done.iter().all(|done| *done), "{tasks:?}");
    }
}
