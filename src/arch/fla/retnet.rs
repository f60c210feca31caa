//! `retnet`: multi-scale retention.

use super::{
    Recurrent,
    layer::{FEATURE_MAPS, conv_taps, expanded_heads, share_keys_and_values},
};
use crate::{
    Result,
    arch::{Decoder, Fields, attention::check_layout, rope},
    nn::{Mixer, Pointwise, mixer::Retention},
};

pub(in crate::arch) fn read(fields: &mut Fields) -> Result<Decoder> {
    super::read_with(fields, super::Defaults { layers: 24, hidden_ratio: 2.0 }, recurrent)
}

fn recurrent(fields: &mut Fields, d_model: usize) -> Result<Recurrent> {
    let layout = check_layout(expanded_heads(fields, d_model, 8, [1.0, 2.0])?)?;
    let projected = share_keys_and_values(fields, layout)?;
    let (taps, feature_map) = (conv_taps(fields, false)?, fields.choice("feature_map", FEATURE_MAPS)?);
    let (gated, affine) = (fields.flag("use_output_gate", true)?, fields.flag("elementwise_affine", true)?);
    let rope = rope::plain(10_000.0, layout.shape.key_dim)?;

    Recurrent::new(projected, move |layer| {
        // fla's model does not pass `use_short_conv` on to its layers.
        let taps = taps.filter(|_| layer.weights.has(&layer.name("q_conv1d")));
        let activation = if taps.is_some() { Pointwise::SILU } else { Pointwise::IDENTITY };
        let ([q_proj, k_proj, v_proj], conv) = layer.qkv(taps, [activation; 3])?;
        let (g_proj, norm) = layer.gate_and_norm(gated, affine)?;
        Ok(Mixer::Retention(Box::new(Retention {
            layout,
            group: layout.key_heads / projected.key_heads,
            q_proj,
            k_proj,
            v_proj,
            g_proj,
            conv,
            feature_map,
            rope: rope.clone(),
            decays: (0..layout.value_heads).map(|head| (1.0 - 0.5f32.powi(5 + head as i32)).ln()).collect(),
            norm,
            o_proj: layer.output()?,
        })))
    })
}
