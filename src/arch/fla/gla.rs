//! `gla`: gated linear attention, with a low-rank decay per key channel.

use super::{
    Recurrent,
    layer::{FEATURE_MAPS, conv_taps, expanded_heads, share_keys_and_values},
};
use crate::{
    Result,
    arch::{Decoder, Fields},
    nn::{Mixer, Pointwise, mixer::Gla},
};

// No field of the config sets these two.
const DECAY_RANK: usize = 16;
const DECAY_DIVISOR: f32 = 16.0;

pub(in crate::arch) fn read(fields: &mut Fields) -> Result<Decoder> {
    super::read(fields, 24, recurrent)
}

pub(super) fn recurrent(fields: &mut Fields, d_model: usize) -> Result<Recurrent> {
    let layout =
        expanded_heads(fields, d_model, 4, [0.5, 1.0]).and_then(|layout| share_keys_and_values(fields, layout))?;
    let (taps, feature_map) = (conv_taps(fields, false)?, fields.choice("feature_map", FEATURE_MAPS)?);
    let (gated, affine) = (fields.flag("use_output_gate", true)?, fields.flag("elementwise_affine", true)?);
    let decay_floor = fields.number("clamp_min", f64::NEG_INFINITY)? as f32;
    fields.ignore(&["use_gk", "use_gv"]);

    Recurrent::new(layout, move |layer| {
        let activation = if taps.is_some() { Pointwise::SILU } else { Pointwise::IDENTITY };
        let ([q_proj, k_proj, v_proj], conv) = layer.qkv(taps, [activation; 3])?;
        let decay_down = layer.input("gk_proj.0", DECAY_RANK)?;
        let decay_up = layer.linear("gk_proj.1", [layout.key_width(), DECAY_RANK])?;
        let (g_proj, norm) = layer.gate_and_norm(gated, affine)?;
        Ok(Mixer::Gla(Box::new(Gla {
            layout,
            q_proj,
            k_proj,
            v_proj,
            conv,
            feature_map,
            decay_down,
            decay_up,
            decay_factors: vec![1.0 / DECAY_DIVISOR; layout.key_width()],
            decay_floor,
            g_proj,
            norm,
            o_proj: layer.output()?,
        })))
    })
}
