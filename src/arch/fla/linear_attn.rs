//! `linear_attn`: plain linear attention under a feature map.

use linattn_kernels::{Activation, Divisor};

use super::{
    Layer, Recurrent,
    layer::{expanded_heads, share_keys_and_values},
};
use crate::{
    Error, FeatureMap, Linear, LinearAttention, Result,
    arch::{Decoder, Fields},
    nn::{
        Mixer, Pointwise,
        mixer::{FeatureLayer, LinearMixer, QkFeatures},
    },
};

const FEATURE_MAPS: &[(&str, Option<Activation>)] = &[
    ("elementwise_product", None),
    ("elu", Some(Activation::EluPlusOne)),
    ("relu", Some(Activation::Relu)),
    ("identity", Some(Activation::Identity)),
];

pub(in crate::arch) fn read(fields: &mut Fields) -> Result<Decoder> {
    super::read(fields, 24, recurrent)
}

fn recurrent(fields: &mut Fields, d_model: usize) -> Result<Recurrent> {
    let layout =
        expanded_heads(fields, d_model, 4, [1.0; 2]).and_then(|layout| share_keys_and_values(fields, layout))?;
    let (activation, tied) = (fields.choice("feature_map", FEATURE_MAPS)?, fields.flag("tie_feature_map_qk", false)?);
    let (norm_q, norm_k) = (fields.flag("norm_q", false)?, fields.flag("norm_k", false)?);
    let (normalize, affine) = (fields.flag("norm_feature_map", false)?, fields.flag("elementwise_affine", true)?);

    // fla scales q by 1/√K, and our operator has no scale. Its normaliser and the RMSNorm that
    // follows both cancel one, provided that their eps is scaled to match.
    let key_dim = layout.shape.key_dim;
    let operator = LinearAttention::new().with_feature_map(FeatureMap::Identity).with_normalize(normalize);
    let operator = operator.with_eps(1e-10 * (key_dim as f32).sqrt());
    Recurrent::new(layout, move |layer| {
        if !normalize {
            layer.norm_eps *= key_dim as f32;
        }
        let ([q_proj, k_proj, v_proj], _) = layer.qkv(None, [Pointwise::IDENTITY; 3])?;
        let (q_product, k_product) = activation.is_none().then(|| products(layer, tied)).transpose()?.unzip();
        let feature_layer = |product, divided: bool| FeatureLayer {
            product,
            activation: Pointwise::Activation(activation.unwrap_or_default()),
            divisor: divided.then_some(Divisor::Sum(1e-4)),
        };
        Ok(Mixer::Linear(Box::new(LinearMixer {
            operator,
            layout,
            q_proj,
            k_proj,
            v_proj,
            rope: None,
            features: Some(QkFeatures { q: feature_layer(q_product, norm_q), k: feature_layer(k_product, norm_k) }),
            norm: Some(layer.head_norm(affine.then_some("norm"))?),
            o_proj: layer.output()?,
        })))
    })
}

/// The factors of the learned feature maps of q and of k.
fn products(layer: &mut Layer<'_, '_>, tied: bool) -> Result<([Linear; 2], [Linear; 2])> {
    let shape = [layer.layout.shape.key_dim; 2];
    let mut factor = |factor: &str| -> Result<_> {
        let ([q, k], weights) =
            (["q", "k"].map(|letter| layer.name(&format!("feature_map_{letter}.{factor}"))), &mut *layer.weights);
        if !tied {
            return Ok((weights.linear(&q, shape)?, weights.linear(&k, shape)?));
        }
        // A tied matrix may be stored under either name, or under both.
        let shared = weights.matrix(if !weights.has(&q) && weights.has(&k) { &k } else { &q }, shape)?;
        if weights.has(&k) && !weights.matrix(&k, shape)?.equals(&shared)? {
            let reason = format!("tie_feature_map_qk is true, but {q:?} and {k:?} differ; set it to false to use both");
            return Err(Error::format(reason));
        }
        weights.pack(shared).map(|shared| (shared.clone(), shared))
    };
    let (first, second) = (factor("layer1")?, factor("layer2")?);
    Ok(([first.0, second.0], [first.1, second.1]))
}
