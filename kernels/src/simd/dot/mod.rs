//! Dot products of bytes, and the integer operations that unpack weights for them.
//!
//! These treat the lanes of [`Simd::V`] as plain bits. The provided methods work one lane at a time:
//! they are the definition, which each instruction set overrides.

#[cfg(target_arch = "aarch64")]
mod arm;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
pub(crate) use arm::Arm;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::{Avx2, Avx512Vnni};

use super::{Simd, blocks};

pub(crate) type Vector<D> = <<D as Dot>::S as Simd>::V;

/// A proof that the CPU has one form of the dot product of bytes. All forms give the same integers.
pub(crate) trait Dot: Copy {
    type S: Simd;
    /// Whether [`dot`](Self::dot) keeps two wrapping 16-bit sums in a lane, one for each pair of bytes.
    const NARROW: bool = false;
    /// Whether [`dot`](Self::dot) takes any unsigned weights, so that signed ones are stored 128 too high.
    const BIASED: bool = false;
    /// Whether [`dot_blocks`](Self::dot_blocks) is one instruction.
    const HAS_BLOCKS: bool = false;
    /// The height of the tallest tile, which is even.
    const TILE_ROWS: usize = if Self::TUNED { 4 } else { 2 };
    /// Whether a matrix unit can go with it, for which its tiles must span whole panels.
    const SUITS_A_UNIT: bool = 2 * Self::S::LANES >= crate::PANEL;
    /// How many vector registers there are.
    const REGISTERS: usize = 32;
    /// Whether speed matters enough to spend build time on unrolled loops.
    const TUNED: bool = true;

    fn simd(self) -> Self::S;

    /// Runs `f` in a function that is compiled with this instruction set.
    #[inline(always)]
    fn enable<T>(self, f: impl FnOnce() -> T) -> T {
        self.simd().enable(f)
    }

    /// Adds the four products of each lane's bytes to `sums`. `inputs` are signed and above −128. `weights` are
    /// signed too, except that [`NARROW`](Self::NARROW) takes none below 0, and for [`BIASED`](Self::BIASED).
    #[inline(always)]
    fn dot(self, sums: Vector<Self>, weights: Vector<Self>, inputs: Vector<Self>) -> Vector<Self> {
        let products = each_lane(weights, inputs, |weights, inputs| {
            (0..4).map(|i| i32::from((weights >> (8 * i)) as i8) * i32::from((inputs >> (8 * i)) as i8)).sum::<i32>()
                as u32
        });
        self.add(sums, products)
    }

    /// Adds two sums of [`dot`](Self::dot).
    #[inline(always)]
    fn add_dots(self, a: Vector<Self>, b: Vector<Self>) -> Vector<Self> {
        self.add(a, b)
    }

    /// The sums of [`dot`](Self::dot) as one `i32` in each lane, times a [`multiplier`](Self::multiplier).
    #[inline(always)]
    fn widen_times(self, sums: Vector<Self>, multiplier: Vector<Self>) -> Vector<Self> {
        self.multiply(sums, multiplier)
    }

    /// The same, for sums that fit 16 bits and a multiplier that is not negative.
    #[inline(always)]
    fn times_short(self, sums: Vector<Self>, multiplier: Vector<Self>) -> Vector<Self> {
        self.widen_times(sums, multiplier)
    }

    /// Signed byte `i` of each lane, as wide as a sum of [`dot`](Self::dot), and once for each.
    #[inline(always)]
    fn multiplier(self, a: Vector<Self>, i: usize) -> Vector<Self> {
        self.signed_byte(a, i)
    }

    /// The same for lanes that are below 128.
    #[inline(always)]
    fn small_multiplier(self, a: Vector<Self>) -> Vector<Self> {
        a
    }

    /// The absolute value of each byte.
    #[inline(always)]
    fn magnitudes(self, a: Vector<Self>) -> Vector<Self> {
        each_lane(a, a, |a, _| u32::from_le_bytes(a.to_le_bytes().map(|byte| byte.cast_signed().unsigned_abs())))
    }

    /// How [`NARROW`](Self::NARROW) forms multiply signed `weights`, whose [`magnitudes`](Self::magnitudes) are at
    /// hand. It adds `multiplier` times the products to `sums`, which are `i32`.
    #[inline(always)]
    fn dot_magnitudes(
        self,
        sums: Vector<Self>,
        weights: Vector<Self>,
        _magnitudes: Vector<Self>,
        inputs: Vector<Self>,
        multiplier: Vector<Self>,
    ) -> Vector<Self> {
        self.add(sums, self.widen_times(self.dot(self.splat(0), weights, inputs), multiplier))
    }

    /// [`dot`](Self::dot) with word `i` of `inputs` in every lane.
    #[inline(always)]
    fn dot_word(self, sums: Vector<Self>, weights: Vector<Self>, inputs: &[u32], i: usize) -> Vector<Self> {
        self.dot(sums, weights, self.splat(inputs[i]))
    }

    /// [`dot`](Self::dot) for [`blocks`] of two rows of inputs and two outputs.
    #[inline(always)]
    fn dot_blocks(self, sums: Vector<Self>, inputs: Vector<Self>, weights: Vector<Self>) -> Vector<Self> {
        blocks::multiply(self.simd(), sums, inputs, weights, |sums, inputs, weights| self.dot(sums, weights, inputs))
    }

    /// `a`, computed before the value of any later call. Left alone, the compiler regroups a tile's
    /// integer additions until their terms no longer fit in registers.
    #[inline(always)]
    fn in_order(self, a: Vector<Self>) -> Vector<Self> {
        a
    }

    /// The wrapping sum of 32-bit integers.
    #[inline(always)]
    fn add(self, a: Vector<Self>, b: Vector<Self>) -> Vector<Self> {
        each_lane(a, b, u32::wrapping_add)
    }

    /// The wrapping product of 32-bit integers.
    #[inline(always)]
    fn multiply(self, a: Vector<Self>, b: Vector<Self>) -> Vector<Self> {
        each_lane(a, b, u32::wrapping_mul)
    }

    #[inline(always)]
    fn and(self, a: Vector<Self>, b: Vector<Self>) -> Vector<Self> {
        each_lane(a, b, |a, b| a & b)
    }

    #[inline(always)]
    fn or(self, a: Vector<Self>, b: Vector<Self>) -> Vector<Self> {
        each_lane(a, b, |a, b| a | b)
    }

    #[inline(always)]
    fn xor(self, a: Vector<Self>, b: Vector<Self>) -> Vector<Self> {
        each_lane(a, b, |a, b| a ^ b)
    }

    #[inline(always)]
    fn shift_left(self, a: Vector<Self>, bits: usize) -> Vector<Self> {
        each_lane(a, a, |a, _| a << bits)
    }

    #[inline(always)]
    fn shift_right(self, a: Vector<Self>, bits: usize) -> Vector<Self> {
        each_lane(a, a, |a, _| a >> bits)
    }

    #[inline(always)]
    fn shift_right_signed(self, a: Vector<Self>, bits: usize) -> Vector<Self> {
        each_lane(a, a, |a, _| (a.cast_signed() >> bits).cast_unsigned())
    }

    /// Converts `i32` to `f32`.
    #[inline(always)]
    fn to_float(self, a: Vector<Self>) -> Vector<Self> {
        each_lane(a, a, |a, _| (a.cast_signed() as f32).to_bits())
    }

    /// Replaces each byte, which is below 16, with that entry of `table`.
    #[inline(always)]
    fn look_up(self, a: Vector<Self>, table: [i8; 16]) -> Vector<Self> {
        each_lane(a, a, |a, _| u32::from_le_bytes(a.to_le_bytes().map(|i| table[usize::from(i & 15)].cast_unsigned())))
    }

    /// The first `LANES` of `words`.
    #[inline(always)]
    fn load_words(self, words: &[u32]) -> Vector<Self> {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words[..Self::S::LANES]))
    }

    /// Replaces each lane with that entry of `table`, modulo its length, which is a power of 2.
    #[inline(always)]
    fn gather<const N: usize>(self, a: Vector<Self>, table: &[u32; N]) -> Vector<Self> {
        each_lane(a, a, |a, _| table[a as usize % N])
    }

    /// The first `LANES` of `bytes`, one in each lane.
    #[inline(always)]
    fn load_u8(self, bytes: &[u8]) -> Vector<Self> {
        let mut lanes = [self.simd().zero()];
        for (lane, &byte) in bytemuck::cast_slice_mut::<_, u32>(&mut lanes).iter_mut().zip(&bytes[..Self::S::LANES]) {
            *lane = byte.into();
        }
        lanes[0]
    }

    /// The first `LANES` 16-bit values of `bytes`, one in each lane.
    #[inline(always)]
    fn load_u16(self, bytes: &[u8]) -> Vector<Self> {
        let (mut lanes, halves) = ([self.simd().zero()], bytes[..2 * Self::S::LANES].as_chunks().0);
        for (lane, &half) in bytemuck::cast_slice_mut::<_, u32>(&mut lanes).iter_mut().zip(halves) {
            *lane = u16::from_le_bytes(half).into();
        }
        lanes[0]
    }

    /// The same for finite f16 values, which become `f32`.
    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> Vector<Self> {
        // The bits go where an `f32` has them, and a product corrects the exponent's bias.
        let moved = self.shift_right_signed(self.shift_left(self.load_u16(bytes), 16), 3);
        self.simd().mul(self.and(moved, self.splat(0x8fff_e000)), self.simd().splat((1u128 << 112) as f32))
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> Vector<Self> {
        self.simd().splat(f32::from_bits(bits))
    }

    /// Byte `i` of each lane, as an `i32`.
    #[inline(always)]
    fn signed_byte(self, a: Vector<Self>, i: usize) -> Vector<Self> {
        self.shift_right_signed(self.shift_left(a, 24 - 8 * i), 24)
    }
}

#[cfg_attr(not(feature = "sixteen-lanes"), inline(always))]
#[cfg_attr(feature = "sixteen-lanes", inline(never))]
fn each_lane<V: bytemuck::Pod>(a: V, b: V, f: impl Fn(u32, u32) -> u32) -> V {
    let mut lanes = [a];
    for (a, &b) in bytemuck::cast_slice_mut(&mut lanes).iter_mut().zip(bytemuck::cast_slice(&[b])) {
        *a = f(*a, b);
    }
    lanes[0]
}

/// Compiles `$body` with the instruction set of the [`Dot`] `$dot`, in a stack frame of its own.
macro_rules! with_dot {
    ($dot:expr, $body:expr) => {
        $crate::simd::Dot::enable(
            $dot,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use with_dot;

/// Defines [`Dot`] operations that return a vector, one a line, from intrinsics that the token proves.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsic_ops {
    ($($name:ident($($arg:ident),* $(; $other:ident: $type:ty)?) => $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self $(, $arg: Vector<Self>)* $(, $other: $type)?) -> Vector<Self> {
            $(let $arg = bytemuck::cast($arg);)*
            // SAFETY: `self` proves that the CPU has these instructions, and none takes a pointer.
            bytemuck::cast(unsafe { $body })
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsic_ops;
