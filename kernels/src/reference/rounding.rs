use crate::Rounding;

/// The values that a rounded row stands for. Projecting them exactly is what a rounded projection computes.
pub fn round(rounding: Rounding, x: &[f32]) -> Vec<f64> {
    match rounding {
        Rounding::Bf16 => x.iter().map(|&value| half::bf16::from_f32(value).to_f64()).collect(),
        Rounding::Int8 => x.chunks(32).flat_map(round_block).collect(),
        Rounding::LongInt8 => x.chunks(128).flat_map(round_block).collect(),
    }
}

fn round_block(block: &[f32]) -> impl Iterator<Item = f64> {
    let largest = block.iter().fold(0.0, |largest, value| value.abs().max(largest));
    // The integer is chosen in `f32`: more precision would settle near ties differently.
    let inverse = if largest < 1e-30 { 0.0 } else { 127.0 / largest };
    block.iter().map(move |value| f64::from((value * inverse).round_ties_even()) * f64::from(largest) / 127.0)
}
