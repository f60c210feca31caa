//! A chunk of C tokens as three matrix products, with Q = φ(q) and K = φ(k):
//!
//! ```text
//! scores = [K; z] · Qᵀ                          [C + 1, C]
//! out    = (lower(scoresᵀ) · V + Q · S) / normaliser
//! S     += Kᵀ · V
//! ```
//!
//! Scores have a column per query, so the normalisers are sums of whole vectors. The scores of
//! keys that a query cannot see are never used, so a NaN reaches no earlier token.

use super::{Lookahead, Rule, Stage, StateMut, StateRef, Upcoming, normalizer};
use crate::{
    MatMut, MatRef, PANEL, padded,
    simd::{Simd, sum_each, transpose, vectorize},
    tile::{Panels, Product, TileJob, Word, for_each_tile, panel_offset, store_row, tile_count, unrolled},
};

/// Adds the staged keys and values to the state.
#[inline(always)]
pub(super) fn update<S: Simd>(s: S, stage: &Stage<'_>, state: &mut StateMut<'_>, upcoming: [Upcoming; 2]) {
    let (shape, tokens) = (stage.shape, stage.tokens);
    state.add_keys(s, stage.key_rows());
    let keys = MatRef::strided(stage.keys, tokens, shape.key_dim, padded(shape.key_dim));
    let product = Product { left: keys, right: stage.value_panels() };
    let lookahead = Lookahead::new(upcoming, tile_count::<S>(shape.key_dim, shape.value_dim));
    for_each_tile(s, shape.key_dim, shape.value_dim, &mut Carry { product, state, lookahead });
}

/// Answers the staged queries from the state and from any staged keys.
#[inline(always)]
pub(super) fn query<S: Simd>(
    s: S,
    rule: Rule,
    stage: &mut Stage<'_>,
    state: StateRef<'_>,
    out: MatMut<'_>,
    upcoming: [Upcoming; 2],
) {
    let (tokens, keys, key_sum) = (stage.tokens, stage.key_count, state.key_sum());
    if keys > 0 {
        stage.keys[keys * key_sum.len()..][..key_sum.len()].copy_from_slice(key_sum);
        // Tiles of even height are quicker, so a row of zeros may follow.
        let rows = (keys + 1).next_multiple_of(2);
        stage.keys[(keys + 1) * key_sum.len()..rows * key_sum.len()].fill(0.0);
        score(s, stage, rows);
    } else if rule.eps.is_some() {
        vectorize!(s, score_key_sum(s, stage, key_sum));
    }
    let (scores, factors) = stage.scores.split_at_mut(keys * padded(tokens));
    match rule.eps {
        Some(eps) => sum_scores(s, scores, rule.strict, eps, &mut factors[..tokens.next_multiple_of(S::LANES)]),
        None => factors[..tokens].fill(1.0),
    }
    let queries = MatRef::strided(stage.queries, tokens, stage.shape.key_dim, key_sum.len());
    answer(s, stage, rule.strict, 0.0, Product { left: queries, right: state.matrix() }, out, upcoming);
}

/// The output's product, with each row multiplied by its factor in the row after the scores. Its
/// sums start at `floor`: 0, or [`Simd::FLOOR`] where the factors are 1.
#[inline(always)]
pub(super) fn answer<S: Simd, W: Word>(
    s: S,
    stage: &Stage<'_>,
    strict: bool,
    floor: f32,
    from_state: Product<'_, false, W, W>,
    out: MatMut<'_>,
    upcoming: [Upcoming; 2],
) {
    let (shape, tokens, keys, stride) = (stage.shape, stage.tokens, stage.key_count, padded(stage.tokens));
    let (scores, factors) = stage.scores.split_at(keys * stride);
    let mut job = Output {
        scores: MatRef::strided(scores, keys, tokens, stride),
        values: stage.value_panels(),
        strict,
        floor,
        from_state,
        factors,
        out,
        lookahead: Lookahead::new(upcoming, tile_count::<S>(tokens, shape.value_dim)),
    };
    for_each_tile(s, tokens, shape.value_dim, &mut job);
}

/// Scores every query against the first `keys` rows of the staged keys.
#[inline(always)]
pub(super) fn score<S: Simd>(s: S, stage: &mut Stage<'_>, keys: usize) {
    let (key_dim, key_width, tokens) = (stage.shape.key_dim, padded(stage.shape.key_dim), stage.tokens);
    let (queries, panel_len) = (tokens.next_multiple_of(S::LANES), key_width * PANEL);
    // Stale rows would only reach lanes that nothing reads, but subnormal ones would be slow.
    stage.queries[tokens * key_width..queries * key_width].fill(0.0);
    for token in (0..queries).step_by(S::LANES) {
        let from = &stage.queries[token * key_width..][..S::LANES * key_width];
        for channel in (0..key_dim).step_by(S::LANES) {
            let mut square = [s.zero(); PANEL];
            for (i, row) in square[..S::LANES].iter_mut().enumerate() {
                *row = s.load(&from[i * key_width + channel..]);
            }
            let at = panel_offset::<S>(panel_len, token, 0) + channel * PANEL;
            let to = &mut stage.queries_by_channel[at..][..(S::LANES - 1) * PANEL + S::LANES];
            for (i, &row) in transpose(s, square)[..S::LANES].iter().enumerate() {
                s.store(&mut to[i * PANEL..], row);
            }
        }
    }

    let left = MatRef::strided(stage.keys, keys, key_dim, key_width);
    let mut job = Scores {
        product: Product { left, right: Panels { data: stage.queries_by_channel, stride: panel_len } },
        out: MatMut::strided(stage.scores, keys, queries, padded(tokens)),
    };
    for_each_tile(s, keys, queries, &mut job);
}

/// Scores every query against `z` alone. One row of scores does not repay transposing the queries.
#[inline(always)]
fn score_key_sum<S: Simd>(s: S, stage: &mut Stage<'_>, key_sum: &[f32]) {
    let (width, tokens) = (key_sum.len(), stage.tokens);
    let queries = &mut stage.queries[..tokens.next_multiple_of(S::LANES) * width];
    queries[tokens * width..].fill(0.0);
    for (rows, scores) in queries.chunks_exact(S::LANES * width).zip(stage.scores.chunks_exact_mut(S::LANES)) {
        let mut sums = [s.zero(); PANEL];
        for at in (0..width / S::LANES).map(|vector| vector * S::LANES) {
            let key_sum = s.load(&key_sum[at..]);
            for (row, sum) in sums[..S::LANES].iter_mut().enumerate() {
                *sum = s.mul_add(s.load(&rows[row * width + at..]), key_sum, *sum);
            }
        }
        s.store(scores, sum_each(s, sums));
    }
}

/// Turns `factors` from each query's `φ(q)·z` into the inverse of its normaliser.
#[inline(always)]
fn sum_scores<S: Simd>(s: S, scores: &[f32], strict: bool, eps: f32, factors: &mut [f32]) {
    let stride = padded(factors.len());
    for (vector, factors) in factors.chunks_exact_mut(S::LANES).enumerate() {
        let first = vector * S::LANES;
        // How many keys each query has yet to see.
        let mut visible = s.add(s.lane_numbers(), s.splat((first + usize::from(!strict)) as f32));
        let mut total = s.zero();
        for row in scores.chunks_exact(stride).take(first + S::LANES) {
            total = s.add(total, s.select_lt(s.zero(), visible, s.load(&row[first..]), s.zero()));
            visible = s.sub(visible, s.splat(1.0));
        }
        s.store(factors, normalizer(s, s.add(total, s.load(factors)), eps));
    }
}

struct Scores<'a> {
    product: Product<'a>,
    out: MatMut<'a>,
}

impl TileJob for Scores<'_> {
    #[inline(always)]
    fn tile<S: Simd, const R: usize, const N: usize>(&mut self, s: S, row: usize, col: usize) {
        let mut sums = [[s.zero(); N]; R];
        self.product.add_to(s, &mut sums, row, col, || {});
        for (r, sums) in sums.into_iter().enumerate() {
            store_row(s, &mut self.out.row(row + r)[col..], sums);
        }
    }
}

struct Output<'a, W> {
    /// `[keys, queries]`, with no rows when only the state answers.
    scores: MatRef<'a>,
    values: Panels<'a>,
    strict: bool,
    floor: f32,
    from_state: Product<'a, false, W, W>,
    factors: &'a [f32],
    out: MatMut<'a>,
    lookahead: Lookahead,
}

impl<W: Word> TileJob for Output<'_, W> {
    #[inline(always)]
    fn tile<S: Simd, const R: usize, const N: usize>(&mut self, s: S, row: usize, col: usize) {
        self.lookahead.advance(s);
        // The chunk's own small terms come first, so that the state's large ones round them once.
        let mut sums = [[s.splat(self.floor); N]; R];
        if self.scores.rows() > 0 {
            let earlier = Product::<true> { left: self.scores.slice_rows(0..row), right: self.values };
            earlier.add_to(s, &mut sums, row, col, || {});
            // Bounds checks and branches between the multiply-adds would spill the sums, so they come first.
            let values = self.values.columns::<S, R, N>(row, col);
            let mut scores: [&[f32]; R] = [&[]; R];
            unrolled!(key < R => { scores[key] = &self.scores.row(row + key)[row..][..R] });
            unrolled!(key < R => {
                for query in key + 1..R {
                    add_scaled(s, &mut sums[query], scores[key][query], values, key);
                }
            });
            if !self.strict {
                unrolled!(key < R => { add_scaled(s, &mut sums[key], scores[key][key], values, key) });
            }
        }
        self.from_state.add_to(s, &mut sums, row, col, || {});
        let factors = &self.factors[row..row + R];
        unrolled!(r < R => {
            for sum in &mut sums[r] {
                *sum = s.mul_add(*sum, s.splat(factors[r]), s.splat(-self.floor));
            }
            store_row(s, &mut self.out.row(row + r)[col..], sums[r]);
        });
    }
}

/// Adds `factor` times one row of `columns` to `sums`.
#[inline(always)]
fn add_scaled<S: Simd, const N: usize>(s: S, sums: &mut [S::V; N], factor: f32, columns: [&[f32]; N], row: usize) {
    for n in 0..N {
        sums[n] = s.mul_add(s.splat(factor), s.load(&columns[n][row * PANEL..]), sums[n]);
    }
}

struct Carry<'a, 'state> {
    product: Product<'a, true>,
    state: &'a mut StateMut<'state>,
    lookahead: Lookahead,
}

impl TileJob for Carry<'_, '_> {
    #[inline(always)]
    fn tile<S: Simd, const R: usize, const N: usize>(&mut self, s: S, row: usize, col: usize) {
        self.lookahead.advance(s);
        let mut terms = [[s.zero(); N]; R];
        self.product.add_to(s, &mut terms, row, col, || {});
        unrolled!(n < N => {
            let mut column = [s.zero(); R];
            for r in 0..R {
                column[r] = terms[r][n];
            }
            self.state.add(s, panel_offset::<S>(self.state.shape.panel_len(), col, n) + row * PANEL, column);
        });
    }
}
