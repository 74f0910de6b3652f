use std::{array, mem::MaybeUninit};

use half::bf16;

use crate::{
    Element, Matrix,
    blocks::{self, Scratch},
    instructions::Instructions,
    portion::{Portion, Write},
    tile::{Simd, Word},
};

/// Around every tile's, panel's and block's edge.
const SHAPES: [[usize; 3]; 12] = [
    [1, 1, 1],
    [1, 300, 70],
    [2, 7, 16],
    [3, 8, 17],
    [5, 2, 31],
    [7, 256, 32],
    [9, 257, 33],
    [12, 513, 8],
    [23, 1031, 47],
    [264, 17, 1],
    [265, 33, 40],
    [541, 5, 771],
];

/// AVX-512 as Intel's manual defines it, for processors without it.
#[derive(Clone, Copy)]
struct Emulated<const PAIRS: bool>;

impl<const PAIRS: bool> Simd for Emulated<PAIRS> {
    type Vector = [f32; 16];

    const LANES: usize = 16;
    const ROWS: usize = 12;
    const PAIRS: bool = PAIRS;

    fn splat(self, word: Word) -> [f32; 16] {
        [f32::from_bits(word); 16]
    }

    fn mul_add(self, a: [f32; 16], b: [f32; 16], c: [f32; 16]) -> [f32; 16] {
        array::from_fn(|lane| a[lane].mul_add(b[lane], c[lane]))
    }

    fn add_products(self, a: [f32; 16], b: [f32; 16], sum: [f32; 16]) -> [f32; 16] {
        if !PAIRS {
            return self.mul_add(a, b, sum);
        }
        let half = |x: [f32; 16], shift: u32| x.map(|x| f32::from_bits(x.to_bits() >> shift << 16));
        let sum = self.mul_add(half(a, 16), half(b, 16), sum);
        self.mul_add(half(a, 0), half(b, 0), sum)
    }
}

fn emulated(simd: impl Simd, lhs: &Matrix<'_>, rhs: &Matrix<'_>) -> Vec<f32> {
    let rows = lhs.shape()[0];
    let columns = rhs.shape()[1];
    let mut out = vec![MaybeUninit::new(f32::NAN); rows * columns];
    let portion = Portion {
        lhs,
        rhs,
        scale: 1.0,
        write: Write::Replace,
        rows: 0..rows,
        columns: 0..columns,
        out: out.chunks_mut(columns).collect(),
    };
    Scratch::with(|scratch| blocks::multiply(simd, portion, scratch));
    // SAFETY: they began as NaN.
    #[allow(unsafe_code)]
    out.into_iter()
        .map(|x| unsafe { x.assume_init() })
        .collect()
}

/// Seeded values, in both memory orders.
struct Values<T> {
    by_row: Vec<Vec<T>>,
    by_column: Vec<Vec<T>>,
}

impl<T: Element> Values<T> {
    fn new(rows: usize, columns: usize, seed: usize) -> Self {
        let value = |row: usize, column: usize| {
            T::round(((seed + row * columns + column) as f64).powi(2).sin() as f32)
        };
        let row = |row| (0..columns).map(|column| value(row, column)).collect();
        let column = |column| (0..rows).map(|row| value(row, column)).collect();
        Self {
            by_row: (0..rows).map(row).collect(),
            by_column: (0..columns).map(column).collect(),
        }
    }

    fn layouts(&self) -> [Matrix<'_>; 2] {
        let [rows, columns] = [&self.by_row, &self.by_column]
            .map(|lines| T::matrix(lines.iter().map(Vec::as_slice).collect()));
        [rows, columns.transposed()]
    }
}

/// Holds a kernel to the definition, and to the same bits in every layout.
fn check<T: Element>(name: &str, product: impl Fn(&Matrix<'_>, &Matrix<'_>) -> Vec<f32>) {
    for shape @ [rows, inner, columns] in SHAPES {
        let lhs = Values::<T>::new(rows, inner, 1);
        let rhs = Values::<T>::new(inner, columns, 7);
        let first = product(&lhs.layouts()[0], &rhs.layouts()[0]);
        assert_eq!(first.len(), rows * columns);
        for (index, got) in first.iter().enumerate() {
            let terms = lhs.by_row[index / columns].iter();
            let terms = terms.zip(&rhs.by_column[index % columns]);
            let terms = terms.map(|(a, b)| f64::from(a.widen()) * f64::from(b.widen()));
            let (want, size) = terms.fold((0.0, 0.0), |(sum, size), x| (sum + x, size + x.abs()));
            let error = (f64::from(*got) - want).abs();
            assert!(error <= 1e-6 * size, "{name}, {shape:?}: {got} for {want}");
        }
        for lhs in lhs.layouts() {
            for rhs in rhs.layouts() {
                assert!(product(&lhs, &rhs) == first, "{name}, {shape:?}");
            }
        }
    }
}

#[test]
fn every_kernel_of_this_processor_follows_the_definition() {
    for instructions in Instructions::detect() {
        let name = format!("{instructions:?}");
        println!("{name}");
        check::<f32>(&name, |lhs, rhs| lhs.product_with(instructions, rhs, 1));
        check::<bf16>(&name, |lhs, rhs| lhs.product_with(instructions, rhs, 1));
    }
}

#[test]
fn the_loops_of_avx_512_follow_the_definition() {
    check::<f32>("f32", |lhs, rhs| emulated(Emulated::<false>, lhs, rhs));
    check::<bf16>("bf16", |lhs, rhs| emulated(Emulated::<false>, lhs, rhs));
    check::<bf16>("pairs", |lhs, rhs| emulated(Emulated::<true>, lhs, rhs));
}

#[test]
fn bits_depend_neither_on_the_threads_nor_on_the_width_of_the_vectors() {
    let lhs = Values::<f32>::new(301, 300, 1);
    let rhs = Values::new(300, 555, 2);
    let [lhs, _] = lhs.layouts();
    let [_, rhs] = Values::<f32>::layouts(&rhs);
    let want = emulated(Emulated::<false>, &lhs, &rhs);
    // The first has no fused product on x86.
    for instructions in Instructions::detect().into_iter().skip(1) {
        for threads in [1, 2, 3, 7, 64] {
            let got = lhs.product_with(instructions, &rhs, threads);
            assert!(got == want, "{instructions:?} on {threads} threads");
        }
    }
}

#[test]
fn a_product_is_scaled_and_replaces_or_adds() {
    let (ones, columns) = (vec![1.0f32; 600 * 19], 19);
    let lhs = Matrix::strided(&ones, [3, 600], 0);
    let rhs = Matrix::dense(&ones, 19);
    let mut out = vec![f32::NAN; 3 * columns + 1];
    lhs.multiply(&rhs, 0.5, Write::Replace, &mut out);
    lhs.multiply(&rhs, -2.0, Write::Add, &mut out);
    assert!(out.pop().unwrap().is_nan());
    assert_eq!(out, vec![-900.0; 3 * columns]);
}

#[test]
fn a_value_that_is_not_finite_reaches_only_its_own_row_and_column() {
    fn check<T: Element>() {
        let (mut lhs, mut rhs) = (vec![T::round(1.0); 7 * 5], vec![T::round(1.0); 5 * 19]);
        (lhs[2 * 5 + 4], rhs[4 * 19 + 18]) = (T::round(f32::NAN), T::round(f32::INFINITY));
        let got = Matrix::dense(&lhs, 5).product(&Matrix::dense(&rhs, 19), 1);
        for (index, got) in got.into_iter().enumerate() {
            match (index / 19, index % 19) {
                (2, _) => assert!(got.is_nan()),
                (_, 18) => assert_eq!(got, f32::INFINITY),
                _ => assert_eq!(got, 5.0),
            }
        }
    }
    check::<f32>();
    check::<bf16>();
}

#[test]
fn bf16_converts_as_the_half_crate_does() {
    for high in 0..=u16::MAX {
        let value = bf16::from_bits(high);
        assert!(value.is_nan() || value.widen().to_bits() == value.to_f32().to_bits());
        for low in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
            let wide = f32::from_bits(u32::from(high) << 16 | low);
            let got = <bf16 as Element>::round(wide);
            assert_eq!(got.to_bits(), bf16::from_f32(wide).to_bits(), "{wide}");
        }
    }
}
