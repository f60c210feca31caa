//! What the architecture of a language model provides.

use serde::{Deserialize, de::DeserializeOwned};

use super::Fields;
use crate::{
    Norm, Result, limits,
    nn::{Block, DraftBlock, hyper::ResidualStreams},
    weights::Weights,
};

/// What an architecture makes of its config.
pub(super) struct Decoder {
    pub vocab_size: usize,
    pub d_model: usize,
    pub n_layers: usize,
    /// Whether the embeddings are also the head.
    pub tied: bool,
    /// The name of the embeddings' module.
    pub embeddings: &'static str,
    /// The start and the end token, if the config names none.
    pub default_token_ids: [Option<i64>; 2],
    /// The most tokens that a stream may have.
    pub context_length: Option<u64>,
    pub blocks: Box<dyn Blocks>,
}

/// How an architecture makes its layers from named weights.
pub(super) trait Blocks: Send {
    /// Skips the tensors that the language model does not use, and reads any that all its blocks share.
    fn prepare(&mut self, _weights: &mut Weights<'_>) -> Result<()> {
        Ok(())
    }

    /// The block of the layer `index`, whose tensors' names start with `layer` and a dot.
    fn block(&self, weights: &mut Weights<'_>, layer: &str, index: usize) -> Result<Block>;

    /// The draft block, if the architecture has one. `weights` has only the tensors that may belong to it.
    fn draft_block(&self, _weights: &mut Weights<'_>) -> Result<Option<DraftBlock>> {
        Ok(None)
    }

    /// A norm as wide as the model.
    fn norm(&self, weights: &mut Weights<'_>, module: &str) -> Result<Norm>;

    /// The name of the last norm's module.
    fn final_norm(&self) -> &'static str {
        "norm"
    }

    /// `root` is what the names of the backbone's tensors start with.
    fn adjustments(&self, _weights: &mut Weights<'_>, _root: &str) -> Result<Adjustments> {
        Ok(Adjustments::PLAIN)
    }
}

/// What some architectures do before the blocks and after the head.
#[derive(Clone)]
pub(super) struct Adjustments {
    pub embedding_scale: f32,
    pub embedding_norm: Option<Norm>,
    pub logit_scale: f32,
    /// If the blocks have several residual streams.
    pub streams: Option<ResidualStreams>,
}

impl Adjustments {
    pub(super) const PLAIN: Self = Self { embedding_scale: 1.0, embedding_norm: None, logit_scale: 1.0, streams: None };
}

/// `num_hidden_layers`.
pub(super) fn layer_count(fields: &mut Fields, default: usize) -> Result<usize> {
    let layers = fields.size("num_hidden_layers", default)?;
    limits::positive("num_hidden_layers", layers, limits::MAX_LAYERS).map(|()| layers)
}

/// What a layer of a hybrid mixes tokens with.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum LayerType {
    #[serde(alias = "mamba")]
    LinearAttention,
    #[serde(alias = "attention")]
    FullAttention,
}

/// The field `layer_types`. Without it, `is_full` picks the layers of full attention.
pub(super) fn layer_types(
    fields: &mut Fields,
    n_layers: usize,
    is_full: impl Fn(usize) -> bool,
) -> Result<Vec<LayerType>> {
    listed_layers(
        fields,
        n_layers,
        |layer| if is_full(layer) { LayerType::FullAttention } else { LayerType::LinearAttention },
    )
}

/// The field `layer_types`, for any kinds of layers.
pub(super) fn listed_layers<T: DeserializeOwned>(
    fields: &mut Fields,
    n_layers: usize,
    default: impl Fn(usize) -> T,
) -> Result<Vec<T>> {
    Ok(fields.for_each_layer("layer_types", n_layers)?.unwrap_or_else(|| (0..n_layers).map(default).collect()))
}

/// For a model whose attention is always sparse, which `layer_types` may say in several ways.
pub(super) fn read_sparse_as_full(fields: &mut Fields) -> Result<()> {
    const SPARSE: [&str; 3] = ["indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention"];
    let listed: Option<Vec<String>> = fields.take("layer_types")?.flatten();
    let plain = |name: String| if SPARSE.contains(&name.as_str()) { "full_attention".into() } else { name };
    fields.set("layer_types", listed.map(|names| names.into_iter().map(plain).collect::<Vec<_>>()));
    Ok(())
}

/// The number of residual streams, in the field `name`.
pub(super) fn stream_count(fields: &mut Fields, name: &'static str, d_model: usize) -> Result<usize> {
    let count = fields.size(name, 4)?;
    let width = count as u64 * d_model as u64;
    limits::at_most("the width of all residual streams together", width, limits::MAX_WIDTH as u64).map(|()| count)
}
