use burn::module::{Module, ParamGroup};
use burn_shard_backend::Target;

use crate::{
    Error, NamedParams,
    error::require,
    params::{Entry, Params},
    tensor::AnyTensor,
};

/// The tensors of a weight's size that the update of its average holds on the way.
const SCRATCH: u64 = 2;

/// An exponential moving average of a module's weights, sharded as they are.
///
/// The average is a [module](Ema::module) of the same type, in inference mode. So it takes the trained
/// module's place in any evaluation with no weights copied in or out, and is saved like any module.
///
/// Weights are averaged in at least `f32`, since in half precision a small step would round to nothing.
/// Buffers, such as a batch norm's statistics, are copied. A weight that has been frozen from the start
/// takes no memory of its own.
///
/// ```
/// use burn::{nn::LinearConfig, prelude::*};
/// use burn_shard::{AdamWConfig, Checkpoint, Checkpoints, Ema, Gradients, Mesh, Snapshot};
///
/// let mesh = Mesh::cpu(3)?;
/// let device = mesh.device().autodiff();
/// let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// let mut optimizer = AdamWConfig::new().init();
/// let mut ema = Ema::new(&model)?;
/// for _ in 0..3 {
///     let loss = model.forward(Tensor::<2>::ones([4, 8], &device)).mean();
///     let grads = Gradients::of(&model, loss.backward());
///     model = optimizer.step(1e-2, model, grads)?;
///     ema.update(0.99, &model)?;
/// }
/// let averaged = ema.module().forward(Tensor::<2>::ones([4, 8], &mesh.device()));
///
/// # let run = tempfile::tempdir()?;
/// let snapshot = Snapshot::of(&model)?.with_part("ema", Snapshot::of(ema.module())?)?;
/// Checkpoints::new(run.path()).write(3, snapshot)?;
/// Checkpoint::open(run.path())?.part("ema")?.load_weights(ema.module_mut())?;
/// let finished = ema.into_module();
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Ema<M> {
    average: M,
}

impl<M: Module> Ema<M> {
    /// Starts at the module's present weights, which are initialised if they are lazy.
    pub fn new(module: &M) -> Result<Self, Error> {
        Params::of(module)?;
        let mut average = module.valid();
        average.untie(ParamGroup::all())?;
        Params::edit(&mut average, |params| {
            for entry in params.entries.iter_mut().filter(|e| e.is_trainable()) {
                entry.set(entry.value().widened(), &entry.device());
            }
            Ok(())
        })?;
        Ok(Self { average })
    }

    /// Sets each weight of the average to `decay × average + (1 - decay) × weight`. Call it after each
    /// step. The decay may change between calls, as for a warm-up.
    ///
    /// The average stays on its own device, to which each weight is brought if it is elsewhere.
    ///
    /// # Errors
    ///
    /// If the decay is not from 0 to 1, the memory limit has no room, or the module's parameters no
    /// longer have the names and shapes of the average's. The average is then unchanged.
    pub fn update(&mut self, decay: f64, module: &M) -> Result<(), Error> {
        require("the average's decay", decay, 0.0..=1.0)?;
        let current = Params::of(module)?;
        Params::edit(&mut self.average, |average| {
            check_alike(average, &current)?;
            let _room = average.find_room(&current.indices(Entry::is_trainable), SCRATCH)?;
            for (own, entry) in average.entries.iter_mut().zip(&current.entries) {
                follow(own, entry, decay).map_err(|error| entry.error(error))?;
            }
            Ok(())
        })
    }

    /// The average.
    pub fn module(&self) -> &M {
        &self.average
    }

    /// The average, to load a checkpoint into it, or to move or resize it.
    pub fn module_mut(&mut self) -> &mut M {
        &mut self.average
    }

    /// Ends the averaging, and returns the average.
    pub fn into_module(self) -> M {
        self.average
    }
}

fn check_alike(average: &Params, current: &Params) -> Result<(), Error> {
    let unlike = "the module and its average no longer have the same parameters and ties: make \
                  a new `Ema`";
    for (own, entry) in average.entries.iter().zip(&current.entries) {
        if !own.names().eq(entry.names()) {
            return Err(entry.error(unlike));
        }
        if own.shape != entry.shape {
            return Err(entry.error(format!(
                "its shape is {:?}, but its average has {:?}: resize `Ema::module_mut` too",
                entry.shape, own.shape
            )));
        }
    }
    let added = current.entries.get(average.entries.len());
    let unpaired = added.or(average.entries.get(current.entries.len()));
    unpaired.map_or(Ok(()), |entry| Err(entry.error(unlike)))
}

fn follow(own: &mut Entry, entry: &Entry, decay: f64) -> Result<(), Error> {
    let device = own.device();
    if entry.packed().is_some() && entry.value().is_clone_of(&own.value()) {
        return Ok(());
    }
    let value = entry.wide_value().on(&device)?;
    if !entry.is_weight() || entry.frozen && value.equals(&own.wide_value())? {
        if value.device() == entry.value().device() {
            own.share_value_of(entry)?;
        } else if !entry.is_weight() {
            own.set(value, &device);
        }
        return Ok(());
    }
    let average = own.take().0.widened().float();
    let value = value.float().cast(average.dtype());
    // In this form, an element that equals its average keeps its bits.
    let step = (average.clone() - value) * (1.0 - decay);
    let average = AnyTensor::from(average - step);
    average.place(Target::Weight);
    own.set(average, &device);
    Ok(())
}
