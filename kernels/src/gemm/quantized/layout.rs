//! The few layouts that quantised weights are decoded to, and their product with rounded inputs.
//!
//! A decoded *group* is 32 inputs of one vector of outputs: eight vectors with four quants in each
//! lane, then the scales, then the minimums. A weight is `scale * quant + minimum`.

use crate::{
    gemm::round::{CENTER, GROUP, RoundedGroup},
    simd::{Dot, Simd, Vector},
    tile::{Tile, unrolled},
};

/// Vectors of quants in a group.
pub(super) const STEPS: usize = GROUP / 4;

/// Room for a group in any layout.
pub(super) type Group<D> = [Vector<D>; STEPS + 4];

pub(super) trait Layout {
    /// Quants below 8 bits are unsigned, and those of 6 are stored [`CENTER`] too high.
    const BITS: usize;
    /// How many runs of inputs have a scale of their own.
    const SCALES: usize = if Self::BITS == 6 { 2 } else { 1 };
    /// Whether each also has a minimum.
    const MINIMUMS: bool;
    /// Vectors in a group.
    const LEN: usize = STEPS + Self::SCALES * if Self::MINIMUMS { 2 } else { 1 };
}

pub(super) struct Quants<const BITS: usize, const MINIMUMS: bool>;

impl<const BITS: usize, const MINIMUMS: bool> Layout for Quants<BITS, MINIMUMS> {
    const BITS: usize = BITS;
    const MINIMUMS: bool = MINIMUMS;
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
    let mut starts = [s.zero(); R];
    match const { L::BITS } {
        6 => {
            for half in 0..2 {
                for r in 0..R {
                    starts[r] = s.splat(x[r].starts[half]);
                }
                let dots = dots::<D, L, R, N, 4>(d, starts, x, weights, 4 * half);
                add_scaled::<D, L, R, N>(d, sums, dots, x, weights, half);
            }
        }
        5 if const { D::NARROW } => {
            // More than 16 of these products could overflow the two 16-bit sums.
            let mut first = dots::<D, L, R, N, 4>(d, starts, x, weights, 0);
            let second = dots::<D, L, R, N, 4>(d, starts, x, weights, 4);
            for r in 0..R {
                for n in 0..N {
                    first[r][n] = d.add(first[r][n], second[r][n]);
                }
            }
            add_scaled::<D, L, R, N>(d, sums, first, x, weights, 0);
        }
        _ => {
            if const { L::BITS == 8 && D::BIASED } {
                for r in 0..R {
                    let start = d.add(s.splat(x[r].starts[0]), s.splat(x[r].starts[1]));
                    starts[r] = d.shift_left(start, (128 / CENTER).ilog2() as usize);
                }
            }
            add_scaled::<D, L, R, N>(d, sums, dots::<D, L, R, N, STEPS>(d, starts, x, weights, 0), x, weights, 0);
        }
    }
}

/// The `i32` sums over `COUNT` steps from `first`.
#[inline(always)]
fn dots<D: Dot, L: Layout, const R: usize, const N: usize, const COUNT: usize>(
    d: D,
    starts: [Vector<D>; R],
    x: [&RoundedGroup; R],
    weights: [&[Vector<D>]; N],
    first: usize,
) -> Tile<D::S, R, N> {
    let mut dots = [[starts[0]; N]; R];
    for r in 0..R {
        dots[r] = [starts[r]; N];
    }
    for step in 0..COUNT {
        for r in 0..R {
            let inputs = d.simd().splat(x[r].quants[first + step]);
            for n in 0..N {
                let (sums, quants) = (dots[r][n], weights[n][first + step]);
                dots[r][n] = if const { L::BITS == 8 } {
                    d.dot_signed(sums, quants, inputs)
                } else {
                    d.dot(sums, quants, inputs)
                };
            }
        }
    }
    if const { L::BITS < 8 } {
        for r in 0..R {
            for n in 0..N {
                dots[r][n] = d.widen(dots[r][n]);
            }
        }
    }
    dots
}

/// Adds `dots`, which cover the inputs of one scale, to `sums`.
#[inline(always)]
fn add_scaled<D: Dot, L: Layout, const R: usize, const N: usize>(
    d: D,
    sums: &mut Tile<D::S, R, N>,
    dots: Tile<D::S, R, N>,
    x: [&RoundedGroup; R],
    weights: [&[Vector<D>]; N],
    run: usize,
) {
    let s = d.simd();
    unrolled!(r < R => {
        let scale = s.splat(x[r].scale);
        for n in 0..N {
            sums[r][n] = s.mul_add(s.mul(d.to_float(dots[r][n]), weights[n][STEPS + run]), scale, sums[r][n]);
        }
        if const { L::MINIMUMS } {
            let sum = if const { L::SCALES == 1 } {
                s.splat(x[r].sum)
            } else {
                s.mul(d.to_float(d.widen(s.splat(x[r].starts[run]))), s.splat(x[r].scale / -CENTER as f32))
            };
            for n in 0..N {
                sums[r][n] = s.mul_add(weights[n][STEPS + L::SCALES + run], sum, sums[r][n]);
            }
        }
    });
}

/// The exact values of the four inputs of one step of a group.
#[inline(always)]
pub(super) fn values<D: Dot, L: Layout>(d: D, group: &[Vector<D>], step: usize) -> [Vector<D>; 4] {
    let (s, run) = (d.simd(), step * L::SCALES / STEPS);
    let mut values = [s.zero(); 4];
    for (i, value) in values.iter_mut().enumerate() {
        let quant = d.signed_byte(group[step], i);
        // No type has so many bits that this product is rounded.
        *value = s.mul(if L::BITS == 6 { s.sub(quant, s.splat(CENTER as f32)) } else { quant }, group[STEPS + run]);
        if L::MINIMUMS {
            *value = s.add(*value, group[STEPS + L::SCALES + run]);
        }
    }
    values
}
