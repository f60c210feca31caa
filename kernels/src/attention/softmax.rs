//! Softmax attention over one page of cached keys and values.
//!
//! A query's partial result is `Σ exp(score − largest) · v`, then `largest`, and then the sum of those exponentials.
//! Partials of different pages merge exactly as if their keys had been in one, so no row of scores is ever whole.

use std::ops::Range;

use super::{PAGE_TOKENS, PageRef, PageShape, half_page};
use crate::{
    Backend, Kernels, MatMut, MatRef, PANEL,
    activation::exp_nonpositive,
    backend::{dispatch, dispatch_dot},
    gemm::multiply_panels,
    padded,
    row_sums::largest,
    simd::{Simd, for_each_vector, transpose},
    tile::Panels,
};

/// Scores this far below the largest get no weight. It would be 2e-22, and could make products subnormal and slow.
const NEGLIGIBLE: f32 = -50.0;

/// A row of scores, at a stride that is no power of two.
const SCORES_STRIDE: usize = PAGE_TOKENS + PANEL;

/// The most columns of a 16-bit page that are widened at once: the widest tile.
const STRIP: usize = 4 * PANEL;

impl PageShape {
    /// The floats in one query's partial result.
    pub fn partial_len(self) -> usize {
        padded(self.head_dim) + PANEL
    }

    /// The scratch that [`Kernels::attend_page`] needs.
    pub fn scratch_len(self, queries: usize) -> usize {
        let widened = if self.half { STRIP * self.head_dim.max(PAGE_TOKENS) } else { 0 };
        queries * SCORES_STRIDE + widened + if self.keys_only { STRIP * PAGE_TOKENS } else { 0 }
    }

    /// The attention's output, from a partial result that covers every visible key.
    pub fn finish(self, partial: &[f32], out: &mut [f32]) {
        let factor = partial[padded(self.head_dim) + 1].recip();
        out.iter_mut().zip(&partial[..self.head_dim]).for_each(|(out, sum)| *out = sum * factor);
    }
}

/// The panels of a page that lie `stride` values apart from `start` on.
#[derive(Clone, Copy)]
struct PagePart<'a> {
    page: PageRef<'a>,
    start: usize,
    stride: usize,
}

impl Kernels {
    /// Fills `partials`, which has [`PageShape::partial_len`] floats for each row of the scaled queries `q`.
    ///
    /// A query sees the slots that `visible` gives for its row. Neither end of that range falls from one row to the
    /// next. Its result does not depend on the other rows, provided that the slots before the last row's end are finite.
    pub fn attend_page(
        self,
        shape: PageShape,
        q: MatRef<'_>,
        visible: &dyn Fn(usize) -> Range<usize>,
        page: PageRef<'_>,
        partials: &mut [f32],
        scratch: &mut [f32],
    ) {
        let (rows, width, stride) = (q.rows(), shape.head_dim, shape.partial_len());
        assert!(q.cols() == width && partials.len() == rows * stride);
        let slots = visible(0).start / PANEL * PANEL..visible(rows - 1).end;
        assert!(slots.start < slots.end && slots.end <= PAGE_TOKENS);
        let (scores, strip) = scratch.split_at_mut(rows * SCORES_STRIDE);
        let mut scores = MatMut::strided(scores, rows, slots.len(), SCORES_STRIDE);
        let keys = PagePart { page, start: shape.key_start(slots.start), stride: width * PANEL };
        self.multiply_page(q, keys, scores.reborrow(), strip);
        dispatch!(self, |s| for (row, partial) in partials.chunks_exact_mut(stride).enumerate() {
            let (own, scores) = (visible(row), scores.row(row));
            let own = own.start - slots.start..own.end.max(own.start) - slots.start;
            scores[..own.start].fill(0.0);
            scores[own.end..].fill(0.0);
            [partial[stride - PANEL], partial[stride - PANEL + 1]] = exponentiate(s, &mut scores[own]);
        });
        let sums = MatMut::strided(partials, rows, width, stride);
        if shape.keys_only {
            return self.multiply_transposed(scores.as_ref(), keys, sums, strip);
        }
        let values = PagePart { page, start: shape.value_start(slots.start), stride: PAGE_TOKENS * PANEL };
        self.multiply_page(scores.as_ref(), values, sums, strip);
    }

    /// `scores = q·kᵀ`, for as many of the first keys in a page of floats as `scores` has columns.
    pub fn score_keys(self, q: MatRef<'_>, page: &[f32], scores: MatMut<'_>) {
        assert!(scores.rows() == q.rows() && scores.cols() <= PAGE_TOKENS);
        multiply_panels(self, q, Panels { data: page, stride: q.cols() * PANEL }, scores);
    }

    /// `out = left · keysᵀ`. It lays out a strip of the keys' columns at a time as values.
    fn multiply_transposed(self, left: MatRef<'_>, keys: PagePart<'_>, mut out: MatMut<'_>, scratch: &mut [f32]) {
        let ((values, widened), panels) = (scratch.split_at_mut(STRIP * PAGE_TOKENS), left.cols().div_ceil(PANEL));
        for first in (0..out.cols()).step_by(STRIP) {
            let (start, cols, stride) = (keys.start + first * PANEL, STRIP.min(out.cols() - first), keys.stride);
            let own = match keys.page {
                PageRef::F32(floats) => Panels { data: &floats[start..], stride },
                PageRef::F16(halves) => {
                    let widened = &mut widened[..panels * cols * PANEL];
                    dispatch_dot!(self, |d| half_page::widen(
                        d,
                        Panels { data: &halves[start..], stride },
                        cols * PANEL,
                        widened
                    ));
                    Panels { data: widened, stride: cols * PANEL }
                }
            };
            dispatch!(self, |s| for panel in 0..panels {
                let keys = &own.data[panel * own.stride..][..cols * PANEL];
                lay_out_as_values(s, keys, &mut values[panel * PANEL * PANEL..]);
            });
            let values = Panels { data: &*values, stride: PAGE_TOKENS * PANEL };
            multiply_panels(self, left, values, out.reborrow().slice_cols(first..first + cols));
        }
    }

    /// `out = left · right`.
    fn multiply_page(self, left: MatRef<'_>, right: PagePart<'_>, mut out: MatMut<'_>, strip: &mut [f32]) {
        let PagePart { page, start, stride } = right;
        let right = match page {
            PageRef::F32(floats) => return multiply_panels(self, left, Panels { data: &floats[start..], stride }, out),
            PageRef::F16(halves) => Panels { data: &halves[start..], stride },
        };
        if left.rows() <= half_page::MAX_ROWS {
            return dispatch_dot!(self, |d| half_page::multiply(d, left, right, out));
        }
        // The narrowest strip that fills the tiles, so that it stays in the nearest cache.
        let width = if self.backend() == Backend::Avx512 { STRIP } else { PANEL };
        let stride = left.cols() * PANEL;
        for panel in (0..out.cols().div_ceil(PANEL)).step_by(width / PANEL) {
            let (own, cols) = (Panels { data: &right.data[panel * right.stride..], ..right }, width.min(out.cols()));
            let (strip, part) = (&mut strip[..cols.div_ceil(PANEL) * stride], out.split_cols(cols));
            dispatch_dot!(self, |d| half_page::widen(d, own, stride, strip));
            multiply_panels(self, left, Panels { data: strip, stride }, part.0);
            out = part.1;
        }
    }

    /// Adds the `partials` of later keys to `totals`, query by query.
    pub fn merge_partials(self, shape: PageShape, partials: &[f32], totals: &mut [f32]) {
        let (width, stride) = (shape.head_dim, shape.partial_len());
        assert_eq!(partials.len(), totals.len());
        dispatch!(self, |s| for (new, total) in partials.chunks_exact(stride).zip(totals.chunks_exact_mut(stride)) {
            let at = stride - PANEL;
            // A query that saw no key of the page has a sum of 0.
            if new[at + 1] == 0.0 {
                continue;
            }
            let weight = |below: f32| if below < NEGLIGIBLE { 0.0 } else { below.exp() };
            let lead = new[at] - total[at];
            let (old_factor, new_factor) = if lead > 0.0 { (weight(-lead), 1.0) } else { (1.0, weight(lead)) };
            total[at] = total[at].max(new[at]);
            total[at + 1] = total[at + 1] * old_factor + new[at + 1] * new_factor;
            merge_row(s, &mut total[..width], old_factor, &new[..width], new_factor);
        });
    }
}

/// From `[column][PANEL tokens]` to the first tokens of `[column panel][PAGE_TOKENS][PANEL]`.
#[inline(always)]
fn lay_out_as_values<S: Simd>(s: S, keys: &[f32], values: &mut [f32]) {
    for (block, keys) in keys.chunks(S::LANES * PANEL).enumerate() {
        let column = block * S::LANES;
        let values = &mut values[column / PANEL * PAGE_TOKENS * PANEL + column % PANEL..];
        for first in (0..PANEL).step_by(S::LANES) {
            let mut columns = [s.zero(); PANEL];
            for (index, vector) in columns.iter_mut().enumerate().take(S::LANES) {
                if let Some(tokens) = keys.get(index * PANEL..(index + 1) * PANEL) {
                    *vector = s.load(&tokens[first..]);
                }
            }
            for (token, &vector) in transpose(s, columns).iter().enumerate().take(S::LANES) {
                s.store(&mut values[(first + token) * PANEL..], vector);
            }
        }
    }
}

#[inline(always)]
fn merge_row<S: Simd>(s: S, total: &mut [f32], old_factor: f32, new: &[f32], new_factor: f32) {
    for_each_vector!(S, total.len(), |at, load, store| {
        let old = s.mul(load(s, &total[at..]), s.splat(old_factor));
        store(s, &mut total[at..], s.mul_add(load(s, &new[at..]), s.splat(new_factor), old));
    });
}

/// Replaces each score with `exp(score − largest)`, and returns the largest and the sum.
#[inline(always)]
fn exponentiate<S: Simd>(s: S, scores: &mut [f32]) -> [f32; 2] {
    let (top, mut sum) = (largest(s, scores), s.zero());
    for_each_vector!(S, scores.len(), |at, load, store| {
        let below = s.sub(load(s, &scores[at..]), s.splat(top));
        store(s, &mut scores[at..], s.select_lt(below, s.splat(NEGLIGIBLE), s.zero(), exp_nonpositive(s, below)));
        // Loading it again leaves out the lanes past the end.
        sum = s.add(sum, load(s, &scores[at..]));
    });
    [top, s.sum(sum)]
}
