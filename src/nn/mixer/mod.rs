//! The layers that mix tokens. Each kind has a file, whose `forward` is its whole computation.
//!
//! The input is a block of tokens, `[rows, d_model]`. Queries, keys and values are `[rows, heads × head width]`.

mod attention;
mod delta_net;
mod gated_delta_net;
mod gla;
mod indexer;
mod kda;
mod latent;
mod linear;
mod mamba;
mod mamba2;
mod retention;
mod rwkv7;
mod short_conv;
mod sparse;

pub(crate) use attention::Attention;
pub(crate) use delta_net::{Beta, DeltaNet};
pub(crate) use gated_delta_net::GatedDeltaNet;
pub(crate) use gla::Gla;
pub(crate) use indexer::{Indexer, IndexerKind};
pub(crate) use kda::Kda;
pub(crate) use latent::LatentAttention;
pub(crate) use linear::{FeatureLayer, LinearMixer, QkFeatures};
pub(crate) use mamba::{Mamba, SelectiveScan};
pub(crate) use mamba2::{GateNorm, Mamba2};
pub(crate) use retention::Retention;
pub(crate) use rwkv7::Rwkv7;
pub(crate) use short_conv::ShortConv;
pub(crate) use sparse::SparseAttention;

use super::{Convolution, Norm, Pointwise, Residual, Sequences, project::Projection};
use crate::{
    Mode,
    exec::Exec,
    ops::{CacheLayout, HeadLayout, Patch, SoftmaxAttention},
};

#[derive(Clone, Debug)]
pub(crate) enum Mixer {
    Linear(Box<LinearMixer>),
    Gla(Box<Gla>),
    DeltaNet(Box<DeltaNet>),
    GatedDeltaNet(Box<GatedDeltaNet>),
    Kda(Box<Kda>),
    Retention(Box<Retention>),
    ShortConv(Box<ShortConv>),
    Mamba(Box<Mamba>),
    Mamba2(Box<Mamba2>),
    Rwkv7(Box<Rwkv7>),
    Softmax(Box<Attention>),
    Sparse(Box<SparseAttention>),
    Latent(Box<LatentAttention>),
}

/// Evaluates an expression for whichever kind a [`Mixer`] is.
macro_rules! each_kind {
    ($mixer:expr, |$kind:ident| $body:expr) => {
        match $mixer {
            Mixer::Linear($kind) => $body,
            Mixer::Gla($kind) => $body,
            Mixer::DeltaNet($kind) => $body,
            Mixer::GatedDeltaNet($kind) => $body,
            Mixer::Kda($kind) => $body,
            Mixer::Retention($kind) => $body,
            Mixer::ShortConv($kind) => $body,
            Mixer::Mamba($kind) => $body,
            Mixer::Mamba2($kind) => $body,
            Mixer::Rwkv7($kind) => $body,
            Mixer::Softmax($kind) => $body,
            Mixer::Sparse($kind) => $body,
            Mixer::Latent($kind) => $body,
        }
    };
}

impl Mixer {
    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        each_kind!(self, |mixer| mixer.forward(exec, residual, sequences));
    }

    /// Those of its matrix products, convolutions and recurrence. Softmax attention adds more for each cached key.
    pub fn flops_per_token(&self) -> usize {
        each_kind!(self, |mixer| mixer.flops_per_token())
    }

    #[cfg(feature = "cli")]
    pub fn name(&self) -> &'static str {
        match self {
            Self::Linear(_) => "linear attention",
            Self::Gla(_) => "gated linear attention",
            Self::DeltaNet(_) => "DeltaNet",
            Self::GatedDeltaNet(_) => "Gated DeltaNet",
            Self::Kda(_) => "Kimi delta attention",
            Self::Retention(_) => "retention",
            Self::ShortConv(_) => "short convolution",
            Self::Mamba(_) => "Mamba-1",
            Self::Mamba2(_) => "Mamba-2",
            Self::Rwkv7(_) => "RWKV-7",
            Self::Softmax(_) => "softmax attention",
            Self::Sparse(_) => "sparse attention",
            Self::Latent(_) => "latent attention",
        }
    }

    pub fn layout(&self) -> HeadLayout {
        match self {
            Self::Linear(mixer) => mixer.layout,
            Self::Gla(mixer) => mixer.layout,
            Self::DeltaNet(mixer) => mixer.layout,
            Self::GatedDeltaNet(mixer) => mixer.layout,
            Self::Kda(mixer) => mixer.layout,
            Self::Retention(mixer) => mixer.layout,
            Self::ShortConv(mixer) => mixer.layout(),
            Self::Mamba(mixer) => mixer.layout,
            Self::Mamba2(mixer) => mixer.layout,
            Self::Rwkv7(mixer) => mixer.layout,
            Self::Softmax(mixer) => mixer.operator.layout(),
            Self::Sparse(mixer) => mixer.attention.operator.layout(),
            Self::Latent(mixer) => mixer.operator.layout(),
        }
    }

    /// The operator of any kind of softmax attention.
    pub fn softmax(&self) -> Option<SoftmaxAttention> {
        match self {
            Self::Softmax(mixer) => Some(mixer.operator),
            Self::Sparse(mixer) => Some(mixer.attention.operator),
            Self::Latent(mixer) => Some(mixer.operator),
            _ => None,
        }
    }

    fn indexer(&self) -> Option<&Indexer> {
        match self {
            Self::Sparse(mixer) => Some(&mixer.indexer),
            Self::Latent(mixer) => mixer.indexer.as_ref(),
            _ => None,
        }
    }

    /// What grows with a stream, in the order of its state.
    pub fn caches(&self) -> impl Iterator<Item = CacheLayout> {
        let own = self.softmax().map(|operator| operator.cache_layout());
        own.into_iter().chain(self.indexer().map(Indexer::cache_layout))
    }

    /// About the most floats of scratch memory that a token needs at once.
    pub fn scratch_per_token(&self) -> usize {
        let layout = self.layout();
        let qkv_and_output = layout.query_width() + layout.key_width() + layout.value_width() + layout.output_width();
        let index = self.indexer().map_or(0, |indexer| indexer.q_proj.outputs() + indexer.sparsity.top_groups);
        index + qkv_and_output * if matches!(self, Self::Rwkv7(_) | Self::Mamba(_)) { 5 } else { 2 }
    }

    /// In the order of their histories in a state.
    pub fn convolutions(&self) -> &[Convolution] {
        match self {
            Self::Gla(mixer) => mixer.conv.as_slice(),
            Self::DeltaNet(mixer) => mixer.conv.as_slice(),
            Self::GatedDeltaNet(mixer) => mixer.conv.as_slice(),
            Self::Kda(mixer) => mixer.conv.as_slice(),
            Self::Retention(mixer) => mixer.conv.as_slice(),
            Self::ShortConv(mixer) => std::slice::from_ref(&mixer.conv),
            Self::Mamba(mixer) => std::slice::from_ref(&mixer.conv),
            Self::Mamba2(mixer) => mixer.conv.as_slice(),
            Self::Rwkv7(mixer) => std::slice::from_ref(&mixer.shift.difference),
            Self::Linear(_) | Self::Softmax(_) | Self::Sparse(_) | Self::Latent(_) => &[],
        }
    }

    pub fn is_bidirectional(&self) -> bool {
        matches!(self, Self::Linear(mixer) if mixer.operator.mode == Mode::Bidirectional)
    }

    /// A sequence that is cut at multiples of this gives the same bits as a whole one.
    pub fn chunk(&self, chunk_size: usize) -> usize {
        if let Self::Linear(mixer) = self { mixer.operator.chunk(chunk_size) } else { chunk_size }
    }
}

impl From<Attention> for Mixer {
    fn from(attention: Attention) -> Self {
        Self::Softmax(attention.into())
    }
}

fn flops_of<const N: usize>(projections: [Option<Projection<'_>>; N]) -> usize {
    projections.into_iter().flatten().map(Projection::flops_per_row).sum()
}

/// What most mixers do with each head of their output: `norm(out) · activation(gate)`. An empty `gate` is none.
fn gated_norm(exec: Exec, norm: &Norm, activation: Pointwise, gate: &[f32]) -> impl Fn(&mut Patch<'_>) + Sync {
    move |out| {
        norm.write_from(exec, out.cols().start, None, out.values.reborrow());
        if !gate.is_empty() {
            let gate = out.of(gate);
            activation.gate(exec, out.values.reborrow(), gate);
        }
    }
}
