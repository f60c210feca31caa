//! Products with a page of f16 keys or values. Many rows share a copy in `f32`, and a few read the page itself.

use crate::{
    MatMut, MatRef, PANEL,
    simd::{Dot, Simd, with_dot},
    tile::{Panels, panel_offset},
};

/// The most rows that are quicker without a copy.
pub(super) const MAX_ROWS: usize = 8;

/// How many values ahead the page is fetched.
const AHEAD: usize = 2048;

/// `out = left · right`, with the bits that the tiles give for a copy.
pub(super) fn multiply<D: Dot>(d: D, left: MatRef<'_>, right: Panels<'_, u16>, out: MatMut<'_>) {
    if const { D::S::LANES == 4 } { cover::<D, 4>(d, left, right, out) } else { cover::<D, 2>(d, left, right, out) }
}

/// Strip by strip, so that the page is read from memory once.
fn cover<D: Dot, const N: usize>(d: D, left: MatRef<'_>, right: Panels<'_, u16>, mut out: MatMut<'_>) {
    for col in (0..out.cols()).step_by(N * D::S::LANES) {
        let mut row = 0;
        while row < left.rows() {
            row += match left.rows() - row {
                4.. => tile::<D, 4, N>(d, left, right, &mut out, [row, col]),
                2.. => tile::<D, 2, N>(d, left, right, &mut out, [row, col]),
                _ => tile::<D, 1, N>(d, left, right, &mut out, [row, col]),
            };
        }
    }
}

/// Returns its height.
#[inline(never)]
fn tile<D: Dot, const R: usize, const N: usize>(
    d: D,
    left: MatRef<'_>,
    right: Panels<'_, u16>,
    out: &mut MatMut<'_>,
    [row, col]: [usize; 2],
) -> usize {
    with_dot!(d, {
        let (s, depth, vectors) = (d.simd(), left.cols(), (out.cols() - col).div_ceil(D::S::LANES));
        let (left, mut sums) = (left.slice_rows(row..row + R).first_rows::<R>(), [[s.zero(); N]; R]);
        // Past the last column, the last vector is read again.
        let offsets: [_; N] = std::array::from_fn(|n| panel_offset::<D::S>(right.stride, col, n.min(vectors - 1)));
        assert!(offsets.iter().all(|offset| offset + depth * PANEL + D::S::LANES <= right.data.len() + PANEL));
        for step in 0..depth {
            for (n, offset) in offsets.into_iter().enumerate() {
                let halves = right.data.as_ptr().wrapping_add(offset + step * PANEL);
                if (n * D::S::LANES).is_multiple_of(PANEL) {
                    s.prefetch(halves.wrapping_add(AHEAD + (N * D::S::LANES - 1) / PANEL * right.stride).cast());
                }
                // SAFETY: the assertion covers the vectors of the last step.
                let operand = d.load_f16(unsafe { std::slice::from_raw_parts(halves.cast(), 2 * D::S::LANES) });
                for (sums, left) in sums.iter_mut().zip(left) {
                    sums[n] = s.mul_add(s.splat(left[step]), operand, sums[n]);
                }
            }
        }
        for (r, sums) in sums.into_iter().enumerate() {
            for (to, sum) in out.row(row + r)[col..].chunks_mut(D::S::LANES).zip(sums) {
                s.store_up_to(to, sum);
            }
        }
    });
    R
}

/// Fills `out` with panels of `len` values each, from f16 ones. It fetches the panels that follow as it goes.
#[inline(never)]
pub(super) fn widen<D: Dot>(d: D, panels: Panels<'_, u16>, len: usize, out: &mut [f32]) {
    with_dot!(d, {
        let ahead = out.len() / len * panels.stride;
        for (panel, out) in out.chunks_exact_mut(len).enumerate() {
            let lines = panels.data[panel * panels.stride..][..len].chunks_exact(PANEL);
            for (halves, out) in lines.zip(out.chunks_exact_mut(PANEL)) {
                d.simd().prefetch(halves.as_ptr().wrapping_add(ahead).cast());
                for at in (0..PANEL).step_by(D::S::LANES) {
                    d.simd().store(&mut out[at..], d.load_f16(&bytemuck::cast_slice(halves)[2 * at..]));
                }
            }
        }
    });
}
