//! Decodes each quantised type from its panels to a [`Layout`]. Offsets are those of the stored block.

use super::layout::{Group, Layout, Quants, STEPS};
use crate::{
    PANEL, Storage,
    gemm::round::{CENTER, GROUP},
    simd::{Dot, Simd, Vector},
    storage::LEVELS,
};

pub(super) trait Format {
    const STORAGE: Storage;
    /// The size of a block of a panel.
    const BYTES: usize = Self::STORAGE.block_bytes() * PANEL;
    /// Groups in a block.
    const GROUPS: usize = Self::STORAGE.block_len() / GROUP;
    type Layout: Layout;

    /// The quants of inputs `4 * step..4 * step + 4` of a group.
    fn quants<D: Dot>(block: Block<'_, D>, group: usize, step: usize) -> Vector<D>;

    /// Writes the scales of a group, and then its minimums.
    fn scales<D: Dot>(block: Block<'_, D>, group: usize, out: &mut [Vector<D>]);
}

/// One vector of outputs in a block of a panel.
#[derive(Clone, Copy)]
pub(super) struct Block<'a, D> {
    d: D,
    bytes: &'a [u8],
    lane: usize,
}

impl<'a, D: Dot> Block<'a, D> {
    /// The `vector`th vector of the block at the start of `bytes`.
    #[inline(always)]
    pub fn new<F: Format>(d: D, bytes: &'a [u8], vector: usize) -> Self {
        Self { d, bytes: &bytes[..F::BYTES], lane: vector * D::S::LANES % PANEL }
    }

    #[inline(always)]
    pub fn group<F: Format>(self, group: usize) -> Group<D> {
        let mut vectors: Group<D> = [self.d.simd().zero(); _];
        for (step, quants) in vectors[..STEPS].iter_mut().enumerate() {
            *quants = F::quants(self, group, step);
        }
        F::scales(self, group, &mut vectors[STEPS..]);
        vectors
    }

    #[inline(always)]
    fn word(self, at: usize) -> Vector<D> {
        bytemuck::pod_read_unaligned(&self.bytes[at * PANEL + 4 * self.lane..][..size_of::<Vector<D>>()])
    }

    #[inline(always)]
    fn factor(self, at: usize) -> Vector<D> {
        self.d.load_f16(&self.bytes[at * PANEL + 2 * self.lane..])
    }

    /// `count` bits from bit `from` of each byte of the word at `at`, moved to bit `to`.
    #[inline(always)]
    fn bits(self, at: usize, from: usize, count: usize, to: usize) -> Vector<D> {
        let (d, word) = (self.d, self.word(at));
        let moved = if from >= to { d.shift_right(word, from - to) } else { d.shift_left(word, to - from) };
        d.and(moved, d.splat(((1 << count) - 1) * (0x0101_0101 << to)))
    }

    /// A step of 16 bytes whose low halves come before their high ones.
    #[inline(always)]
    fn nibbles(self, at: usize, step: usize) -> Vector<D> {
        self.bits(at + step % 4 * 4, step / 4 * 4, 4, 0)
    }

    /// A step of a group that has `count` bits in each of 32 bytes, moved to bit `to`. The following
    /// groups have the higher bits, and then the next 32 bytes.
    #[inline(always)]
    fn plane(self, at: usize, group: usize, step: usize, count: usize, to: usize) -> Vector<D> {
        self.bits(at + group * count / 8 * GROUP + 4 * step, group * count % 8, count, to)
    }

    /// `count` bits from bit `from` of each lane of `word`.
    #[inline(always)]
    fn field(self, word: Vector<D>, from: usize, count: usize) -> Vector<D> {
        self.d.and(self.d.shift_right(word, from), self.d.splat((1 << count) - 1))
    }

    /// `unit * (integer - offset)`.
    #[inline(always)]
    fn times(self, unit: Vector<D>, integer: Vector<D>, offset: i32) -> Vector<D> {
        self.d.simd().mul(unit, self.d.to_float(self.d.add(integer, self.d.splat((-offset).cast_unsigned()))))
    }

    #[inline(always)]
    fn scaled_factor(self, at: usize, multiple: f32) -> Vector<D> {
        self.d.simd().mul(self.factor(at), self.d.simd().splat(multiple))
    }

    /// The scale and the minimum of a group, from the 12 bytes that hold eight of each.
    #[inline(always)]
    fn six_bit_scales(self, group: usize) -> [Vector<D>; 2] {
        let mut pair = [self.factor(0), self.scaled_factor(2, -1.0)];
        for (which, unit) in pair.iter_mut().enumerate() {
            let at = 4 + 4 * which;
            let four = if group < 4 {
                self.bits(at, 0, 6, 0)
            } else {
                self.d.or(self.bits(12, 4 * which, 4, 0), self.bits(at, 6, 2, 4))
            };
            *unit = self.times(*unit, self.field(four, group % 4 * 8, 8), 0);
        }
        pair
    }
}

/// Defines each [`Format`], and a macro that picks the one for a [`Storage`].
macro_rules! formats {
    ($($name:ident: $layout:ty = |$b:ident, $group:pat_param, $step:ident| $quants:expr, $scales:expr;)*) => {
        $(
            pub(super) struct $name;

            impl Format for $name {
                const STORAGE: Storage = Storage::$name;
                type Layout = $layout;

                #[inline(always)]
                fn quants<D: Dot>($b: Block<'_, D>, $group: usize, $step: usize) -> Vector<D> {
                    $quants
                }

                #[inline(always)]
                fn scales<D: Dot>($b: Block<'_, D>, $group: usize, out: &mut [Vector<D>]) {
                    out[..Self::Layout::LEN - STEPS].copy_from_slice(&$scales);
                }
            }
        )*

        impl<D: Dot> super::Routines<D> {
            pub(super) fn for_storage(storage: Storage) -> Self {
                match storage {
                    $(Storage::$name => Self::new::<$name>(),)*
                    Storage::F32 | Storage::F16 | Storage::Bf16 => panic!("floats have no quants"),
                }
            }
        }
    };
}

// Each gives the quants of a step, and then the scales and minimums of the group.
formats! {
    Q8_0: Quants<8, false> = |b, _, step| b.word(2 + 4 * step), [b.factor(0)];
    Q4_0: Quants<4, true> = |b, _, step| b.nibbles(2, step), [b.factor(0), b.scaled_factor(0, -8.0)];
    Q4_1: Quants<4, true> = |b, _, step| b.nibbles(4, step), [b.factor(0), b.factor(2)];
    Q5_0: Quants<5, true> = |b, _, step|
        b.d.or(b.nibbles(6, step), b.bits(2, step, 1, 4)),
        [b.factor(0), b.scaled_factor(0, -16.0)];
    Q5_1: Quants<5, true> = |b, _, step|
        b.d.or(b.nibbles(8, step), b.bits(4, step, 1, 4)),
        [b.factor(0), b.factor(2)];
    Q2K: Quants<6, true> = |b, group, step|
        b.d.or(b.plane(16, group, step, 2, 0), b.d.splat(CENTER as u32 * 0x0101_0101)),
        q2_k_scales(b, group);
    Q3K: Quants<6, false> = |b, group, step|
        b.d.add(
            b.d.or(b.plane(32, group, step, 2, 0), b.plane(0, group, step, 1, 2)),
            b.d.splat((CENTER as u32 - 4) * 0x0101_0101),
        ),
        [q3_k_scale(b, 2 * group), q3_k_scale(b, 2 * group + 1)];
    Q4K: Quants<4, true> = |b, group, step| b.plane(16, group, step, 4, 0), b.six_bit_scales(group);
    Q5K: Quants<5, true> = |b, group, step|
        b.d.or(b.plane(48, group, step, 4, 0), b.plane(16, group, step, 1, 4)),
        b.six_bit_scales(group);
    Q6K: Quants<6, false> = |b, group, step|
        b.d.or(
            b.bits(group / 4 * 64 + group % 2 * 32 + 4 * step, group / 2 % 2 * 4, 4, 0),
            b.plane(128, group, step, 2, 4),
        ),
        [q6_k_scale(b, 2 * group), q6_k_scale(b, 2 * group + 1)];
    Iq4Nl: Quants<8, false> = |b, _, step| b.d.look_up(b.nibbles(2, step), LEVELS), [b.factor(0)];
    Iq4Xs: Quants<8, false> = |b, group, step|
        b.d.look_up(b.nibbles(8 + 16 * group, step), LEVELS),
        [iq4_xs_scale(b, group)];
}

#[inline(always)]
fn q2_k_scales<D: Dot>(b: Block<'_, D>, group: usize) -> [Vector<D>; 4] {
    let (word, from) = (b.word(group / 2 * 4), group % 2 * 16);
    let (scale, min) = (b.factor(80), b.scaled_factor(82, -1.0));
    [
        b.times(scale, b.field(word, from, 4), 0),
        b.times(scale, b.field(word, from + 8, 4), 0),
        b.times(min, b.field(word, from + 4, 4), 0),
        b.times(min, b.field(word, from + 12, 4), 0),
    ]
}

#[inline(always)]
fn q3_k_scale<D: Dot>(b: Block<'_, D>, run: usize) -> Vector<D> {
    let four = b.d.or(b.bits(96 + run / 4 % 2 * 4, run / 8 * 4, 4, 0), b.bits(104, run / 4 * 2, 2, 4));
    b.times(b.factor(108), b.field(four, run % 4 * 8, 8), 32)
}

#[inline(always)]
fn q6_k_scale<D: Dot>(b: Block<'_, D>, run: usize) -> Vector<D> {
    b.d.simd().mul(b.factor(208), b.d.signed_byte(b.word(192 + run / 4 * 4), run % 4))
}

#[inline(always)]
fn iq4_xs_scale<D: Dot>(b: Block<'_, D>, group: usize) -> Vector<D> {
    let high = b.field(b.d.load_u16(&b.bytes[2 * PANEL + 2 * b.lane..]), 2 * group, 2);
    b.times(b.factor(0), b.d.or(b.field(b.word(4), 4 * group, 4), b.d.shift_left(high, 4)), 32)
}
