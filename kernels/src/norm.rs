//! RMSNorm and LayerNorm.

use crate::{
    Kernels, MatMut, MatRef,
    backend::dispatch,
    simd::{Simd, for_each_vector},
};

/// A norm over the last axis: `(x − mean) / √(mean square + eps) · gain + bias`.
#[derive(Clone, Copy, Debug)]
pub struct NormParams<'a> {
    /// Whether the mean is subtracted: true for LayerNorm, false for RMSNorm.
    pub center: bool,
    /// One factor per column.
    pub gain: &'a [f32],
    /// One term per column.
    pub bias: Option<&'a [f32]>,
    /// Added under the root.
    pub eps: f32,
}

impl Kernels {
    /// Normalises each row of `x` into `out`, or `out` in place if there is no `x`.
    pub fn norm(self, params: NormParams<'_>, x: Option<MatRef<'_>>, mut out: MatMut<'_>) {
        let cols = out.cols();
        assert!(cols > 0 && params.gain.len() == cols && params.bias.is_none_or(|bias| bias.len() == cols));
        assert!(x.is_none_or(|x| x.rows() == out.rows() && x.cols() == cols));
        dispatch!(self, |s| {
            for row in 0..out.rows() {
                match x {
                    Some(x) => norm_row(s, params, Some(x.row(row)), out.row(row)),
                    None => norm_row(s, params, None, out.row(row)),
                }
            }
        });
    }
}

/// The map `x·scale − pivot − mean`.
///
/// The pivot is the row's first value. Subtracting it first is exact under a large common offset,
/// whose digits would otherwise crowd the mean's out.
#[derive(Clone, Copy)]
struct Centering {
    scale: f32,
    pivot: f32,
    mean: f32,
}

impl Centering {
    #[inline(always)]
    fn apply<S: Simd>(self, s: S, x: S::V) -> S::V {
        s.sub(s.mul_add(x, s.splat(self.scale), s.splat(-self.pivot)), s.splat(self.mean))
    }

    /// The mean of the mapped row, or of its squares.
    #[inline(always)]
    fn average<S: Simd, const SQUARE: bool>(self, s: S, row: &[f32]) -> f32 {
        // Four sums hide the latency of the addition.
        let mut sums = [s.zero(); 4];
        let groups = row.chunks_exact(sums.len() * S::LANES);
        for rest in groups.remainder().chunks(S::LANES) {
            let mapped = self.apply(s, s.load_up_to(rest));
            let term = s.select_lt(s.lane_numbers(), s.splat(rest.len() as f32), mapped, s.zero());
            sums[0] = if SQUARE { s.mul_add(term, term, sums[0]) } else { s.add(term, sums[0]) };
        }
        for group in groups {
            for (i, sum) in sums.iter_mut().enumerate() {
                let term = self.apply(s, s.load(&group[i * S::LANES..]));
                *sum = if SQUARE { s.mul_add(term, term, *sum) } else { s.add(term, *sum) };
            }
        }
        s.sum(s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3]))) / row.len() as f32
    }
}

/// The centering of `row · scale`, and the value under its root.
#[inline(always)]
fn moments<S: Simd>(s: S, params: NormParams<'_>, row: &[f32], scale: f32) -> (Centering, f32) {
    let mut centering = Centering { scale, pivot: 0.0, mean: 0.0 };
    if params.center {
        centering.pivot = row[0] * scale;
        centering.mean = centering.average::<S, false>(s, row);
    }
    (centering, centering.average::<S, true>(s, row) + params.eps * scale * scale)
}

#[inline(always)]
fn norm_row<S: Simd>(s: S, params: NormParams<'_>, x: Option<&[f32]>, out: &mut [f32]) {
    // 2⁸⁰: brings the squares of any normal f32 back into range.
    const RESCALE: f32 = (1u128 << 80) as f32;

    let row = x.unwrap_or(out);
    let (mut centering, mut spread) = moments(s, params, row, 1.0);
    if !(1e-30..f32::INFINITY).contains(&spread) {
        // A constant row has no spread at any scale, and scaling it up could overflow.
        let tiny = spread < 1.0 && row[0].abs() < 1.0;
        (centering, spread) = moments(s, params, row, if tiny { RESCALE } else { 1.0 / RESCALE });
    }
    let factor = s.splat(if spread == 0.0 { 0.0 } else { 1.0 / spread.sqrt() });

    // Slices of one known length leave no bounds checks in the loop.
    let cols = out.len();
    let (x, gain, bias) = (x.map(|x| &x[..cols]), &params.gain[..cols], params.bias.map(|bias| &bias[..cols]));
    for_each_vector!(S, cols, |at, load, store| {
        let unit = s.mul(centering.apply(s, load(s, &x.unwrap_or(out)[at..])), factor);
        let bias = match bias {
            Some(bias) => load(s, &bias[at..]),
            None => s.zero(),
        };
        store(s, &mut out[at..], s.mul_add(unit, load(s, &gain[at..]), bias));
    });
}
