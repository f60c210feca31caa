//! A recoded block of a panel, and the ways to take its fields apart.

use super::{
    layout::{Group, Layout},
    recode::{BYTES, Term},
};
use crate::{
    PANEL, Storage,
    gemm::input_runs::GROUP,
    simd::{Dot, Simd, Vector},
};

pub(super) trait Format {
    const STORAGE: Storage;
    /// The size of a block of a panel.
    const BYTES: usize = Self::STORAGE.block_bytes() * PANEL;
    /// Groups in a block.
    const GROUPS: usize = Self::STORAGE.block_len() / GROUP;
    type Layout: Layout;

    /// Whether a block's groups are each compiled apart, for constant shifts and offsets. That takes build time, and
    /// gains little beside a codebook.
    const UNROLLED: bool = matches!(
        Self::STORAGE,
        Storage::Q2K | Storage::Q3K | Storage::Q4K | Storage::Q5K | Storage::Q6K | Storage::Iq4Xs
    );

    /// Whether each quant times its multiplier fits a signed byte.
    const FITS_BYTES: bool = matches!(Self::STORAGE, Storage::Q2K | Storage::Q3K);

    /// Gives `put` each vector of a group, with its place.
    fn decode<D: Dot>(block: Block<'_, D>, group: usize, put: impl FnMut(usize, Vector<D>));
}

/// One vector of outputs in a block of a panel.
#[derive(Clone, Copy)]
pub(super) struct Block<'a, D> {
    pub d: D,
    bytes: &'a [u8],
    lane: usize,
    /// See [`Packed::set_factor`](crate::Packed::set_factor).
    pub matrix_factor: f32,
}

impl<'a, D: Dot> Block<'a, D> {
    /// The `vector`th vector of the block at the start of `bytes`.
    #[inline(always)]
    pub fn new<F: Format>(d: D, bytes: &'a [u8], vector: usize, matrix_factor: f32) -> Self {
        Self { d, bytes: &bytes[..F::BYTES], lane: vector * D::S::LANES % PANEL, matrix_factor }
    }

    #[inline(always)]
    pub fn group<F: Format>(self, group: usize) -> Group<D> {
        let mut vectors: Group<D> = [self.d.simd().zero(); _];
        F::decode(
            self,
            group,
            #[inline(always)]
            |at, vector| vectors[at] = vector,
        );
        vectors
    }

    #[inline(always)]
    pub fn word(self, at: usize) -> Vector<D> {
        bytemuck::pod_read_unaligned(&self.bytes[at * PANEL + 4 * self.lane..][..size_of::<Vector<D>>()])
    }

    #[inline(always)]
    pub fn factor(self, at: usize) -> Vector<D> {
        self.d.load_f16(&self.bytes[at * PANEL + 2 * self.lane..])
    }

    #[inline(always)]
    pub fn byte(self, at: usize) -> Vector<D> {
        self.d.load_u8(&self.bytes[at * PANEL + self.lane..])
    }

    #[inline(always)]
    pub fn half_word(self, at: usize) -> Vector<D> {
        self.d.load_u16(&self.bytes[at * PANEL + 2 * self.lane..])
    }

    /// `count` bits from bit `from` of each byte of the word at `at`, moved to bit `to`.
    #[inline(always)]
    pub fn bits(self, at: usize, from: usize, count: usize, to: usize) -> Vector<D> {
        let (d, word) = (self.d, self.word(at));
        let moved = if from >= to { d.shift_right(word, from - to) } else { d.shift_left(word, to - from) };
        d.and(moved, d.splat(((1 << count) - 1) * (BYTES << to)))
    }

    /// A step of 16 bytes whose low halves come before their high ones.
    #[inline(always)]
    pub fn nibbles(self, at: usize, step: usize) -> Vector<D> {
        self.bits(at + step % 4 * 4, step / 4 * 4, 4, 0)
    }

    /// A step of a group that has `count` bits in each of 32 bytes, moved to bit `to`. The following
    /// groups have the higher bits, and then the next 32 bytes.
    #[inline(always)]
    pub fn plane(self, at: usize, group: usize, step: usize, count: usize, to: usize) -> Vector<D> {
        self.bits(at + group * count / 8 * GROUP + 4 * step, group * count % 8, count, to)
    }

    /// A step of a group of quants of `count` bits, in the planes from `at` on.
    #[inline(always)]
    pub fn terms(self, at: usize, terms: &[Term], step: usize, count: usize) -> Vector<D> {
        let (d, mut quants) = (self.d, self.d.splat(0));
        for term in terms {
            quants = d.xor(quants, d.shift_right(self.word(at + term.plane * GROUP + 4 * step), term.shift));
        }
        d.and(quants, d.splat(((1 << count) - 1) * BYTES))
    }

    /// `count` bits from bit `from` of each lane of `word`.
    #[inline(always)]
    pub fn field(self, word: Vector<D>, from: usize, count: usize) -> Vector<D> {
        self.d.and(self.d.shift_right(word, from), self.d.splat((1 << count) - 1))
    }

    /// The `i`th field of `count` bits in the words from `at` on, with the fields that follow it in its word above it.
    #[inline(always)]
    pub fn run(self, at: usize, count: usize, i: usize) -> Vector<D> {
        self.d.shift_right(self.word(at + i * count / 32 * 4), i * count % 32)
    }

    #[inline(always)]
    pub fn times(self, unit: Vector<D>, integer: Vector<D>) -> Vector<D> {
        self.d.simd().mul(unit, self.d.to_float(integer))
    }

    #[inline(always)]
    pub fn scaled_factor(self, at: usize, multiple: f32) -> Vector<D> {
        self.d.simd().mul(self.factor(at), self.d.simd().splat(multiple))
    }

    /// The scale, the multiplier and the minimum of a group, from the 12 bytes that hold eight of the last two.
    #[inline(always)]
    pub fn six_bit_scales(self, group: usize) -> [Vector<D>; 3] {
        let (d, mut pair) = (self.d, [self.d.splat(0); 2]);
        for (which, integer) in pair.iter_mut().enumerate() {
            let i = 2 * group + which;
            if i < 15 {
                *integer = self.field(self.word(4 + i / 5 * 4), i % 5 * 6, 6);
            } else {
                for part in 0..3 {
                    *integer = d.or(*integer, d.shift_left(d.shift_right(self.word(4 + 4 * part), 30), 2 * part));
                }
            }
        }
        [self.factor(0), d.small_multiplier(pair[0]), self.times(self.scaled_factor(2, -1.0), pair[1])]
    }
}

/// Runs `$body` for each group of a block. Unrolled, a group's shifts and offsets are constants.
macro_rules! for_each_group {
    ($group:ident => $body:block) => {
        if const { D::TUNED && F::UNROLLED } {
            use $crate::gemm::quantized::recode::GROUPS;
            const { assert!(!F::UNROLLED || F::GROUPS == GROUPS) };
            $crate::tile::unrolled!($group < GROUPS => $body);
        } else {
            for $group in 0..F::GROUPS $body
        }
    };
}
pub(super) use for_each_group;
