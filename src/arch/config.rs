//! The `config.json` of the model type `linattn`.

mod ends;
mod layers;
mod mixers;

use serde::{Deserialize, de::IgnoredAny};

use self::{
    ends::EndsConfig,
    mixers::{MixerConfig, MixerKinds, RopeConfig},
};
pub(super) use self::{
    ends::{InputKind, PositionKind},
    mixers::MixerKind,
};
use super::json::parse;
use crate::{Error, FeatureMap, LinearAttention, Mode, Placement, Result, error::check_eps, limits, nn::ends::Pooling};

/// The newest `format_version` of a model folder.
const FORMAT_VERSION: u64 = 2;

/// A model's architecture. It is checked when a model is built from it.
///
/// The input layer, positions, pooling, head and other mixers of format 2 are set through [`from_json`](Self::from_json).
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Config {
    pub(crate) d_model: usize,
    pub(crate) n_heads: usize,
    pub(crate) attention: LinearAttention,
    pub(crate) n_layers: usize,
    pub(crate) block: Option<BlockConfig>,
    pub(crate) mixer: MixerConfig,
    pub(crate) ends: EndsConfig,
}

/// Which norm a block uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NormKind {
    /// RMSNorm, by default with an eps of 1e-6.
    #[default]
    Rms,
    /// LayerNorm, by default with an eps of 1e-5.
    Layer,
}

/// Which feed-forward branch a block has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MlpKind {
    /// No branch, and no norm for one.
    #[default]
    None,
    /// `down(relu(up(x)))`.
    Relu,
    /// `down(gelu(up(x)))`, with the erf form of GELU.
    Gelu,
    /// `down(silu(gate(x)) · up(x))`.
    SwiGlu,
}

/// The residual block that each layer of a stack is.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object for `block`")]
#[must_use]
pub struct BlockConfig {
    pub(crate) norm: NormKind,
    pub(crate) placement: Placement,
    norm_eps: Option<f32>,
    pub(crate) mlp: MlpKind,
    d_ff: Option<usize>,
    pub(crate) final_norm: bool,
}

impl BlockConfig {
    /// A block with no MLP, in a stack with no final norm.
    pub fn new(norm: NormKind, placement: Placement) -> Self {
        Self { norm, placement, ..Self::default() }
    }

    /// Sets the eps of every norm.
    pub fn with_norm_eps(self, eps: f32) -> Self {
        Self { norm_eps: Some(eps), ..self }
    }

    /// Adds a feed-forward branch of hidden width `d_ff`.
    pub fn with_mlp(self, mlp: MlpKind, d_ff: usize) -> Self {
        Self { mlp, d_ff: Some(d_ff), ..self }
    }

    /// Sets whether a norm follows the last block.
    pub fn with_final_norm(self, final_norm: bool) -> Self {
        Self { final_norm, ..self }
    }

    pub(crate) fn norm_eps(&self) -> f32 {
        self.norm_eps.unwrap_or(if self.norm == NormKind::Rms { 1e-6 } else { 1e-5 })
    }

    /// The hidden width, or 0 without an MLP.
    pub(crate) fn d_ff(&self, d_model: usize) -> usize {
        if self.mlp == MlpKind::None { 0 } else { self.d_ff.unwrap_or(4 * d_model) }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    #[serde(rename = "model_type")]
    _model_type: IgnoredAny,
    #[serde(rename = "format_version")]
    _format_version: Option<IgnoredAny>,
    d_model: usize,
    n_heads: usize,
    mode: Option<Mode>,
    feature_map: Option<FeatureMap>,
    normalize: Option<bool>,
    eps: Option<f32>,
    n_layers: Option<usize>,
    block: Option<BlockConfig>,
    input: Option<InputKind>,
    positions: Option<PositionKind>,
    pooling: Option<Pooling>,
    d_out: Option<usize>,
    mixer: Option<MixerKinds>,
    head_dim: Option<usize>,
    value_dim: Option<usize>,
    rope: Option<RopeConfig>,
    conv_size: Option<usize>,
    output_gate: Option<bool>,
}

impl Config {
    /// One bare attention layer with the default operator.
    pub fn new(d_model: usize, n_heads: usize) -> Self {
        let (mixer, ends) = Default::default();
        Self { d_model, n_heads, attention: LinearAttention::new(), n_layers: 1, block: None, mixer, ends }
    }

    /// Sets the operator of every layer.
    pub fn with_attention(self, attention: LinearAttention) -> Self {
        Self { attention, ..self }
    }

    /// Makes it a stack of `n_layers` residual blocks.
    pub fn with_blocks(self, n_layers: usize, block: BlockConfig) -> Self {
        Self { n_layers, block: Some(block), ..self }
    }

    /// The `model_type` has been checked.
    pub(super) fn from_own_json(text: &str, format_version: Option<u64>) -> Result<Self> {
        let version = format_version.unwrap_or(1);
        if !(1..=FORMAT_VERSION).contains(&version) {
            let reason = format!("format_version {version} is not supported; this release reads 1 to {FORMAT_VERSION}");
            return Err(Error::format(reason));
        }
        let fields: Fields = parse(text)?;
        let default = LinearAttention::new();
        let attention = LinearAttention {
            mode: fields.mode.unwrap_or(default.mode),
            feature_map: fields.feature_map.unwrap_or(default.feature_map),
            normalize: fields.normalize.unwrap_or(default.normalize),
            eps: fields.eps.unwrap_or(default.eps),
        };
        let Fields { input, positions, pooling, d_out, head_dim, value_dim, rope, conv_size, .. } = fields;
        let (ends, output_gate) = (EndsConfig { input, positions, pooling, d_out }, fields.output_gate == Some(true));
        let mixer = MixerConfig { kinds: fields.mixer, head_dim, value_dim, rope, conv_size, output_gate };
        if version < 2 && (ends != EndsConfig::default() || mixer != MixerConfig::default()) {
            return Err(Error::format(
                "input, positions, pooling, d_out, mixer, head_dim, value_dim, rope, conv_size and output_gate need \
                 \"format_version\": 2",
            ));
        }
        let Fields { d_model, n_heads, n_layers, block, .. } = fields;
        let config = Self { d_model, n_heads, attention, n_layers: n_layers.unwrap_or(1), block, mixer, ends };
        config.check().map(|()| config)
    }

    /// The width of a token inside the stack.
    pub fn d_model(&self) -> usize {
        self.d_model
    }

    /// Heads per layer.
    pub fn n_heads(&self) -> usize {
        self.n_heads
    }

    /// The number of layers.
    pub fn n_layers(&self) -> usize {
        self.n_layers
    }

    /// The values that a token of input has: 1 for a token id.
    pub fn input_width(&self) -> usize {
        match self.ends.input {
            None => self.d_model,
            Some(InputKind::Linear { width }) => width,
            Some(InputKind::Embedding { .. }) => 1,
        }
    }

    /// The number of token ids, if the model takes ids and not vectors.
    pub fn vocab_size(&self) -> Option<usize> {
        if let Some(InputKind::Embedding { vocab_size }) = self.ends.input { Some(vocab_size) } else { None }
    }

    /// The values in a row of output.
    pub fn output_width(&self) -> usize {
        self.ends.d_out.unwrap_or(self.d_model)
    }

    /// Whether the output has a row for each sequence, and not for each token.
    pub fn is_pooled(&self) -> bool {
        self.ends.pooling.is_some()
    }

    /// The number of values in all the matrices, but for the small ones of gates.
    pub(crate) fn weights(&self) -> u64 {
        let mlp = self
            .block
            .as_ref()
            .map_or(0, |block| block.d_ff(self.d_model) * if block.mlp == MlpKind::SwiGlu { 3 } else { 2 });
        let attention = 2 * (self.layout().key_width() + self.layout().value_width());
        let ends: usize = self.ends.sizes().map(|(_, size)| size).sum();
        self.d_model as u64 * (self.n_layers as u64 * (attention + mlp) as u64 + ends as u64)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { d_model, n_heads, n_layers, .. } = *self;
        limits::positive("d_model", d_model, limits::MAX_WIDTH)?;
        limits::positive("n_heads", n_heads, limits::MAX_WIDTH)?;
        limits::positive("n_layers", n_layers, limits::MAX_LAYERS)?;
        self.check_mixers()?;
        self.ends.check()?;
        check_eps("eps", self.attention.eps)?;
        match &self.block {
            None if n_layers > 1 => return Err(Error::invalid(format!("n_layers is {n_layers}, which needs a block"))),
            None => {}
            Some(block) => {
                check_eps("norm_eps", block.norm_eps())?;
                if block.mlp != MlpKind::None {
                    limits::positive("d_ff", block.d_ff(d_model), limits::MAX_WIDTH)?;
                }
            }
        }
        limits::at_most("the number of weights", self.weights(), limits::MAX_WEIGHTS)
    }
}
