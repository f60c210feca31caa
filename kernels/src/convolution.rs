//! The short causal convolution, with one filter per channel.

use crate::{
    Kernels, MatMut, MatRef,
    backend::dispatch,
    simd::{Simd, for_each_vector},
};

/// Taps that share one pass over an output row. Most filters have just this many.
const TAPS_PER_PASS: usize = 4;

/// The filters of a convolution.
#[derive(Clone, Copy, Debug)]
pub struct Filters<'a> {
    /// `[taps, channels]`. The last tap weighs a token itself, and the others those before it.
    pub taps: MatRef<'a>,
    /// One term per channel.
    pub bias: &'a [f32],
}

impl Kernels {
    /// Convolves the last `out.rows()` rows of `x`. The rows of `history` come before `x`, and
    /// zeros before those.
    pub fn convolve(self, filters: Filters<'_>, history: MatRef<'_>, x: MatRef<'_>, mut out: MatMut<'_>) {
        let (Filters { taps, bias }, channels) = (filters, out.cols());
        assert!([taps.cols(), bias.len(), history.cols(), x.cols()] == [channels; 4]);
        assert!(taps.rows() > 0 && out.rows() <= x.rows());
        dispatch!(self, |s| {
            for row in 0..out.rows() {
                // Rows up to and including this one, counted from the first of the history.
                let seen = history.rows() + x.rows() - out.rows() + row + 1;
                let term = |tap: usize| {
                    let at = seen + tap - taps.rows();
                    (taps.row(tap), at.checked_sub(history.rows()).map_or_else(|| history.row(at), |at| x.row(at)))
                };
                let (out, mut tap, mut start) = (out.row(row), taps.rows().saturating_sub(seen), Some(bias));
                while tap < taps.rows() {
                    if taps.rows() - tap >= TAPS_PER_PASS {
                        add_terms::<_, TAPS_PER_PASS>(s, start.take(), std::array::from_fn(|i| term(tap + i)), out);
                        tap += TAPS_PER_PASS;
                    } else {
                        add_terms(s, start.take(), [term(tap)], out);
                        tap += 1;
                    }
                }
            }
        });
    }
}

/// `out = start + Σ weight · value`, where `start` is by default `out` itself.
#[inline(always)]
fn add_terms<S: Simd, const N: usize>(s: S, start: Option<&[f32]>, mut terms: [(&[f32], &[f32]); N], out: &mut [f32]) {
    // Slices of one known length leave no bounds checks in the loop.
    let len = out.len();
    let start = start.map(|start| &start[..len]);
    for term in &mut terms {
        *term = (&term.0[..len], &term.1[..len]);
    }
    for_each_vector!(S, len, |at, load, store| {
        let mut sum = load(s, &start.unwrap_or(out)[at..]);
        for (weights, values) in terms {
            sum = s.mul_add(load(s, &weights[at..]), load(s, &values[at..]), sum);
        }
        store(s, &mut out[at..], sum);
    });
}
