//! Multiplies rounded rows by a decoded piece on a matrix unit. The vector units add the floats, as they do for the
//! other tiles, so the bits are the same.

use std::mem::MaybeUninit;

use super::{
    PIECE_GROUPS, fold,
    job::PieceJob,
    layout::{Layout, WIDTH, group_len, groups_across},
    sums::{add_run, minimums},
};
use crate::{
    PANEL,
    gemm::input_runs::{Run, STEPS},
    matrix_unit::{self, Operands, ROWS, Sums},
    simd::{Dot, Simd, Vector, with_dot},
    tile::Panels,
};

/// `[low or high bytes][panel][step][PANEL]`.
type Planes<D> = [MaybeUninit<Vector<D>>; 2 * PIECE_GROUPS * STEPS];

/// Covers the rows of `job`, which are at least [`ROWS`]. The piece is whole panels wide.
#[inline(never)]
pub(super) fn tiles<D: Dot, L: Layout>(d: D, job: &mut PieceJob<'_, D>, unit: &mut matrix_unit::Configured) {
    let mut room: Planes<D> = [MaybeUninit::uninit(); _];
    with_dot!(d, {
        let (s, rows, run_steps) = (d.simd(), job.x.rows(), L::GROUPS * STEPS);
        let (panels, has_high_bytes) = (WIDTH * D::S::LANES / PANEL, L::IS_LONG && !job.fits_bytes);
        let planes = to_planes::<D, L>(d, job.piece, has_high_bytes, &mut room);
        let runs = job.piece.chunks_exact(L::GROUPS * WIDTH * const { group_len::<D, L>() });
        let mut products = [[Sums::ZERO; matrix_unit::MAX_PANELS]; 2];

        for first in (0..rows).step_by(ROWS) {
            // The last tile overlaps the one above it, and keeps only the new rows.
            let top = first.min(rows - ROWS);
            let (x, own) = (job.x.slice_rows(top..top + ROWS), first - top..ROWS);
            let mut multiply = |run: usize, products: &mut [Sums]| {
                let left = x.slice_cols(run * L::Run::WORDS..run * L::Run::WORDS + run_steps);
                let right = Panels { data: &planes.data[run * run_steps * PANEL..], ..planes };
                unit.multiply(Operands::Bytes, left, right, &mut products[..panels << usize::from(has_high_bytes)]);
            };
            let mut sums = [[[s.zero(); WIDTH]]; ROWS];
            for r in own.clone() {
                sums[r][0] = job.totals.load(s, top + r, 0);
            }
            multiply(0, &mut products[0]);
            for (run, groups) in runs.clone().enumerate() {
                // One run ahead, so that the unit works while the floats are added.
                if run + 1 < runs.len() {
                    multiply(run + 1, &mut products[(run + 1) % 2]);
                }
                job.ahead.fetch(d, L::GROUPS);
                for r in own.clone() {
                    let (x, mut integers) = ([&bytemuck::cast_slice::<_, L::Run>(x.row(r))[run]], [[s.zero(); WIDTH]]);
                    for (n, integer) in integers[0].iter_mut().enumerate() {
                        let (panel, lane) = (n * D::S::LANES / PANEL, n * D::S::LANES % PANEL);
                        *integer = d.load_words(&products[run % 2][panel].0[r][lane..]);
                        if has_high_bytes {
                            let high = d.load_words(&products[run % 2][panels + panel].0[r][lane..]);
                            *integer = d.add(*integer, d.shift_left(high, 8));
                        }
                    }
                    let terms = minimums::<D, L, 1>(d, x, groups);
                    add_run::<D, L, 1, WIDTH>(d, &mut sums[r], integers, terms, x, groups_across::<D, L>(groups, 0), 0);
                }
            }
            for r in own {
                job.totals.store(s, top + r, 0, sums[r][0]);
            }
        }
    });
}

/// The weights of a piece as panels of signed bytes. Those with any high bytes follow those with the low ones.
#[inline(always)]
fn to_planes<'a, D: Dot, L: Layout>(
    d: D,
    piece: &[Vector<D>],
    has_high_bytes: bool,
    room: &'a mut Planes<D>,
) -> Panels<'a, u32> {
    let (groups, line) = (piece.chunks_exact(const { group_len::<D, L>() }), PANEL / D::S::LANES);
    let (plane_len, steps) = (groups.len() * STEPS, groups.len() / WIDTH * STEPS);
    let planes = &mut room[..plane_len << usize::from(has_high_bytes)];
    for (i, group) in groups.enumerate() {
        let (first_step, n) = (i / WIDTH * STEPS, i % WIDTH);
        for step in 0..STEPS {
            let at = (n / line * steps + first_step + step) * line + n % line;
            let [low, high] = fold::signed_bytes::<D, L>(d, group, step);
            planes[at].write(low);
            if has_high_bytes {
                planes[plane_len + at].write(high);
            }
        }
    }
    // SAFETY: `WIDTH` is a multiple of `line`, so the loops have written each place in each plane.
    Panels { data: bytemuck::cast_slice(unsafe { planes.assume_init_ref() }), stride: steps * PANEL }
}
