use std::ops::Range;

use linattn_kernels::{Filters, MatMut, MatRef};

use super::Pass;
use crate::exec::Exec;

/// A short causal convolution over tokens, with one filter per channel.
#[derive(Clone, Debug)]
pub(crate) struct Convolution {
    /// `[taps, channels]`, with the token's own tap last.
    pub taps: Vec<f32>,
    pub bias: Vec<f32>,
}

impl Convolution {
    /// `weight` is `[channels, taps]`, as in PyTorch.
    pub fn new(weight: &[f32], taps: usize, bias: Option<Vec<f32>>) -> Self {
        let transposed = (0..taps).flat_map(|tap| weight[tap..].iter().step_by(taps).copied());
        Self { taps: transposed.collect(), bias: bias.unwrap_or_else(|| vec![0.0; weight.len() / taps]) }
    }

    pub fn channels(&self) -> usize {
        self.bias.len()
    }

    /// The values that a stream must remember: its last `taps − 1` rows of input.
    pub fn history_len(&self) -> usize {
        self.taps.len() - self.channels()
    }

    fn apply(&self, exec: Exec, history: &[f32], x: &[f32], y: &mut [f32]) {
        let rows = |values| MatRef::new(values, self.channels());
        let filters = Filters { taps: rows(&self.taps), bias: &self.bias };
        exec.kernels.convolve(filters, rows(history), rows(x), MatMut::new(y, self.channels()));
    }

    /// Writes those rows of one sequence that reach back into its `history`, and moves that on.
    pub fn resume(&self, exec: Exec, history: &mut [f32], x: &[f32], y: &mut [f32]) {
        let fresh = x.len().min(history.len());
        self.apply(exec, history, &x[..fresh], &mut y[..fresh]);
        let kept = history.len() - fresh;
        history.copy_within(fresh.., 0);
        history[kept..].copy_from_slice(&x[x.len() - fresh..]);
    }

    /// Writes `rows` of a pass, whose whole input is `x`, except any that were [`resumed`](Self::resume).
    pub fn write(&self, exec: Exec, (pass, resumed): (Pass<'_>, bool), x: &[f32], rows: Range<usize>, y: &mut [f32]) {
        let width = self.channels();
        let done = if resumed { self.history_len() / width } else { 0 };
        for sequence in (0..pass.sequences).map(|sequence| pass.keys.rows(sequence..sequence + 1)) {
            let (start, end) = ((sequence.start + done).max(rows.start), sequence.end.min(rows.end));
            if start < end {
                let y = &mut y[(start - rows.start) * width..(end - rows.start) * width];
                self.apply(exec, &[], &x[sequence.start * width..end * width], y);
            }
        }
    }
}
