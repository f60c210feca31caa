//! Rounds weights to the types that need no search for their scales, to the same bytes as ggml.

use half::{bf16, f16};

use super::Storage;

type Block = [f32; 32];

impl Storage {
    /// Rounds `values`, which are whole blocks, into `bytes`. Only floats, Q8_0, Q4_0, Q4_1, Q5_0 and Q5_1
    /// can be written.
    ///
    /// A value that is not finite, or is too large for the type, makes its block's scale not finite.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        assert_eq!(bytes.len(), self.row_bytes(values.len()));
        let encode_block = match self {
            Self::F32 => return floats(values, bytes, f32::to_le_bytes),
            Self::F16 => return floats(values, bytes, |value| f16::from_f32(value).to_le_bytes()),
            Self::Bf16 => return floats(values, bytes, |value| bf16::from_f32(value).to_le_bytes()),
            Self::Q8_0 => eight_bits,
            Self::Q4_0 => around_zero::<4>,
            Self::Q5_0 => around_zero::<5>,
            Self::Q4_1 => above_minimum::<4>,
            Self::Q5_1 => above_minimum::<5>,
            _ => panic!("{} cannot be encoded", self.name()),
        };
        for (values, block) in values.as_chunks().0.iter().zip(bytes.chunks_exact_mut(self.block_bytes())) {
            encode_block(values, block);
            if !largest_magnitude(values).is_finite() {
                block[..2].copy_from_slice(&f16::NAN.to_le_bytes());
            }
        }
    }
}

fn floats<const N: usize>(values: &[f32], bytes: &mut [u8], encode: impl Fn(f32) -> [u8; N]) {
    bytes.as_chunks_mut().0.iter_mut().zip(values).for_each(|(slot, &value)| *slot = encode(value));
}

/// Compares bits, which vectorises and ranks a NaN highest.
fn largest_magnitude(values: &Block) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)))
}

/// Starts `block` with `scale`, and returns what to multiply values by.
fn put_scale(scale: f32, block: &mut [u8]) -> f32 {
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

fn eight_bits(values: &Block, block: &mut [u8]) {
    let inverse = put_scale(largest_magnitude(values) / 127.0, block);
    for (slot, value) in block[2..].iter_mut().zip(values) {
        // Rounds halves away from zero, without the library call of `f32::round`.
        *slot = ((value * inverse + 0.5f32.next_down().copysign(value * inverse)) as i8).cast_unsigned();
    }
}

/// The first value of the largest magnitude gets the lowest quant.
fn around_zero<const BITS: u32>(values: &Block, block: &mut [u8]) {
    let (middle, largest) = (f32::from(1u8 << (BITS - 1)), largest_magnitude(values));
    let extreme = values.iter().copied().find(|value| largest > 0.0 && value.abs() == largest).unwrap_or(0.0);
    let inverse = put_scale(extreme / -middle, block);
    put_quants::<BITS>(values.map(|value| value * inverse + (middle + 0.5)), &mut block[2..]);
}

fn above_minimum<const BITS: u32>(values: &Block, block: &mut [u8]) {
    let min = values.iter().fold(f32::MAX, |min, &value| if value < min { value } else { min });
    let max = values.iter().fold(f32::MIN, |max, &value| if value > max { value } else { max });
    let inverse = put_scale((max - min) / f32::from((1u8 << BITS) - 1), block);
    block[2..4].copy_from_slice(&f16::from_f32(min).to_le_bytes());
    put_quants::<BITS>(values.map(|value| (value - min) * inverse + 0.5), &mut block[4..]);
}

/// Cuts `quants` to integers, and writes their fifth bits, if they have five, and then the low four.
fn put_quants<const BITS: u32>(quants: Block, bytes: &mut [u8]) {
    let quants = quants.map(|quant| (quant as u8).min((1 << BITS) - 1));
    let (high, low) = bytes.split_at_mut(bytes.len() - 16);
    for (slot, quants) in high.iter_mut().zip(quants.chunks_exact(8)) {
        *slot = quants.iter().rev().fold(0, |bits, quant| bits << 1 | quant >> 4);
    }
    for (i, slot) in low.iter_mut().enumerate() {
        *slot = quants[i] & 15 | quants[i + 16] << 4;
    }
}
