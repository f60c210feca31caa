//! One of fla's recurrent layers by itself, for models that are not fla's.

use serde_json::{Map, Value, json};

use super::{Layer, delta_net, gated_deltanet, gla};
use crate::{
    Config, Result,
    arch::{Fields, config::MixerKind},
    nn::Mixer,
    weights::Weights,
};

/// The layer in the module `at`, as fla would make it with the sizes of `config`. `kind` is one of fla's.
pub(in crate::arch) fn layer(
    config: &Config,
    kind: MixerKind,
    weights: &mut Weights<'_>,
    at: String,
    norm_eps: f32,
) -> Result<Mixer> {
    let (d_model, layout, mixer) = (config.d_model, config.layout(), &config.mixer);
    let ratio = |a: usize, b: usize| a as f64 / b as f64;
    let expand_v = match kind {
        MixerKind::GatedDeltanet => ratio(layout.shape.value_dim, layout.shape.key_dim),
        _ => ratio(layout.value_width(), d_model),
    };
    // Each kind reads those that it knows.
    let fields: [(&str, Value); _] = [
        ("num_heads", json!(config.n_heads)),
        ("head_dim", json!(layout.shape.key_dim)),
        ("expand_k", json!(ratio(layout.key_width(), d_model))),
        ("expand_v", json!(expand_v)),
        ("use_short_conv", json!(mixer.conv_size.is_some())),
        ("conv_size", json!(mixer.conv_size)),
        ("use_gate", json!(mixer.output_gate)),
        ("use_output_gate", json!(mixer.output_gate)),
    ];
    let read = match kind {
        MixerKind::Gla => gla::recurrent,
        MixerKind::DeltaNet => delta_net::recurrent,
        MixerKind::GatedDeltanet => gated_deltanet::recurrent,
        MixerKind::Linear | MixerKind::Softmax => unreachable!("{kind:?} is not one of fla's layers"),
    };
    let recurrent = read(&mut Fields::new(Map::from_iter(fields.map(|(name, value)| (name.into(), value)))), d_model)?;
    (recurrent.build)(&mut Layer { weights, at, d_model, norm_eps, layout: recurrent.layout })
}
