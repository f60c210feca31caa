//! `granitemoehybrid`: IBM's Granite 4, with about nine Mamba-2 layers to each softmax layer, and perhaps experts.
//!
//! Granite multiplies every branch by `residual_multiplier`. We divide the residual stream by it instead, once, at the
//! embeddings. Only RMSNorms read that stream, and they give the same if their eps is divided by its square.

use super::{
    Adjustments, Blocks, Decoder, Fields, Size, attention,
    decoder::{LayerType, layer_count, layer_types},
    feed_forward::{self, RoutedExperts},
    mamba2::MambaLayer,
    rope,
};
use crate::{
    Norm, Result,
    nn::{
        Block, Ffn, Rope,
        ffn::{Experts, Mlp, Router, Scoring},
    },
    ops::SoftmaxAttention,
    weights::Weights,
};

struct Granite {
    d_model: usize,
    stream_eps: f32,
    adjustments: Adjustments,
    layer_types: Vec<LayerType>,
    mamba: MambaLayer,
    softmax: SoftmaxAttention,
    rope: Option<Rope>,
    shared_d_ff: usize,
    experts: Option<RoutedExperts>,
}

pub(super) fn read(fields: &mut Fields) -> Result<Decoder> {
    fields.choice("hidden_act", &[("silu", ()), ("swish", ())])?;
    fields.choice("normalization_function", &[("rmsnorm", ())])?;
    fields.ignore(&["init_method"]);
    fields.rename("layers_block_type", "layer_types");
    let (d_model, n_layers) = (fields.size("hidden_size", 4096)?, layer_count(fields, 32)?);
    let (eps, residual) = (fields.eps("rms_norm_eps", 1e-6)?, fields.factor("residual_multiplier")?);

    let heads = fields.size("num_attention_heads", 32)?;
    let softmax = attention::read_operator(fields, heads, heads, d_model / heads)?;
    let has_rope = fields.choice("position_embedding_type", &[("null", false), ("nope", false), ("rope", true)])?;
    let rope::Positions { rope, context_length, .. } = rope::read(fields, softmax.head_dim, None, 2048)?;
    let (count, d_ff) = (fields.optional_size("num_local_experts", Some(8))?, fields.size("intermediate_size", 11008)?);
    let experts =
        count.map(|count| RoutedExperts::read(fields, Size::of("num_local_experts", count), 2, d_ff)).transpose()?;
    fields.ignore(&["num_experts_per_tok"]);

    let granite = Granite {
        d_model,
        stream_eps: (f64::from(eps) / (residual * residual)) as f32,
        adjustments: Adjustments {
            embedding_scale: (fields.factor("embedding_multiplier")? / residual) as f32,
            logit_scale: fields.factor("logits_scaling")?.recip() as f32,
            ..Adjustments::PLAIN
        },
        layer_types: layer_types(fields, n_layers, |_| false)?,
        mamba: MambaLayer::read_prefixed(fields, d_model, None, eps)?,
        softmax: SoftmaxAttention { scale: fields.factor("attention_multiplier")? as f32, ..softmax },
        rope: has_rope.then_some(rope),
        shared_d_ff: fields.size("shared_intermediate_size", 1024)?,
        experts,
    };
    Ok(Decoder {
        vocab_size: fields.size("vocab_size", 32000)?,
        d_model,
        n_layers,
        tied: fields.flag("tie_word_embeddings", false)?,
        embeddings: "embed_tokens",
        default_token_ids: [Some(1), Some(2)],
        context_length: granite.layer_types.contains(&LayerType::FullAttention).then_some(context_length),
        blocks: Box::new(granite),
    })
}

impl Blocks for Granite {
    fn block(&self, weights: &mut Weights<'_>, layer: &str, index: usize) -> Result<Block> {
        let mixer = match self.layer_types[index] {
            LayerType::LinearAttention => self.mamba.build(weights, &format!("{layer}.mamba"))?,
            LayerType::FullAttention => {
                let at = format!("{layer}.self_attn");
                attention::plain(weights, &at, self.d_model, self.softmax, self.rope.as_ref())?.into()
            }
        };
        let ffn = self.feed_forward(weights, layer)?;
        let ffn_norm = if weights.is_gguf() { "ffn_norm" } else { "post_attention_layernorm" };
        let mut norm = |name| self.norm(weights, &format!("{layer}.{name}"));
        Ok(Block::pre_norm(norm("input_layernorm")?, mixer, norm(ffn_norm)?, ffn))
    }

    fn norm(&self, weights: &mut Weights<'_>, module: &str) -> Result<Norm> {
        Norm::rms(&weights.gain(module, self.d_model)?, self.stream_eps)
    }

    fn adjustments(&self, _: &mut Weights<'_>, _: &str) -> Result<Adjustments> {
        Ok(self.adjustments.clone())
    }
}

impl Granite {
    fn feed_forward(&self, weights: &mut Weights<'_>, layer: &str) -> Result<Ffn> {
        let shared = self.shared_mlp(weights, layer)?;
        let Some(experts) = self.experts else { return Ok(shared.into()) };
        // Published folders have the first names, and transformers may also save the second.
        let at = format!("{layer}.{}", if weights.is_gguf() { "mlp" } else { "block_sparse_moe" });
        let mut routers = ["router.layer", "router", "gate"].into_iter().map(|name| format!("{at}.{name}"));
        let router = routers.find(|name| weights.has(name)).unwrap_or_else(|| format!("{at}.router.layer"));
        let all = match weights.has(&format!("{at}.input_linear")) {
            true => {
                let [gate_up, down] = ["input", "output"].map(|name| format!("{at}.{name}_linear.weight"));
                experts.merged_swiglu(weights, [&gate_up, &down], self.d_model)?
            }
            false => experts.swiglu(weights, &format!("{at}.experts"), self.d_model)?,
        };
        let gate = weights.unquantized_linear(&router, [experts.count, self.d_model])?;
        let router = Router { gate, top_k: experts.top_k, scoring: Scoring::Softmax, renormalize: true };
        Ok(Ffn::Experts(Box::new(Experts {
            router,
            experts: all,
            latent: None,
            shared: Some(shared),
            shared_gate: None,
        })))
    }

    fn shared_mlp(&self, weights: &mut Weights<'_>, layer: &str) -> Result<Mlp> {
        let (d_model, d_ff) = (self.d_model, self.shared_d_ff);
        // MLX names a dense model's as GGUF does.
        if weights.is_gguf() || weights.has(&format!("{layer}.mlp.down_proj")) {
            let at = if self.experts.is_some() { "mlp.shared_expert" } else { "mlp" };
            return feed_forward::swiglu(weights, &format!("{layer}.{at}"), d_model, d_ff);
        }
        let [gate, up] =
            weights.matrix(&format!("{layer}.shared_mlp.input_linear"), [2 * d_ff, d_model])?.split([d_ff; 2]);
        let down = weights.matrix(&format!("{layer}.shared_mlp.output_linear"), [d_model, d_ff])?;
        feed_forward::pack_swiglu(weights, [gate, up, down])
    }
}
