//! What a config adds to the hash by which saved states name their model. It is fixed for every model that a release
//! can load.

use super::{
    Config, MlpKind, NormKind,
    config::{InputKind, MixerKind, PositionKind},
    fields::Settings,
};
use crate::{FeatureMap, Mode, Placement, nn::ends::Pooling, weights::Fingerprint};

/// The types that state format 1 first covered, which it did only without softmax layers, that is, without `attn`.
const FIRST_TYPES: [&str; 4] = ["linear_attn", "gla", "delta_net", "gated_deltanet"];

pub(super) fn of_language_model(model_type: &str, settings: &Settings) -> Fingerprint {
    let mut hash = Fingerprint::default();
    hash.by_value = FIRST_TYPES.contains(&model_type) && !settings.contains_key("attn");
    hash.bytes(model_type.as_bytes());
    for (name, value) in settings {
        hash.bytes(name.as_bytes());
        hash.bytes(value);
    }
    hash
}

pub(super) fn of_own_format(config: &Config) -> Fingerprint {
    let attention = config.attention;
    let mode = match attention.mode {
        Mode::Causal => 0,
        Mode::Strict => 1,
        Mode::Bidirectional => 2,
    };
    let feature_map = match attention.feature_map {
        FeatureMap::Elu => 0,
        FeatureMap::Relu => 1,
        FeatureMap::Identity => 2,
    };
    let sizes = [config.d_model, config.n_heads, config.n_layers].map(|size| size as u32);
    let mut hash = Fingerprint::default();
    hash.by_value = true;
    hash.words(sizes.into_iter().chain([mode, feature_map, attention.normalize.into(), attention.eps.to_bits()]));
    if let Some(block) = &config.block {
        let norm = match block.norm {
            NormKind::Rms => 0,
            NormKind::Layer => 1,
        };
        let placement = match block.placement {
            Placement::Pre => 0,
            Placement::Post => 1,
        };
        let mlp = match block.mlp {
            MlpKind::None => 0,
            MlpKind::Relu => 1,
            MlpKind::Gelu => 2,
            MlpKind::SwiGlu => 3,
        };
        hash.words([norm, placement, mlp, block.norm_eps().to_bits(), block.final_norm.into()]);
    }
    add_format_2(config, &mut hash);
    hash
}

/// Only what is in use counts, so a model that format 1 can describe has the same fingerprint in both formats.
fn add_format_2(config: &Config, hash: &mut Fingerprint) {
    let mut setting = |name: &str, value: Option<u64>| {
        value.inspect(|value| hash.bytes(&[name.as_bytes(), &value.to_le_bytes()].concat()));
    };
    for layer in 0..config.n_layers {
        let name = match config.mixer_kind(layer) {
            MixerKind::Linear => continue,
            MixerKind::Gla => "gla",
            MixerKind::DeltaNet => "delta_net",
            MixerKind::GatedDeltanet => "gated_deltanet",
            MixerKind::Softmax => "softmax",
        };
        setting(name, Some(layer as u64));
    }
    // Every size that is not here shows in the length of some tensor.
    let (mixer, ends) = (&config.mixer, config.ends);
    setting("rope", mixer.rope.map(|rope| rope.theta.to_bits()));
    setting("conv_size", mixer.conv_size.map(|taps| taps as u64));
    setting("output_gate", mixer.output_gate.then_some(1));
    setting("input", ends.input.map(|input| matches!(input, InputKind::Embedding { .. }).into()));
    setting("positions", ends.positions.map(|positions| matches!(positions, PositionKind::Learned { .. }).into()));
    setting("d_out", ends.d_out.map(|d_out| d_out as u64));
    let pooling = |pooling| match pooling {
        Pooling::Mean => 0,
        Pooling::First => 1,
        Pooling::Last => 2,
        Pooling::Max => 3,
    };
    setting("pooling", ends.pooling.map(pooling));
}
