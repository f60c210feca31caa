//! `bamba`: IBM's hybrid of Mamba-2 and softmax attention, in which half of each head rotates.

use super::{
    Blocks, Decoder, Fields, attention,
    decoder::{LayerType, layer_count, layer_types},
    feed_forward::swiglu,
    mamba2::MambaLayer,
    rope,
};
use crate::{
    Norm, Result,
    nn::{Block, Rope},
    ops::SoftmaxAttention,
    weights::Weights,
};

struct Bamba {
    d_model: usize,
    d_ff: usize,
    eps: f32,
    layer_types: Vec<LayerType>,
    mamba: MambaLayer,
    softmax: SoftmaxAttention,
    rope: Rope,
}

pub(super) fn read(fields: &mut Fields) -> Result<Decoder> {
    fields.choice("hidden_act", &[("silu", ()), ("swish", ())])?;
    // transformers does not read the second row. It heeds a share of each head only inside `rope_parameters`.
    #[rustfmt::skip]
    fields.ignore(&[
        "mlp_bias", "num_logits_to_keep", "z_loss_coefficient",
        "attn_rotary_emb", "mamba_dt_rank", "partial_rotary_factor", "use_mamba_kernels",
    ]);
    let (d_model, n_layers) = (fields.size("hidden_size", 4096)?, layer_count(fields, 32)?);
    let (eps, softmax) = (fields.eps("rms_norm_eps", 1e-5)?, attention::read_grouped_operator(fields, d_model)?);
    let rope::Positions { rope, context_length, .. } = rope::read(fields, softmax.head_dim, Some(0.5), 262_144)?;
    let full: Vec<usize> = fields.take("attn_layer_indices")?.flatten().unwrap_or_default();
    let bamba = Bamba {
        d_model,
        d_ff: fields.size("intermediate_size", 14336)?,
        eps,
        layer_types: layer_types(fields, n_layers, |layer| full.contains(&layer))?,
        mamba: MambaLayer::read_prefixed(fields, d_model, None, eps)?,
        softmax,
        rope,
    };
    Ok(Decoder {
        vocab_size: fields.size("vocab_size", 128_000)?,
        d_model,
        n_layers,
        tied: fields.flag("tie_word_embeddings", false)?,
        embeddings: "embed_tokens",
        default_token_ids: [Some(1), Some(2)],
        context_length: bamba.layer_types.contains(&LayerType::FullAttention).then_some(context_length),
        blocks: Box::new(bamba),
    })
}

impl Blocks for Bamba {
    fn block(&self, weights: &mut Weights<'_>, layer: &str, index: usize) -> Result<Block> {
        let mixer = match self.layer_types[index] {
            LayerType::LinearAttention => self.mamba.build(weights, &format!("{layer}.mamba"))?,
            LayerType::FullAttention => {
                let at = format!("{layer}.self_attn");
                attention::plain(weights, &at, self.d_model, self.softmax, Some(&self.rope))?.into()
            }
        };
        let ffn = swiglu(weights, &format!("{layer}.feed_forward"), self.d_model, self.d_ff)?;
        let mut norm = |name| self.norm(weights, &format!("{layer}.{name}"));
        Ok(Block::pre_norm(norm("input_layernorm")?, mixer, norm("pre_ff_layernorm")?, ffn.into()))
    }

    fn norm(&self, weights: &mut Weights<'_>, module: &str) -> Result<Norm> {
        Norm::rms(&weights.gain(module, self.d_model)?, self.eps)
    }

    fn final_norm(&self) -> &'static str {
        "final_layernorm"
    }
}
