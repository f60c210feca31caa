//! Reads the exact values of stored weights, one at a time.

use half::{bf16, f16};

use super::{
    LEVELS, Storage, decode_low_bit as low_bit,
    fields::{factor, field, fill},
};

impl Storage {
    /// Fills `out` with the values of `bytes`, which are as many whole blocks.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        assert_eq!(bytes.len(), self.row_bytes(out.len()));
        let decode_block = match self {
            Self::F32 => return floats(bytes, out, f32::from_le_bytes),
            Self::F16 => return floats(bytes, out, |value| f16::from_le_bytes(value).to_f32()),
            Self::Bf16 => return floats(bytes, out, |value| bf16::from_le_bytes(value).to_f32()),
            Self::Q8_0 => q8_0,
            Self::Q4_0 => q4_0,
            Self::Q4_1 => q4_1,
            Self::Q5_0 => q5_0,
            Self::Q5_1 => q5_1,
            Self::Q2K => q2_k,
            Self::Q3K => q3_k,
            Self::Q4K => q4_k,
            Self::Q5K => q5_k,
            Self::Q6K => q6_k,
            Self::Iq4Nl => iq4_nl,
            Self::Iq4Xs => iq4_xs,
            Self::Iq1S => low_bit::iq1_s,
            Self::Iq1M => low_bit::iq1_m,
            Self::Iq2Xxs => low_bit::iq2_xxs,
            Self::Iq2Xs => low_bit::iq2_xs,
            Self::Iq2S => low_bit::iq2_s,
            Self::Iq3Xxs => low_bit::iq3_xxs,
            Self::Iq3S => low_bit::iq3_s,
            Self::Mxfp4 => low_bit::mxfp4,
            Self::Nvfp4 => low_bit::nvfp4,
            Self::Tq1_0 => low_bit::tq1_0,
            Self::Tq2_0 => low_bit::tq2_0,
            Self::Q1_0 => low_bit::q1_0,
            Self::Q2_0 => low_bit::q2_0,
        };
        for (block, out) in bytes.chunks_exact(self.block_bytes()).zip(out.chunks_exact_mut(self.block_len())) {
            decode_block(block, out);
        }
    }
}

fn floats<const N: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
    out.iter_mut().zip(bytes.as_chunks().0).for_each(|(slot, &bytes)| *slot = value(bytes));
}

fn q8_0(block: &[u8], out: &mut [f32]) {
    let scale = factor(block, 0);
    fill(out, |i| scale * f32::from(block[2 + i].cast_signed()));
}

fn q4_0(block: &[u8], out: &mut [f32]) {
    let scale = factor(block, 0);
    fill(out, |i| scale * (f32::from(field::<4, 16>(&block[2..], i)) - 8.0));
}

fn q4_1(block: &[u8], out: &mut [f32]) {
    let (scale, min) = (factor(block, 0), factor(block, 2));
    fill(out, |i| scale * f32::from(field::<4, 16>(&block[4..], i)) + min);
}

/// The `i`th of 32 quants whose fifth bits come first.
fn five_bits(bytes: &[u8], i: usize) -> f32 {
    f32::from(field::<4, 16>(&bytes[4..], i) | field::<1, 1>(bytes, i) << 4)
}

fn q5_0(block: &[u8], out: &mut [f32]) {
    let scale = factor(block, 0);
    fill(out, |i| scale * (five_bits(&block[2..], i) - 16.0));
}

fn q5_1(block: &[u8], out: &mut [f32]) {
    let (scale, min) = (factor(block, 0), factor(block, 2));
    fill(out, |i| scale * five_bits(&block[4..], i) + min);
}

fn q2_k(block: &[u8], out: &mut [f32]) {
    let (scale_unit, min_unit) = (factor(block, 80), factor(block, 82));
    fill(out, |i| {
        let (scale, min) = (f32::from(block[i / 16] & 15), f32::from(block[i / 16] >> 4));
        scale_unit * scale * f32::from(field::<2, 32>(&block[16..], i)) - min_unit * min
    });
}

fn q3_k(block: &[u8], out: &mut [f32]) {
    let unit = factor(block, 108);
    fill(out, |i| {
        let scale = field::<4, 8>(&block[96..], i / 16) | field::<2, 4>(&block[104..], i / 16) << 4;
        let quant = field::<2, 32>(&block[32..], i) | field::<1, 32>(block, i) << 2;
        unit * (f32::from(scale) - 32.0) * (f32::from(quant) - 4.0)
    });
}

/// A block that starts with two factors, and eight scales and minimums of 6 bits in 12 bytes.
fn with_six_bit_scales(block: &[u8], out: &mut [f32], quant: impl Fn(usize) -> u8) {
    for (group, out) in out.chunks_exact_mut(32).enumerate() {
        let [scale, min] = [0, 1].map(|which| {
            let byte = block[4 + 4 * which + group % 4];
            let whole = if group < 4 { byte & 63 } else { block[8 + group] >> (4 * which) & 15 | byte >> 6 << 4 };
            factor(block, 2 * which) * f32::from(whole)
        });
        fill(out, |i| scale * f32::from(quant(32 * group + i)) - min);
    }
}

fn q4_k(block: &[u8], out: &mut [f32]) {
    with_six_bit_scales(block, out, |i| field::<4, 32>(&block[16..], i));
}

fn q5_k(block: &[u8], out: &mut [f32]) {
    with_six_bit_scales(block, out, |i| field::<4, 32>(&block[48..], i) | field::<1, 32>(&block[16..], i) << 4);
}

fn q6_k(block: &[u8], out: &mut [f32]) {
    let unit = factor(block, 208);
    fill(out, |i| {
        let quant = field::<4, 64>(block, i) | field::<2, 32>(&block[128..], i) << 4;
        unit * f32::from(block[192 + i / 16].cast_signed()) * (f32::from(quant) - 32.0)
    });
}

fn level(indices: &[u8], i: usize) -> f32 {
    f32::from(LEVELS[usize::from(field::<4, 16>(indices, i))])
}

fn iq4_nl(block: &[u8], out: &mut [f32]) {
    let scale = factor(block, 0);
    fill(out, |i| scale * level(&block[2..], i));
}

fn iq4_xs(block: &[u8], out: &mut [f32]) {
    let unit = factor(block, 0);
    fill(out, |i| {
        let scale = field::<4, 1>(&block[4..], i / 32) | field::<2, 1>(&block[2..], i / 32) << 4;
        unit * (f32::from(scale) - 32.0) * level(&block[8..], i)
    });
}
