//! The few layouts that quantised weights are decoded to.
//!
//! A decoded *group* is 32 inputs of one vector of outputs. It has eight vectors with four quants in each lane, and
//! then its scales, its integer multipliers and its minimums. Where there are two of a kind, each is for half of the
//! group. A weight is `scale * multiplier * quant + minimum`.
//!
//! Weights with multipliers have the same scale all along a [`LongRun`] of inputs, so their sums stay integers until
//! its end.

use std::marker::PhantomData;

use super::recode::BYTES;
use crate::{
    gemm::input_runs::{LongRun, Run, STEPS, ShortRun},
    simd::{Dot, Simd, Vector},
};

/// Vectors across a piece, and across its tiles.
pub(super) const WIDTH: usize = 2;

/// What quants of 6 bits are stored above.
pub(super) const CENTER: u32 = 32;

/// Vectors in a group of the longest layout.
pub(super) const MAX_LEN: usize = Multiplied::<8, 2, 0>::LEN + STEPS;

/// Room for a group in any layout.
pub(super) type Group<D> = [Vector<D>; MAX_LEN];

/// The place of a group's first scale.
pub(super) const SCALE: usize = STEPS;

pub(super) trait Layout {
    type Run: Run;
    /// Quants of 4 and 5 bits are unsigned, those of 6 are stored [`CENTER`] too high, and those of 8 are signed.
    const BITS: usize;
    const SCALES: usize = 1;
    const MULTIPLIERS: usize = 0;
    const MINIMUMS: usize = 0;
    /// Whether the multipliers have already been applied to the quants.
    const FOLDED: bool = false;

    /// The places of the first multiplier and the first minimum.
    const MULTIPLIER: usize = SCALE + Self::SCALES;
    const MINIMUM: usize = Self::MULTIPLIER + Self::MULTIPLIERS;
    /// Vectors in a group, without any magnitudes.
    const LEN: usize = Self::MINIMUM + Self::MINIMUMS;
    const IS_LONG: bool = Self::MULTIPLIERS > 0;
    /// Groups in a run.
    const GROUPS: usize = Self::Run::GROUPS;

    /// The place of the multiplier for a half of a group.
    #[inline(always)]
    fn multiplier(half: usize) -> usize {
        Self::MULTIPLIER + if Self::MULTIPLIERS == 2 { half } else { 0 }
    }
}

pub(super) struct Quants<const BITS: usize, const MINIMUMS: usize>;

impl<const BITS: usize, const MINIMUMS: usize> Layout for Quants<BITS, MINIMUMS> {
    type Run = ShortRun;
    const BITS: usize = BITS;
    const MINIMUMS: usize = MINIMUMS;
}

/// For halves whose scales are no small multiples of one.
pub(super) struct TwoScales;

impl Layout for TwoScales {
    type Run = ShortRun;
    const BITS: usize = 8;
    const SCALES: usize = 2;
}

pub(super) struct Multiplied<const BITS: usize, const MULTIPLIERS: usize, const MINIMUMS: usize>;

impl<const BITS: usize, const MULTIPLIERS: usize, const MINIMUMS: usize> Layout
    for Multiplied<BITS, MULTIPLIERS, MINIMUMS>
{
    type Run = LongRun;
    const BITS: usize = BITS;
    const MULTIPLIERS: usize = MULTIPLIERS;
    const MINIMUMS: usize = MINIMUMS;
}

/// `L`, with each quant replaced by its product with its multiplier.
pub(super) struct Folded<L>(PhantomData<L>);

impl<L: Layout> Layout for Folded<L> {
    type Run = L::Run;
    const BITS: usize = 8;
    const MULTIPLIERS: usize = L::MULTIPLIERS;
    const MINIMUMS: usize = L::MINIMUMS;
    const FOLDED: bool = true;
}

/// Whether a group ends with the magnitudes of its quants, which spare the tiles an instruction.
pub(super) const fn has_magnitudes<D: Dot, L: Layout>() -> bool {
    D::NARROW && L::BITS == 8
}

/// Vectors in a group.
pub(super) const fn group_len<D: Dot, L: Layout>() -> usize {
    L::LEN + if has_magnitudes::<D, L>() { STEPS } else { 0 }
}

/// The groups that lie side by side, so many down from the top of `piece`.
#[inline(always)]
pub(super) fn groups_across<D: Dot, L: Layout>(piece: &[Vector<D>], down: usize) -> [&[Vector<D>]; WIDTH] {
    let len = const { group_len::<D, L>() };
    let (left, right) = piece[down * WIDTH * len..][..WIDTH * len].split_at(len);
    [left, right]
}

/// What products take off each stored quant. Without 8, those of 4 bits would have sums too large for the quick
/// [`Dot::times_short`].
pub(super) const fn center<D: Dot, L: Layout>() -> u32 {
    match L::BITS {
        4 if D::BIASED && L::IS_LONG => 8,
        6 => CENTER,
        8 if D::BIASED => 128,
        _ => 0,
    }
}

/// Turns signed bytes into stored quants of 8 bits, or back.
#[inline(always)]
pub(super) fn flip_bias<D: Dot>(d: D, quants: Vector<D>) -> Vector<D> {
    if D::BIASED { d.xor(quants, d.splat(128 * BYTES)) } else { quants }
}

/// The multiplier of a half of a group, as an `i32`.
#[inline(always)]
pub(super) fn multiplier<D: Dot, L: Layout>(d: D, group: &[Vector<D>], half: usize) -> Vector<D> {
    if L::IS_LONG { d.widen_times(d.splat(1), group[L::multiplier(half)]) } else { d.splat(1) }
}

/// Readies a group for products: its minimum gains what they will take off unsigned quants.
#[inline(always)]
pub(super) fn raise_minimum<D: Dot, L: Layout>(d: D, group: &mut [Vector<D>]) {
    if const { L::BITS == 4 && center::<D, L>() > 0 } {
        let raised = d.to_float(d.shift_left(group[L::MULTIPLIER], center::<D, L>().ilog2() as usize));
        group[L::MINIMUM] = d.simd().mul_add(raised, group[SCALE], group[L::MINIMUM]);
    }
}

/// The exact values of the four inputs of one step of a group, as it was decoded.
#[inline(always)]
pub(super) fn values<D: Dot, L: Layout>(d: D, group: &[Vector<D>], step: usize) -> [Vector<D>; 4] {
    let (s, half) = (d.simd(), step / (STEPS / 2));
    let quants = if L::BITS == 8 { flip_bias(d, group[step]) } else { group[step] };
    // No type has so many bits that one of these products is rounded, but for the factor of a whole matrix.
    let mut values = [group[SCALE + half % L::SCALES]; 4];
    for (i, value) in values.iter_mut().enumerate() {
        let quant = d.to_float(d.signed_byte(quants, i));
        if L::IS_LONG {
            *value = s.mul(*value, d.to_float(multiplier::<D, L>(d, group, half)));
        }
        *value = s.mul(*value, if L::BITS == 6 { s.sub(quant, s.splat(CENTER as f32)) } else { quant });
        if L::MINIMUMS > 0 {
            *value = s.add(*value, group[L::MINIMUM + half % L::MINIMUMS.max(1)]);
        }
    }
    values
}
