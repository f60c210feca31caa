//! `linear_attn`: plain linear attention under a feature map.

use linattn_kernels::{Activation, Divisor};

use super::{
    Architecture, Fields, Modules, Recipe,
    modules::{expanded_heads, share_keys_and_values},
};
use crate::{
    FeatureMap, LinearAttention, Result,
    nn::{Operator, Step},
};

pub(super) const ARCHITECTURE: Architecture = Architecture { model_type: "linear_attn", default_layers: 24, read };

const FEATURE_MAPS: &[(&str, Option<Activation>)] = &[
    ("elementwise_product", None),
    ("elu", Some(Activation::EluPlusOne)),
    ("relu", Some(Activation::Relu)),
    ("identity", Some(Activation::Identity)),
];

fn read(fields: &mut Fields, d_model: usize) -> Result<Recipe> {
    let layout = expanded_heads(fields, d_model, 4, 1.0).and_then(|layout| share_keys_and_values(fields, layout))?;
    let (activation, tied) = (fields.choice("feature_map", FEATURE_MAPS)?, fields.flag("tie_feature_map_qk", false)?);
    let (norm_q, norm_k) = (fields.flag("norm_q", false)?, fields.flag("norm_k", false)?);
    let (normalize, affine) = (fields.flag("norm_feature_map", false)?, fields.flag("elementwise_affine", true)?);

    // fla scales q by 1/√K, and our operator has no scale. Its normaliser and the RMSNorm that
    // follows both cancel one, provided that their eps is scaled to match.
    let key_dim = layout.shape.key_dim;
    let operator = LinearAttention::new().with_feature_map(FeatureMap::Identity).with_normalize(normalize);
    let operator = Operator::Linear(operator.with_eps(1e-10 * (key_dim as f32).sqrt()));
    Ok(Recipe::new(layout, move |modules| {
        if !normalize {
            modules.norm_eps *= key_dim as f32;
        }
        let [q, k, v] = modules.qkv(None)?;
        let [map_q, map_k] = match activation {
            Some(activation) => [activation; 2].map(Step::Activate),
            None => products(modules, tied)?,
        };
        let divide = |wanted: bool| wanted.then_some(Step::Divide(Divisor::Sum(1e-4), key_dim));
        let qkv = [q.then([map_q]).then(divide(norm_q)), k.then([map_k]).then(divide(norm_k)), v];
        modules.layer(operator, qkv, affine.then_some("norm"))
    }))
}

/// The learned feature maps of q and k.
fn products(modules: &mut Modules<'_, '_>, tied: bool) -> Result<[Step; 2]> {
    let shape = [modules.layout.shape.key_dim; 2];
    let mut factor = |layer: &str| -> Result<_> {
        let [q, k] = ["q", "k"].map(|letter| modules.name(&format!("feature_map_{letter}.{layer}")));
        Ok(match tied {
            true => modules.parts.tied([&q, &k], shape, "tie_feature_map_qk").map(|shared| (shared.clone(), shared))?,
            false => (modules.parts.linear(&q, shape)?, modules.parts.linear(&k, shape)?),
        })
    };
    let (first, second) = (factor("layer1")?, factor("layer2")?);
    Ok([Step::Product([first.0, second.0]), Step::Product([first.1, second.1])])
}
