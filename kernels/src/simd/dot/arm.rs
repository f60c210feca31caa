use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use bytemuck::{cast, pod_read_unaligned};
use pulp::aarch64::Neon;

use super::{Dot, Vector, intrinsic_ops};

/// NEON and, if `SDOT`, its dot product extension.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arm<const SDOT: bool>(Neon);

impl<const SDOT: bool> Arm<SDOT> {
    pub fn try_new() -> Option<Self> {
        Neon::try_new().filter(|_| !SDOT || is_aarch64_feature_detected!("dotprod")).map(Self)
    }
}

impl<const SDOT: bool> Dot for Arm<SDOT> {
    type S = Neon;

    #[inline(always)]
    fn simd(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn enable<T>(self, f: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "dotprod")]
        fn run<T>(f: impl FnOnce() -> T) -> T {
            f()
        }
        // SAFETY: with `SDOT`, `self` proves that the CPU has this feature.
        if SDOT { unsafe { run(f) } } else { f() }
    }

    /// `sdot` picks the word from a register. Copying it to every lane would take as long as the product.
    #[inline(always)]
    fn dot_word<const SIGNED: bool>(
        self,
        sums: Vector<Self>,
        weights: Vector<Self>,
        inputs: &[u32],
        i: usize,
    ) -> Vector<Self> {
        if !SDOT {
            return self.dot_signed(sums, weights, self.splat(inputs[i]));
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
        dot_signed(sums, weights, inputs) => if SDOT {
            sdot(sums, weights, inputs)
        } else {
            // No input is −128, so a pair of products fits in 16 bits.
            let low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
            vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(weights, inputs)))
        };
        widen_times(sums, by) => vmulq_s32(sums, by);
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
#[target_feature(enable = "neon")]
fn widen_f16(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: the feature is enabled, and the instruction touches only these registers.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}
