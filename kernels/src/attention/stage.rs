//! Copies one chunk into padded scratch, applying φ and the key mask on the way.

use super::{Keys, StateShape};
use crate::{
    Activation, MatRef, PANEL,
    activation::specialize,
    padded,
    simd::{Four, Simd, vectorize},
    tile::Panels,
};

/// One chunk of C tokens. Rows of queries and keys are `padded(K)` wide and end in zeros.
pub(super) struct Stage<'a> {
    pub shape: StateShape,
    pub tokens: usize,
    /// C once keys and values have been loaded, and 0 before.
    pub key_count: usize,
    /// φ(q): `padded(C)` rows.
    pub queries: &'a mut [f32],
    /// The same transposed, in panels: `[C / PANEL][padded(K)][PANEL]`.
    pub queries_by_channel: &'a mut [f32],
    /// φ(k): C rows, and two spare ones.
    pub keys: &'a mut [f32],
    /// v in panels: `[V / PANEL][C][PANEL]`.
    pub values: &'a mut [f32],
    /// `[C + 2][padded(C)]`: a row per key, a column per query.
    pub scores: &'a mut [f32],
}

#[inline(always)]
fn part_lens(shape: StateShape, tokens: usize) -> [usize; 5] {
    let (key_width, queries) = (padded(shape.key_dim), padded(tokens));
    let values = tokens * padded(shape.value_dim);
    [queries * key_width, queries * key_width, (tokens + 2) * key_width, values, (tokens + 2) * queries]
}

/// The floats of scratch that the attention kernels need for chunks of up to `chunk` tokens.
pub fn scratch_len(shape: StateShape, chunk: usize) -> usize {
    part_lens(shape, chunk).iter().sum()
}

impl<'a> Stage<'a> {
    #[inline(always)]
    pub fn new(scratch: &'a mut [f32], shape: StateShape, tokens: usize) -> Self {
        let lens = part_lens(shape, tokens);
        let (queries, rest) = scratch.split_at_mut(lens[0]);
        let (queries_by_channel, rest) = rest.split_at_mut(lens[1]);
        let (keys, rest) = rest.split_at_mut(lens[2]);
        let (values, rest) = rest.split_at_mut(lens[3]);
        Self { shape, tokens, key_count: 0, queries, queries_by_channel, keys, values, scores: &mut rest[..lens[4]] }
    }

    /// Loads one head of `q`, which is `[C, heads·K]`.
    #[inline(always)]
    pub fn load_queries<S: Simd>(&mut self, s: S, feature_map: Activation, q: MatRef<'_>, head: usize) {
        let key_dim = self.shape.key_dim;
        map_rows(s, feature_map, q.slice_cols(head * key_dim..(head + 1) * key_dim), self.queries);
    }

    #[inline(always)]
    pub fn load_keys<S: Simd>(&mut self, s: S, feature_map: Activation, keys: Keys<'_>) {
        self.key_count = self.tokens;
        map_rows(s, feature_map, keys.k, self.keys);
        let (key_width, stride) = (padded(self.shape.key_dim), self.tokens * PANEL);
        to_panels(s, keys.v, self.values);
        // Overwritten rather than multiplied by zero, which would keep a NaN.
        for (token, _) in keys.mask.into_iter().flatten().enumerate().filter(|(_, real)| !**real) {
            self.keys[token * key_width..][..key_width].fill(0.0);
            self.values.chunks_mut(stride).for_each(|panel| panel[token * PANEL..][..PANEL].fill(0.0));
        }
    }

    /// φ(k) with its padding.
    #[inline(always)]
    pub fn key_rows(&self) -> &[f32] {
        &self.keys[..self.tokens * padded(self.shape.key_dim)]
    }

    #[inline(always)]
    pub fn value_panels(&self) -> Panels<'_> {
        Panels { data: self.values, stride: self.tokens * PANEL }
    }
}

/// Copies `from` into panels that are padded with zeros.
#[inline(always)]
pub(super) fn to_panels<S: Simd>(s: S, from: MatRef<'_>, to: &mut [f32]) {
    let stride = from.rows() * PANEL;
    for row in 0..from.rows() {
        let (whole, rest) = from.row(row).as_chunks::<PANEL>();
        for (panel, values) in whole.iter().enumerate() {
            to[panel * stride + row * PANEL..][..PANEL].copy_from_slice(values);
        }
        if !rest.is_empty() {
            let line = &mut to[whole.len() * stride + row * PANEL..][..PANEL];
            for (i, to) in line.chunks_exact_mut(S::LANES).enumerate() {
                s.store(to, s.load_up_to(&rest[rest.len().min(i * S::LANES)..]));
            }
        }
    }
}

/// Writes φ of each row of `from` to a row of `to` that is padded with zeros.
#[inline(always)]
fn map_rows<S: Simd>(s: S, feature_map: Activation, from: MatRef<'_>, to: &mut [f32]) {
    let (cols, width) = (from.cols(), padded(from.cols()));
    let whole = cols / S::LANES * S::LANES;
    specialize!(feature_map, |F| vectorize!(s, {
        let mut done = 0;
        while const { Four::<S>::PAYS && matches!(F, Activation::EluPlusOne) }
            && cols == width
            && done + 4 <= from.rows()
        {
            let from = from.slice_rows(done..done + 4).first_rows::<4>();
            let (upper, lower) = to[done * width..][..4 * width].split_at_mut(2 * width);
            let ((first, second), (third, fourth)) = (upper.split_at_mut(width), lower.split_at_mut(width));
            let mut to = [first, second, third, fourth];
            for at in (0..width / S::LANES).map(|vector| vector * S::LANES) {
                // A bounds check between the stores would pull the four chains apart again.
                let to = to.each_mut().map(|row| &mut row[at..at + S::LANES]);
                let rows = [0, 1, 2, 3].map(|row| &from[row][at..at + S::LANES]);
                let rows = [s.load(rows[0]), s.load(rows[1]), s.load(rows[2]), s.load(rows[3])];
                for (to, mapped) in to.into_iter().zip(F.apply(Four(s), rows)) {
                    s.store(to, mapped);
                }
            }
            done += 4;
        }
        for row in done..from.rows() {
            let (from, from_rest) = from.row(row).split_at(whole);
            let (to, to_rest) = to[row * width..][..width].split_at_mut(whole);
            for (from, to) in from.chunks_exact(S::LANES).zip(to.chunks_exact_mut(S::LANES)) {
                s.store(to, F.apply(s, s.load(from)));
            }
            for (i, to) in to_rest.chunks_exact_mut(S::LANES).enumerate() {
                // φ(0) need not be 0, so the padding is selected after it.
                let real = &from_rest[from_rest.len().min(i * S::LANES)..];
                let mapped = F.apply(s, s.load_short(real));
                s.store(to, s.select_lt(s.lane_numbers(), s.splat(real.len() as f32), mapped, s.zero()));
            }
        }
    }));
}
