//! `kda`: Kimi's delta attention.

use std::iter;

use super::{
    Recurrent,
    layer::{conv_taps, largest_beta, sized_heads},
};
use crate::{
    Error, Result,
    arch::{Decoder, Fields, attention::decay_rates},
    nn::{Factored, Mixer, Pointwise, mixer::Kda},
};

pub(in crate::arch) fn read(fields: &mut Fields) -> Result<Decoder> {
    super::read(fields, 24, recurrent)
}

fn recurrent(fields: &mut Fields, _: usize) -> Result<Recurrent> {
    let (layout, taps, largest_beta) =
        (sized_heads(fields, 16, 128, 1.0)?, conv_taps(fields, true)?, largest_beta(fields)?);
    let lowest_decay =
        Some(fields.number("lower_bound", f64::MIN)?).filter(|&bound| bound != f64::MIN).map(|bound| bound as f32);
    if let Some(bound) = lowest_decay.filter(|bound| !(f32::MIN..=0.0).contains(bound)) {
        return Err(Error::invalid(format!("lower_bound must be finite and not positive, but is {bound}")));
    }
    // It picks a kernel.
    fields.ignore(&["safe_gate"]);

    Recurrent::new(layout, move |layer| {
        let (heads, key_dim, rank) = (layout.value_heads, layout.shape.key_dim, layout.shape.value_dim);
        let ([q_proj, k_proj, v_proj], conv) = layer.qkv(taps, [Pointwise::SILU; 3])?;
        let mut f_up = layer.weights.matrix(&layer.name("f_proj.1"), [heads * key_dim, rank])?;
        f_up.add_bias(layer.weights.read(&layer.name("dt_bias"), &[heads * key_dim])?);
        let rates = decay_rates(layer.weights, &layer.at, heads)?;
        let g_up = layer.linear("g_proj.1", [layout.value_width(), rank])?;
        Ok(Mixer::Kda(Box::new(Kda {
            layout,
            q_proj,
            k_proj,
            v_proj,
            conv,
            b_proj: layer.input("b_proj", heads)?,
            f_proj: Factored { down: Some(layer.input("f_proj.0", rank)?), up: layer.weights.pack(f_up)? },
            g_proj: Factored { down: Some(layer.input("g_proj.0", rank)?), up: g_up },
            decay_rates: rates.into_iter().flat_map(|rate| iter::repeat_n(rate, key_dim)).collect(),
            lowest_decay,
            largest_beta,
            norm: layer.head_norm(Some("o_norm"))?,
            o_proj: layer.output()?,
        })))
    })
}
