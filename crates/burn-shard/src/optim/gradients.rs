use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    optim::GradientsParams,
    tensor::{self, Tensor},
};

/// The gradients of a module's weights.
///
/// Unlike Burn's `GradientsParams`, which keeps the gradient of only one field of a tied weight
/// once those fields are separate tensors, this adds them up.
#[derive(Debug, Default)]
pub struct Gradients(pub(super) GradientsParams);

impl Gradients {
    /// No gradients yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The module's gradients from a backward pass.
    pub fn of<M: Module>(module: &M, backward: tensor::Gradients) -> Self {
        let mut grads = Self::new();
        grads.accumulate(module, backward);
        grads
    }

    /// Adds the module's gradients from another backward pass.
    pub fn accumulate<M: Module>(&mut self, module: &M, backward: tensor::Gradients) {
        let sums = &mut self.0;
        module.visit(&mut Accumulator { sums, backward });
    }

    /// The gradient of the parameter with this id, whose rank is `D`.
    pub fn get<const D: usize>(&self, id: ParamId) -> Option<Tensor<D>> {
        self.0.get(id)
    }
}

impl From<GradientsParams> for Gradients {
    fn from(grads: GradientsParams) -> Self {
        Self(grads)
    }
}

struct Accumulator<'a> {
    sums: &'a mut GradientsParams,
    backward: tensor::Gradients,
}

impl ModuleVisitor for Accumulator<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !param.is_require_grad() {
            return;
        }
        // Removing a leaf's gradient means that fields which share the leaf count it once.
        if let Some(grad) = param.grad_remove(&mut self.backward) {
            let sum = match self.sums.remove::<D>(param.id) {
                Some(sum) => sum + grad,
                None => grad,
            };
            self.sums.register(param.id, sum);
        }
    }
}
