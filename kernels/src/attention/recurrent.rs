//! One token at a time: the rank-1 update, the query, and the two fused in one pass over `S`.

use super::{Rule, Stage, StateMut, StateRef, StateShape, lookahead::fetch_state, normalizer};
use crate::{
    HeadsMut, MatMut, MatRef, PANEL,
    simd::Simd,
    tile::{Heights, Product, TileJob, for_each_tile, panel_offset, store_row},
};

/// `S += φ(k) ⊗ v` and `z += φ(k)`.
#[inline(always)]
pub(super) fn update<S: Simd>(s: S, stage: &Stage<'_>, state: &mut StateMut<'_>) {
    state.add_keys(s, stage.key_rows());
    sweep::<S, false>(s, stage, state, Answer { strict: false, factor: 1.0, out: &mut [] });
}

/// `out = φ(q)·S / (φ(q)·z + eps)`.
#[inline(always)]
pub(super) fn query<S: Simd>(s: S, rule: Rule, stage: &Stage<'_>, state: StateRef<'_>, out: &mut [f32]) {
    let (key_dim, value_dim) = (state.shape.key_dim, out.len());
    let left = MatRef::strided(stage.queries, 1, key_dim, key_dim);
    let mut job = Query {
        product: Product { left, right: state.matrix() },
        factor: factor(s, rule, stage, state),
        out: MatMut::strided(out, 1, value_dim, value_dim),
    };
    for_each_tile(s, 1, value_dim, &mut job);
}

/// The update and every head's query, in the order that `rule` asks for.
#[inline(always)]
pub(super) fn scan<S: Simd>(
    s: S,
    rule: Rule,
    q: MatRef<'_>,
    stage: &mut Stage<'_>,
    state: &mut StateMut<'_>,
    mut out: HeadsMut<'_>,
) {
    let heads = out.shape()[1];
    let fused_head = if rule.strict { heads - 1 } else { 0 };
    for head in 0..heads {
        stage.load_queries(s, rule.feature_map, q, head);
        let mut out = out.head(head);
        if head != fused_head {
            query(s, rule, stage, state.as_ref(), out.row(0));
            continue;
        }
        if !rule.strict {
            state.add_keys(s, stage.key_rows());
        }
        let factor = factor(s, rule, stage, state.as_ref());
        if rule.strict {
            state.add_keys(s, stage.key_rows());
        }
        sweep::<S, true>(s, stage, state, Answer { strict: rule.strict, factor, out: out.row(0) });
    }
}

/// What `φ(q)·S` is multiplied by.
#[inline(always)]
fn factor<S: Simd>(s: S, rule: Rule, stage: &Stage<'_>, state: StateRef<'_>) -> f32 {
    let Some(eps) = rule.eps else { return 1.0 };
    let mut dot = s.zero();
    for (z, q) in state.key_sum().chunks_exact(S::LANES).zip(stage.queries.chunks_exact(S::LANES)) {
        dot = s.mul_add(s.load(q), s.load(z), dot);
    }
    bytemuck::cast_slice(&[normalizer(s, s.splat(s.sum(dot)), eps)])[0]
}

struct Query<'a> {
    product: Product<'a>,
    factor: f32,
    out: MatMut<'a>,
}

impl TileJob for Query<'_> {
    const HEIGHTS: Heights = Heights::One;

    #[inline(always)]
    fn tile<S: Simd, const R: usize, const N: usize>(&mut self, s: S, row: usize, col: usize) {
        let mut sums = [[s.zero(); N]];
        self.product.add_to(s, &mut sums, row, col, || {});
        store_scaled(s, &mut self.out.row(row)[col..], sums[0], self.factor);
    }
}

/// The query that rides along with an update.
struct Answer<'a> {
    strict: bool,
    factor: f32,
    out: &'a mut [f32],
}

/// Updates `S` one vector of columns after another and, under `QUERY`, answers from it.
#[inline(always)]
fn sweep<S: Simd, const QUERY: bool>(s: S, stage: &Stage<'_>, state: &mut StateMut<'_>, answer: Answer<'_>) {
    // Rows per step, each with a sum of its own to hide the latency of the multiply-add.
    const ROWS: usize = 4;
    let StateShape { key_dim, value_dim } = state.shape;
    let (keys, last_keys) = stage.keys[..key_dim].as_chunks::<ROWS>();
    let (queries, last_queries) = stage.queries[..key_dim].as_chunks::<ROWS>();
    let state = &mut StateMut { sums: state.sums, residues: state.residues, ..*state };
    for col in (0..value_dim.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
        let mut column = Column::<S> {
            values: s.load(stage.value_panels().columns::<S, 1, 1>(0, col)[0]),
            at: panel_offset::<S>(state.shape.panel_len(), col, 0),
            strict: answer.strict,
            sums: [s.zero(); ROWS],
        };
        for (keys, queries) in keys.iter().zip(queries) {
            column.advance::<ROWS, QUERY>(s, state, keys, queries);
        }
        for (&key, &query) in last_keys.iter().zip(last_queries) {
            column.advance::<1, QUERY>(s, state, &[key], &[query]);
        }
        if QUERY {
            let [a, b, c, d] = column.sums;
            store_scaled(s, &mut answer.out[col..], [s.add(s.add(a, b), s.add(c, d))], answer.factor);
        }
    }
}

/// A walk down one vector of columns.
struct Column<S: Simd> {
    values: S::V,
    at: usize,
    strict: bool,
    sums: [S::V; 4],
}

impl<S: Simd> Column<S> {
    #[inline(always)]
    fn advance<const R: usize, const QUERY: bool>(
        &mut self,
        s: S,
        state: &mut StateMut<'_>,
        keys: &[f32; R],
        queries: &[f32; R],
    ) {
        let mut terms = [self.values; R];
        for r in 0..R {
            fetch_state(s, state.sums.as_ptr().wrapping_add(self.at + r * PANEL));
            terms[r] = s.mul(s.splat(keys[r]), self.values);
        }
        let changes = state.add(s, self.at, terms);
        self.at += R * PANEL;
        for r in 0..if QUERY { R } else { 0 } {
            let [before, after] = changes[r];
            self.sums[r] = s.mul_add(s.splat(queries[r]), if self.strict { before } else { after }, self.sums[r]);
        }
    }
}

#[inline(always)]
fn store_scaled<S: Simd, const N: usize>(s: S, to: &mut [f32], mut sums: [S::V; N], factor: f32) {
    for sum in &mut sums {
        *sum = s.mul(*sum, s.splat(factor));
    }
    store_row(s, to, sums);
}
