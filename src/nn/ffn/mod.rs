//! The feed-forward networks. All but RWKV's and the n-grams treat each token by itself.

mod experts;
mod mlp;
mod ngrams;
mod router;

pub(crate) use experts::Experts;
pub(crate) use mlp::Mlp;
pub(crate) use ngrams::{HeadRows, NgramLayer, NgramTable};
pub(crate) use router::{Router, Scoring};

use super::{Convolution, Residual, Sequences, TokenShift};
use crate::exec::Exec;

#[derive(Clone, Debug)]
pub(crate) enum Ffn {
    Dense(Box<Mlp>),
    Experts(Box<Experts>),
    /// RWKV's channel mixing.
    Shifted(Box<(TokenShift<1>, Mlp)>),
    Ngrams(Box<NgramLayer>),
}

impl Ffn {
    pub fn flops_per_token(&self) -> usize {
        match self {
            Self::Dense(mlp) => mlp.flops_per_token(),
            Self::Experts(experts) => experts.flops_per_token(),
            Self::Shifted(parts) => parts.1.flops_per_token(),
            Self::Ngrams(layer) => layer.flops_per_token(),
        }
    }

    /// The floats of scratch memory that a token needs.
    pub fn scratch_per_token(&self) -> usize {
        match self {
            Self::Dense(mlp) => mlp.down().inputs(),
            Self::Experts(experts) => experts.scratch_per_token(),
            Self::Shifted(parts) => parts.1.down().inputs() + 2 * parts.1.down().outputs(),
            Self::Ngrams(layer) => layer.key_proj.inputs() + 4 * layer.key_proj.outputs(),
        }
    }

    /// Those whose history a stream must keep.
    pub fn convolutions(&self) -> &[Convolution] {
        match self {
            Self::Shifted(parts) => std::slice::from_ref(&parts.0.difference),
            Self::Ngrams(layer) => &layer.convolutions,
            Self::Dense(_) | Self::Experts(_) => &[],
        }
    }

    /// How many times as many weights it has as one token reads.
    pub fn sparsity(&self) -> usize {
        if let Self::Experts(ffn) = self { ffn.experts.len() / ffn.router.top_k } else { 1 }
    }

    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        match self {
            Self::Dense(mlp) => {
                let hidden = mlp.hidden(exec, residual.input());
                mlp.down().write(exec, &hidden, residual.output());
            }
            Self::Experts(experts) => experts.forward(exec, residual),
            Self::Ngrams(layer) => layer.forward(exec, residual, sequences),
            Self::Shifted(parts) => {
                let [blended] = parts.0.forward(exec, residual.input(), sequences);
                parts.1.forward(exec, (&blended).into(), residual.output());
            }
        }
    }
}

impl From<Mlp> for Ffn {
    fn from(mlp: Mlp) -> Self {
        Self::Dense(mlp.into())
    }
}

impl From<Experts> for Ffn {
    fn from(experts: Experts) -> Self {
        Self::Experts(experts.into())
    }
}
