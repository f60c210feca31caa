//! flash-linear-attention's language models. They differ only in their attention layer, so an
//! architecture is one file that reads its fields and names its weights, and a line in `ARCHITECTURES`.

mod delta_net;
mod fields;
mod gated_deltanet;
mod gla;
mod linear_attn;
mod modules;

use std::sync::Arc;

use fields::Fields;
use modules::Modules;
use serde::Deserialize;
use serde_json::Value;

use super::{
    LanguageModel, Stack, WeightSource,
    config::{Kind, parse, wrong_model_type},
    parts::{Fingerprint, Parts},
};
use crate::{
    AttentionState, Error, Norm, Placement, Result,
    attention::HeadLayout,
    error::check_eps,
    limits,
    nn::{AttentionLayer, Layer, Mlp, Residual},
};

const ARCHITECTURES: [Architecture; 4] =
    [linear_attn::ARCHITECTURE, gla::ARCHITECTURE, delta_net::ARCHITECTURE, gated_deltanet::ARCHITECTURE];

struct Architecture {
    model_type: &'static str,
    default_layers: usize,
    /// Reads the fields of the attention layer, given `hidden_size`.
    read: fn(&mut Fields, usize) -> Result<Recipe>,
}

type Build = dyn Fn(&mut Modules<'_, '_>) -> Result<AttentionLayer>;

/// How to build the attention layer of each block.
struct Recipe {
    layout: HeadLayout,
    build: Box<Build>,
}

impl Recipe {
    fn new(layout: HeadLayout, build: impl Fn(&mut Modules<'_, '_>) -> Result<AttentionLayer> + 'static) -> Self {
        Self { layout, build: Box::new(build) }
    }
}

/// A checked `config.json`.
pub(crate) struct LanguageConfig {
    model_type: &'static str,
    vocab_size: usize,
    d_model: usize,
    d_ff: usize,
    n_layers: usize,
    norm_eps: f32,
    tied: bool,
    attention: Recipe,
    bos_token_ids: Vec<u32>,
    eos_token_ids: Vec<u32>,
    fingerprint: Fingerprint,
}

impl LanguageConfig {
    pub fn model_types() -> impl Iterator<Item = &'static str> {
        ARCHITECTURES.iter().map(|architecture| architecture.model_type)
    }

    pub fn has_known_type(text: &str) -> Result<bool> {
        let Kind { model_type, .. } = parse(text)?;
        Ok(Self::model_types().any(|known| known == model_type))
    }

    pub fn from_json(text: &str) -> Result<Self> {
        let Kind { model_type, .. } = parse(text)?;
        let architecture = ARCHITECTURES.iter().find(|architecture| architecture.model_type == model_type);
        let &Architecture { model_type, default_layers, read } =
            architecture.ok_or_else(|| wrong_model_type(&model_type))?;
        let mut fields = Fields::new(parse(text)?);
        refuse_other_layers(&mut fields)?;
        fields.choice("hidden_act", &[("swish", ()), ("silu", ())])?;

        let (d_model, vocab_size) = (fields.size("hidden_size", 2048)?, fields.size("vocab_size", 32000)?);
        let ratio = fields.number("hidden_ratio", 4.0)?;
        let by_ratio = ((d_model as f64 * ratio * 2.0 / 3.0) as usize).div_ceil(256).saturating_mul(256);
        // Early releases of fla had another name for it.
        let old_eps = fields.number("rms_norm_eps", 1e-6)?;
        let config = Self {
            model_type,
            vocab_size,
            d_model,
            d_ff: fields.size("intermediate_size", by_ratio)?,
            n_layers: fields.size("num_hidden_layers", default_layers)?,
            norm_eps: fields.number("norm_eps", old_eps)? as f32,
            tied: fields.flag("tie_word_embeddings", false)?,
            attention: read(&mut fields, d_model)?,
            bos_token_ids: token_ids(&mut fields, "bos_token_id", 1, vocab_size)?,
            eos_token_ids: token_ids(&mut fields, "eos_token_id", 2, vocab_size)?,
            fingerprint: fields.finish(model_type)?,
        };
        config.check().map(|()| config)
    }

    fn check(&self) -> Result<()> {
        let layout = self.attention.layout;
        let [heads, key_dim, value_dim] = layout.state_dims();
        check_eps("norm_eps", self.norm_eps)?;
        limits::positive("num_hidden_layers", self.n_layers, limits::MAX_LAYERS)?;
        AttentionState::check_size(heads, key_dim, value_dim)?;
        let [q, k, v, o] = [
            (layout.query_heads, key_dim),
            (layout.key_heads, key_dim),
            (heads, value_dim),
            (layout.output_heads(), value_dim),
        ]
        .map(|(heads, width)| heads as u64 * width as u64);
        limits::at_most("the width of all heads together", q.max(o), limits::MAX_WIDTH as u64)?;
        let rows = self.n_layers as u64 * (q + k + v + o + 3 * self.d_ff as u64) + self.vocab_size as u64;
        limits::at_most("the number of weights", rows * self.d_model as u64, limits::MAX_WEIGHTS)
    }

    pub fn assemble(&self, source: &mut dyn WeightSource) -> Result<LanguageModel> {
        // A backbone that was saved by itself has no `model.` in its names.
        let root = if source.shape("embeddings").is_some() { "" } else { "model." };
        let mut parts = Parts::new(source, self.fingerprint.clone());

        // The largest matrices come first: each is in memory twice while it is packed.
        let (table, shape) = (format!("{root}embeddings"), [self.vocab_size, self.d_model]);
        let (embeddings, head) = if self.tied {
            let shared = Arc::new(parts.tied([&table, "lm_head"], shape, "tie_word_embeddings")?);
            (shared.clone(), shared)
        } else {
            let embeddings = Arc::new(parts.linear(&table, shape)?);
            // A token reads only one row of these.
            parts.bytes = 0;
            (embeddings, Arc::new(parts.linear("lm_head", shape)?))
        };
        let layers = (0..self.n_layers).map(|index| self.block(&mut parts, &format!("{root}layers.{index}")));
        let layers = layers.collect::<Result<_>>()?;
        let final_norm = self.norm(&mut parts, &format!("{root}norm"))?;
        Ok(LanguageModel {
            model_type: self.model_type,
            stack: Arc::new(Stack { keeps_last_hidden: true, ..parts.into_stack(layers, Some(final_norm)) }),
            embeddings,
            head,
            bos_token_id: self.bos_token_ids.first().copied(),
            eos_token_ids: self.eos_token_ids.clone(),
        })
    }

    fn norm(&self, parts: &mut Parts<'_>, module: &str) -> Result<Norm> {
        Norm::rms(&parts.gain(module, self.d_model)?, self.norm_eps)
    }

    fn block(&self, parts: &mut Parts<'_>, layer: &str) -> Result<Layer> {
        let Self { d_model, d_ff, norm_eps, .. } = *self;
        let (prefix, layout) = (format!("{layer}.attn."), self.attention.layout);
        let attention = (self.attention.build)(&mut Modules { parts, prefix, d_model, norm_eps, layout })?;
        let attention_norm = self.norm(parts, &format!("{layer}.attn_norm"))?;

        let [gate, up, down] = ["gate", "up", "down"].map(|name| format!("{layer}.mlp.{name}_proj"));
        // Early releases of fla stored the gate and then `up` as one matrix.
        let is_fused = parts.source.shape(&up).is_none() && parts.source.shape(&gate) == Some(&[2 * d_ff, d_model]);
        let [gate, up] = match is_fused {
            true => parts.fused_pair(&gate, [d_ff, d_model])?,
            false => [parts.linear(&gate, [d_ff, d_model])?, parts.linear(&up, [d_ff, d_model])?],
        };
        let mlp = Mlp::SwiGlu { gate, up, down: parts.linear(&down, [d_model, d_ff])? };
        let mlp = Some((mlp, self.norm(parts, &format!("{layer}.mlp_norm"))?));
        Ok(Layer { attention, residual: Some(Residual { placement: Placement::Pre, attention_norm, mlp }) })
    }
}

fn refuse_other_layers(fields: &mut Fields) -> Result<()> {
    let groups = match fields.take("attn")? {
        None | Some(Value::Null) => Vec::new(),
        Some(Value::Array(groups)) => groups,
        Some(group) => vec![group],
    };
    if let Some(group) = groups.iter().find(|group| !group["layers"].as_array().is_some_and(Vec::is_empty)) {
        let layers = &group["layers"];
        return Err(Error::format(format!(
            "attn asks for softmax attention in layers {layers}, which is not supported"
        )));
    }
    if let Some(size) = fields.take::<Value>("attnres_block_size")?.filter(|size| !size.is_null()) {
        return Err(Error::format(format!("attnres_block_size is {size}, but attention residuals are not supported")));
    }
    Ok(())
}

/// Those of the ids in a field that the vocabulary has.
fn token_ids(fields: &mut Fields, name: &str, default: i64, vocab_size: usize) -> Result<Vec<u32>> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a token id or a list of them")]
    enum Ids {
        One(Option<i64>),
        Many(Vec<i64>),
    }

    let ids = match fields.take(name)?.unwrap_or(Ids::One(Some(default))) {
        Ids::One(id) => Vec::from_iter(id),
        Ids::Many(ids) => ids,
    };
    Ok(ids.into_iter().filter_map(|id| u32::try_from(id).ok()).filter(|&id| (id as usize) < vocab_size).collect())
}
