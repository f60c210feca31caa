//! The few layouts that quantised weights are decoded to, and their product with rounded inputs.
//!
//! A decoded *group* is 32 inputs of one vector of outputs: eight vectors with four quants in each
//! lane, then a scale, and then perhaps a minimum. A weight is `scale * quant + minimum`.
//!
//! Six-bit quants come in halves of 16. After the scale are an integer multiplier of it for each half,
//! and then perhaps a minimum for each. Eight-bit quants end with their magnitudes, where those spare
//! the tiles an instruction. They may have a second scale, for their second half.

use crate::{
    gemm::round::{CENTER, GROUP, RoundedGroup},
    simd::{Dot, Simd, Vector},
    tile::{Tile, unrolled},
};

/// Vectors of quants in a group.
pub(super) const STEPS: usize = GROUP / 4;

/// Vectors in a group of the longest layout.
pub(super) const MAX_LEN: usize = TwoScales::LEN + STEPS;

/// Room for a group in any layout.
pub(super) type Group<D> = [Vector<D>; MAX_LEN];

/// The places of a group's scale and first multiplier.
const SCALE: usize = STEPS;
const MULTIPLIER: usize = SCALE + 1;

pub(super) trait Layout {
    /// Quants below 8 bits are unsigned, and those of 6 are stored [`CENTER`] too high.
    const BITS: usize;
    const HAS_MINIMUMS: bool;
    const HALVED: bool = Self::BITS == 6;
    const HAS_TWO_SCALES: bool = false;
    /// The place of the first minimum.
    const MINIMUM: usize = MULTIPLIER + if Self::HALVED { 2 } else { Self::HAS_TWO_SCALES as usize };
    /// Vectors in a group, without any magnitudes.
    const LEN: usize = Self::MINIMUM + if Self::HAS_MINIMUMS { 1 + Self::HALVED as usize } else { 0 };
}

pub(super) struct Quants<const BITS: usize, const HAS_MINIMUMS: bool>;

impl<const BITS: usize, const HAS_MINIMUMS: bool> Layout for Quants<BITS, HAS_MINIMUMS> {
    const BITS: usize = BITS;
    const HAS_MINIMUMS: bool = HAS_MINIMUMS;
}

/// For halves whose quants are too large for six bits, or whose scales are no small multiples of one.
pub(super) struct TwoScales;

impl Layout for TwoScales {
    const BITS: usize = 8;
    const HAS_MINIMUMS: bool = false;
    const HAS_TWO_SCALES: bool = true;
}

pub(super) const fn has_magnitudes<D: Dot, L: Layout>() -> bool {
    D::BY_MAGNITUDE && L::BITS == 8
}

/// Vectors in a group.
pub(super) const fn group_len<D: Dot, L: Layout>() -> usize {
    L::LEN + if has_magnitudes::<D, L>() { STEPS } else { 0 }
}

/// Sets each vector of a tile to `$value`. One operation at a time for the whole tile, none waits
/// for the one before.
macro_rules! set_each {
    ($d:ident, $tile:ident[$r:ident][$n:ident] = $value:expr) => {
        for $r in 0..R {
            for $n in 0..N {
                $tile[$r][$n] = if const { R > 1 } { $d.in_order($value) } else { $value };
            }
        }
    };
}

/// Adds the products of `R` rows and `N` vectors of outputs, over one group, to `sums`.
///
/// Every product goes through here, one group after another, which is why the number of rows
/// changes no bit.
#[inline(always)]
pub(super) fn accumulate<D: Dot, L: Layout, const R: usize, const N: usize>(
    d: D,
    sums: &mut Tile<D::S, R, N>,
    x: [&RoundedGroup; R],
    weights: [&[Vector<D>]; N],
) {
    let s = d.simd();
    // More than 16 products of five bits could overflow narrow sums.
    let mut terms = if const { L::HALVED || L::BITS == 5 && D::NARROW } {
        let mut first = dots::<D, L, R, N, { STEPS / 2 }>(d, x, weights, 0);
        let second = dots::<D, L, R, N, { STEPS / 2 }>(d, x, weights, 1);
        set_each!(d, first[r][n] = d.add(first[r][n], second[r][n]));
        first
    } else if const { L::HAS_TWO_SCALES } {
        dots::<D, L, R, N, { STEPS / 2 }>(d, x, weights, 0)
    } else {
        dots::<D, L, R, N, STEPS>(d, x, weights, 0)
    };
    set_each!(d, terms[r][n] = d.to_float(terms[r][n]));
    set_each!(d, terms[r][n] = s.mul(terms[r][n], weights[n][SCALE]));
    if const { L::HAS_TWO_SCALES } {
        let second = dots::<D, L, R, N, { STEPS / 2 }>(d, x, weights, 1);
        set_each!(d, terms[r][n] = s.mul_add(d.to_float(second[r][n]), weights[n][SCALE + 1], terms[r][n]));
    }
    unrolled!(r < R => {
        for n in 0..N {
            sums[r][n] = s.mul_add(terms[r][n], s.splat(x[r].scale), sums[r][n]);
            for (half, &minimum) in weights[n][L::MINIMUM..L::LEN].iter().enumerate() {
                let sum = if const { L::HALVED } {
                    s.mul(d.to_float(d.widen(d.splat(x[r].starts[half]))), s.splat(x[r].scale / -CENTER as f32))
                } else {
                    s.splat(x[r].sum)
                };
                sums[r][n] = s.mul_add(minimum, sum, sums[r][n]);
            }
        }
    });
}

/// The `i32` sums over the `part`th run of `COUNT` steps.
#[inline(always)]
fn dots<D: Dot, L: Layout, const R: usize, const N: usize, const COUNT: usize>(
    d: D,
    x: [&RoundedGroup; R],
    weights: [&[Vector<D>]; N],
    part: usize,
) -> Tile<D::S, R, N> {
    let s = d.simd();
    let mut dots = [[s.zero(); N]; R];
    for (dots, x) in dots.iter_mut().zip(x) {
        if const { L::HALVED } {
            *dots = [d.splat(x.starts[part]); N];
        } else if const { L::BITS == 8 && D::BIASED } {
            let starts = [d.splat(x.starts[0]), d.splat(x.starts[1])];
            let start = if const { L::HAS_TWO_SCALES } { starts[part] } else { d.add(starts[0], starts[1]) };
            *dots = [d.shift_left(start, (128 / CENTER).ilog2() as usize); N];
        }
    }
    unrolled!(step < COUNT => {
        let step = part * COUNT + step;
        if const { has_magnitudes::<D, L>() } {
            set_each!(d, dots[r][n] = {
                d.dot_magnitudes(dots[r][n], weights[n][step], weights[n][L::LEN + step], d.splat(x[r].quants[step]))
            });
        } else if const { L::BITS == 8 } {
            set_each!(d, dots[r][n] = d.dot_word::<true>(dots[r][n], weights[n][step], &x[r].quants, step));
        } else {
            set_each!(d, dots[r][n] = d.dot_word::<false>(dots[r][n], weights[n][step], &x[r].quants, step));
        }
    });
    if const { L::HALVED } {
        set_each!(d, dots[r][n] = d.widen_times(dots[r][n], weights[n][MULTIPLIER + part]));
    } else if const { L::BITS < 8 } {
        set_each!(d, dots[r][n] = d.widen(dots[r][n]));
    }
    dots
}

/// The exact values of the four inputs of one step of a group.
#[inline(always)]
pub(super) fn values<D: Dot, L: Layout>(d: D, group: &[Vector<D>], step: usize) -> [Vector<D>; 4] {
    let (s, half) = (d.simd(), if L::HALVED || L::HAS_TWO_SCALES { step / (STEPS / 2) } else { 0 });
    // No type has so many bits that one of these products is rounded, but for the factor of a whole matrix.
    let mut values = [group[SCALE + if L::HAS_TWO_SCALES { half } else { 0 }]; 4];
    for (i, value) in values.iter_mut().enumerate() {
        let mut quant = d.to_float(d.signed_byte(group[step], i));
        if L::HALVED {
            *value = s.mul(*value, d.to_float(d.widen_times(d.splat(1), group[MULTIPLIER + half])));
            quant = s.sub(quant, s.splat(CENTER as f32));
        }
        *value = s.mul(*value, quant);
        if L::HAS_MINIMUMS {
            *value = s.add(*value, group[L::MINIMUM + half]);
        }
    }
    values
}
