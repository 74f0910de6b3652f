use burn::{
    module::{Module, ParamGroup, Quantizer},
    tensor::{Device, FloatDType, Tensor, TensorData},
};

use crate::{
    Error,
    params::{
        self, Constants, EntryKind, Fill, ParamData, ParamTable, Params, Part, Policy, Storage,
        View,
    },
    perturb::Perturbed,
    tensor::{AnyTensor, read_numbers, site},
};

/// Lists, reads, edits, freezes and moves the parameters of any module by name, on a mesh or on a
/// plain device.
///
/// A name is a parameter's path in the module. A call that fails names the parameter, and leaves the
/// module as it was.
///
/// Fields that are clones of one `Param` are *tied*: one weight with several names. If they have come
/// to differ, as an EMA or a frozen teacher does, or if a whole submodule is a clone of another, a call
/// fails until you [tie](NamedParams::tie) or [untie](NamedParams::untie) them.
///
/// ```
/// use burn::{module::ParamGroup, nn::LinearConfig, prelude::*};
/// use burn_shard::{Mesh, NamedParams, Part};
///
/// # fn main() -> Result<(), burn_shard::Error> {
/// let mesh = Mesh::cpu(3)?;
/// let mut layer = mesh.shard(LinearConfig::new(8, 5).init(&mesh.device().autodiff()))?;
/// let rows = Part::of("weight").slice(0, 2..4);
/// layer.write_param(rows.clone(), [[0.5; 5]; 2])?;
/// layer.edit_param(rows.clone(), |old: Tensor<2>| old * 2.0)?;
/// assert_eq!(layer.read_param(rows.clone())?, TensorData::from([[1.0f32; 5]; 2]));
///
/// layer.freeze_part(rows.clone())?;
/// layer.freeze_where("bias", [true, false, false, false, true])?;
/// assert_eq!(layer.param_table()?[0].frozen_elements, 10);
/// layer.unfreeze_part(rows)?;
/// layer.freeze_matching(ParamGroup::from_path("bias"))?;
/// layer.unfreeze_matching(ParamGroup::all())?;
/// # Ok(())
/// # }
/// ```
pub trait NamedParams: Module {
    /// Describes every weight and buffer. It initialises and gathers nothing.
    fn param_table(&self) -> Result<ParamTable, Error> {
        ParamTable::of(&Params::of(self)?)
    }

    /// Copies a weight or a buffer, or a part of one, to the host.
    fn read_param(&self, part: impl Into<Part>) -> Result<TensorData, Error> {
        Ok(self.read_params([part])?.remove(0))
    }

    /// [`NamedParams::read_param`] for each part, with one visit of the module.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # use burn_shard::NamedParams;
    /// let layer = LinearConfig::new(8, 5).init(&Device::flex());
    /// assert_eq!(layer.read_params(["weight", "bias"])?[1].num_elements(), 5);
    /// # Ok::<(), burn_shard::Error>(())
    /// ```
    fn read_params(
        &self,
        parts: impl IntoIterator<Item: Into<Part>>,
    ) -> Result<Vec<TensorData>, Error> {
        let params = Params::of(self)?;
        let read = |part: Part| {
            let entry = &params.entries[params.index_of(&part)?];
            part.in_value(entry)?.read(entry.wide_value())
        };
        parts.into_iter().map(Into::into).map(read).collect()
    }

    /// Loads from files that [`WeightFiles`](crate::WeightFiles) cannot read, one tensor at a time and
    /// straight into shards. `read` gets the first name of each weight and buffer, and returns `None` to
    /// leave it as it is. A lazy parameter is never initialised. An error leaves the earlier ones loaded.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # let mesh = burn_shard::Mesh::cpu(3)?;
    /// use burn_shard::{Error, NamedParams, ParamData};
    ///
    /// let mut layer = LinearConfig::new(2, 3).init(&mesh.device());
    /// layer.load_params(|name| {
    ///     let data = ParamData::from(TensorData::from([[0.5f32; 3]; 2]));
    ///     Ok::<_, Error>((name == "weight").then_some(data))
    /// })?;
    /// assert_eq!(layer.weight.val().sum().into_scalar::<f32>(), 3.0);
    /// # Ok::<(), Error>(())
    /// ```
    fn load_params<E: From<Error>>(
        &mut self,
        read: impl FnMut(&str) -> Result<Option<ParamData>, E>,
    ) -> Result<(), E> {
        Params::edit(self, |params| Ok(params.load_each(read)))?
    }

    /// Replaces a part, frozen or not, by finite values of its shape. The next forward pass, step
    /// and checkpoint all see them. Its optimizer state stays.
    fn write_param(
        &mut self,
        part: impl Into<Part>,
        values: impl Into<TensorData>,
    ) -> Result<(), Error> {
        let part = part.into();
        Params::edit(self, |params| {
            let entry = params.entry_mut(&part)?;
            let located = part.in_value(entry)?;
            let written = located.write(entry.wide_value(), values.into())?;
            entry.set(written, &entry.device());
            Ok(())
        })
    }

    /// Replaces floats of rank `D` by a function of them, without a copy on the host.
    fn edit_param<const D: usize>(
        &mut self,
        part: impl Into<Part>,
        edit: impl FnOnce(Tensor<D>) -> Tensor<D>,
    ) -> Result<(), Error> {
        let part = part.into();
        Params::edit(self, |params| {
            params.edit_part(&part, D, Box::new(|old| edit(old.typed()).into()))
        })
    }

    /// Grows or shrinks a parameter to `len` along one dimension, at its end.
    ///
    /// It keeps its id, its ties and its policy, and the elements that remain keep their values and stay
    /// frozen if they were. New elements are trainable, unless the whole weight is frozen. If an
    /// optimizer has stepped the weight, call [`resize_state`](crate::Optimizer::resize_state) next.
    ///
    /// ```
    /// use burn::{nn::EmbeddingConfig, prelude::*};
    /// use burn_shard::{AdamWConfig, Fill, Mesh, NamedParams, Part};
    ///
    /// let mesh = Mesh::cpu(3)?;
    /// let mut table = mesh.shard(EmbeddingConfig::new(100, 8).init(&mesh.device().autodiff()))?;
    /// let mut optimizer = AdamWConfig::new().init();
    ///
    /// table.resize_param("weight", 0, 103, Fill::Mean)?;
    /// optimizer.resize_state(&table, "weight")?;
    /// // Train only the three new rows.
    /// table.freeze_part(Part::of("weight").slice(0, ..100))?;
    /// assert_eq!(table.param_table()?[0].trainable_elements(), 3 * 8);
    /// # Ok::<(), burn_shard::Error>(())
    /// ```
    fn resize_param(
        &mut self,
        name: &str,
        dim: usize,
        len: usize,
        fill: Fill,
    ) -> Result<(), Error> {
        Params::edit(self, |params| params.resize(name, dim, len, fill))
    }

    /// Freezes the weights in the group, which then get no gradient. Like Burn's `freeze_group`, it
    /// also turns off the training flags in the group, such as a batch norm's.
    ///
    /// It is an error to leave nothing to train: exclude what is to stay from the group.
    fn freeze_matching(&mut self, group: ParamGroup) -> Result<(), Error> {
        set_group_frozen(self, &group, true)?;
        *self = self.clone().freeze_group(group);
        Ok(())
    }

    /// Freezes the weights in the group, and holds its matrices and convolution kernels in less than
    /// `f32`. Vectors stay `f32`, and the factors of LoRA adapters and the training flags stay as they are.
    ///
    /// The module still computes in `f32`, with the rounded weights, and `apply_lora` gives it `f32`
    /// factors. Call it on a lazy module before the load, and no `f32` copy of the model ever exists.
    /// Unfreezing or changing a weight makes it `f32` again.
    ///
    /// A mesh saves the memory for any module. The plain CPU device saves it for the weights that only
    /// [`ops::linear`](crate::ops::linear()) and [`ops::Weight`](crate::ops::Weight) use: Burn's own layers
    /// and `save_file` expand a weight for good there. A plain GPU holds the rounded weights in `f32`, so
    /// give it a mesh of one member.
    ///
    /// ```
    /// use burn::{module::{Lora, ParamGroup}, nn::LinearConfig, prelude::*};
    /// use burn_shard::{Mesh, NamedParams, Storage, WeightFiles};
    /// # use burn::store::{ModuleSnapshot, SafetensorsStore};
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("model.safetensors");
    /// # LinearConfig::new(64, 30).init(&Device::flex()).save_into(&mut SafetensorsStore::from_file(&path))?;
    ///
    /// let mesh = Mesh::cpu(3)?;
    /// let mut layer = LinearConfig::new(64, 30).init(&mesh.device().autodiff());
    /// layer.freeze_as(ParamGroup::all(), Storage::Nf4)?;
    /// WeightFiles::open(&path)?.load(&mut layer)?;
    /// let layer = layer.apply_lora(Lora::new(4, 8.0));
    ///
    /// assert_eq!(layer.weight.val().dims(), [64, 30]);
    /// assert_eq!(layer.param_table()?[0].member_bytes, [360; 3]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    fn freeze_as(&mut self, group: ParamGroup, storage: Storage) -> Result<(), Error> {
        Params::edit(self, |params| params.freeze_as(&group.into(), storage))
    }

    /// Makes every element of the weights in the group trainable, and turns its flags on.
    fn unfreeze_matching(&mut self, group: ParamGroup) -> Result<(), Error> {
        set_group_frozen(self, &group, false)?;
        *self = self.clone().unfreeze_group(group);
        Ok(())
    }

    /// Freezes a part of a weight, beside what is frozen already. Its gradient is zero there, and
    /// [`Optimizer`](crate::Optimizer) keeps those elements bit-equal under decay and momentum.
    fn freeze_part(&mut self, part: impl Into<Part>) -> Result<(), Error> {
        Params::edit(self, |params| params.set_part_frozen(&part.into(), true))
    }

    /// Makes a part of a weight trainable, and leaves the rest as it is.
    fn unfreeze_part(&mut self, part: impl Into<Part>) -> Result<(), Error> {
        Params::edit(self, |params| params.set_part_frozen(&part.into(), false))
    }

    /// Freezes a weight where a mask of its shape is true, beside what is frozen already.
    fn freeze_where(&mut self, name: &str, mask: impl Into<TensorData>) -> Result<(), Error> {
        Params::edit(self, |params| params.freeze_where(name, mask.into()))
    }

    /// Makes two fields one weight: `other` becomes a clone of `source`, whatever it held. Given the
    /// paths of two submodules, it does so for each of their fields.
    ///
    /// A clone alone ties two fields too. This also declares the tie, so that freezing one of the fields with
    /// Burn's own calls freezes the weight, and is no error.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # let mesh = burn_shard::Mesh::cpu(3)?;
    /// # let device = mesh.device().autodiff();
    /// # use burn::module::ParamGroup;
    /// # use burn_shard::NamedParams;
    /// let mut layers = [(); 2].map(|()| LinearConfig::new(8, 8).init(&device));
    /// layers.tie("0.weight", "1.weight")?;
    /// assert_eq!(layers.param_table()?[0].aliases, ["1.weight"]);
    /// layers.untie(ParamGroup::from_path("1.weight"))?;
    /// assert_eq!(layers.param_table()?.len(), 4);
    /// # Ok::<(), burn_shard::Error>(())
    /// ```
    fn tie(&mut self, source: &str, other: &str) -> Result<(), Error> {
        Params::with_notes(self)?.edit_in(self, |params| params.tie(source, other))
    }

    /// Makes the fields in the group independent of their clones outside it, by giving them new ids.
    /// They keep their values, what is frozen, and their ties among themselves. Running statistics get
    /// storage of their own.
    ///
    /// Call it on a copy that is to go its own way, such as an EMA, a teacher or a target network.
    fn untie(&mut self, group: ParamGroup) -> Result<(), Error> {
        params::untie(self, &group.into())
    }

    /// Moves the module to a plain device or a mesh's, one weight at a time.
    ///
    /// Unlike Burn's `to_device`, it keeps every weight trainable or frozen as it was, and tied. Ids,
    /// masks, autodiff settings and, between meshes, each [`Policy`] stay too. An optimizer's state
    /// follows at its next step.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # let mesh = burn_shard::Mesh::cpu(3)?;
    /// # let device = mesh.device().autodiff();
    /// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
    /// # use burn::module::ParamGroup;
    /// # use burn_shard::NamedParams;
    /// let cpu = Device::flex().autodiff();
    /// model.move_matching(ParamGroup::from_path("bias"), &cpu)?;
    /// let output = model.on_device(&device)?.forward(Tensor::<2>::ones([4, 8], &device));
    /// model.move_to(&cpu)?;
    /// # Ok::<(), burn_shard::Error>(())
    /// ```
    fn move_to(&mut self, device: &Device) -> Result<(), Error> {
        params::move_all(self, device, None)
    }

    /// Moves the parameters in the group alone. To compute with a module that is on several devices,
    /// move its activations between them, or use [`NamedParams::on_device`].
    fn move_matching(&mut self, group: ParamGroup, device: &Device) -> Result<(), Error> {
        Params::edit(self, |params| params.move_group(&group.into(), device))
    }

    /// Sets what members keep of the weights in the group. On a plain device there is no difference.
    ///
    /// [`Policy`] has an example.
    fn set_policy(&mut self, group: ParamGroup, policy: Policy) -> Result<(), Error> {
        Params::edit(self, |params| params.set_policy(&group.into(), policy))
    }

    /// The module with each weight cast at each use, for mixed precision. On a mesh the cast comes
    /// before the gather. The weights and their gradients keep their own dtype.
    ///
    /// A module with running statistics is refused. So is one with a plain float `Tensor` as a field,
    /// which Burn lets nobody cast. So is `F16` for weights that take gradients, which would underflow.
    ///
    /// [`View`] has an example.
    fn in_precision(&self, dtype: FloatDType) -> Result<View<'_, Self>, Error> {
        View::in_precision(self, dtype, Constants::Refuse)
    }

    /// Like [`NamedParams::in_precision`], for a module that sees to the dtype of its plain `Tensor`
    /// fields itself. It is also faster, since only the module's `Debug` text shows such fields.
    ///
    /// [`View`] has an example.
    fn weights_in_precision(&self, dtype: FloatDType) -> Result<View<'_, Self>, Error> {
        View::in_precision(self, dtype, Constants::Leave)
    }

    /// Burn's `quantize_weights`, with an error where that would panic: on a mesh, which holds no
    /// quantized tensors.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # let mesh = burn_shard::Mesh::cpu(3)?;
    /// # let device = mesh.device().autodiff();
    /// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
    /// use burn::{module::Quantizer, tensor::quantization::{Calibration, QuantScheme}};
    /// use burn_shard::NamedParams;
    ///
    /// let mut quantizer = Quantizer::new(Calibration::MinMax, QuantScheme::default());
    /// assert!(model.try_quantize_weights(&mut quantizer).is_err());
    /// # Ok::<(), burn_shard::Error>(())
    /// ```
    fn try_quantize_weights(&mut self, quantizer: &mut Quantizer) -> Result<(), Error> {
        let params = Params::of_fields(self);
        for entry in &params.entries {
            if entry.kind != EntryKind::Discrete
                && quantizer.group.matches(&entry.id, Some(entry.name()))
                && site::is_mesh(&entry.device())
            {
                let problem = "a mesh holds no quantized tensors: `move_to` a plain device first";
                return Err(entry.error(problem));
            }
        }
        *self = self.clone().quantize_weights(quantizer);
        Ok(())
    }

    /// The module with each weight that is elsewhere brought to this device at each use. Its plain
    /// `Tensor` fields and its integer buffers are copied there at once.
    fn on_device(&self, device: &Device) -> Result<View<'_, Self>, Error> {
        View::on_device(self, device)
    }

    /// Adds deltas to parts of weights, until the result is restored or dropped. Frozen elements of
    /// a trainable weight do not move, and a wholly frozen weight is an error.
    ///
    /// [`Perturbed`] has an example.
    fn perturb<P: Into<Part>>(
        &mut self,
        deltas: impl IntoIterator<Item = (P, TensorData)>,
    ) -> Result<Perturbed<'_, Self>, Error> {
        let deltas = deltas.into_iter().map(|(part, delta)| (part.into(), delta));
        Perturbed::by_deltas(self, deltas.collect())
    }
}

impl<M: Module> NamedParams for M {}

/// Unlike [`Params::edit`], this accepts a mask that no longer fits its weight, which unfreezing removes.
fn set_group_frozen<M: Module>(
    module: &mut M,
    group: &ParamGroup,
    frozen: bool,
) -> Result<(), Error> {
    let params = Params::with_notes(module)?.join_ties()?;
    let group = group.clone().into();
    params.edit_in(module, |params| params.set_group_frozen(&group, frozen))
}

impl Params {
    fn edit_part(
        &mut self,
        part: &Part,
        rank: usize,
        edit: Box<dyn FnOnce(AnyTensor) -> AnyTensor + '_>,
    ) -> Result<(), Error> {
        let entry = self.entry_mut(part)?;
        let located = part.in_value(entry)?;
        let old = entry.wide_value();
        if !old.dtype().is_float() || entry.shape.len() != rank {
            let actual = format!("{:?} of shape {:?}", old.dtype(), entry.shape);
            return Err(located.error(format!("it is {actual}, not floats of rank {rank}")));
        }
        if located.is_empty() {
            return Ok(());
        }
        let new = edit(located.of(old.clone())).on(&old.device());
        let new = new.map_err(|error| located.error(error))?;
        if new.shape() != located.shape() {
            let shapes = format!("{:?}, not {:?}", new.shape(), located.shape());
            return Err(located.error(format!("the values have the shape {shapes}")));
        }
        let new = new.cast(old.dtype());
        // Zero times a value is zero, unless the value is not finite.
        let zeros = AnyTensor::from(new.clone().float() * 0.0);
        if read_numbers(vec![zeros.sum_squares()]).map_err(|e| located.error(e))? != [0.0] {
            return Err(located.error("a value is not finite"));
        }
        entry.replace(located.replace(old, new))
    }
}
