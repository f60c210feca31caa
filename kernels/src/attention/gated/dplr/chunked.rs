//! A chunk as matrix products. Each token becomes two rows, each with a query, a key and a value:
//!
//! ```text
//! row 2t       a·G(t − 1)       b / G(t)    u, which is its own answer from the rows before it
//! row 2t + 1   scale·q·G(t)     k / G(t)    v
//! ```
//!
//! G is the product of the gates so far. The rows are then plain causal attention, solved from the top down.

use super::Chunk;
use crate::{
    MatMut, MatRef, PANEL,
    attention::{
        Lookahead, Stage, Upcoming,
        chunked::score,
        gated::{after, chunked::Carry},
    },
    padded,
    simd::Simd,
    tile::{Panels, Product, TileJob, for_each_tile, panel_offset, store_row, tile_count, unrolled},
};

/// How far G may get from 1, either way. Dividing by it then costs little of the range of an `f32`.
const WIDEST_DECAY: f32 = (1 << 24) as f32;

/// Fills `stage`, and `total` with the last G. Returns whether the decays are mild enough for [`scan`].
#[inline(always)]
pub(super) fn stage<S: Simd>(s: S, chunk: &Chunk<'_>, stage: &mut Stage<'_>, total: &mut [f32]) -> bool {
    let (inputs, width, stride) = (chunk.inputs, total.len(), stage.tokens * PANEL);
    let (one, limit, mut too_wide) = (s.splat(1.0), s.splat(WIDEST_DECAY), s.zero());
    total.fill(1.0);
    let pairs = stage.queries.chunks_exact_mut(2 * width).zip(stage.keys.chunks_exact_mut(2 * width));
    for (token, (queries, keys)) in pairs.take(chunk.a.rows()).enumerate() {
        let (a, b, q, k) = (chunk.a.row(token), chunk.b.row(token), inputs.q.row(token), inputs.k.row(token));
        for at in (0..width).step_by(S::LANES) {
            let (before, from) = (s.load(&total[at..]), at.min(k.len()));
            let now = s.mul(before, s.load(&chunk.gates.row(token)[at..]));
            let inverse = s.div(one, now);
            too_wide = s.select_lt(limit, s.add(now, inverse), one, too_wide);
            s.store(&mut total[at..], now);
            s.store(&mut queries[at..], s.mul(s.load_up_to(&a[from..]), before));
            s.store(&mut queries[width + at..], s.mul(s.load_up_to(&q[from..]), s.mul(now, s.splat(chunk.scale))));
            s.store(&mut keys[at..], s.mul(s.load_up_to(&b[from..]), inverse));
            s.store(&mut keys[width + at..], s.mul(s.load_up_to(&k[from..]), inverse));
        }
        let v = inputs.v.row(token);
        for at in (0..padded(v.len())).step_by(S::LANES) {
            let to = &mut stage.values[panel_offset::<S>(stride, at, 0) + (2 * token + 1) * PANEL..];
            s.store(to, s.load_up_to(&v[at.min(v.len())..]));
        }
    }
    s.sum(too_wide) == 0.0
}

/// Runs a staged chunk on `state`, which is `[V / PANEL][K][PANEL]`.
#[inline(always)]
pub(super) fn scan<S: Simd>(
    s: S,
    chunk: &Chunk<'_>,
    stage: &mut Stage<'_>,
    total: &[f32],
    state: &mut [f32],
    out: MatMut<'_>,
) {
    let (inputs, rows, width) = (chunk.inputs, stage.tokens, total.len());
    let (key_dim, value_dim) = (stage.shape.key_dim, stage.shape.value_dim);
    score(s, stage, rows);
    let upcoming = [after(Some(inputs.q)), after(Some(chunk.a)), after(Some(out.as_ref()))];
    let mut job = Solve {
        scores: MatRef::strided(stage.scores, rows, rows, padded(rows)),
        from_state: Product {
            left: MatRef::strided(stage.queries, rows, key_dim, width),
            right: Panels { data: state, stride: key_dim * PANEL },
        },
        values: stage.values,
        out,
        lookahead: Lookahead::new(upcoming, tile_count::<S>(rows, value_dim)),
    };
    for_each_tile(s, rows, value_dim, &mut job);

    for key in stage.keys[..rows * width].chunks_exact_mut(width) {
        for (key, total) in key.chunks_exact_mut(S::LANES).zip(total.chunks_exact(S::LANES)) {
            s.store(key, s.mul_flushed(s.load(key), s.load(total)));
        }
    }
    let upcoming: [Upcoming; 4] = [Some(inputs.k), Some(inputs.v), Some(chunk.b), inputs.decay].map(after);
    let mut job = Carry {
        product: Product { left: MatRef::strided(stage.keys, rows, key_dim, width), right: stage.value_panels() },
        decay: total,
        state,
        lookahead: Lookahead::new(upcoming, tile_count::<S>(key_dim, value_dim)),
    };
    for_each_tile(s, key_dim, value_dim, &mut job);
}

/// Answers every row, which relies on tiles coming from the top down.
struct Solve<'a> {
    /// `[key, query]`.
    scores: MatRef<'a>,
    from_state: Product<'a>,
    values: &'a mut [f32],
    out: MatMut<'a>,
    lookahead: Lookahead<3>,
}

impl TileJob for Solve<'_> {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "`n` picks a register in several rows of the tile")]
    fn tile<S: Simd, const R: usize, const N: usize>(&mut self, s: S, row: usize, col: usize) {
        self.lookahead.advance(s);
        let stride = self.scores.rows() * PANEL;
        let mut held = [[s.floor(); N]; R];
        let right = Panels { data: self.values, stride };
        Product::<true> { left: self.scores.slice_rows(0..row), right }.add_to(s, &mut held, row, col, || {});
        self.from_state.add_to(s, &mut held, row, col, || {});
        unrolled!(key < R => {
            // Only tiles of one row can start at an odd one.
            let is_output = if R == 1 { row % 2 == 1 } else { key % 2 == 1 };
            let scores = &self.scores.row(row + key)[row..row + R];
            for n in 0..N {
                let slot = &mut self.values[panel_offset::<S>(stride, col, n) + (row + key) * PANEL..];
                let value = if is_output { s.load(slot) } else { s.sub(held[key][n], s.floor()) };
                if is_output {
                    held[key][n] = s.sub(s.mul_add(s.splat(scores[key]), value, held[key][n]), s.floor());
                } else {
                    s.store(slot, value);
                }
                for later in key + 1..R {
                    held[later][n] = s.mul_add(s.splat(scores[later]), value, held[later][n]);
                }
            }
            if is_output {
                store_row(s, &mut self.out.row((row + key) / 2)[col..], held[key]);
            }
        });
    }
}
