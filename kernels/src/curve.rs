//! The curves that gates are made of.

use crate::{
    Kernels, MatMut,
    activation::{exp_nonpositive, polynomial},
    backend::dispatch,
    simd::{Simd, for_each_vector},
};

/// A function of one value. Each keeps a NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Curve {
    /// `1 / (1 + exp(−x))`.
    Sigmoid,
    /// `−ln(1 + exp(−x))`.
    LogSigmoid,
    /// `ln(1 + exp(x))`.
    Softplus,
    /// `max(x, 0)²`.
    SquaredRelu,
    /// The tanh approximation of GELU.
    TanhGelu,
    /// The hyperbolic tangent.
    Tanh,
}

impl Curve {
    #[inline(always)]
    fn apply<S: Simd>(self, s: S, x: S::V) -> S::V {
        // 2·√(2/π), since (1 + tanh u) / 2 is the sigmoid of 2u.
        const SLOPE: f32 = 1.595_769_2;

        let zero = s.zero();
        let positive = s.select_lt(x, zero, zero, x);
        match self {
            Self::Sigmoid => sigmoid(s, x),
            Self::LogSigmoid => s.sub(s.select_lt(x, zero, x, zero), softplus_of_minus_abs(s, x)),
            Self::Softplus => s.add(positive, softplus_of_minus_abs(s, x)),
            Self::SquaredRelu => s.mul(positive, positive),
            Self::Tanh => tanh(s, x),
            Self::TanhGelu => s.mul(x, sigmoid(s, s.mul(x, polynomial(s, s.mul(x, x), [0.044_715 * SLOPE, SLOPE])))),
        }
    }
}

#[inline(always)]
fn sigmoid<S: Simd>(s: S, x: S::V) -> S::V {
    let (e, one) = (exp_nonpositive(s, s.sub(s.zero(), s.abs(x))), s.splat(1.0));
    s.div(s.select_lt(x, s.zero(), e, one), s.add(one, e))
}

#[inline(always)]
fn tanh<S: Simd>(s: S, x: S::V) -> S::V {
    // The series of tanh(x) / x in x². Near zero, the other form would cancel its digits.
    const SERIES: [f32; 6] = [-1382.0 / 155_925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];

    let near_zero = s.mul(x, polynomial(s, s.mul(x, x), SERIES));
    let far = s.mul_add(sigmoid(s, s.add(x, x)), s.splat(2.0), s.splat(-1.0));
    s.select_lt(s.abs(x), s.splat(0.35), near_zero, far)
}

/// `ln(1 + e)` with `e = exp(−|x|)`. As `2·atanh(e / (2 + e))`, it keeps the digits of a tiny `e`.
#[inline(always)]
fn softplus_of_minus_abs<S: Simd>(s: S, x: S::V) -> S::V {
    // The series of 2·atanh(z) / z in z². For z ≤ 1/3, what it leaves out is below 2e-8.
    const SERIES: [f32; 7] = [2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0];

    let e = exp_nonpositive(s, s.sub(s.zero(), s.abs(x)));
    let z = s.div(e, s.add(e, s.splat(2.0)));
    s.mul(z, polynomial(s, s.mul(z, z), SERIES))
}

impl Kernels {
    /// `x = max(curve(x) · factors, floor)`, with one factor per column.
    pub fn gate(self, curve: Curve, factors: &[f32], floor: f32, x: MatMut<'_>) {
        assert_eq!(factors.len(), x.cols());
        // A constant in each arm takes the match out of the loop.
        dispatch!(self, |s| match curve {
            Curve::Sigmoid => gate_rows(s, Curve::Sigmoid, factors, floor, x),
            Curve::LogSigmoid => gate_rows(s, Curve::LogSigmoid, factors, floor, x),
            Curve::Softplus => gate_rows(s, Curve::Softplus, factors, floor, x),
            Curve::SquaredRelu => gate_rows(s, Curve::SquaredRelu, factors, floor, x),
            Curve::Tanh => gate_rows(s, Curve::Tanh, factors, floor, x),
            Curve::TanhGelu => gate_rows(s, Curve::TanhGelu, factors, floor, x),
        });
    }
}

#[inline(always)]
fn gate_rows<S: Simd>(s: S, curve: Curve, factors: &[f32], floor: f32, mut x: MatMut<'_>) {
    let floor = s.splat(floor);
    for row in 0..x.rows() {
        let values = &mut x.row(row)[..factors.len()];
        for_each_vector!(S, factors.len(), |at, load, store| {
            let gate = s.mul(curve.apply(s, load(s, &values[at..])), load(s, &factors[at..]));
            store(s, &mut values[at..], s.select_lt(gate, floor, floor, gate));
        });
    }
}
