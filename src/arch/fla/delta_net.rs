//! `delta_net`: the delta rule, without decay.

use linattn_kernels::{Activation, Divisor};

use super::{
    Recurrent,
    layer::{conv_taps, expanded_heads, largest_beta},
};
use crate::{
    Result,
    arch::{Decoder, Fields},
    nn::{
        Mixer, Pointwise,
        mixer::{Beta, DeltaNet},
    },
};

const QK_ACTIVATIONS: &[(&str, Activation)] = &[
    ("silu", Activation::Silu),
    ("relu", Activation::Relu),
    ("elu", Activation::EluPlusOne),
    ("identity", Activation::Identity),
];

pub(in crate::arch) fn read(fields: &mut Fields) -> Result<Decoder> {
    super::read(fields, 24, recurrent)
}

pub(super) fn recurrent(fields: &mut Fields, d_model: usize) -> Result<Recurrent> {
    let (layout, taps) = (expanded_heads(fields, d_model, 16, [1.0; 2])?, conv_taps(fields, true)?);
    let activation = Pointwise::Activation(fields.choice("qk_activation", QK_ACTIVATIONS)?);
    let qk_divisor = fields.choice("qk_norm", &[("l2", None), ("sum", Some(Divisor::AbsoluteSum(1e-6)))])?;
    let (gated, learned_beta) = (fields.flag("use_gate", false)?, fields.flag("use_beta", true)?);
    let largest = largest_beta(fields)?;
    fields.ignore(&["use_output_norm", "elementwise_affine"]);

    Recurrent::new(layout, move |layer| {
        let ([q_proj, k_proj, v_proj], conv) = layer.qkv(taps, [activation, activation, Pointwise::SILU])?;
        Ok(Mixer::DeltaNet(Box::new(DeltaNet {
            layout,
            q_proj,
            k_proj,
            v_proj,
            conv,
            qk_divisor,
            beta: Beta {
                b_proj: learned_beta.then(|| layer.input("b_proj", layout.value_heads)).transpose()?,
                largest,
            },
            g_proj: layer.output_gate(gated)?,
            norm: layer.head_norm(Some("o_norm"))?,
            o_proj: layer.output()?,
        })))
    })
}
