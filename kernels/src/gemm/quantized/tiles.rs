//! Multiplies rounded rows by a decoded piece.

use std::{
    array,
    hint::black_box,
    ops::Range,
    sync::atomic::{Ordering::SeqCst, compiler_fence},
};

use super::{
    fold,
    job::{Product, Totals},
    layout::{Folded, Layout, group_len, groups_across, has_magnitudes, raise_minimum},
    sums::{add_group, add_run, first_integers, is_seamless, minimums},
    unit,
};
use crate::{
    gemm::input_runs::{LONG, Run, STEPS},
    matrix_unit,
    simd::{Dot, Simd, with_dot},
    tile::unrolled,
};

/// With fewer rows, folding a piece would take longer than it saves.
const ROWS_TO_FOLD_FOR: usize = 24;

pub(super) fn run<D: Dot, L: Layout>(d: D, job: &mut Product<'_, D>, unit: Option<&mut matrix_unit::Tiles>) {
    if const { D::TILE_VECTORS == 4 } {
        run_across::<D, L, 4>(d, job, unit)
    } else {
        run_across::<D, L, 2>(d, job, unit)
    }
}

fn run_across<D: Dot, L: Layout, const N: usize>(
    d: D,
    job: &mut Product<'_, D>,
    unit: Option<&mut matrix_unit::Tiles>,
) {
    with_dot!(d, {
        for group in job.piece.chunks_exact_mut(const { group_len::<D, L>() }) {
            raise_minimum::<D, L>(d, group);
        }
    });
    if const { L::SCALES == 1 && D::SUITS_A_UNIT }
        && let Some(unit) = unit.filter(|_| job.x.rows() >= matrix_unit::ROWS)
    {
        return unit::tiles::<D, L, N>(d, job, unit);
    }
    // Narrow sums are quicker with small quants than with bytes.
    if const { L::BITS == 6 && D::TUNED && !D::NARROW } && job.fits_bytes && job.x.rows() >= ROWS_TO_FOLD_FOR {
        fold::in_place::<D, L>(d, job.piece);
        return cover::<D, Folded<L>, N>(d, job);
    }
    cover::<D, L, N>(d, job);
}

/// Covers the rows with the tallest tiles that fit.
fn cover<D: Dot, L: Layout, const N: usize>(d: D, job: &mut Product<'_, D>) {
    let mut rows = 0..job.x.rows();
    if const { D::HAS_BLOCKS } {
        // An odd row has no partner, and needs the steps as they are.
        rows.start = tiles::<D, L, 1, N>(d, job, 0..rows.end % 2).start;
        for group in job.piece.chunks_exact_mut(const { group_len::<D, L>() }) {
            group[..STEPS].as_chunks_mut().0.iter_mut().for_each(|pair| *pair = d.simd().interleave(pair[0], pair[1]));
        }
    }
    if const { D::TILE_ROWS >= 6 } {
        rows = tiles::<D, L, 6, N>(d, job, rows);
    }
    if const { D::TILE_ROWS >= 4 } {
        rows = tiles::<D, L, 4, N>(d, job, rows);
    }
    rows = tiles::<D, L, 2, N>(d, job, rows);
    tiles::<D, L, 1, N>(d, job, rows);
}

/// Runs as many tiles as fit in `rows`, and returns the rows that are left.
#[inline(never)]
fn tiles<D: Dot, L: Layout, const R: usize, const N: usize>(
    d: D,
    job: &mut Product<'_, D>,
    mut rows: Range<usize>,
) -> Range<usize> {
    with_dot!(d, {
        let (s, mut ahead, (first, stride)) = (d.simd(), job.ahead, job.x.raw());
        let runs = job.piece.chunks_exact(L::GROUPS * N * const { group_len::<D, L>() });
        assert!(job.x.cols() == runs.len() * L::Run::WORDS && rows.end <= job.x.rows());
        let mut totals = Totals { out: job.totals.out.reborrow(), ..job.totals };
        // The floats, which a run touches once, leave the registers to the dot products and the run's integers.
        let tiles_in_use = if const { L::IS_LONG && !is_seamless::<D, L>() } { 3 } else { 2 };
        let spills_floats = tiles_in_use * R * N >= D::REGISTERS * 3 / 4 + usize::from(!L::IS_LONG);

        while rows.len() >= R {
            let (row, mut sums) = (rows.start, [[s.zero(); N]; R]);
            for (r, sums) in sums.iter_mut().enumerate() {
                *sums = totals.load(s, row + r, 0);
                // Both ends of a row of the next tile, which may not be aligned.
                s.prefetch(totals.out.address(row + R + r, 0));
                s.prefetch(totals.out.address(row + R + r, N * D::S::LANES - 1));
            }
            let mut top = first.wrapping_add(row * stride).cast::<L::Run>();
            if spills_floats {
                black_box(&mut sums);
            }
            for run in runs.clone() {
                // SAFETY: the tile's rows are in `job.x`, and each has as many runs as the piece.
                let x = array::from_fn(|r| unsafe { &*top.byte_add(r * stride * size_of::<u32>()) });
                for scale in 0..L::SCALES {
                    // Once for each group, but in one place, where a branch does not hold up the products.
                    if scale == 0 {
                        ahead.fetch(d, L::GROUPS);
                    }
                    let mut integers = first_integers::<D, L, R, N>(d, x);
                    macro_rules! add_group {
                        ($group:expr) => {
                            let weights = groups_across::<D, L, N>(run, $group);
                            add_group::<D, L, R, N>(d, &mut integers, x, weights, $group, scale);
                        };
                    }
                    if const { R >= 4 && L::IS_LONG && !has_magnitudes::<D, L>() } {
                        unrolled!(group < LONG => { add_group!(group); });
                    } else {
                        for group in 0..L::GROUPS {
                            add_group!(group);
                        }
                    }
                    let terms = minimums::<D, L, R, N>(d, x, run);
                    add_run::<D, L, R, N>(d, &mut sums, integers, terms, x, groups_across::<D, L, N>(run, 0), scale);
                    if spills_floats {
                        compiler_fence(SeqCst);
                    }
                }
                top = top.wrapping_add(1);
            }
            for (r, &sums) in sums.iter().enumerate() {
                totals.store(s, row + r, 0, sums);
            }
            rows.start += R;
        }
        job.ahead = ahead;
        rows
    })
}
