//! Four vectors as one.
//!
//! A function like exp is one long chain of dependent operations. A core overlaps only a few such chains by itself,
//! unless their operations take turns in the code.

use super::{Simd, vector_ops};

#[derive(Clone, Copy)]
pub(crate) struct Four<S>(pub S);

impl<S: Simd> Four<S> {
    /// Whether there are registers for four chains and their constants.
    pub const PAYS: bool = S::TILE_ROWS * S::TILE_VECTORS > 16;
}

macro_rules! each {
    ($s:ident.$name:ident($($arg:ident),*)) => {
        [$s.0.$name($($arg[0]),*), $s.0.$name($($arg[1]),*), $s.0.$name($($arg[2]),*), $s.0.$name($($arg[3]),*)]
    };
}

/// Only for element-wise arithmetic: it has more lanes than a panel.
impl<S: Simd> Simd for Four<S> {
    type V = [S::V; 4];
    const TILE_ROWS: usize = S::TILE_ROWS;
    const TILE_VECTORS: usize = S::TILE_VECTORS;
    const FUSED: bool = S::FUSED;

    #[inline(always)]
    fn enable<T>(self, f: impl FnOnce() -> T) -> T {
        self.0.enable(f)
    }

    vector_ops! {
        add(s, a, b) => each!(s.add(a, b));
        sub(s, a, b) => each!(s.sub(a, b));
        mul(s, a, b) => each!(s.mul(a, b));
        div(s, a, b) => each!(s.div(a, b));
        abs(s, a) => each!(s.abs(a));
        mul_add(s, a, b, c) => each!(s.mul_add(a, b, c));
        select_lt(s, a, b, yes, no) => each!(s.select_lt(a, b, yes, no));
        widen_low(s, a) => each!(s.widen_low(a));
        widen_high(s, a) => each!(s.widen_high(a));
        shift_to_exponent(s, a) => each!(s.shift_to_exponent(a));
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Self::V {
        [self.0.splat(x); 4]
    }

    #[inline(always)]
    fn sum(self, [a, b, c, d]: Self::V) -> f32 {
        self.0.sum(self.0.add(self.0.add(a, b), self.0.add(c, d)))
    }

    #[inline(always)]
    fn interleave(self, a: Self::V, b: Self::V) -> [Self::V; 2] {
        let [[v0, v1], [v2, v3], [v4, v5], [v6, v7]] = each!(self.interleave(a, b));
        [[v0, v1, v2, v3], [v4, v5, v6, v7]]
    }
}
