//! Qwen3.5, with and without experts, and Qwen3-Next: three Gated DeltaNet layers to each softmax layer.
//!
//! The forward passes are `GatedDeltaNet`, `Attention` and `Experts` in `nn`.

use linattn_kernels::StateShape;

use super::{
    Blocks, Decoder, Fields, Size, attention,
    decoder::{LayerType, layer_count, layer_types, read_sparse_as_full},
    feed_forward::{ExpertsConfig, swiglu},
    rope,
};
use crate::{
    Error, Norm, Result,
    nn::{
        Block, DraftBlock, Ffn, Mixer, Pointwise, QkvConvolution, Rope,
        mixer::{Attention, GatedDeltaNet},
    },
    ops::{HeadLayout, SoftmaxAttention},
    weights::{Matrix, Weights},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Family {
    Dense,
    Moe,
    Next,
    /// `qwen4_exp`, which has these layers in blocks of its own.
    Exp,
}

pub(super) struct Qwen {
    family: Family,
    pub d_model: usize,
    eps: f32,
    pub layer_types: Vec<LayerType>,
    linear_heads: HeadLayout,
    conv_taps: usize,
    /// Of Gated DeltaNet's output.
    gate_activation: Pointwise,
    softmax: SoftmaxAttention,
    pub rope: Rope,
    /// Of the layers that have no experts.
    d_ff: usize,
    /// For each layer.
    pub experts: Vec<Option<ExpertsConfig>>,
}

pub(super) fn read_dense(fields: &mut Fields) -> Result<Decoder> {
    read(fields, Family::Dense, |_, qwen| Ok(Box::new(qwen)))
}

pub(super) fn read_moe(fields: &mut Fields) -> Result<Decoder> {
    read(fields, Family::Moe, |_, qwen| Ok(Box::new(qwen)))
}

pub(super) fn read_next(fields: &mut Fields) -> Result<Decoder> {
    read(fields, Family::Next, |_, qwen| Ok(Box::new(qwen)))
}

/// `blocks` reads any further fields.
pub(super) fn read(
    fields: &mut Fields,
    family: Family,
    blocks: fn(&mut Fields, Qwen) -> Result<Box<dyn Blocks>>,
) -> Result<Decoder> {
    // The defaults are those of transformers.
    let (vocab_size, d_model, d_ff, n_layers, kv_heads) = match family {
        Family::Dense => (248_320, 4096, 12288, 32, 4),
        Family::Moe | Family::Exp => (248_320, 2048, 5632, 40, 2),
        Family::Next => (151_936, 2048, 5632, 48, 2),
    };
    // Published folders describe a vision model too.
    fields.unnest("text_config", &["tie_word_embeddings", "bos_token_id", "eos_token_id"])?;
    fields.choice("hidden_act", &[("silu", ()), ("swish", ())])?;
    if !fields.flag("attn_output_gate", true)? {
        return Err(Error::format("attn_output_gate is false, but attention without the gate is not supported"));
    }
    fields.ignore(&["mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"]);

    let gates = [
        ("swish", Pointwise::SILU),
        ("silu", Pointwise::SILU),
        ("null", Pointwise::SILU),
        ("sigmoid", Pointwise::SIGMOID),
    ];
    let gate_activation = fields.choice("output_gate_type", &gates)?;

    let (d_model, n_layers) = (fields.size("hidden_size", d_model)?, layer_count(fields, n_layers)?);
    let heads = fields.size("num_attention_heads", 16)?;
    let softmax = attention::read_operator(fields, heads, kv_heads, 256)?;
    let rotary_share = if family == Family::Exp { 1.0 } else { 0.25 };
    if family == Family::Exp {
        read_sparse_as_full(fields)?;
    }
    let rope::Positions { rope, context_length, .. } = rope::read(fields, softmax.head_dim, Some(rotary_share), 32768)?;
    let interval = fields.take::<Option<usize>>("full_attention_interval")?.flatten().unwrap_or(4);
    let qwen = Qwen {
        family,
        d_model,
        eps: fields.eps("rms_norm_eps", 1e-6)?,
        layer_types: layer_types(fields, n_layers, |layer| (layer + 1).is_multiple_of(interval))?,
        linear_heads: linear_heads(fields)?,
        conv_taps: fields.size("linear_conv_kernel_dim", 4)?,
        gate_activation,
        softmax,
        rope,
        d_ff: fields.size("intermediate_size", d_ff)?,
        experts: experts(fields, family, n_layers)?,
    };
    Ok(Decoder {
        vocab_size: fields.size("vocab_size", vocab_size)?,
        d_model,
        n_layers,
        tied: fields.flag("tie_word_embeddings", false)?,
        embeddings: "embed_tokens",
        default_token_ids: [None; 2],
        context_length: Some(context_length),
        blocks: blocks(fields, qwen)?,
    })
}

fn linear_heads(fields: &mut Fields) -> Result<HeadLayout> {
    let (keys, values) = (fields.size("linear_num_key_heads", 16)?, fields.size("linear_num_value_heads", 32)?);
    attention::check_groups(Size::of("linear_num_value_heads", values), Size::of("linear_num_key_heads", keys))?;
    let (key_dim, value_dim) = (fields.size("linear_key_head_dim", 128)?, fields.size("linear_value_head_dim", 128)?);
    attention::check_layout(HeadLayout::new([keys, keys, values], StateShape { key_dim, value_dim }))
}

fn experts(fields: &mut Fields, family: Family, n_layers: usize) -> Result<Vec<Option<ExpertsConfig>>> {
    let dense_layers: Vec<usize> = fields.take("mlp_only_layers")?.flatten().unwrap_or_default();
    Ok(match family {
        Family::Dense => vec![None; n_layers],
        Family::Moe => vec![Some(ExpertsConfig::read(fields, 256, 8, true)?); n_layers],
        Family::Exp => {
            let renormalize = fields.flag("norm_topk_prob", true)?;
            vec![Some(ExpertsConfig::read(fields, 512, 10, renormalize)?); n_layers]
        }
        Family::Next => {
            let (renormalize, step) = (fields.flag("norm_topk_prob", true)?, fields.size("decoder_sparse_step", 1)?);
            let experts = ExpertsConfig::read(fields, 512, 10, renormalize)?;
            let is_sparse = |layer: usize| (layer + 1).is_multiple_of(step) && !dense_layers.contains(&layer);
            (0..n_layers).map(|layer| is_sparse(layer).then_some(experts)).collect()
        }
    })
}

impl Blocks for Qwen {
    fn prepare(&mut self, weights: &mut Weights<'_>) -> Result<()> {
        // llama.cpp's converter reorders Qwen3.5's value heads, but not Qwen3-Next's.
        self.linear_heads.tiled = weights.is_gguf() && self.family != Family::Next;
        Ok(())
    }

    fn block(&self, weights: &mut Weights<'_>, layer: &str, index: usize) -> Result<Block> {
        self.block_of(weights, layer, self.layer_types[index], self.experts[index])
    }

    fn draft_block(&self, weights: &mut Weights<'_>) -> Result<Option<DraftBlock>> {
        let (layer, [join, embedding_norm, hidden_norm, norm]) = if weights.is_gguf() {
            let layer = format!("model.layers.{}", self.layer_types.len());
            let ends = ["eh_proj", "enorm", "hnorm", "shared_head_norm"].map(|name| format!("{layer}.nextn.{name}"));
            (layer, ends)
        } else {
            let root = weights.root_of("mtp.fc").unwrap_or_default();
            let ends = ["fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"];
            (format!("{root}mtp.layers.0"), ends.map(|name| format!("{root}mtp.{name}")))
        };
        let experts = self.experts.iter().find_map(|experts| *experts);
        Ok(Some(DraftBlock {
            embedding_norm: self.norm(weights, &embedding_norm)?,
            hidden_norm: self.norm(weights, &hidden_norm)?,
            norm: self.norm(weights, &norm)?,
            join: weights.linear(&join, [self.d_model, 2 * self.d_model])?,
            block: self.block_of(weights, &layer, LayerType::FullAttention, experts)?,
        }))
    }

    fn norm(&self, weights: &mut Weights<'_>, module: &str) -> Result<Norm> {
        self.zero_centred_norm(weights, module, self.d_model)
    }
}

impl Qwen {
    fn block_of(
        &self,
        weights: &mut Weights<'_>,
        layer: &str,
        layer_type: LayerType,
        experts: Option<ExpertsConfig>,
    ) -> Result<Block> {
        let mixer_norm = self.norm(weights, &format!("{layer}.input_layernorm"))?;
        let mixer = match layer_type {
            LayerType::LinearAttention => self.gated_delta_net(weights, &format!("{layer}.linear_attn"))?,
            LayerType::FullAttention => self.attention(weights, &format!("{layer}.self_attn"))?.into(),
        };
        let ffn_norm = self.norm(weights, &format!("{layer}.post_attention_layernorm"))?;
        Ok(Block::pre_norm(mixer_norm, mixer, ffn_norm, self.ffn(weights, layer, experts)?))
    }

    pub fn ffn(&self, weights: &mut Weights<'_>, layer: &str, experts: Option<ExpertsConfig>) -> Result<Ffn> {
        Ok(match experts {
            Some(experts) => experts.build(weights, &format!("{layer}.mlp"), self.d_model)?,
            None => swiglu(weights, &format!("{layer}.mlp"), self.d_model, self.d_ff)?.into(),
        })
    }

    /// The gain is 1 + weight. GGUF and MLX store the sum.
    pub fn zero_centred_norm(&self, weights: &mut Weights<'_>, module: &str, width: usize) -> Result<Norm> {
        let offset = if weights.is_gguf() || weights.is_mlx() { 0.0 } else { 1.0 };
        Norm::rms(&weights.gain(module, width)?.iter().map(|weight| offset + weight).collect::<Vec<_>>(), self.eps)
    }

    pub fn attention(&self, weights: &mut Weights<'_>, at: &str) -> Result<Attention> {
        let (wide, narrow, head_dim) = (self.softmax.query_width(), self.softmax.kv_width(), self.softmax.head_dim);
        let [q_and_gate, k, v] = attention::qkv(weights, at, [2 * wide, narrow, narrow], self.d_model)?;
        // Each head has its query's rows, and then its gate's.
        let [q, gate] = q_and_gate.split([head_dim; 2]);
        let mut norm = |name| self.zero_centred_norm(weights, &format!("{at}.{name}"), head_dim);
        Ok(Attention {
            operator: self.softmax,
            qk_norms: Some([norm("q_norm")?, norm("k_norm")?]),
            q_proj: weights.pack(q)?,
            k_proj: weights.pack(k)?,
            v_proj: weights.pack(v)?,
            gate_proj: Some(weights.pack(gate)?),
            rope: Some(self.rope.clone()),
            o_proj: weights.linear(&format!("{at}.o_proj"), [self.d_model, wide])?,
        })
    }

    pub fn gated_delta_net(&self, weights: &mut Weights<'_>, at: &str) -> Result<Mixer> {
        let layout = self.linear_heads;
        let (heads, keys, values) = (layout.value_heads, layout.key_width(), layout.value_width());
        let ([q, k, v, z], [b, mut a]) = (self.qkvz(weights, at)?, self.b_and_a(weights, at)?);
        a.add_bias(weights.read(&format!("{at}.dt_bias"), &[heads])?);
        let decay_rates = attention::decay_rates(weights, at, heads)?;
        let filters = weights.convolutions(&format!("{at}.conv1d"), [keys, keys, values], self.conv_taps)?;
        Ok(Mixer::GatedDeltaNet(Box::new(GatedDeltaNet {
            layout,
            q_proj: weights.pack(q)?,
            k_proj: weights.pack(k)?,
            v_proj: weights.pack(v)?,
            z_proj: Some(weights.pack(z)?),
            b_proj: weights.pack(b)?,
            a_proj: weights.pack(a)?,
            conv: QkvConvolution { filters: Some(filters), activations: [Pointwise::SILU; 3] },
            decay_rates,
            largest_beta: 1.0,
            // Unlike the other norms, it has no 1 added.
            norm: Norm::rms(&weights.gain(&format!("{at}.norm"), layout.shape.value_dim)?, self.eps)?,
            gate_activation: self.gate_activation,
            o_proj: weights.linear(&format!("{at}.out_proj"), [self.d_model, values])?,
        })))
    }

    /// Qwen3-Next interleaves these four by key head. Qwen3.5 has z apart, and some of its GGUF files at the end.
    fn qkvz(&self, weights: &mut Weights<'_>, at: &str) -> Result<[Matrix; 4]> {
        let (keys, values) = (self.linear_heads.key_width(), self.linear_heads.value_width());
        let (heights, merged) = ([keys, keys, values, values], [2 * (keys + values), self.d_model]);
        let [interleaved, joined] = ["in_proj_qkvz", "in_proj_qkv_z"].map(|name| format!("{at}.{name}"));
        if weights.has(&interleaved) {
            return Ok(weights
                .matrix(&interleaved, merged)?
                .split(heights.map(|rows| rows / self.linear_heads.key_heads)));
        }
        if weights.has(&joined) {
            return Ok(weights.matrix(&joined, merged)?.split(heights));
        }
        let qkv = weights.matrix(&format!("{at}.in_proj_qkv"), [2 * keys + values, self.d_model])?;
        let [q, k, v] = qkv.split([keys, keys, values]);
        Ok([q, k, v, weights.matrix(&format!("{at}.in_proj_z"), [values, self.d_model])?])
    }

    /// They come in the same three ways.
    fn b_and_a(&self, weights: &mut Weights<'_>, at: &str) -> Result<[Matrix; 2]> {
        let heads = self.linear_heads.value_heads;
        for (name, run) in [("in_proj_ba", heads / self.linear_heads.key_heads), ("in_proj_b_a", heads)] {
            if weights.has(&format!("{at}.{name}")) {
                return Ok(weights.matrix(&format!("{at}.{name}"), [2 * heads, self.d_model])?.split([run; 2]));
            }
        }
        let mut matrix = |name| weights.matrix(&format!("{at}.{name}"), [heads, self.d_model]);
        Ok([matrix("in_proj_b")?, matrix("in_proj_a")?])
    }
}
