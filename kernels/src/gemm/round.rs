//! Rounds the inputs of a projection, so that it can use the CPU's dot products.

use std::ops::Range;

use super::input_runs::{GROUP, LongRun, Run, ShortRun, round_runs};
use crate::{
    Kernels, MatMut, MatRef, PANEL, Storage,
    backend::{dispatch_dot, dispatch_pairs},
    bf16,
    simd::with_dot,
};

/// What the inputs of [`Kernels::project_rounded`] are rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rounding {
    /// Runs of 32 integers from −127 to 127, each run with an `f32` scale.
    Int8,
    /// The same in runs of 128, for weights whose own scales are integers over that length.
    LongInt8,
    /// The nearest bf16.
    Bf16,
}

impl Rounding {
    /// The words that a rounded row of `inputs` values takes.
    #[inline]
    pub const fn row_len(self, inputs: usize) -> usize {
        // Rows that are a power of two apart would compete for the same places in the cache.
        self.words(inputs) + if matches!(self, Self::LongInt8) { PANEL } else { 0 }
    }

    /// The same without any padding.
    #[inline]
    pub(super) const fn words(self, inputs: usize) -> usize {
        inputs.div_ceil(self.granule())
            * match self {
                Self::Int8 => ShortRun::WORDS,
                Self::LongInt8 => LongRun::WORDS,
                Self::Bf16 => 1,
            }
    }

    /// A row may be rounded in parts, if they are cut at multiples of this many columns. It is a power of two.
    #[inline]
    pub const fn granule(self) -> usize {
        match self {
            Self::Int8 => GROUP,
            Self::LongInt8 => LongRun::GROUPS * GROUP,
            Self::Bf16 => 2,
        }
    }
}

/// Rows that [`Kernels::round`] has rounded. Only the same kernels can read them.
#[derive(Clone, Copy, Debug)]
pub struct Rounded<'a> {
    pub(super) rounding: Rounding,
    pub(super) words: MatRef<'a, u32>,
    pub(super) cols: usize,
}

/// The place for [`Rounded`] rows.
#[derive(Debug)]
pub struct RoundedMut<'a> {
    rounding: Rounding,
    words: MatMut<'a, u32>,
    cols: usize,
}

impl<'a> Rounded<'a> {
    /// What a [`RoundedMut`] of the same arguments has left in `words`.
    pub fn new(rounding: Rounding, words: &'a [u32], cols: usize) -> Self {
        Self { rounding, words: MatRef::new(words, rounding.row_len(cols)).slice_cols(0..rounding.words(cols)), cols }
    }

    /// How they are rounded.
    pub fn rounding(self) -> Rounding {
        self.rounding
    }

    /// The number of rows.
    pub fn rows(self) -> usize {
        self.words.rows()
    }

    /// A range of rows.
    pub fn slice_rows(self, range: Range<usize>) -> Self {
        Self { words: self.words.slice_rows(range), ..self }
    }
}

impl<'a> RoundedMut<'a> {
    /// `words` has [`Rounding::row_len`] of them for each row of `cols` values.
    pub fn new(rounding: Rounding, words: &'a mut [u32], cols: usize) -> Self {
        Self { rounding, words: MatMut::new(words, rounding.row_len(cols)).slice_cols(0..rounding.words(cols)), cols }
    }

    /// How they will be rounded.
    #[inline]
    pub fn rounding(&self) -> Rounding {
        self.rounding
    }

    /// The rows before `at`, and the rest.
    #[inline]
    pub fn split_rows(self, at: usize) -> (Self, Self) {
        let (before, after) = self.words.split_rows(at);
        (Self { words: before, ..self }, Self { words: after, ..self })
    }

    /// The columns before `at`, which is the end or a multiple of [`Rounding::granule`], and the rest.
    #[inline]
    pub fn split_cols(self, at: usize) -> (Self, Self) {
        assert!(at == self.cols || at < self.cols && at & (self.rounding.granule() - 1) == 0);
        let (before, after) = self.words.split_cols(self.rounding.words(at));
        (Self { words: before, cols: at, ..self }, Self { words: after, cols: self.cols - at, ..self })
    }

    /// Fills its rows with the rows of `from` that have these numbers.
    pub fn gather(mut self, from: Rounded<'_>, rows: impl Iterator<Item = usize>) {
        assert!(self.rounding == from.rounding && self.cols == from.cols);
        rows.enumerate().for_each(|(to, row)| self.words.row(to).copy_from_slice(from.words.row(row)));
    }
}

impl Kernels {
    /// How inputs are rounded for weights of this type, if these kernels gain by that.
    pub fn rounding(self, storage: Storage) -> Option<Rounding> {
        match storage {
            Storage::Bf16 if self.matrix_unit().is_some() => Some(Rounding::Bf16),
            Storage::Bf16 => dispatch_pairs!(self, |_s| Rounding::Bf16),
            _ if storage.has_integer_scales() => Some(Rounding::LongInt8),
            _ => storage.is_quantized().then_some(Rounding::Int8),
        }
    }

    /// Rounds each row of `x` into a row of `out`.
    pub fn round(self, x: MatRef<'_>, out: RoundedMut<'_>) {
        let RoundedMut { rounding, mut words, cols } = out;
        assert!(x.rows() == words.rows() && x.cols() == cols);
        dispatch_dot!(self, |d| with_dot!(d, {
            for row in 0..x.rows() {
                match rounding {
                    Rounding::Int8 => round_runs::<_, ShortRun>(d, x.row(row), words.row(row)),
                    Rounding::LongInt8 => round_runs::<_, LongRun>(d, x.row(row), words.row(row)),
                    Rounding::Bf16 => bf16::pair_neighbours(x.row(row), words.row(row)),
                }
            }
        }));
    }
}
