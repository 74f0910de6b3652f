//! Our products, casts and sums on the CPU, against Flex's own, in every layout.

use burn_backend::{DType, FloatDType, TensorMetadata, ops::FloatTensorOps, tensor::FloatTensor};
use burn_flex::{Flex, FlexDevice};

use super::{SHAPES, assert_close, tensor, values};
use crate::{MemberBackend, reference};

/// Row-major, transposed, a slice of a wider matrix, and flipped.
fn layouts(shape: [usize; 2], phase: usize) -> [FloatTensor<Flex>; 4] {
    let [rows, columns] = shape;
    let new = |shape| tensor::<Flex>(shape, phase, &FlexDevice);
    [
        new(shape),
        new([columns, rows]).transpose(0, 1),
        new([rows + 1, columns + 3])
            .narrow(0, 1, rows)
            .narrow(1, 2, columns),
        Flex::float_flip(new(shape), &[0, 1]),
    ]
}

#[test]
fn the_tiled_matmul_matches_flex() {
    for [rows, inner, columns] in [[1, 1, 1], [1, 70, 999], [5, 33, 7], [1027, 9, 1601]] {
        let right = layouts([inner, columns], 1).into_iter().rev();
        for (lhs, rhs) in layouts([rows, inner], 0).into_iter().zip(right) {
            let want = Flex::float_matmul(lhs.to_contiguous(), rhs.to_contiguous());
            let got = Flex::member_matmul(lhs, rhs, DType::F32);
            assert_close(&values::<Flex>(got), &values::<Flex>(want), 1e-5);
        }
    }
}

#[test]
fn batches_of_any_layout_broadcast_and_match_flex() {
    let batch = |shape: [usize; 4], phase| {
        let flat = tensor::<Flex>(
            [shape[0] * shape[1], shape[2] * shape[3]],
            phase,
            &FlexDevice,
        );
        Flex::float_reshape(flat, shape.into())
    };
    let left = [
        batch([2, 3, 17, 29], 0),
        batch([2, 17, 3, 29], 0).transpose(1, 2),
        batch([1, 3, 29, 17], 0).transpose(2, 3),
        Flex::float_flip(batch([3, 3, 17, 30], 0), &[0])
            .narrow(0, 1, 2)
            .narrow(3, 1, 29),
        batch([1, 1, 17, 29], 0),
    ];
    let right = [
        batch([2, 3, 29, 19], 1),
        batch([2, 1, 19, 29], 1).transpose(2, 3),
        batch([19, 29, 3, 2], 1).transpose(0, 3).transpose(1, 2),
        batch([1, 1, 29, 19], 1),
    ];
    for lhs in &left {
        for rhs in &right {
            let want = Flex::float_matmul(lhs.to_contiguous(), rhs.to_contiguous());
            let got = Flex::member_matmul(lhs.clone(), rhs.clone(), DType::F32);
            assert_eq!(got.shape(), want.shape());
            assert_close(&values::<Flex>(got), &values::<Flex>(want), 1e-5);
        }
    }
}

#[test]
fn slices_that_are_read_in_place_give_the_bits_of_the_whole() {
    let lhs = tensor::<Flex>([13, 301], 0, &FlexDevice);
    for (layout, rhs) in layouts([301, 70], 1).into_iter().enumerate() {
        let want = values::<Flex>(Flex::member_matmul(lhs.clone(), rhs.clone(), DType::F32));
        for dim in 0..2 {
            let cuts = [(0, 33), (33, 2), (35, rhs.shape()[dim] - 35)];
            let slices = cuts.map(|(start, len)| rhs.narrow(dim, start, len));
            let got = Flex::matmul_in_place(&lhs, &slices, dim, DType::F32);
            let keeps_runs = [(0, 0), (1, 1), (2, 0)].contains(&(layout, dim));
            assert_eq!(got.map(values::<Flex>), keeps_runs.then(|| want.clone()));
        }
    }
}

#[test]
fn bf16_of_any_layout_is_cast_added_and_multiplied_as_by_flex() {
    let narrow = |x| Flex::float_cast(x, FloatDType::BF16);
    let wide = |x| Flex::float_cast(x, FloatDType::F32);
    for shape @ [rows, columns] in SHAPES {
        for x in layouts(shape, 0) {
            let got = Flex::member_cast(x.clone(), DType::BF16);
            let want = narrow(x);
            let got = Flex::member_cast(got, DType::F32);
            assert_eq!(values::<Flex>(got), values::<Flex>(want));
        }
        let x = narrow(tensor::<Flex>(shape, 0, &FlexDevice));
        let y = narrow(tensor::<Flex>([columns, rows], 1, &FlexDevice));
        let got = Flex::member_add(x.clone(), y.transpose(0, 1));
        let want = Flex::float_add(x.clone(), y.transpose(0, 1));
        assert_eq!(values::<Flex>(got), values::<Flex>(want));
        let got = Flex::member_matmul(x.clone(), y.clone(), DType::F32);
        let want = Flex::float_matmul(wide(x), wide(y));
        assert_close(&values::<Flex>(got), &values::<Flex>(want), 1e-4);
    }
}

#[test]
fn a_cast_keeps_the_order_of_the_dimensions_in_memory() {
    let flat = tensor::<Flex>([6, 35], 0, &FlexDevice);
    let block = Flex::float_reshape(flat, [2, 3, 5, 7].into());
    for order in [[0, 1, 3, 2], [0, 2, 1, 3], [3, 0, 1, 2], [2, 3, 1, 0]] {
        for half in [DType::BF16, DType::F16] {
            let x = Flex::float_permute(block.clone(), &order);
            let want = Flex::float_cast(x.to_contiguous(), half.into());
            let got = Flex::member_cast(Flex::member_cast(x.clone(), half), DType::F32);
            assert_eq!(got.layout().strides(), x.layout().strides());
            assert_eq!(values::<Flex>(got), values::<Flex>(want));
        }
    }
}

#[test]
fn shards_of_any_layout_add_up_and_join() {
    for shape in SHAPES {
        let mixed = layouts(shape, 0).to_vec();
        let transposed = (0..3).map(|phase| layouts(shape, phase)[1].clone());
        for shards in [mixed, transposed.collect()] {
            let want = reference::sum_shards::<Flex>(shards.clone());
            let got = Flex::sum_shards(shards.clone());
            assert_eq!(values::<Flex>(got), values::<Flex>(want));
            for dim in 0..2 {
                let want = Flex::float_cat(shards.clone(), dim);
                let got = Flex::join_shards(shards.clone(), dim);
                assert_eq!(got.shape(), want.shape());
                assert_eq!(values::<Flex>(got), values::<Flex>(want));
            }
        }
    }
}

#[test]
fn a_large_sum_has_the_same_bits_on_any_number_of_threads() {
    let terms = Flex::float_exp(tensor::<Flex>([2500, 2001], 0, &FlexDevice));
    let each = values::<Flex>(terms.clone());
    let want: f64 = each.into_iter().map(f64::from).sum();
    let sums = [1, 2, 7].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        values::<Flex>(pool.unwrap().install(|| Flex::member_sum(terms.clone())))
    });
    assert_close(&sums[0], &[want as f32], 1e-6);
    assert!(sums.iter().all(|sum| *sum == sums[0]));
}
