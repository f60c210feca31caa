use std::arch::{aarch64::float32x4_t, asm};

use bytemuck::cast;
use pulp::aarch64::Neon;

use super::{HIGH_HALF, MANTISSA_BITS, Simd, vector_ops};

impl Simd for Neon {
    type V = float32x4_t;
    // 20 sums, 4 operands and 5 factors, in 32 registers. A sixth row makes the compiler spill sums.
    const TILE_ROWS: usize = 5;
    const TILE_VECTORS: usize = 4;

    #[inline(always)]
    fn enable<T>(self, f: impl FnOnce() -> T) -> T {
        self.vectorize(f)
    }

    vector_ops! {
        add(s, a, b) => s.neon.vaddq_f32(a, b);
        sub(s, a, b) => s.neon.vsubq_f32(a, b);
        mul(s, a, b) => s.neon.vmulq_f32(a, b);
        div(s, a, b) => s.neon.vdivq_f32(a, b);
        abs(s, a) => s.neon.vabsq_f32(a);
        mul_add(s, a, b, c) => s.neon.vfmaq_f32(c, a, b);
        select_lt(s, a, b, yes, no) => s.neon.vbslq_f32(s.neon.vcltq_f32(a, b), yes, no);
        widen_low(s, a) => cast(s.neon.vshlq_n_u32::<16>(cast(a)));
        widen_high(s, a) => cast(s.neon.vandq_u32(cast(a), cast([HIGH_HALF; 4])));
        shift_to_exponent(s, a) => cast(s.neon.vshlq_n_u32::<{ MANTISSA_BITS as i32 }>(cast(a)));
    }

    #[inline(always)]
    fn splat(self, x: f32) -> float32x4_t {
        self.neon.vdupq_n_f32(x)
    }

    #[inline(always)]
    fn sum(self, a: float32x4_t) -> f32 {
        self.neon.vaddvq_f32(a)
    }

    #[inline(always)]
    fn interleave(self, a: float32x4_t, b: float32x4_t) -> [float32x4_t; 2] {
        [self.neon.vzip1q_f32(a, b), self.neon.vzip2q_f32(a, b)]
    }

    #[inline(always)]
    fn prefetch(self, address: *const f32) {
        // SAFETY: PRFM is a hint. It faults on no address, and changes no register, flag or memory.
        unsafe { asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags)) }
    }
}
