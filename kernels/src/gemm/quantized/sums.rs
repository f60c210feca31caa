//! The product of `R` rounded rows and `N` vectors of decoded weights, over one run.
//!
//! A run's term is the sum of its minimums' products, in order, and of its scaled integer. The integer is exact, however
//! it is found, and every product adds floats only here. That is why the number of rows changes no bit.

use super::layout::{Layout, SCALE, WIDTH, center, groups_across, has_magnitudes};
use crate::{
    gemm::input_runs::{LONG, Run, STEPS, Span},
    simd::{Dot, Simd, Vector, blocks},
    tile::{Tile, unrolled},
};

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

/// Whether the integers of a tile are held as [`blocks`], and its weights have had their steps interleaved.
const fn is_in_blocks<D: Dot, const R: usize>() -> bool {
    D::HAS_BLOCKS && R.is_multiple_of(2)
}

/// Whether dot products add straight to a run's integers, with no step between its groups.
pub(super) const fn is_seamless<D: Dot, L: Layout>() -> bool {
    L::FOLDED || has_magnitudes::<D, L>()
}

/// Where the sums over `span` start.
#[inline(always)]
fn starts<D: Dot, L: Layout, const R: usize, const N: usize>(d: D, x: [&L::Run; R], span: Span) -> Tile<D::S, R, N> {
    let (mut starts, center) = ([[d.splat(0); N]; R], const { center::<D, L>() });
    if center > 0 {
        for r in 0..R {
            starts[r] = [if const { is_in_blocks::<D, R>() } {
                let [top, bottom] = [x[r & !1].start(span, center), x[r | 1].start(span, center)];
                blocks::from_halves(d.simd(), [top; 2], [bottom; 2])
            } else {
                d.splat(x[r].start(span, center))
            }; N];
        }
    }
    starts
}

/// The integers of a run before its first group.
#[inline(always)]
pub(super) fn first_integers<D: Dot, L: Layout, const R: usize, const N: usize>(
    d: D,
    x: [&L::Run; R],
) -> Tile<D::S, R, N> {
    if L::FOLDED { starts::<D, L, R, N>(d, x, Span::Run) } else { [[d.splat(0); N]; R] }
}

/// Adds the products of a group of the run to `integers`, or of the part of it that has its `scale`th scale.
#[inline(always)]
pub(super) fn add_group<D: Dot, L: Layout, const R: usize, const N: usize>(
    d: D,
    integers: &mut Tile<D::S, R, N>,
    x: [&L::Run; R],
    weights: [&[Vector<D>]; N],
    group: usize,
    scale: usize,
) {
    const HALF: usize = STEPS / 2;
    if const { L::SCALES == 2 } {
        add_steps::<D, L, R, N, HALF>(d, integers, x, weights, group, scale);
    // More than 16 products of five bits could overflow narrow sums.
    } else if const { L::MULTIPLIERS == 2 && !L::FOLDED || L::BITS == 5 && D::NARROW } {
        add_steps::<D, L, R, N, HALF>(d, integers, x, weights, group, 0);
        add_steps::<D, L, R, N, HALF>(d, integers, x, weights, group, 1);
    } else {
        add_steps::<D, L, R, N, STEPS>(d, integers, x, weights, group, 0);
    }
}

/// Adds the products of the `half`th `COUNT` steps of a group.
#[inline(always)]
fn add_steps<D: Dot, L: Layout, const R: usize, const N: usize, const COUNT: usize>(
    d: D,
    integers: &mut Tile<D::S, R, N>,
    x: [&L::Run; R],
    weights: [&[Vector<D>]; N],
    group: usize,
    half: usize,
) {
    let (s, span) = (d.simd(), if COUNT == STEPS { Span::Group(group) } else { Span::Half { group, half } });
    let mut dots = if const { is_seamless::<D, L>() } { *integers } else { starts::<D, L, R, N>(d, x, span) };
    macro_rules! multiplier {
        ($n:ident) => {
            if L::IS_LONG { weights[$n][L::multiplier(half)] } else { d.multiplier(d.splat(1), 0) }
        };
    }
    unrolled!(step < COUNT => {
        let step = half * COUNT + step;
        if const { has_magnitudes::<D, L>() } {
            set_each!(d, dots[r][n] = {
                let inputs = d.splat(x[r].quants()[group][step]);
                d.dot_magnitudes(dots[r][n], weights[n][step], weights[n][L::LEN + step], inputs, multiplier!(n))
            });
        } else if const { D::NARROW && R > 1 } {
            // A row's products, and then their sums: taken in turns, the sums would more often occupy a multiplier.
            for r in 0..R {
                let mut products = [d.splat(0); N];
                for n in 0..N {
                    products[n] = d.in_order(d.dot_word(products[n], weights[n][step], &x[r].quants()[group], step));
                }
                for n in 0..N {
                    dots[r][n] = d.in_order(d.add_dots(dots[r][n], d.in_order(products[n])));
                }
            }
        } else if const { !is_in_blocks::<D, R>() } {
            set_each!(d, dots[r][n] = d.dot_word(dots[r][n], weights[n][step], &x[r].quants()[group], step));
        } else if step.is_multiple_of(2) {
            set_each!(d, dots[r][n] = {
                let (top, bottom) = (&x[r & !1].quants()[group], &x[r | 1].quants()[group]);
                let inputs = blocks::transpose(s, [d.load_words(&top[step & !3..]), d.load_words(&bottom[step & !3..])]);
                d.dot_blocks(dots[r][n], inputs[step / 2 % 2], weights[n][step + r % 2])
            });
        }
    });
    if const { is_seamless::<D, L>() } {
        *integers = dots;
        return;
    }
    if const { D::NARROW } {
        set_each!(d, dots[r][n] = d.widen_times(dots[r][n], multiplier!(n)));
    }
    // Other forms multiply here, where NEON takes both steps as one instruction.
    set_each!(
        d,
        integers[r][n] = d.add(
            integers[r][n],
            if const { D::NARROW || !L::IS_LONG } {
                dots[r][n]
            } else if const { L::BITS == 4 && center::<D, L>() > 0 } {
                d.times_short(dots[r][n], multiplier!(n))
            } else if const { is_in_blocks::<D, R>() } {
                d.widen_times(dots[r][n], blocks::transpose(s, [multiplier!(n); 2])[r % 2])
            } else {
                d.widen_times(dots[r][n], multiplier!(n))
            }
        )
    );
}

/// Adds what the minimums of a group contribute to the `terms` of its run, which the first group starts.
#[inline(always)]
pub(super) fn add_minimums<D: Dot, L: Layout, const R: usize, const N: usize>(
    d: D,
    terms: &mut Tile<D::S, R, N>,
    x: [&L::Run; R],
    weights: [&[Vector<D>]; N],
    group: usize,
) {
    let s = d.simd();
    for half in 0..L::MINIMUMS {
        let span = if L::MINIMUMS == 1 { Span::Group(group) } else { Span::Half { group, half } };
        set_each!(
            d,
            terms[r][n] = {
                let (minimum, sum) = (weights[n][L::MINIMUM + half], s.splat(x[r].sum(span)));
                if group + half == 0 { s.mul(minimum, sum) } else { s.mul_add(minimum, sum, terms[r][n]) }
            }
        );
    }
}

/// The `terms` of all the minimums of `run`, which is a part of a piece.
#[inline(always)]
pub(super) fn minimums<D: Dot, L: Layout, const R: usize>(
    d: D,
    x: [&L::Run; R],
    run: &[Vector<D>],
) -> Tile<D::S, R, WIDTH> {
    let mut terms = [[d.splat(0); WIDTH]; R];
    unrolled!(group < LONG => {
        if group < L::GROUPS {
            add_minimums::<D, L, R, WIDTH>(d, &mut terms, x, groups_across::<D, L>(run, group), group);
        }
    });
    terms
}

/// Adds a run to `sums`: its `integers` times the `scale`th scale of any of its groups of `weights`, and the `terms` of
/// its minimums.
#[inline(always)]
pub(super) fn add_run<D: Dot, L: Layout, const R: usize, const N: usize>(
    d: D,
    sums: &mut Tile<D::S, R, N>,
    mut integers: Tile<D::S, R, N>,
    mut terms: Tile<D::S, R, N>,
    x: [&L::Run; R],
    weights: [&[Vector<D>]; N],
    scale: usize,
) {
    let s = d.simd();
    if const { is_in_blocks::<D, R>() } {
        blocks::transpose_tile(s, &mut integers);
    }
    set_each!(d, integers[r][n] = d.to_float(integers[r][n]));
    set_each!(
        d,
        terms[r][n] = {
            let (integer, scale) = (integers[r][n], weights[n][SCALE + scale]);
            if L::MINIMUMS > 0 { s.mul_add(integer, scale, terms[r][n]) } else { s.mul(integer, scale) }
        }
    );
    set_each!(d, sums[r][n] = s.mul_add(terms[r][n], s.splat(x[r].scale()), sums[r][n]));
}
