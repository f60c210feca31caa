//! The rows that projections read.
//!
//! Normalising and rounding them as a rule takes no loop of its own. A layer that makes them finishes each part as it is
//! written, into [`Activations`]. Otherwise they stay as they are, until a projection prepares the rows that it needs.

use std::ops::{Deref, Range};

use linattn_kernels::{Rounded, RoundedMut, Rounding};

use super::Norm;
use crate::{
    exec::{Exec, Scratch},
    ops::{Finish, Patch},
};

#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    /// `[rows, width]`. The reader knows the width.
    pub(super) values: &'a [f32],
    /// What has yet to be applied to them.
    norm: Option<&'a Norm>,
    pub(super) rounded: Option<Rounded<'a>>,
}

impl<'a> Input<'a> {
    /// `norm(values)`, or just the values.
    pub fn normed(values: &'a [f32], norm: Option<&'a Norm>) -> Self {
        Self { values, norm, rounded: None }
    }

    pub fn rows(self, rows: Range<usize>, width: usize) -> Self {
        let values = &self.values[rows.start * width..rows.end * width];
        Self { values, rounded: self.rounded.map(|rounded| rounded.slice_rows(rows)), ..self }
    }

    /// [`prepare`](Self::prepare), unless a product that wants this `rounding` can read it as it is.
    pub(super) fn prepare_if_needed(self, exec: Exec, width: usize, rounding: Option<Rounding>) -> Option<Activations> {
        let is_ready = self.norm.is_none() && (rounding.is_none() || self.rounded.is_some());
        (!is_ready).then(|| self.prepare(exec, width, rounding))
    }

    /// A copy with the norm applied, and with this `rounding`.
    pub fn prepare(self, exec: Exec, width: usize, rounding: Option<Rounding>) -> Activations {
        Activations::new(Scratch::new(self.values.len()), width, rounding).finish(exec, &|patch| {
            let x = patch.of(self.values);
            match self.norm {
                Some(norm) => norm.write(exec, Some(x), patch.values.reborrow()),
                None => patch.values.copy_from(x),
            }
        })
    }

    /// How many rows a product should take at a time, so that they stay in cache.
    pub fn block_rows(self, exec: Exec) -> usize {
        exec.block_size * self.rounded.map_or(1, Rounded::rows_per_float_row)
    }
}

impl<'a> From<&'a [f32]> for Input<'a> {
    fn from(values: &'a [f32]) -> Self {
        Self::normed(values, None)
    }
}

impl<'a> From<&'a Scratch> for Input<'a> {
    fn from(values: &'a Scratch) -> Self {
        Self::normed(values, None)
    }
}

impl<'a> From<&'a Activations> for Input<'a> {
    fn from(Activations { values, width, rounded }: &'a Activations) -> Self {
        let rounded = rounded.as_ref().map(|(rounding, words)| Rounded::new(*rounding, words, *width));
        Self { values, norm: None, rounded }
    }
}

/// A matrix with its rounded copy, if its reader takes one.
pub(crate) struct Activations {
    values: Scratch,
    width: usize,
    rounded: Option<(Rounding, Scratch<u32>)>,
}

impl Activations {
    /// It may be read once every part of its [`patch`](Self::patch) has been finished.
    pub(super) fn new(values: Scratch, width: usize, rounding: Option<Rounding>) -> Self {
        let words = |rounding: Rounding| (rounding, Scratch::words(values.len() / width * rounding.row_len(width)));
        Self { rounded: rounding.map(words), values, width }
    }

    pub(super) fn patch(&mut self) -> Patch<'_> {
        let rounded = self.rounded.as_mut().map(|(rounding, words)| RoundedMut::new(*rounding, words, self.width));
        Patch::new(&mut self.values, self.width).with_rounded(rounded)
    }

    /// Finishes all of it, in one loop.
    pub(super) fn finish(mut self, exec: Exec, finish: Finish<'_>) -> Self {
        self.patch().finish(exec, finish);
        self
    }

    /// The rows with these numbers.
    pub(super) fn gather(&self, rows: impl ExactSizeIterator<Item = usize> + Clone) -> Self {
        let (width, rounded) = (self.width, Input::from(self).rounded);
        let mut copy = Self::new(Scratch::new(rows.len() * width), width, rounded.map(Rounded::rounding));
        copy.values
            .chunks_mut(width)
            .zip(rows.clone())
            .for_each(|(to, row)| to.copy_from_slice(&self[row * width..][..width]));
        if let Some(((rounding, words), from)) = copy.rounded.as_mut().zip(rounded) {
            RoundedMut::new(*rounding, words, width).gather(from, rows);
        }
        copy
    }
}

impl Deref for Activations {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.values
    }
}
