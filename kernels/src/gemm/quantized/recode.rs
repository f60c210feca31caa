//! Rewrites stored blocks, at the same size, so that vectors decode them in fewer operations.
//!
//! A recoded block starts with its f16 factors, and is read from front to back, which the CPU's
//! prefetcher needs.

use std::array::from_fn;

use wide::u32x8;

use crate::{Storage, storage::iq1_m_factor, tile::unrolled};

/// The size of the largest block.
pub(in crate::gemm) const MAX_BLOCK_BYTES: usize = Storage::Q6K.block_bytes();

/// One in each byte of a word.
pub(super) const BYTES: u32 = 0x0101_0101;

/// Groups in a long block.
pub(super) const GROUPS: usize = 8;

/// 32 bytes, which hold bits of the 32 quants of one or more groups.
type Plane = u32x8;

/// One term of the quants of a group, which are the exclusive or of shifted planes, masked once.
///
/// Most groups are the low bits of one plane. The rest live in the spare high bits of several.
#[derive(Clone, Copy)]
pub(super) struct Term {
    pub plane: usize,
    /// How far right each word is shifted.
    pub shift: usize,
    /// The bits of each quant that this term is free to set. Its other bits belong to other groups,
    /// and are cancelled by the remaining terms.
    bits: u32,
}

const fn term(plane: usize, shift: usize, bits: u32) -> Term {
    Term { plane, shift, bits }
}

pub(super) const FIVE_BIT_GROUPS: [&[Term]; GROUPS] = [
    &[term(0, 0, 0x1f)],
    &[term(1, 0, 0x1f)],
    &[term(0, 5, 0x07), term(1, 2, 0x18)],
    &[term(2, 0, 0x1f)],
    &[term(3, 0, 0x1f)],
    &[term(2, 5, 0x07), term(3, 2, 0x18)],
    &[term(4, 0, 0x1f)],
    &[term(4, 5, 0x07), term(1, 4, 0x08), term(3, 3, 0x10)],
];

pub(super) const SIX_BIT_GROUPS: [&[Term]; GROUPS] = [
    &[term(0, 0, 0x3f)],
    &[term(1, 0, 0x3f)],
    &[term(2, 0, 0x3f)],
    &[term(0, 6, 0x03), term(1, 4, 0x0c), term(2, 2, 0x30)],
    &[term(3, 0, 0x3f)],
    &[term(4, 0, 0x3f)],
    &[term(5, 0, 0x3f)],
    &[term(3, 6, 0x03), term(4, 4, 0x0c), term(5, 2, 0x30)],
];

/// The recoded form of `stored`, which is `stored` itself unless it needs `room`.
#[inline(always)]
pub(in crate::gemm) fn recode<'a>(storage: Storage, stored: &'a [u8], room: &'a mut [u8; MAX_BLOCK_BYTES]) -> &'a [u8] {
    let block = &mut room[..stored.len().min(MAX_BLOCK_BYTES)];
    match storage {
        Storage::Q5_0 | Storage::Q5_1 => {
            let at = storage.factors().end;
            block.copy_from_slice(stored);
            block[at..at + 4].copy_from_slice(&bits_by_byte(word(stored, at)).to_le_bytes());
        }
        // Their scales and factors are stored last.
        Storage::Q2K => join(block, [&stored[80..], &stored[..80]]),
        Storage::Q3K => join(block, [&stored[108..], &stored[96..108], &stored[..96]]),
        Storage::Q4K => join(block, [&stored[..4], &six_bit_scales(stored), &stored[16..]]),
        Storage::Q5K => q5_k(stored, block),
        Storage::Q6K => q6_k(stored, block),
        Storage::Iq1S => join(block, [&stored[..2], &stored[34..], &stored[2..34]]),
        Storage::Iq1M => iq1_m(stored, block),
        Storage::Iq2Xxs | Storage::Iq2Xs | Storage::Iq2S | Storage::Iq3Xxs | Storage::Iq3S => {
            with_signs(storage, stored, block)
        }
        Storage::Nvfp4 => {
            block.copy_from_slice(stored);
            block[..4].iter_mut().filter(|scale| **scale == 0x7f).for_each(|nan| *nan = 0);
        }
        Storage::Tq1_0 | Storage::Tq2_0 => join(block, [&stored[storage.factors()], &stored[..stored.len() - 2]]),
        Storage::Q1_0 | Storage::Q2_0 => {
            let by_byte = if storage == Storage::Q1_0 { bits_by_byte } else { pairs_by_byte };
            block.copy_from_slice(stored);
            block[2..]
                .as_chunks_mut()
                .0
                .iter_mut()
                .for_each(|word| *word = by_byte(u32::from_le_bytes(*word)).to_le_bytes());
        }
        _ => return stored,
    }
    block
}

/// Its factor, the high bit of each scale, their low bits, and the high and the low bits of its entries.
fn iq1_m(stored: &[u8], block: &mut [u8]) {
    let scale = |i: usize| word(stored, 48 + i / 8 * 4) >> (i / 4 % 2 * 16 + i % 4 * 3);
    let high: u16 = (0..16).map(|i| (scale(i) as u16 >> 2 & 1) << i).sum();
    let low: u32 = (0..16).map(|i| (scale(i) & 3) << (2 * i)).sum();
    let factor = iq1_m_factor(stored).to_le_bytes();
    join(block, [&factor, &high.to_le_bytes(), &low.to_le_bytes(), &stored[32..48], &stored[..32]]);
}

/// The factor, any scales and any high bits of entries. Then, for each group, the low bytes of its entries and its signs.
fn with_signs(storage: Storage, stored: &[u8], block: &mut [u8]) {
    let (scales, high, entries) = match storage {
        Storage::Iq2Xs => (66..74, 0..0, 4),
        Storage::Iq2S => (74..82, 66..74, 4),
        Storage::Iq3S => (106..110, 66..74, 8),
        Storage::Iq2Xxs => (0..0, 0..0, 4),
        _ => (0..0, 0..0, 8),
    };
    let (start, groups) = block.split_at_mut(2 + scales.len() + high.len());
    join(start, [&stored[..2], &stored[scales], &stored[high]]);
    // The scale's bits are in the order in which they are quickest to join again.
    let beside_scale =
        |word: u32| with_parity(from_fn(|i| word >> (7 * i) & 127 | (word >> [28, 30, 29, 31][i] & 1) << 7));
    for (group, to) in groups.chunks_exact_mut(entries + 4).enumerate() {
        let (own, pairs): ([u8; 4], &[u8]) = (from_fn(|i| stored[2 + 8 * group + 2 * i]), &stored[2 + 8 * group..]);
        let (low, signs) = match storage {
            Storage::Iq2Xxs => (&pairs[..4], beside_scale(word(pairs, 4))),
            Storage::Iq2Xs => (&own[..], with_parity(from_fn(|i| pairs[2 * i + 1].rotate_right(1).into()))),
            Storage::Iq2S => (&stored[2 + 4 * group..][..4], word(stored, 34 + 4 * group)),
            Storage::Iq3S => (&pairs[..8], word(stored, 74 + 4 * group)),
            _ => (&pairs[..8], beside_scale(word(stored, 66 + 4 * group))),
        };
        join(to, [low, &bits_by_byte(signs).to_le_bytes()]);
    }
}

/// Each byte has seven signs and an extra bit. That becomes the eighth sign, flipped if the extra bit was set.
fn with_parity(bytes: [u32; 4]) -> u32 {
    (0..4).map(|i| (bytes[i] & 127 | (bytes[i].count_ones() & 1) << 7) << (8 * i)).sum()
}

/// Moves the pair of bits `4k + i` to pair `k` of byte `i`.
fn pairs_by_byte(pairs: u32) -> u32 {
    swapped(pairs, [(0x00cc_00cc, 6), (0x0000_f0f0, 12)])
}

fn q5_k(stored: &[u8], block: &mut [u8]) {
    let mut quants = [Plane::default(); GROUPS];
    unrolled!(group < GROUPS => {
        quants[group] = field(stored, 48 + group / 2 * 32, group % 2 * 4, 4) | field(stored, 16, group, 1) << 4;
    });
    let planes = to_planes::<5>(quants);
    join(block, [&stored[..4], &six_bit_scales(stored), bytemuck::cast_slice(&planes)]);
}

fn q6_k(stored: &[u8], block: &mut [u8]) {
    let mut quants = [Plane::default(); GROUPS];
    unrolled!(group < GROUPS => {
        let low = field(stored, group / 4 * 64 + group % 2 * 32, group / 2 % 2 * 4, 4);
        quants[group] = low | field(stored, 128 + group / 4 * 32, group % 4 * 2, 2) << 4;
    });
    let planes = to_planes::<6>(quants);
    join(block, [&stored[208..], &stored[192..208], bytemuck::cast_slice(&planes)]);
}

/// `count` bits from bit `from` of each byte of the plane at `at`.
#[inline(always)]
fn field(stored: &[u8], at: usize, from: usize, count: usize) -> Plane {
    let plane: Plane = bytemuck::pod_read_unaligned(&stored[at..][..size_of::<Plane>()]);
    plane >> from as u32 & Plane::splat(((1 << count) - 1) * BYTES)
}

#[inline(always)]
fn join<const N: usize>(mut block: &mut [u8], parts: [&[u8]; N]) {
    for part in parts {
        block[..part.len()].copy_from_slice(part);
        block = &mut block[part.len()..];
    }
}

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytemuck::pod_read_unaligned(&bytes[at..at + 4]))
}

/// The planes that hold groups of quants of `BITS` bits.
#[inline(always)]
fn to_planes<const BITS: usize>(quants: [Plane; GROUPS]) -> [Plane; BITS] {
    let mut planes = [Plane::default(); BITS];
    unrolled!(group < GROUPS => {
        let (terms, mut missing) = (if BITS == 5 { FIVE_BIT_GROUPS } else { SIX_BIT_GROUPS }[group], quants[group]);
        for term in terms {
            missing ^= planes[term.plane] >> term.shift as u32;
        }
        for term in terms {
            planes[term.plane] |= (missing & Plane::splat(term.bits * BYTES)) << term.shift as u32;
        }
    });
    planes
}

/// The scale and then the minimum of each group, five to a word. The last is in the top bits of all three.
#[inline(always)]
fn six_bit_scales(stored: &[u8]) -> [u8; 12] {
    let [first, rest] = [[word(stored, 4), word(stored, 8)], [word(stored, 12), word(stored, 12) >> 4]];
    let values: [u32; 16] = from_fn(|i| {
        let (group, first, rest) = (i / 2, first[i % 2], rest[i % 2]);
        let four = if group < 4 { first } else { rest & (15 * BYTES) | first >> 2 & (0x30 * BYTES) };
        four >> (group % 4 * 8) & 63
    });
    bytemuck::cast::<[u32; 3], _>(from_fn(|i| {
        values[5 * i..][..5].iter().rev().fold(values[15] >> (2 * i), |word, value| word << 6 | value)
    }))
}

/// Moves bit `4k + i` to bit `k` of byte `i`, so that a shift lines one bit of each of four quants up with
/// their bytes.
#[inline(always)]
fn bits_by_byte(bits: u32) -> u32 {
    swapped(bits, [(0x0a0a_0a0a, 3), (0x00cc_00cc, 6), (0x0000_f0f0, 12), (0x0000_ff00, 8)])
}

/// Each of `swaps` exchanges the bits of a mask with those some distance above them.
#[inline(always)]
fn swapped<const N: usize>(bits: u32, swaps: [(u32, u32); N]) -> u32 {
    swaps.into_iter().fold(bits, |bits, (mask, distance)| {
        let differences = (bits ^ bits >> distance) & mask;
        bits ^ differences ^ differences << distance
    })
}
