//! The part of a result that one task writes.

use std::ops::Range;

use linattn_kernels::{HeadsMut, MatMut, MatRef, RoundedMut};

use crate::exec::Exec;

/// What is done to each [`Patch`] of a result as soon as it is written, while it is in cache.
pub(crate) type Finish<'a> = &'a (dyn Fn(&mut Patch<'_>) + Sync);

/// Some rows and columns of a matrix.
pub(crate) struct Patch<'a> {
    pub values: MatMut<'a>,
    /// Where the projection that reads the matrix next wants them, if it takes rounded inputs.
    rounded: Option<RoundedMut<'a>>,
    /// Where it starts in the matrix, and that one's width.
    row: usize,
    col: usize,
    whole_width: usize,
}

impl<'a> Patch<'a> {
    /// A whole matrix.
    pub fn new(values: &'a mut [f32], width: usize) -> Self {
        Self { values: MatMut::new(values, width), rounded: None, row: 0, col: 0, whole_width: width }
    }

    pub fn with_rounded(self, rounded: Option<RoundedMut<'a>>) -> Self {
        Self { rounded, ..self }
    }

    pub fn rows(&self) -> Range<usize> {
        self.row..self.row + self.values.rows()
    }

    pub fn cols(&self) -> Range<usize> {
        self.col..self.col + self.values.cols()
    }

    /// The same part of another matrix of the same shape.
    pub fn of<'m>(&self, whole: &'m [f32]) -> MatRef<'m> {
        MatRef::new(whole, self.whole_width).slice_rows(self.rows()).slice_cols(self.cols())
    }

    pub fn heads(&mut self, head_dim: usize) -> HeadsMut<'_> {
        let heads = self.values.cols() / head_dim;
        HeadsMut::new(self.values.reborrow(), heads)
    }

    pub fn split_rows(self, at: usize) -> (Self, Self) {
        let (values, rounded) = (self.values.split_rows(at), self.rounded.map(|all| all.split_rows(at)).unzip());
        let front = Self { values: values.0, rounded: rounded.0, ..self };
        (front, Self { values: values.1, rounded: rounded.1, row: self.row + at, ..self })
    }

    /// Its columns may be split at multiples of this.
    pub fn granule(&self) -> usize {
        self.rounded.as_ref().map_or(1, |rounded| rounded.rounding().granule())
    }

    #[inline]
    pub fn split_cols(self, at: usize) -> (Self, Self) {
        let (values, rounded) = (self.values.split_cols(at), self.rounded.map(|all| all.split_cols(at)).unzip());
        let front = Self { values: values.0, rounded: rounded.0, ..self };
        (front, Self { values: values.1, rounded: rounded.1, col: self.col + at, ..self })
    }

    /// Applies `finish`, and rounds the values for their reader: a few rows at a time, on the threads of `exec`.
    pub fn finish(self, exec: Exec, finish: Finish<'_>) {
        exec.map_rows_of(self.values.rows(), self.values.cols(), self, Self::split_rows, |_, mut patch| {
            finish(&mut patch);
            patch.round(exec);
        });
    }

    /// [`finish`](Self::finish) for values that are final, on this thread.
    pub fn round(self, exec: Exec) {
        if let Some(rounded) = self.rounded {
            exec.kernels.round(self.values.as_ref(), rounded);
        }
    }
}
