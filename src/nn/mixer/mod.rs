//! The layers that mix tokens. Each kind has a file, whose `forward` is its whole computation.
//!
//! `x` is a block of tokens, `[rows, d_model]`. Queries, keys and values are `[rows, heads × head width]`.

mod attention;
mod delta_net;
mod gated_delta_net;
mod gla;
mod linear;

pub(crate) use attention::Attention;
pub(crate) use delta_net::{Beta, DeltaNet};
pub(crate) use gated_delta_net::GatedDeltaNet;
pub(crate) use gla::Gla;
use linattn_kernels::{Arena, StateShape};
pub(crate) use linear::{FeatureLayer, LinearMixer, QkFeatures};

use super::{LayerState, Linear, QkvConvolution, Sequences, Target};
use crate::{
    AttentionState, Mode, Precision, Result,
    exec::{Exec, memory},
    ops::HeadLayout,
};

#[derive(Clone, Debug)]
pub(crate) enum Mixer {
    Linear(Box<LinearMixer>),
    Gla(Box<Gla>),
    DeltaNet(Box<DeltaNet>),
    GatedDeltaNet(Box<GatedDeltaNet>),
    Softmax(Box<Attention>),
}

/// Evaluates an expression for whichever kind a [`Mixer`] is.
macro_rules! each_kind {
    ($mixer:expr, |$kind:ident| $body:expr) => {
        match $mixer {
            Mixer::Linear($kind) => $body,
            Mixer::Gla($kind) => $body,
            Mixer::DeltaNet($kind) => $body,
            Mixer::GatedDeltaNet($kind) => $body,
            Mixer::Softmax($kind) => $body,
        }
    };
}

impl Mixer {
    pub(super) fn forward(&self, exec: Exec, x: &[f32], sequences: &mut Sequences, y: Target<'_>) {
        each_kind!(self, |mixer| mixer.forward(exec, x, sequences, y));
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
            Self::Softmax(_) => "softmax attention",
        }
    }

    pub fn d_model(&self) -> usize {
        each_kind!(self, |mixer| mixer.o_proj.outputs())
    }

    pub fn layout(&self) -> HeadLayout {
        match self {
            Self::Linear(mixer) => mixer.layout,
            Self::Gla(mixer) => mixer.layout,
            Self::DeltaNet(mixer) => mixer.layout,
            Self::GatedDeltaNet(mixer) => mixer.layout,
            Self::Softmax(mixer) => {
                let (heads, width) = (mixer.operator.kv_heads, mixer.operator.head_dim);
                HeadLayout::new(
                    [mixer.operator.query_heads, heads, heads],
                    StateShape { key_dim: width, value_dim: width },
                )
            }
        }
    }

    pub fn convolution(&self) -> Option<&QkvConvolution> {
        match self {
            Self::Gla(mixer) => Some(&mixer.conv),
            Self::DeltaNet(mixer) => Some(&mixer.conv),
            Self::GatedDeltaNet(mixer) => Some(&mixer.conv),
            Self::Linear(_) | Self::Softmax(_) => None,
        }
    }

    pub fn is_bidirectional(&self) -> bool {
        matches!(self, Self::Linear(mixer) if mixer.operator.mode == Mode::Bidirectional)
    }

    /// A sequence that is cut at multiples of this gives the same bits as a whole one.
    pub fn chunk(&self, exec: Exec) -> usize {
        if let Self::Linear(mixer) = self { mixer.operator.chunk(exec) } else { exec.chunk_size }
    }

    fn history_len(&self) -> usize {
        self.convolution().map_or(0, QkvConvolution::history_len)
    }

    pub fn new_state(&self, precision: Precision, arena: &mut Arena) -> Result<LayerState> {
        let layout = self.layout();
        Ok(match self {
            Self::Linear(_) => LayerState::Linear(AttentionState::zeros_in(arena, layout.value_heads, layout.shape)?),
            Self::Softmax(mixer) => LayerState::Softmax(mixer.operator.new_cache(precision)),
            _ => LayerState::Gated {
                matrices: memory::buffer_in(arena, "a state", layout.state_dims().iter().product())?,
                history: memory::buffer_in(arena, "a state", self.history_len())?,
            },
        })
    }

    /// The number of floats in the plain form of a fixed-size state.
    pub fn state_len(&self) -> usize {
        let dims = self.layout().state_dims();
        match self {
            Self::Linear(_) => AttentionState::plain_shape(dims).iter().product(),
            Self::Softmax(_) => 0,
            _ => dims.iter().product::<usize>() + self.history_len(),
        }
    }
}

fn flops_of<const N: usize>(linears: [Option<&Linear>; N]) -> usize {
    linears.into_iter().flatten().map(Linear::flops_per_row).sum()
}
