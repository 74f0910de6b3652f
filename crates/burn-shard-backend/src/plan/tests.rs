//! Printed programs, on three members.

use burn_backend::{DType, Shape, Slice};
use burn_ir::{
    BaseOperationIr, CastOpIr, CatOpIr, EmbeddingOpIr, FloatOperationIr, MatmulOpIr,
    ModuleOperationIr, NumericOperationIr, OperationIr, ReduceOpIr, ShapeOpIr, SliceOpIr, TensorId,
    TensorIr, TensorStatus, UnaryOpIr,
};

use super::{Input, MAX_PROGRAMS, Planner, Signature};
use crate::{
    layout::{Partition, Placement},
    rules,
};

pub(super) fn split(dim: usize, lens: [usize; 3]) -> Placement {
    Placement::Split(Partition::new(dim, lens))
}

pub(super) fn stored(dim: usize, lens: [usize; 3]) -> Placement {
    Placement::Stored(Partition::new(dim, lens))
}

fn id() -> TensorId {
    TensorId::new(0)
}

fn tensor(shape: &[usize], dtype: DType) -> TensorIr {
    TensorIr {
        id: id(),
        shape: shape.to_vec().into(),
        status: TensorStatus::ReadOnly,
        dtype,
    }
}

fn float(shape: &[usize]) -> TensorIr {
    tensor(shape, DType::F32)
}

fn matmul(lhs: TensorIr, rhs: TensorIr) -> OperationIr {
    let dtype = lhs.dtype;
    let product = MatmulOpIr::create(lhs, rhs, id);
    OperationIr::Float(dtype, FloatOperationIr::Matmul(product))
}

fn exp(input: TensorIr) -> OperationIr {
    let dtype = input.dtype;
    OperationIr::Float(dtype, FloatOperationIr::Exp(UnaryOpIr::create(input, id)))
}

fn signature(op: &OperationIr, placements: &[Placement]) -> Signature {
    let inputs = op.inputs().zip(placements).map(|(ir, placement)| Input {
        shape: ir.shape.clone(),
        dtype: ir.dtype,
        declared: ir.dtype,
        placement: placement.clone(),
        steps: 0,
    });
    Signature::new(op, None, rules::lookup(op), inputs.collect(), |_| true)
}

#[track_caller]
fn assert_program(signature: Signature, lines: &str) {
    let planned = Planner::new(3).plan(signature);
    let program = planned.to_string();
    let lines: Vec<_> = lines.trim().lines().map(str::trim).collect();
    assert!(program == lines.join("\n"), "the program is\n{program}");
}

#[test]
fn a_linear_layer_has_the_programs_that_the_manual_shows() {
    let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/architecture.md");
    let manual = std::fs::read_to_string(manual).unwrap().replace('\r', "");
    let rows = split(0, [2, 2, 1]);
    let columns = split(1, [2, 2, 1]);
    for (lhs, rhs, placements) in [
        ([5, 90], [90, 8], [rows.clone(), stored(0, [30; 3])]),
        ([5, 8], [8, 90], [rows.clone(), stored(1, [30; 3])]),
        ([90, 5], [5, 8], [columns, rows]),
    ] {
        let signature = signature(&matmul(float(&lhs), float(&rhs)), &placements);
        let program = Planner::new(3).plan(signature).to_string();
        assert!(manual.contains(&program), "it lacks\n{program}");
    }
}

#[test]
fn under_hybrid_sharding_a_weight_is_cast_mirrored_and_then_gathered_from_the_mirror() {
    let mut planner = Planner::new(3);
    planner.mirror_on([2, 1].into());
    let op = matmul(float(&[5, 90]), float(&[90, 8]));
    let signature = || signature(&op, &[split(0, [2, 2, 1]), stored(0, [30; 3])]);
    let weight = Planner::new(3).plan(signature()).values[1].clone();
    assert_eq!(
        planner.mirroring(&weight, DType::BF16).to_string(),
        "%0 = input              f32[90, 8] stored on dim 0 as [30, 30, 30]\n\
         %1 = round %0           bf16[90, 8] stored on dim 0 as [30, 30, 30]\n\
         %2 = exchange %1        bf16[90, 8] mirrored on hosts of [2, 1]\n\
         return %2"
    );
    let mirror = &planner.plan(signature()).values[1].layout;
    let regions = [0, 1, 2].map(|member| mirror.region(member).unwrap().to_string());
    assert_eq!(regions, ["[0..45]", "[45..90]", "[0..90]"]);
}

#[test]
fn a_member_with_no_rows_gathers_nothing() {
    let op = matmul(float(&[2, 90]), float(&[90, 8]));
    assert_program(
        signature(&op, &[split(0, [1, 0, 1]), stored(0, [30; 3])]),
        "%0 = input              f32[2, 90] split on dim 0 as [1, 0, 1]
         %1 = input              f32[90, 8] stored on dim 0 as [30, 30, 30]
         %2 = all-gather %1      f32[90, 8] all | - | all
         %3 = compute %0 %2      f32[2, 8] split on dim 0 as [1, 0, 1]
         return %3",
    );
}

#[test]
fn a_replicated_batch_is_cut_where_it_meets_a_weight() {
    let op = matmul(float(&[7, 90]), float(&[90, 8]));
    assert_program(
        signature(&op, &[Placement::Replicated, stored(0, [30; 3])]),
        "%0 = input              f32[7, 90] replicated
         %1 = input              f32[90, 8] stored on dim 0 as [30, 30, 30]
         %2 = cut %0             f32[7, 90] [0..3] | [3..5] | [5..7]
         %3 = all-gather %1      f32[90, 8] all | all | all
         %4 = compute %2 %3      f32[7, 8] split on dim 0 as [3, 2, 2]
         return %4",
    );
}

#[test]
fn a_gradient_in_half_precision_is_summed_in_f32() {
    let op = matmul(tensor(&[9, 5], DType::BF16), tensor(&[5, 8], DType::BF16));
    assert_program(
        signature(&op, &[split(1, [2, 2, 1]), split(0, [2, 2, 1])]),
        "%0 = input              bf16[9, 5] split on dim 1 as [2, 2, 1]
         %1 = input              bf16[5, 8] split on dim 0 as [2, 2, 1]
         %2 = compute %0 %1      f32[9, 8] partial
         %3 = reduce-scatter %2  f32[9, 8] stored on dim 0 as [3, 3, 3]
         return %3",
    );
}

#[test]
fn such_a_gradient_is_rounded_for_any_op_but_a_cast() {
    let gradient = || tensor(&[9, 8], DType::BF16);
    let wide = |op| {
        let mut signature = signature(&op, &[stored(0, [3; 3])]);
        signature.inputs[0].dtype = DType::F32;
        signature
    };
    assert_program(
        wide(exp(gradient())),
        "%0 = input              f32[9, 8] stored on dim 0 as [3, 3, 3]
         %1 = round %0           bf16[9, 8] stored on dim 0 as [3, 3, 3]
         %2 = compute %1         bf16[9, 8] stored on dim 0 as [3, 3, 3]
         return %2",
    );
    let cast = BaseOperationIr::Cast(CastOpIr::create(gradient(), DType::F32, id));
    assert_program(
        wide(OperationIr::BaseFloat(cast)),
        "%0 = input              f32[9, 8] stored on dim 0 as [3, 3, 3]
         %1 = compute %0         f32[9, 8] stored on dim 0 as [3, 3, 3]
         return %1",
    );
}

#[test]
fn a_loss_is_summed_on_every_member() {
    let sum = NumericOperationIr::Sum(ReduceOpIr::create(float(&[5, 8]), id));
    let op = OperationIr::NumericFloat(DType::F32, sum);
    assert_program(
        signature(&op, &[split(0, [2, 2, 1])]),
        "%0 = input              f32[5, 8] split on dim 0 as [2, 2, 1]
         %1 = compute %0         f32[1] partial
         %2 = all-reduce %1      f32[1] replicated
         return %2",
    );
}

#[test]
fn few_tokens_go_to_the_rows_of_an_embedding() {
    let embedding = EmbeddingOpIr::create(float(&[90, 8]), tensor(&[3, 4], DType::I32), id);
    let op = OperationIr::Module(ModuleOperationIr::Embedding(embedding));
    assert_program(
        signature(&op, &[stored(0, [30; 3]), split(0, [1; 3])]),
        "%0 = input              f32[90, 8] stored on dim 0 as [30, 30, 30]
         %1 = input              i32[3, 4] split on dim 0 as [1, 1, 1]
         %2 = check-ids %1       i32[3, 4] split on dim 0 as [1, 1, 1]
         %3 = all-gather %2      i32[3, 4] all | all | all
         %4 = look-up %0 %3      f32[3, 4, 8] partial
         %5 = reduce-scatter %4  f32[3, 4, 8] split on dim 0 as [1, 1, 1]
         return %5",
    );
}

#[test]
fn a_slice_along_the_cut_moves_only_its_rows() {
    let slices: Vec<Slice> = vec![(0..1).into(), (2..8).into()];
    let slice = BaseOperationIr::Slice(SliceOpIr::create(float(&[1, 9]), slices, id));
    assert_program(
        signature(&OperationIr::BaseFloat(slice), &[split(1, [3; 3])]),
        "%0 = input              f32[1, 9] split on dim 1 as [3, 3, 3]
         %1 = exchange %0        f32[1, 9] [.., 2..4] | [.., 4..6] | [.., 6..8]
         %2 = compute %1         f32[1, 6] split on dim 1 as [2, 2, 2]
         return %2",
    );
}

#[test]
fn a_join_along_the_cut_moves_only_its_rows() {
    let cat = BaseOperationIr::Cat(CatOpIr::create(vec![float(&[6]), float(&[3])], 0, id));
    let placements = [split(0, [2; 3]), Placement::Deferred];
    assert_program(
        signature(&OperationIr::BaseFloat(cat), &placements),
        "%0 = input              f32[6] split on dim 0 as [2, 2, 2]
         %1 = input              f32[3] deferred
         %2 = exchange %0        f32[6] [0..3] | [3..6] | -
         %3 = build %1           f32[3] - | - | [0..3]
         %4 = join %2 %3         f32[9] split on dim 0 as [3, 3, 3]
         return %4",
    );
}

#[test]
fn shapes_that_share_no_factor_are_reshaped_through_a_vector() {
    let reshape = ShapeOpIr::reshape(float(&[3, 4]), Shape::new([4, 3]), id);
    let op = OperationIr::BaseFloat(BaseOperationIr::Reshape(reshape));
    assert_program(
        signature(&op, &[split(0, [1; 3])]),
        "%0 = input              f32[3, 4] split on dim 0 as [1, 1, 1]
         %1 = compute %0         f32[12] split on dim 0 as [4, 4, 4]
         %2 = exchange %1        f32[12] [0..3] | [3..9] | [9..12]
         %3 = compute %2         f32[4, 3] split on dim 0 as [1, 2, 1]
         return %3",
    );
}

#[test]
fn a_cheap_op_on_a_recipe_is_deferred_until_the_recipe_is_long() {
    let after = |steps| {
        let mut signature = signature(&exp(float(&[5, 8])), &[Placement::Deferred]);
        signature.inputs[0].steps = steps;
        signature
    };
    assert_program(
        after(15),
        "%0 = input              f32[5, 8] deferred
         %1 = defer %0           f32[5, 8] deferred
         return %1",
    );
    assert_program(
        after(16),
        "%0 = input              f32[5, 8] deferred
         %1 = build %0           f32[5, 8] all | all | all
         %2 = compute %1         f32[5, 8] replicated
         return %2",
    );
}

#[test]
fn a_slice_with_a_step_along_the_cut_falls_back() {
    let mut planner = Planner::new(3);
    for (step, falls_back) in [(1, false), (2, true)] {
        let slices = vec![Slice::new(1, Some(1 + 4 * step), step)];
        let slice = BaseOperationIr::Slice(SliceOpIr::create(float(&[9]), slices, id));
        let signature = signature(&OperationIr::BaseFloat(slice), &[split(0, [3; 3])]);
        assert_eq!(planner.plan(signature).falls_back, falls_back);
    }
}

#[test]
fn programs_are_kept_by_signature_and_up_to_a_limit() {
    let mut planner = Planner::new(3);
    let mut plan = |len| {
        planner.plan(signature(&exp(float(&[len])), &[Placement::Replicated]));
        planner.programs.len()
    };
    assert_eq!([7, 7, 8, 7].map(&mut plan), [1, 1, 2, 2]);
    let most = (9..9 + 2 * MAX_PROGRAMS).map(plan).max();
    assert_eq!(most, Some(MAX_PROGRAMS));
}
