use linattn_kernels::Arena;
use serde::Deserialize;

use super::{
    Convolution, Ffn, Input, LayerState, Mixer, Norm, Residual, Role, Sequences, Target, elementwise::add_scaled,
    hyper::HyperConnection,
};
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

/// Where a branch applies its norm: as a [`Placement`] says, or in a way that only some language models have.
#[derive(Clone, Copy, Debug)]
pub(crate) enum NormOn {
    /// `x + f(n(x))`.
    Input,
    /// `x + f(n(x)) + g(m(x))`, for two branches in a row that both have this, as in Falcon-H1.
    SharedInput,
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

/// What a config calls a layer. The blocks of one model may differ.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    /// They run one after another.
    pub branches: Vec<Branch>,
}

/// A layer whose result is added to the residual stream.
#[derive(Clone, Debug)]
pub(crate) struct Branch {
    pub layer: Layer,
    /// Without this or a `connection` there is no residual stream, and the branch is the only one of its model.
    pub norm: Option<(NormOn, Norm)>,
    /// In place of the norm, in a model with several residual streams.
    pub connection: Option<Box<HyperConnection>>,
    /// A second norm m beside one on [`NormOn::Input`], for `x + m(f(n(x)))`.
    pub output_norm: Option<Norm>,
}

#[derive(Clone, Debug)]
pub(crate) enum Layer {
    Mixer(Mixer),
    Ffn(Ffn),
}

impl Block {
    pub fn new(branches: impl IntoIterator<Item = Branch>) -> Self {
        Self { branches: branches.into_iter().collect() }
    }

    /// The usual block: `x += mixer(mixer_norm(x))`, and then `x += ffn(ffn_norm(x))`.
    pub fn pre_norm(mixer_norm: Norm, mixer: Mixer, ffn_norm: Norm, ffn: Ffn) -> Self {
        Self::new([Branch::new(NormOn::Input, mixer_norm, mixer), Branch::new(NormOn::Input, ffn_norm, ffn)])
    }
}

impl From<Mixer> for Layer {
    fn from(mixer: Mixer) -> Self {
        Self::Mixer(mixer)
    }
}

impl From<Ffn> for Layer {
    fn from(ffn: Ffn) -> Self {
        Self::Ffn(ffn)
    }
}

impl Branch {
    pub fn new(norm_on: NormOn, norm: Norm, layer: impl Into<Layer>) -> Self {
        Self { layer: layer.into(), norm: Some((norm_on, norm)), output_norm: None, connection: None }
    }

    pub fn bare(mixer: Mixer) -> Self {
        Self { layer: mixer.into(), norm: None, output_norm: None, connection: None }
    }

    pub fn connected(connection: HyperConnection, layer: impl Into<Layer>) -> Self {
        Self { layer: layer.into(), norm: None, output_norm: None, connection: Some(connection.into()) }
    }

    pub fn mixer(&self) -> Option<&Mixer> {
        if let Layer::Mixer(mixer) = &self.layer { Some(mixer) } else { None }
    }

    /// In the order of their histories in the branch's state.
    pub fn convolutions(&self) -> &[Convolution] {
        match &self.layer {
            Layer::Mixer(mixer) => mixer.convolutions(),
            Layer::Ffn(ffn) => ffn.convolutions(),
        }
    }

    pub fn flops_per_token(&self) -> usize {
        let layer = match &self.layer {
            Layer::Mixer(mixer) => mixer.flops_per_token(),
            Layer::Ffn(ffn) => ffn.flops_per_token(),
        };
        layer + self.connection.as_ref().map_or(0, |connection| connection.flops_per_token())
    }

    /// About the most floats of scratch memory that a token needs at once.
    pub fn scratch_per_token(&self) -> usize {
        match &self.layer {
            Layer::Mixer(mixer) => mixer.scratch_per_token(),
            Layer::Ffn(ffn) => ffn.scratch_per_token(),
        }
    }

    /// The floats in the matrices and in the history of a [`LayerState::Gated`].
    fn gated_lens(&self) -> [usize; 2] {
        let matrices = self.mixer().map_or(0, |mixer| mixer.layout().state_dims().iter().product());
        [matrices, self.convolutions().iter().map(Convolution::history_len).sum()]
    }

    pub fn new_state(&self, precision: Precision, arena: &mut Arena) -> Result<LayerState> {
        let mut caches = self.mixer().into_iter().flat_map(Mixer::caches).map(|layout| layout.new_cache(precision));
        match (caches.next(), caches.next()) {
            (Some(cache), Some(index)) => return Ok(LayerState::Indexed([cache, index].into())),
            (Some(cache), None) => return Ok(LayerState::Softmax(cache)),
            _ => {}
        }
        Ok(match self.mixer() {
            Some(Mixer::Linear(mixer)) => {
                LayerState::Linear(AttentionState::zeros_in(arena, mixer.layout.value_heads, mixer.layout.shape)?)
            }
            None if self.convolutions().is_empty() => LayerState::Stateless,
            _ => {
                let [matrices, history] = self.gated_lens().map(|len| memory::buffer_in(arena, "a state", len));
                LayerState::Gated { matrices: matrices?, history: history? }
            }
        })
    }

    /// The number of floats in the plain form of a fixed-size state.
    pub fn state_len(&self) -> usize {
        match self.mixer() {
            Some(Mixer::Linear(mixer)) => AttentionState::plain_shape(mixer.layout.state_dims()).iter().product(),
            Some(mixer) if mixer.softmax().is_some() => 0,
            _ => self.gated_lens().iter().sum(),
        }
    }

    /// `y = self(x)`, or in place without `x`. Tokens that serve only as keys just update the streams.
    pub fn forward(&self, exec: Exec, x: Option<&[f32]>, y: &mut [f32], sequences: &mut Sequences) {
        if let Some(connection) = &self.connection {
            return connection.forward(exec, y, |residual| self.layer.forward(exec, residual, sequences));
        }
        let Some((norm_on, norm)) = &self.norm else {
            let x = x.expect("a bare mixer is a model's first layer");
            return self.layer.forward(exec, Residual::Apart { x: x.into(), y: Target::Overwrite(y) }, sequences);
        };
        if let Some(x) = x {
            y.copy_from_slice(x);
        }
        let has_output = sequences.role != Role::Keys;
        match norm_on {
            _ if !has_output && self.mixer().is_none() => {}
            NormOn::Input => match self.output_norm.as_ref().filter(|_| has_output) {
                None => self.layer.forward(exec, Residual::InPlace { x: y, norm: Some(norm) }, sequences),
                Some(after) => self.add_normed(exec, Some(norm), after, y, sequences),
            },
            NormOn::SharedInput => match sequences.shared_input.take() {
                None => {
                    sequences.shared_input = Some(Scratch::copy_of(y));
                    self.layer.forward(exec, Residual::InPlace { x: y, norm: Some(norm) }, sequences);
                }
                Some(x) => {
                    let x = Input::normed(&x, Some(norm));
                    self.layer.forward(exec, Residual::Apart { x, y: Target::Add(y) }, sequences);
                }
            },
            NormOn::Output if has_output => self.add_normed(exec, None, norm, y, sequences),
            NormOn::Output | NormOn::Sum => {
                self.layer.forward(exec, Residual::InPlace { x: y, norm: None }, sequences);
                if has_output {
                    norm.apply_in_place(exec, y);
                }
            }
        }
    }

    /// `x += after(layer(before(x)))`.
    fn add_normed(&self, exec: Exec, before: Option<&Norm>, after: &Norm, x: &mut [f32], sequences: &mut Sequences) {
        let mut branch = Scratch::new(x.len());
        let apart = Residual::Apart { x: Input::normed(x, before), y: Target::Overwrite(&mut branch) };
        self.layer.forward(exec, apart, sequences);
        after.apply_in_place(exec, &mut branch);
        exec.map_rows(x, 1, |at, x| add_scaled(x, 1.0, &branch[at]));
    }
}

impl Layer {
    fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        match self {
            Self::Mixer(mixer) => mixer.forward(exec, residual, sequences),
            Self::Ffn(ffn) => ffn.forward(exec, residual, sequences),
        }
    }
}
