//! Multiplies rounded rows by a decoded piece.

use std::ops::Range;

use super::{
    WIDTH,
    layout::{Layout, accumulate},
};
use crate::{
    MatMut, MatRef, PANEL, Packed,
    gemm::round::{GROUP, RoundedGroup},
    simd::{Dot, Simd, Vector, with_dot},
};

/// Rows in the tallest tile.
pub(super) const HEIGHT: usize = 4;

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
        let out = self.out.reborrow().split_rows(rows.end).0.split_rows(rows.start).1;
        Totals {
            out: out.split_cols(columns.end).0.split_cols(columns.start).1,
            bias: self.bias.filter(|_| first).map(|bias| &bias[columns]),
            accumulate: self.accumulate || !first,
        }
    }

    /// The start of the sums from `col`, which may be past the last column.
    #[inline(always)]
    pub fn load<S: Simd>(&mut self, s: S, row: usize, col: usize) -> S::V {
        let col = col.min(self.out.cols());
        let before = if self.accumulate { s.load_up_to(&self.out.row(row)[col..]) } else { s.zero() };
        if let Some(bias) = self.bias { s.add(before, s.load_up_to(&bias[col..])) } else { before }
    }

    #[inline(always)]
    pub fn store<S: Simd>(&mut self, s: S, row: usize, col: usize, sums: S::V) {
        let col = col.min(self.out.cols());
        s.store_up_to(&mut self.out.row(row)[col..], sums);
    }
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
    /// Starts at a place in `weights`, or past their end. `rows` will use the piece in hand.
    pub fn new(weights: &Packed, output: usize, input: usize, rows: usize) -> Self {
        let (storage, passes) = (weights.storage(), 1 + rows.div_ceil(HEIGHT));
        let panel_stride = storage.row_bytes(weights.inputs()) * PANEL;
        let start = output / PANEL * panel_stride + storage.row_bytes(input) * PANEL;
        let pace = (storage.block_bytes() * PANEL).div_ceil(storage.block_len() / GROUP * passes);
        Self { next: weights.data.as_ptr().cast::<u8>().wrapping_add(start), pace, panel_stride }
    }

    #[inline(always)]
    pub fn fetch<D: Dot>(&mut self, d: D) {
        let (mut line, end) = (self.next, self.next.wrapping_add(self.pace));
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

/// A piece, and the part of the product that it is for.
pub(super) struct Tiles<'a, D: Dot> {
    pub x: MatRef<'a>,
    pub piece: &'a [Vector<D>],
    pub totals: Totals<'a>,
    pub ahead: Ahead,
}

pub(super) fn run<D: Dot, L: Layout>(d: D, job: &mut Tiles<'_, D>) {
    let mut row = 0;
    if const { D::TUNED } {
        row = tiles::<D, L, HEIGHT>(d, job, row);
    }
    row = tiles::<D, L, 2>(d, job, row);
    tiles::<D, L, 1>(d, job, row);
}

/// Runs as many tiles as fit from `row` down, and returns the first row that is left.
#[inline(never)]
fn tiles<D: Dot, L: Layout, const R: usize>(d: D, job: &mut Tiles<'_, D>, mut row: usize) -> usize {
    with_dot!(d, {
        let (s, groups, mut ahead) = (d.simd(), job.piece.len() / (WIDTH * L::LEN), job.ahead);
        while row + R <= job.x.rows() {
            let (mut x, mut sums): ([&[RoundedGroup]; R], _) = ([&[]; R], [[s.zero(); WIDTH]; R]);
            for r in 0..R {
                x[r] = &bytemuck::cast_slice(job.x.row(row + r))[..groups];
                for n in 0..WIDTH {
                    sums[r][n] = job.totals.load(s, row + r, n * D::S::LANES);
                    // The first and the last column of the next tile, whose row may not be aligned.
                    s.prefetch(job.totals.out.address(row + R + r, n * (WIDTH * D::S::LANES - 1)));
                }
            }
            for group in 0..groups {
                let (left, right) = job.piece[group * WIDTH * L::LEN..][..WIDTH * L::LEN].split_at(L::LEN);
                let mut inputs = [&x[0][group]; R];
                for r in 0..R {
                    inputs[r] = &x[r][group];
                }
                ahead.fetch(d);
                accumulate::<D, L, R, WIDTH>(d, &mut sums, inputs, [left, right]);
            }
            for r in 0..R {
                for n in 0..WIDTH {
                    job.totals.store(s, row + r, n * D::S::LANES, sums[r][n]);
                }
            }
            row += R;
        }
        job.ahead = ahead;
        row
    })
}
