use std::arch::x86_64::{__m512, __mmask16, _CMP_LT_OQ, _MM_HINT_T0, _MM_HINT_T1};

use bytemuck::cast;
use pulp::x86::V4;

use super::{HIGH_HALF, MANTISSA_BITS, Simd, vector_ops};

impl Simd for V4 {
    type V = __m512;
    // 24 sums, 4 operands and 1 broadcast in 32 registers.
    const TILE_ROWS: usize = 6;
    const TILE_VECTORS: usize = 4;

    #[inline(always)]
    fn enable<T>(self, f: impl FnOnce() -> T) -> T {
        self.vectorize(f)
    }

    vector_ops! {
        add(s, a, b) => s.avx512f._mm512_add_ps(a, b);
        sub(s, a, b) => s.avx512f._mm512_sub_ps(a, b);
        mul(s, a, b) => s.avx512f._mm512_mul_ps(a, b);
        div(s, a, b) => s.avx512f._mm512_div_ps(a, b);
        abs(s, a) => s.avx512f._mm512_abs_ps(a);
        mul_add(s, a, b, c) => s.avx512f._mm512_fmadd_ps(a, b, c);
        select_lt(s, a, b, yes, no) =>
            s.avx512f._mm512_mask_blend_ps(s.avx512f._mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), no, yes);
        widen_low(s, a) => cast(s.avx512f._mm512_slli_epi32::<16>(cast(a)));
        widen_high(s, a) => cast(s.avx512f._mm512_and_si512(cast(a), cast([HIGH_HALF; 16])));
        shift_to_exponent(s, a) => cast(s.avx512f._mm512_slli_epi32::<MANTISSA_BITS>(cast(a)));
    }

    #[inline(always)]
    fn splat(self, x: f32) -> __m512 {
        self.avx512f._mm512_set1_ps(x)
    }

    #[inline(always)]
    fn sum(self, a: __m512) -> f32 {
        self.avx512f._mm512_reduce_add_ps(a)
    }

    #[inline(always)]
    fn interleave(self, a: __m512, b: __m512) -> [__m512; 2] {
        let low = cast([0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23]);
        let high = cast([8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31]);
        [self.avx512f._mm512_permutex2var_ps(a, low, b), self.avx512f._mm512_permutex2var_ps(a, high, b)]
    }

    #[inline(always)]
    fn prefetch(self, address: *const f32) {
        self.sse._mm_prefetch::<_MM_HINT_T1>(address.cast());
    }

    #[inline(always)]
    fn prefetch_near(self, address: *const f32) {
        self.sse._mm_prefetch::<_MM_HINT_T0>(address.cast());
    }

    #[inline(always)]
    fn load_short(self, from: &[f32]) -> __m512 {
        // SAFETY: only lanes inside `from` are selected, and the others are not accessed.
        unsafe { self.avx512f._mm512_maskz_loadu_ps(first_lanes(from.len()), from.as_ptr()) }
    }

    #[inline(always)]
    fn store_short(self, to: &mut [f32], v: __m512) {
        // SAFETY: only lanes inside `to` are selected, and the others are not accessed.
        unsafe { self.avx512f._mm512_mask_storeu_ps(to.as_mut_ptr(), first_lanes(to.len()), v) }
    }
}

/// A mask of at most `count` leading lanes.
#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    (1 << (count % 16)) - 1
}
