//! Short causal convolutions over tokens.

use std::ops::Range;

use linattn_kernels::{Filters, MatMut, MatRef, STRIP, even_runs};

use super::{Pointwise, Sequences};
use crate::exec::{Exec, FLOPS_PER_VALUE, Scratch, cut_into};

/// One filter for each channel.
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

    /// `N` convolutions with this many channels each, from the weight and the bias of them all.
    pub fn split<const N: usize>(weight: &[f32], bias: Option<&[f32]>, channels: [usize; N], taps: usize) -> [Self; N] {
        let mut start = 0;
        channels.map(|channels| {
            let own = start..start + channels;
            start = own.end;
            Self::new(&weight[own.start * taps..own.end * taps], taps, bias.map(|bias| bias[own].into()))
        })
    }

    /// The same filters, on every `step`th token back.
    pub fn dilated(self, step: usize) -> Self {
        let gap = vec![0.0; (step - 1) * self.channels()];
        Self { taps: self.taps.chunks(self.channels()).collect::<Vec<_>>().join(&gap[..]), ..self }
    }

    pub fn channels(&self) -> usize {
        self.bias.len()
    }

    /// The values that a stream must remember: its last `taps − 1` rows of input.
    pub fn history_len(&self) -> usize {
        self.taps.len() - self.channels()
    }

    /// `activation(filter(x))` for each of a layer's `filters`, in one loop over sequences and channels.
    pub(super) fn forward<const N: usize>(
        filters: &[Self; N],
        exec: Exec,
        x: [&[f32]; N],
        activations: [Pointwise; N],
        sequences: &mut Sequences,
    ) -> [Scratch; N] {
        let (widths, history) =
            (filters.each_ref().map(Self::channels), filters.iter().map(Self::history_len).sum::<usize>());
        let (channels, mut place) = (widths.iter().sum::<usize>(), 0..0);
        for (filters, x) in filters.iter().zip(x) {
            place = place.end..place.end + filters.history_len();
            sequences.note_history(place.clone(), x);
        }
        sequences.map(exec, widths, &|_, rows| (rows * channels + history) * FLOPS_PER_VALUE, &|exec, sequence, y| {
            let (rows, mut histories) = (sequence.rows, sequence.state.map_or(&mut [][..], |state| state.history()));
            let tasks = y.into_iter().enumerate().flat_map(|(index, y)| {
                // A sequence without a stream has no history.
                let history = histories.split_off_mut(..filters[index].history_len()).unwrap_or_default();
                let runs = even_runs(widths[index], ((2 * exec.threads - 1) * widths[index]).div_ceil(channels), STRIP);
                cut_into(runs, [MatMut::new(history, widths[index]), y], split_cols).map(move |task| (index, task))
            });
            exec.for_each(tasks, |exec, (index, (channels, [history, y]))| {
                let x = MatRef::new(x[index], widths[index]).slice_rows(rows.clone()).slice_cols(channels.clone());
                filters[index].run(exec.with_threads(1), channels, x, history, activations[index], y);
            });
        })
    }

    /// Some `channels` of one sequence. `x`, `history` and `y` have only those.
    fn run(
        &self,
        exec: Exec,
        channels: Range<usize>,
        x: MatRef<'_>,
        mut history: MatMut<'_>,
        f: Pointwise,
        y: MatMut<'_>,
    ) {
        let taps = MatRef::new(&self.taps, self.channels()).slice_cols(channels.clone());
        let (filters, before) = (Filters { taps, bias: &self.bias[channels] }, history.as_ref());
        exec.map_rows_of(y.rows(), y.cols(), y, MatMut::split_rows, |rows, mut y| {
            exec.kernels.convolve(filters, before, x.slice_rows(0..rows.end), y.reborrow());
            f.apply_to(exec, y);
        });
        let len = history.rows();
        for row in 0..len {
            let (mut to, later) = history.reborrow().split_rows(row + 1);
            let from =
                (row + x.rows()).checked_sub(len).map_or_else(|| later.as_ref().row(x.rows() - 1), |at| x.row(at));
            to.row(row).copy_from_slice(from);
        }
    }
}

pub(super) fn split_cols(both: [MatMut<'_>; 2], at: usize) -> ([MatMut<'_>; 2], [MatMut<'_>; 2]) {
    let [first, second] = both.map(|matrix| matrix.split_cols(at));
    ([first.0, second.0], [first.1, second.1])
}

/// The convolutions of q, k and v, if a layer has them, and the activation that follows each.
#[derive(Clone, Debug)]
pub(crate) struct QkvConvolution {
    pub filters: Option<[Convolution; 3]>,
    pub activations: [Pointwise; 3],
}

impl QkvConvolution {
    pub fn as_slice(&self) -> &[Convolution] {
        self.filters.as_ref().map_or(&[], |filters| filters)
    }

    pub fn flops_per_token(&self) -> usize {
        self.filters.iter().flatten().map(|filters| 2 * filters.taps.len()).sum()
    }

    pub(super) fn forward(&self, exec: Exec, mut qkv: [Scratch; 3], sequences: &mut Sequences) -> [Scratch; 3] {
        if let Some(filters) = &self.filters {
            return Convolution::forward(filters, exec, qkv.each_ref().map(|x| &x[..]), self.activations, sequences);
        }
        qkv.iter_mut().zip(self.activations).for_each(|(x, activation)| activation.apply(exec, x));
        qkv
    }
}
