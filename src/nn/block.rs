use linattn_kernels::Arena;
use serde::Deserialize;

use super::{Convolution, Ffn, LayerState, Mixer, Norm, Role, Sequences, Target, elementwise::add_scaled};
use crate::{
    AttentionState, Precision, Result,
    exec::{Exec, Scratch, memory},
};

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

/// Where a block applies its norms: as a [`Placement`] says, or in a way that only some language models have.
#[derive(Clone, Copy, Debug)]
pub(crate) enum NormOn {
    /// `x + f(n(x))`.
    Input,
    /// `x + n(f(x))`, as in OLMo.
    Output,
    /// `n(x + f(x))`.
    Sum,
}

impl From<Placement> for NormOn {
    fn from(placement: Placement) -> Self {
        match placement {
            Placement::Pre => Self::Input,
            Placement::Post => Self::Sum,
        }
    }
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
    pub norm_on: NormOn,
    pub mixer_norm: Norm,
    /// The branches after the mixer's. Most blocks have one.
    pub ffns: Vec<(Ffn, Norm)>,
}

impl Block {
    /// The usual block: `x += mixer(mixer_norm(x))`, and then `x += ffn(ffn_norm(x))`.
    pub fn pre_norm(mixer_norm: Norm, mixer: Mixer, ffn_norm: Norm, ffn: Ffn) -> Self {
        Self::new(NormOn::Input, mixer_norm, mixer, vec![(ffn, ffn_norm)])
    }

    pub fn new(norm_on: NormOn, mixer_norm: Norm, mixer: Mixer, ffns: Vec<(Ffn, Norm)>) -> Self {
        Self { mixer, residual: Some(Residual { norm_on, mixer_norm, ffns }) }
    }

    pub fn ffns(&self) -> impl Iterator<Item = &Ffn> {
        self.residual.iter().flat_map(|residual| &residual.ffns).map(|(ffn, _)| ffn)
    }

    /// In the order of their histories in the block's state.
    pub fn convolutions(&self) -> impl Iterator<Item = &Convolution> {
        self.mixer.convolutions().iter().chain(self.ffns().filter_map(Ffn::convolution))
    }

    pub fn flops_per_token(&self) -> usize {
        self.mixer.flops_per_token() + self.ffns().map(Ffn::flops_per_token).sum::<usize>()
    }

    fn history_len(&self) -> usize {
        self.convolutions().map(Convolution::history_len).sum()
    }

    pub fn new_state(&self, precision: Precision, arena: &mut Arena) -> Result<LayerState> {
        let layout = self.mixer.layout();
        Ok(match &self.mixer {
            Mixer::Linear(_) => LayerState::Linear(AttentionState::zeros_in(arena, layout.value_heads, layout.shape)?),
            Mixer::Softmax(mixer) => LayerState::Softmax(mixer.operator.new_cache(precision)),
            _ => LayerState::Gated {
                matrices: memory::buffer_in(arena, "a state", layout.state_dims().iter().product())?,
                history: memory::buffer_in(arena, "a state", self.history_len())?,
            },
        })
    }

    /// The number of floats in the plain form of a fixed-size state.
    pub fn state_len(&self) -> usize {
        let dims = self.mixer.layout().state_dims();
        match self.mixer {
            Mixer::Linear(_) => AttentionState::plain_shape(dims).iter().product(),
            Mixer::Softmax(_) => 0,
            _ => dims.iter().product::<usize>() + self.history_len(),
        }
    }

    /// `y = self(x)`, or in place without `x`. Tokens that serve only as keys just update the streams.
    pub fn forward(&self, exec: Exec, x: Option<&[f32]>, y: &mut [f32], sequences: &mut Sequences) {
        let Some(Residual { norm_on, mixer_norm, ffns }) = &self.residual else {
            let x = x.expect("a bare mixer is a model's first layer");
            return self.mixer.forward(exec, x, sequences, Target::Overwrite(y));
        };
        if let Some(x) = x {
            y.copy_from_slice(x);
        }
        if sequences.role == Role::Keys {
            let x = if matches!(norm_on, NormOn::Input) { mixer_norm.apply(exec, y) } else { Scratch::copy_of(y) };
            return self.mixer.forward(exec, &x, sequences, Target::Add(y));
        }
        norm_on.add_branch(exec, mixer_norm, y, |x, y| self.mixer.forward(exec, x, sequences, Target::Add(y)));
        for (ffn, norm) in ffns {
            norm_on.add_branch(exec, norm, y, |x, y| ffn.add_to(exec, x, sequences, y));
        }
    }
}

impl NormOn {
    /// Takes `x` through one residual branch. `add(x, y)` does `y += f(x)`.
    fn add_branch(self, exec: Exec, norm: &Norm, x: &mut [f32], add: impl FnOnce(&[f32], &mut [f32])) {
        match self {
            Self::Input => add(&norm.apply(exec, x), x),
            Self::Output => {
                let mut branch = Scratch::new(x.len());
                branch.fill(0.0);
                add(x, &mut branch);
                norm.apply_in_place(exec, &mut branch);
                exec.map_rows(x, 1, |at, x| add_scaled(x, 1.0, &branch[at]));
            }
            Self::Sum => {
                add(&Scratch::copy_of(x), x);
                norm.apply_in_place(exec, x);
            }
        }
    }
}
