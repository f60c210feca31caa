//! Token by token, with one pass over the state for each: it decays, writes, answers the query and reads for the next
//! token. That is five multiply-adds for each value, where a chunk's products need four and much staging.

use super::Chunk;
use crate::{
    MatMut, PANEL,
    attention::{Lookahead, Upcoming, gated::after, lookahead::STATE_AHEAD},
    simd::{Simd, vectorize},
    tile::{load_row, store_row},
};

/// `state` is `[K, V]`.
#[inline(always)]
pub(super) fn scan<S: Simd>(s: S, chunk: &Chunk<'_>, state: &mut MatMut<'_>, out: &mut MatMut<'_>) {
    let mut col = 0;
    while col < state.cols() {
        col += match (state.cols() - col).div_ceil(S::LANES) {
            4.. if const { S::TILE_VECTORS >= 4 } => strip::<S, 4>(s, chunk, col, state, out),
            2.. => strip::<S, 2>(s, chunk, col, state, out),
            _ => strip::<S, 1>(s, chunk, col, state, out),
        };
    }
}

/// Takes `N` vectors of columns through all the tokens, and returns their width.
#[inline(never)]
fn strip<S: Simd, const N: usize>(
    s: S,
    chunk: &Chunk<'_>,
    col: usize,
    state: &mut MatMut<'_>,
    out: &mut MatMut<'_>,
) -> usize {
    vectorize!(s, {
        let (inputs, tokens) = (chunk.inputs, chunk.a.rows());
        let mut upcoming = [Upcoming::NONE; 7];
        if col == 0 && tokens > 1 {
            let next = [inputs.q, inputs.k, inputs.v, chunk.a, chunk.b, out.as_ref()].map(Some).map(after);
            upcoming[..6].copy_from_slice(&next);
            upcoming[6] = after(inputs.decay);
        }
        let mut lookahead = Lookahead::new(upcoming, tokens);

        let mut read = [s.floor(); N];
        for (row, &a) in chunk.a.row(0).iter().enumerate() {
            let values = &state.row(row)[col..];
            for (n, value) in load_row::<S, N>(s, values).into_iter().enumerate() {
                if (n * S::LANES).is_multiple_of(PANEL) {
                    s.prefetch(values.as_ptr().wrapping_add(n * S::LANES + STATE_AHEAD));
                }
                read[n] = s.mul_add(s.splat(a), value, read[n]);
            }
        }
        for token in 0..tokens - 1 {
            lookahead.advance(s);
            read = step::<S, N, false>(s, chunk, (token, col), read, state, out);
        }
        lookahead.advance(s);
        step::<S, N, true>(s, chunk, (tokens - 1, col), read, state, out);
    });
    N * S::LANES
}

/// `read` is `floor + Sᵀa`, and so is the result, for the next token. The `LAST` has no next, and instead flushes
/// the state's tiny values.
#[inline(always)]
fn step<S: Simd, const N: usize, const LAST: bool>(
    s: S,
    chunk: &Chunk<'_>,
    (token, col): (usize, usize),
    mut read: [S::V; N],
    state: &mut MatMut<'_>,
    out: &mut MatMut<'_>,
) -> [S::V; N] {
    let (inputs, rows) = (chunk.inputs, state.rows());
    let (q, k) = (&inputs.q.row(token)[..rows], &inputs.k.row(token)[..rows]);
    let (gates, b) = (&chunk.gates.row(token)[..rows], &chunk.b.row(token)[..rows]);
    let next_a = &chunk.a.row(token + usize::from(!LAST))[..rows];
    let v = load_row::<S, N>(s, &inputs.v.row(token)[col..]);
    let (mut answer, mut next_read) = ([s.floor(); N], [s.floor(); N]);
    for read in &mut read {
        *read = s.sub(*read, s.floor());
    }
    for row in 0..rows {
        let line = &mut state.row(row)[col..];
        let mut values = load_row::<S, N>(s, line);
        for n in 0..N {
            let written = if LAST { s.mul_add(s.splat(k[row]), v[n], s.floor()) } else { s.mul(s.splat(k[row]), v[n]) };
            values[n] = s.mul_add(values[n], s.splat(gates[row]), s.mul_add(s.splat(b[row]), read[n], written));
            if LAST {
                values[n] = s.sub(values[n], s.floor());
            } else {
                next_read[n] = s.mul_add(s.splat(next_a[row]), values[n], next_read[n]);
            }
            answer[n] = s.mul_add(s.splat(q[row]), values[n], answer[n]);
        }
        store_row(s, line, values);
    }
    for answer in &mut answer {
        *answer = s.mul_flushed(s.sub(*answer, s.floor()), s.splat(chunk.scale));
    }
    store_row(s, &mut out.row(token)[col..], answer);
    next_read
}
