//! The plain decoders of the types with codebooks, 4-bit floats, three levels, or one or two bits.

use half::f16;

use super::{
    FP4_LEVELS,
    codebooks::{IQ1, IQ2_LEVELS, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_S_LEVELS, IQ3_XXS, IQ3_XXS_LEVELS, level},
    fields::{factor, field, fill},
    iq1_m_factor, ternary_place,
};

/// `count` bits from bit `from` of the little-endian number at byte `at`.
fn bits(block: &[u8], at: usize, from: usize, count: usize) -> usize {
    (from..from + count).rev().fold(0, |value, bit| value << 1 | usize::from(field::<1, 1>(&block[at..], bit)))
}

/// Scales are stored as half of an odd number, rounded down.
fn odd(half: usize) -> f32 {
    (2 * half + 1) as f32
}

fn signed(magnitude: i8, is_negative: usize) -> f32 {
    f32::from(if is_negative == 1 { -magnitude } else { magnitude })
}

/// Sign `i` of eight, of which seven are stored. The last makes the number of negative weights even.
fn sign_with_parity(seven: usize, i: usize) -> usize {
    (seven | (seven.count_ones() as usize % 2) << 7) >> i & 1
}

fn shifted_level(entry: usize, i: usize, is_lowered: usize) -> f32 {
    level(IQ1[entry], i % 8) as f32 - 1.0 + signed(1, is_lowered) / 8.0
}

pub(super) fn iq1_s(block: &[u8], out: &mut [f32]) {
    fill(out, |i| {
        let of_group = |from, count| bits(block, 34 + i / 32 * 2, from, count);
        let entry = usize::from(block[2 + i / 8]) | of_group(i / 8 % 4 * 3, 3) << 8;
        factor(block, 0) * odd(of_group(12, 3)) * shifted_level(entry, i, of_group(15, 1))
    });
}

pub(super) fn iq1_m(block: &[u8], out: &mut [f32]) {
    let unit = f16::from_bits(iq1_m_factor(block)).to_f32();
    fill(out, |i| {
        let entry = usize::from(block[i / 8]) | bits(block, 32, i / 8 * 4, 3) << 8;
        let scale = bits(block, 48 + i / 64 * 2, i / 16 % 4 * 3, 3);
        unit * odd(scale) * shifted_level(entry, i, bits(block, 32, i / 8 * 4 + 3, 1))
    });
}

fn iq2(block: &[u8], scale: usize, entry: u32, i: usize, is_negative: usize) -> f32 {
    factor(block, 0) * odd(scale) / 8.0 * signed(IQ2_LEVELS[level(entry, i % 8)], is_negative)
}

pub(super) fn iq2_xxs(block: &[u8], out: &mut [f32]) {
    fill(out, |i| {
        let (group, eight) = (2 + i / 32 * 8, i / 8 % 4);
        let sign = sign_with_parity(bits(block, group + 4, 7 * eight, 7), i % 8);
        iq2(block, bits(block, group + 4, 28, 4), IQ2_XXS[usize::from(block[group + eight])], i, sign)
    });
}

pub(super) fn iq2_xs(block: &[u8], out: &mut [f32]) {
    fill(out, |i| {
        let at = 2 + i / 8 * 2;
        let sign = sign_with_parity(bits(block, at, 9, 7), i % 8);
        iq2(block, bits(block, 66, i / 16 * 4, 4), IQ2_XS[bits(block, at, 0, 9)], i, sign)
    });
}

pub(super) fn iq2_s(block: &[u8], out: &mut [f32]) {
    fill(out, |i| {
        let entry = usize::from(block[2 + i / 8]) | bits(block, 66, i / 8 * 2, 2) << 8;
        iq2(block, bits(block, 74, i / 16 * 4, 4), IQ2_S[entry], i, bits(block, 34, i, 1))
    });
}

pub(super) fn iq3_xxs(block: &[u8], out: &mut [f32]) {
    fill(out, |i| {
        let (at, entry) = (66 + i / 32 * 4, IQ3_XXS[usize::from(block[2 + i / 4])]);
        let sign = sign_with_parity(bits(block, at, i / 8 % 4 * 7, 7), i % 8);
        factor(block, 0) * odd(bits(block, at, 28, 4)) / 4.0 * signed(IQ3_XXS_LEVELS[level(entry, i % 4)], sign)
    });
}

pub(super) fn iq3_s(block: &[u8], out: &mut [f32]) {
    fill(out, |i| {
        let entry = IQ3_S[usize::from(block[2 + i / 4]) | bits(block, 66, i / 4, 1) << 8];
        let weight = signed(IQ3_S_LEVELS[level(entry, i % 4)], bits(block, 74, i, 1));
        factor(block, 0) * odd(bits(block, 106, i / 32 * 4, 4)) * weight
    });
}

fn fp4(nibble: u8) -> f32 {
    f32::from(FP4_LEVELS[usize::from(nibble)])
}

pub(super) fn mxfp4(block: &[u8], out: &mut [f32]) {
    let half_scale = 2f64.powi(i32::from(block[0]) - 128) as f32;
    fill(out, |i| half_scale * fp4(field::<4, 16>(&block[1..], i)));
}

pub(super) fn nvfp4(block: &[u8], out: &mut [f32]) {
    fill(out, |i| {
        // Four bits of exponent with a bias of 7, and three of fraction. ggml reads the NaN as 0.
        let scale = match (block[i / 16] >> 3 & 15, block[i / 16] & 7) {
            _ if block[i / 16] == 0x7f => 0.0,
            (0, fraction) => f32::from(fraction) / 512.0,
            (exponent, fraction) => f32::from(8 + fraction) * f32::from(1u16 << exponent) / 1024.0,
        };
        scale / 2.0 * fp4(field::<4, 8>(&block[4..], i))
    });
}

/// A byte is a fraction of 256, whose digits in base 3 are the weights.
pub(super) fn tq1_0(block: &[u8], out: &mut [f32]) {
    fill(out, |i| {
        let (at, power) = ternary_place(i);
        factor(block, 52) * ((u32::from(block[at]) * power % 256 * 3 / 256) as f32 - 1.0)
    });
}

pub(super) fn tq2_0(block: &[u8], out: &mut [f32]) {
    fill(out, |i| factor(block, 64) * (f32::from(field::<2, 32>(block, i)) - 1.0));
}

pub(super) fn q1_0(block: &[u8], out: &mut [f32]) {
    fill(out, |i| factor(block, 0) * signed(-1, bits(block, 2, i, 1)));
}

pub(super) fn q2_0(block: &[u8], out: &mut [f32]) {
    fill(out, |i| factor(block, 0) * (f32::from(field::<2, 1>(&block[2..], i)) - 1.0));
}
