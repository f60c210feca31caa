//! The layers of Kimi's delta attention.

use std::iter;

use linattn_kernels::StateShape;
use serde::Deserialize;

use crate::{
    Error, Norm, Result,
    arch::{Fields, attention},
    nn::{Factored, Mixer, Pointwise, QkvConvolution, mixer::Kda},
    ops::HeadLayout,
    weights::Weights,
};

/// The lists in `linear_attn_config`.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub(super) struct LayerLists {
    full_attn_layers: Option<Vec<usize>>,
    kda_layers: Option<Vec<usize>>,
}

impl LayerLists {
    /// Moves the other fields of `linear_attn_config` to the top, where they win. `own` has those that only some types
    /// have, with their names there.
    pub fn read(fields: &mut Fields, own: &[(&str, &str)]) -> Result<Self> {
        const SIZES: [(&str, &str); 3] = [
            ("num_heads", "linear_num_heads"),
            ("head_dim", "linear_head_dim"),
            ("short_conv_kernel_size", "linear_conv_kernel_dim"),
        ];
        for (inner, outer) in SIZES.iter().chain(own) {
            if let Some(value) = fields.take_inner("linear_attn_config", inner) {
                fields.set(outer, value);
            }
        }
        Ok(fields.take("linear_attn_config")?.flatten().unwrap_or_default())
    }

    /// Gives a config without `layer_types` those of the lists, which count from `first`.
    pub fn fill_in(self, fields: &mut Fields, n_layers: usize, first: usize) -> Result<()> {
        let is_wanted = fields.peek("layer_types").is_none_or(|types| types.is_null());
        let Some((full, linear)) = self.full_attn_layers.zip(self.kda_layers).filter(|_| is_wanted) else {
            return Ok(());
        };
        let name = |layer| match (linear.contains(&layer), full.contains(&layer)) {
            (true, false) => Ok("linear_attention"),
            (false, true) => Ok("full_attention"),
            _ => Err(Error::invalid(format!("layer {layer} must be in one of kda_layers and full_attn_layers"))),
        };
        fields.set("layer_types", (first..first + n_layers).map(name).collect::<Result<Vec<_>>>()?);
        Ok(())
    }
}

pub(super) struct DeltaConfig {
    layout: HeadLayout,
    taps: usize,
    pub lowest_decay: Option<f32>,
    /// Whether the decay and the gate go through a layer as narrow as a head.
    pub is_low_rank: bool,
}

impl DeltaConfig {
    /// The arguments are the defaults of the three sizes.
    pub fn read(fields: &mut Fields, heads: usize, head_dim: usize, taps: usize) -> Result<Self> {
        let (heads, width) = (fields.size("linear_num_heads", heads)?, fields.size("linear_head_dim", head_dim)?);
        let layout = HeadLayout::new([heads; 3], StateShape { key_dim: width, value_dim: width });
        let taps = fields.size("linear_conv_kernel_dim", taps)?;
        Ok(Self { layout: attention::check_layout(layout)?, taps, lowest_decay: None, is_low_rank: true })
    }

    /// The bound on the log-decay in the field `name`.
    pub fn lower_bound(fields: &mut Fields, name: &'static str) -> Result<f32> {
        match fields.number(name, -5.0)? as f32 {
            bound @ f32::MIN..=0.0 => Ok(bound),
            bound => Err(Error::invalid(format!("{name} must be finite and not positive, but is {bound}"))),
        }
    }

    pub fn build(&self, weights: &mut Weights<'_>, at: &str, d_model: usize, eps: f32) -> Result<Mixer> {
        let (heads, head_dim, width) = (self.layout.value_heads, self.layout.shape.key_dim, self.layout.key_width());
        let [q, k, v] = attention::qkv(weights, at, [width; 3], d_model)?;
        let filters = match weights.has(&format!("{at}.conv1d")) {
            true => weights.convolutions(&format!("{at}.conv1d"), [width; 3], self.taps)?,
            false => {
                let mut own = |letter| weights.convolutions(&format!("{at}.{letter}_conv1d"), [width], self.taps);
                let ([q], [k], [v]) = (own("q")?, own("k")?, own("v")?);
                [q, k, v]
            }
        };
        let dt_bias = weights.read(&format!("{at}.dt_bias"), &[width])?;
        let rates = self.decay_rates(weights, at)?;
        Ok(Mixer::Kda(Box::new(Kda {
            layout: self.layout,
            q_proj: weights.pack(q)?,
            k_proj: weights.pack(k)?,
            v_proj: weights.pack(v)?,
            b_proj: weights.linear(&format!("{at}.b_proj"), [heads, d_model])?,
            f_proj: self.factored(weights, &format!("{at}.f"), d_model, Some(dt_bias))?,
            g_proj: self.factored(weights, &format!("{at}.g"), d_model, None)?,
            conv: QkvConvolution { filters: Some(filters), activations: [Pointwise::SILU; 3] },
            decay_rates: rates.into_iter().flat_map(|rate| iter::repeat_n(rate, head_dim)).collect(),
            lowest_decay: self.lowest_decay,
            largest_beta: 1.0,
            norm: Norm::rms(&weights.gain(&format!("{at}.o_norm"), head_dim)?, eps)?,
            o_proj: weights.linear(&format!("{at}.o_proj"), [d_model, width])?,
        })))
    }

    /// `−exp(A_log)`, for each head.
    fn decay_rates(&self, weights: &mut Weights<'_>, at: &str) -> Result<Vec<f32>> {
        let heads = self.layout.value_heads;
        // Kimi's has four axes.
        let has_four = weights.shape(&format!("{at}.A_log")).is_some_and(|shape| shape.len() == 4);
        let shape = if has_four { vec![1, 1, heads, 1] } else { vec![heads] };
        let rates = attention::decay_rates_of_shape(weights, at, &shape)?;
        // Ling's GGUF files have them without the sign.
        Ok(rates.into_iter().map(|rate| -rate.abs()).collect())
    }

    /// The projection whose modules' names begin with `start`.
    fn factored(
        &self,
        weights: &mut Weights<'_>,
        start: &str,
        d_model: usize,
        bias: Option<Vec<f32>>,
    ) -> Result<Factored> {
        let (rank, width) = (self.layout.shape.key_dim, self.layout.key_width());
        let down = self.is_low_rank.then(|| weights.linear(&format!("{start}_a_proj"), [rank, d_model])).transpose()?;
        let mut up = match down {
            Some(_) => weights.matrix(&format!("{start}_b_proj"), [width, rank])?,
            None if weights.is_gguf() => weights.matrix(&format!("{start}_a_proj"), [width, d_model])?,
            None => weights.matrix(&format!("{start}_proj"), [width, d_model])?,
        };
        bias.into_iter().for_each(|bias| up.add_bias(bias));
        Ok(Factored { down, up: weights.pack(up)? })
    }
}
