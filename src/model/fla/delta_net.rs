//! `delta_net`: the delta rule, without decay.

use linattn_kernels::{Activation, Curve, Divisor};

use super::{
    Architecture, Fields, Recipe,
    modules::{conv_taps, expanded_heads},
};
use crate::{
    GatedAttention, Linear, Result,
    nn::{AttentionLayer, Branch, Operator, Step},
};

pub(super) const ARCHITECTURE: Architecture = Architecture { model_type: "delta_net", default_layers: 24, read };

const QK_ACTIVATIONS: &[(&str, Activation)] = &[
    ("silu", Activation::Silu),
    ("relu", Activation::Relu),
    ("elu", Activation::EluPlusOne),
    ("identity", Activation::Identity),
];

fn read(fields: &mut Fields, d_model: usize) -> Result<Recipe> {
    let (layout, taps) = (expanded_heads(fields, d_model, 16, 1.0)?, conv_taps(fields, true)?);
    let activation = fields.choice("qk_activation", QK_ACTIVATIONS)?;
    let l2norm = fields.choice("qk_norm", &[("l2", true), ("sum", false)])?;
    let (gated, learned_beta) = (fields.flag("use_gate", false)?, fields.flag("use_beta", true)?);
    let largest_beta = if fields.flag("allow_neg_eigval", false)? { 2.0 } else { 1.0 };
    fields.ignore(&["use_output_norm"]);

    Ok(Recipe::new(layout, move |modules| {
        let (heads, silu) = (layout.value_heads, || [Step::Activate(Activation::Silu)]);
        let [q, k, v] = modules.qkv(taps)?;
        let divide = (!l2norm).then_some(Step::Divide(Divisor::AbsoluteSum(1e-6), layout.shape.key_dim));
        let [q, k] = [q, k].map(|branch| branch.then([Step::Activate(activation)]).then(divide.clone()));
        let beta = if learned_beta {
            modules.branch("b_proj", heads)?.then_curve(Curve::Sigmoid, largest_beta)
        } else {
            // A constant, since the sigmoid of 0 is exactly a half.
            let zeros = Linear::new(&vec![0.0; heads * d_model], [heads, d_model], None)?;
            Branch::from(zeros).then_curve(Curve::Sigmoid, 2.0 * largest_beta)
        };
        let output_gate = gated.then(|| modules.output_gate()).transpose()?.map(|gate| gate.then(silu()));
        let operator = Operator::Gated(GatedAttention::new().with_qk_l2norm(l2norm));
        let layer = modules.layer(operator, [q, k, v.then(silu())], Some("o_norm"))?;
        Ok(AttentionLayer { beta: Some(beta), output_gate, ..layer })
    }))
}
