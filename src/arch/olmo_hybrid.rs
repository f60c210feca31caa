//! `olmo_hybrid`: three Gated DeltaNet layers to each softmax layer. The softmax blocks normalise what each branch
//! gives, and not what it takes.

use linattn_kernels::StateShape;

use super::{
    Blocks, Decoder, Fields, Size, attention,
    decoder::{LayerType, layer_count, layer_types},
    feed_forward::swiglu,
    rope,
};
use crate::{
    Error, Norm, Result,
    nn::{
        Block, Branch, Convolution, Ffn, Mixer, NormOn, Pointwise, QkvConvolution, Rope,
        mixer::{Attention, GatedDeltaNet},
    },
    ops::{HeadLayout, SoftmaxAttention},
    weights::Weights,
};

/// No field of the config sets it.
const HEAD_NORM_EPS: f32 = 1e-5;

struct Olmo {
    d_model: usize,
    d_ff: usize,
    eps: f32,
    layer_types: Vec<LayerType>,
    linear_heads: HeadLayout,
    conv_taps: usize,
    largest_beta: f32,
    softmax: SoftmaxAttention,
    rope: Option<Rope>,
}

pub(super) fn read(fields: &mut Fields) -> Result<Decoder> {
    fields.choice("hidden_act", &[("silu", ()), ("swish", ())])?;
    fields.ignore(&["linear_a_log_max", "linear_a_log_min", "linear_dt_init_floor", "linear_dt_max", "linear_dt_min"]);
    let (d_model, n_layers) = (fields.size("hidden_size", 3840)?, layer_count(fields, 32)?);
    let heads = fields.size("num_attention_heads", 30)?;
    let softmax = attention::read_operator(fields, heads, heads, d_model / heads)?;
    // A null theta switches the positions off.
    let theta = fields.peek("rope_parameters").and_then(|all| all.get("rope_theta")).or(fields.peek("rope_theta"));
    let has_rope = !theta.is_some_and(|theta| theta.is_null());
    let rope::Positions { rope, context_length, .. } = rope::read(fields, softmax.head_dim, None, 65536)?;
    fields.remember("has_rope", [has_rope.into()]);
    let olmo = Olmo {
        d_model,
        d_ff: fields.size("intermediate_size", 11008)?,
        eps: fields.eps("rms_norm_eps", 1e-6)?,
        layer_types: layer_types(fields, n_layers, |layer| (layer + 1).is_multiple_of(n_layers.min(4)))?,
        linear_heads: linear_heads(fields, d_model, heads)?,
        conv_taps: fields.size("linear_conv_kernel_dim", 4)?,
        largest_beta: if fields.flag("linear_allow_neg_eigval", true)? { 2.0 } else { 1.0 },
        softmax,
        rope: has_rope.then_some(rope),
    };
    Ok(Decoder {
        vocab_size: fields.size("vocab_size", 100_352)?,
        d_model,
        n_layers,
        tied: fields.flag("tie_word_embeddings", false)?,
        embeddings: "embed_tokens",
        default_token_ids: [None, Some(100_257)],
        context_length: Some(context_length),
        blocks: Box::new(olmo),
    })
}

fn linear_heads(fields: &mut Fields, d_model: usize, heads: usize) -> Result<HeadLayout> {
    let (keys, values) = (fields.size("linear_num_key_heads", heads)?, fields.size("linear_num_value_heads", heads)?);
    attention::check_groups(Size::of("linear_num_value_heads", values), Size::of("linear_num_key_heads", keys))?;
    let key_dim = fields.size("linear_key_head_dim", 3 * d_model / (4 * keys))?;
    let value_dim = fields.size("linear_value_head_dim", 2 * key_dim)?;
    attention::check_layout(HeadLayout::new([keys, keys, values], StateShape { key_dim, value_dim }))
}

impl Blocks for Olmo {
    fn block(&self, weights: &mut Weights<'_>, layer: &str, index: usize) -> Result<Block> {
        let (norm_on, mixer, norms) = match self.layer_types[index] {
            LayerType::FullAttention => {
                let mixer = self.attention(weights, &format!("{layer}.self_attn"))?;
                (NormOn::Output, mixer, ["post_attention_layernorm", "post_feedforward_layernorm"])
            }
            LayerType::LinearAttention => {
                // Published folders have the first names, and transformers may also save the second.
                let norms = match weights.has(&format!("{layer}.input_layernorm")) {
                    false => ["attention_layer_norm", "feedforward_layer_norm"],
                    true => ["input_layernorm", "post_attention_layernorm"],
                };
                (NormOn::Input, self.gated_delta_net(weights, &format!("{layer}.linear_attn"))?, norms)
            }
        };
        // transformers renames this one by mistake when it saves a softmax block.
        let renamed = format!("{layer}.feedforward_layer_norm");
        let [mut mixer_norm, ffn_norm] = norms.map(|name| format!("{layer}.{name}"));
        if !weights.has(&mixer_norm) && matches!(norm_on, NormOn::Output) && weights.has(&renamed) {
            mixer_norm = renamed;
        }
        let ffn = Ffn::from(swiglu(weights, &format!("{layer}.mlp"), self.d_model, self.d_ff)?);
        let mixer = Branch::new(norm_on, self.norm(weights, &mixer_norm)?, mixer);
        Ok(Block::new([mixer, Branch::new(norm_on, self.norm(weights, &ffn_norm)?, ffn)]))
    }

    fn norm(&self, weights: &mut Weights<'_>, module: &str) -> Result<Norm> {
        Norm::rms(&weights.gain(module, self.d_model)?, self.eps)
    }
}

impl Olmo {
    fn attention(&self, weights: &mut Weights<'_>, at: &str) -> Result<Mixer> {
        // Each norm spans all the heads.
        let mut norm = |name, width| Norm::rms(&weights.gain(&format!("{at}.{name}"), width)?, self.eps);
        let qk_norms = Some([norm("q_norm", self.softmax.query_width())?, norm("k_norm", self.softmax.kv_width())?]);
        Ok(Attention { qk_norms, ..attention::plain(weights, at, self.d_model, self.softmax, self.rope.as_ref())? }
            .into())
    }

    fn gated_delta_net(&self, weights: &mut Weights<'_>, at: &str) -> Result<Mixer> {
        let (layout, d_model) = (self.linear_heads, self.d_model);
        let (heads, keys, values) = (layout.value_heads, layout.key_width(), layout.value_width());
        let mut a = weights.matrix(&format!("{at}.a_proj"), [heads, d_model])?;
        a.add_bias(weights.read(&format!("{at}.dt_bias"), &[heads])?);
        let mut input = |name, outputs| weights.linear(&format!("{at}.{name}_proj"), [outputs, d_model]);
        Ok(Mixer::GatedDeltaNet(Box::new(GatedDeltaNet {
            layout,
            q_proj: input("q", keys)?,
            k_proj: input("k", keys)?,
            v_proj: input("v", values)?,
            z_proj: Some(input("g", values)?),
            b_proj: input("b", heads)?,
            a_proj: weights.pack(a)?,
            conv: QkvConvolution { filters: Some(self.filters(weights, at)?), activations: [Pointwise::SILU; 3] },
            decay_rates: attention::decay_rates(weights, at, heads)?,
            largest_beta: self.largest_beta,
            norm: Norm::rms(&weights.gain(&format!("{at}.o_norm"), layout.shape.value_dim)?, HEAD_NORM_EPS)?,
            gate_activation: Pointwise::SILU,
            o_proj: weights.linear(&format!("{at}.o_proj"), [d_model, values])?,
        })))
    }

    /// They are stored as one, or as three. transformers saves three equal thirds, whatever the widths of q, k and v.
    fn filters(&self, weights: &mut Weights<'_>, at: &str) -> Result<[Convolution; 3]> {
        let (keys, taps) = (self.linear_heads.key_width(), self.conv_taps);
        let (channels, mut all) = ([keys, keys, self.linear_heads.value_width()], Vec::new());
        if weights.has(&format!("{at}.conv1d")) {
            return weights.convolutions(&format!("{at}.conv1d"), channels, taps);
        }
        for (letter, expected) in ["q", "k", "v"].into_iter().zip(channels) {
            let name = format!("{at}.{letter}_conv1d.weight");
            let stored = weights.shape(&name).and_then(<[usize]>::first).map_or(expected, |&stored| stored);
            all.extend(weights.tensor(&name, &[stored, 1, taps])?);
        }
        let (found, expected) = (all.len() / taps, channels.iter().sum::<usize>());
        if found != expected {
            return Err(Error::format(format!("the convolutions of {at:?} have {found} channels, not {expected}")));
        }
        Ok(Convolution::split(&all, None, channels, taps))
    }
}
