//! The layers that format 2 can name in place of linear attention.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MixerKind {
    Linear,
    Gla,
    DeltaNet,
    GatedDeltanet,
    Softmax,
}

impl MixerKind {
    /// Whether it is one of flash-linear-attention's layers.
    pub(super) fn is_fla(self) -> bool {
        matches!(self, Self::Gla | Self::DeltaNet | Self::GatedDeltanet)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(
    untagged,
    expecting = "expected linear, gla, delta_net, gated_deltanet or softmax, or a list with one for each layer"
)]
pub(crate) enum MixerKinds {
    Same(MixerKind),
    PerLayer(Vec<MixerKind>),
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a `theta`")]
pub(crate) struct RopeConfig {
    pub theta: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct MixerConfig {
    pub kinds: Option<MixerKinds>,
    pub head_dim: Option<usize>,
    pub value_dim: Option<usize>,
    pub rope: Option<RopeConfig>,
    pub conv_size: Option<usize>,
    pub output_gate: bool,
}
