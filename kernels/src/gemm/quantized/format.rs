//! Decodes each quantised type from its panels to a [`Layout`]. Offsets are those of the recoded block.

use super::{
    block::{Block, Format},
    layout::{CENTER, Layout, Multiplied, Quants, TwoScales, flip_bias, has_magnitudes},
    low_bit::{self, Signs, signed, with_signs},
    recode::{BYTES, FIVE_BIT_GROUPS, SIX_BIT_GROUPS},
};
use crate::{
    Storage,
    gemm::input_runs::STEPS,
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
                        put($step, if <$layout>::BITS == 8 { flip_bias($b.d, quants) } else { quants });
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
    Q8_0: Quants<8, 0> = |b, _, step| b.word(2 + 4 * step), [b.factor(0)];
    Q4_0: Quants<4, 1> = |b, _, step| b.nibbles(2, step), [b.factor(0), b.scaled_factor(0, -8.0)];
    Q4_1: Quants<4, 1> = |b, _, step| b.nibbles(4, step), [b.factor(0), b.factor(2)];
    Q5_0: Quants<5, 1> = |b, _, step|
        b.d.or(b.nibbles(6, step), b.bits(2, step, 1, 4)),
        [b.factor(0), b.scaled_factor(0, -16.0)];
    Q5_1: Quants<5, 1> = |b, _, step|
        b.d.or(b.nibbles(8, step), b.bits(4, step, 1, 4)),
        [b.factor(0), b.factor(2)];
    Q2K: Multiplied<6, 2, 2> = |b, group, step|
        b.d.or(b.plane(20, group, step, 2, 0), b.d.splat(CENTER * BYTES)),
        q2_k_scales(b, group);
    Q3K: Multiplied<6, 2, 0> = |b, group, step|
        b.d.add(
            b.d.or(b.plane(46, group, step, 2, 0), b.plane(14, group, step, 1, 2)),
            b.d.splat((CENTER - 4) * BYTES),
        ),
        [b.scaled_factor(0, -1.0), q3_k_multiplier(b, 2 * group), q3_k_multiplier(b, 2 * group + 1)];
    Q4K: Multiplied<4, 1, 1> = |b, group, step| b.plane(16, group, step, 4, 0), b.six_bit_scales(group);
    Q5K: Multiplied<5, 1, 1> = |b, group, step| b.terms(16, FIVE_BIT_GROUPS[group], step, 5), b.six_bit_scales(group);
    Q6K: Multiplied<6, 2, 0> = |b, group, step|
        b.terms(18, SIX_BIT_GROUPS[group], step, 6),
        [b.factor(0), q6_k_multiplier(b, 2 * group), q6_k_multiplier(b, 2 * group + 1)];
    Iq4Nl: Quants<8, 0> = |b, _, step| b.d.look_up(b.nibbles(2, step), LEVELS), [b.factor(0)];
    Iq4Xs: Multiplied<8, 1, 0> = |b, group, step|
        b.d.look_up(b.nibbles(8 + 16 * group, step), LEVELS),
        [b.factor(0), iq4_xs_multiplier(b, group)];
    Iq1S: Multiplied<4, 1, 1> = |b, group, step|
        low_bit::levels(b, entries, step),
        low_bit::iq1_s_scales(b, about),
        where (entries, about) = low_bit::iq1_s_entries(b, group);
    Iq1M: Multiplied<6, 2, 0> = |b, group, step|
        low_bit::iq1_m_quants(b, entries, about, step),
        [b.scaled_factor(0, 0.125), low_bit::iq1_m_multiplier(b, 2 * group), low_bit::iq1_m_multiplier(b, 2 * group + 1)],
        where (entries, about) = low_bit::iq1_m_entries(b, group);
    Iq2Xxs: Multiplied<8, 1, 0> = |b, group, step|
        with_signs(b, low_bit::levels(b, entries, step), signs.bits, step, signed(codebooks::IQ2_LEVELS, 0)),
        [b.scaled_factor(0, 0.125), low_bit::odd_multiplier(b, signs.scale(b))],
        where (entries, signs) = (
            low_bit::entries(b, &codebooks::IQ2_XXS, 2 + 8 * group, b.d.splat(0), 0, 0),
            Signs::with_parity(b, 6 + 8 * group),
        );
    Iq2Xs: Multiplied<8, 2, 0> = |b, group, step|
        with_signs(b, low_bit::levels(b, entries, step), signs.bits, step, signed(codebooks::IQ2_LEVELS, 0)),
        low_bit::iq2_scales(b, group),
        where (entries, signs) = {
            let signs = Signs::with_parity(b, 14 + 8 * group);
            (low_bit::entries(b, &codebooks::IQ2_XS, 10 + 8 * group, signs.extra, 2, 1), signs)
        };
    Iq2S: Multiplied<8, 2, 0> = |b, group, step|
        with_signs(b, low_bit::levels(b, entries, step), b.word(22 + 8 * group), step, signed(codebooks::IQ2_LEVELS, 0)),
        low_bit::iq2_scales(b, group),
        where entries = low_bit::entries(b, &codebooks::IQ2_S, 18 + 8 * group, b.run(10, 8, group), 2, 2);
    Iq3Xxs: Multiplied<8, 1, 0> = |b, group, step|
        with_signs(b, b.d.gather(b.run(2 + 12 * group, 8, step), &codebooks::IQ3_XXS), signs.bits, step, signed(codebooks::IQ3_XXS_LEVELS, 0)),
        [b.scaled_factor(0, 0.25), low_bit::odd_multiplier(b, signs.scale(b))],
        where signs = Signs::with_parity(b, 10 + 12 * group);
    Iq3S: Multiplied<6, 2, 0> = |b, group, step|
        with_signs(b, low_bit::iq3_s_entry(b, group, high, step), b.word(22 + 12 * group), step, signed(codebooks::IQ3_S_LEVELS, CENTER as i8)),
        [b.factor(0), multiplier, multiplier],
        where (high, multiplier) = (b.run(6, 8, group), low_bit::odd_multiplier(b, b.field(b.run(2, 4, group), 0, 4)));
    Mxfp4: Quants<8, 0> = |b, _, step| b.d.look_up(b.nibbles(1, step), FP4_LEVELS), [low_bit::mxfp4_scale(b)];
    Nvfp4: TwoScales = |b, group, step|
        b.d.look_up(b.bits(4 + 16 * group + step / 4 * 8 + step % 2 * 4, step / 2 % 2 * 4, 4, 0), FP4_LEVELS),
        [low_bit::nvfp4_scale(b, 2 * group), low_bit::nvfp4_scale(b, 2 * group + 1)];
    Tq1_0: Quants<4, 1> = |b, group, step| low_bit::ternary_digits(b, group, step), [b.factor(0), b.scaled_factor(0, -1.0)];
    Tq2_0: Quants<4, 1> = |b, group, step| b.plane(2, group, step, 2, 0), [b.factor(0), b.scaled_factor(0, -1.0)];
    Q1_0: Quants<4, 1> = |b, group, step|
        b.bits(2 + 4 * group, step, 1, 0),
        [b.scaled_factor(0, 2.0), b.scaled_factor(0, -1.0)];
    Q2_0: Quants<4, 1> = |b, group, step|
        b.bits(2 + 8 * group + step / 4 * 4, step % 4 * 2, 2, 0),
        [b.factor(0), b.scaled_factor(0, -1.0)];
}

#[inline(always)]
fn q2_k_scales<D: Dot>(b: Block<'_, D>, group: usize) -> [Vector<D>; 5] {
    let (word, from, min) = (b.word(4 + group / 2 * 4), group % 2 * 16, b.scaled_factor(2, -1.0));
    [
        b.factor(0),
        b.d.small_multiplier(b.field(word, from, 4)),
        b.d.small_multiplier(b.field(word, from + 8, 4)),
        b.times(min, b.field(word, from + 4, 4)),
        b.times(min, b.field(word, from + 12, 4)),
    ]
}

/// Negated, as the scale is. Otherwise −32 times −4 would not fit a byte.
#[inline(always)]
fn q3_k_multiplier<D: Dot>(b: Block<'_, D>, half: usize) -> Vector<D> {
    let four = b.d.or(b.bits(2 + half / 4 % 2 * 4, half / 8 * 4, 4, 0), b.bits(10, half / 4 * 2, 2, 4));
    // 32 − scale in each byte. It is found 128 too high, so that no byte borrows.
    let negated = b.d.add(b.d.xor(four, b.d.splat(63 * BYTES)), b.d.splat((128 - 31) * BYTES));
    b.d.multiplier(b.d.xor(negated, b.d.splat(128 * BYTES)), half % 4)
}

#[inline(always)]
fn q6_k_multiplier<D: Dot>(b: Block<'_, D>, half: usize) -> Vector<D> {
    b.d.multiplier(b.word(2 + half / 4 * 4), half % 4)
}

#[inline(always)]
fn iq4_xs_multiplier<D: Dot>(b: Block<'_, D>, group: usize) -> Vector<D> {
    let high = b.field(b.half_word(2), 2 * group, 2);
    let raised = b.d.or(b.field(b.word(4), 4 * group, 4), b.d.shift_left(high, 4));
    b.d.multiplier(b.d.add(raised, b.d.splat(CENTER.wrapping_neg())), 0)
}
