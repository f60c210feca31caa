use std::arch::x86_64::{__m256, __m256i, _CMP_LT_OQ, _MM_HINT_T1};

use bytemuck::cast;
use pulp::x86::V3;

use super::{HIGH_HALF, MANTISSA_BITS, Simd, vector_ops};

impl Simd for V3 {
    type V = __m256;
    // 12 sums, 2 operands and 1 broadcast in 16 registers.
    const TILE_ROWS: usize = 6;
    const TILE_VECTORS: usize = 2;

    #[inline(always)]
    fn enable<T>(self, f: impl FnOnce() -> T) -> T {
        self.vectorize(f)
    }

    vector_ops! {
        add(s, a, b) => s.avx._mm256_add_ps(a, b);
        sub(s, a, b) => s.avx._mm256_sub_ps(a, b);
        mul(s, a, b) => s.avx._mm256_mul_ps(a, b);
        div(s, a, b) => s.avx._mm256_div_ps(a, b);
        abs(s, a) => s.avx._mm256_andnot_ps(s.splat(-0.0), a);
        mul_add(s, a, b, c) => s.fma._mm256_fmadd_ps(a, b, c);
        select_lt(s, a, b, yes, no) => s.avx._mm256_blendv_ps(no, yes, s.avx._mm256_cmp_ps::<_CMP_LT_OQ>(a, b));
        widen_low(s, a) => cast(s.avx2._mm256_slli_epi32::<16>(cast(a)));
        widen_high(s, a) => s.avx._mm256_and_ps(a, s.splat(f32::from_bits(HIGH_HALF)));
        shift_to_exponent(s, a) => cast(s.avx2._mm256_slli_epi32::<{ MANTISSA_BITS as i32 }>(cast(a)));
    }

    #[inline(always)]
    fn splat(self, x: f32) -> __m256 {
        self.avx._mm256_set1_ps(x)
    }

    #[inline(always)]
    fn sum(self, a: __m256) -> f32 {
        pulp::Simd::reduce_sum_f32s(self, cast(a))
    }

    #[inline(always)]
    fn interleave(self, a: __m256, b: __m256) -> [__m256; 2] {
        // Unpacking stays inside each 128-bit half, so the halves are regrouped afterwards.
        let (low, high) = (self.avx._mm256_unpacklo_ps(a, b), self.avx._mm256_unpackhi_ps(a, b));
        [self.avx._mm256_permute2f128_ps::<0x20>(low, high), self.avx._mm256_permute2f128_ps::<0x31>(low, high)]
    }

    #[inline(always)]
    fn prefetch(self, address: *const f32) {
        self.sse._mm_prefetch::<_MM_HINT_T1>(address.cast());
    }

    #[inline(always)]
    fn load_short(self, from: &[f32]) -> __m256 {
        // SAFETY: only lanes inside `from` are selected, and the others are not accessed.
        unsafe { self.avx._mm256_maskload_ps(from.as_ptr(), first_lanes(self, from.len())) }
    }

    #[inline(always)]
    fn store_short(self, to: &mut [f32], v: __m256) {
        // SAFETY: only lanes inside `to` are selected, and the others are not accessed.
        unsafe { self.avx._mm256_maskstore_ps(to.as_mut_ptr(), first_lanes(self, to.len()), v) }
    }
}

/// A mask of at most `count` leading lanes.
#[inline(always)]
fn first_lanes(s: V3, count: usize) -> __m256i {
    s.avx2._mm256_cmpgt_epi32(s.avx._mm256_set1_epi32(count as i32), cast([0, 1, 2, 3, 4, 5, 6, 7]))
}
