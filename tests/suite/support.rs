//! What the tests share: inputs that are the same on every device, and comparisons.

use std::{collections::BTreeMap, path::Path};

use burn::{
    backend::DispatchTensor,
    module::{ModuleMapper, ModuleVisitor, Param, ParamGroup, ParamId},
    nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig},
    optim::GradientsParams,
    prelude::*,
    tensor::{DType, FloatDType, activation::tanh},
};
use burn_shard::{
    AdamWConfig, Gradients, Mesh, NamedParams, Offload, Optimizer, Placement, Policy, download,
};
use burn_shard_llm::Pretrained;

/// A fixed pseudo-random number for a pair of integers.
pub fn hash(first: usize, second: usize) -> usize {
    let mut state = (first as u64) << 32 ^ second as u64 ^ 0x5851_f42d_4c95_7f2d;
    for _ in 0..3 {
        state = (state ^ state >> 29).wrapping_mul(0xd6e8_feb8_6659_fd93);
    }
    (state >> 33) as usize
}

/// Values in (-1, 1) that depend only on the shape and the seed.
pub fn noise<const D: usize>(shape: [usize; D], seed: usize, device: &Device) -> Tensor<D> {
    let value = |index| ((hash(seed, index) % 1_000_000) as f32 + 0.5) / 500_000.0 - 1.0;
    let values = (0..shape.iter().product()).map(value).collect();
    Tensor::from_data(TensorData::new::<f32, _>(values, shape), device)
}

/// Values in `0..bound`.
pub fn indices<const D: usize>(
    shape: [usize; D],
    bound: usize,
    seed: usize,
    device: &Device,
) -> Tensor<D, Int> {
    let value = |index| (hash(seed, index) % bound) as i32;
    let values = (0..shape.iter().product()).map(value).collect();
    Tensor::from_data(TensorData::new::<i32, _>(values, shape), device)
}

/// One of the tiny models in `cases`, whose vocabulary has 263 tokens.
pub fn open(name: &str) -> Pretrained {
    Pretrained::open(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("cases")
            .join(name),
    )
    .unwrap()
}

pub fn plain() -> Device {
    Device::flex().autodiff()
}

pub fn on_disk() -> Offload {
    Offload::Folder(env!("CARGO_TARGET_TMPDIR").into())
}

/// A mesh with all its state on the disk.
pub fn offloading(members: usize) -> Mesh {
    Mesh::cpu(members).unwrap().with_offload(on_disk()).unwrap()
}

/// Fails unless the shapes are equal and every value is within `tolerance` of the wanted one,
/// relative to that value if it is above 1.
#[track_caller]
pub fn assert_close(got: &TensorData, want: &TensorData, tolerance: f64, what: &str) {
    if let Some(difference) = difference(got, want, tolerance) {
        panic!("{what}: {difference}");
    }
}

/// Why [`assert_close`] would fail.
pub fn difference(got: &TensorData, want: &TensorData, tolerance: f64) -> Option<String> {
    // Flex returns some indices as `I64` where Burn's IR, which a mesh follows, declares `I32`.
    let is_index = got.dtype().is_int() && want.dtype() == DType::I64;
    if got.shape() != want.shape() || got.dtype() != want.dtype() && !is_index {
        let [got, want] = [got, want].map(|data| (data.shape(), data.dtype()));
        return Some(format!("it is {got:?}, not {want:?}"));
    }
    let mut pairs = got.iter::<f64>().zip(want.iter::<f64>()).enumerate();
    pairs.find_map(|(index, (got, want))| {
        let same = got == want || got.is_nan() && want.is_nan();
        let close = want.is_finite() && (got - want).abs() <= tolerance * want.abs().max(1.0);
        (!same && !close).then(|| format!("element {index} is {got}, not {want}"))
    })
}

pub type Named = BTreeMap<String, TensorData>;

#[track_caller]
pub fn assert_all_close(got: &Named, want: &Named, tolerance: f64) {
    assert!(!want.is_empty());
    assert!(
        got.keys().eq(want.keys()),
        "{:?} != {:?}",
        got.keys(),
        want.keys()
    );
    for (name, want) in want {
        assert_close(&got[name], want, tolerance, name);
    }
}

/// Burn's gradients or ours.
pub trait GradientSource {
    fn erased(&self, id: ParamId, rank: usize) -> Option<DispatchTensor>;
}

macro_rules! gradient_source {
    ($($source:ty),*) => {
        $(impl GradientSource for $source {
            fn erased(&self, id: ParamId, rank: usize) -> Option<DispatchTensor> {
                match rank {
                    1 => self.get::<1>(id).map(Tensor::into_dispatch),
                    2 => self.get::<2>(id).map(Tensor::into_dispatch),
                    3 => self.get::<3>(id).map(Tensor::into_dispatch),
                    _ => self.get::<4>(id).map(Tensor::into_dispatch),
                }
            }
        })*
    };
}
gradient_source!(Gradients, GradientsParams);

/// Gives `visit` the path of every float parameter, with its value or, given `grads`, its gradient.
struct Walk<'a, F> {
    path: Vec<String>,
    grads: Option<&'a dyn GradientSource>,
    visit: F,
}

/// Something to do with a tensor of any rank.
trait Visit {
    fn tensor<const D: usize>(&mut self, name: String, tensor: Tensor<D>);
}

impl<F: Visit> ModuleVisitor for Walk<'_, F> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let tensor = self.grads.map_or_else(
            || Some(param.base()),
            |grads| grads.erased(param.id, D).map(Tensor::from_dispatch),
        );
        if let Some(tensor) = tensor {
            self.visit.tensor(self.path.join("."), tensor);
        }
    }
}

fn walk<F: Visit>(module: &impl Module, grads: Option<&dyn GradientSource>, visit: F) -> F {
    let path = Vec::new();
    let mut walk = Walk { path, grads, visit };
    module.visit(&mut walk);
    walk.visit
}

impl Visit for Named {
    fn tensor<const D: usize>(&mut self, name: String, tensor: Tensor<D>) {
        self.insert(name, download(&tensor).unwrap());
    }
}

/// Every parameter and running statistic by its path.
pub fn weights(module: &impl Module) -> Named {
    walk(module, None, Named::new())
}

pub fn gradients(module: &impl Module, grads: &Gradients) -> Named {
    walk(module, Some(grads), Named::new())
}

struct NoneWhole<'a>(&'a Mesh, usize);

impl Visit for NoneWhole<'_> {
    fn tensor<const D: usize>(&mut self, name: String, tensor: Tensor<D>) {
        if tensor.dims().iter().filter(|len| **len > 1).count() >= 2 {
            let placement = self.0.placement(&tensor).unwrap();
            assert!(
                is_spread(&placement),
                "{name} {:?} is {placement}",
                tensor.dims()
            );
            self.1 += 1;
        }
    }
}

/// Whether at least two members hold a part.
pub fn is_spread(placement: &Placement) -> bool {
    let holders = |p: &burn_shard::Partition| p.ranges().filter(|r| !r.is_empty()).count();
    placement
        .partition()
        .is_some_and(|partition| holders(partition) > 1)
}

/// Fails if a member holds all of a weight matrix or, given `grads`, of its gradient.
pub fn assert_none_whole(mesh: &Mesh, module: &impl Module, grads: Option<&dyn GradientSource>) {
    assert!(walk(module, grads, NoneWhole(mesh, 0)).1 > 0);
}

/// The bytes that each member holds.
pub fn held(mesh: &Mesh) -> Vec<u64> {
    let members = mesh.report().unwrap().members;
    members.iter().map(|member| member.held_bytes).collect()
}

/// Replaces every trainable weight by values that are the same on any device.
pub fn seeded<M: Module>(module: M) -> M {
    struct Seeder(usize);
    impl ModuleMapper for Seeder {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            self.0 += 1;
            if !param.is_require_grad() {
                return param;
            }
            param.map(|old| (noise(old.dims(), self.0, &old.device()) * 0.4).require_grad())
        }
    }
    module.map(&mut Seeder(100))
}

pub struct Halve;

impl ModuleMapper for Halve {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let is_trainable = param.is_require_grad();
        param.map(|value| (value / 2.0).detach().set_require_grad(is_trainable))
    }
}

/// Holds every weight in another dtype.
pub struct Cast(pub FloatDType);

impl ModuleMapper for Cast {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|value| value.cast(self.0).detach().require_grad())
    }
}

/// Sizes that no member count from 2 to 5 divides.
#[derive(Module, Debug)]
pub struct Mlp {
    pub hidden: Linear,
    pub output: Linear,
}

impl Mlp {
    pub fn new(device: &Device) -> Self {
        seeded(Self {
            hidden: LinearConfig::new(7, 13).init(device),
            output: LinearConfig::new(13, 11).init(device),
        })
    }

    pub fn loss(&self, x: Tensor<2>) -> Tensor<1> {
        self.output
            .forward(tanh(self.hidden.forward(x)))
            .square()
            .mean()
    }

    pub fn gradients(&self, x: Tensor<2>) -> Gradients {
        Gradients::of(self, self.loss(x).backward())
    }
}

/// A way to put a module on a device, and that device with autodiff.
pub struct Site {
    pub mesh: Option<Mesh>,
    pub device: Device,
    policy: Policy,
}

impl Site {
    pub fn plain() -> Self {
        Self {
            mesh: None,
            device: plain(),
            policy: Policy::Stored,
        }
    }

    pub fn mesh(members: usize, policy: Policy) -> Self {
        Self::on(Mesh::cpu(members).unwrap(), policy)
    }

    pub fn on(mesh: Mesh, policy: Policy) -> Self {
        mesh.set_strict(true).unwrap();
        Self {
            device: mesh.device().autodiff(),
            mesh: Some(mesh),
            policy,
        }
    }

    /// A plain device, meshes under both policies, and one that offloads. None of them may fall back.
    pub fn all() -> Vec<Self> {
        vec![
            Self::plain(),
            Self::mesh(4, Policy::Stored),
            Self::mesh(3, Policy::Whole),
            Self::on(offloading(3), Policy::Stored),
            #[cfg(feature = "wgpu")]
            Self::on(
                Mesh::new(vec![Device::wgpu(Default::default()); 3]).unwrap(),
                Policy::Stored,
            ),
            #[cfg(feature = "cuda")]
            Self::on(Mesh::new(vec![Device::cuda(0); 3]).unwrap(), Policy::Stored),
        ]
    }

    pub fn put<M: Module>(&self, mut module: M) -> M {
        module.move_to(&self.device).unwrap();
        module.set_policy(ParamGroup::all(), self.policy).unwrap();
        module
    }

    pub fn mlp(&self) -> Mlp {
        self.put(Mlp::new(&plain()))
    }

    /// An input for [`Mlp`].
    pub fn batch(&self, seed: usize) -> Tensor<2> {
        self.split(noise([5, 7], seed, &self.device))
    }

    pub fn split<T: burn_shard::Batch>(&self, batch: T) -> T {
        self.mesh
            .iter()
            .fold(batch, |batch, mesh| mesh.split(batch))
    }

    pub fn train(
        &self,
        model: Mlp,
        optimizer: &mut Optimizer,
        steps: std::ops::Range<usize>,
    ) -> Mlp {
        steps.fold(model, |model, step| {
            let grads = model.gradients(self.batch(step));
            optimizer.step(0.05, model, grads).unwrap()
        })
    }
}

pub fn adamw() -> Optimizer {
    AdamWConfig::new()
        .with_weight_decay(0.5)
        .init()
        .with_clip(0.3)
}

pub fn regex(pattern: &str) -> ParamGroup {
    ParamGroup::from_regex(pattern).unwrap()
}

pub fn floats(data: &TensorData) -> Vec<f32> {
    data.iter().collect()
}

#[track_caller]
pub fn assert_says<T>(result: Result<T, impl ToString>, expected: &str) {
    let Err(error) = result else {
        panic!("no error, where one was to say: {expected}");
    };
    assert!(
        error.to_string().contains(expected),
        "{}",
        error.to_string()
    );
}

/// Weights, running statistics and an integer counter.
#[derive(Module, Debug)]
pub struct Normed {
    pub layer: Linear,
    pub norm: BatchNorm,
    pub seen: Param<Tensor<1, Int>>,
}

impl Normed {
    pub fn new(device: &Device) -> Self {
        seeded(Self {
            layer: LinearConfig::new(7, 13).with_bias(false).init(device),
            norm: BatchNormConfig::new(13).init(device),
            seen: Param::initialized(ParamId::new(), Tensor::from_ints([0], device)),
        })
    }

    pub fn gradients(&self, x: Tensor<2>) -> Gradients {
        Gradients::of(
            self,
            tanh(self.norm.forward(self.layer.forward(x)))
                .mean()
                .backward(),
        )
    }
}

/// The distance between two vectors, over the length of the second.
pub fn relative_error(got: &[f32], want: &[f32]) -> f64 {
    assert_eq!(got.len(), want.len());
    let pairs = got
        .iter()
        .zip(want)
        .map(|(got, want)| [*got, *want].map(f64::from));
    let distance: f64 = pairs.clone().map(|[got, want]| (got - want).powi(2)).sum();
    (distance / pairs.map(|[_, want]| want * want).sum::<f64>()).sqrt()
}

pub fn joined(named: &Named) -> Vec<f32> {
    named.values().flat_map(floats).collect()
}
