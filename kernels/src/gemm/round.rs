//! Rounds the inputs of a projection, so that it can use the CPU's dot products.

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
    /// The words in a rounded row of `inputs` values.
    #[inline]
    pub const fn row_len(self, inputs: usize) -> usize {
        match self {
            Self::Int8 => inputs.div_ceil(GROUP) * (size_of::<RoundedGroup>() / size_of::<f32>()),
            Self::Bf16 => inputs.div_ceil(2),
        }
    }
}

/// [`GROUP`] inputs. The integers are held in `f32` words, which is how vectors are filled.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct RoundedGroup {
    /// Four bytes in each.
    pub quants: [f32; GROUP / 4],
    pub scale: f32,
    /// The sum of the rounded values, which is what a minimum in the weights multiplies.
    pub sum: f32,
    /// For each half of the group, what [`Dot::dot`] gives for weights of `-CENTER`. Sums that start
    /// there end as those of centred weights, which fit in 16 bits when the uncentred ones do not.
    pub starts: [f32; 2],
}

// SAFETY: the struct is all `f32`, so it has no padding and any bits are valid.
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

    /// Rounds each row of `x` into a row of `out`, which is [`Rounding::row_len`] wide. Only these
    /// kernels can read the result, and its words are not numbers: they may only be copied.
    pub fn round(self, rounding: Rounding, x: MatRef<'_>, mut out: MatMut<'_>) {
        assert!(x.rows() == out.rows() && out.cols() == rounding.row_len(x.cols()));
        dispatch_dot!(self, |d| with_dot!(d, {
            for row in 0..x.rows() {
                match rounding {
                    Rounding::Int8 => to_groups(d, x.row(row), bytemuck::cast_slice_mut(out.row(row))),
                    Rounding::Bf16 => to_bf16(x.row(row), bytemuck::cast_slice_mut(out.row(row))),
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
