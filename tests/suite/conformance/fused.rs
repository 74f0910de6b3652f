use burn::{
    module::{LoraAdapter, Module, Param, ParamGroup, ParamId, Reparameterizer},
    tensor::Tensor,
};
use burn_shard::{NamedParams, Storage, ops::*};

use super::harness::cases;

/// Returns the weight `base + scale × a × b`, through which gradients reach these tensors.
pub fn adapted(base: Tensor<2>, [a, b]: [Tensor<2>; 2], scale: f64) -> Weight {
    struct Attach(LoraAdapter);
    impl Reparameterizer for Attach {
        type Reparam = LoraAdapter;

        fn reparameterize<const D: usize>(
            &mut self,
            _path: &str,
            param: Param<Tensor<D>>,
        ) -> (Param<Tensor<D>>, Option<LoraAdapter>) {
            (param, Some(self.0.clone()))
        }
    }
    let [base, a, b] = [base, a, b].map(|tensor| Param::initialized(ParamId::new(), tensor));
    Weight::of(&base.apply_reparameterization(Attach(LoraAdapter { a, b, scale })))
}

cases! {
    gradients "project" => |t| {
        let (x, weight) = (t.float([5, 3]), t.float([7, 3]));
        t.check(project(x, weight));
    };
    gradients "adapted" => |t| {
        let (x, base, factors) = (t.float([5, 3]), t.float([7, 3]), [t.float([7, 2]), t.float([2, 3])]);
        t.check(adapted(base.without_autodiff(), factors, 0.7).transposed().linear(x));
    };
    gradients "a weight in four bits" => |t| {
        let x = t.float([5, 13]);
        let mut weight = Param::from_tensor(t.float([13, 11]).detach());
        weight.freeze_as(ParamGroup::all(), Storage::Nf4Columns).unwrap();
        t.check(x.matmul(weight.val()));
    };
    gradients "rms_norm" => |t| {
        let (x, weight) = (t.float([3, 2, 5]), t.float([5]));
        t.check(rms_norm(x.clone(), weight.clone(), 1e-3));
        t.check(rms_norm(x, weight.without_autodiff(), 1e-3));
    };
    gradients "layer_norm" => |t| {
        let (x, gamma, beta) = (t.float([3, 2, 5]), t.float([5]), t.float([5]));
        t.check(layer_norm(x, gamma, Some(beta), 1e-3));
    };
    gradients "swiglu" => |t| {
        let (gate, up) = (t.float([5, 3]), t.float([5, 3]));
        t.check(swiglu(gate, up));
    };
    gradients "rotary" => |t| {
        let (x, angles) = (t.float([2, 5, 3, 4]), t.int([5, 2], 9).float());
        t.check(rotary(x, angles.clone().cos(), angles.sin()));
    };
    gradients "cross-entropy over many classes" => |t| {
        let (hidden, weight, targets) = (t.float([5, 3]), t.float([23, 3]), t.int([5], 26) - 3);
        t.check(linear_cross_entropy(hidden.clone(), weight.clone(), targets.clone()));
        t.check(linear_cross_entropy(hidden.clone().without_autodiff(), weight.clone(), targets.clone()));
        t.check(linear_cross_entropy(hidden, weight.without_autodiff(), targets));
    };
    gradients "cross-entropy over many rows" => |t| {
        let (hidden, weight, targets) = (t.float([23, 3]), t.float([4, 3]), t.int([23], 4));
        t.check(linear_cross_entropy(hidden, weight, targets));
    };
}
