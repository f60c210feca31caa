//! The vector trait that every algorithm is written against.
//!
//! Code that calls it must be `#[inline(always)]` up to a [`vectorize!`]. Otherwise it is compiled
//! without the instruction set, and each operation becomes a call: right, but many times slower.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod blocks;
mod dot;
mod four;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64", feature = "sixteen-lanes"))]
pub(crate) mod pairs;
#[cfg_attr(feature = "sixteen-lanes", path = "sixteen.rs")]
mod portable;
mod scalar;

#[cfg(target_arch = "aarch64")]
pub(crate) use dot::Arm;
#[cfg(target_arch = "x86_64")]
pub(crate) use dot::{Avx2, Avx512Vnni};
pub(crate) use dot::{Dot, Vector, with_dot};
pub(crate) use four::Four;
pub(crate) use portable::Portable;
pub(crate) use scalar::Scalar;

use crate::PANEL;

/// A proof that the CPU has an instruction set, and its operations on `f32` vectors.
pub(crate) trait Simd: Copy {
    type V: bytemuck::Pod;
    /// A power of two, at most [`PANEL`].
    const LANES: usize = size_of::<Self::V>() / size_of::<f32>();
    /// Rows of the largest tile whose sums and operands fit in registers: 4 to 6.
    const TILE_ROWS: usize;
    /// That tile's width in vectors: 2 or 4.
    const TILE_VECTORS: usize;

    /// Where sums start that must not pass through subnormal numbers, which x86 cores compute a
    /// hundred times slower. Taking it off again leaves a multiple of 2⁻²³ of it, or no trace.
    ///
    /// Without a fused multiply-add, products with such multiples must stay normal too.
    const FLOOR: f32 = 1.5 / (1u128 << if Self::FUSED { 103 } else { 80 }) as f32;
    /// Whether [`mul_add`](Self::mul_add) is sure to round only once.
    const FUSED: bool = true;
    /// Whether [`dot_pair_blocks`](Self::dot_pair_blocks) is one instruction, and quicker than its two steps.
    const HAS_BLOCKS: bool = false;

    /// Runs `f` in a function that is compiled with this instruction set.
    fn enable<T>(self, f: impl FnOnce() -> T) -> T;

    fn splat(self, x: f32) -> Self::V;
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    fn abs(self, a: Self::V) -> Self::V;
    /// `a * b + c`, fused where the hardware can.
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// `if a < b { yes } else { no }` in each lane, so a NaN picks `no`.
    fn select_lt(self, a: Self::V, b: Self::V, yes: Self::V, no: Self::V) -> Self::V;
    /// Moves the low bits of each lane into its exponent field.
    fn shift_to_exponent(self, a: Self::V) -> Self::V;
    /// The bf16 values in the low half of each lane.
    fn widen_low(self, a: Self::V) -> Self::V;
    /// The bf16 values in the high half of each lane.
    fn widen_high(self, a: Self::V) -> Self::V;
    /// The sum of the lanes.
    fn sum(self, a: Self::V) -> f32;
    /// `a0 b0 a1 b1 …`, cut in two. Needed only with two or more lanes.
    fn interleave(self, a: Self::V, b: Self::V) -> [Self::V; 2];

    /// Adds both products of each lane's bf16 values to `sums`. Only a `Pairs` token has an instruction for it.
    #[inline(always)]
    fn dot_pairs(self, a: Self::V, b: Self::V, sums: Self::V) -> Self::V {
        self.mul_add(self.widen_low(a), self.widen_low(b), self.mul_add(self.widen_high(a), self.widen_high(b), sums))
    }

    /// The same for [`blocks`], with the bits of one step after the other.
    #[inline(always)]
    fn dot_pair_blocks(self, rows: Self::V, columns: Self::V, sums: Self::V) -> Self::V {
        blocks::multiply(self, sums, rows, columns, |sums, rows, columns| self.dot_pairs(rows, columns, sums))
    }

    /// Hints that the line at `address` is wanted in the second-level cache. Any address is legal.
    #[inline(always)]
    fn prefetch(self, _address: *const f32) {}

    /// The same for the first-level cache, on back ends whose tiles outrun the hardware's prefetcher.
    #[inline(always)]
    fn prefetch_near(self, _address: *const f32) {}

    #[inline(always)]
    fn zero(self) -> Self::V {
        self.splat(0.0)
    }

    #[inline(always)]
    fn floor(self) -> Self::V {
        self.splat(Self::FLOOR)
    }

    /// `a * b`, never subnormal: see [`FLOOR`](Self::FLOOR).
    #[inline(always)]
    fn mul_flushed(self, a: Self::V, b: Self::V) -> Self::V {
        self.sub(self.mul_add(a, b, self.floor()), self.floor())
    }

    /// The first `LANES` values of `from`.
    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::V {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&from[..Self::LANES]))
    }

    /// Overwrites the first `LANES` values of `to`.
    #[inline(always)]
    fn store(self, to: &mut [f32], v: Self::V) {
        to[..Self::LANES].copy_from_slice(bytemuck::cast_slice(&[v]));
    }

    /// All of `from`, which is shorter than a vector, and then zeros.
    #[inline(always)]
    fn load_short(self, from: &[f32]) -> Self::V {
        let mut lanes = [0.0; PANEL];
        for (i, lane) in lanes[..Self::LANES].iter_mut().enumerate() {
            *lane = from.get(i).copied().unwrap_or(0.0);
        }
        self.load(&lanes)
    }

    /// Overwrites all of `to`, which is shorter than a vector.
    #[inline(always)]
    fn store_short(self, to: &mut [f32], v: Self::V) {
        for (i, &lane) in bytemuck::cast_slice::<_, f32>(&[v]).iter().enumerate() {
            if let Some(slot) = to.get_mut(i) {
                *slot = lane;
            }
        }
    }

    /// As many values as `from` has, up to a vector, and then zeros.
    #[inline(always)]
    fn load_up_to(self, from: &[f32]) -> Self::V {
        if from.len() >= Self::LANES { self.load(from) } else { self.load_short(from) }
    }

    /// Overwrites as many values as `to` has, up to a vector.
    #[inline(always)]
    fn store_up_to(self, to: &mut [f32], v: Self::V) {
        if to.len() >= Self::LANES { self.store(to, v) } else { self.store_short(to, v) }
    }

    /// `0, 1, 2, …`
    #[inline(always)]
    fn lane_numbers(self) -> Self::V {
        self.load(&[0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.])
    }
}

/// Compiles `$body` with the instruction set of `$simd`, in a stack frame of its own.
macro_rules! vectorize {
    ($simd:expr, $body:expr) => {
        $crate::simd::Simd::enable(
            $simd,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorize;

/// Runs `$body` at each vector of a row of `$len` values. `$load` and `$store` name the whole
/// operations in the loop, and the short ones in a copy of the body for the end of the row.
macro_rules! for_each_vector {
    ($simd:ty, $len:expr, |$at:ident, $load:ident, $store:ident| $body:block) => {
        let (len, mut $at) = ($len, 0);
        while $at < len && len - $at >= <$simd>::LANES {
            let ($load, $store) = (<$simd>::load, <$simd>::store);
            $body
            $at += <$simd>::LANES;
        }
        if $at < len {
            let ($load, $store) = (<$simd>::load_short, <$simd>::store_short);
            $body
        }
    };
}
pub(crate) use for_each_vector;

/// Defines [`Simd`] operations from vectors to a vector, one a line.
macro_rules! vector_ops {
    ($($name:ident($simd:pat_param $(, $arg:ident)*) => $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self $(, $arg: Self::V)*) -> Self::V {
            let $simd = self;
            $body
        }
    )*};
}
use vector_ops;

/// Bits below the exponent field of an `f32`.
const MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - 1;

/// The bits of an `f32` that a bf16 has.
const HIGH_HALF: u32 = 0xffff_0000;

/// The sums of the first `LANES` vectors, one in each lane.
#[inline(always)]
pub(crate) fn sum_each<S: Simd>(s: S, mut rows: [S::V; PANEL]) -> S::V {
    for level in 1..=S::LANES.ilog2() {
        let half = S::LANES >> level;
        for i in 0..half {
            let [low, high] = s.interleave(rows[i], rows[i + half]);
            rows[i] = s.add(low, high);
        }
    }
    rows[0]
}

/// Transposes the square held in the first `LANES` vectors.
#[inline(always)]
pub(crate) fn transpose<S: Simd>(s: S, mut rows: [S::V; PANEL]) -> [S::V; PANEL] {
    // A perfect shuffle rotates each value's (row, lane) address left by one bit.
    let half = S::LANES / 2;
    for _ in 0..S::LANES.ilog2() {
        let before = rows;
        for i in 0..half {
            [rows[2 * i], rows[2 * i + 1]] = s.interleave(before[i], before[i + half]);
        }
    }
    rows
}
