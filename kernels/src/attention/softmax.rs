//! Softmax attention over one page of cached keys and values.
//!
//! A query's partial result is `Σ exp(score − largest) · v`, then `largest`, and then the sum of those exponentials.
//! Partials of different pages merge exactly as if their keys had been in one, so no row of scores is ever whole.

use std::ops::Range;

use crate::{
    Backend, Kernels, MatMut, MatRef, PANEL, Storage,
    activation::exp_nonpositive,
    backend::{dispatch, dispatch_dot},
    gemm::multiply_panels,
    padded,
    row_sums::largest,
    simd::{Dot, Simd, for_each_vector, with_dot},
    tile::Panels,
};

/// Tokens in a page. Merging costs about 1% at this size, and copying a page on a fork is still cheap.
pub const PAGE_TOKENS: usize = 128;

/// Scores this far below the largest get no weight. It would be 2e-22, and could make products subnormal and slow.
const NEGLIGIBLE: f32 = -50.0;

/// A row of scores, at a stride that is no power of two.
const SCORES_STRIDE: usize = PAGE_TOKENS + PANEL;

/// The most columns of a 16-bit page that are widened at once: the widest tile.
const STRIP: usize = 4 * PANEL;

const LARGEST_HALF: f32 = 65504.0;

/// The layout of one head's page: the keys as `[token panel][head_dim][PANEL]`, and then the values as
/// `[column panel][PAGE_TOKENS][PANEL]`. So both are the right operand of a product as they lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageShape {
    /// The width of a key, and of a value.
    pub head_dim: usize,
    /// Whether it holds f16 and not `f32`. Larger values become f16's largest.
    pub half: bool,
}

impl PageShape {
    /// The size of a page, in `f32` words.
    pub fn words(self) -> usize {
        self.in_words(PAGE_TOKENS * (self.head_dim + padded(self.head_dim)))
    }

    /// The floats in one query's partial result.
    pub fn partial_len(self) -> usize {
        padded(self.head_dim) + PANEL
    }

    /// The scratch that [`Kernels::attend_page`] needs.
    pub fn scratch_len(self, queries: usize) -> usize {
        queries * SCORES_STRIDE + if self.half { STRIP * self.head_dim.max(PAGE_TOKENS) } else { 0 }
    }

    fn in_words(self, values: usize) -> usize {
        if self.half { values / 2 } else { values }
    }

    fn key_index(self, slot: usize, column: usize) -> usize {
        (slot / PANEL * self.head_dim + column) * PANEL + slot % PANEL
    }

    fn value_index(self, slot: usize, column: usize) -> usize {
        PAGE_TOKENS * self.head_dim + (column / PANEL * PAGE_TOKENS + slot) * PANEL + column % PANEL
    }

    /// Fills `row` with the key and then the value in a slot of `page`.
    pub fn read(self, page: &[f32], slot: usize, row: &mut [f32]) {
        let (key, value) = row.split_at_mut(self.head_dim);
        let get = |index: usize, to: &mut f32| match self.half {
            true => Storage::F16.decode(&bytemuck::cast_slice::<_, [u8; 2]>(page)[index], std::slice::from_mut(to)),
            false => *to = page[index],
        };
        key.iter_mut().enumerate().for_each(|(column, to)| get(self.key_index(slot, column), to));
        value.iter_mut().enumerate().for_each(|(column, to)| get(self.value_index(slot, column), to));
    }

    /// Stores one token's key and value in a slot of `page`.
    pub fn write(self, page: &mut [f32], slot: usize, key: &[f32], value: &[f32]) {
        assert!(slot < PAGE_TOKENS && key.len() == self.head_dim && value.len() == self.head_dim);
        for (column, (key, value)) in (0..).step_by(PANEL).zip(key.chunks(PANEL).zip(value.chunks(PANEL))) {
            let (key_at, value_at) = (self.key_index(slot, column), self.value_index(slot, column));
            if self.half {
                let page = bytemuck::cast_slice_mut(page);
                scatter(page, (key_at, &narrow(key)[..key.len()]), (value_at, &narrow(value)[..value.len()]));
            } else {
                scatter(page, (key_at, key), (value_at, value));
            }
        }
    }

    /// The attention's output, from a partial result that covers every visible key.
    pub fn finish(self, partial: &[f32], out: &mut [f32]) {
        let factor = partial[padded(self.head_dim) + 1].recip();
        out.iter_mut().zip(&partial[..self.head_dim]).for_each(|(out, sum)| *out = sum * factor);
    }
}

fn narrow(values: &[f32]) -> [[u8; 2]; PANEL] {
    let (mut clamped, mut halves) = ([0.0; PANEL], [[0; 2]; PANEL]);
    clamped.iter_mut().zip(values).for_each(|(to, value)| *to = value.clamp(-LARGEST_HALF, LARGEST_HALF));
    Storage::F16.encode(&clamped, halves.as_flattened_mut());
    halves
}

fn scatter<T: Copy>(page: &mut [T], (key_at, key): (usize, &[T]), (value_at, value): (usize, &[T])) {
    key.iter().enumerate().for_each(|(i, &x)| page[key_at + i * PANEL] = x);
    page[value_at..][..value.len()].copy_from_slice(value);
}

impl Kernels {
    /// Fills `partials`, which has [`PageShape::partial_len`] floats for each row of the scaled queries `q`.
    ///
    /// A query sees the slots that `visible` gives for its row. Neither end of that range falls from one row to the
    /// next. Its result does not depend on the other rows, provided that the slots before the last row's end are finite.
    pub fn attend_page(
        self,
        shape: PageShape,
        (q, visible): (MatRef<'_>, &dyn Fn(usize) -> Range<usize>),
        page: &[f32],
        partials: &mut [f32],
        scratch: &mut [f32],
    ) {
        let (rows, width, stride) = (q.rows(), shape.head_dim, shape.partial_len());
        assert!(q.cols() == width && page.len() == shape.words() && partials.len() == rows * stride);
        let slots = visible(0).start / PANEL * PANEL..visible(rows - 1).end;
        assert!(slots.start < slots.end && slots.end <= PAGE_TOKENS);
        let (scores, strip) = scratch.split_at_mut(rows * SCORES_STRIDE);
        let mut scores = MatMut::strided(scores, rows, slots.len(), SCORES_STRIDE);
        let panels = |first: usize, len: usize| Panels {
            data: &page[shape.in_words(first)..],
            stride: shape.in_words(len * PANEL),
        };

        self.multiply_page(shape, q, panels(shape.key_index(slots.start, 0), width), scores.reborrow(), strip);
        dispatch!(self, |s| for (row, partial) in partials.chunks_exact_mut(stride).enumerate() {
            let (own, scores) = (visible(row), scores.row(row));
            let own = own.start - slots.start..own.end.max(own.start) - slots.start;
            scores[..own.start].fill(0.0);
            scores[own.end..].fill(0.0);
            [partial[stride - PANEL], partial[stride - PANEL + 1]] = exponentiate(s, &mut scores[own]);
        });
        let (values, sums) =
            (panels(shape.value_index(slots.start, 0), PAGE_TOKENS), MatMut::strided(partials, rows, width, stride));
        self.multiply_page(shape, scores.as_ref(), values, sums, strip);
    }

    /// `out = left · right`, where `right` is part of a page.
    fn multiply_page(
        self,
        shape: PageShape,
        left: MatRef<'_>,
        right: Panels<'_>,
        mut out: MatMut<'_>,
        strip: &mut [f32],
    ) {
        if !shape.half {
            return multiply_panels(self, left, right, out);
        }
        // The narrowest strip that fills the tiles, so that it stays in the nearest cache.
        let width = if left.rows() <= 2 || self.backend() == Backend::Avx512 { STRIP } else { PANEL };
        let stride = left.cols() * PANEL;
        for panel in (0..out.cols().div_ceil(PANEL)).step_by(width / PANEL) {
            let (own, cols) = (Panels { data: &right.data[panel * right.stride..], ..right }, width.min(out.cols()));
            let (strip, part) = (&mut strip[..cols.div_ceil(PANEL) * stride], out.split_cols(cols));
            dispatch_dot!(self, |d| widen(d, own, stride, strip));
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

/// Fills `out` with panels of `len` values each, from f16 ones. It fetches the panels that follow as it goes.
#[inline(never)]
fn widen<D: Dot>(d: D, panels: Panels<'_>, len: usize, out: &mut [f32]) {
    with_dot!(d, {
        let ahead = out.len() / len * panels.stride;
        for (panel, out) in out.chunks_exact_mut(len).enumerate() {
            let lines = panels.data[panel * panels.stride..][..len / 2].chunks_exact(PANEL / 2);
            for (halves, out) in lines.zip(out.chunks_exact_mut(PANEL)) {
                d.simd().prefetch(halves.as_ptr().wrapping_add(ahead));
                for at in (0..PANEL).step_by(D::S::LANES) {
                    d.simd().store(&mut out[at..], d.load_f16(&bytemuck::cast_slice(halves)[2 * at..]));
                }
            }
        }
    });
}
