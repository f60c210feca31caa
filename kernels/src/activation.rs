//! Feature maps and activations, and the exponential under them.

use crate::{
    Kernels, MatMut, MatRef,
    backend::dispatch,
    simd::{Four, Simd, for_each_vector},
};

/// The largest error of the vector exponential, in units in the last place, on any back end.
///
/// It holds for arguments from −87.3 to 0. Lower ones give 0, where the true result is about to
/// become subnormal, and no activation needs higher ones.
pub const EXP_MAX_ULP: f64 = 1.5;

/// A function of one value. Each keeps a NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activation {
    /// `x`.
    #[default]
    Identity,
    /// `max(x, 0)`.
    Relu,
    /// `x + 1` above zero, `exp(x)` otherwise.
    EluPlusOne,
    /// `x·Φ(x)` with the normal distribution's Φ, which is computed to within 3e-7.
    Gelu,
    /// `x / (1 + exp(−x))`.
    Silu,
}

impl Activation {
    /// The match costs nothing where `self` is a constant, as under [`specialize!`].
    #[inline(always)]
    pub(crate) fn apply<S: Simd>(self, s: S, x: S::V) -> S::V {
        let (zero, one) = (s.zero(), s.splat(1.0));
        match self {
            Self::Identity => x,
            Self::Relu => s.select_lt(x, zero, zero, x),
            Self::EluPlusOne => s.select_lt(zero, x, s.add(x, one), exp_nonpositive(s, x)),
            Self::Gelu => {
                let tail = normal_tail(s, s.abs(x));
                s.mul(x, s.select_lt(x, zero, tail, s.sub(one, tail)))
            }
            Self::Silu => {
                let e = exp_nonpositive(s, s.sub(zero, s.abs(x)));
                s.div(s.mul(x, s.select_lt(x, zero, e, one)), s.add(one, e))
            }
        }
    }
}

/// Compiles `$body` once per activation, with `$constant` naming it, and runs the chosen one.
macro_rules! specialize {
    ($activation:expr, |$constant:ident| $body:expr) => {
        specialize!(@ $activation, $constant, $body, Identity Relu EluPlusOne Gelu Silu)
    };
    (@ $activation:expr, $constant:ident, $body:expr, $($variant:ident)*) => {
        match $activation {$(
            $crate::Activation::$variant => {
                const $constant: $crate::Activation = $crate::Activation::$variant;
                $body
            }
        )*}
    };
}
pub(crate) use specialize;

/// Evaluates a polynomial whose coefficients run from the highest power down.
#[inline(always)]
pub(crate) fn polynomial<S: Simd, const N: usize>(s: S, x: S::V, coefficients: [f32; N]) -> S::V {
    let mut value = s.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = s.mul_add(value, x, s.splat(coefficient));
    }
    value
}

/// `exp(x)` for `x ≤ 0`; see [`EXP_MAX_ULP`].
#[inline(always)]
pub(crate) fn exp_nonpositive<S: Simd>(s: S, x: S::V) -> S::V {
    // Adding 1.5·2²³ rounds to a whole number n, and leaves n + 127 in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // ln 2 in two parts. The first is short, so its product with n is exact even without FMA.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    // A minimax fit on |r| ≤ ln 2 / 2, with a relative error of 3e-9.
    const EXP: [f32; 7] = [0.001_381_446_7, 0.008_368_781, 0.041_668_393, 0.166_665_2, 0.499_999_94, 1.0, 1.0];

    let biased = s.mul_add(x, s.splat(std::f32::consts::LOG2_E), s.splat(ROUNDER));
    let n = s.sub(biased, s.splat(ROUNDER));
    let r = s.mul_add(n, s.splat(-LN_2_LOW), s.mul_add(n, s.splat(-LN_2_HIGH), x));
    let power_of_two = s.shift_to_exponent(biased);
    s.select_lt(x, s.splat(-87.3), s.zero(), s.mul(polynomial(s, r, EXP), power_of_two))
}

/// `1 − Φ(x)` for `x ≥ 0`.
#[inline(always)]
fn normal_tail<S: Simd>(s: S, x: S::V) -> S::V {
    // A minimax fit of t·P(t)·exp(−x²/2) in t = 1/(1 + 0.275x), with an absolute error of 5e-9.
    const TAIL: [f32; 6] = [-0.114_858_33, 0.451_998_7, -0.330_993_35, 0.333_932_25, 0.042_111_5, 0.117_809_25];

    let t = s.div(s.splat(1.0), s.mul_add(x, s.splat(0.275), s.splat(1.0)));
    let density = exp_nonpositive(s, s.mul(s.mul(x, s.splat(-0.5)), x));
    s.mul(s.mul(t, polynomial(s, t, TAIL)), density)
}

impl Kernels {
    /// `x = activation(x)`.
    pub fn activate(self, activation: Activation, mut x: MatMut<'_>) {
        if activation != Activation::Identity {
            dispatch!(self, |s| specialize!(activation, |F| map_rows(s, F, x.reborrow(), None)));
        }
    }

    /// `gate = silu(gate) · up`: the middle of a SwiGLU block.
    pub fn swiglu(self, gate: MatMut<'_>, up: MatRef<'_>) {
        assert!(gate.rows() == up.rows() && gate.cols() == up.cols());
        dispatch!(self, |s| map_rows(s, Activation::Silu, gate, Some(up)));
    }

    /// `x = x · factors`, value by value.
    pub fn multiply(self, x: MatMut<'_>, factors: MatRef<'_>) {
        assert!(x.rows() == factors.rows() && x.cols() == factors.cols());
        dispatch!(self, |s| map_rows(s, Activation::Identity, x, Some(factors)));
    }
}

#[inline(always)]
fn map_rows<S: Simd>(s: S, f: Activation, mut x: MatMut<'_>, factors: Option<MatRef<'_>>) {
    for row in 0..x.rows() {
        let values = x.row(row);
        let factors = factors.map(|factors| &factors.row(row)[..values.len()]);
        let fours = if Four::<S>::PAYS { values.len() - values.len() % Four::<S>::LANES } else { 0 };
        for at in (0..fours).step_by(Four::<S>::LANES) {
            let (s, factors) = (Four(s), factors.map(|factors| &factors[at..]));
            let mapped = f.apply(s, s.load(&values[at..]));
            s.store(
                &mut values[at..],
                if let Some(factors) = factors { s.mul(mapped, s.load(factors)) } else { mapped },
            );
        }
        let (values, factors) = (&mut values[fours..], factors.map(|factors| &factors[fours..]));
        for_each_vector!(S, values.len(), |at, load, store| {
            let mut mapped = f.apply(s, load(s, &values[at..]));
            if let Some(factors) = factors {
                mapped = s.mul(mapped, load(s, &factors[at..]));
            }
            store(s, &mut values[at..], mapped);
        });
    }
}
