use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use bytemuck::{cast, pod_read_unaligned};
use pulp::aarch64::Neon;

use super::{Dot, Vector, intrinsic_ops};

/// NEON, with its dot product extension if `SDOT`, and its 8-bit matrix extension as well if `SMMLA`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arm<const SDOT: bool, const SMMLA: bool = false>(Neon);

impl<const SDOT: bool, const SMMLA: bool> Arm<SDOT, SMMLA> {
    pub fn try_new() -> Option<Self> {
        const { assert!(SDOT || !SMMLA) };
        let has_rest =
            (!SDOT || is_aarch64_feature_detected!("dotprod")) && (!SMMLA || is_aarch64_feature_detected!("i8mm"));
        Neon::try_new().filter(|_| has_rest).map(Self)
    }
}

impl<const SDOT: bool, const SMMLA: bool> Dot for Arm<SDOT, SMMLA> {
    type S = Neon;
    const HAS_BLOCKS: bool = SMMLA;

    #[inline(always)]
    fn simd(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn enable<T>(self, f: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "dotprod")]
        fn with_sdot<T>(f: impl FnOnce() -> T) -> T {
            f()
        }
        #[target_feature(enable = "dotprod,i8mm")]
        fn with_smmla<T>(f: impl FnOnce() -> T) -> T {
            f()
        }
        // SAFETY: `self` proves that the CPU has the features that its parameters name.
        unsafe {
            if SMMLA {
                with_smmla(f)
            } else if SDOT {
                with_sdot(f)
            } else {
                f()
            }
        }
    }

    /// `sdot` picks the word from a register. Copying it to every lane would take as long as the product.
    #[inline(always)]
    fn dot_word(self, sums: Vector<Self>, weights: Vector<Self>, inputs: &[u32], i: usize) -> Vector<Self> {
        if !SDOT {
            return self.dot(sums, weights, self.splat(inputs[i]));
        }
        let (sums, weights, words) = (cast(sums), cast(weights), cast(self.load_words(&inputs[i / 4 * 4..])));
        // SAFETY: `self` proves that the CPU has the instruction.
        cast(unsafe {
            match i % 4 {
                0 => sdot_word::<0>(sums, weights, words),
                1 => sdot_word::<1>(sums, weights, words),
                2 => sdot_word::<2>(sums, weights, words),
                _ => sdot_word::<3>(sums, weights, words),
            }
        })
    }

    intrinsic_ops! {
        dot(sums, weights, inputs) => if SDOT {
            sdot(sums, weights, inputs)
        } else {
            // No input is −128, so a pair of products fits in 16 bits.
            let low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
            vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(weights, inputs)))
        };
        dot_blocks(sums, inputs, weights) => {
            assert!(SMMLA);
            smmla(sums, inputs, weights)
        };
        in_order(a) => in_order(a);
        add(a, b) => vaddq_u32(a, b);
        multiply(a, b) => vmulq_u32(a, b);
        and(a, b) => vandq_u32(a, b);
        or(a, b) => vorrq_u32(a, b);
        xor(a, b) => veorq_u32(a, b);
        shift_left(a; bits: usize) => vshlq_u32(a, vdupq_n_s32(bits as i32));
        shift_right(a; bits: usize) => vshlq_u32(a, vdupq_n_s32(-(bits as i32)));
        shift_right_signed(a; bits: usize) => vshlq_s32(a, vdupq_n_s32(-(bits as i32)));
        to_float(a) => vcvtq_f32_s32(a);
        look_up(a; table: [i8; 16]) => vqtbl1q_s8(cast(table), a);
        load_f16(; bytes: &[u8]) => widen_f16(pod_read_unaligned(&bytes[..8]));
    }
}

#[inline(always)]
fn in_order(mut sums: int32x4_t) -> int32x4_t {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {:v} */", inout(vreg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}

// Stable Rust has no intrinsic for any of these.

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: the feature is enabled, and the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot_word<const WORD: usize>(mut sums: int32x4_t, a: int8x16_t, words: int8x16_t) -> int32x4_t {
    // SAFETY: the feature is enabled, and the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]",
            inout(vreg) sums, in(vreg) a, in(vreg) words, const WORD,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: int32x4_t, rows: int8x16_t, columns: int8x16_t) -> int32x4_t {
    // SAFETY: the feature is enabled, and the instruction touches only these registers.
    unsafe {
        asm!(
            "smmla {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) rows, in(vreg) columns,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[inline]
#[target_feature(enable = "neon")]
fn widen_f16(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: the feature is enabled, and the instruction touches only these registers.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}
