//! Exact products with f16 and quantised weights, which become `f32` on the stack for the float tiles.

use std::{mem::MaybeUninit, ops::Range};

use super::{Epilogue, Packed, Projection, packed::WIDENED_DEPTH, quantized};
use crate::{
    Backend, Kernels, MatMut, MatRef, PANEL, Storage,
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
    kernels: Kernels,
    d: D,
    x: MatRef<'_>,
    weights: &Packed,
    first_output: usize,
    epilogue: Epilogue<'_>,
    mut out: MatMut<'_>,
) {
    let mut strip = Strip([MaybeUninit::uninit(); _]);
    let (inputs, cols) = (weights.inputs(), out.cols());
    // The narrowest strip that fills the tiles, so that it stays in the nearest cache if it can.
    let width = if x.rows() == 1 || kernels.backend() == Backend::Avx512 { MAX_WIDTH } else { PANEL };
    for start in (0..inputs).step_by(WIDENED_DEPTH) {
        let depth = start..inputs.min(start + WIDENED_DEPTH);
        let (left, accumulate) = (x.slice_cols(depth.clone()), epilogue.accumulate || start > 0);
        let bias = epilogue.bias.filter(|_| start == 0).map(|bias| &bias[first_output..][..cols]);
        for col in (0..cols).step_by(width) {
            let (output, width) = (first_output + col, width.min(cols - col));
            let right = widen(d, weights, output..output + width, depth.clone(), &mut strip);
            let (bias, out) = (bias.map(|bias| &bias[col..][..width]), out.reborrow().slice_cols(col..col + width));
            Projection { product: Product { left, right }, bias, accumulate, out }.run(kernels);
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
fn widen_f16<D: Dot>(d: D, panels: Panels<'_, u32>, depth: usize, out: &mut [MaybeUninit<Vector<D>>]) {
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
