//! Reduces a stream's rows to one, as they come. It goes row by row, so the bits do not depend on the blocks.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Pooling {
    Mean,
    First,
    Last,
    Max,
}

impl Pooling {
    /// A state is the row so far or, for a mean, the sums and then what rounding has dropped from them.
    pub fn state_len(self, width: usize) -> usize {
        if self == Self::Mean { 2 * width } else { width }
    }

    /// Takes more `rows` into a state, which is all zeros if it `is_new`.
    pub fn update(self, state: &mut [f32], is_new: bool, rows: &[f32]) {
        let width = state.len() / self.state_len(1);
        if rows.is_empty() {
            return;
        }
        match self {
            Self::Mean => {
                // Kahan's summation: a plain f32 sum stops growing after some millions of rows.
                let (sums, residues) = state.split_at_mut(width);
                for row in rows.chunks(width) {
                    for ((sum, residue), x) in sums.iter_mut().zip(&mut *residues).zip(row) {
                        let (term, before) = (x + *residue, *sum);
                        *sum += term;
                        *residue = term - (*sum - before);
                    }
                }
            }
            Self::First if is_new => state.copy_from_slice(&rows[..width]),
            Self::First => {}
            Self::Last => state.copy_from_slice(&rows[rows.len() - width..]),
            Self::Max => {
                if is_new {
                    state.fill(f32::NEG_INFINITY);
                }
                for row in rows.chunks(width) {
                    // `f32::max` would hide a NaN.
                    state
                        .iter_mut()
                        .zip(row)
                        .for_each(|(max, &x)| *max = if x > *max || x.is_nan() { x } else { *max });
                }
            }
        }
    }

    /// The pooled row of a stream of `tokens`.
    pub fn result(self, state: &[f32], tokens: u64, pooled: &mut [f32]) {
        if self != Self::Mean {
            return pooled.copy_from_slice(state);
        }
        let (sums, residues) = state.split_at(pooled.len());
        for ((mean, &sum), &residue) in pooled.iter_mut().zip(sums).zip(residues) {
            *mean = ((f64::from(sum) + f64::from(residue)) / tokens.max(1) as f64) as f32;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mean_still_moves_after_many_rows() {
        // In a plain sum of this size, each 0.75 would be rounded away.
        let (mut state, mut mean, before) = ([(1 << 26) as f32, 0.0], [0.0], 1 << 26);
        Pooling::Mean.update(&mut state, false, &vec![0.75; 1 << 16]);
        Pooling::Mean.result(&state, before + (1 << 16), &mut mean);
        assert_eq!(mean[0], (1024.75f64 / 1025.0) as f32);
    }
}
