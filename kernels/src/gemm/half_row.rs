//! The product of one row with 16-bit weights, which runs as fast as memory delivers them.

use super::{Epilogue, MAX_STREAMS, MAX_VECTORS, Packed, Streams};
use crate::{
    MatMut, MatRef, PANEL, Storage,
    simd::{Dot, Simd, with_dot},
    tile::{Panels, unrolled},
};

/// How many bytes ahead each stream is fetched, at least.
const AHEAD: usize = 768;

/// Projects `x`, if it is one row and the weights have 16 bits, onto as many of the first columns as make
/// an equal run of panels for each of the [`Streams`]. Returns how many. The sums are those that the tiles would give.
pub(super) fn project<D: Dot>(
    d: D,
    x: MatRef<'_>,
    weights: &Packed,
    first_output: usize,
    epilogue: Epilogue<'_>,
    mut out: MatMut<'_>,
) -> usize {
    let lone_row = match weights.storage() {
        Storage::F16 if const { D::TUNED } && x.rows() == 1 => lone_row::<D, true>,
        Storage::Bf16 if const { D::TUNED } && x.rows() == 1 => lone_row::<D, false>,
        _ => return 0,
    };
    let done = out.cols() - out.cols() % (Streams::<D::S>::COUNT * PANEL);
    for depth in weights.shape.depth_blocks() {
        let (first, panels) = (depth.start == 0, weights.panels(first_output, &depth));
        let bias = epilogue.bias.filter(|_| first).map(|bias| &bias[first_output..]);
        lone_row(d, &x.row(0)[depth], panels, bias, epilogue.accumulate || !first, &mut out.row(0)[..done]);
    }
    done
}

#[inline(never)]
fn lone_row<D: Dot, const F16: bool>(
    d: D,
    x: &[f32],
    panels: Panels<'_, u32>,
    bias: Option<&[f32]>,
    accumulate: bool,
    out: &mut [f32],
) {
    with_dot!(d, {
        let (s, vectors, count) = (d.simd(), PANEL / D::S::LANES, Streams::<D::S>::COUNT);
        let run = out.len() / PANEL / count;
        let (pairs, rest) = x.as_chunks::<2>();
        for first in 0..run {
            let mut streams: [&[[u32; PANEL]]; MAX_STREAMS] = [&[]; _];
            for (i, stream) in streams[..count].iter_mut().enumerate() {
                *stream = &panels.data[(first + i * run) * panels.stride..].as_chunks().0[..pairs.len() + rest.len()];
            }
            let mut sums = [[s.zero(); MAX_VECTORS]; MAX_STREAMS];
            for (line, &[even, odd]) in pairs.iter().enumerate() {
                unrolled!(i < MAX_STREAMS => {
                    if i < count {
                        let line = &streams[i][line];
                        Streams::fetch(s, line.as_ptr().cast(), AHEAD);
                        add_input::<D, F16>(d, &mut sums[i], even, line, 0);
                        add_input::<D, F16>(d, &mut sums[i], odd, line, 1);
                    }
                });
            }
            if let [last] = *rest {
                unrolled!(i < MAX_STREAMS => {
                    if i < count {
                        add_input::<D, F16>(d, &mut sums[i], last, &streams[i][pairs.len()], 0);
                    }
                });
            }
            for (i, sums) in { sums }.into_iter().take(count).enumerate() {
                for (n, &sum) in sums[..vectors].iter().enumerate() {
                    let col = (first + i * run) * PANEL + n * D::S::LANES;
                    let sum = if let Some(bias) = bias { s.add(sum, s.load(&bias[col..])) } else { sum };
                    let sum = if accumulate { s.add(sum, s.load(&out[col..])) } else { sum };
                    s.store(&mut out[col..], sum);
                }
            }
        }
    });
}

/// Adds `value` times the weights of the first or second input of a line.
#[inline(always)]
fn add_input<D: Dot, const F16: bool>(
    d: D,
    sums: &mut [<D::S as Simd>::V; MAX_VECTORS],
    value: f32,
    line: &[u32; PANEL],
    input: usize,
) {
    let s = d.simd();
    for (n, sum) in sums[..PANEL / D::S::LANES].iter_mut().enumerate() {
        let weights = match (F16, input) {
            (true, _) => d.load_f16(&bytemuck::cast_slice(line)[2 * (input * PANEL + n * D::S::LANES)..]),
            (false, 0) => s.widen_low(d.load_words(&line[n * D::S::LANES..])),
            (false, _) => s.widen_high(d.load_words(&line[n * D::S::LANES..])),
        };
        *sum = s.mul_add(s.splat(value), weights, *sum);
    }
}
