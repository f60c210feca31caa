//! Strided tensors of heads, and the `f32` windows that kernels read them through.

use std::ops::Range;

use linattn_kernels::MatRef;

use super::values::{Float, Values};
use crate::{
    Error, Result,
    error::{check_len, volume},
    exec::Scratch,
    limits,
};

/// A tensor of shape `[batch, tokens, heads, width]`.
#[derive(Clone, Copy, Debug)]
pub struct Heads<'a> {
    values: Values<'a>,
    pub(super) shape: [usize; 4],
    strides: [usize; 3],
}

impl<'a> Heads<'a> {
    /// Fails unless `data` has that shape, with at least one head of at least one column.
    pub fn new<T: Float>(data: &'a [T], shape: [usize; 4]) -> Result<Self> {
        Self::check_sizes(shape)?;
        check_len("the tensor", data.len(), &shape)?;
        let [_, tokens, heads, width] = shape;
        let strides = [tokens.saturating_mul(heads * width), heads * width, width];
        Ok(Self { values: T::values(data), shape, strides })
    }

    /// A view that starts at `data[0]`, with a contiguous last axis and `strides` for the others,
    /// counted in values. A stride may be 0. Fails unless the view lies within `data`.
    pub fn strided<T: Float>(data: &'a [T], shape: [usize; 4], strides: [usize; 3]) -> Result<Self> {
        Self::check_sizes(shape)?;
        let mut reach = shape.iter().zip(strides).map(|(size, stride)| size.saturating_sub(1).checked_mul(stride));
        let end = reach.try_fold(shape[3], |end, reach| end.checked_add(reach?));
        match volume(&shape) {
            Some(len) if len == 0 || end.is_some_and(|end| end <= data.len()) => {
                Ok(Self { values: T::values(data), shape, strides })
            }
            _ => Err(Error::invalid(format!(
                "a tensor of shape {shape:?} and strides {strides:?} does not fit in {} values",
                data.len()
            ))),
        }
    }

    fn check_sizes([batch, _, heads, width]: [usize; 4]) -> Result<()> {
        limits::at_most("the batch size", batch as u64, limits::MAX_SEQUENCES as u64)?;
        limits::positive("the number of heads", heads, limits::MAX_WIDTH)?;
        limits::positive("the head size", width, limits::MAX_WIDTH)
    }

    /// With a lone head standing for any number.
    pub(super) fn rows(mut self) -> Rows<'a> {
        if self.shape[2] == 1 {
            self.strides[2] = 0;
        }
        Rows(self)
    }
}

/// The tokens of a tensor, numbered through the whole batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows<'a>(Heads<'a>);

impl<'a> Rows<'a> {
    /// `data` is `[tokens, heads·width]`.
    pub fn dense(data: &'a [f32], heads: usize, width: usize) -> Self {
        let shape = [1, data.len() / (heads * width), heads, width];
        Heads { values: Values::F32(data), shape, strides: [0, heads * width, width] }.rows()
    }

    /// The values, if any run of `heads` heads can be read in place.
    pub(super) fn in_place(self, heads: usize) -> Option<&'a [f32]> {
        match self.0.values {
            Values::F32(values) if heads == 1 || self.0.strides[2] == self.0.shape[3] => Some(values),
            _ => None,
        }
    }

    /// A `[rows, heads·width]` matrix. `rows` is not empty, and lies in one sequence.
    #[inline(always)]
    pub(super) fn window(self, rows: Range<usize>, heads: Range<usize>) -> Window<'a> {
        let Heads { shape: [_, tokens, _, width], strides, .. } = self.0;
        let start = rows.start / tokens * strides[0] + rows.start % tokens * strides[1] + heads.start * strides[2];
        let cols = heads.len() * width;
        if let Some(values) = self.in_place(heads.len()) {
            // The stride of a lone token is never used, and may be anything.
            let stride = if tokens == 1 { cols } else { strides[1] };
            return Window::InPlace(MatRef::strided(&values[start..], rows.len(), cols, stride));
        }
        Window::Gathered(self.gather(start, rows.len(), cols), cols)
    }

    /// A `[heads, width]` matrix of one row, if it can be read in place.
    pub(super) fn heads_of(self, row: usize, heads: Range<usize>) -> Option<MatRef<'a>> {
        let Heads { shape: [_, tokens, _, width], strides, .. } = self.0;
        let start = row / tokens * strides[0] + row % tokens * strides[1] + heads.start * strides[2];
        Some(MatRef::strided(&self.in_place(1)?[start..], heads.len(), width, strides[2]))
    }

    fn gather(self, start: usize, rows: usize, cols: usize) -> Scratch {
        let Heads { values, shape: [.., width], strides } = self.0;
        let mut gathered = Scratch::new(rows * cols);
        for (row, to) in gathered.chunks_exact_mut(cols).enumerate() {
            for (head, to) in to.chunks_exact_mut(width).enumerate() {
                let at = start + row * strides[1] + head * strides[2];
                if let Some(from) = values.widen(at..at + width, to) {
                    to.copy_from_slice(from);
                }
            }
        }
        gathered
    }
}

pub(super) enum Window<'a> {
    InPlace(MatRef<'a>),
    /// With the width of a row.
    Gathered(Scratch, usize),
}

impl Window<'_> {
    #[inline(always)]
    pub fn view(&self) -> MatRef<'_> {
        match self {
            Self::InPlace(matrix) => *matrix,
            Self::Gathered(values, cols) => MatRef::new(values, *cols),
        }
    }
}
