//! Emptying the slots that hold reparameterizations. Burn's only way to is `materialize`, which
//! empties them all, so LoRA adapters have to be put back.

use std::collections::{HashMap, HashSet};

use burn::{
    module::{
        Devices, LoraAdapter, Module, ModuleMapper, ModuleVisitor, Param, ParamId,
        Reparameterization, Reparameterizer,
    },
    tensor::{DType, Device, Tensor},
};

use super::{Entry, ParamSlot, Params, overlay};
use crate::compat::modules::REPARAMETERIZATION;

/// Whether the module has no reparameterization that we could not put back.
pub(super) fn can_vacate(params: &Params) -> bool {
    let mut fields = params.fields();
    !fields.any(|(_, field)| matches!(field.slot, ParamSlot::Other(_)))
}

/// Returns the module without overlays, and with stand-ins for the weights that `params` is to put back.
/// `adapt` makes each adapter's replacement.
pub(super) fn vacate<M: Module, R: Reparameterization>(
    module: M,
    params: &mut Params,
    adapt: fn(LoraAdapter) -> R,
) -> M {
    let mut adapted = HashSet::new();
    for field in params.entries.iter_mut().flat_map(|e| &mut e.fields) {
        if field.slot == ParamSlot::Lora {
            adapted.insert(field.name.clone());
        } else {
            field.slot = ParamSlot::Free;
        }
    }
    let module = with_stand_ins(module, params).materialize();
    module.apply_reparameterization(Readapt { adapted, adapt })
}

/// Returns the scale of each LoRA adapter, by the name of its weight. `params` came from `module`.
pub(crate) fn lora_scales<M: Module>(module: &M, params: &Params) -> HashMap<String, f64> {
    let adapted = params.fields().filter(|(_, f)| f.slot == ParamSlot::Lora);
    let adapted: HashSet<_> = adapted.map(|(_, field)| field.name.as_str()).collect();
    if adapted.is_empty() || !can_vacate(params) {
        return HashMap::new();
    }
    let merged = Params::of_fields(&with_stand_ins(module.clone(), params).materialize());
    let scale = |entry: &Entry| (entry.name().to_owned(), entry.value().float().into_scalar());
    let weights = merged.weights().filter(|own| adapted.contains(own.name()));
    weights.map(scale).collect()
}

fn with_stand_ins<M: Module>(module: M, params: &Params) -> M {
    overlay::clear(module).map(&mut StandIns {
        running: params.running_ids(),
        depth: 0,
    })
}

fn stand_in<const D: usize>(value: f64) -> Param<Tensor<D>> {
    let value = Tensor::full([1; D], value, (&Device::flex(), DType::F64));
    Param::initialized(ParamId::new(), value)
}

/// Sets weights to 0 and factors to 1. The merged weight is then the adapter's scale, which no visitor sees.
struct StandIns {
    running: Vec<ParamId>,
    /// How many reparameterizations the mapper is in.
    depth: usize,
}

impl ModuleMapper for StandIns {
    fn enter_module(&mut self, _name: &str, container: &str) {
        self.depth += usize::from(container == REPARAMETERIZATION);
    }

    fn exit_module(&mut self, _name: &str, container: &str) {
        self.depth -= usize::from(container == REPARAMETERIZATION);
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.running.contains(&param.id) {
            return param;
        }
        stand_in(if self.depth == 0 { 0.0 } else { 1.0 })
    }
}

struct Readapt<R> {
    adapted: HashSet<String>,
    adapt: fn(LoraAdapter) -> R,
}

impl<R: Reparameterization> Reparameterizer for Readapt<R> {
    type Reparam = R;

    fn reparameterize<const D: usize>(
        &mut self,
        path: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<R>) {
        let adapter = self.adapted.contains(path).then(|| LoraAdapter {
            a: stand_in(1.0),
            b: stand_in(1.0),
            scale: param.val().into_scalar(),
        });
        (param, adapter.map(self.adapt))
    }
}

/// An adapter that at each use brings its weight to the device where its factors are used.
#[derive(Clone, Debug)]
pub(super) struct FetchingAdapter(pub LoraAdapter);

impl Reparameterization for FetchingAdapter {
    const NAME: &'static str = LoraAdapter::NAME;

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        let delta = self.0.delta().reshape(base.shape());
        base.to_device(&delta.device()).cast(delta.dtype()) + delta
    }
}

// Not derived, which would add a part to the factors' paths.
impl Module for FetchingAdapter {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.0.visit(visitor);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        Self(self.0.map(mapper))
    }

    fn to_device(self, device: &Device) -> Self {
        Self(self.0.to_device(device))
    }

    fn fork(self, device: &Device) -> Self {
        Self(self.0.fork(device))
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.0.collect_devices(devices)
    }

    fn train(self) -> Self {
        Self(self.0.train())
    }

    fn valid(&self) -> Self {
        Self(self.0.valid())
    }

    fn materialize(self) -> Self {
        Self(self.0.materialize())
    }
}
