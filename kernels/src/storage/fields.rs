//! The parts of a stored block, for the plain decoders.

use half::f16;

pub(super) fn fill(out: &mut [f32], value: impl Fn(usize) -> f32) {
    out.iter_mut().enumerate().for_each(|(i, slot)| *slot = value(i));
}

pub(super) fn factor(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// The `i`th field of `BITS` bits. Fields fill the low bits of `RUN` bytes, then the next bits of the
/// same bytes, and so on until those are full.
pub(super) fn field<const BITS: usize, const RUN: usize>(bytes: &[u8], i: usize) -> u8 {
    let (run, per_byte) = (i / RUN, 8 / BITS);
    bytes[run / per_byte * RUN + i % RUN] >> (run % per_byte * BITS) & ((1 << BITS) - 1)
}
