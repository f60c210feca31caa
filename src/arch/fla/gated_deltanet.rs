//! `gated_deltanet`: the delta rule, with a decay per head.

use super::{
    Recurrent,
    layer::{conv_taps, largest_beta, sized_heads},
};
use crate::{
    Result,
    arch::{Decoder, Fields, attention::decay_rates},
    nn::{Mixer, Pointwise, mixer::GatedDeltaNet},
};

const GATE_ACTIVATIONS: &[(&str, Pointwise)] =
    &[("swish", Pointwise::SILU), ("silu", Pointwise::SILU), ("sigmoid", Pointwise::SIGMOID)];

pub(in crate::arch) fn read(fields: &mut Fields) -> Result<Decoder> {
    super::read(fields, 21, recurrent)
}

pub(super) fn recurrent(fields: &mut Fields, d_model: usize) -> Result<Recurrent> {
    let layout = sized_heads(fields, 6, 256, 2.0)?;
    let value_heads = layout.value_heads;
    let (taps, gated) = (conv_taps(fields, true)?, fields.flag("use_gate", true)?);
    let (gate_activation, largest_beta) =
        (fields.choice("output_gate_activation", GATE_ACTIVATIONS)?, largest_beta(fields)?);
    // Published configs that began as a `delta_net`'s still have these.
    fields.ignore(&["expand_k", "qk_activation", "qk_norm", "use_beta", "use_output_norm", "elementwise_affine"]);

    Recurrent::new(layout, move |layer| {
        let ([q_proj, k_proj, v_proj], conv) = layer.qkv(taps, [Pointwise::SILU; 3])?;
        let [a_proj, dt_bias, unused] = ["a_proj", "dt_bias", "D"].map(|name| layer.name(name));
        // Early releases of fla saved it, but none has read it.
        layer.weights.skip(None, |name| name == unused);
        let mut a = layer.weights.matrix(&a_proj, [value_heads, d_model])?;
        a.add_bias(layer.weights.read(&dt_bias, &[value_heads])?);
        Ok(Mixer::GatedDeltaNet(Box::new(GatedDeltaNet {
            layout,
            q_proj,
            k_proj,
            v_proj,
            conv,
            a_proj: layer.weights.pack(a)?,
            decay_rates: decay_rates(layer.weights, &layer.at, value_heads)?,
            b_proj: layer.input("b_proj", value_heads)?,
            largest_beta,
            z_proj: layer.output_gate(gated)?,
            gate_activation,
            norm: layer.head_norm(Some("o_norm"))?,
            o_proj: layer.output()?,
        })))
    })
}
