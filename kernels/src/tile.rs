//! The register tile under every matrix product, and the walk that covers an output with tiles.
//!
//! Each output is one chain of multiply-adds in order of depth, so the shape of the tile that
//! holds it does not change its bits.

use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use crate::{
    MatRef, PANEL,
    simd::{Simd, blocks, vectorize},
};

/// `R` rows of `N` vectors.
pub(crate) type Tile<S, const R: usize, const N: usize> = [[<S as Simd>::V; N]; R];

/// `for $i in 0..$count`, for a constant count up to 8, always unrolled. A tile stays in registers
/// only if every index into it is a constant, and the compiler gives up on long loop bodies.
macro_rules! unrolled {
    ($i:ident < $count:ident => $body:block) => {
        $crate::tile::unrolled!(@ $i, $count, $body, 0 1 2 3 4 5 6 7)
    };
    (@ $i:ident, $count:ident, $body:block, $($value:literal)*) => {$(
        if const { $value < $count } {
            let $i: usize = $value % $count;
            $body
        }
    )*};
}
pub(crate) use unrolled;

/// The right operand of a product: `[panel][depth][PANEL]`, with panels `stride` apart.
#[derive(Clone, Copy)]
pub(crate) struct Panels<'a, T = f32> {
    pub data: &'a [T],
    pub stride: usize,
}

/// Where the `n`th vector of a tile at column `col` starts, in the first row of its panel.
#[inline(always)]
pub(crate) fn panel_offset<S: Simd>(stride: usize, col: usize, n: usize) -> usize {
    // Tiles start at a multiple of their own width, so `col` and `n` never carry into each other.
    let lane = n * S::LANES;
    (col / PANEL + lane / PANEL) * stride + col % PANEL + lane % PANEL
}

impl<'a> Panels<'a> {
    /// `N` columns of `R` vectors, `PANEL` apart, from (`row`, `col`) on.
    #[inline(always)]
    pub fn columns<S: Simd, const R: usize, const N: usize>(self, row: usize, col: usize) -> [&'a [f32]; N] {
        let mut columns: [&[f32]; N] = [&[]; N];
        for (n, column) in columns.iter_mut().enumerate() {
            *column = &self.data[panel_offset::<S>(self.stride, col, n) + row * PANEL..][..(R - 1) * PANEL + S::LANES];
        }
        columns
    }
}

/// Steps of depth per prefetched line. See [`Product::add_to`].
pub(crate) const STEPS_PER_LINE: usize = 4;

/// How far down its panel a wide tile fetches the right operand, which may not fit the nearest cache.
const LINES_AHEAD: usize = 8;

/// What an operand of a product is made of: `f32`, or a `u32` with two steps of depth as bf16, the earlier in its low
/// half. Either fills one lane of a vector.
pub(crate) trait Word: bytemuck::Pod {
    const IS_PAIR: bool;
}

impl Word for f32 {
    const IS_PAIR: bool = false;
}

impl Word for u32 {
    const IS_PAIR: bool = true;
}

/// `left · right`, where `left` is `[rows, depth]` or, if `TRANSPOSED`, `[depth, rows]`.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a, const TRANSPOSED: bool = false, Left = f32, Right = f32> {
    pub left: MatRef<'a, Left>,
    pub right: Panels<'a, Right>,
}

impl<const TRANSPOSED: bool, Left: Word, Right: Word> Product<'_, TRANSPOSED, Left, Right> {
    /// Whether each word of `right` is widened, for two steps.
    pub const WIDENS: bool = Right::IS_PAIR && !Left::IS_PAIR;

    /// Adds the tile of the product at (`row`, `col`) to `sums`.
    ///
    /// Calls `between` after every [`STEPS_PER_LINE`] steps: prefetches issued there hide behind
    /// the arithmetic, while a burst of them would stall it.
    #[inline(always)]
    pub fn add_to<S: Simd, const R: usize, const N: usize>(
        self,
        s: S,
        sums: &mut Tile<S, R, N>,
        row: usize,
        col: usize,
        mut between: impl FnMut(),
    ) {
        let (Self { left, right }, (data, stride)) = (self, self.left.raw());
        let (rows, depth) = if TRANSPOSED { (left.cols(), left.rows()) } else { (left.rows(), left.cols()) };
        let (row_step, depth_step) = if TRANSPOSED { (1, stride) } else { (stride, 1) };
        assert!(row + R <= rows);
        let last_vector = panel_offset::<S>(right.stride, col, N - 1);
        let words = if const { Self::WIDENS } { depth.div_ceil(2) } else { depth };
        assert!(last_vector + words * PANEL + S::LANES <= right.data.len() + PANEL && right.stride >= PANEL);

        let mut a = data.wrapping_add(row * row_step);
        let mut b = right.data.as_ptr().wrapping_add(panel_offset::<S>(right.stride, col, 0));
        macro_rules! step {
            ($odd:expr) => {
                if const { Self::WIDENS } {
                    // Each step loads its own operands: holding a pair for the next would spill sums.
                    compiler_fence(SeqCst);
                }
                let mut operands = [s.zero(); N];
                for n in 0..N {
                    let offset = panel_offset::<S>(right.stride, 0, n);
                    // SAFETY: the second assertion covers the furthest vector of the last step.
                    operands[n] = unsafe { b.add(offset).cast::<S::V>().read_unaligned() };
                    if const { !TRANSPOSED && R > 1 && N >= 4 } && !(Self::WIDENS && $odd) {
                        s.prefetch_near(b.wrapping_add(offset + LINES_AHEAD * PANEL).cast());
                    }
                    if const { Self::WIDENS } {
                        operands[n] = if $odd { s.widen_high(operands[n]) } else { s.widen_low(operands[n]) };
                    }
                }
                for r in 0..R {
                    // SAFETY: the first assertion and `depth` keep this inside the matrix `left`, whose words have 32 bits.
                    let factor = s.splat(unsafe { a.add(r * row_step).cast::<f32>().read() });
                    for n in 0..N {
                        sums[r][n] = match Left::IS_PAIR {
                            true => s.dot_pairs(factor, operands[n], sums[r][n]),
                            false => s.mul_add(factor, operands[n], sums[r][n]),
                        };
                    }
                }
                a = a.wrapping_add(depth_step);
                b = b.wrapping_add(if Self::WIDENS && !$odd { 0 } else { PANEL });
            };
        }
        macro_rules! two_steps_in_blocks {
            () => {
                let mut rows = [s.zero(); R];
                for r in 0..R / 2 {
                    // SAFETY: as for a single step, since two are left.
                    let words = |r: usize| unsafe { a.add(r * row_step).cast::<[u32; 2]>().read() };
                    rows[r] = blocks::from_halves(s, words(2 * r), words(2 * r + 1));
                }
                for n in 0..N {
                    let offset = panel_offset::<S>(right.stride, 0, n);
                    // SAFETY: likewise.
                    let words = |step: usize| unsafe { b.add(offset + step * PANEL).cast::<S::V>().read_unaligned() };
                    let columns = s.interleave(words(0), words(1));
                    for r in 0..R {
                        sums[r][n] = s.dot_pair_blocks(rows[r / 2], columns[r % 2], sums[r][n]);
                    }
                }
                (a, b) = (a.wrapping_add(2), b.wrapping_add(2 * PANEL));
            };
        }
        if const { S::HAS_BLOCKS && Left::IS_PAIR && R.is_multiple_of(2) && !TRANSPOSED } {
            blocks::transpose_tile(s, sums);
            for _ in 0..depth / STEPS_PER_LINE {
                for _ in 0..STEPS_PER_LINE / 2 {
                    two_steps_in_blocks!();
                }
                between();
            }
            blocks::transpose_tile(s, sums);
        } else {
            for _ in 0..depth / STEPS_PER_LINE {
                for step in 0..STEPS_PER_LINE {
                    step!(step % 2 == 1);
                }
                between();
            }
        }
        for step in 0..depth % STEPS_PER_LINE {
            step!(step % 2 == 1);
        }
    }
}

/// The tiles that a job is compiled for. Each costs build time on every back end.
#[derive(Clone, Copy)]
pub(crate) enum Heights {
    /// Whichever covers the rows best.
    Any,
    /// 6, 4 and 1, which suit chunks and head sizes.
    Usual,
    /// The job has one row.
    One,
}

/// Work that is done one tile at a time.
pub(crate) trait TileJob {
    const HEIGHTS: Heights = Heights::Usual;

    /// Handles `R` rows from `row` and `N` vectors from `col`. Only the last vector may reach past
    /// the last column.
    fn tile<S: Simd, const R: usize, const N: usize>(&mut self, s: S, row: usize, col: usize);
}

/// Whether `J` has tiles of this height.
const fn has_height<S: Simd, J: TileJob>(height: usize) -> bool {
    height <= S::TILE_ROWS
        && match J::HEIGHTS {
            Heights::Any if S::HAS_BLOCKS => height.is_multiple_of(2),
            Heights::Any if S::FUSED => true,
            Heights::Any | Heights::Usual => height == 4 || height == 6,
            Heights::One => false,
        }
}

/// Covers `rows` × `cols` with tiles, down one strip of columns after another.
#[inline(always)]
pub(crate) fn for_each_tile<S: Simd, J: TileJob>(s: S, rows: usize, cols: usize, job: &mut J) {
    let mut col = 0;
    if const { !matches!(J::HEIGHTS, Heights::Usual) } {
        // A lone row needs a wider tile to hide the latency of the multiply-add.
        while rows == 1 && col + 7 * S::LANES < cols {
            tiles::<S, 1, 8>(s, 0, rows, col, job);
            col += 8 * S::LANES;
        }
    }
    let runs = runs::<S, J>(rows);
    while col < cols {
        col += match (cols - col).div_ceil(S::LANES) {
            4.. if const { S::TILE_VECTORS >= 4 } => strip::<S, J, 4>(s, runs, col, job),
            2.. if const { S::LANES > 1 } => strip::<S, J, 2>(s, runs, col, job),
            _ => strip::<S, J, 1>(s, runs, col, job),
        };
    }
}

/// The height and number of the tiles that cover `rows`, from the top down.
#[inline(always)]
fn runs<S: Simd, J: TileJob>(rows: usize) -> [(usize, usize); 3] {
    // Heights are kept close: a short last tile would wait on its few sums.
    if const { has_height::<S, J>(3) } && rows > 0 {
        let count = rows.div_ceil(S::TILE_ROWS);
        let height = rows.div_ceil(count);
        let tall = rows - count * (height - 1);
        [(height, tall), (height - 1, count - tall), (1, 0)]
    } else if const { has_height::<S, J>(6) } && rows >= 4 {
        let count = (rows / 2).div_ceil(3);
        let tall = rows / 2 - 2 * count;
        [(6, tall), (4, count - tall), (1, rows % 2)]
    } else if const { has_height::<S, J>(2) } {
        [(4, rows / 4), (2, rows % 4 / 2), (1, rows % 2)]
    } else if const { has_height::<S, J>(4) } {
        [(4, rows / 4), (1, rows % 4), (1, 0)]
    } else {
        [(1, rows), (1, 0), (1, 0)]
    }
}

/// Covers one strip, and returns its width.
#[inline(always)]
fn strip<S: Simd, J: TileJob, const N: usize>(s: S, runs: [(usize, usize); 3], col: usize, job: &mut J) -> usize {
    let mut first = 0;
    for (height, count) in runs {
        match height {
            _ if count == 0 => {}
            6 if const { has_height::<S, J>(6) } => tiles::<S, 6, N>(s, first, count, col, job),
            5 if const { has_height::<S, J>(5) } => tiles::<S, 5, N>(s, first, count, col, job),
            4 if const { has_height::<S, J>(4) } => tiles::<S, 4, N>(s, first, count, col, job),
            3 if const { has_height::<S, J>(3) } => tiles::<S, 3, N>(s, first, count, col, job),
            2 if const { has_height::<S, J>(2) } => tiles::<S, 2, N>(s, first, count, col, job),
            _ => tiles::<S, 1, N>(s, first, count, col, job),
        }
        first += height * count;
    }
    N * S::LANES
}

/// Runs `count` tiles down from the row `first`. As part of a larger function, their sums would spill.
#[inline(never)]
fn tiles<S: Simd, const R: usize, const N: usize>(
    s: S,
    first: usize,
    count: usize,
    col: usize,
    job: &mut impl TileJob,
) {
    vectorize!(s, {
        for i in 0..count {
            job.tile::<S, R, N>(s, first + i * R, col);
        }
    });
}

/// About how many tiles cover `rows` × `cols`.
#[inline(always)]
pub(crate) fn tile_count<S: Simd>(rows: usize, cols: usize) -> usize {
    rows.div_ceil(S::TILE_ROWS) * cols.div_ceil(S::TILE_VECTORS * S::LANES)
}

/// The first `N` vectors of `from`, of which the last may be short.
#[inline(always)]
pub(crate) fn load_row<S: Simd, const N: usize>(s: S, from: &[f32]) -> [S::V; N] {
    let (whole, last) = from.split_at((N - 1) * S::LANES);
    let mut vectors = [s.load_up_to(last); N];
    for (n, vector) in vectors[..N - 1].iter_mut().enumerate() {
        *vector = s.load(&whole[n * S::LANES..]);
    }
    vectors
}

/// Overwrites the first `N` vectors of `to`, of which the last may be short.
#[inline(always)]
pub(crate) fn store_row<S: Simd, const N: usize>(s: S, to: &mut [f32], vectors: [S::V; N]) {
    let (whole, last) = to.split_at_mut((N - 1) * S::LANES);
    for (n, &vector) in vectors[..N - 1].iter().enumerate() {
        s.store(&mut whole[n * S::LANES..], vector);
    }
    s.store_up_to(last, vectors[N - 1]);
}
