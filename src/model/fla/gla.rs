//! `gla`: gated linear attention, with a low-rank decay per key channel.

use linattn_kernels::{Activation, Curve};

use super::{
    Architecture, Fields, Recipe,
    modules::{conv_taps, expanded_heads, share_keys_and_values},
};
use crate::{
    GatedAttention, Result,
    nn::{AttentionLayer, Branch, Mix, Operator, Step},
};

pub(super) const ARCHITECTURE: Architecture = Architecture { model_type: "gla", default_layers: 24, read };

// No field of the config sets these two.
const DECAY_RANK: usize = 16;
const DECAY_DIVISOR: f32 = 16.0;

const SILU: Step = Step::Activate(Activation::Silu);

type Map = fn(Branch) -> Branch;

const FEATURE_MAPS: &[(&str, Map)] = &[
    ("null", |x| x),
    ("relu", |x| x.then([Step::Activate(Activation::Relu)])),
    ("silu", |x| x.then([SILU])),
    ("swish", |x| x.then([SILU])),
    ("sigmoid", |x| x.then_curve(Curve::Sigmoid, 1.0)),
    ("logsigmoid", |x| x.then_curve(Curve::LogSigmoid, 1.0)),
    ("sqrelu", |x| x.then_curve(Curve::SquaredRelu, 1.0)),
    ("gelu", |x| x.then_curve(Curve::TanhGelu, 1.0)),
];

fn read(fields: &mut Fields, d_model: usize) -> Result<Recipe> {
    let layout = expanded_heads(fields, d_model, 4, 0.5).and_then(|layout| share_keys_and_values(fields, layout))?;
    let (taps, feature_map) = (conv_taps(fields, false)?, fields.choice("feature_map", FEATURE_MAPS)?);
    let (gated, affine) = (fields.flag("use_output_gate", true)?, fields.flag("elementwise_affine", true)?);
    let floor = fields.number("clamp_min", f64::NEG_INFINITY)? as f32;
    fields.ignore(&["use_gk", "use_gv"]);

    Ok(Recipe::new(layout, move |modules| {
        let [q, k, v] = modules.qkv(taps)?.map(|branch| branch.then(taps.map(|_| SILU)));
        let channels = k.outputs();
        let low_rank = modules.branch("gk_proj.0", DECAY_RANK)?;
        let decay = low_rank.with_mix(Mix::Expansion(modules.linear("gk_proj.1", [channels, DECAY_RANK])?));
        let factors = vec![1.0 / DECAY_DIVISOR; channels];
        let decay = Some(decay.then([Step::Gate { curve: Curve::LogSigmoid, factors, floor }]));
        let output_gate = gated.then(|| modules.output_gate()).transpose()?.map(|gate| gate.then([SILU]));

        // Which name the norm has depends on `fuse_norm`, which changes nothing else.
        let is_fused = gated && modules.parts.source.shape(&modules.name("g_norm")).is_none();
        let norm = affine.then_some(if is_fused { "g_norm_swish_gate" } else { "g_norm" });
        let layer = modules.layer(Operator::Gated(GatedAttention::new()), [feature_map(q), feature_map(k), v], norm)?;
        Ok(AttentionLayer { decay, output_gate, ..layer })
    }))
}
