//! The parts of the vector decoders for the types with codebooks, 4-bit floats or three levels.

use super::{block::Block, layout::CENTER, recode::BYTES};
use crate::{
    gemm::input_runs::GROUP,
    simd::{Dot, Simd, Vector},
    storage::{
        codebooks::{Codebook, IQ1, IQ3_S},
        ternary_place,
    },
};

/// A codebook's entry for each eight weights of a group.
type Entries<D> = [Vector<D>; 4];

/// The four bytes at `at` are the low bits of the entries' numbers. The rest are `count` of every `stride` bits of `high`.
#[inline(always)]
pub(super) fn entries<D: Dot, const N: usize>(
    b: Block<'_, D>,
    codebook: &Codebook<N>,
    at: usize,
    high: Vector<D>,
    stride: usize,
    count: usize,
) -> Entries<D> {
    let (d, mut entries) = (b.d, [b.word(at); 4]);
    for (i, entry) in entries.iter_mut().enumerate() {
        *entry = d.gather(d.or(b.field(*entry, 8 * i, 8), d.shift_left(b.field(high, stride * i, count), 8)), codebook);
    }
    entries
}

#[inline(always)]
pub(super) fn levels<D: Dot>(b: Block<'_, D>, entries: Entries<D>, step: usize) -> Vector<D> {
    b.d.and(b.d.shift_right(entries[step / 2], step % 2 * 4), b.d.splat(15 * BYTES))
}

/// A table for [`with_signs`]: `center` plus each of `magnitudes`, and then minus each.
#[inline(always)]
pub(super) fn signed(magnitudes: [i8; 8], center: i8) -> [i8; 16] {
    let mut table = [0; 16];
    for (i, magnitude) in magnitudes.into_iter().enumerate() {
        (table[i], table[8 + i]) = (center + magnitude, center - magnitude);
    }
    table
}

/// The entries of `table` for `levels`, from its second half where a byte of `signs` has bit `step`.
#[inline(always)]
pub(super) fn with_signs<D: Dot>(
    b: Block<'_, D>,
    levels: Vector<D>,
    signs: Vector<D>,
    step: usize,
    table: [i8; 16],
) -> Vector<D> {
    let d = b.d;
    let moved = if step >= 3 { d.shift_right(signs, step - 3) } else { d.shift_left(signs, 3 - step) };
    d.look_up(d.or(levels, d.and(moved, d.splat(8 * BYTES))), table)
}

/// The signs of a group in which each eight weights have an even number of negative ones. Recoding has flipped the
/// last of each eight to store one more bit there.
#[derive(Clone, Copy)]
pub(super) struct Signs<D: Dot> {
    pub bits: Vector<D>,
    /// At bits 0, 2, 4 and 6.
    pub extra: Vector<D>,
}

impl<D: Dot> Signs<D> {
    #[inline(always)]
    pub fn with_parity(b: Block<'_, D>, at: usize) -> Self {
        let (d, stored) = (b.d, b.word(at));
        let mut parities = stored;
        for distance in [16, 8, 1] {
            parities = d.xor(parities, d.shift_left(parities, distance));
        }
        let flips = d.and(parities, d.splat(0xaa00_0000));
        Self { bits: d.xor(stored, flips), extra: d.shift_right(flips, 25) }
    }

    /// The extra bits as one number.
    #[inline(always)]
    pub fn scale(self, b: Block<'_, D>) -> Vector<D> {
        b.field(b.d.or(self.extra, b.d.shift_right(self.extra, 3)), 0, 4)
    }
}

#[inline(always)]
fn odd<D: Dot>(b: Block<'_, D>, half: Vector<D>) -> Vector<D> {
    b.d.or(b.d.add(half, half), b.d.splat(1))
}

/// `2 · half + 1`.
#[inline(always)]
pub(super) fn odd_multiplier<D: Dot>(b: Block<'_, D>, half: Vector<D>) -> Vector<D> {
    b.d.small_multiplier(odd(b, half))
}

#[inline(always)]
pub(super) fn iq2_scales<D: Dot>(b: Block<'_, D>, group: usize) -> [Vector<D>; 3] {
    let both = b.run(2, 8, group);
    [b.scaled_factor(0, 0.125), odd_multiplier(b, b.field(both, 0, 4)), odd_multiplier(b, b.field(both, 4, 4))]
}

#[inline(always)]
pub(super) fn iq3_s_entry<D: Dot>(b: Block<'_, D>, group: usize, high: Vector<D>, step: usize) -> Vector<D> {
    let low = b.field(b.run(14 + 12 * group, 8, step), 0, 8);
    b.d.gather(b.d.or(low, b.d.shift_left(b.d.shift_right(high, step), 8)), &IQ3_S)
}

/// With the group's 16 other bits.
#[inline(always)]
pub(super) fn iq1_s_entries<D: Dot>(b: Block<'_, D>, group: usize) -> (Entries<D>, Vector<D>) {
    let about = b.run(2, 16, group);
    (entries(b, &IQ1, 18 + 4 * group, about, 3, 3), about)
}

/// Level 0 stands for −1, and an eighth is added or taken away.
#[inline(always)]
pub(super) fn iq1_s_scales<D: Dot>(b: Block<'_, D>, about: Vector<D>) -> [Vector<D>; 3] {
    let (s, multiplier) = (b.d.simd(), odd(b, b.field(about, 12, 3)));
    let lowest = s.mul_add(b.d.to_float(b.field(about, 15, 1)), s.splat(-0.25), s.splat(-0.875));
    [b.factor(0), b.d.small_multiplier(multiplier), s.mul(b.times(b.factor(0), multiplier), lowest)]
}

#[inline(always)]
pub(super) fn iq1_m_entries<D: Dot>(b: Block<'_, D>, group: usize) -> (Entries<D>, Vector<D>) {
    let about = b.run(8, 16, group);
    (entries(b, &IQ1, 24 + 4 * group, about, 4, 3), about)
}

/// In eighths.
#[inline(always)]
pub(super) fn iq1_m_quants<D: Dot>(b: Block<'_, D>, entries: Entries<D>, about: Vector<D>, step: usize) -> Vector<D> {
    const LOWEST: i8 = CENTER as i8 - 7;
    let (d, is_lowered) = (b.d, b.field(about, step / 2 * 4 + 3, 1));
    let raised = d.add(d.shift_left(levels(b, entries, step), 3), d.splat(LOWEST as u32 * BYTES));
    d.add(raised, d.multiply(is_lowered, d.splat((2 * BYTES).wrapping_neg())))
}

#[inline(always)]
pub(super) fn iq1_m_multiplier<D: Dot>(b: Block<'_, D>, half: usize) -> Vector<D> {
    let (low, high) = (b.field(b.word(4), 2 * half, 2), b.field(b.half_word(2), half, 1));
    odd_multiplier(b, b.d.or(low, b.d.shift_left(high, 2)))
}

/// Half of the stored power of 2. That may be subnormal, so it is the product of two that are not.
#[inline(always)]
pub(super) fn mxfp4_scale<D: Dot>(b: Block<'_, D>) -> Vector<D> {
    let (d, exponent) = (b.d, b.byte(0));
    let lower = d.shift_left(d.shift_right(d.add(exponent, d.splat(126)), 1), 23);
    d.simd().mul(lower, d.shift_left(d.shift_right(d.add(exponent, d.splat(127)), 1), 23))
}

/// Half of the `i`th scale. Its bits go where an `f32` has them, and a product corrects the exponent's bias.
#[inline(always)]
pub(super) fn nvfp4_scale<D: Dot>(b: Block<'_, D>, i: usize) -> Vector<D> {
    let (s, moved) = (b.d.simd(), b.d.shift_left(b.field(b.word(0), 8 * i, 7), 20));
    s.mul(s.mul(moved, s.splat((1u128 << 119) as f32)), s.splat(b.matrix_factor))
}

/// Multiplies every second byte at a time, since the products need 16 bits.
#[inline(always)]
pub(super) fn ternary_digits<D: Dot>(b: Block<'_, D>, group: usize, step: usize) -> Vector<D> {
    const EVEN_BYTES: u32 = 0x00ff_00ff;
    const PLACES: [(usize, u32); 64] = {
        let (mut places, mut i) = ([(0, 0); 64], 0);
        while i < places.len() {
            (places[i], i) = (ternary_place(4 * i), i + 1);
        }
        places
    };
    let (d, (at, power)) = (b.d, PLACES[(group * GROUP / 4 + step) % PLACES.len()]);
    let mut halves = [b.word(2 + at), d.shift_right(b.word(2 + at), 8)];
    for half in &mut halves {
        let fraction = d.and(d.multiply(d.and(*half, d.splat(EVEN_BYTES)), d.splat(power)), d.splat(EVEN_BYTES));
        *half = d.and(d.add(fraction, d.add(fraction, fraction)), d.splat(!EVEN_BYTES));
    }
    d.or(d.shift_right(halves[0], 8), halves[1])
}
