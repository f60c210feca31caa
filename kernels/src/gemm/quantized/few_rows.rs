//! Products with so few rows that they wait for the weights. Each group is multiplied as it is decoded.

use super::{
    block::{Block, Format, for_each_group},
    job::{LINE, Totals},
    layout::{Layout, raise_minimum},
    sums::{add_group, add_minimums, add_run},
};
use crate::{
    MatRef, PANEL,
    gemm::{MAX_STREAMS, MAX_VECTORS, Streams, input_runs::Run},
    simd::{Dot, Simd, Vector, with_dot},
    tile::{Panels, Tile},
};

/// With more rows, tiles repay decoding a piece first.
pub(super) const MAX_ROWS: usize = 8;

/// How many bytes ahead each stream is fetched, at least. The first group of a long block reads far into it, but
/// any more only gets in the way of the CPU's own prefetcher.
const fn distance<F: Format>() -> usize {
    if F::BYTES * 2 / 5 > 512 { F::BYTES * 2 / 5 } else { 512 }
}

/// Those of one row and one vector of outputs.
#[derive(Clone, Copy)]
struct RowSums<D: Dot> {
    floats: Tile<D::S, 1, 1>,
    /// These two are of the run so far.
    integers: Tile<D::S, 1, 1>,
    terms: Tile<D::S, 1, 1>,
}

impl<D: Dot> RowSums<D> {
    /// Adds the products of a `group` of the run `x`.
    #[inline(always)]
    fn add<L: Layout>(&mut self, d: D, x: &L::Run, weights: &[Vector<D>], group: usize) {
        let mut terms = self.terms;
        add_minimums::<D, L, 1, 1>(d, &mut terms, [x], [weights], group);
        for scale in 0..L::SCALES {
            let mut integers = if group == 0 { [[d.splat(0)]] } else { self.integers };
            add_group::<D, L, 1, 1>(d, &mut integers, [x], [weights], group, scale);
            if group + 1 == L::GROUPS {
                add_run::<D, L, 1, 1>(d, &mut self.floats, integers, terms, [x], [weights], scale);
            } else if L::MINIMUMS > 0 {
                (self.integers, self.terms) = (integers, terms);
            } else {
                self.integers = integers;
            }
        }
    }
}

/// Divides the panels into a share for each of the [`Streams`], and works along all of them together. `x` has 1 to
/// `ROWS` rows.
#[inline(never)]
pub(super) fn project<D: Dot, F: Format, const ROWS: usize>(
    d: D,
    x: MatRef<'_, u32>,
    panels: Panels<'_, u32>,
    factor: f32,
    mut totals: Totals<'_>,
) {
    type RunOf<F> = <<F as Format>::Layout as Layout>::Run;
    with_dot!(d, {
        let (s, vectors, cols) = (d.simd(), PANEL / D::S::LANES, totals.out.cols());
        let (rows, runs_per_block) = (x.rows().clamp(1, ROWS), F::GROUPS / F::Layout::GROUPS);
        let (blocks, (inputs, stride)) = (x.cols() / (runs_per_block * RunOf::<F>::WORDS), x.raw());
        assert_eq!(rows, x.rows());
        let (count, panel_bytes) = (cols.div_ceil(PANEL), blocks * F::BYTES);
        let (share, weights): (_, &[u8]) =
            (count.div_ceil(Streams::<D::S>::COUNT), &bytemuck::cast_slice(panels.data)[..count * panel_bytes]);
        let zeros = RowSums::<D> { floats: [[s.zero()]], integers: [[s.zero()]], terms: [[s.zero()]] };
        let mut sums = [[[zeros; ROWS]; MAX_VECTORS]; MAX_STREAMS];
        for first in 0..share {
            let sums = &mut sums[..(count - first).div_ceil(share)];
            let col = |stream: usize, n: usize| cols.min((first + stream * share) * PANEL + n * D::S::LANES);
            for (stream, sums) in sums.iter_mut().enumerate() {
                for (n, sums) in sums[..vectors].iter_mut().enumerate() {
                    for (row, sums) in sums[..rows].iter_mut().enumerate() {
                        sums.floats[0] = totals.load(s, row, col(stream, n));
                    }
                }
            }
            for i in 0..blocks {
                let start = weights[first * panel_bytes + i * F::BYTES..].as_ptr();
                for_each_group!(group => {
                    let top = inputs.cast::<RunOf<F>>().wrapping_add(i * runs_per_block + group / F::Layout::GROUPS);
                    // SAFETY: each of the `rows` of `x` has this run.
                    let run = |row: usize| unsafe { &*top.byte_add(row * stride * size_of::<u32>()) };
                    // A copy of a lone row's inputs stays in registers for all the streams.
                    let (lone_run, mut block) = (*run(0), start);
                    for sums in &mut *sums {
                        // Some for each group, because a burst of prefetches would stall the arithmetic.
                        let pace = F::BYTES / F::GROUPS;
                        for line in 0..pace.div_ceil(LINE) {
                            Streams::fetch(s, block.wrapping_add(group * pace + line * LINE), distance::<F>());
                        }
                        // SAFETY: there are only as many streams as leave their panels within `weights`.
                        let bytes = unsafe { std::slice::from_raw_parts(block, F::BYTES) };
                        for (n, sums) in sums[..vectors].iter_mut().enumerate() {
                            let mut weights = Block::new::<F>(d, bytes, n, factor).group::<F>(group);
                            raise_minimum::<D, F::Layout>(d, &mut weights);
                            for (row, sums) in sums[..rows].iter_mut().enumerate() {
                                let x = if ROWS == 1 { &lone_run } else { run(row) };
                                sums.add::<F::Layout>(d, x, &weights, group % F::Layout::GROUPS);
                            }
                        }
                        block = block.wrapping_add(share * panel_bytes);
                    }
                });
            }
            for (stream, sums) in sums.iter().enumerate() {
                for (n, sums) in sums[..vectors].iter().enumerate() {
                    for (row, sums) in sums[..rows].iter().enumerate() {
                        totals.store(s, row, col(stream, n), sums.floats[0]);
                    }
                }
            }
        }
    });
}
