//! `mamba2`: Mamba-2 layers alone, with nothing between them. Its hybrids take their layer from here.

use linattn_kernels::StateShape;
use serde::Deserialize;

use super::{Blocks, Decoder, Fields, Size, attention, decoder::layer_count};
use crate::{
    Error, Norm, Result,
    nn::{
        Block, Branch, Mixer, NormOn, Pointwise, QkvConvolution,
        mixer::{GateNorm, Mamba2},
    },
    ops::HeadLayout,
    weights::Weights,
};

/// The sizes and settings of a Mamba-2 layer.
pub(super) struct MambaLayer {
    d_model: usize,
    layout: HeadLayout,
    taps: usize,
    dt_limits: [f32; 2],
    eps: f32,
    pub norm: Option<GateNorm>,
    pub multipliers: Multipliers,
}

/// What the results of the projections are multiplied by.
#[derive(Clone, Copy)]
pub(super) struct Multipliers {
    /// Of z, x, B, C and dt.
    pub inputs: [f32; 5],
    pub output: f32,
}

/// What a config calls each size of the layer, and its default.
pub(super) struct MambaFields {
    pub heads: Size,
    pub head_dim: Size,
    pub groups: Size,
    pub state_size: Size,
    pub taps: Size,
}

pub(super) fn read(fields: &mut Fields) -> Result<Decoder> {
    if ["norm_eps", "D_has_hdim", "A_init_range"].iter().any(|name| fields.peek(name).is_some()) {
        return Err(Error::format(
            "this mamba2 is flash-linear-attention's, and only that of transformers is supported",
        ));
    }
    fields.choice("hidden_act", &[("silu", ()), ("swish", ())])?;
    // Published configs have these, which transformers does not read.
    fields.ignore(&["intermediate_size", "norm_before_gate", "rms_norm", "time_step_init_scheme", "time_step_scale"]);
    let (d_model, eps) = (fields.size("hidden_size", 4096)?, fields.eps("layer_norm_epsilon", 1e-5)?);
    let names = MambaFields {
        heads: Size::of("num_heads", 128),
        head_dim: Size::of("head_dim", 64),
        groups: Size::of("n_groups", 8),
        state_size: Size::of("state_size", 128),
        taps: Size::of("conv_kernel", 4),
    };
    Ok(Decoder {
        vocab_size: fields.size("vocab_size", 32768)?,
        d_model,
        n_layers: layer_count(fields, 64)?,
        tied: fields.flag("tie_word_embeddings", false)?,
        embeddings: "embeddings",
        default_token_ids: [Some(0), Some(2)],
        context_length: None,
        blocks: Box::new(names.read(fields, d_model, eps)?),
    })
}

impl Blocks for MambaLayer {
    fn block(&self, weights: &mut Weights<'_>, layer: &str, _: usize) -> Result<Block> {
        let norm = self.norm(weights, &format!("{layer}.norm"))?;
        Ok(Block::new([Branch::new(NormOn::Input, norm, self.build(weights, &format!("{layer}.mixer"))?)]))
    }

    fn norm(&self, weights: &mut Weights<'_>, module: &str) -> Result<Norm> {
        Norm::rms(&weights.gain(module, self.d_model)?, self.eps)
    }

    fn final_norm(&self) -> &'static str {
        "norm_f"
    }
}

impl MambaFields {
    pub fn read(self, fields: &mut Fields, d_model: usize, eps: f32) -> Result<MambaLayer> {
        // The first row follows from the sizes or the stored biases. The rest steer training or pick a kernel.
        #[rustfmt::skip]
        fields.ignore(&[
            "expand", "mamba_expand", "mamba_conv_bias", "mamba_proj_bias", "use_bias", "use_conv_bias",
            "chunk_size", "mamba_chunk_size", "rescale_prenorm_residual", "residual_in_fp32",
            "time_step_floor", "time_step_max", "time_step_min", "time_step_rank",
        ]);
        let mut size = |default: Size| fields.size(default.name, default.value);
        let (heads, groups, taps) = (size(self.heads)?, size(self.groups)?, size(self.taps)?);
        attention::check_groups(Size { value: heads, ..self.heads }, Size { value: groups, ..self.groups })?;
        let shape = StateShape { key_dim: size(self.state_size)?, value_dim: size(self.head_dim)? };
        let layout = attention::check_layout(HeadLayout::new([groups, groups, heads], shape))?;
        let (norm, multipliers) = (Some(GateNorm::After), Multipliers { inputs: [1.0; 5], output: 1.0 });
        Ok(MambaLayer { d_model, layout, taps, dt_limits: time_step_limits(fields)?, eps, norm, multipliers })
    }
}

fn time_step_limits(fields: &mut Fields) -> Result<[f32; 2]> {
    const UNLIMITED: [f32; 2] = [0.0, f32::INFINITY];

    /// transformers writes an infinity as `{"__float__": "Infinity"}`.
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a number")]
    enum Limit {
        Finite(f64),
        Tagged {
            #[serde(rename = "__float__")]
            text: String,
        },
    }

    let value = |limit| match limit {
        Limit::Finite(value) => value as f32,
        Limit::Tagged { text } => text.parse().unwrap_or(f32::NAN),
    };
    match fields.take::<Option<[Limit; 2]>>("time_step_limit")?.flatten().map_or(UNLIMITED, |limits| limits.map(value))
    {
        UNLIMITED => Ok(UNLIMITED),
        limits @ [low, high] if low.is_finite() && low <= high && high >= 0.0 => {
            fields.remember("time_step_limit", limits.map(f32::to_le_bytes).concat());
            Ok(limits)
        }
        limits => Err(Error::invalid(format!("time_step_limit {limits:?} is not a range of time steps"))),
    }
}

impl MambaLayer {
    /// From fields that start with `mamba_`. Without a `width` for all heads together, `mamba_expand` gives it.
    pub fn read_prefixed(fields: &mut Fields, d_model: usize, width: Option<usize>, eps: f32) -> Result<Self> {
        if fields.peek("mamba_d_head").is_some_and(|width| width == "auto") {
            fields.ignore(&["mamba_d_head"]);
        }
        let (heads, expanded) = (fields.size("mamba_n_heads", 128)?, fields.size("mamba_expand", 2)? * d_model);
        let names = MambaFields {
            heads: Size::of("mamba_n_heads", heads),
            head_dim: Size::of("mamba_d_head", width.unwrap_or(expanded) / heads),
            groups: Size::of("mamba_n_groups", 1),
            state_size: Size::of("mamba_d_state", 256),
            taps: Size::of("mamba_d_conv", 4),
        };
        names.read(fields, d_model, eps)
    }

    /// The layer in the module `at`.
    pub fn build(&self, weights: &mut Weights<'_>, at: &str) -> Result<Mixer> {
        let Self { d_model, layout, taps, dt_limits, eps, norm, multipliers } = *self;
        let [z_factor, v_factor, k_factor, q_factor, dt_factor] = multipliers.inputs;
        let (heads, keys, values) = (layout.value_heads, layout.key_width(), layout.value_width());
        let merged = weights.matrix(&format!("{at}.in_proj"), [2 * (values + keys) + heads, d_model])?;
        let [z, v, k, q, mut dt] = merged.split([values, values, keys, keys, heads]);
        // This bias is added after the multiplier.
        dt.add_bias(weights.read(&format!("{at}.dt_bias"), &[heads])?.iter().map(|bias| bias / dt_factor).collect());
        let [v_filters, k_filters, q_filters] =
            weights.convolutions(&format!("{at}.conv1d"), [values, keys, keys], taps)?;
        // A GGUF file has a row for each group.
        let groups = if weights.is_gguf() { &[layout.key_heads, values / layout.key_heads][..] } else { &[values] };
        let norm = norm.map(|place| -> Result<_> {
            let gain = weights.tensor(&format!("{at}.norm.weight"), groups)?;
            Ok((place, Norm::rms(&gain, eps)?.in_groups(layout.key_heads)))
        });
        let norm = norm.transpose()?;
        Ok(Mixer::Mamba2(Box::new(Mamba2 {
            layout,
            q_proj: weights.pack(q)?.times(q_factor),
            k_proj: weights.pack(k)?.times(k_factor),
            v_proj: weights.pack(v)?.times(v_factor),
            z_proj: weights.pack(z)?.times(z_factor),
            dt_proj: weights.pack(dt)?.times(dt_factor),
            conv: QkvConvolution {
                filters: Some([q_filters, k_filters, v_filters]),
                activations: [Pointwise::SILU; 3],
            },
            dt_limits,
            decay_rates: attention::decay_rates(weights, at, heads)?,
            skip: weights.tensor(&format!("{at}.D"), &[heads])?,
            norm,
            o_proj: weights.linear(&format!("{at}.out_proj"), [d_model, values])?.times(multipliers.output),
        })))
    }
}
