use bytemuck::cast;
use wide::{f32x4, u32x4};

use super::{HIGH_HALF, MANTISSA_BITS, Simd, vector_ops};

/// Whatever 128-bit vectors the compile target is sure to have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

impl Simd for Portable {
    type V = f32x4;
    // SSE2 has 16 registers and no FMA, so products need registers too.
    const TILE_ROWS: usize = 4;
    const TILE_VECTORS: usize = 2;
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
        mul_add(_, a, b, c) => a.mul_add(b, c);
        select_lt(_, a, b, yes, no) => a.simd_lt(b).select(yes, no);
        widen_low(_, a) => cast(cast::<_, u32x4>(a) << 16);
        widen_high(_, a) => cast(cast::<_, u32x4>(a) & u32x4::splat(HIGH_HALF));
        shift_to_exponent(_, a) => cast(cast::<_, u32x4>(a) << MANTISSA_BITS);
    }

    #[inline(always)]
    fn splat(self, x: f32) -> f32x4 {
        f32x4::splat(x)
    }

    #[inline(always)]
    fn sum(self, a: f32x4) -> f32 {
        a.reduce_add()
    }

    #[inline(always)]
    fn interleave(self, a: f32x4, b: f32x4) -> [f32x4; 2] {
        [a.interleave_low(b), a.interleave_high(b)]
    }
}
