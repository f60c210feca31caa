//! The mixer of each layer, and the shape of its heads.

use linattn_kernels::StateShape;

use super::{
    Config,
    mixers::{MixerKind, MixerKinds, RopeConfig},
};
use crate::{
    Error, LinearAttention, Result,
    arch::{attention::check_layout, rope},
    limits,
    nn::Rope,
    ops::HeadLayout,
};

impl Config {
    pub(crate) fn mixer_kind(&self, layer: usize) -> MixerKind {
        match &self.mixer.kinds {
            None => MixerKind::Linear,
            Some(MixerKinds::Same(kind)) => *kind,
            Some(MixerKinds::PerLayer(kinds)) => kinds[layer],
        }
    }

    pub(crate) fn head_dim(&self) -> usize {
        self.mixer.head_dim.unwrap_or(self.d_model / self.n_heads)
    }

    pub(crate) fn layout(&self) -> HeadLayout {
        let key_dim = self.head_dim();
        HeadLayout::new([self.n_heads; 3], StateShape { key_dim, value_dim: self.mixer.value_dim.unwrap_or(key_dim) })
    }

    pub(crate) fn rope(&self) -> Result<Option<Rope>> {
        self.mixer.rope.map(|RopeConfig { theta }| rope::plain(theta, self.head_dim())).transpose()
    }

    /// The other sizes have been checked.
    pub(super) fn check_mixers(&self) -> Result<()> {
        let Self { d_model, n_heads, n_layers, ref mixer, .. } = *self;
        if mixer.head_dim.is_none() && !d_model.is_multiple_of(n_heads) {
            return Err(Error::invalid(format!("d_model {d_model} is not a multiple of n_heads {n_heads}")));
        }
        for (name, size) in
            [("head_dim", mixer.head_dim), ("value_dim", mixer.value_dim), ("conv_size", mixer.conv_size)]
        {
            size.map_or(Ok(()), |size| limits::positive(name, size, limits::MAX_WIDTH))?;
        }
        let shape = check_layout(self.layout())?.shape;
        self.rope()?;
        if let Some(MixerKinds::PerLayer(kinds)) = &mixer.kinds
            && kinds.len() != n_layers
        {
            return Err(Error::invalid(format!("mixer lists {} layers, but n_layers is {n_layers}", kinds.len())));
        }

        let any = |test: fn(MixerKind) -> bool| (0..n_layers).any(|layer| test(self.mixer_kind(layer)));
        let (linear, other) = (any(|kind| kind == MixerKind::Linear), any(|kind| kind != MixerKind::Linear));
        let softmax = any(|kind| kind == MixerKind::Softmax);
        let default = LinearAttention::new();
        let faults = [
            (other && self.block.is_none(), "a mixer other than linear needs a block"),
            (other && self.attention.mode != default.mode, "a mixer other than linear needs the mode causal"),
            (!linear && self.attention != default, "feature_map, normalize and eps are only for the linear mixer"),
            (!linear && !softmax && mixer.rope.is_some(), "rope is only for the linear and softmax mixers"),
            (softmax && shape.key_dim != shape.value_dim, "the softmax mixer needs a value_dim equal to head_dim"),
            (
                !any(MixerKind::is_fla) && (mixer.conv_size.is_some() || mixer.output_gate),
                "conv_size and output_gate are only for the gla, delta_net and gated_deltanet mixers",
            ),
        ];
        faults.into_iter().find(|&(found, _)| found).map_or(Ok(()), |(_, reason)| Err(Error::invalid(reason)))
    }
}
