//! Rounds floats to the words of two bf16 values that dot products take. The compiler vectorises these loops.

/// The bits of the nearest bf16.
#[inline(always)]
fn nearest(value: f32) -> u32 {
    let bits = value.to_bits();
    (if value.is_nan() { f32::NAN.to_bits() } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) }) >> 16
}

/// Each word gets two neighbouring values, and zeros follow the last.
#[inline(always)]
pub(crate) fn pair_neighbours(values: &[f32], words: &mut [u32]) {
    let halves: &mut [u16] = bytemuck::cast_slice_mut(words);
    for (half, &value) in halves.iter_mut().zip(values) {
        *half = nearest(value) as u16;
    }
    halves[values.len()..].fill(0);
}

/// Each row of `words` gets two rows of `values`, column by column, or the last row and zeros. All are `width` wide.
#[inline(always)]
pub(crate) fn pair_rows(values: &[f32], width: usize, words: &mut [u32]) {
    for (rows, words) in values.chunks(2 * width).zip(words.chunks_exact_mut(width)) {
        if rows.len() == 2 * width {
            for ((word, &first), &second) in words.iter_mut().zip(&rows[..width]).zip(&rows[width..]) {
                *word = nearest(first) | nearest(second) << 16;
            }
        } else {
            words.iter_mut().zip(rows).for_each(|(word, &last)| *word = nearest(last));
        }
    }
}
