//! One token of gated attention on a row-major state: the decay, the rank-1 write and the query in
//! one pass, after another that reads the state for the delta rule.
//!
//! Rows are taken in order, a few at a time, so memory is read as it lies. Each column's sum is one
//! chain down the rows, so its bits do not depend on the columns beside it.

use super::Staged;
use crate::{
    HeadsMut, MatMut, MatRef, PANEL,
    attention::lookahead::STATE_AHEAD,
    simd::{Simd, for_each_vector},
};

/// Rows that share each load and store of the column sums.
const ROWS: usize = 4;

/// `state` is as in `gated_scan`, and `sums` is `padded(V)` floats of scratch.
#[inline(always)]
pub(super) fn step<S: Simd>(
    s: S,
    token: &mut Staged<'_>,
    (initial, mut state): (Option<MatRef<'_>>, MatMut<'_>),
    sums: &mut [f32],
    mut out: HeadsMut<'_>,
) {
    token.decay.age_keys(s, &mut token.stage);
    if let Some(beta) = token.inputs.beta {
        let stage = &mut token.stage;
        let gated_keys = stage.keys.chunks_exact(S::LANES).zip(token.decay.total.chunks_exact(S::LANES));
        for ((key, gate), query) in gated_keys.zip(stage.queries.chunks_exact_mut(S::LANES)) {
            s.store(query, s.mul_flushed(s.load(key), s.load(gate)));
        }
        read(s, stage.queries, initial.unwrap_or(state.as_ref()), sums);
        for (value, held) in stage.values.chunks_exact_mut(S::LANES).zip(sums.chunks_exact(S::LANES)) {
            let error = s.sub(s.load(value), s.sub(s.load(held), s.floor()));
            s.store(value, s.mul_flushed(s.splat(beta.row(0)[0]), error));
        }
    }
    for head in 0..out.shape()[1] {
        token.load_queries(s, head);
        match initial {
            _ if head > 0 => read(s, token.stage.queries, state.as_ref(), sums),
            Some(initial) => write(s, token, Some(initial), state.reborrow(), sums),
            None => write(s, token, None, state.reborrow(), sums),
        }
        let mut out = out.head(head);
        let out = out.row(0);
        for_each_vector!(S, out.len(), |at, _load, store| {
            store(s, &mut out[at..], s.sub(s.load(&sums[at..]), s.floor()));
        });
    }
}

/// `sums = floor + Sᵀ·weights`.
#[inline(always)]
fn read<S: Simd>(s: S, weights: &[f32], state: MatRef<'_>, sums: &mut [f32]) {
    sums.fill(S::FLOOR);
    let whole = state.rows() / ROWS * ROWS;
    for first in (0..whole).step_by(ROWS) {
        read_rows::<S, ROWS>(s, &weights[first..], state.slice_rows(first..first + ROWS), sums);
    }
    for row in whole..state.rows() {
        read_rows::<S, 1>(s, &weights[row..], state.slice_rows(row..row + 1), sums);
    }
}

#[inline(always)]
fn read_rows<S: Simd, const R: usize>(s: S, weights: &[f32], state: MatRef<'_>, sums: &mut [f32]) {
    let (weights, rows) = (splat_each::<S, R>(s, weights), state.first_rows::<R>());
    for_each_vector!(S, state.cols(), |at, load, _store| {
        let mut sum = s.load(&sums[at..]);
        for r in 0..R {
            if at.is_multiple_of(PANEL) {
                s.prefetch(rows[r].as_ptr().wrapping_add(at + STATE_AHEAD));
            }
            sum = s.mul_add(weights[r], load(s, &rows[r][at..]), sum);
        }
        s.store(&mut sums[at..], sum);
    });
}

/// Decays the state and adds `k ⊗ u`, and sets `sums = floor + Sᵀq`.
#[inline(always)]
fn write<S: Simd>(s: S, token: &Staged<'_>, initial: Option<MatRef<'_>>, mut state: MatMut<'_>, sums: &mut [f32]) {
    sums.fill(S::FLOOR);
    let whole = state.rows() / ROWS * ROWS;
    for first in (0..whole).step_by(ROWS) {
        write_rows::<S, ROWS>(s, token, first, (initial, state.reborrow()), sums);
    }
    for row in whole..state.rows() {
        write_rows::<S, 1>(s, token, row, (initial, state.reborrow()), sums);
    }
}

#[inline(always)]
fn write_rows<S: Simd, const R: usize>(
    s: S,
    token: &Staged<'_>,
    first: usize,
    (initial, state): (Option<MatRef<'_>>, MatMut<'_>),
    sums: &mut [f32],
) {
    let (stage, cols) = (&token.stage, state.cols());
    let gates = splat_each::<S, R>(s, &token.decay.total[first..]);
    let (keys, queries) = (splat_each::<S, R>(s, &stage.keys[first..]), splat_each::<S, R>(s, &stage.queries[first..]));
    let initial = initial.map(|initial| initial.slice_rows(first..first + R).first_rows::<R>());
    let rows = state.split_rows(first).1.first_rows::<R>();
    for_each_vector!(S, cols, |at, load, store| {
        let (written, mut sum) = (s.load(&stage.values[at..]), s.load(&sums[at..]));
        for r in 0..R {
            if at.is_multiple_of(PANEL) {
                s.prefetch(rows[r].as_ptr().wrapping_add(at + STATE_AHEAD));
                if let Some(initial) = initial {
                    s.prefetch(initial[r].as_ptr().wrapping_add(at + STATE_AHEAD));
                }
            }
            let before = match initial {
                Some(initial) => load(s, &initial[r][at..cols]),
                None => load(s, &rows[r][at..]),
            };
            let after = s.sub(s.mul_add(before, gates[r], s.mul_add(keys[r], written, s.floor())), s.floor());
            store(s, &mut rows[r][at..], after);
            sum = s.mul_add(queries[r], after, sum);
        }
        s.store(&mut sums[at..], sum);
    });
}

#[inline(always)]
fn splat_each<S: Simd, const R: usize>(s: S, values: &[f32]) -> [S::V; R] {
    let (values, mut vectors) = (&values[..R], [s.zero(); R]);
    for r in 0..R {
        vectors[r] = s.splat(values[r]);
    }
    vectors
}
