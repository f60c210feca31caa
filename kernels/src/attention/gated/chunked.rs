//! A chunk of gated attention. Q̃ and K̃ are decayed from the chunk's start, K̂ to its end, and
//! `scores` from each key to each query:
//!
//! ```text
//! U   = V, or the solution of U = beta · (V − K̃·S − strictly lower(scores(K)ᵀ) · U)
//! out = lower(scores(Q)ᵀ) · U + Q̃ · S
//! S   = total decay · S + K̂ᵀ · U
//! ```
//!
//! Staging, the scores and the output are those of plain linear attention.

use super::{
    SharedScores, Staged, after,
    operands::{Operand, room_len},
};
use crate::{
    HeadsMut, MatRef, PANEL,
    attention::{Lookahead, Upcoming, chunked::answer},
    padded,
    simd::Simd,
    tile::{Panels, Product, TileJob, Word, for_each_tile, panel_offset, tile_count, unrolled},
};

/// Runs a staged chunk on `state`, which is `[V / PANEL][K][PANEL]`. `shared` is the chunk's part of [`SharedScores`].
#[inline(always)]
pub(super) fn scan<S: Simd, W: Operand>(
    s: S,
    chunk: &mut Staged<'_>,
    mut shared: Option<SharedScores<'_>>,
    state: &mut [f32],
    mut out: HeadsMut<'_>,
    room: &mut [u32],
) {
    let (inputs, tokens) = (chunk.inputs, chunk.stage.tokens);
    let (key_dim, value_dim) = (chunk.stage.shape.key_dim, chunk.stage.shape.value_dim);
    let (for_state, room) = room.split_at_mut(if W::IS_PAIR { room_len(chunk.stage.shape, tokens)[0] } else { 0 });
    let before = W::state(state, key_dim, for_state);

    // The first pass, if there is one, is the delta rule's.
    for pass in usize::from(inputs.beta.is_none())..=out.shape()[1] {
        match pass.checked_sub(1) {
            None => chunk.load_keys_as_queries(),
            Some(head) => chunk.load_queries(s, head),
        }
        let stage = &mut chunk.stage;
        chunk.decay.score(s, stage, shared.as_mut().map(|shared| shared.of_pass(pass, tokens)));
        stage.scores[tokens * padded(tokens)..].fill(1.0);
        let from_state = Product { left: W::queries(stage.queries, tokens, key_dim, room), right: before };
        if let Some(head) = pass.checked_sub(1) {
            let q = inputs.q.slice_cols(head * key_dim..(head + 1) * key_dim);
            let upcoming = [after(Some(q)), Upcoming::output(out.head(head), tokens, tokens)];
            answer(s, stage, false, S::FLOOR, from_state, out.head(head), upcoming);
        } else if let Some(beta) = inputs.beta {
            let mut job = Solve {
                scores: MatRef::strided(stage.scores, tokens, tokens, padded(tokens)),
                from_state,
                beta,
                values: stage.values,
            };
            for_each_tile(s, tokens, value_dim, &mut job);
        }
    }

    chunk.decay.age_keys(s, &mut chunk.stage);
    let upcoming = [Some(inputs.k), Some(inputs.v), inputs.decay, inputs.beta].map(after);
    let mut job = Carry {
        product: W::update(&chunk.stage, room),
        decay: chunk.decay.total,
        state,
        lookahead: Lookahead::new(upcoming, tile_count::<S>(key_dim, value_dim)),
    };
    for_each_tile(s, key_dim, value_dim, &mut job);
}

/// Turns V into U by forward substitution, which relies on tiles coming from the top down.
struct Solve<'a, W> {
    /// `[key, later key]`.
    scores: MatRef<'a>,
    from_state: Product<'a, false, W, W>,
    beta: MatRef<'a>,
    values: &'a mut [f32],
}

impl<W: Word> TileJob for Solve<'_, W> {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "`n` picks a register in several rows of the tile")]
    fn tile<S: Simd, const R: usize, const N: usize>(&mut self, s: S, row: usize, col: usize) {
        let stride = self.scores.rows() * PANEL;
        let mut held = [[s.floor(); N]; R];
        let right = Panels { data: self.values, stride };
        Product::<true> { left: self.scores.slice_rows(0..row), right }.add_to(s, &mut held, row, col, || {});
        self.from_state.add_to(s, &mut held, row, col, || {});
        unrolled!(key < R => {
            let (beta, scores) = (s.splat(self.beta.row(row + key)[0]), &self.scores.row(row + key)[row..row + R]);
            for n in 0..N {
                let value = &mut self.values[panel_offset::<S>(stride, col, n) + (row + key) * PANEL..];
                let written = s.mul_flushed(beta, s.sub(s.load(value), s.sub(held[key][n], s.floor())));
                s.store(value, written);
                for later in key + 1..R {
                    held[later][n] = s.mul_add(s.splat(scores[later]), written, held[later][n]);
                }
            }
        });
    }
}

/// `state = decay · state + product`.
pub(super) struct Carry<'a, W = f32> {
    pub product: Product<'a, true, W, W>,
    /// One factor per row of the state.
    pub decay: &'a [f32],
    pub state: &'a mut [f32],
    pub lookahead: Lookahead<4>,
}

impl<W: Word> TileJob for Carry<'_, W> {
    #[inline(always)]
    fn tile<S: Simd, const R: usize, const N: usize>(&mut self, s: S, row: usize, col: usize) {
        self.lookahead.advance(s);
        let mut terms = [[s.floor(); N]; R];
        self.product.add_to(s, &mut terms, row, col, || {});
        let (decay, stride) = (&self.decay[row..row + R], self.product.left.cols() * PANEL);
        unrolled!(n < N => {
            let column = &mut self.state[panel_offset::<S>(stride, col, n) + row * PANEL..][..(R - 1) * PANEL + S::LANES];
            for r in 0..R {
                let sum = s.mul_add(s.load(&column[r * PANEL..]), s.splat(decay[r]), terms[r][n]);
                s.store(&mut column[r * PANEL..], s.sub(sum, s.floor()));
            }
        });
    }
}
