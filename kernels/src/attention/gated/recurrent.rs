//! One token of gated attention on a row-major state: the decay, the rank-1 write and the query in
//! one pass, after another that reads the state for the delta rule.
//!
//! Rows are taken in order, a few at a time, so memory is read as it lies. Each column's sum is one
//! chain down the rows, so its bits do not depend on the columns beside it.

use std::ops::Range;

use super::{GatedInputs, GatedRule, GatedState, decay::gates_of_row, row_factor};
use crate::{
    HeadsMut, MatMut, MatRef, PANEL,
    activation::exp_nonpositive,
    attention::{StateShape, lookahead::fetch_state},
    padded,
    simd::{Simd, for_each_vector, vectorize},
};

/// Rows that share each load and store of the column sums.
const ROWS: usize = 4;

/// One token in scratch. Each part is padded to whole vectors.
pub(super) struct Recurrence<'a> {
    gates: &'a mut [f32],
    keys: &'a mut [f32],
    /// A query, or the decayed key with which the delta rule reads.
    weights: &'a mut [f32],
    /// v, and then u.
    values: &'a mut [f32],
    sums: &'a mut [f32],
}

/// Runs `tokens` of `inputs` and `out`, one by one. If `state` is taller than K, each has its own K rows of it.
#[inline(never)]
pub(super) fn scan<S: Simd>(
    s: S,
    rule: GatedRule,
    inputs: &GatedInputs<'_>,
    tokens: Range<usize>,
    GatedState { mut initial, mut state }: GatedState<'_>,
    out: &mut HeadsMut<'_>,
    scratch: &mut [f32],
) {
    macro_rules! run {
        ($widths:expr) => {
            vectorize!(s, {
                let mut recurrence = Recurrence::new($widths, scratch);
                let height = inputs.k.cols();
                let distance = if state.rows() > height { height } else { 0 };
                for at in tokens {
                    let rows = at * distance..at * distance + height;
                    let own = state.reborrow().slice_rows(rows.clone());
                    let own = GatedState { initial: initial.map(|all| all.slice_rows(rows)), state: own };
                    recurrence.step(s, rule, inputs, at, own, out);
                    initial = initial.filter(|_| distance > 0);
                }
            })
        };
    }
    let widths = [inputs.k.cols(), inputs.v.cols()].map(|width| width.next_multiple_of(S::LANES));
    // With one vector to a row, loops would cost more than the arithmetic. Constant widths remove them.
    if widths == [S::LANES; 2] { run!([S::LANES; 2]) } else { run!(widths) }
}

impl<'a> Recurrence<'a> {
    /// The floats of scratch that [`new`](Self::new) takes.
    pub fn len(shape: StateShape) -> usize {
        3 * padded(shape.key_dim) + 2 * padded(shape.value_dim)
    }

    #[inline(always)]
    fn new([key_width, value_width]: [usize; 2], scratch: &'a mut [f32]) -> Self {
        let (gates, rest) = scratch.split_at_mut(key_width);
        let (keys, rest) = rest.split_at_mut(key_width);
        let (weights, rest) = rest.split_at_mut(key_width);
        let (values, rest) = rest.split_at_mut(value_width);
        Self { gates, keys, weights, values, sums: &mut rest[..value_width] }
    }

    /// Runs the token `at` of `inputs` and `out`.
    #[inline(always)]
    fn step<S: Simd>(
        &mut self,
        s: S,
        rule: GatedRule,
        inputs: &GatedInputs<'_>,
        at: usize,
        GatedState { initial, mut state }: GatedState<'_>,
        out: &mut HeadsMut<'_>,
    ) {
        let (key, key_dim) = (inputs.k.row(at), inputs.k.cols());
        match inputs.decay.map(|decay| decay.row(at)) {
            None => fill(s, self.gates, s.splat(1.0)),
            Some(&[decay]) if decay > 0.0 => fill(s, self.gates, s.splat(decay.exp())),
            Some(&[decay]) => fill(s, self.gates, exp_nonpositive(s, s.splat(decay))),
            Some(decays) => gates_of_row(s, decays, self.gates),
        }
        copy_scaled(s, key, row_factor(s, key, rule.l2_norm, 1.0), self.keys);
        copy_scaled(s, inputs.v.row(at), 1.0, self.values);
        if let Some(beta) = inputs.beta {
            let gated_keys = self.keys.chunks_exact(S::LANES).zip(self.gates.chunks_exact(S::LANES));
            for ((key, gate), weight) in gated_keys.zip(self.weights.chunks_exact_mut(S::LANES)) {
                s.store(weight, s.mul_flushed(s.load(key), s.load(gate)));
            }
            read(s, self.weights, initial.unwrap_or(state.as_ref()), self.sums);
            for (value, held) in self.values.chunks_exact_mut(S::LANES).zip(self.sums.chunks_exact(S::LANES)) {
                let error = s.sub(s.load(value), s.sub(s.load(held), s.floor()));
                s.store(value, s.mul_flushed(s.splat(beta.row(at)[0]), error));
            }
        }
        for head in 0..out.shape()[1] {
            let query = &inputs.q.row(at)[head * key_dim..][..key_dim];
            copy_scaled(s, query, row_factor(s, query, rule.l2_norm, rule.scale), self.weights);
            match initial {
                _ if head > 0 => read(s, self.weights, state.as_ref(), self.sums),
                Some(initial) => write(s, self, Some(initial), state.reborrow()),
                None => write(s, self, None, state.reborrow()),
            }
            let mut out = out.head(head);
            let out = out.row(at);
            for_each_vector!(S, out.len(), |at, _load, store| {
                store(s, &mut out[at..], s.sub(s.load(&self.sums[at..]), s.floor()));
            });
        }
    }
}

#[inline(always)]
fn fill<S: Simd>(s: S, to: &mut [f32], value: S::V) {
    for to in to.chunks_exact_mut(S::LANES) {
        s.store(to, value);
    }
}

/// Fills `to` with `from · factor` and then zeros.
#[inline(always)]
fn copy_scaled<S: Simd>(s: S, from: &[f32], factor: f32, to: &mut [f32]) {
    for (vector, to) in to.chunks_exact_mut(S::LANES).enumerate() {
        s.store(to, s.mul(s.load_up_to(&from[from.len().min(vector * S::LANES)..]), s.splat(factor)));
    }
}

/// `sums = floor + Sᵀ·weights`.
#[inline(always)]
fn read<S: Simd>(s: S, weights: &[f32], state: MatRef<'_>, sums: &mut [f32]) {
    fill(s, sums, s.floor());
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
                fetch_state(s, rows[r].as_ptr().wrapping_add(at));
            }
            sum = s.mul_add(weights[r], load(s, &rows[r][at..]), sum);
        }
        s.store(&mut sums[at..], sum);
    });
}

/// Decays the state and adds `k ⊗ u`, and sets `sums = floor + Sᵀq`.
#[inline(always)]
fn write<S: Simd>(s: S, token: &mut Recurrence<'_>, initial: Option<MatRef<'_>>, mut state: MatMut<'_>) {
    fill(s, token.sums, s.floor());
    let whole = state.rows() / ROWS * ROWS;
    for first in (0..whole).step_by(ROWS) {
        write_rows::<S, ROWS>(s, token, first, initial, state.reborrow());
    }
    for row in whole..state.rows() {
        write_rows::<S, 1>(s, token, row, initial, state.reborrow());
    }
}

#[inline(always)]
fn write_rows<S: Simd, const R: usize>(
    s: S,
    token: &mut Recurrence<'_>,
    first: usize,
    initial: Option<MatRef<'_>>,
    state: MatMut<'_>,
) {
    let cols = state.cols();
    let gates = splat_each::<S, R>(s, &token.gates[first..]);
    let (keys, queries) = (splat_each::<S, R>(s, &token.keys[first..]), splat_each::<S, R>(s, &token.weights[first..]));
    let initial = initial.map(|initial| initial.slice_rows(first..first + R).first_rows::<R>());
    let rows = state.split_rows(first).1.first_rows::<R>();
    for_each_vector!(S, cols, |at, load, store| {
        let (written, mut sum) = (s.load(&token.values[at..]), s.load(&token.sums[at..]));
        // Loads come first: a short one would wait for a short store to the row before.
        let mut before = [s.zero(); R];
        for r in 0..R {
            if at.is_multiple_of(PANEL) {
                fetch_state(s, rows[r].as_ptr().wrapping_add(at));
                if let Some(initial) = initial {
                    fetch_state(s, initial[r].as_ptr().wrapping_add(at));
                }
            }
            before[r] = match initial {
                Some(initial) => load(s, &initial[r][at..cols]),
                None => load(s, &rows[r][at..]),
            };
        }
        for r in 0..R {
            let after = s.sub(s.mul_add(before[r], gates[r], s.mul_add(keys[r], written, s.floor())), s.floor());
            store(s, &mut rows[r][at..], after);
            sum = s.mul_add(queries[r], after, sum);
        }
        s.store(&mut token.sums[at..], sum);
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
