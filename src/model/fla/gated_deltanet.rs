//! `gated_deltanet`: the delta rule, with a decay per head.

use linattn_kernels::{Activation, Curve, StateShape};

use super::{Architecture, Fields, Recipe, modules::conv_taps};
use crate::{
    Error, GatedAttention, Result,
    attention::HeadLayout,
    nn::{AttentionLayer, Branch, Operator, Step},
};

pub(super) const ARCHITECTURE: Architecture = Architecture { model_type: "gated_deltanet", default_layers: 21, read };

fn read(fields: &mut Fields, d_model: usize) -> Result<Recipe> {
    let (heads, key_dim) = (fields.size("num_heads", 6)?, fields.size("head_dim", 256)?);
    let value_heads = fields.size("num_v_heads", heads)?;
    if !value_heads.is_multiple_of(heads) {
        return Err(Error::invalid(format!("num_v_heads {value_heads} is not a multiple of num_heads {heads}")));
    }
    let shape = StateShape { key_dim, value_dim: fields.expanded("expand_v", 2.0, key_dim, 1)? };
    let (taps, gated) = (conv_taps(fields, true)?, fields.flag("use_gate", true)?);
    let sigmoid = fields.choice("output_gate_activation", &[("swish", false), ("silu", false), ("sigmoid", true)])?;
    let largest_beta = if fields.flag("allow_neg_eigval", false)? { 2.0 } else { 1.0 };
    // Published configs that began as a `delta_net`'s still have these.
    fields.ignore(&["expand_k", "qk_activation", "qk_norm", "use_beta", "use_output_norm"]);

    let layout = HeadLayout { query_heads: heads, key_heads: heads, value_heads, shape };
    Ok(Recipe::new(layout, move |modules| {
        let silu = |branch: Branch| branch.then([Step::Activate(Activation::Silu)]);
        let qkv = modules.qkv(taps)?.map(silu);
        let [a_proj, dt_bias, a_log, unused] = ["a_proj", "dt_bias", "A_log", "D"].map(|name| modules.name(name));
        // Early releases of fla saved it, but none has read it.
        modules.parts.source.skip(&unused);

        let step_size = modules.parts.linear_with_bias(&a_proj, [value_heads, d_model], &dt_bias)?;
        let rates = modules.parts.tensor(&a_log, &[value_heads])?;
        let factors = rates.iter().map(|rate| -rate.exp().min(f32::MAX)).collect();
        let decay = Branch::from(step_size).then([Step::Gate { curve: Curve::Softplus, factors, floor: f32::MIN }]);
        let beta = modules.branch("b_proj", value_heads)?.then_curve(Curve::Sigmoid, largest_beta);
        let output_gate = gated.then(|| modules.output_gate()).transpose()?;
        let output_gate =
            output_gate.map(|gate| if sigmoid { gate.then_curve(Curve::Sigmoid, 1.0) } else { silu(gate) });

        let operator = Operator::Gated(GatedAttention::new().with_qk_l2norm(true));
        let layer = modules.layer(operator, qkv, Some("o_norm"))?;
        Ok(AttentionLayer { decay: Some(decay), beta: Some(beta), output_gate, ..layer })
    }))
}
