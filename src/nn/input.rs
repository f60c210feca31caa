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

/// The roundings that the readers of some rows want. A file may mix types of weights that take different ones.
#[derive(Clone, Copy, Default)]
pub(super) struct Roundings([Option<Rounding>; 2]);

impl FromIterator<Rounding> for Roundings {
    /// Readers that want a third get the exact rows.
    fn from_iter<I: IntoIterator<Item = Rounding>>(wanted: I) -> Self {
        let mut wanted = wanted.into_iter();
        let first = wanted.next();
        Self([first, wanted.find(|&other| Some(other) != first)])
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    /// `[rows, width]`. The reader knows the width.
    pub(super) values: &'a [f32],
    /// What has yet to be applied to them.
    norm: Option<&'a Norm>,
    rounded: [Option<Rounded<'a>>; 2],
}

impl<'a> Input<'a> {
    /// `norm(values)`, or just the values.
    pub fn normed(values: &'a [f32], norm: Option<&'a Norm>) -> Self {
        Self { values, norm, rounded: [None; 2] }
    }

    pub fn rows(self, rows: Range<usize>, width: usize) -> Self {
        let values = &self.values[rows.start * width..rows.end * width];
        Self { values, rounded: self.rounded.map(|rounded| Some(rounded?.slice_rows(rows.clone()))), ..self }
    }

    pub(super) fn rounded(self, rounding: Rounding) -> Option<Rounded<'a>> {
        self.rounded.into_iter().flatten().find(|rounded| rounded.rounding() == rounding)
    }

    /// [`prepare`](Self::prepare), unless its readers can take it as it is.
    pub(super) fn prepare_if_needed(
        self,
        exec: Exec,
        width: usize,
        Roundings(wanted): Roundings,
    ) -> Option<Activations> {
        let is_ready = self.norm.is_none() && wanted.into_iter().flatten().all(|own| self.rounded(own).is_some());
        (!is_ready).then(|| self.prepare(exec, width, wanted[0]).with_second_rounding(exec, wanted[1]))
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
        exec.block_size * if self.rounded[0].is_some() { 2 } else { 1 }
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
        let rounded =
            rounded.each_ref().map(|own| own.as_ref().map(|own| Rounded::new(own.rounding, &own.words, *width)));
        Self { values, norm: None, rounded }
    }
}

/// A matrix with the rounded copies that its readers take.
pub(crate) struct Activations {
    values: Scratch,
    width: usize,
    rounded: [Option<RoundedCopy>; 2],
}

struct RoundedCopy {
    rounding: Rounding,
    words: Scratch<u32>,
}

impl RoundedCopy {
    fn new(rounding: Rounding, rows: usize, width: usize) -> Self {
        Self { rounding, words: Scratch::words(rows * rounding.row_len(width)) }
    }

    fn place(&mut self, width: usize) -> RoundedMut<'_> {
        RoundedMut::new(self.rounding, &mut self.words, width)
    }
}

impl Activations {
    /// It may be read once every part of its [`patch`](Self::patch) has been finished.
    pub(super) fn new(values: Scratch, width: usize, rounding: Option<Rounding>) -> Self {
        let rounded = rounding.map(|rounding| RoundedCopy::new(rounding, values.len() / width, width));
        Self { rounded: [rounded, None], values, width }
    }

    pub(super) fn patch(&mut self) -> Patch<'_> {
        Patch::new(&mut self.values, self.width).with_rounded(self.rounded[0].as_mut().map(|own| own.place(self.width)))
    }

    fn with_second_rounding(mut self, exec: Exec, rounding: Option<Rounding>) -> Self {
        if let Some(rounding) = rounding {
            let copy = self.rounded[1].insert(RoundedCopy::new(rounding, self.values.len() / self.width, self.width));
            Patch::new(&mut self.values, self.width).with_rounded(Some(copy.place(self.width))).finish(exec, &|_| {});
        }
        self
    }

    /// Finishes all of it, in one loop.
    pub(super) fn finish(mut self, exec: Exec, finish: Finish<'_>) -> Self {
        self.patch().finish(exec, finish);
        self
    }

    /// The rows with these numbers, for `readers`. Its floats are stale if they all take its rounded copy.
    pub(super) fn gather(
        &self,
        rows: impl ExactSizeIterator<Item = usize> + Clone,
        mut readers: impl Iterator<Item = Option<Rounding>>,
    ) -> Self {
        let (width, [rounded, _]) = (self.width, Input::from(self).rounded);
        let rounding = rounded.map(Rounded::rounding);
        let mut copy = Self::new(Scratch::new(rows.len() * width), width, rounding);
        if readers.any(|wanted| wanted.is_none() || wanted != rounding) {
            let places = copy.values.chunks_mut(width).zip(rows.clone());
            places.for_each(|(to, row)| to.copy_from_slice(&self[row * width..][..width]));
        }
        if let Some((to, from)) = copy.rounded[0].as_mut().zip(rounded) {
            to.place(width).gather(from, rows);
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
