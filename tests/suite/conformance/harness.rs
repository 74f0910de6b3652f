use std::panic::Location;

use burn::{
    prelude::*,
    tensor::{DType, Gradients, kind::Autodiff},
};
use burn_shard::{Mesh, Partition, Placement, download};

use crate::support::{assert_close, difference, floats, hash, indices, noise, relative_error};

/// A small program. It takes its inputs from a [`Run`], and gives that run its results.
pub struct Case {
    pub name: &'static str,
    /// Whether Burn can differentiate all of it.
    pub differentiable: bool,
    pub body: fn(&mut Run<'_>),
}

/// Declares `CASES` from rows of `values "name" => body;` and `gradients "name" => body;`.
macro_rules! cases {
    ($($mode:ident $name:literal => $body:expr;)+) => {
        pub const CASES: &[super::Case] = &[$(super::Case {
            name: $name,
            differentiable: cases!(@$mode),
            body: $body,
        }),+];
    };
    (@values) => { false };
    (@gradients) => { true };
}
pub(super) use cases;

#[derive(Clone, Copy, PartialEq)]
pub enum Sweep {
    /// Each placement of each input on each number of members, the other inputs being placed at
    /// random; and on three members, each pair of placements of the first two inputs.
    Full,
    /// A few random placements on three members, for devices that compile a kernel for each shape.
    Sample,
}

const TOLERANCE: f64 = 2e-5;

type Results = Vec<(String, TensorData)>;
type GradientOf = Box<dyn Fn(&Gradients) -> Option<TensorData>>;

pub struct Run<'a> {
    pub device: Device,
    /// The mesh, and for each input a placement, or `Deferred` to leave it as it was made.
    placements: Option<(&'a Mesh, &'a [Placement])>,
    /// Whether float inputs are the results of products, and their gradients too small for `f16`.
    follows_products: bool,
    shapes: Vec<Vec<usize>>,
    leaves: Vec<GradientOf>,
    losses: Vec<Tensor<1>>,
    results: Results,
}

impl Run<'_> {
    /// Values in (-1, 1).
    pub fn float<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        self.leaf(noise(shape, self.shapes.len(), &self.device))
    }

    /// Values in (0.5, 1.5).
    pub fn positive<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        self.leaf(noise(shape, self.shapes.len(), &self.device) * 0.5 + 1.0)
    }

    /// Values in `0..bound`.
    pub fn int<const D: usize>(&mut self, shape: [usize; D], bound: usize) -> Tensor<D, Int> {
        self.input(indices(shape, bound, self.shapes.len(), &self.device))
    }

    pub fn bool<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D, Bool> {
        self.input(indices(shape, 2, self.shapes.len(), &self.device).bool())
    }

    pub fn input<const D: usize, K: Autodiff>(&mut self, tensor: Tensor<D, K>) -> Tensor<D, K> {
        if let Some((mesh, placements)) = self.placements {
            let placement = placements[self.shapes.len()].clone();
            if placement != Placement::Deferred {
                mesh.place(&tensor, placement).unwrap();
            }
        }
        self.shapes.push(tensor.dims().to_vec());
        tensor
    }

    fn leaf<const D: usize>(&mut self, mut tensor: Tensor<D>) -> Tensor<D> {
        if self.follows_products {
            tensor = (tensor * 256.0).round() / 256.0;
        }
        let mut leaf = tensor.set_require_grad(self.device.is_autodiff());
        let kept = leaf.clone();
        self.leaves.push(Box::new(move |grads| {
            Some(download(&kept.grad(grads)?).unwrap())
        }));
        if self.follows_products && leaf.shape().num_elements() > 0 {
            let mut pairs = leaf.clone().reshape([-1, 1]).repeat_dim(1, 2);
            if let Some((mesh, _)) = self.placements {
                pairs = mesh.split(pairs);
            }
            let first = Tensor::from_floats([[1.0], [0.0]], &self.device);
            leaf = pairs.matmul(first).reshape(leaf.dims());
        }
        self.input(leaf)
    }

    /// Records a result, and makes it a part of the loss.
    #[track_caller]
    pub fn check<const D: usize, K: Autodiff>(&mut self, tensor: Tensor<D, K>) {
        let place = format!("result {} at {}", self.results.len(), Location::caller());
        let data = download(&tensor).unwrap_or_else(|error| {
            panic!(
                "{place} with {:?}: {error}",
                self.placements.map(|(_, all)| all)
            )
        });
        self.results.push((place, data));
        if tensor.dtype() == DType::F32 && self.device.is_autodiff() {
            let tensor = Tensor::<D>::from_dispatch(tensor.into_dispatch());
            let weights = noise(tensor.dims(), self.results.len() + 50, &self.device);
            self.losses.push((tensor * weights).sum());
        }
    }
}

impl Case {
    fn run(
        &self,
        device: &Device,
        placements: Option<(&Mesh, &[Placement])>,
    ) -> (Vec<Vec<usize>>, Results) {
        self.run_with(device, placements, false)
    }

    fn run_with(
        &self,
        device: &Device,
        placements: Option<(&Mesh, &[Placement])>,
        follows_products: bool,
    ) -> (Vec<Vec<usize>>, Results) {
        let mut run = Run {
            device: device.clone(),
            placements,
            follows_products,
            shapes: Vec::new(),
            leaves: Vec::new(),
            losses: Vec::new(),
            results: Vec::new(),
        };
        (self.body)(&mut run);
        if let Some(loss) = run.losses.into_iter().reduce(Tensor::add) {
            let grads = (loss * if follows_products { 1e-12 } else { 1.0 }).backward();
            for (index, gradient) in run.leaves.iter().enumerate() {
                let what = format!("the gradient of float input {index}");
                run.results
                    .extend(gradient(&grads).map(|data| (what, data)));
            }
        }
        (run.shapes, run.results)
    }

    /// Without autodiff too, because autodiff decomposes some ops, such as softmax and attention.
    fn devices(&self, device: Device) -> impl Iterator<Item = Device> {
        let autodiff = self.differentiable.then(|| device.clone().autodiff());
        [device].into_iter().chain(autodiff)
    }

    #[allow(dead_code, reason = "only the target `mpi` has two meshes to compare")]
    pub fn assert_same_bits(&self, meshes: [&Mesh; 2], sweep: Sweep) {
        for plain in self.devices(Device::flex()) {
            let (shapes, _) = self.run(&plain, None);
            for placements in choices(&shapes, meshes[0].members().len(), sweep) {
                let [got, want] = meshes.map(|mesh| {
                    let device = mesh.device().with_autodiff_context_from(&plain);
                    let (_, results) = self.run(&device, Some((mesh, &placements)));
                    let bits = |(what, data): (_, TensorData)| (what, data.as_bytes().to_vec());
                    results.into_iter().map(bits).collect::<Vec<_>>()
                });
                assert_eq!(got, want, "{} with {placements:?}", self.name);
            }
        }
    }

    /// Returns the results that are further than `tolerance` from a plain device's, on a mesh with autocast.
    #[allow(dead_code, reason = "only the target `suite` calls it")]
    pub fn errors_under_autocast(&self, mesh: &Mesh, tolerance: f64) -> Vec<String> {
        let mut errors = Vec::new();
        for plain in self.devices(Device::flex()) {
            let (shapes, want) = self.run_with(&plain, None, true);
            let device = mesh.device().with_autodiff_context_from(&plain);
            for placements in choices(&shapes, mesh.members().len(), Sweep::Sample) {
                let (_, got) = self.run_with(&device, Some((mesh, &placements)), true);
                assert_eq!(got.len(), want.len(), "{} with {placements:?}", self.name);
                for ((what, got), (_, want)) in got.iter().zip(&want) {
                    let error = relative_error(&floats(got), &floats(want));
                    if difference(got, want, 0.0).is_some() && (error.is_nan() || error > tolerance)
                    {
                        errors.push(format!("{}: {what} is off by {error}", self.name));
                    }
                }
            }
        }
        errors
    }

    pub fn call_ops(&self, mesh: &Mesh) {
        for device in self.devices(mesh.device()) {
            self.run(&device, None);
        }
    }
}

/// The members take turns among the `devices`, and the first of them is the reference. A result
/// that differs from it must match that of the `second_reference`.
pub fn sweep(cases: &[Case], devices: &[Device], second_reference: Option<Device>, sweep: Sweep) {
    let counts = if sweep == Sweep::Full { 1..=5 } else { 3..=3 };
    let mesh = |count| Mesh::new(devices.iter().cycle().take(count).cloned()).unwrap();
    let meshes: Vec<_> = counts.map(mesh).collect();
    sweep_on(cases, &meshes, second_reference, sweep);
}

/// The same on meshes that exist, whose first member is the reference.
pub fn sweep_on(cases: &[Case], meshes: &[Mesh], second_reference: Option<Device>, sweep: Sweep) {
    for case in cases {
        for plain in case.devices(meshes[0].members()[0].clone()) {
            let (shapes, want) = case.run(&plain, None);
            assert!(!want.is_empty(), "{} checks nothing", case.name);
            let second = (second_reference.clone())
                .map(|device| case.run(&device.with_autodiff_context_from(&plain), None).1);
            for mesh in meshes {
                let device = mesh.device().with_autodiff_context_from(&plain);
                for placements in choices(&shapes, mesh.members().len(), sweep) {
                    let (_, got) = case.run(&device, Some((mesh, &placements)));
                    let shown: Vec<_> = placements.iter().map(Placement::to_string).collect();
                    assert_eq!(got.len(), want.len(), "{} with {shown:?}", case.name);
                    for (index, (what, got)) in got.iter().enumerate() {
                        let what = format!("{}: {what} with {shown:?}", case.name);
                        let matches =
                            |want: &&Results| difference(got, &want[index].1, TOLERANCE).is_none();
                        let want = second.as_ref().filter(matches).unwrap_or(&want);
                        assert_close(got, &want[index].1, TOLERANCE, &what);
                    }
                }
            }
        }
    }
}

/// The placements of all inputs, for each run of a case.
fn choices(shapes: &[Vec<usize>], members: usize, sweep: Sweep) -> Vec<Vec<Placement>> {
    let kinds = |input: usize| 2 + 2 * shapes[input].len() + span_dims(&shapes[input]).len();
    // Each entry fixes the kind of placement of some inputs.
    let mut fixed: Vec<Vec<(usize, usize)>> = Vec::new();
    if sweep == Sweep::Sample {
        fixed.resize(3, Vec::new());
    } else {
        for input in 0..shapes.len() {
            fixed.extend((0..kinds(input)).map(|kind| vec![(input, kind)]));
        }
        if members == 3 && shapes.len() >= 2 {
            for first in 0..kinds(0) {
                fixed.extend((0..kinds(1)).map(|second| vec![(0, first), (1, second)]));
            }
        }
        fixed.push(Vec::new());
    }
    let run = |(run, fixed): (usize, Vec<(usize, usize)>)| {
        let input = |(input, shape): (usize, &Vec<usize>)| {
            let seed = hash(run * 8 + members, input);
            let kind = fixed.iter().find(|(index, _)| *index == input);
            placement(
                kind.map_or(seed % kinds(input), |(_, kind)| *kind),
                shape,
                members,
                seed,
            )
        };
        shapes.iter().enumerate().map(input).collect()
    };
    fixed.into_iter().enumerate().map(run).collect()
}

/// The `kind`th placement of a shape, with slices cut at random: uneven, and often empty.
fn placement(kind: usize, shape: &[usize], members: usize, seed: usize) -> Placement {
    if kind == 0 {
        return Placement::Deferred;
    }
    if kind == 1 || shape.contains(&0) {
        return Placement::Replicated;
    }
    if let Some(nth) = kind.checked_sub(2 + 2 * shape.len()) {
        let (rows, tokens) = span_dims(shape)[nth];
        let lens = lens(shape[rows] * shape[tokens], members, seed);
        return Placement::Split(Partition::spans(rows, tokens, shape[tokens], lens));
    }
    let dim = kind / 2 - 1;
    let lens = lens(shape[dim], members, seed);
    [Placement::Split, Placement::Stored][kind % 2](Partition::new(dim, lens))
}

/// The dimensions of rows and of tokens that spans are tried on: as a batch has them, and as the
/// permutations of attention leave them.
fn span_dims(shape: &[usize]) -> Vec<(usize, usize)> {
    let pairs = [(0, 1), (0, 2), (1, 0)].into_iter();
    let fits = |(rows, tokens): &(usize, usize)| *rows.max(tokens) < shape.len();
    pairs.filter(fits).collect()
}

fn lens(total: usize, members: usize, seed: usize) -> Vec<usize> {
    let mut lens = vec![0; members];
    for index in 0..total {
        lens[hash(seed, index) % members] += 1;
    }
    lens
}
