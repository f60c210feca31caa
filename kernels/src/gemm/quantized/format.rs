//! Decodes each quantised type from its panels to a [`Layout`]. Offsets are those of the recoded block.

use super::{
    block::{Block, Format},
    layout::{Layout, Quants, STEPS, TwoScales, has_magnitudes},
    low_bit::{self, Signs, with_signs},
    recode::{BYTES, FIVE_BIT_GROUPS, SIX_BIT_GROUPS},
};
use crate::{
    Storage,
    gemm::round::CENTER,
    simd::{Dot, Vector},
    storage::{FP4_LEVELS, LEVELS, codebooks},
};

/// Defines each [`Format`], and a macro that picks the one for a [`Storage`].
macro_rules! formats {
    ($($name:ident: $layout:ty = |$b:ident, $group:pat_param, $step:ident| $quants:expr, $scales:expr $(, where $shared:pat_param = $value:expr)?;)*) => {
        $(
            pub(super) struct $name;

            impl Format for $name {
                const STORAGE: Storage = Storage::$name;
                type Layout = $layout;

                #[inline(always)]
                fn decode<D: Dot>($b: Block<'_, D>, $group: usize, mut put: impl FnMut(usize, Vector<D>)) {
                    $(let $shared = $value;)?
                    for $step in 0..STEPS {
                        let quants = $quants;
                        put($step, quants);
                        if const { has_magnitudes::<D, $layout>() } {
                            put(<$layout>::LEN + $step, $b.d.magnitudes(quants));
                        }
                    }
                    let scales: [_; <$layout>::LEN - STEPS] = $scales;
                    for at in STEPS..<$layout>::LEN {
                        put(at, scales[at - STEPS]);
                    }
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

// Each gives the quants of a step, the rest of the group, and after `where` what those share.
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
    Iq1S: Quants<4, true> = |b, group, step|
        low_bit::levels(b, entries, step),
        low_bit::iq1_s_scales(b, about),
        where (entries, about) = low_bit::iq1_s_entries(b, group);
    Iq1M: Quants<6, false> = |b, group, step|
        low_bit::iq1_m_quants(b, entries, about, step),
        [b.scaled_factor(0, 0.125), low_bit::iq1_m_multiplier(b, 2 * group), low_bit::iq1_m_multiplier(b, 2 * group + 1)],
        where (entries, about) = low_bit::iq1_m_entries(b, group);
    Iq2Xxs: Quants<8, false> = |b, group, step|
        with_signs(b, low_bit::levels(b, entries, step), signs.bits, step, codebooks::IQ2_LEVELS),
        [low_bit::odd_multiple(b, signs.scale(b), 0.125)],
        where (entries, signs) = (
            low_bit::entries(b, &codebooks::IQ2_XXS, 2 + 8 * group, b.d.splat(0), 0, 0),
            Signs::with_parity(b, 6 + 8 * group),
        );
    Iq2Xs: TwoScales = |b, group, step|
        with_signs(b, low_bit::levels(b, entries, step), signs.bits, step, codebooks::IQ2_LEVELS),
        low_bit::iq2_scales(b, group),
        where (entries, signs) = {
            let signs = Signs::with_parity(b, 14 + 8 * group);
            (low_bit::entries(b, &codebooks::IQ2_XS, 10 + 8 * group, signs.extra, 2, 1), signs)
        };
    Iq2S: TwoScales = |b, group, step|
        with_signs(b, low_bit::levels(b, entries, step), b.word(22 + 8 * group), step, codebooks::IQ2_LEVELS),
        low_bit::iq2_scales(b, group),
        where entries = low_bit::entries(b, &codebooks::IQ2_S, 18 + 8 * group, b.run(10, 8, group), 2, 2);
    Iq3Xxs: Quants<8, false> = |b, group, step|
        with_signs(b, b.d.gather(b.run(2 + 12 * group, 8, step), &codebooks::IQ3_XXS), signs.bits, step, codebooks::IQ3_XXS_LEVELS),
        [low_bit::odd_multiple(b, signs.scale(b), 0.25)],
        where signs = Signs::with_parity(b, 10 + 12 * group);
    Iq3S: Quants<8, false> = |b, group, step|
        with_signs(b, low_bit::iq3_s_entry(b, group, high, step), b.word(22 + 12 * group), step, codebooks::IQ3_S_LEVELS),
        [low_bit::odd_multiple(b, b.field(b.run(2, 4, group), 0, 4), 1.0)],
        where high = b.run(6, 8, group);
    Mxfp4: Quants<8, false> = |b, _, step| b.d.look_up(b.nibbles(1, step), FP4_LEVELS), [low_bit::mxfp4_scale(b)];
    Nvfp4: TwoScales = |b, group, step|
        b.d.look_up(b.bits(4 + 16 * group + step / 4 * 8 + step % 2 * 4, step / 2 % 2 * 4, 4, 0), FP4_LEVELS),
        [low_bit::nvfp4_scale(b, 2 * group), low_bit::nvfp4_scale(b, 2 * group + 1)];
    Tq1_0: Quants<4, true> = |b, group, step| low_bit::ternary_digits(b, group, step), [b.factor(0), b.scaled_factor(0, -1.0)];
    Tq2_0: Quants<4, true> = |b, group, step| b.plane(2, group, step, 2, 0), [b.factor(0), b.scaled_factor(0, -1.0)];
    Q1_0: Quants<4, true> = |b, group, step|
        b.bits(2 + 4 * group, step, 1, 0),
        [b.scaled_factor(0, 2.0), b.scaled_factor(0, -1.0)];
    Q2_0: Quants<4, true> = |b, group, step|
        b.bits(2 + 8 * group + step / 4 * 4, step % 4 * 2, 2, 0),
        [b.factor(0), b.scaled_factor(0, -1.0)];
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
    let high = b.field(b.half_word(2), 2 * group, 2);
    b.times(b.factor(0), b.centered(b.d.or(b.field(b.word(4), 4 * group, 4), b.d.shift_left(high, 4))))
}
