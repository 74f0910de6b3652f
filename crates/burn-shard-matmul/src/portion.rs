//! One thread's share of a product.

use std::{mem::MaybeUninit, ops::Range};

use crate::Matrix;

/// What a product does to the values that its output holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    /// They are not read.
    Replace,
    /// The product is added to them.
    Add,
}

/// A block of `scale × lhs × rhs`, for one thread.
pub(crate) struct Portion<'a> {
    pub lhs: &'a Matrix<'a>,
    pub rhs: &'a Matrix<'a>,
    pub scale: f32,
    pub write: Write,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// The block's rows. They are initialised if the product is added, and always afterwards.
    pub out: Vec<&'a mut [MaybeUninit<f32>]>,
}
