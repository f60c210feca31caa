//! Multiplies rounded rows by a decoded piece.

use std::{
    hint::black_box,
    ops::Range,
    sync::atomic::{Ordering::SeqCst, compiler_fence},
};

use super::{
    fold,
    job::{PieceJob, Totals},
    layout::{Folded, Layout, WIDTH, group_len, groups_across, has_magnitudes, raise_minimum},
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

pub(super) fn run<D: Dot, L: Layout>(d: D, job: &mut PieceJob<'_, D>, unit: Option<&mut matrix_unit::Configured>) {
    with_dot!(d, {
        for group in job.piece.chunks_exact_mut(const { group_len::<D, L>() }) {
            raise_minimum::<D, L>(d, group);
        }
    });
    if const { L::SCALES == 1 && D::SUITS_A_UNIT }
        && let Some(unit) = unit.filter(|_| job.x.rows() >= matrix_unit::ROWS)
    {
        return unit::tiles::<D, L>(d, job, unit);
    }
    // Narrow sums are quicker with small quants than with bytes.
    if const { L::BITS == 6 && D::TUNED && !D::NARROW } && job.fits_bytes && job.x.rows() >= ROWS_TO_FOLD_FOR {
        fold::in_place::<D, L>(d, job.piece);
        return cover::<D, Folded<L>>(d, job);
    }
    cover::<D, L>(d, job);
}

/// Covers the rows with the tallest tiles that fit.
fn cover<D: Dot, L: Layout>(d: D, job: &mut PieceJob<'_, D>) {
    let mut rows = 0..job.x.rows();
    if const { D::HAS_BLOCKS } {
        // An odd row has no partner, and needs the steps as they are.
        rows.start = tiles::<D, L, 1>(d, job, 0..rows.end % 2).start;
        for group in job.piece.chunks_exact_mut(const { group_len::<D, L>() }) {
            group[..STEPS].as_chunks_mut().0.iter_mut().for_each(|pair| *pair = d.simd().interleave(pair[0], pair[1]));
        }
    }
    if const { D::TILE_ROWS >= 6 } {
        rows = tiles::<D, L, 6>(d, job, rows);
    }
    if const { D::TILE_ROWS >= 4 } {
        rows = tiles::<D, L, 4>(d, job, rows);
    }
    rows = tiles::<D, L, 2>(d, job, rows);
    tiles::<D, L, 1>(d, job, rows);
}

/// Runs as many tiles as fit in `rows`, and returns the rows that are left.
#[inline(never)]
fn tiles<D: Dot, L: Layout, const R: usize>(d: D, job: &mut PieceJob<'_, D>, mut rows: Range<usize>) -> Range<usize> {
    with_dot!(d, {
        let (s, mut ahead, (first, stride)) = (d.simd(), job.ahead, job.x.raw());
        let runs = job.piece.chunks_exact(L::GROUPS * WIDTH * const { group_len::<D, L>() });
        assert!(job.x.cols() == runs.len() * L::Run::WORDS && rows.end <= job.x.rows());
        let mut totals = Totals { out: job.totals.out.reborrow(), ..job.totals };
        // The floats, which a run touches once, leave the registers to the dot products and the run's integers.
        let tiles_in_use = 2 + usize::from(L::MINIMUMS > 0 || L::IS_LONG && !is_seamless::<D, L>());
        let spills_floats = tiles_in_use * R * WIDTH >= D::REGISTERS * 3 / 4;

        while rows.len() >= R {
            let (row, mut sums) = (rows.start, [[s.zero(); WIDTH]; R]);
            unrolled!(r < R => {
                sums[r] = totals.load(s, row + r, 0);
                // Both ends of a row of the next tile, which may not be aligned.
                s.prefetch(totals.out.address(row + R + r, 0));
                s.prefetch(totals.out.address(row + R + r, WIDTH * D::S::LANES - 1));
            });
            let mut top = first.wrapping_add(row * stride).cast::<L::Run>();
            if spills_floats {
                black_box(&mut sums);
            }
            for run in runs.clone() {
                // SAFETY: the tile has at least one row, with as many runs as the piece.
                let mut x = [unsafe { &*top }; R];
                for (r, x) in x.iter_mut().enumerate() {
                    // SAFETY: the tile's rows are in `job.x`, and each has as many runs as the piece.
                    *x = unsafe { &*top.byte_add(r * stride * size_of::<u32>()) };
                }
                ahead.fetch(d, L::GROUPS);
                for scale in 0..L::SCALES {
                    let mut integers = first_integers::<D, L, R, WIDTH>(d, x);
                    macro_rules! add_group {
                        ($group:expr) => {
                            let weights = groups_across::<D, L>(run, $group);
                            add_group::<D, L, R, WIDTH>(d, &mut integers, x, weights, $group, scale);
                        };
                    }
                    // Unrolled, the first group adds to nothing, and the last stores nothing.
                    if const { R >= 4 && L::IS_LONG && !has_magnitudes::<D, L>() } {
                        unrolled!(group < LONG => { add_group!(group); });
                    } else {
                        for group in 0..L::GROUPS {
                            add_group!(group);
                        }
                    }
                    let terms = minimums::<D, L, R>(d, x, run);
                    add_run::<D, L, R, WIDTH>(d, &mut sums, integers, terms, x, groups_across::<D, L>(run, 0), scale);
                    if spills_floats {
                        compiler_fence(SeqCst);
                    }
                }
                top = top.wrapping_add(1);
            }
            unrolled!(r < R => { totals.store(s, row + r, 0, sums[r]) });
            rows.start += R;
        }
        job.ahead = ahead;
        rows
    })
}
