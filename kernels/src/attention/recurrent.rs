//! One token at a time: the rank-1 update, the query, and the two fused in one pass over `S`.

use super::{Rule, Stage, StateMut, StateRef, normalizer};
use crate::{
    HeadsMut, MatMut, MatRef, PANEL,
    simd::Simd,
    tile::{Left, Product, TileJob, for_each_tile, panel_offset, store_row},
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
    let left = Left::new(MatRef::strided(stage.queries, 1, key_dim, key_dim));
    let mut job = Query {
        product: Product { left, right: state.matrix(), depth: key_dim },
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
    #[inline(always)]
    fn tile<S: Simd, const R: usize, const N: usize>(&mut self, s: S, row: usize, col: usize) {
        let mut sums = [[s.zero(); N]];
        self.product.add_to(s, &mut sums, (row, col), || {});
        store_scaled(s, &mut self.out.row(row)[col..], sums[0], self.factor);
    }
}

/// The query that rides along with an update.
struct Answer<'a> {
    strict: bool,
    factor: f32,
    out: &'a mut [f32],
}

/// Updates `S` one strip of columns after another and, under `QUERY`, answers from it.
#[inline(always)]
fn sweep<S: Simd, const QUERY: bool>(s: S, stage: &Stage<'_>, state: &mut StateMut<'_>, mut answer: Answer<'_>) {
    let (cols, mut col) = (state.shape.value_dim, 0);
    while col < cols {
        col += match ((cols - col).div_ceil(S::LANES), state.compensates()) {
            (4.., false) => strip::<S, 4, QUERY, false>(s, stage, state, &mut answer, col),
            (4.., true) => strip::<S, 4, QUERY, true>(s, stage, state, &mut answer, col),
            (2.., false) => strip::<S, 2, QUERY, false>(s, stage, state, &mut answer, col),
            (2.., true) => strip::<S, 2, QUERY, true>(s, stage, state, &mut answer, col),
            (_, false) => strip::<S, 1, QUERY, false>(s, stage, state, &mut answer, col),
            (_, true) => strip::<S, 1, QUERY, true>(s, stage, state, &mut answer, col),
        };
    }
}

/// Sweeps `N` vectors of columns, and returns their width.
#[inline(always)]
fn strip<S: Simd, const N: usize, const QUERY: bool, const COMPENSATE: bool>(
    s: S,
    stage: &Stage<'_>,
    state: &mut StateMut<'_>,
    answer: &mut Answer<'_>,
    col: usize,
) -> usize {
    let (key_dim, stride) = (state.shape.key_dim, state.shape.panel_len());
    let values = stage.value_panels().load::<S, N>(s, 0, col);
    let mut sums = [s.zero(); N];
    for (row, (&key, &query)) in stage.keys[..key_dim].iter().zip(&stage.queries[..key_dim]).enumerate() {
        for n in 0..N {
            let at = panel_offset::<S>(stride, col, n) + row * PANEL;
            let before = s.load(&state.sums[at..]);
            let after = state.add(s, COMPENSATE, at, s.mul(s.splat(key), values[n]));
            if QUERY {
                sums[n] = s.mul_add(s.splat(query), if answer.strict { before } else { after }, sums[n]);
            }
        }
    }
    if QUERY {
        store_scaled(s, &mut answer.out[col..], sums, answer.factor);
    }
    N * S::LANES
}

#[inline(always)]
pub(super) fn store_scaled<S: Simd, const N: usize>(s: S, to: &mut [f32], mut sums: [S::V; N], factor: f32) {
    for sum in &mut sums {
        *sum = s.mul(*sum, s.splat(factor));
    }
    store_row(s, to, sums);
}
