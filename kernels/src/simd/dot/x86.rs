use std::arch::{asm, x86_64::*};

use bytemuck::{cast, pod_read_unaligned};
use pulp::x86::{V3, V4};

use super::{Dot, Vector, intrinsic_ops};

/// AVX2 with F16C and, if `VNNI`, AVX-VNNI.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2<const VNNI: bool>(V3);

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn try_new() -> Option<Self> {
        let has_rest = is_x86_feature_detected!("f16c") && (!VNNI || is_x86_feature_detected!("avxvnni"));
        V3::try_new().filter(|_| has_rest).map(Self)
    }
}

impl<const VNNI: bool> Dot for Avx2<VNNI> {
    type S = V3;
    const NARROW: bool = !VNNI;
    const BIASED: bool = VNNI;
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn simd(self) -> V3 {
        self.0
    }

    #[inline(always)]
    fn enable<T>(self, f: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn plain<T>(f: impl FnOnce() -> T) -> T {
            f()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn vnni<T>(f: impl FnOnce() -> T) -> T {
            f()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { if VNNI { vnni(f) } else { plain(f) } }
    }

    #[inline(always)]
    fn gather<const N: usize>(self, a: __m256, table: &[u32; N]) -> __m256 {
        const { assert!(N.is_power_of_two() && N <= 1 << 16) };
        let indices = cast(self.and(a, self.splat(N as u32 - 1)));
        // SAFETY: `self` proves that the CPU has the instruction, and the mask keeps each index within the table.
        cast(unsafe { _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), indices) })
    }

    intrinsic_ops! {
        dot(sums, weights, inputs) => if VNNI {
            _mm256_dpbusd_avx_epi32(sums, weights, inputs)
        } else {
            _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, inputs))
        };
        add_dots(a, b) => if VNNI { _mm256_add_epi32(a, b) } else { _mm256_add_epi16(a, b) };
        widen_times(sums, by) => if VNNI { _mm256_mullo_epi32(sums, by) } else { _mm256_madd_epi16(sums, by) };
        times_short(sums, by) => _mm256_madd_epi16(sums, by);
        small_multiplier(a) => if VNNI {
            a
        } else {
            _mm256_shuffle_epi8(a, cast([0i8, 4, 8, 12, 0, 4, 8, 12].map(|lane| [lane, -1, lane, -1])))
        };
        multiplier(a; i: usize) => if VNNI {
            _mm256_srai_epi32::<24>(_mm256_sllv_epi32(a, _mm256_set1_epi32(24 - 8 * i as i32)))
        } else {
            let copies = [0, 4, 8, 12, 0, 4, 8, 12].map(|lane| [lane + i as u8; 4]);
            _mm256_srai_epi16::<8>(_mm256_shuffle_epi8(a, cast(copies)))
        };
        magnitudes(a) => _mm256_abs_epi8(a);
        // Adding 128 to the weights would saturate the pairs, so their signs move to the inputs.
        dot_magnitudes(sums, weights, magnitudes, inputs, by) => {
            let pairs = _mm256_maddubs_epi16(magnitudes, _mm256_sign_epi8(inputs, weights));
            _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, by))
        };
        in_order(a) => in_order(a);
        add(a, b) => _mm256_add_epi32(a, b);
        multiply(a, b) => _mm256_mullo_epi32(a, b);
        and(a, b) => _mm256_and_si256(a, b);
        or(a, b) => _mm256_or_si256(a, b);
        xor(a, b) => _mm256_xor_si256(a, b);
        shift_left(a; bits: usize) => _mm256_sllv_epi32(a, _mm256_set1_epi32(bits as i32));
        shift_right(a; bits: usize) => _mm256_srlv_epi32(a, _mm256_set1_epi32(bits as i32));
        shift_right_signed(a; bits: usize) => _mm256_srav_epi32(a, _mm256_set1_epi32(bits as i32));
        to_float(a) => _mm256_cvtepi32_ps(a);
        look_up(a; table: [i8; 16]) => _mm256_shuffle_epi8(cast([table; 2]), a);
        load_f16(; bytes: &[u8]) => _mm256_cvtph_ps(pod_read_unaligned(&bytes[..16]));
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sums: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}

/// AVX-512 with VNNI.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512Vnni(V4);

impl Avx512Vnni {
    pub fn try_new() -> Option<Self> {
        V4::try_new().filter(|_| is_x86_feature_detected!("avx512vnni")).map(Self)
    }
}

impl Dot for Avx512Vnni {
    type S = V4;
    const BIASED: bool = true;
    // Eight chains of dot products would leave no slack for their latency.
    const TILE_ROWS: usize = 6;

    #[inline(always)]
    fn simd(self) -> V4 {
        self.0
    }

    #[inline(always)]
    fn enable<T>(self, f: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn run<T>(f: impl FnOnce() -> T) -> T {
            f()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { run(f) }
    }

    #[inline(always)]
    fn gather<const N: usize>(self, a: __m512, table: &[u32; N]) -> __m512 {
        const { assert!(N.is_power_of_two() && N <= 1 << 16) };
        let indices = cast(self.and(a, self.splat(N as u32 - 1)));
        // SAFETY: `self` proves that the CPU has the instruction, and the mask keeps each index within the table.
        cast(unsafe { _mm512_i32gather_epi32::<4>(indices, table.as_ptr().cast()) })
    }

    intrinsic_ops! {
        dot(sums, weights, inputs) => _mm512_dpbusd_epi32(sums, weights, inputs);
        times_short(sums, by) => _mm512_madd_epi16(sums, by);
        in_order(a) => in_order_512(a);
        add(a, b) => _mm512_add_epi32(a, b);
        multiply(a, b) => _mm512_mullo_epi32(a, b);
        and(a, b) => _mm512_and_si512(a, b);
        or(a, b) => _mm512_or_si512(a, b);
        xor(a, b) => _mm512_xor_si512(a, b);
        shift_left(a; bits: usize) => _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32));
        shift_right(a; bits: usize) => _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32));
        shift_right_signed(a; bits: usize) => _mm512_srav_epi32(a, _mm512_set1_epi32(bits as i32));
        to_float(a) => _mm512_cvtepi32_ps(a);
        look_up(a; table: [i8; 16]) => _mm512_shuffle_epi8(cast([table; 4]), a);
        load_f16(; bytes: &[u8]) => _mm512_cvtph_ps(pod_read_unaligned(&bytes[..32]));
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn in_order_512(mut sums: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}
