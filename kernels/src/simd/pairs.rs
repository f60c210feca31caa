//! The instructions for dot products of bf16 pairs, which only some CPUs of a back end have.

use super::{Simd, blocks, vector_ops};

/// Vectors that some CPUs can take dot products of bf16 pairs with.
pub(crate) trait PairDot: Simd {
    /// See [`Simd::HAS_BLOCKS`].
    const HAS_PAIR_BLOCKS: bool = false;

    /// Whether this CPU has the instruction, and gains by it.
    fn is_useful() -> bool;

    /// Runs `f` in a function that is compiled with the instruction.
    fn enable_pairs<T>(proof: Pairs<Self>, f: impl FnOnce() -> T) -> T;

    /// [`Simd::dot_pairs`].
    fn add_pairs(proof: Pairs<Self>, a: Self::V, b: Self::V, sums: Self::V) -> Self::V;

    /// The same for [`blocks`].
    #[inline(always)]
    fn add_pair_blocks(proof: Pairs<Self>, rows: Self::V, columns: Self::V, sums: Self::V) -> Self::V {
        blocks::multiply(proof.0, sums, rows, columns, |sums, a, b| Self::add_pairs(proof, a, b, sums))
    }
}

/// `S`, with an instruction for [`dot_pairs`](Simd::dot_pairs). Proves that the CPU has it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pairs<S>(S);

impl<S: PairDot> Pairs<S> {
    pub fn try_new(s: S) -> Option<Self> {
        S::is_useful().then_some(Self(s))
    }
}

impl<S: PairDot> Simd for Pairs<S> {
    type V = S::V;
    const HAS_BLOCKS: bool = S::HAS_PAIR_BLOCKS;
    // Blocks need an even height, and six rows would spill their sums.
    const TILE_ROWS: usize = if Self::HAS_BLOCKS { 4 } else { S::TILE_ROWS };
    const TILE_VECTORS: usize = S::TILE_VECTORS;

    #[inline(always)]
    fn enable<T>(self, f: impl FnOnce() -> T) -> T {
        S::enable_pairs(self, f)
    }

    vector_ops! {
        dot_pairs(s, a, b, sums) => S::add_pairs(s, a, b, sums);
        dot_pair_blocks(s, rows, columns, sums) => S::add_pair_blocks(s, rows, columns, sums);
        mul_add(s, a, b, c) => s.0.mul_add(a, b, c);
        add(s, a, b) => s.0.add(a, b);
        sub(s, a, b) => s.0.sub(a, b);
        mul(s, a, b) => s.0.mul(a, b);
        div(s, a, b) => s.0.div(a, b);
        abs(s, a) => s.0.abs(a);
        select_lt(s, a, b, yes, no) => s.0.select_lt(a, b, yes, no);
        widen_low(s, a) => s.0.widen_low(a);
        widen_high(s, a) => s.0.widen_high(a);
        shift_to_exponent(s, a) => s.0.shift_to_exponent(a);
    }

    #[inline(always)]
    fn splat(self, x: f32) -> S::V {
        self.0.splat(x)
    }

    #[inline(always)]
    fn sum(self, a: S::V) -> f32 {
        self.0.sum(a)
    }

    #[inline(always)]
    fn interleave(self, a: S::V, b: S::V) -> [S::V; 2] {
        self.0.interleave(a, b)
    }

    #[inline(always)]
    fn prefetch(self, address: *const f32) {
        self.0.prefetch(address);
    }

    #[inline(always)]
    fn prefetch_near(self, address: *const f32) {
        self.0.prefetch_near(address);
    }

    #[inline(always)]
    fn load_short(self, from: &[f32]) -> S::V {
        self.0.load_short(from)
    }

    #[inline(always)]
    fn store_short(self, to: &mut [f32], v: S::V) {
        self.0.store_short(to, v);
    }
}

#[cfg(target_arch = "x86_64")]
impl PairDot for pulp::x86::V4 {
    fn is_useful() -> bool {
        /// The bit of CPUID's leaf 7 for AMX-BF16. Intel's cores that have it are slower with `vdpbf16ps` than in
        /// `f32`. It is read once, because a hypervisor takes microseconds to answer.
        const AMX_BF16: u32 = 1 << 22;
        static HAS_AMX: std::sync::LazyLock<bool> =
            std::sync::LazyLock::new(|| std::arch::x86_64::__cpuid_count(7, 0).edx & AMX_BF16 != 0);

        is_x86_feature_detected!("avx512bf16") && !*HAS_AMX
    }

    #[inline(always)]
    fn enable_pairs<T>(_: Pairs<Self>, f: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn run<T>(f: impl FnOnce() -> T) -> T {
            f()
        }
        // SAFETY: the token proves that the CPU has these features.
        unsafe { run(f) }
    }

    #[inline(always)]
    fn add_pairs(_: Pairs<Self>, a: Self::V, b: Self::V, sums: Self::V) -> Self::V {
        use std::arch::x86_64::_mm512_dpbf16_ps;

        // SAFETY: the token proves that the CPU has the instruction.
        unsafe { _mm512_dpbf16_ps(sums, bytemuck::cast(b), bytemuck::cast(a)) }
    }
}

#[cfg(target_arch = "aarch64")]
impl PairDot for pulp::aarch64::Neon {
    const HAS_PAIR_BLOCKS: bool = blocks::ARE_QUICKER;

    fn is_useful() -> bool {
        std::arch::is_aarch64_feature_detected!("bf16")
    }

    #[inline(always)]
    fn enable_pairs<T>(_: Pairs<Self>, f: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "bf16")]
        fn run<T>(f: impl FnOnce() -> T) -> T {
            f()
        }
        // SAFETY: the token proves that the CPU has this feature.
        unsafe { run(f) }
    }

    #[inline(always)]
    fn add_pairs(_: Pairs<Self>, a: Self::V, b: Self::V, sums: Self::V) -> Self::V {
        use std::arch::{aarch64::float32x4_t, asm};

        #[inline]
        #[target_feature(enable = "bf16")]
        fn bfdot(a: float32x4_t, b: float32x4_t, mut sums: float32x4_t) -> float32x4_t {
            // SAFETY: the feature is enabled, and the instruction touches only these registers.
            unsafe {
                asm!(
                    "bfdot {:v}.4s, {:v}.8h, {:v}.8h",
                    inout(vreg) sums, in(vreg) a, in(vreg) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sums
        }
        // SAFETY: the token proves that the CPU has the feature.
        unsafe { bfdot(a, b, sums) }
    }

    #[inline(always)]
    fn add_pair_blocks(_: Pairs<Self>, rows: Self::V, columns: Self::V, sums: Self::V) -> Self::V {
        use std::arch::{aarch64::float32x4_t, asm};

        #[inline]
        #[target_feature(enable = "bf16")]
        fn bfmmla(rows: float32x4_t, columns: float32x4_t, mut sums: float32x4_t) -> float32x4_t {
            // SAFETY: the feature is enabled, and the instruction touches only these registers.
            unsafe {
                asm!(
                    "bfmmla {:v}.4s, {:v}.8h, {:v}.8h",
                    inout(vreg) sums, in(vreg) rows, in(vreg) columns,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sums
        }
        // SAFETY: the token proves that the CPU has the feature, which includes this instruction.
        unsafe { bfmmla(rows, columns, sums) }
    }
}

#[cfg(feature = "sixteen-lanes")]
impl PairDot for super::Portable {
    fn is_useful() -> bool {
        true
    }

    fn enable_pairs<T>(_: Pairs<Self>, f: impl FnOnce() -> T) -> T {
        f()
    }

    fn add_pairs(Pairs(s): Pairs<Self>, a: Self::V, b: Self::V, sums: Self::V) -> Self::V {
        s.dot_pairs(a, b, sums)
    }
}
