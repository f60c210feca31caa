//! Exact products with f16 and quantised weights, which become `f32` on the stack for the float tiles.

use std::{mem::MaybeUninit, ops::Range};

use super::{Epilogue, Packed, Projection, packed::WIDENED_DEPTH, quantized};
use crate::{
    Kernels, MatMut, MatRef, PANEL, Storage,
    simd::{Dot, Simd, Vector, with_dot},
    tile::{Panels, Product},
};

/// The most outputs that are widened at once: the width of the widest tile.
const MAX_WIDTH: usize = 4 * PANEL;

/// Bytes of f16 weights for one input of a panel.
const HALF_LINE: usize = 2 * PANEL;

#[repr(align(64))]
struct Strip([MaybeUninit<f32>; WIDENED_DEPTH * MAX_WIDTH]);

/// [`Kernels::project`], all but for the activation. `d` is the dot product of `kernels`.
pub(super) fn project<D: Dot>(
    (kernels, d): (Kernels, D),
    x: MatRef<'_>,
    weights: &Packed,
    first_output: usize,
    epilogue: Epilogue<'_>,
    mut out: MatMut<'_>,
) {
    let mut strip = Strip([MaybeUninit::uninit(); _]);
    let (inputs, cols, is_f16) = (weights.inputs(), out.cols(), weights.storage() == Storage::F16);
    // The narrowest strip that fills the tiles, so that it stays in the nearest cache if it can.
    let width = if x.rows() == 1 || kernels.backend() == crate::Backend::Avx512 { MAX_WIDTH } else { PANEL };
    for start in (0..inputs).step_by(WIDENED_DEPTH) {
        let depth = start..inputs.min(start + WIDENED_DEPTH);
        let (left, accumulate) = (x.slice_cols(depth.clone()), epilogue.accumulate || start > 0);
        for col in (0..cols).step_by(width) {
            let (output, width) = (first_output + col, width.min(cols - col));
            let bias = epilogue.bias.filter(|_| start == 0).map(|bias| &bias[output..][..width]);
            let out = out.reborrow().split_cols(col).1.split_cols(width).0;
            if const { D::TUNED } && is_f16 && x.rows() == 1 && width == MAX_WIDTH {
                lone_f16_row(d, left.row(0), weights.panels(output, &depth), bias, accumulate, out);
            } else {
                let right = widen(d, weights, output..output + width, depth.clone(), &mut strip);
                Projection::<false> { product: Product { left, right }, bias, accumulate, out }.run(kernels);
            }
        }
    }
}

fn widen<'a, D: Dot>(
    d: D,
    weights: &Packed,
    outputs: Range<usize>,
    depth: Range<usize>,
    strip: &'a mut Strip,
) -> Panels<'a> {
    let stride = depth.len() * PANEL;
    let floats = &mut strip.0[..outputs.len().div_ceil(PANEL) * stride];
    // SAFETY: the strip is aligned for any vector, and the slice covers the same bytes.
    let vectors = unsafe { std::slice::from_raw_parts_mut(floats.as_mut_ptr().cast(), floats.len() / D::S::LANES) };
    if weights.storage() == Storage::F16 {
        widen_f16(d, weights.panels(outputs.start, &depth), depth.len(), vectors);
    } else {
        quantized::widen_panels(d, weights, outputs.start, depth, vectors);
    }
    // SAFETY: both functions write all of `vectors`.
    Panels { data: unsafe { floats.assume_init_ref() }, stride }
}

#[inline(never)]
fn widen_f16<D: Dot>(d: D, panels: Panels<'_>, depth: usize, out: &mut [MaybeUninit<Vector<D>>]) {
    with_dot!(d, {
        let line = PANEL / D::S::LANES;
        let next_strip = out.len() / line * HALF_LINE;
        for (i, out) in out.chunks_exact_mut(depth * line).enumerate() {
            let panel: &[u8] = &bytemuck::cast_slice(&panels.data[i * panels.stride..])[..depth * HALF_LINE];
            for (halves, out) in panel.chunks_exact(HALF_LINE).zip(out.chunks_exact_mut(line)) {
                d.simd().prefetch(halves.as_ptr().wrapping_add(next_strip).cast());
                for (n, slot) in out.iter_mut().enumerate() {
                    slot.write(d.load_f16(&halves[2 * n * D::S::LANES..]));
                }
            }
        }
    });
}

/// The same sums as the tiles give for [`MAX_WIDTH`] outputs, without the trip through the stack.
#[inline(never)]
fn lone_f16_row<D: Dot>(
    d: D,
    x: &[f32],
    panels: Panels<'_>,
    bias: Option<&[f32]>,
    accumulate: bool,
    mut out: MatMut<'_>,
) {
    with_dot!(d, {
        let (s, line) = (d.simd(), PANEL / D::S::LANES);
        let columns: [&[[u8; HALF_LINE]]; MAX_WIDTH / PANEL] = std::array::from_fn(|i| {
            &bytemuck::cast_slice::<_, u8>(&panels.data[i * panels.stride..]).as_chunks().0[..x.len()]
        });
        let (mut sums, mut ahead) = ([[s.zero(); 4]; MAX_WIDTH / PANEL], panels.data.as_ptr());
        ahead = ahead.wrapping_add(columns.len() * panels.stride);
        for (input, &value) in x.iter().enumerate() {
            for (sums, column) in sums.iter_mut().zip(columns) {
                for (n, sum) in sums.iter_mut().take(line).enumerate() {
                    *sum = s.mul_add(s.splat(value), d.load_f16(&column[input][2 * n * D::S::LANES..]), *sum);
                }
            }
            for _ in 0..columns.len() / 2 {
                s.prefetch(ahead);
                ahead = ahead.wrapping_add(PANEL);
            }
        }
        for (i, out) in out.row(0).chunks_exact_mut(D::S::LANES).enumerate() {
            let mut sum = sums[i / line][i % line];
            if let Some(bias) = bias {
                sum = s.add(sum, s.load(&bias[i * D::S::LANES..]));
            }
            s.store(out, if accumulate { s.add(sum, s.load(out)) } else { sum });
        }
    });
}
