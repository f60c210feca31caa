//! `jamba`: AI21's hybrids of Mamba-1 and attention without positions, perhaps with experts in every other layer.

use super::{
    Blocks, Decoder, Fields, Size, attention,
    decoder::{LayerType, layer_count, layer_types},
    feed_forward::{RoutedExperts, swiglu},
    mamba::{SelectionNorms, SelectiveFields, SelectiveLayer},
};
use crate::{
    Error, Norm, Result,
    nn::{
        Block, Ffn,
        ffn::{Experts, Router, Scoring},
    },
    ops::SoftmaxAttention,
    weights::Weights,
};

struct Jamba {
    d_model: usize,
    d_ff: usize,
    eps: f32,
    layer_types: Vec<LayerType>,
    mamba: SelectiveLayer,
    softmax: SoftmaxAttention,
    experts: Option<RoutedExperts>,
    expert_layers: Periodic,
}

/// One layer of every `period`.
#[derive(Clone, Copy)]
struct Periodic {
    period: usize,
    offset: usize,
}

impl Periodic {
    /// The sizes have the names and the defaults of the two fields.
    fn read(fields: &mut Fields, period: Size, offset: Size) -> Result<Self> {
        let own = Self {
            period: fields.size(period.name, period.value)?,
            offset: fields.optional_size(offset.name, Some(offset.value))?.unwrap_or(0),
        };
        if own.offset >= own.period {
            let reason = format!("{} {} must be less than {} {}", offset.name, own.offset, period.name, own.period);
            return Err(Error::invalid(reason));
        }
        Ok(own)
    }

    fn has(self, layer: usize) -> bool {
        layer % self.period == self.offset
    }
}

pub(super) fn read(fields: &mut Fields) -> Result<Decoder> {
    fields.ignore(&["num_logits_to_keep"]);
    fields.prefer("num_local_experts", "num_experts");
    let (d_model, n_layers) = (fields.size("hidden_size", 4096)?, layer_count(fields, 32)?);
    let (d_ff, eps) = (fields.size("intermediate_size", 14336)?, fields.eps("rms_norm_eps", 1e-6)?);
    let full = Periodic::read(fields, Size::of("attn_layer_period", 8), Size::of("attn_layer_offset", 4))?;
    let count = Size::of("num_experts", fields.size("num_experts", 16)?);
    let experts = (count.value > 1).then(|| RoutedExperts::read(fields, count, 2, d_ff)).transpose()?;
    fields.ignore(&["num_experts_per_tok"]);
    let names = SelectiveFields {
        expand: "mamba_expand",
        width: "mamba_d_inner",
        state_size: "mamba_d_state",
        taps: "mamba_d_conv",
        dt_rank: "mamba_dt_rank",
    };
    let jamba = Jamba {
        d_model,
        d_ff,
        eps,
        layer_types: layer_types(fields, n_layers, |layer| full.has(layer))?,
        mamba: names.read(fields, d_model, SelectionNorms::WithWeights(eps))?,
        softmax: attention::read_grouped_operator(fields, d_model)?,
        experts,
        expert_layers: Periodic::read(fields, Size::of("expert_layer_period", 2), Size::of("expert_layer_offset", 1))?,
    };
    let context_length = fields.context_length(262_144)?;
    Ok(Decoder {
        vocab_size: fields.size("vocab_size", 65536)?,
        d_model,
        n_layers,
        tied: fields.flag("tie_word_embeddings", false)?,
        embeddings: "embed_tokens",
        default_token_ids: [Some(1), Some(2)],
        context_length: jamba.layer_types.contains(&LayerType::FullAttention).then_some(context_length),
        blocks: Box::new(jamba),
    })
}

impl Blocks for Jamba {
    fn block(&self, weights: &mut Weights<'_>, layer: &str, index: usize) -> Result<Block> {
        let mixer = match self.layer_types[index] {
            LayerType::LinearAttention => self.mamba.build(weights, &format!("{layer}.mamba"))?,
            LayerType::FullAttention => {
                attention::plain(weights, &format!("{layer}.self_attn"), self.d_model, self.softmax, None)?.into()
            }
        };
        let ffn = self.feed_forward(weights, &format!("{layer}.feed_forward"), index)?;
        let mut norm = |name| self.norm(weights, &format!("{layer}.{name}"));
        Ok(Block::pre_norm(norm("input_layernorm")?, mixer, norm("pre_ff_layernorm")?, ffn))
    }

    fn norm(&self, weights: &mut Weights<'_>, module: &str) -> Result<Norm> {
        Norm::rms(&weights.gain(module, self.d_model)?, self.eps)
    }

    fn final_norm(&self) -> &'static str {
        "final_layernorm"
    }
}

impl Jamba {
    fn feed_forward(&self, weights: &mut Weights<'_>, at: &str, index: usize) -> Result<Ffn> {
        let router = format!("{at}.router");
        // In a GGUF file, only the tensors show which layers have experts.
        let is_sparse = if weights.is_gguf() { weights.has(&router) } else { self.expert_layers.has(index) };
        let Some(routed) = self.experts.filter(|_| is_sparse) else {
            return swiglu(weights, at, self.d_model, self.d_ff).map(Ffn::from);
        };
        let gate = weights.unquantized_linear(&router, [routed.count, self.d_model])?;
        let router = Router { gate, top_k: routed.top_k, scoring: Scoring::Softmax, renormalize: false };
        Ok(Experts::unshared(router, routed.swiglu(weights, &format!("{at}.experts"), self.d_model)?).into())
    }
}
