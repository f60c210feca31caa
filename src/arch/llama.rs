//! `llama`: softmax attention alone. It needs nothing that the hybrids do not.

use super::{Blocks, Decoder, Fields, attention, decoder::layer_count, feed_forward::swiglu, rope};
use crate::{
    Norm, Result,
    nn::{Block, Rope},
    ops::SoftmaxAttention,
    weights::Weights,
};

struct Llama {
    d_model: usize,
    d_ff: usize,
    eps: f32,
    operator: SoftmaxAttention,
    rope: Rope,
}

pub(super) fn read(fields: &mut Fields) -> Result<Decoder> {
    fields.choice("hidden_act", &[("silu", ()), ("swish", ())])?;
    fields.ignore(&["mlp_bias"]);
    let (d_model, heads) = (fields.size("hidden_size", 4096)?, fields.size("num_attention_heads", 32)?);
    let operator = attention::read_operator(fields, heads, heads, d_model / heads)?;
    let rope::Positions { rope, context_length, .. } = rope::read(fields, operator.head_dim, None, 2048)?;
    let (d_ff, eps) = (fields.size("intermediate_size", 11008)?, fields.eps("rms_norm_eps", 1e-6)?);
    Ok(Decoder {
        vocab_size: fields.size("vocab_size", 32000)?,
        d_model,
        n_layers: layer_count(fields, 32)?,
        tied: fields.flag("tie_word_embeddings", false)?,
        embeddings: "embed_tokens",
        default_token_ids: [Some(1), Some(2)],
        context_length: Some(context_length),
        blocks: Box::new(Llama { d_model, d_ff, eps, operator, rope }),
    })
}

impl Blocks for Llama {
    fn prepare(&mut self, weights: &mut Weights<'_>) -> Result<()> {
        // Old checkpoints saved the frequencies, which follow from the config.
        weights.skip(None, |name| name.ends_with("rotary_emb.inv_freq"));
        rope::apply_stored_divisors(&mut self.rope, weights)
    }

    fn block(&self, weights: &mut Weights<'_>, layer: &str, _: usize) -> Result<Block> {
        let ffn_norm = if weights.is_gguf() { "ffn_norm" } else { "post_attention_layernorm" };
        Ok(Block::pre_norm(
            self.norm(weights, &format!("{layer}.input_layernorm"))?,
            attention::plain(weights, &format!("{layer}.self_attn"), self.d_model, self.operator, Some(&self.rope))?
                .into(),
            self.norm(weights, &format!("{layer}.{ffn_norm}"))?,
            swiglu(weights, &format!("{layer}.mlp"), self.d_model, self.d_ff)?.into(),
        ))
    }

    fn norm(&self, weights: &mut Weights<'_>, module: &str) -> Result<Norm> {
        Norm::rms(&weights.gain(module, self.d_model)?, self.eps)
    }
}
