//! The feed-forward half of a block, which treats each token by itself.

mod experts;
mod mlp;

pub(crate) use experts::Experts;
pub(crate) use mlp::Mlp;

use super::Target;
use crate::exec::Exec;

#[derive(Clone, Debug)]
pub(crate) enum Ffn {
    Dense(Box<Mlp>),
    Experts(Box<Experts>),
}

impl Ffn {
    pub fn flops_per_token(&self) -> usize {
        match self {
            Self::Dense(mlp) => mlp.flops_per_token(),
            Self::Experts(experts) => experts.flops_per_token(),
        }
    }

    /// The floats of scratch memory that a token needs.
    pub fn scratch_per_token(&self) -> usize {
        match self {
            Self::Dense(mlp) => mlp.down().inputs(),
            Self::Experts(experts) => experts.scratch_per_token(),
        }
    }

    /// `y += self(x)`.
    pub(super) fn add_to(&self, exec: Exec, x: &[f32], y: &mut [f32]) {
        match self {
            Self::Dense(mlp) => mlp.forward(exec, x, Target::Add(y)),
            Self::Experts(experts) => experts.add_to(exec, x, y),
        }
    }
}

impl From<Mlp> for Ffn {
    fn from(mlp: Mlp) -> Self {
        Self::Dense(mlp.into())
    }
}
