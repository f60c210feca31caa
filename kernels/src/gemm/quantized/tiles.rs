//! Multiplies rounded rows by a decoded piece.

use std::{
    hint::black_box,
    ops::Range,
    sync::atomic::{Ordering::SeqCst, compiler_fence},
};

use super::{
    WIDTH,
    layout::{Layout, accumulate, group_len},
};
use crate::{
    MatMut, MatRef, PANEL, Packed,
    gemm::{
        add_row,
        round::{GROUP, RoundedGroup, Rounding},
    },
    simd::{Dot, Simd, Vector, with_dot},
    tile::load_row,
};

/// Rows in the tallest tile. With AVX-512, eight chains of dot products would leave no slack for their latency.
pub(super) const fn height<D: Dot>() -> usize {
    if D::S::LANES == PANEL { 6 } else { 4 }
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
    pub x: MatRef<'a, u32>,
    pub piece: &'a [Vector<D>],
    pub totals: Totals<'a>,
    pub ahead: Ahead,
}

pub(super) fn run<D: Dot, L: Layout>(d: D, job: &mut Tiles<'_, D>) {
    let mut row = 0;
    if const { D::TUNED && height::<D>() == 6 } {
        row = tiles::<D, L, 6>(d, job, row);
    }
    if const { D::TUNED } {
        row = tiles::<D, L, 4>(d, job, row);
    }
    row = tiles::<D, L, 2>(d, job, row);
    tiles::<D, L, 1>(d, job, row);
}

/// Runs as many tiles as fit from `row` down, and returns the first row that is left.
#[inline(never)]
fn tiles<D: Dot, L: Layout, const R: usize>(d: D, job: &mut Tiles<'_, D>, mut row: usize) -> usize {
    with_dot!(d, {
        let (s, mut ahead, (first, stride)) = (d.simd(), job.ahead, job.x.raw());
        let len = const { group_len::<D, L>() };
        assert_eq!(job.x.cols(), Rounding::Int8.row_len(job.piece.len() / (WIDTH * len) * GROUP));
        let mut totals = Totals { out: job.totals.out.reborrow(), ..job.totals };
        while row + R <= job.x.rows() {
            let mut sums = [[s.zero(); WIDTH]; R];
            for (r, sums) in sums.iter_mut().enumerate() {
                *sums = totals.load(s, row + r, 0);
                // Both ends of a row of the next tile, which may not be aligned.
                s.prefetch(totals.out.address(row + R + r, 0));
                s.prefetch(totals.out.address(row + R + r, WIDTH * D::S::LANES - 1));
            }
            let mut x = first.wrapping_add(row * stride).cast::<RoundedGroup>();
            // The float sums, which each group touches once, leave the registers to the integer sums.
            let in_memory = 2 * R * WIDTH >= D::REGISTERS;
            if in_memory {
                black_box(&mut sums);
            }
            for groups in job.piece.chunks_exact(WIDTH * len) {
                // SAFETY: the tile's rows are in `job.x`, and each has as many groups as the piece.
                let inputs = std::array::from_fn(|r| unsafe { &*x.byte_add(r * stride * size_of::<u32>()) });
                ahead.fetch(d);
                accumulate::<D, L, R, WIDTH>(d, &mut sums, inputs, [groups, &groups[len..]]);
                x = x.wrapping_add(1);
                if in_memory {
                    compiler_fence(SeqCst);
                }
            }
            for (r, &sums) in sums.iter().enumerate() {
                totals.store(s, row + r, 0, sums);
            }
            row += R;
        }
        job.ahead = ahead;
        row
    })
}
