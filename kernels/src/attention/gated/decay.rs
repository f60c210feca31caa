//! The decays of one chunk, as running products of the gates `g = exp(decay)`.
//!
//! Products of gates up to 1 cannot overflow, and a gate of 0 affects only the spans that hold it.
//! Neither is true of sums and differences of log-decays.

use super::SharedScores;
use crate::{
    MatRef, PANEL,
    activation::exp_nonpositive,
    attention::{Stage, chunked::score},
    padded,
    simd::{Simd, sum_each, vectorize},
};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    None,
    PerHead,
    PerChannel,
}

pub(super) struct Decay<'a> {
    kind: Kind,
    grows: bool,
    /// Per head: `padded(C)` gates. Per channel: C rows of `padded(K)`.
    gates: &'a mut [f32],
    /// Per head: `[C + 1][padded(C)]`, the product of the gates from the row's token to the column's.
    spans: &'a mut [f32],
    /// What the whole chunk multiplies each row of the state by, once [`Self::age_keys`] has run.
    pub total: &'a mut [f32],
}

impl<'a> Decay<'a> {
    #[inline(always)]
    fn part_lens(key_dim: usize, tokens: usize) -> [usize; 3] {
        [tokens * padded(key_dim), (tokens + 1) * padded(tokens), padded(key_dim)]
    }

    /// The floats of scratch that [`load`](Self::load) takes.
    #[inline(always)]
    pub fn len(key_dim: usize, tokens: usize) -> usize {
        Self::part_lens(key_dim, tokens).iter().sum()
    }

    #[inline(always)]
    pub fn load<S: Simd>(
        s: S,
        decay: Option<MatRef<'_>>,
        key_dim: usize,
        tokens: usize,
        scratch: &'a mut [f32],
    ) -> Self {
        let lens = Self::part_lens(key_dim, tokens);
        let (gates, rest) = scratch.split_at_mut(lens[0]);
        let (spans, total) = rest.split_at_mut(lens[1]);
        let Some(decay) = decay else { return Self { kind: Kind::None, grows: false, gates, spans, total } };

        let kind = if decay.cols() == 1 { Kind::PerHead } else { Kind::PerChannel };
        let mut positive = s.zero();
        if kind == Kind::PerHead {
            total[..PANEL].fill(0.0);
            for (first, gates) in (0..tokens).step_by(PANEL).zip(gates.chunks_exact_mut(PANEL)) {
                let count = PANEL.min(tokens - first);
                (0..count).for_each(|i| total[i] = decay.row(first + i)[0]);
                exp_row(s, &total[..count], gates, &mut positive);
            }
        } else {
            for (token, gates) in gates.chunks_exact_mut(padded(key_dim)).enumerate() {
                exp_row(s, decay.row(token), gates, &mut positive);
            }
        }
        let grows = s.sum(positive) > 0.0;

        if kind == Kind::PerHead {
            for first in (0..tokens).step_by(S::LANES) {
                let (columns, mut span) = (s.add(s.lane_numbers(), s.splat(first as f32)), s.splat(1.0));
                s.store(&mut spans[tokens * padded(tokens) + first..], span);
                for token in (0..tokens).rev() {
                    span =
                        s.select_lt(columns, s.splat(token as f32), span, s.mul_flushed(span, s.splat(gates[token])));
                    s.store(&mut spans[token * padded(tokens) + first..], span);
                }
            }
        }
        Self { kind, grows, gates, spans, total }
    }

    /// Whether a gate is above 1. Products of such gates may overflow where the state does not, so such
    /// a chunk's decays are not usable.
    #[inline(always)]
    pub fn grows(&self) -> bool {
        self.grows
    }

    /// Scores each staged query against the keys up to its token, as decayed by then, and ages the
    /// queries. `shared` has the scores before any decay, or is given them.
    #[inline(always)]
    pub fn score<S: Simd>(&self, s: S, stage: &mut Stage<'_>, shared: Option<&mut [f32]>) {
        if self.kind == Kind::PerChannel {
            return vectorize!(s, self.score_by_channel(s, stage));
        }
        let tokens = stage.tokens;
        match shared.and_then(<[f32]>::split_last_mut) {
            Some((&mut SharedScores::KNOWN, scores)) => stage.scores[..scores.len()].copy_from_slice(scores),
            shared => {
                score(s, stage, tokens);
                if let Some((mark, scores)) = shared {
                    scores.copy_from_slice(&stage.scores[..scores.len()]);
                    *mark = SharedScores::KNOWN;
                }
            }
        }
        if self.kind == Kind::PerHead {
            let stride = padded(tokens);
            for (scores, spans) in stage.scores.chunks_exact_mut(stride).zip(self.spans[stride..].chunks_exact(stride))
            {
                let vectors = scores.chunks_exact_mut(S::LANES).zip(spans.chunks_exact(S::LANES));
                for (scores, spans) in vectors.take(tokens.div_ceil(S::LANES)) {
                    s.store(scores, s.mul_flushed(s.load(scores), s.load(spans)));
                }
            }
            let rows = stage.queries.chunks_exact_mut(padded(stage.shape.key_dim));
            for (row, &span) in rows.zip(&self.spans[..tokens]) {
                scale_row(s, row, span);
            }
        }
    }

    /// Walks back through the keys, and multiplies the queries that have seen a key by its gates.
    ///
    /// This is a triangle of about C²/2 products, where a split into two matrices would need the
    /// whole square, a division, and a second path for strong decay.
    #[inline(always)]
    fn score_by_channel<S: Simd>(&self, s: S, stage: &mut Stage<'_>) {
        let (tokens, width) = (stage.tokens, padded(stage.shape.key_dim));
        let vectors = stage.shape.key_dim.div_ceil(S::LANES);
        for first in (0..tokens).step_by(S::LANES) {
            let count = S::LANES.min(tokens - first);
            // By vector of channels, so that a block's queries lie at fixed distances.
            let block_len = S::LANES * S::LANES;
            let blocks = &mut stage.queries_by_channel[..vectors * block_len];
            let rows = &mut stage.queries[first * width..][..count * width];
            if count < S::LANES {
                blocks.fill(0.0);
            }
            for (query, row) in rows.chunks_exact(width).enumerate() {
                for (block, vector) in blocks.chunks_exact_mut(block_len).zip(row.chunks_exact(S::LANES)) {
                    s.store(&mut block[query * S::LANES..], s.load(vector));
                }
            }
            for key in (0..first + count).rev() {
                let keys = stage.keys[key * width..][..width].chunks_exact(S::LANES);
                let gates = self.gates[key * width..][..width].chunks_exact(S::LANES);
                let (mut sums, earliest) = ([s.floor(); PANEL], key.saturating_sub(first));
                for (block, (key, gate)) in blocks.chunks_exact_mut(block_len).zip(keys.zip(gates)) {
                    let (key, gate) = (s.load(key), s.load(gate));
                    for query in (0..S::LANES).rev() {
                        if query < earliest {
                            break;
                        }
                        let aged = s.load(&block[query * S::LANES..]);
                        sums[query] = s.mul_add(aged, key, sums[query]);
                        s.store(&mut block[query * S::LANES..], s.mul_flushed(aged, gate));
                    }
                }
                let floors = s.mul(s.floor(), s.splat(S::LANES as f32));
                s.store(&mut stage.scores[key * padded(tokens) + first..], s.sub(sum_each(s, sums), floors));
            }
            for (query, row) in rows.chunks_exact_mut(width).enumerate() {
                for (block, vector) in blocks.chunks_exact(block_len).zip(row.chunks_exact_mut(S::LANES)) {
                    s.store(vector, s.load(&block[query * S::LANES..]));
                }
            }
        }
    }

    /// Multiplies each staged key by the gates after its token, and sets `total`.
    #[inline(always)]
    pub fn age_keys<S: Simd>(&mut self, s: S, stage: &mut Stage<'_>) {
        let (tokens, width) = (stage.tokens, padded(stage.shape.key_dim));
        let keys = stage.keys[..tokens * width].chunks_exact_mut(width);
        match self.kind {
            Kind::None => self.total.fill(1.0),
            Kind::PerHead => {
                for (token, key) in keys.enumerate().take(tokens - 1) {
                    scale_row(s, key, self.spans[(token + 1) * padded(tokens) + tokens - 1]);
                }
                self.total.fill(self.spans[tokens - 1]);
            }
            Kind::PerChannel => {
                self.total.copy_from_slice(&self.gates[(tokens - 1) * width..][..width]);
                for (key, gates) in keys.zip(self.gates.chunks_exact(width)).rev().skip(1) {
                    let vectors = key.chunks_exact_mut(S::LANES).zip(gates.chunks_exact(S::LANES));
                    for ((key, gate), total) in vectors.zip(self.total.chunks_exact_mut(S::LANES)) {
                        s.store(key, s.mul_flushed(s.load(key), s.load(total)));
                        s.store(total, s.mul_flushed(s.load(total), s.load(gate)));
                    }
                }
            }
        }
    }
}

/// Fills `gates` with `exp` of `decays`, which may have any sign, and then ones.
#[inline(always)]
pub(super) fn gates_of_row<S: Simd>(s: S, decays: &[f32], gates: &mut [f32]) {
    let mut positive = s.zero();
    exp_row(s, decays, gates, &mut positive);
    if s.sum(positive) > 0.0 {
        gates.iter_mut().zip(decays).filter(|(_, decay)| **decay > 0.0).for_each(|(gate, decay)| *gate = decay.exp());
    }
}

/// Fills `gates` with `exp` of `decays` and then ones. Lanes that meet a positive decay, for which
/// the result is wrong, leave it in `positive`.
#[inline(always)]
fn exp_row<S: Simd>(s: S, decays: &[f32], gates: &mut [f32], positive: &mut S::V) {
    for (vector, gates) in gates.chunks_exact_mut(S::LANES).enumerate() {
        let decay = s.load_up_to(&decays[decays.len().min(vector * S::LANES)..]);
        *positive = s.select_lt(s.zero(), decay, decay, *positive);
        s.store(gates, exp_nonpositive(s, decay));
    }
}

#[inline(always)]
fn scale_row<S: Simd>(s: S, row: &mut [f32], factor: f32) {
    for vector in row.chunks_exact_mut(S::LANES) {
        s.store(vector, s.mul_flushed(s.load(vector), s.splat(factor)));
    }
}
