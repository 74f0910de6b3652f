use burn::{
    module::{Module, ParamGroup},
    tensor::{DType, Tensor, TensorData},
};
use burn_shard_kernels::AddNoise;
use xxhash_rust::xxh3::xxh3_64;

use super::trainable;
use crate::{
    Error, GroupConfig,
    compat::groups::Selector,
    download,
    error::require,
    optim::Groups,
    params::{Entry, Params, PerUse},
    tensor::AnyTensor,
};

/// The tensors of a weight's size that its update makes on the way, with a mask.
const SCRATCH: u64 = 2;

/// MeZO (Malladi et al., 2023): training from two forward passes a step, with no gradients and no
/// optimizer state.
///
/// With `z` standard normal, `c = (L(w + eps z) - L(w - eps z)) / 2 eps` and the update is
/// `w - lr (c z + decay w)`. `z` is a function of the seed, the step, the weight's name and the
/// element's index, so it is the same on any device. It is added each time that a weight is used:
/// there is no second copy of the weights, and nothing to undo.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// use burn::{module::ParamGroup, nn::Linear};
/// use burn_shard::{GroupConfig, Mezo};
///
/// let mezo = Mezo::new(42)
///     .with_eps(1e-2)
///     .with_weight_decay(0.1)
///     .with_params(ParamGroup::all())
///     .with_group(ParamGroup::from_path("bias"), GroupConfig::new().with_lr_scale(10.0));
/// mezo.check(&model)?;
/// let x = Tensor::<2>::ones([4, 8], &mesh.device());
/// let loss = |model: &Linear| model.forward(x.clone()).square().mean();
/// let measured = mezo.step(1, 1e-3, &mut model, loss)?;
/// println!("a slope of {} along {}", measured.slope, mezo.direction(1, &model, "bias")?);
/// # Ok::<(), burn_shard::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Mezo {
    seed: u64,
    eps: f64,
    weight_decay: f64,
    params: Option<Selector>,
    groups: Groups,
}

/// What a step measured. [`Mezo`] has an example.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct MezoStep {
    /// The losses at `w + eps z` and at `w - eps z`.
    pub losses: [f64; 2],
    /// `c`, the estimate of the gradient's product with `z`.
    pub slope: f64,
}

impl Mezo {
    /// An `eps` of 1e-3, no decay, and every trainable weight.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            eps: 1e-3,
            weight_decay: 0.0,
            params: None,
            groups: Groups::default(),
        }
    }

    /// Sets the size of the two moves.
    #[must_use]
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Sets the decay of weights with two or more dimensions.
    #[must_use]
    pub fn with_weight_decay(mut self, weight_decay: f64) -> Self {
        self.weight_decay = weight_decay;
        self
    }

    /// Trains only the trainable weights in this group.
    #[must_use]
    pub fn with_params(mut self, params: ParamGroup) -> Self {
        self.params = Some(params.into());
        self
    }

    /// Gives a group of weights its own learning rate or decay, as
    /// [`Optimizer::with_group`](crate::Optimizer::with_group) does. It cannot have an optimizer.
    #[must_use]
    pub fn with_group(mut self, group: ParamGroup, config: GroupConfig) -> Self {
        self.groups.push(group, config);
        self
    }

    /// Checks the settings against a module, as a step does first.
    pub fn check<M: Module>(&self, module: &M) -> Result<(), Error> {
        self.chosen(&Params::of(module)?).map(drop)
    }

    /// Takes the step with this number. `loss` gets the module in inference mode, so its batch must
    /// be without autodiff too, and returns one number. If it is not finite, no weight changes.
    pub fn step<M: Module>(
        &self,
        step: u64,
        lr: f64,
        module: &mut M,
        mut loss: impl FnMut(&M) -> Tensor<1>,
    ) -> Result<MezoStep, Error> {
        require("the learning rate", lr, 0.0..f64::INFINITY)?;
        let chosen = self.chosen(&Params::of(module)?)?;
        let mut losses = [0.0; 2];
        for (value, scale) in losses.iter_mut().zip([self.eps, -self.eps]) {
            let inference = module.valid();
            let mut params = Params::of(&inference)?;
            for index in &chosen {
                let noise = self.noise(step, &params.entries[*index], scale, 1.0);
                params.entries[*index].at_each_use(noise);
            }
            let measured = download(&loss(&params.into_clone_of(&inference)))?;
            *value = measured.iter::<f64>().sum();
            require("a perturbed loss", *value, f64::MIN..=f64::MAX)?;
        }
        let slope = (losses[0] - losses[1]) / (2.0 * self.eps);
        Params::edit(module, |params| {
            params.store_deferred();
            let configs = self.groups.assign(params)?;
            let _room = params.find_room(&chosen, SCRATCH)?;
            for index in chosen {
                let entry = &mut params.entries[index];
                let config = configs[index];
                let lr = lr * config.map_or(1.0, |config| config.lr_scale);
                let decay = match config.and_then(|config| config.weight_decay) {
                    Some(decay) => decay,
                    None if entry.shape.len() >= 2 => self.weight_decay,
                    None => 0.0,
                };
                if lr * slope != 0.0 || lr * decay != 0.0 {
                    let home = entry.mask().map(|_| entry.value().placement());
                    let home = home.transpose()?;
                    let (weight, context) = entry.take();
                    let update = self.noise(step, entry, -lr * slope, 1.0 - lr * decay);
                    let weight = update.apply(weight, entry.mask());
                    if let Some(home) = home {
                        weight.place_as(home);
                    }
                    entry.set(weight, &context);
                }
            }
            Ok(MezoStep { losses, slope })
        })
    }

    /// Returns the `z` of one weight at one step. It is zero where the weight is frozen.
    pub fn direction<M: Module>(
        &self,
        step: u64,
        module: &M,
        name: &str,
    ) -> Result<TensorData, Error> {
        let params = Params::of(module)?;
        let index = params.find(name)?;
        let entry = &params.entries[index];
        if !self.chosen(&params)?.contains(&index) {
            return Err(entry.error("it is not among the weights that MeZO trains"));
        }
        let zeros = AnyTensor::zeros(&entry.shape, entry.dtype(), &entry.device());
        zeros.place_as(entry.value().placement()?);
        let noise = self.noise(step, entry, 1.0, 1.0);
        noise.apply(zeros, entry.mask()).download()
    }

    fn chosen(&self, params: &Params) -> Result<Vec<usize>, Error> {
        let positive = f64::MIN_POSITIVE..f64::INFINITY;
        require("the perturbation's eps", self.eps, positive)?;
        require("the weight decay", self.weight_decay, 0.0..f64::INFINITY)?;
        if self.groups.configs().any(|own| own.optimizer.is_some()) {
            let reason = "MeZO has no gradients to give to a group's optimizer";
            return Err(Error::invalid(reason));
        }
        self.groups.assign(params)?;
        let chosen = trainable(params, self.params.as_ref())?;
        let mut entries = chosen.iter().map(|index| &params.entries[*index]);
        match entries.find(|entry| matches!(entry.dtype(), DType::F16 | DType::BF16)) {
            Some(entry) => Err(entry.error(
                "it is in half precision, in which MeZO's small moves round to nothing: hold it in F32",
            )),
            None => Ok(chosen),
        }
    }

    fn noise(&self, step: u64, entry: &Entry, scale: f64, shrink: f64) -> PerUse {
        let mut key = [self.seed.to_le_bytes(), step.to_le_bytes()].concat();
        key.extend(entry.name().as_bytes());
        PerUse::AddNoise(AddNoise::new(xxh3_64(&key), scale, shrink))
    }
}
