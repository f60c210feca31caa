//! What the tiles of a decoded piece work on: its rows, their sums, and the weights to fetch meanwhile.

use std::ops::Range;

use super::layout::WIDTH;
use crate::{
    MatMut, MatRef, PANEL, Packed,
    gemm::{add_row, input_runs::GROUP},
    simd::{Dot, Simd, Vector},
    tile::load_row,
};

/// A piece, and the part of the product that it is for.
pub(super) struct PieceJob<'a, D: Dot> {
    pub x: MatRef<'a, u32>,
    /// `[group][WIDTH][group_len]`.
    pub piece: &'a mut [Vector<D>],
    /// See [`Format::FITS_BYTES`](super::block::Format::FITS_BYTES).
    pub fits_bytes: bool,
    pub totals: Totals<'a>,
    pub ahead: Ahead,
}

/// Bytes in a cache line.
pub(super) const LINE: usize = PANEL * size_of::<f32>();

/// Where sums start and end. They pass through `out` between pieces, which changes no bit.
pub(super) struct Totals<'a> {
    pub bias: Option<&'a [f32]>,
    pub accumulate: bool,
    pub out: MatMut<'a>,
}

impl Totals<'_> {
    /// The totals of one piece, which carry on from the piece above unless it is the `first`.
    pub fn part(&mut self, rows: Range<usize>, columns: Range<usize>, first: bool) -> Totals<'_> {
        Totals {
            out: self.out.reborrow().slice_rows(rows).slice_cols(columns.clone()),
            bias: self.bias.filter(|_| first).map(|bias| &bias[columns]),
            accumulate: self.accumulate || !first,
        }
    }

    /// Where `N` vectors of sums start. They may reach past the last column.
    #[inline(always)]
    pub fn load<S: Simd, const N: usize>(&mut self, s: S, row: usize, col: usize) -> [S::V; N] {
        let mut sums = if self.accumulate { load_padded(s, &self.out.row(row)[col..]) } else { [s.zero(); N] };
        if let Some(bias) = self.bias {
            add_row(s, &mut sums, load_padded(s, &bias[col..]));
        }
        sums
    }

    #[inline(always)]
    pub fn store<S: Simd, const N: usize>(&mut self, _: S, row: usize, col: usize, sums: [S::V; N]) {
        let to = &mut self.out.row(row)[col..];
        match to.get_mut(..N * S::LANES) {
            Some(whole) => whole.copy_from_slice(bytemuck::cast_slice(&sums)),
            None => copy_start(bytemuck::cast_slice(&{ sums }), to),
        }
    }
}

#[inline(always)]
fn load_padded<S: Simd, const N: usize>(s: S, from: &[f32]) -> [S::V; N] {
    if let Some(whole) = from.get(..N * S::LANES) {
        return load_row(s, whole);
    }
    let mut vectors = [s.zero(); N];
    copy_start(from, bytemuck::cast_slice_mut(&mut vectors));
    vectors
}

/// Copies as much as both have. Few matrices end within a panel, so this is kept out of the tiles.
#[cold]
#[inline(never)]
fn copy_start(from: &[f32], to: &mut [f32]) {
    let len = from.len().min(to.len());
    to[..len].copy_from_slice(&from[..len]);
}

/// Fetches the weights of the next piece, evenly over the decoding and the tiles of this one.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    next: *const u8,
    /// Bytes to fetch from each panel for each group.
    pace: usize,
    panel_stride: usize,
}

impl Ahead {
    /// Starts at a place in `weights`, or past their end. `tiles` will use the piece in hand.
    pub fn new(weights: &Packed, output: usize, input: usize, tiles: usize) -> Self {
        let (storage, passes) = (weights.storage(), 1 + tiles);
        let panel_stride = storage.row_bytes(weights.inputs()) * PANEL;
        let start = output / PANEL * panel_stride + storage.row_bytes(input) * PANEL;
        let pace = (storage.block_bytes() * PANEL).div_ceil(storage.block_len() / GROUP * passes);
        Self { next: weights.data.as_ptr().cast::<u8>().wrapping_add(start), pace, panel_stride }
    }

    #[inline(always)]
    pub fn fetch<D: Dot>(&mut self, d: D, groups: usize) {
        let (mut line, end) = (self.next, self.next.wrapping_add(groups * self.pace));
        loop {
            for panel in 0..(WIDTH * D::S::LANES).div_ceil(PANEL) {
                d.simd().prefetch(line.wrapping_add(panel * self.panel_stride).cast());
            }
            line = line.wrapping_add(LINE);
            if line >= end {
                break;
            }
        }
        self.next = end;
    }
}
