//! `nemotron_h`: NVIDIA's hybrids. Each stored layer is one branch: Mamba-2, attention without positions, an MLP or
//! experts.

use serde::Deserialize;

use super::{
    Blocks, Decoder, Fields, Size, attention,
    feed_forward::{RoutedExperts, SigmoidRouting, squared_relu},
    mamba2::{MambaFields, MambaLayer},
};
use crate::{
    Error, Norm, Result, limits,
    nn::{Block, Branch, Ffn, Mixer, NormOn, ffn::Experts},
    ops::SoftmaxAttention,
    weights::Weights,
};

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Layer {
    #[serde(alias = "linear_attention")]
    Mamba,
    #[serde(alias = "full_attention")]
    Attention,
    Mlp,
    Moe,
}

struct Nemotron {
    d_model: usize,
    d_ff: usize,
    eps: f32,
    layers: Vec<Layer>,
    mamba: MambaLayer,
    softmax: SoftmaxAttention,
    moe: Moe,
}

struct Moe {
    routed: RoutedExperts,
    shared_d_ff: usize,
    latent_width: Option<usize>,
    routing: SigmoidRouting,
}

pub(super) fn read(fields: &mut Fields) -> Result<Decoder> {
    fields.choice("mamba_hidden_act", &[("silu", ()), ("swish", ())])?;
    fields.choice("mlp_hidden_act", &[("relu2", ())])?;
    for (old, new) in
        [("mamba_n_groups", "n_groups"), ("mamba_d_conv", "conv_kernel"), ("mamba_dt_limit", "time_step_limit")]
    {
        // As in transformers, the old name wins.
        fields.prefer(old, new);
    }
    // They concern kernels, training and the draft layers. transformers reads none of the last two rows.
    #[rustfmt::skip]
    fields.ignore(&[
        "mamba_dt_init_floor", "mamba_dt_max", "mamba_dt_min", "mamba_ssm_cache_dtype", "mlp_bias", "use_mamba_kernels",
        "moe_shared_expert_overlap", "mtp_hybrid_override_pattern", "mtp_layers_block_type", "num_nextn_predict_layers",
        "attention_head_dim", "mamba_num_groups", "mamba_state_dim", "n_shared_experts", "norm_eps", "num_hidden_layers",
        "num_logits_to_keep", "num_query_groups", "partial_rotary_factor", "rms_norm_eps", "rope_theta",
    ]);
    let (d_model, eps) = (fields.size("hidden_size", 4096)?, fields.eps("layer_norm_epsilon", 1e-5)?);
    let (heads, context_length) = (fields.size("num_attention_heads", 32)?, fields.context_length(4096)?);
    let mamba = MambaFields {
        heads: Size::of("mamba_num_heads", 128),
        head_dim: Size::of("mamba_head_dim", 64),
        groups: Size::of("n_groups", 8),
        state_size: Size::of("ssm_state_size", 128),
        taps: Size::of("conv_kernel", 4),
    };
    let nemotron = Nemotron {
        d_model,
        d_ff: fields.size("intermediate_size", 21504)?,
        eps,
        layers: layers(fields)?,
        mamba: mamba.read(fields, d_model, eps)?,
        softmax: attention::read_operator(fields, heads, 8, 128)?,
        moe: Moe::read(fields)?,
    };
    Ok(Decoder {
        vocab_size: fields.size("vocab_size", 131_072)?,
        d_model,
        n_layers: nemotron.layers.len(),
        tied: fields.flag("tie_word_embeddings", false)?,
        embeddings: "embeddings",
        default_token_ids: [Some(1), Some(2)],
        context_length: nemotron.layers.contains(&Layer::Attention).then_some(context_length),
        blocks: Box::new(nemotron),
    })
}

/// A config lists them by name, or in a pattern with a character for each.
fn layers(fields: &mut Fields) -> Result<Vec<Layer>> {
    fields.rename("layer_types", "layers_block_type");
    let pattern: String = fields.take("hybrid_override_pattern")?.flatten().unwrap_or_else(|| "ME*-".into());
    let layer = |symbol| match symbol {
        'M' => Ok(Layer::Mamba),
        '*' => Ok(Layer::Attention),
        '-' => Ok(Layer::Mlp),
        'E' => Ok(Layer::Moe),
        other => Err(Error::format(format!("hybrid_override_pattern has {other:?}; expected M, *, - or E"))),
    };
    let listed: Option<Vec<_>> = fields.take("layers_block_type")?.flatten();
    let layers = listed.map_or_else(|| pattern.chars().map(layer).collect(), Ok)?;
    limits::positive("the number of layers", layers.len(), limits::MAX_LAYERS)?;
    if layers.iter().all(|layer| matches!(layer, Layer::Mlp | Layer::Moe)) {
        return Err(Error::format("the model has no layer that mixes tokens: neither Mamba-2 nor attention"));
    }
    Ok(layers)
}

impl Blocks for Nemotron {
    fn block(&self, weights: &mut Weights<'_>, layer: &str, index: usize) -> Result<Block> {
        let (at, d_model) = (format!("{layer}.mixer"), self.d_model);
        let norm = |weights: &mut Weights<'_>| self.norm(weights, &format!("{layer}.norm"));
        // Saved states depend on the order in which the tensors are read.
        let mixer = |norm, mixer: Mixer| Branch::new(NormOn::Input, norm, mixer);
        let ffn = |ffn: Ffn, norm| Branch::new(NormOn::Input, norm, ffn);
        Ok(Block::new([match self.layers[index] {
            Layer::Mamba => mixer(norm(weights)?, self.mamba.build(weights, &at)?),
            Layer::Attention => {
                mixer(norm(weights)?, attention::plain(weights, &at, d_model, self.softmax, None)?.into())
            }
            Layer::Moe => ffn(self.moe.build(weights, &at, d_model)?, norm(weights)?),
            Layer::Mlp => ffn(squared_relu(weights, &at, d_model, self.d_ff)?.into(), norm(weights)?),
        }]))
    }

    fn norm(&self, weights: &mut Weights<'_>, module: &str) -> Result<Norm> {
        Norm::rms(&weights.gain(module, self.d_model)?, self.eps)
    }

    fn final_norm(&self) -> &'static str {
        "norm_f"
    }
}

impl Moe {
    fn read(fields: &mut Fields) -> Result<Self> {
        let (count, d_ff) = (fields.size("n_routed_experts", 8)?, fields.size("moe_intermediate_size", 7688)?);
        let routed = RoutedExperts::read(fields, Size::of("n_routed_experts", count), 2, d_ff)?;
        Ok(Self {
            routed,
            shared_d_ff: fields.size("moe_shared_expert_intermediate_size", 7688)?,
            latent_width: fields.optional_size("moe_latent_size", None)?,
            routing: SigmoidRouting::read(fields, routed)?,
        })
    }

    fn build(&self, weights: &mut Weights<'_>, at: &str, d_model: usize) -> Result<Ffn> {
        let (routed, router) = (self.routed, self.routing.build(weights, at, d_model)?);
        let latent = |width| -> Result<_> {
            let down = weights.linear(&format!("{at}.fc1_latent_proj"), [width, d_model])?;
            Ok([down, weights.linear(&format!("{at}.fc2_latent_proj"), [d_model, width])?])
        };
        Ok(Ffn::Experts(Box::new(Experts {
            router,
            latent: self.latent_width.map(latent).transpose()?,
            experts: routed.squared_relu(weights, &format!("{at}.experts"), self.latent_width.unwrap_or(d_model))?,
            shared: Some(squared_relu(weights, &format!("{at}.shared_experts"), d_model, self.shared_d_ff)?),
            shared_gate: None,
        })))
    }
}
