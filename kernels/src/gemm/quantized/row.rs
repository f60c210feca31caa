//! The product with one row, which runs as fast as memory delivers the weights.

use super::{
    block::{Block, Format, for_each_group},
    job::{LINE, Totals},
    layout::{Layout, raise_minimum},
    sums::{add_group, add_integers, add_minimums},
};
use crate::{
    PANEL,
    gemm::{MAX_STREAMS, MAX_VECTORS, Streams},
    simd::{Dot, Simd, Vector, with_dot},
    tile::{Panels, Tile},
};

/// How many bytes ahead each stream is fetched, at least. The first group of a long block reads far into it, but
/// any more only gets in the way of the CPU's own prefetcher.
const fn distance<F: Format>() -> usize {
    if F::BYTES * 2 / 5 > 512 { F::BYTES * 2 / 5 } else { 512 }
}

/// Those of one vector of outputs.
#[derive(Clone, Copy)]
struct Sums<D: Dot> {
    floats: Tile<D::S, 1, 1>,
    /// Of the run so far.
    integers: Tile<D::S, 1, 1>,
}

impl<D: Dot> Sums<D> {
    /// Adds the products of a `group` of the run `x`.
    #[inline(always)]
    fn add<L: Layout>(&mut self, d: D, x: &L::Run, weights: &mut [Vector<D>], group: usize) {
        raise_minimum::<D, L>(d, weights);
        add_minimums::<D, L, 1, 1>(d, &mut self.floats, [x], [weights], group);
        for scale in 0..L::SCALES {
            let mut integers = if group == 0 { [[d.splat(0)]] } else { self.integers };
            add_group::<D, L, 1, 1>(d, &mut integers, [x], [weights], group, scale);
            if group + 1 < L::GROUPS {
                self.integers = integers;
            } else {
                add_integers::<D, 1, 1>(d, &mut self.floats, integers, [x], [weights], scale);
            }
        }
    }
}

/// Divides the panels into a share for each of the [`Streams`], and works along all of them together.
#[inline(never)]
pub(super) fn lone_row<D: Dot, F: Format>(
    d: D,
    x: &[u32],
    panels: Panels<'_, u32>,
    factor: f32,
    mut totals: Totals<'_>,
) {
    with_dot!(d, {
        let (s, vectors, cols) = (d.simd(), PANEL / D::S::LANES, totals.out.cols());
        let blocks =
            bytemuck::cast_slice::<_, <F::Layout as Layout>::Run>(x).chunks_exact(F::GROUPS / F::Layout::GROUPS);
        let (count, panel_bytes) = (cols.div_ceil(PANEL), blocks.len() * F::BYTES);
        let (share, weights): (_, &[u8]) =
            (count.div_ceil(Streams::<D::S>::COUNT), &bytemuck::cast_slice(panels.data)[..count * panel_bytes]);
        let mut sums = [[Sums::<D> { floats: [[s.zero()]], integers: [[s.zero()]] }; MAX_VECTORS]; MAX_STREAMS];
        for first in 0..share {
            let sums = &mut sums[..(count - first).div_ceil(share)];
            let col = |stream: usize, n: usize| cols.min((first + stream * share) * PANEL + n * D::S::LANES);
            for (stream, sums) in sums.iter_mut().enumerate() {
                for (n, sums) in sums[..vectors].iter_mut().enumerate() {
                    sums.floats[0] = totals.load(s, 0, col(stream, n));
                }
            }
            for (i, x) in blocks.clone().enumerate() {
                let start = weights[first * panel_bytes + i * F::BYTES..].as_ptr();
                for_each_group!(group => {
                    let (x, mut block) = (x[group / F::Layout::GROUPS], start);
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
                            sums.add::<F::Layout>(d, &x, &mut weights, group % F::Layout::GROUPS);
                        }
                        block = block.wrapping_add(share * panel_bytes);
                    }
                });
            }
            for (stream, sums) in sums.iter().enumerate() {
                for (n, sums) in sums[..vectors].iter().enumerate() {
                    totals.store(s, 0, col(stream, n), sums.floats[0]);
                }
            }
        }
    });
}
