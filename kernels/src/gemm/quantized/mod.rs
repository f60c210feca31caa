//! Products with quantised weights.
//!
//! A *piece* of the weights, two vectors wide, is decoded onto the stack, where the tiles of many rows
//! use it. So decoders are compiled for each type, and tiles only for each layout. A lone row would
//! use a piece only once, and multiplies each group as it is decoded instead.

mod block;
mod format;
mod layout;
mod low_bit;
mod recode;
mod row;
mod tiles;

use std::{mem::MaybeUninit, ops::Range};

use block::{Block, Format, for_each_group};
use layout::{Layout, MAX_LEN, STEPS, group_len, has_magnitudes};
pub(super) use recode::{MAX_BLOCK_BYTES, recode};
use tiles::{Ahead, Tiles, Totals};

use super::{
    Epilogue, Packed,
    round::{GROUP, RoundedGroup, Rounding},
};
use crate::{
    MatMut, MatRef, PANEL,
    simd::{Dot, Scalar, Simd, Vector, with_dot},
    tile::Panels,
};

/// Vectors across a piece.
const WIDTH: usize = 2;

/// The most groups down a piece, which should take up about two thirds of the nearest cache.
const MAX_GROUPS: usize = 32;

/// The most tiles that use a piece: their inputs stay in the second-level cache for the next one.
const MAX_TILES: usize = 43;

/// `[group][WIDTH][group_len]`, with room for the longest layout.
type Piece<D> = [MaybeUninit<Vector<D>>; MAX_GROUPS * WIDTH * MAX_LEN];

/// The stored blocks of a piece, for each vector across it, and that vector's number.
type Source<'a> = [(&'a [u8], usize); WIDTH];

type Decode<D> = for<'a> fn(D, Source<'_>, f32, &mut Ahead, &'a mut Piece<D>) -> &'a [Vector<D>];
type Widen<D> = fn(D, &[Vector<D>], usize, &mut [MaybeUninit<Vector<D>>]);
type LoneRow<D> = fn(D, &[RoundedGroup], Panels<'_, u32>, f32, Totals<'_>);

/// The code for one type of weights. The loops around it are the same for all.
struct Routines<D: Dot> {
    /// The most inputs down a piece.
    max_depth: usize,
    decode: Decode<D>,
    tiles: fn(D, &mut Tiles<'_, D>),
    widen: Widen<D>,
    lone_row: Option<LoneRow<D>>,
    unpack_row: fn(&[u8], usize, f32, &mut [f32]),
}

impl<D: Dot> Routines<D> {
    fn new<F: Format>() -> Self {
        Self {
            max_depth: GROUP * MAX_GROUPS
                / D::S::LANES.div_ceil(8)
                / (1 + usize::from(has_magnitudes::<D, F::Layout>())),
            decode: decode::<D, F>,
            tiles: tiles::run::<D, F::Layout>,
            widen: widen::<D, F::Layout>,
            lone_row: if const { D::TUNED } { Some(row::lone_row::<D, F>) } else { None },
            unpack_row: unpack_lane::<F>,
        }
    }
}

/// Projects rows that are rounded to [`Rounding::Int8`], all but for the activation.
pub(super) fn project<D: Dot>(
    d: D,
    x: MatRef<'_, u32>,
    weights: &Packed,
    first_output: usize,
    epilogue: Epilogue<'_>,
    out: MatMut<'_>,
) {
    let (routines, inputs, cols) = (Routines::<D>::for_storage(weights.storage()), weights.inputs(), out.cols());
    let bias = epilogue.bias.map(|bias| &bias[first_output..][..cols]);
    let mut totals = Totals { bias, accumulate: epilogue.accumulate, out };
    if let (1, Some(lone_row)) = (x.rows(), routines.lone_row) {
        return lone_row(
            d,
            bytemuck::cast_slice(x.row(0)),
            weights.panels(first_output, &(0..inputs)),
            weights.factor,
            totals,
        );
    }

    let mut piece: Piece<D> = [MaybeUninit::uninit(); _];
    let (width, height) = (WIDTH * D::S::LANES, tiles::height::<D>());
    let depth_step = even_step(inputs, routines.max_depth, weights.storage().block_len());
    for rows in steps(x.rows(), even_step(x.rows(), MAX_TILES * height, height)) {
        for depth in steps(inputs, depth_step) {
            let words = Rounding::Int8.row_len(depth.start)..Rounding::Int8.row_len(depth.end);
            let x = x.slice_rows(rows.clone()).slice_cols(words);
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
                (routines.tiles)(d, &mut Tiles { x, piece, totals, ahead });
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
) -> &'a [Vector<D>] {
    let piece = &mut piece[..source[0].0.len() / F::BYTES * F::GROUPS * WIDTH * const { group_len::<D, F::Layout>() }];
    with_dot!(d, {
        let (len, mut next, source) = (const { group_len::<D, F::Layout>() }, *ahead, source);
        for (i, out) in piece.chunks_exact_mut(F::GROUPS * WIDTH * len).enumerate() {
            for (n, (bytes, vector)) in source.iter().enumerate() {
                let block = Block::new::<F>(d, &bytes[i * F::BYTES..], *vector, factor);
                let out = &mut out[n * len..][..(F::GROUPS * WIDTH - 1) * len];
                for_each_group!(group => {
                    // Once for each group of the piece.
                    if (if F::GROUPS > 1 { group } else { n }) % WIDTH == 0 {
                        next.fetch(d);
                    }
                    F::decode(block, group, #[inline(always)] |at, vector| _ = out[group * WIDTH * len + at].write(vector));
                });
            }
        }
        *ahead = next;
    });
    // SAFETY: the loops have written each vector of each group.
    unsafe { piece.assume_init_ref() }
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
