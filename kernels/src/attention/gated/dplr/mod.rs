//! Gated attention whose transition is a diagonal plus a rank-1 matrix, as in RWKV-7. For each token:
//!
//! ```text
//! u = Sᵀa
//! S ← exp(decay)·S + b ⊗ u + k ⊗ v
//! out = scale·Sᵀq
//! ```

mod chunked;
mod recurrent;

use std::ops::Range;

use super::{GatedInputs, GatedRule, GatedState, State, decay::gates_of_row};
use crate::{
    HeadsMut, Kernels, MatRef,
    attention::{Stage, StateShape, chunks, scratch_len},
    backend::dispatch,
    padded,
    simd::Simd,
};

/// The factors of each token's transition `b ⊗ a`. Both are `[tokens, K]`.
#[derive(Clone, Copy, Debug)]
pub struct RankOne<'a> {
    /// Reads the state, before the decay.
    pub a: MatRef<'a>,
    /// Writes back what was read.
    pub b: MatRef<'a>,
}

/// The floats of scratch that [`Kernels::dplr_scan`] needs for chunks of up to `chunk` tokens.
pub fn dplr_scratch_len(shape: StateShape, chunk: usize) -> usize {
    shape.key_dim * padded(shape.value_dim) + (chunk + 1) * padded(shape.key_dim) + scratch_len(shape, 2 * chunk)
}

/// A run of tokens, with their decays as factors.
struct Chunk<'a> {
    inputs: GatedInputs<'a>,
    a: MatRef<'a>,
    b: MatRef<'a>,
    /// `exp(decay)`: `[tokens, padded(K)]`.
    gates: MatRef<'a>,
    scale: f32,
}

impl<'a> Chunk<'a> {
    #[inline(always)]
    fn new<S: Simd>(
        s: S,
        inputs: GatedInputs<'a>,
        RankOne { a, b }: RankOne<'a>,
        scale: f32,
        tokens: Range<usize>,
        gates: &'a mut [f32],
    ) -> Self {
        let (inputs, width) = (inputs.slice(tokens.clone()), padded(inputs.k.cols()));
        for (token, gates) in gates.chunks_exact_mut(width).enumerate() {
            match inputs.decay.map(|decay| decay.row(token)) {
                None => gates.fill(1.0),
                Some(&[decay]) => gates.fill(decay.exp()),
                Some(decays) => gates_of_row(s, decays, gates),
            }
        }
        Self {
            inputs,
            a: a.slice_rows(tokens.clone()),
            b: b.slice_rows(tokens),
            gates: MatRef::new(gates, width),
            scale,
        }
    }
}

impl Kernels {
    /// As [`gated_scan`](Self::gated_scan), with a rank-1 term in the transition. There is one query head, no beta and
    /// no normalisation.
    pub fn dplr_scan(
        self,
        rule: GatedRule,
        inputs: GatedInputs<'_>,
        rank_one: RankOne<'_>,
        GatedState { initial, mut state }: GatedState<'_>,
        mut out: HeadsMut<'_>,
        scratch: &mut [f32],
    ) {
        let (shape @ StateShape { key_dim, value_dim }, count) = (inputs.shape(), inputs.q.rows());
        inputs.assert_fit(&out);
        assert!(out.shape()[1] == 1 && inputs.beta.is_none() && !rule.l2_norm);
        assert!([rank_one.a, rank_one.b].iter().all(|x| x.rows() == count && x.cols() == key_dim));
        assert!(initial.into_iter().chain([state.as_ref()]).all(|x| x.rows() == key_dim && x.cols() == value_dim));
        if let Some(initial) = initial {
            state.copy_from(initial);
        }

        let (panels, scratch) = scratch.split_at_mut(key_dim * padded(value_dim));
        let (total, scratch) = scratch.split_at_mut(padded(key_dim));
        let mut state = State { initial: None, plain: state.reborrow(), panels, in_panels: false };
        dispatch!(self, |s| {
            for tokens in chunks(count, rule.chunk) {
                let (gates, scratch) = scratch.split_at_mut(tokens.len() * padded(key_dim));
                let chunk = Chunk::new(s, inputs, rank_one, rule.scale, tokens.clone(), gates);
                let mut out = out.slice_tokens(tokens.clone());
                if tokens.len() >= rule.crossover.max(2) {
                    let mut stage = Stage::new(scratch, shape, 2 * tokens.len());
                    if chunked::stage(s, &chunk, &mut stage, total) {
                        state.move_to_panels(s);
                        chunked::scan(s, &chunk, &mut stage, total, state.panels, out.head(0));
                        continue;
                    }
                }
                state.move_from_panels();
                recurrent::scan(s, &chunk, &mut state.plain, &mut out.head(0));
            }
            state.move_from_panels();
        });
    }
}
