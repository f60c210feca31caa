use serde::Deserialize;

use super::{Ffn, Mixer, Norm, Role, Sequences, Target};
use crate::exec::{Exec, Scratch};

/// Where a block applies the norm n of a branch f.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Placement {
    /// `x + f(n(x))`.
    #[default]
    Pre,
    /// `n(x + f(x))`.
    Post,
}

/// One layer of a model. The blocks of one model may differ.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    pub mixer: Mixer,
    /// Without it, the block is its mixer alone, and the only one of its model.
    pub residual: Option<Residual>,
}

/// What a residual block adds to its mixer.
#[derive(Clone, Debug)]
pub(crate) struct Residual {
    pub placement: Placement,
    pub mixer_norm: Norm,
    pub ffn: Option<(Ffn, Norm)>,
}

impl Block {
    /// The usual block: `x += mixer(mixer_norm(x))`, and then `x += ffn(ffn_norm(x))`.
    pub fn pre_norm(mixer_norm: Norm, mixer: Mixer, ffn_norm: Norm, ffn: Ffn) -> Self {
        Self { mixer, residual: Some(Residual { placement: Placement::Pre, mixer_norm, ffn: Some((ffn, ffn_norm)) }) }
    }

    pub fn ffn(&self) -> Option<&Ffn> {
        self.residual.as_ref()?.ffn.as_ref().map(|(ffn, _)| ffn)
    }

    pub fn flops_per_token(&self) -> usize {
        self.mixer.flops_per_token() + self.ffn().map_or(0, Ffn::flops_per_token)
    }

    /// `y = self(x)`, or in place without `x`. Tokens that serve only as keys just update the streams.
    pub fn forward(&self, exec: Exec, x: Option<&[f32]>, y: &mut [f32], sequences: &mut Sequences) {
        let Some(Residual { placement, mixer_norm, ffn }) = &self.residual else {
            let x = x.expect("a bare mixer is a model's first layer");
            return self.mixer.forward(exec, x, sequences, Target::Overwrite(y));
        };
        if let Some(x) = x {
            y.copy_from_slice(x);
        }
        let before = |norm: &Norm, y: &[f32]| match placement {
            Placement::Pre => norm.apply(exec, y),
            Placement::Post => Scratch::copy_of(y),
        };
        let after = |norm: &Norm, y: &mut [f32]| match placement {
            Placement::Pre => {}
            Placement::Post => norm.apply_in_place(exec, y),
        };

        self.mixer.forward(exec, &before(mixer_norm, y), sequences, Target::Add(y));
        if sequences.role == Role::Keys {
            return;
        }
        after(mixer_norm, y);
        if let Some((ffn, norm)) = ffn {
            ffn.add_to(exec, &before(norm, y), y);
            after(norm, y);
        }
    }
}
