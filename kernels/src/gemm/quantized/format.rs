//! Decodes each quantised type from its panels to a [`Layout`]. Offsets are those of the recoded block.

use super::{
    layout::{Group, Layout, MAX_LEN, Quants, STEPS, has_magnitudes},
    recode::{BYTES, FIVE_BIT_GROUPS, SIX_BIT_GROUPS, Term},
};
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

    /// Writes what follows the quants of a group.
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

    /// Gives `put` each vector of a group, with its place.
    #[inline(always)]
    pub fn decode<F: Format>(self, group: usize, mut put: impl FnMut(usize, Vector<D>)) {
        for step in 0..STEPS {
            let quants = F::quants(self, group, step);
            put(step, quants);
            if const { has_magnitudes::<D, F::Layout>() } {
                put(F::Layout::LEN + step, self.d.magnitudes(quants));
            }
        }
        let mut scales = [self.d.simd().zero(); MAX_LEN - STEPS];
        F::scales(self, group, &mut scales);
        for at in STEPS..F::Layout::LEN {
            put(at, scales[at - STEPS]);
        }
    }

    #[inline(always)]
    pub fn group<F: Format>(self, group: usize) -> Group<D> {
        let mut vectors: Group<D> = [self.d.simd().zero(); _];
        self.decode::<F>(
            group,
            #[inline(always)]
            |at, vector| vectors[at] = vector,
        );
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
        d.and(moved, d.splat(((1 << count) - 1) * (BYTES << to)))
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

    /// A step of a group of quants of `count` bits, in the planes from `at` on.
    #[inline(always)]
    fn terms(self, at: usize, terms: &[Term], step: usize, count: usize) -> Vector<D> {
        let (d, mut quants) = (self.d, self.d.splat(0));
        for term in terms {
            quants = d.xor(quants, d.shift_right(self.word(at + term.plane * GROUP + 4 * step), term.shift));
        }
        d.and(quants, d.splat(((1 << count) - 1) * BYTES))
    }

    /// `count` bits from bit `from` of each lane of `word`.
    #[inline(always)]
    fn field(self, word: Vector<D>, from: usize, count: usize) -> Vector<D> {
        self.d.and(self.d.shift_right(word, from), self.d.splat((1 << count) - 1))
    }

    #[inline(always)]
    fn times(self, unit: Vector<D>, integer: Vector<D>) -> Vector<D> {
        self.d.simd().mul(unit, self.d.to_float(integer))
    }

    /// The signed value of six bits that are stored 32 too high.
    #[inline(always)]
    fn centered(self, integer: Vector<D>) -> Vector<D> {
        self.d.add(integer, self.d.splat((-32i32).cast_unsigned()))
    }

    #[inline(always)]
    fn scaled_factor(self, at: usize, multiple: f32) -> Vector<D> {
        self.d.simd().mul(self.factor(at), self.d.simd().splat(multiple))
    }

    /// The scale and the minimum of a group, from the 12 bytes that hold eight of each.
    #[inline(always)]
    fn six_bit_scales(self, group: usize) -> [Vector<D>; 2] {
        let (d, mut pair) = (self.d, [self.factor(0), self.scaled_factor(2, -1.0)]);
        for (which, unit) in pair.iter_mut().enumerate() {
            let (i, mut integer) = (2 * group + which, d.splat(0));
            if i < 15 {
                integer = self.field(self.word(4 + i / 5 * 4), i % 5 * 6, 6);
            } else {
                for part in 0..3 {
                    integer = d.or(integer, d.shift_left(d.shift_right(self.word(4 + 4 * part), 30), 2 * part));
                }
            }
            *unit = self.times(*unit, integer);
        }
        pair
    }
}

/// Runs `$body` for each group of a block. Unrolled, a group's shifts and offsets are constants.
macro_rules! for_each_group {
    ($group:ident => $body:block) => {
        if const { D::TUNED && F::GROUPS > 1 } {
            use $crate::gemm::quantized::recode::GROUPS;
            const { assert!(F::GROUPS == 1 || F::GROUPS == GROUPS) };
            $crate::tile::unrolled!($group < GROUPS => $body);
        } else {
            for $group in 0..F::GROUPS $body
        }
    };
}
pub(super) use for_each_group;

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

// Each gives the quants of a step, and then the rest of the group.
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
        b.d.or(b.plane(20, group, step, 2, 0), b.d.splat(CENTER as u32 * BYTES)),
        q2_k_scales(b, group);
    Q3K: Quants<6, false> = |b, group, step|
        b.d.add(
            b.d.or(b.plane(46, group, step, 2, 0), b.plane(14, group, step, 1, 2)),
            b.d.splat((CENTER as u32 - 4) * BYTES),
        ),
        [b.factor(0), q3_k_multiplier(b, 2 * group), q3_k_multiplier(b, 2 * group + 1)];
    Q4K: Quants<4, true> = |b, group, step| b.plane(16, group, step, 4, 0), b.six_bit_scales(group);
    Q5K: Quants<5, true> = |b, group, step| b.terms(16, FIVE_BIT_GROUPS[group], step, 5), b.six_bit_scales(group);
    Q6K: Quants<6, false> = |b, group, step|
        b.terms(18, SIX_BIT_GROUPS[group], step, 6),
        [b.factor(0), q6_k_multiplier(b, 2 * group), q6_k_multiplier(b, 2 * group + 1)];
    Iq4Nl: Quants<8, false> = |b, _, step| b.d.look_up(b.nibbles(2, step), LEVELS), [b.factor(0)];
    Iq4Xs: Quants<8, false> = |b, group, step|
        b.d.look_up(b.nibbles(8 + 16 * group, step), LEVELS),
        [iq4_xs_scale(b, group)];
}

#[inline(always)]
fn q2_k_scales<D: Dot>(b: Block<'_, D>, group: usize) -> [Vector<D>; 5] {
    let (word, from, min) = (b.word(4 + group / 2 * 4), group % 2 * 16, b.scaled_factor(2, -1.0));
    [
        b.factor(0),
        b.d.multiplier(b.field(word, from, 4), 0),
        b.d.multiplier(b.field(word, from + 8, 4), 0),
        b.times(min, b.field(word, from + 4, 4)),
        b.times(min, b.field(word, from + 12, 4)),
    ]
}

#[inline(always)]
fn q3_k_multiplier<D: Dot>(b: Block<'_, D>, half: usize) -> Vector<D> {
    let four = b.d.or(b.bits(2 + half / 4 % 2 * 4, half / 8 * 4, 4, 0), b.bits(10, half / 4 * 2, 2, 4));
    b.d.multiplier(b.centered(b.field(four, half % 4 * 8, 8)), 0)
}

#[inline(always)]
fn q6_k_multiplier<D: Dot>(b: Block<'_, D>, half: usize) -> Vector<D> {
    b.d.multiplier(b.word(2 + half / 4 * 4), half % 4)
}

#[inline(always)]
fn iq4_xs_scale<D: Dot>(b: Block<'_, D>, group: usize) -> Vector<D> {
    let high = b.field(b.d.load_u16(&b.bytes[2 * PANEL + 2 * b.lane..]), 2 * group, 2);
    b.times(b.factor(0), b.centered(b.d.or(b.field(b.word(4), 4 * group, 4), b.d.shift_left(high, 4))))
}
