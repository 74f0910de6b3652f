//! Products of parts of row-major buffers, on the calling thread.

/// A matrix within a buffer.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

/// What a product does to the values that its output holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Write {
    Replace,
    Add,
}

impl<'a> Matrix<'a> {
    /// Rows that start `stride` apart.
    pub fn strided(values: &'a [f32], shape: [usize; 2], stride: usize) -> Self {
        assert!(!shape.contains(&0) && (shape[0] - 1) * stride + shape[1] <= values.len());
        Self {
            values,
            shape,
            strides: [stride, 1],
        }
    }

    /// All of `values`, in rows of this length.
    pub fn dense(values: &'a [f32], columns: usize) -> Self {
        Self::strided(values, [values.len() / columns, columns], columns)
    }

    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// Writes `scale × self × rhs` to rows of `out` that start `stride` apart.
    pub fn multiply(
        self,
        rhs: Matrix<'_>,
        scale: f32,
        write: Write,
        out: &mut [f32],
        stride: usize,
    ) {
        let ([rows, inner], [rhs_inner, columns]) = (self.shape, rhs.shape);
        assert!(inner == rhs_inner && columns <= stride);
        assert!((rows - 1) * stride + columns <= out.len());
        // SAFETY: `gemm` has only a pointer interface. The operands' extents were checked when they
        // were made, the output's just now, and `out` is borrowed exclusively.
        #[allow(unsafe_code)]
        unsafe {
            gemm::gemm(
                rows,
                columns,
                inner,
                out.as_mut_ptr(),
                1,
                stride as isize,
                write == Write::Add,
                self.values.as_ptr(),
                self.strides[1] as isize,
                self.strides[0] as isize,
                rhs.values.as_ptr(),
                rhs.strides[1] as isize,
                rhs.strides[0] as isize,
                1.0,
                scale,
                false,
                false,
                false,
                gemm::Parallelism::None,
            );
        }
    }
}
