//! Mamba-1's selective scan. Each value of its state has a decay of its own, so it has no chunked form.

use std::ops::Range;

use crate::{
    Kernels, MatMut, MatRef, PANEL,
    activation::exp_nonpositive,
    backend::dispatch,
    simd::{Four, Simd},
};

/// Tokens that one vector of channels goes through before the next does. Their rows stay in cache meanwhile.
const RUN: usize = 16;

/// Rows of the state that stay in registers for a run, beside the exponential's own.
const STATE_ROWS: usize = 8;

/// The operands of [`Kernels::selective_scan`], for a state of `[N, channels]`.
#[derive(Clone, Copy, Debug)]
pub struct SelectiveInputs<'a> {
    /// `[tokens, channels]`.
    pub x: MatRef<'a>,
    /// `[tokens, channels]`: the time steps, none of which is negative.
    pub dt: MatRef<'a>,
    /// `[tokens, N]`: how much each row of the state is written.
    pub b: MatRef<'a>,
    /// `[tokens, N]`: how much each row is read.
    pub c: MatRef<'a>,
    /// `[N, channels]`: the log-decays for a time step of 1, none of which is positive.
    pub rates: MatRef<'a>,
    /// One factor for each channel.
    pub skip: &'a [f32],
}

impl SelectiveInputs<'_> {
    /// Those of some channels, which depend on no others.
    pub fn slice_channels(self, channels: Range<usize>) -> Self {
        let [x, dt, rates] = [self.x, self.dt, self.rates].map(|all| all.slice_cols(channels.clone()));
        Self { x, dt, rates, skip: &self.skip[channels], ..self }
    }
}

impl Kernels {
    /// For each token: `state = exp(dt · rates) · state + b ⊗ dt·x`, and then `out = skip · x + stateᵀc`.
    pub fn selective_scan(self, inputs: SelectiveInputs<'_>, mut state: MatMut<'_>, mut out: MatMut<'_>) {
        let (SelectiveInputs { x, dt, b, c, rates, skip }, tokens, channels) = (inputs, out.rows(), out.cols());
        assert!([x.rows(), dt.rows(), b.rows(), c.rows()] == [tokens; 4]);
        assert!([x.cols(), dt.cols(), rates.cols(), skip.len(), state.cols()] == [channels; 5]);
        assert!(state.rows() > 0 && [b.cols(), c.cols(), rates.rows()] == [state.rows(); 3]);
        dispatch!(self, |s| {
            for first in (0..tokens).step_by(RUN) {
                scan_run(s, inputs, first..tokens.min(first + RUN), &mut state, &mut out);
            }
        });
    }
}

#[inline(always)]
fn scan_run<S: Simd>(
    s: S,
    inputs: SelectiveInputs<'_>,
    tokens: Range<usize>,
    state: &mut MatMut<'_>,
    out: &mut MatMut<'_>,
) {
    let mut lanes = [Lanes { dt: s.zero(), written: s.zero(), sum: s.zero() }; RUN];
    let lanes = &mut lanes[..tokens.len()];
    let [b, c] = [inputs.b.slice_rows(tokens.clone()), inputs.c.slice_rows(tokens.clone())];
    for at in (0..out.cols()).step_by(S::LANES) {
        let skip = s.load_up_to(&inputs.skip[at..]);
        for (lanes, token) in lanes.iter_mut().zip(tokens.clone()) {
            let (x, dt) = (&inputs.x.row(token)[at..], &inputs.dt.row(token)[at..]);
            // The hardware does not follow this many rows at once.
            for line in [x.as_ptr(), dt.as_ptr(), out.address(token, at)] {
                s.prefetch(line.wrapping_add(PANEL));
            }
            let (x, dt) = (s.load_up_to(x), s.load_up_to(dt));
            *lanes = Lanes { dt, written: s.mul(dt, x), sum: s.mul(skip, x) };
        }
        let mut row = 0;
        while row < state.rows() {
            if state.rows() - row >= STATE_ROWS {
                scan_rows::<S, STATE_ROWS>(s, [b, c, inputs.rates], state, [row, at], lanes);
                row += STATE_ROWS;
            } else {
                scan_rows::<S, 1>(s, [b, c, inputs.rates], state, [row, at], lanes);
                row += 1;
            }
        }
        for (lanes, token) in lanes.iter().zip(tokens.clone()) {
            s.store_up_to(&mut out.row(token)[at..], lanes.sum);
        }
    }
}

/// One vector of channels of one token.
#[derive(Clone, Copy)]
struct Lanes<V> {
    dt: V,
    /// `dt · x`.
    written: V,
    /// The output, without the rows of the state that are yet to be read.
    sum: V,
}

/// Takes `R` vectors of the state, from the row `first` down in the column `at`, through a run of tokens.
#[inline(always)]
fn scan_rows<S: Simd, const R: usize>(
    s: S,
    [b, c, all_rates]: [MatRef<'_>; 3],
    state: &mut MatMut<'_>,
    [first, at]: [usize; 2],
    tokens: &mut [Lanes<S::V>],
) {
    let (mut values, mut rates) = ([s.zero(); R], [s.zero(); R]);
    for r in 0..R {
        values[r] = s.load_up_to(&state.row(first + r)[at..]);
        rates[r] = s.load_up_to(&all_rates.row(first + r)[at..]);
    }
    for (token, lanes) in tokens.iter_mut().enumerate() {
        let (b, c) = (&b.row(token)[first..][..R], &c.row(token)[first..][..R]);
        let mut decays = rates;
        for decay in &mut decays {
            *decay = s.mul(*decay, lanes.dt);
        }
        let (fours, rest) = if Four::<S>::PAYS { decays.as_chunks_mut() } else { (&mut [][..], &mut decays[..]) };
        for four in fours {
            *four = exp_nonpositive(Four(s), *four);
        }
        for decay in rest {
            *decay = exp_nonpositive(s, *decay);
        }
        for r in 0..R {
            // A state that is no longer written would otherwise fade into subnormal numbers, and stay there.
            let added = s.mul_add(s.splat(b[r]), lanes.written, s.floor());
            values[r] = s.sub(s.mul_add(decays[r], values[r], added), s.floor());
            lanes.sum = s.mul_add(s.splat(c[r]), values[r], lanes.sum);
        }
    }
    for (r, value) in values.into_iter().enumerate() {
        s.store_up_to(&mut state.row(first + r)[at..], value);
    }
}
