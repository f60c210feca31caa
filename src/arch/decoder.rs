//! What all language models share: embeddings, blocks, a final norm and a head.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{ARCHITECTURES, Fields, Kind, Parts, gguf, parse, wrong_model_type};
use crate::{
    Error, Linear, Norm, Result, Tensors, limits,
    nn::{
        Block,
        ends::{InputEnd, InputLayer, OutputEnd, Pooling},
    },
    weights::gguf::Metadata,
    weights::{Fingerprint, LoadOptions, Weights},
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
    /// See [`Fingerprint::by_value`].
    pub fingerprint_by_value: bool,
    pub blocks: Box<dyn Blocks>,
}

/// How an architecture makes its layers from named weights.
pub(super) trait Blocks {
    /// Skips the tensors that the language model does not use, and reads any that all its blocks share.
    fn prepare(&mut self, _weights: &mut Weights<'_>) -> Result<()> {
        Ok(())
    }

    /// The block of the layer `index`, whose tensors' names start with `layer` and a dot.
    fn block(&self, weights: &mut Weights<'_>, layer: &str, index: usize) -> Result<Block>;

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
}

impl Adjustments {
    pub(super) const PLAIN: Self = Self { embedding_scale: 1.0, embedding_norm: None, logit_scale: 1.0 };
}

/// The checked config of a language model.
pub(crate) struct LanguageConfig {
    model_type: &'static str,
    decoder: Decoder,
    bos_token_id: Option<u32>,
    eos_token_ids: Vec<u32>,
    fingerprint: Fingerprint,
    is_gguf: bool,
}

pub(crate) struct LanguageParts {
    pub parts: Parts,
    pub bos_token_id: Option<u32>,
    pub eos_token_ids: Vec<u32>,
}

impl LanguageConfig {
    pub fn has_known_type(text: &str) -> Result<bool> {
        let Kind { model_type, .. } = parse(text)?;
        Ok(ARCHITECTURES.iter().any(|&(known, _)| known == model_type))
    }

    pub fn from_json(text: &str) -> Result<Self> {
        let Kind { model_type, .. } = parse(text)?;
        Self::from_fields(&model_type, parse(text)?)
    }

    pub fn from_gguf(metadata: &Metadata, tensors: &Tensors) -> Result<Self> {
        let (model_type, fields) = gguf::config(metadata, tensors)?;
        Ok(Self { is_gguf: true, ..Self::from_fields(model_type, fields)? })
    }

    fn from_fields(model_type: &str, fields: Map<String, Value>) -> Result<Self> {
        let architecture = ARCHITECTURES.iter().find(|&&(known, _)| known == model_type);
        let &(model_type, read) = architecture.ok_or_else(|| wrong_model_type(model_type))?;
        let mut fields = Fields::new(fields);
        let decoder = read(&mut fields)?;
        let [bos, eos] = decoder.default_token_ids;
        let bos_token_id = fields.token_ids("bos_token_id", bos, decoder.vocab_size)?.first().copied();
        let eos_token_ids = fields.token_ids("eos_token_id", eos, decoder.vocab_size)?;
        let mut fingerprint = fields.finish(model_type)?;
        fingerprint.by_value = decoder.fingerprint_by_value;
        Ok(Self { model_type, decoder, bos_token_id, eos_token_ids, fingerprint, is_gguf: false })
    }

    pub fn build(self, tensors: &Tensors, options: &LoadOptions) -> Result<LanguageParts> {
        let Self { model_type, mut decoder, bos_token_id, eos_token_ids, fingerprint, is_gguf } = self;
        tensors.naming_file(|| {
            let names = is_gguf.then_some(gguf::tensor_name as fn(&str) -> String);
            let mut weights = Weights::new(tensors, options, fingerprint)?.with_gguf_names(names);
            if is_gguf {
                weights.skip(Some("draft"), |name| gguf::is_past_block(name, decoder.n_layers));
            }
            decoder.blocks.prepare(&mut weights)?;
            weights.check_room()?;

            // A backbone may have been saved by itself, or beside a vision model.
            let roots = ["model.", "", "backbone.", "model.language_model.", "language_model."];
            let root = roots.into_iter().find(|root| weights.has(&format!("{root}{}", decoder.embeddings)));
            let root = root.unwrap_or(roots[0]);
            let [embeddings, head] = decoder.embeddings_and_head(&mut weights, root)?;
            let adjustments = decoder.blocks.adjustments(&mut weights, root)?;
            let block = |index| decoder.blocks.block(&mut weights, &format!("{root}layers.{index}"), index);
            let blocks = (0..decoder.n_layers).map(block).collect::<Result<_>>()?;
            let norm = Some(decoder.blocks.norm(&mut weights, &format!("{root}{}", decoder.blocks.final_norm()))?);

            let input = InputEnd {
                d_model: decoder.d_model,
                layer: Some(InputLayer::Embedding(embeddings)),
                scale: adjustments.embedding_scale,
                norm: adjustments.embedding_norm,
                positions: None,
            };
            let (scale, pooling) = (adjustments.logit_scale, Some(Pooling::Last));
            let output = OutputEnd { norm, scale, pooling, is_pooled: false, head: Some(head) };
            let (context_length, summary) = (decoder.context_length, weights.finish()?);
            let parts = Parts { model_type, input, blocks, output, context_length, summary };
            Ok(LanguageParts { parts, bos_token_id, eos_token_ids })
        })
    }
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
    let default = |layer| if is_full(layer) { LayerType::FullAttention } else { LayerType::LinearAttention };
    let types: Vec<_> = fields.take("layer_types")?.flatten().unwrap_or_else(|| (0..n_layers).map(default).collect());
    if types.len() != n_layers {
        return Err(Error::invalid(format!("layer_types has {} entries for {n_layers} layers", types.len())));
    }
    Ok(types)
}

impl Decoder {
    fn embeddings_and_head(&self, weights: &mut Weights<'_>, root: &str) -> Result<[Arc<Linear>; 2]> {
        let (table, shape) = (format!("{root}{}", self.embeddings), [self.vocab_size, self.d_model]);
        // A tied matrix may be stored under either name, or under both.
        let only_head = self.tied && !weights.has(&table) && weights.has("lm_head");
        let embeddings = weights.matrix(if only_head { "lm_head" } else { &table }, shape)?;
        let mut head = (!self.tied || weights.has("lm_head")).then(|| weights.matrix("lm_head", shape)).transpose()?;
        if let Some(stored) = head.as_ref().filter(|_| self.tied) {
            if stored.equals(&embeddings)? {
                head = None;
            } else {
                let warning = "tie_word_embeddings is true, but the stored lm_head differs from the embeddings, so it \
                               is used; set tie_word_embeddings to false to silence this";
                weights.summary.warnings.push(warning.into());
            }
        }
        let embeddings = Arc::new(weights.pack(embeddings)?);
        let Some(head) = head else { return Ok([embeddings.clone(), embeddings]) };
        // A token reads only one row of the embeddings.
        weights.summary.bytes_per_token = 0;
        Ok([embeddings, weights.pack(head)?.into()])
    }
}
