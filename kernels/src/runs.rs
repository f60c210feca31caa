//! Divides rows and columns in the ways that suit the kernels' register tiles.

use std::ops::Range;

use crate::{Backend, DEPTH_BLOCK, Kernels, PANEL};

/// A whole number of register tiles on every back end.
const TILE_ROWS: usize = 12;

/// The columns that a share of a product is best a multiple of: the widest register tile.
pub const STRIP: usize = 4 * PANEL;

impl Kernels {
    /// The fewest columns that a share of a product with these rows can have, and still be quick.
    pub fn narrowest_strip(self, rows: usize) -> usize {
        if rows == 1 || self.backend() == Backend::Avx512 { 2 * PANEL } else { PANEL }
    }
}

/// Covers `0..len` with up to `parts` near-equal runs. All but the last are whole `granule`s.
#[inline]
pub fn even_runs(len: usize, parts: usize, granule: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let granules = len.div_ceil(granule);
    let parts = parts.max(1).min(granules);
    let (each, longer) = (granules / parts.max(1), granules % parts.max(1));
    let start = move |part: usize| len.min((part * each + part.min(longer)) * granule);
    (0..parts).map(move |part| start(part)..start(part + 1))
}

/// [`even_runs`] of the rows of a product.
#[inline]
pub fn row_runs(rows: usize, parts: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    even_runs(rows, parts, TILE_ROWS)
}

/// How many rows a product should take at a time, on a core with this second-level cache.
pub fn rows_for_cache(bytes: usize) -> usize {
    // Whole chunks of attention too.
    const GRANULE: usize = 4 * TILE_ROWS;
    // The rows, one depth block wide, share the cache with their outputs and the weights. Fewer than 96 would not
    // hide fetching the weights.
    let rows = bytes * 3 / 8 / (DEPTH_BLOCK * size_of::<f32>());
    (rows / GRANULE).clamp(2, 4) * GRANULE
}
