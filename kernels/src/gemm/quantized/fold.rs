//! Applies the integer multipliers of decoded weights to their quants, so that a whole run is one dot product.
//!
//! Nothing is rounded: products that do not fit a byte are split in two.

use super::{
    layout::{Layout, center, flip_bias, group_len, multiplier},
    recode::BYTES,
};
use crate::{
    gemm::input_runs::STEPS,
    simd::{Dot, Vector, with_dot},
};

/// The weights of a step of a group, as signed bytes `[low, high]`. Each weight is `low + 256 * high`.
#[inline(always)]
pub(super) fn signed_bytes<D: Dot, L: Layout>(d: D, group: &[Vector<D>], step: usize) -> [Vector<D>; 2] {
    const FIELDS: u32 = 0x0001_0001;
    if !L::IS_LONG {
        return [if L::BITS == 8 { flip_bias(d, group[step]) } else { group[step] }, d.splat(0)];
    }
    let (signs, even_bytes) = (d.splat(128 * BYTES), d.splat(255 * FIELDS));
    let (quants, center) = match center::<D, L>() {
        0 if L::BITS == 8 => (d.xor(group[step], signs), 128),
        center => (group[step], center),
    };
    // Every second quant at a time, in fields of 16 bits. Raising both bytes of each by 128 keeps the fields apart.
    let multiplier = multiplier::<D, L>(d, group, step / (STEPS / 2));
    let offset = d.add(signs, d.multiply(multiplier, d.splat((center * FIELDS).wrapping_neg())));
    let even = d.add(d.multiply(d.and(quants, even_bytes), multiplier), offset);
    let odd = d.add(d.multiply(d.and(d.shift_right(quants, 8), even_bytes), multiplier), offset);
    let low = d.or(d.and(even, even_bytes), d.shift_left(d.and(odd, even_bytes), 8));
    let high = d.or(d.and(d.shift_right(even, 8), even_bytes), d.and(odd, d.splat(!(255 * FIELDS))));
    [d.xor(low, signs), d.xor(high, signs)]
}

/// Changes a piece whose weights all fit a byte to the layout [`Folded<L>`](super::layout::Folded).
#[inline(never)]
pub(super) fn in_place<D: Dot, L: Layout>(d: D, piece: &mut [Vector<D>]) {
    with_dot!(d, {
        for group in piece.chunks_exact_mut(const { group_len::<D, L>() }) {
            for step in 0..STEPS {
                group[step] = flip_bias(d, signed_bytes::<D, L>(d, group, step)[0]);
            }
        }
    });
}
