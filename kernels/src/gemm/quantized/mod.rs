//! Products with quantised weights.
//!
//! A *piece* of the weights, two vectors wide, is decoded onto the stack, where the tiles of many rows
//! use it. So decoders are compiled for each type, and tiles only for each layout. A few rows would
//! not repay that, and multiply each group as it is decoded instead.

mod block;
mod few_rows;
mod fold;
mod format;
mod job;
mod layout;
mod low_bit;
mod recode;
mod sums;
mod tiles;
mod unit;

use std::{mem::MaybeUninit, ops::Range};

use block::{Block, Format, for_each_group};
use job::{Ahead, PieceJob, Totals};
use layout::{Layout, MAX_LEN, WIDTH, group_len, has_magnitudes};
pub(super) use recode::{MAX_BLOCK_BYTES, recode};

use super::{
    Epilogue, Packed, Rounded,
    input_runs::{GROUP, STEPS},
};
use crate::{
    MatMut, MatRef, PANEL,
    matrix_unit::{self, Unit},
    simd::{Dot, Scalar, Simd, Vector, with_dot},
    tile::Panels,
};

/// The most groups in a piece, which should take up about two thirds of the nearest cache.
const PIECE_GROUPS: usize = 64;

/// The most rows that use a piece: their inputs stay in the second-level cache for the next one.
const fn max_rows<D: Dot>() -> usize {
    if D::S::LANES == PANEL { 258 } else { 172 }
}

/// `[group][WIDTH][group_len]`, with room for the longest layout.
type Piece<D> = [MaybeUninit<Vector<D>>; PIECE_GROUPS * MAX_LEN];

/// The stored blocks of a piece, for each vector across it, and that vector's number.
type Source<'a> = [(&'a [u8], usize); WIDTH];

type Decode<D> = for<'a> fn(D, Source<'_>, f32, &mut Ahead, &'a mut Piece<D>) -> &'a mut [Vector<D>];
type Widen<D> = fn(D, &[Vector<D>], usize, &mut [MaybeUninit<Vector<D>>]);
type FewRows<D> = fn(D, MatRef<'_, u32>, Panels<'_, u32>, f32, Totals<'_>);

/// The code for one type of weights. The loops around it are the same for all.
struct Routines<D: Dot> {
    /// The most inputs down a piece.
    max_depth: usize,
    fits_bytes: bool,
    decode: Decode<D>,
    tiles: fn(D, &mut PieceJob<'_, D>, Option<&mut matrix_unit::Configured>),
    widen: Widen<D>,
    /// For one row, and for up to [`few_rows::MAX_ROWS`].
    few_rows: Option<[FewRows<D>; 2]>,
    unpack_row: fn(&[u8], usize, f32, &mut [f32]),
}

impl<D: Dot> Routines<D> {
    fn new<F: Format>() -> Self {
        const { assert!(F::Layout::IS_LONG == F::STORAGE.has_integer_scales()) };
        Self {
            fits_bytes: F::FITS_BYTES,
            max_depth: GROUP * PIECE_GROUPS
                / WIDTH
                / D::S::LANES.div_ceil(8)
                / (1 + usize::from(has_magnitudes::<D, F::Layout>())),
            decode: decode::<D, F>,
            tiles: tiles::run::<D, F::Layout>,
            widen: widen::<D, F::Layout>,
            few_rows: if const { D::TUNED } {
                Some([few_rows::project::<D, F, 1>, few_rows::project::<D, F, { few_rows::MAX_ROWS }>])
            } else {
                None
            },
            unpack_row: unpack_lane::<F>,
        }
    }
}

/// Projects rows that are rounded to bytes, all but for the activation.
pub(super) fn project<D: Dot>(
    d: D,
    unit: Option<Unit>,
    x: Rounded<'_>,
    weights: &Packed,
    first_output: usize,
    epilogue: Epilogue<'_>,
    out: MatMut<'_>,
) {
    let (routines, inputs, cols) = (Routines::<D>::for_storage(weights.storage()), weights.inputs(), out.cols());
    let bias = epilogue.bias.map(|bias| &bias[first_output..][..cols]);
    let mut totals = Totals { bias, accumulate: epilogue.accumulate, out };
    let Rounded { rounding, words: x, .. } = x;
    if let (1..=few_rows::MAX_ROWS, Some([one, several])) = (x.rows(), routines.few_rows) {
        let project = if x.rows() == 1 { one } else { several };
        return project(d, x, weights.panels(first_output, &(0..inputs)), weights.factor, totals);
    }

    let unit = unit.filter(|_| x.rows() >= matrix_unit::ROWS);
    let mut unit = unit.map(|unit| unit.configure(matrix_unit::ROWS, rounding.granule() / size_of::<u32>()));
    let mut piece: Piece<D> = [MaybeUninit::uninit(); _];
    let (width, height) = (WIDTH * D::S::LANES, if unit.is_some() { matrix_unit::ROWS } else { D::TILE_ROWS });
    let depth_step = even_step(inputs, routines.max_depth, weights.storage().block_len());
    for rows in steps(x.rows(), even_step(x.rows(), max_rows::<D>(), height)) {
        for depth in steps(inputs, depth_step) {
            let x = x.slice_rows(rows.clone()).slice_cols(rounding.words(depth.start)..rounding.words(depth.end));
            for columns in steps(cols, width) {
                let output = first_output + columns.start;
                // After the last piece of all, the caller is likely to ask for the columns that follow.
                let (next_output, next_input) = match (columns.end < cols, depth.end < inputs) {
                    (true, _) => (output + width.max(PANEL), depth.start),
                    (false, true) => (first_output, depth.end),
                    (false, false) => (output + width.max(PANEL), 0),
                };
                let mut ahead = Ahead::new(weights, next_output, next_input, rows.len().div_ceil(height));
                let piece =
                    (routines.decode)(d, source::<D>(weights, output, &depth), weights.factor, &mut ahead, &mut piece);
                let totals = totals.part(rows.clone(), columns, depth.start == 0);
                (routines.tiles)(
                    d,
                    &mut PieceJob { x, piece, fits_bytes: routines.fits_bytes, totals, ahead },
                    unit.as_mut(),
                );
            }
        }
    }
}

/// Fills `out`, which is `[panel][depth][PANEL]`, with the exact values of the panels from `first_output`.
pub(super) fn widen_panels<D: Dot>(
    d: D,
    weights: &Packed,
    first_output: usize,
    depth: Range<usize>,
    out: &mut [MaybeUninit<Vector<D>>],
) {
    let (routines, mut piece) = (Routines::<D>::for_storage(weights.storage()), [MaybeUninit::uninit(); _]);
    let (width, panel_len) = (WIDTH * D::S::LANES, depth.len() * PANEL / D::S::LANES);
    for col in (0..out.len() / panel_len * PANEL).step_by(width) {
        let mut ahead = Ahead::new(weights, first_output + col, depth.end, 0);
        let piece = (routines.decode)(
            d,
            source::<D>(weights, first_output + col, &depth),
            weights.factor,
            &mut ahead,
            &mut piece,
        );
        for n in 0..WIDTH {
            let col = col + n * D::S::LANES;
            if let Some(panel) = out.chunks_exact_mut(panel_len).nth(col / PANEL) {
                (routines.widen)(d, piece, n, &mut panel[col % PANEL / D::S::LANES..]);
            }
        }
    }
}

/// Fills `row` with the exact values of one lane of a panel.
pub(super) fn unpack_row(weights: &Packed, panel: &[u8], lane: usize, row: &mut [f32]) {
    (Routines::<Scalar>::for_storage(weights.storage()).unpack_row)(panel, lane, weights.factor, row);
}

fn unpack_lane<F: Format>(panel: &[u8], lane: usize, factor: f32, row: &mut [f32]) {
    for (i, values) in row.chunks_exact_mut(GROUP).enumerate() {
        let group = Block::new::<F>(Scalar, &panel[i / F::GROUPS * F::BYTES..], lane, factor).group::<F>(i % F::GROUPS);
        for (step, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
            *values = layout::values::<_, F::Layout>(Scalar, &group, step);
        }
    }
}

/// `0..len` in ranges of `step`.
fn steps(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(step).map(move |start| start..len.min(start + step))
}

/// The multiple of `unit` that divides `len` most evenly into the fewest steps of at most `max`.
fn even_step(len: usize, max: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(max).max(1)).max(1).next_multiple_of(unit)
}

/// The piece at `output`. Where it reaches past the last panel, it repeats that one.
fn source<'a, D: Dot>(weights: &'a Packed, output: usize, depth: &Range<usize>) -> Source<'a> {
    let [start, end] = [depth.start, depth.end].map(|input| weights.shape.panel_len(input));
    std::array::from_fn(|n| {
        let output = output + n * D::S::LANES;
        let panel = weights.panels::<u32>(output.min(weights.outputs() - 1), &(0..weights.inputs()));
        (bytemuck::cast_slice(&panel.data[start..end]), output / D::S::LANES)
    })
}

#[inline(never)]
fn decode<'a, D: Dot, F: Format>(
    d: D,
    source: Source<'_>,
    factor: f32,
    ahead: &mut Ahead,
    piece: &'a mut Piece<D>,
) -> &'a mut [Vector<D>] {
    let block_len = const { F::GROUPS * WIDTH * group_len::<D, F::Layout>() };
    let piece = &mut piece[..source[0].0.len() / F::BYTES * block_len];
    with_dot!(d, {
        let (len, mut next, source) = (const { group_len::<D, F::Layout>() }, *ahead, source);
        for (i, out) in piece.chunks_exact_mut(F::GROUPS * WIDTH * len).enumerate() {
            for (n, (bytes, vector)) in source.iter().enumerate() {
                let block = Block::new::<F>(d, &bytes[i * F::BYTES..], *vector, factor);
                let out = &mut out[n * len..][..((F::GROUPS - 1) * WIDTH + 1) * len];
                for_each_group!(group => {
                    // Once for each group down the piece.
                    if (if F::GROUPS >= WIDTH { group } else { n }) % WIDTH == 0 {
                        next.fetch(d, 1);
                    }
                    F::decode(block, group, #[inline(always)] |at, vector| _ = out[group * WIDTH * len + at].write(vector));
                });
            }
        }
        *ahead = next;
    });
    // SAFETY: the loops have written each vector of each group.
    unsafe { piece.assume_init_mut() }
}

/// Writes the values of vector `n` of a piece, one input to each line of a panel.
#[inline(never)]
fn widen<D: Dot, L: Layout>(d: D, piece: &[Vector<D>], n: usize, panel: &mut [MaybeUninit<Vector<D>>]) {
    with_dot!(d, {
        let (line, len) = (PANEL / D::S::LANES, const { group_len::<D, L>() });
        for (i, groups) in piece.chunks_exact(WIDTH * len).enumerate() {
            let (group, lines) = (&groups[n * len..][..len], &mut panel[i * GROUP * line..][..=(GROUP - 1) * line]);
            for step in 0..STEPS {
                for (input, value) in layout::values::<D, L>(d, group, step).into_iter().enumerate() {
                    lines[(4 * step + input) * line].write(value);
                }
            }
        }
    });
}
