//! The product with one row, which runs as fast as memory delivers the weights.

use super::{
    block::{Block, Format, for_each_group},
    layout::accumulate,
    tiles::{LINE, Totals},
};
use crate::{
    PANEL,
    gemm::{MAX_STREAMS, MAX_VECTORS, Streams, round::RoundedGroup},
    simd::{Dot, Simd, with_dot},
    tile::Panels,
};

/// How many bytes ahead each stream is fetched, at least. The first group of a long block reads far into it, but
/// any more only gets in the way of the CPU's own prefetcher.
const fn distance<F: Format>() -> usize {
    if F::BYTES * 2 / 5 > 512 { F::BYTES * 2 / 5 } else { 512 }
}

/// Divides the panels into a run for each of the [`Streams`], and works along all of them together.
#[inline(never)]
pub(super) fn lone_row<D: Dot, F: Format>(
    d: D,
    x: &[RoundedGroup],
    panels: Panels<'_, u32>,
    factor: f32,
    mut totals: Totals<'_>,
) {
    with_dot!(d, {
        let (s, vectors, cols) = (d.simd(), PANEL / D::S::LANES, totals.out.cols());
        let (count, panel_bytes) = (cols.div_ceil(PANEL), x.len() / F::GROUPS * F::BYTES);
        let (run, weights): (_, &[u8]) =
            (count.div_ceil(Streams::<D::S>::COUNT), &bytemuck::cast_slice(panels.data)[..count * panel_bytes]);
        let mut sums = [[[[s.zero()]]; MAX_VECTORS]; MAX_STREAMS];
        for first in 0..run {
            let sums = &mut sums[..(count - first).div_ceil(run)];
            let col = |stream: usize, n: usize| cols.min((first + stream * run) * PANEL + n * D::S::LANES);
            for (stream, sums) in sums.iter_mut().enumerate() {
                for (n, sums) in sums[..vectors].iter_mut().enumerate() {
                    sums[0] = totals.load(s, 0, col(stream, n));
                }
            }
            for (i, x) in x.chunks_exact(F::GROUPS).enumerate() {
                let start = weights[first * panel_bytes + i * F::BYTES..].as_ptr();
                for_each_group!(group => {
                    let (x, mut block) = (x[group], start);
                    for sums in &mut *sums {
                        // A share for each group, because a burst of prefetches would stall the arithmetic.
                        let share = F::BYTES / F::GROUPS;
                        for line in 0..share.div_ceil(LINE) {
                            Streams::fetch(s, block.wrapping_add(group * share + line * LINE), distance::<F>());
                        }
                        // SAFETY: there are only as many streams as leave their panels within `weights`.
                        let bytes = unsafe { std::slice::from_raw_parts(block, F::BYTES) };
                        for (n, sums) in sums[..vectors].iter_mut().enumerate() {
                            let weights = Block::new::<F>(d, bytes, n, factor).group::<F>(group);
                            accumulate::<D, F::Layout, 1, 1>(d, sums, [&x], [&weights]);
                        }
                        block = block.wrapping_add(run * panel_bytes);
                    }
                });
            }
            for (stream, sums) in sums.iter().enumerate() {
                for (n, sums) in sums[..vectors].iter().enumerate() {
                    totals.store(s, 0, col(stream, n), sums[0]);
                }
            }
        }
    });
}
