use super::{HIGH_HALF, MANTISSA_BITS, Simd, vector_ops};

/// Vectors of one lane.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scalar;

impl Simd for Scalar {
    type V = f32;
    const TILE_ROWS: usize = 4;
    const TILE_VECTORS: usize = 4;
    const FUSED: bool = false;

    #[inline]
    fn enable<T>(self, f: impl FnOnce() -> T) -> T {
        f()
    }

    vector_ops! {
        add(_, a, b) => a + b;
        sub(_, a, b) => a - b;
        mul(_, a, b) => a * b;
        div(_, a, b) => a / b;
        abs(_, a) => a.abs();
        // `f32::mul_add` is a library call on CPUs without FMA.
        mul_add(_, a, b, c) => a * b + c;
        select_lt(_, a, b, yes, no) => if a < b { yes } else { no };
        widen_low(_, a) => f32::from_bits(a.to_bits() << 16);
        widen_high(_, a) => f32::from_bits(a.to_bits() & HIGH_HALF);
        shift_to_exponent(_, a) => f32::from_bits(a.to_bits() << MANTISSA_BITS);
    }

    #[inline(always)]
    fn splat(self, x: f32) -> f32 {
        x
    }

    #[inline(always)]
    fn sum(self, a: f32) -> f32 {
        a
    }

    #[inline(always)]
    fn interleave(self, a: f32, b: f32) -> [f32; 2] {
        [a, b]
    }
}
