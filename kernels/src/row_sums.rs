//! Kernels that turn on a plain sum over a row: sums of exponentials, and division by the sum.

use crate::{
    Kernels, MatMut, PANEL,
    activation::exp_nonpositive,
    backend::dispatch,
    simd::{Four, Simd, for_each_vector},
};

/// What a row is divided by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Divisor {
    /// `Σx + eps`.
    Sum(f32),
    /// `max(Σ|x|, eps)`.
    AbsoluteSum(f32),
    /// `max(√(Σx² + eps), 1e-12)`.
    Length(f32),
}

impl Kernels {
    /// `ln Σ exp(x)`, which does not overflow. It is NaN unless the largest value is finite.
    pub fn log_sum_exp(self, x: &[f32]) -> f32 {
        assert!(!x.is_empty());
        dispatch!(self, |s| {
            let largest = largest(s, x);
            largest + sum_of(s, x, Term::ExpBelow(largest)).ln()
        })
    }

    /// The largest value that is not a NaN, or −∞ if there is none.
    pub fn largest(self, x: &[f32]) -> f32 {
        dispatch!(self, |s| largest(s, x))
    }

    /// `Σ exp(scale · (x − top))` over the values above `floor`. None is above `top`, and `scale` is positive.
    pub fn sum_exp_above(self, x: &[f32], floor: f32, top: f32, scale: f32) -> f32 {
        dispatch!(self, |s| sum_of(s, x, Term::ExpBetween { floor, top, scale }))
    }

    /// Divides each row of `x` by its own `divisor`.
    pub fn divide_rows(self, divisor: Divisor, mut x: MatMut<'_>) {
        dispatch!(self, |s| for row in 0..x.rows() {
            divide_row(s, divisor, x.row(row));
        });
    }
}

#[inline(always)]
fn divide_row<S: Simd>(s: S, divisor: Divisor, x: &mut [f32]) {
    let divisor = s.splat(match divisor {
        Divisor::Sum(eps) => sum_of(s, x, Term::Value) + eps,
        Divisor::AbsoluteSum(eps) => sum_of(s, x, Term::Magnitude).clamp(eps, f32::INFINITY),
        Divisor::Length(eps) => (sum_of(s, x, Term::Square) + eps).sqrt().clamp(1e-12, f32::INFINITY),
    });
    for_each_vector!(S, x.len(), |at, load, store| {
        let quotient = s.div(load(s, &x[at..]), divisor);
        store(s, &mut x[at..], quotient);
    });
}

#[derive(Clone, Copy)]
enum Term {
    Value,
    Magnitude,
    Square,
    ExpBelow(f32),
    ExpBetween { floor: f32, top: f32, scale: f32 },
}

impl Term {
    #[inline(always)]
    fn of<S: Simd>(self, s: S, x: S::V) -> S::V {
        match self {
            Self::Value => x,
            Self::Magnitude => s.abs(x),
            Self::Square => s.mul(x, x),
            Self::ExpBelow(largest) => exp_nonpositive(s, s.sub(x, s.splat(largest))),
            Self::ExpBetween { floor, top, scale } => {
                let weight = exp_nonpositive(s, s.mul(s.sub(x, s.splat(top)), s.splat(scale)));
                s.select_lt(s.splat(floor), x, weight, s.zero())
            }
        }
    }
}

/// The largest value that is not a NaN.
#[inline(always)]
pub(crate) fn largest<S: Simd>(s: S, x: &[f32]) -> f32 {
    // Four chains, so that no comparison waits for the one before.
    let (four, fours) = (Four(s), x.chunks_exact(Four::<S>::LANES));
    let (mut each, vectors) = (four.splat(f32::NEG_INFINITY), fours.remainder().chunks_exact(S::LANES));
    for vectors in fours {
        each = larger(four, each, four.load(vectors));
    }
    let (mut best, rest) = (larger(s, larger(s, each[0], each[1]), larger(s, each[2], each[3])), vectors.remainder());
    for vector in vectors {
        best = larger(s, best, s.load(vector));
    }
    let mut lanes = [f32::NEG_INFINITY; PANEL];
    s.store(&mut lanes, best);
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// `best`, unless `other` is larger.
#[inline(always)]
fn larger<S: Simd>(s: S, best: S::V, other: S::V) -> S::V {
    s.select_lt(best, other, other, best)
}

#[inline(always)]
fn sum_of<S: Simd>(s: S, x: &[f32], term: Term) -> f32 {
    let (mut sum, vectors) = (s.zero(), x.chunks_exact(S::LANES));
    let rest = vectors.remainder();
    for vector in vectors {
        sum = s.add(sum, term.of(s, s.load(vector)));
    }
    if !rest.is_empty() {
        sum = s.add(
            sum,
            s.select_lt(s.lane_numbers(), s.splat(rest.len() as f32), term.of(s, s.load_short(rest)), s.zero()),
        );
    }
    s.sum(sum)
}
