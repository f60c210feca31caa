//! GLM's indexers, which make its latent attention sparse.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    Error, Norm, Result,
    arch::{Fields, Size, attention, decoder::LayerType},
    nn::mixer::{Indexer, IndexerKind},
    ops::Sparsity,
    weights::Weights,
};

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Choice {
    /// The layer has an indexer.
    Full,
    /// It sees what the last one chose.
    Shared,
}

pub(super) struct IndexerConfig {
    sparsity: Sparsity,
    heads: usize,
    head_dim: usize,
    q_rank: usize,
    eps: f32,
    /// For each layer.
    choices: Vec<Choice>,
}

impl IndexerConfig {
    pub fn read(fields: &mut Fields, layer_types: &[LayerType], q_rank: Option<usize>) -> Result<Self> {
        let q_rank =
            q_rank.ok_or_else(|| Error::invalid("q_lora_rank must be given: the indexer reads that latent"))?;
        fields.expect("index_kpool_compress", true)?;
        // Nothing turns, and the draft layers do not run.
        fields.ignore(&["indexer_rope_interleave", "index_share_for_mtp_iteration"]);
        let [budget, group] = [("index_topk", 2048), ("index_kpool", 16)]
            .map(|(name, default)| fields.size(name, default).map(|value| Size::of(name, value)));
        let sparsity = attention::sparsity(budget?, group?, fields.flag("index_kpool_always_select_tail", true)?)?;

        let choices = read_choices(fields, layer_types.len())?;
        let first = layer_types.iter().position(|&layer_type| layer_type == LayerType::FullAttention);
        if let Some(layer) = first.filter(|&layer| choices[layer] == Choice::Shared) {
            return Err(Error::invalid(format!(
                "indexer_types has layer {layer} share, but no indexer comes before it"
            )));
        }
        let (heads, head_dim) = (fields.size("index_n_heads", 32)?, fields.size("index_head_dim", 128)?);
        Ok(Self { sparsity, heads, head_dim, q_rank, eps: fields.eps("index_norm_eps", 1e-6)?, choices })
    }

    /// That of the layer `index`, in the module `at`, if it has one.
    pub fn build(&self, weights: &mut Weights<'_>, at: &str, d_model: usize, index: usize) -> Result<Option<Indexer>> {
        let (&Self { sparsity, heads, head_dim, .. }, k_norm) = (self, format!("{at}.k_norm"));
        if self.choices[index] == Choice::Shared {
            // A file may have its tensors all the same.
            let stored = format!("blk.{index}.indexer");
            weights.skip(None, |name| name.starts_with(at) || name.starts_with(&stored));
            return Ok(None);
        }
        let (gain, bias) = (weights.gain(&k_norm, head_dim)?, weights.bias(&k_norm, head_dim)?);
        Ok(Some(Indexer {
            sparsity,
            q_proj: weights.linear(&format!("{at}.wq_b"), [heads * head_dim, self.q_rank])?,
            k_proj: weights.unquantized_linear(&format!("{at}.wk"), [head_dim, d_model])?,
            k_norm: Norm::layer(&gain, bias.as_deref(), self.eps)?,
            kind: IndexerKind::Gated {
                gate_proj: weights.unquantized_linear(&format!("{at}.compress_gate"), [head_dim, d_model])?,
                slot_bias: weights.tensor(&format!("{at}.compress_ape.weight"), &[sparsity.group, head_dim])?,
                weights_proj: weights.unquantized_linear(&format!("{at}.weights_proj"), [heads, d_model])?,
            },
        }))
    }
}

/// A config lists them, or has a letter for each, or says how often a layer has an indexer.
fn read_choices(fields: &mut Fields, n_layers: usize) -> Result<Vec<Choice>> {
    if let Some(Value::String(pattern)) = fields.peek("index_topk_pattern") {
        let name = |letter| match letter {
            'F' => "full".into(),
            'S' => "shared".into(),
            other => String::from(other),
        };
        fields.set("index_topk_pattern", pattern.chars().map(name).collect::<Vec<_>>());
    }
    let every = fields.take::<Option<usize>>("index_topk_freq")?.flatten().unwrap_or(1).max(1);
    let offset = fields.take("index_skip_topk_offset")?.flatten().unwrap_or(2);
    let by_place = |layer: usize| match (layer + 1).saturating_sub(offset) % every {
        0 => Choice::Full,
        _ => Choice::Shared,
    };
    let (listed, pattern) =
        (fields.for_each_layer("indexer_types", n_layers)?, fields.for_each_layer("index_topk_pattern", n_layers)?);
    Ok(listed.or(pattern).unwrap_or_else(|| (0..n_layers).map(by_place).collect()))
}
