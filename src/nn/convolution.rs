//! Short causal convolutions over tokens.

use linattn_kernels::{Filters, MatMut, MatRef};

use super::{Pointwise, Sequences};
use crate::exec::{Exec, FLOPS_PER_VALUE, Scratch};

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

    pub fn channels(&self) -> usize {
        self.bias.len()
    }

    /// The values that a stream must remember: its last `taps − 1` rows of input.
    pub fn history_len(&self) -> usize {
        self.taps.len() - self.channels()
    }

    /// `activation(self(x))`. Its history starts `offset` values into the layer's.
    pub(super) fn forward(
        &self,
        exec: Exec,
        x: &[f32],
        activation: Pointwise,
        offset: usize,
        sequences: &mut Sequences,
    ) -> Scratch {
        let width = self.channels();
        let filters = Filters { taps: MatRef::new(&self.taps, width), bias: &self.bias };
        let flops = (x.len() + sequences.count * self.history_len()) * FLOPS_PER_VALUE;
        sequences.map(exec, (width, flops), |sequence, y| {
            let x = sequence.of(x, width);
            let history =
                sequence.state.map_or(&mut [][..], |state| &mut state.history()[offset..][..self.history_len()]);
            exec.map_rows(y, width, |rows, y| {
                let (history, x) = (MatRef::new(history, width), MatRef::new(&x[..rows.end * width], width));
                exec.kernels.convolve(filters, history, x, MatMut::new(y, width));
                activation.apply_here(exec, y);
            });
            let fresh = x.len().min(history.len());
            let kept = history.len() - fresh;
            history.copy_within(fresh.., 0);
            history[kept..].copy_from_slice(&x[x.len() - fresh..]);
        })
    }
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
        let mut offset = 0;
        for (index, (x, activation)) in qkv.iter_mut().zip(self.activations).enumerate() {
            if let Some(filters) = &self.filters {
                *x = filters[index].forward(exec, x, activation, offset, sequences);
                offset += filters[index].history_len();
            } else {
                activation.apply(exec, x);
            }
        }
        qkv
    }
}
