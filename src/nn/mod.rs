//! The parts that models are made of. A [`Block`] is a list of branches. Each is a norm with a [`Mixer`], which mixes
//! tokens, or with an [`Ffn`], which does not.

mod block;
mod convolution;
mod draft_block;
mod elementwise;
pub(crate) mod ends;
mod factored;
pub(crate) mod ffn;
pub(crate) mod hyper;
mod input;
mod journal;
mod linear;
pub(crate) mod mixer;
mod norm;
mod project;
mod residual;
mod rope;
mod sequences;
mod shift;
mod state;
mod swiglu_limits;

pub use block::Placement;
pub(crate) use block::{Block, Branch, Layer, NormOn};
pub(crate) use convolution::{Convolution, QkvConvolution};
pub(crate) use draft_block::DraftBlock;
pub(crate) use elementwise::Pointwise;
pub(crate) use factored::Factored;
pub(crate) use ffn::Ffn;
use input::Activations;
pub(crate) use input::Input;
pub use linear::Linear;
pub(crate) use linear::LowRank;
pub(crate) use mixer::Mixer;
pub use norm::Norm;
pub(crate) use project::work;
use residual::Residual;
pub(crate) use residual::Target;
pub(crate) use rope::Rope;
pub(crate) use sequences::{Role, Sequences};
pub(crate) use shift::TokenShift;
pub(crate) use state::{LayerState, Stream};
pub(crate) use swiglu_limits::SwiGluLimits;
