//! Rounds the inputs of a projection, so that it can use the CPU's dot products.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::{
    Kernels, MatMut, MatRef, Storage,
    backend::{dispatch_dot, dispatch_pairs},
    simd::{Dot, with_dot},
};

/// Inputs that share a scale.
pub(super) const GROUP: usize = 32;

/// What six-bit weights are stored above. See [`RoundedGroup::starts`].
pub(super) const CENTER: i32 = 32;

/// A group whose largest value is below this rounds to zeros, which keeps its products normal.
const SMALLEST: f32 = 1e-30;

/// What the inputs of [`Kernels::project_rounded`] are rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rounding {
    /// Blocks of 32 integers from −127 to 127, each block with an `f32` scale.
    Int8,
    /// The nearest bf16.
    Bf16,
}

impl Rounding {
    /// The words that a rounded row of `inputs` values takes.
    #[inline]
    pub const fn row_len(self, inputs: usize) -> usize {
        match self {
            Self::Int8 => inputs.div_ceil(GROUP) * (size_of::<RoundedGroup>() / size_of::<u32>()),
            Self::Bf16 => inputs.div_ceil(2),
        }
    }

    /// A row may be rounded in parts, if they are cut at multiples of this many columns. It is a power of two.
    #[inline]
    pub const fn granule(self) -> usize {
        match self {
            Self::Int8 => GROUP,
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
        Self { rounding, words: MatRef::new(words, rounding.row_len(cols)), cols }
    }

    /// How they are rounded.
    pub fn rounding(self) -> Rounding {
        self.rounding
    }

    /// The number of rows.
    pub fn rows(self) -> usize {
        self.words.rows()
    }

    /// How many of them take no more memory than one row of `f32`.
    pub fn rows_per_float_row(self) -> usize {
        (self.cols / self.words.cols()).max(1)
    }

    /// A range of rows.
    pub fn slice_rows(self, range: Range<usize>) -> Self {
        Self { words: self.words.slice_rows(range), ..self }
    }
}

impl<'a> RoundedMut<'a> {
    /// `words` has [`Rounding::row_len`] of them for each row of `cols` values.
    pub fn new(rounding: Rounding, words: &'a mut [u32], cols: usize) -> Self {
        Self { rounding, words: MatMut::new(words, rounding.row_len(cols)), cols }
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
        let (before, after) = self.words.split_cols(self.rounding.row_len(at));
        (Self { words: before, cols: at, ..self }, Self { words: after, cols: self.cols - at, ..self })
    }

    /// Fills its rows with the rows of `from` that have these numbers.
    pub fn gather(mut self, from: Rounded<'_>, rows: impl Iterator<Item = usize>) {
        assert!(self.rounding == from.rounding && self.cols == from.cols);
        rows.enumerate().for_each(|(to, row)| self.words.row(to).copy_from_slice(from.words.row(row)));
    }
}

/// [`GROUP`] inputs.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct RoundedGroup {
    /// Four signed bytes in each.
    pub quants: [u32; GROUP / 4],
    pub scale: f32,
    /// The sum of the rounded values, which is what a minimum in the weights multiplies.
    pub sum: f32,
    /// For each half of the group, what [`Dot::dot`] gives for weights of `-CENTER`. Sums that start
    /// there end as those of centred weights, which fit in 16 bits when the uncentred ones do not.
    pub starts: [u32; 2],
}

// SAFETY: the struct is all numbers of 32 bits, so it has no padding and any bits are valid.
unsafe impl Zeroable for RoundedGroup {}
// SAFETY: as for `Zeroable`.
unsafe impl Pod for RoundedGroup {}

impl Kernels {
    /// How inputs are rounded for weights of this type, if these kernels gain by that.
    pub fn rounding(self, storage: Storage) -> Option<Rounding> {
        match storage {
            Storage::Bf16 => dispatch_pairs!(self, |_s| Rounding::Bf16),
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
                    Rounding::Int8 => to_groups(d, x.row(row), bytemuck::cast_slice_mut(words.row(row))),
                    Rounding::Bf16 => to_bf16(x.row(row), bytemuck::cast_slice_mut(words.row(row))),
                }
            }
        }));
    }
}

#[inline(always)]
fn to_bf16(values: &[f32], out: &mut [u16]) {
    for (slot, value) in out.iter_mut().zip(values) {
        let bits = value.to_bits();
        let nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        *slot = (if value.is_nan() { f32::NAN.to_bits() } else { nearest_even } >> 16) as u16;
    }
    out[values.len()..].fill(0);
}

#[inline(always)]
fn to_groups<D: Dot>(_: D, values: &[f32], out: &mut [RoundedGroup]) {
    let (whole, rest) = values.as_chunks();
    for (slot, values) in out.iter_mut().zip(whole) {
        to_group(values, slot);
    }
    if !rest.is_empty() {
        let mut padded = [0.0; GROUP];
        padded[..rest.len()].copy_from_slice(rest);
        to_group(&padded, &mut out[whole.len()]);
    }
    for group in out {
        add_sums::<D>(group);
    }
}

/// Written over plain arrays, in a form that the compiler vectorises.
#[inline(always)]
fn to_group(values: &[f32; GROUP], slot: &mut RoundedGroup) {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;

    // Comparing bits ranks a NaN highest, so that it becomes the scale.
    let mut largest = 0;
    for value in values {
        largest = value.abs().to_bits().max(largest);
    }
    let largest = f32::from_bits(largest);
    let (scale, inverse) = if largest < SMALLEST { (0.0, 0.0) } else { (largest / 127.0, 127.0 / largest) };
    let mut quants = [0i8; GROUP];
    for (quant, value) in quants.iter_mut().zip(values) {
        *quant = (value * inverse + ROUNDER).to_bits() as i8;
    }

    slot.quants = bytemuck::cast(quants);
    slot.scale = scale;
}

/// Adds up the quants in 16-bit fields of plain integers, after raising each by 128.
#[inline(always)]
fn add_sums<D: Dot>(group: &mut RoundedGroup) {
    const EVEN_BYTES: u64 = 0x00ff_00ff_00ff_00ff;

    let mut sum = 0;
    for (start, half) in group.starts.iter_mut().zip(bytemuck::cast::<_, [[u64; 2]; 2]>(group.quants)) {
        let [a, b] = half.map(|bytes| bytes ^ 0x8080_8080_8080_8080);
        let pairs = (a & EVEN_BYTES) + (a >> 8 & EVEN_BYTES) + (b & EVEN_BYTES) + (b >> 8 & EVEN_BYTES);
        let pairs = (pairs + (pairs >> 32)) as i32;
        let [low, high] = [pairs & 0xffff, pairs >> 16].map(|raised| raised - 8 * 128);
        sum += low + high;
        let [low, high] = [-CENTER * low, -CENTER * high];
        *start = bytemuck::cast(if D::NARROW { low & 0xffff | high << 16 } else { low + high });
    }
    group.sum = group.scale * sum as f32;
}
