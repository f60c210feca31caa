//! What format 2 puts before and after the stack.

use serde::Deserialize;

use crate::{Result, limits, nn::ends::Pooling};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase", deny_unknown_fields, expecting = "an object with a `kind`")]
pub(crate) enum InputKind {
    Linear { width: usize },
    Embedding { vocab_size: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase", deny_unknown_fields, expecting = "an object with a `kind`")]
pub(crate) enum PositionKind {
    Learned { length: usize },
    // The braces make serde refuse fields such as a base.
    Sinusoidal {},
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct EndsConfig {
    pub input: Option<InputKind>,
    pub positions: Option<PositionKind>,
    pub pooling: Option<Pooling>,
    pub d_out: Option<usize>,
}

impl EndsConfig {
    /// Each weight of the ends is `d_model` by one of these sizes, which come with the names of their fields.
    pub(super) fn sizes(&self) -> impl Iterator<Item = (&'static str, usize)> {
        let input = self.input.map(|input| match input {
            InputKind::Linear { width } => ("input.width", width),
            InputKind::Embedding { vocab_size } => ("input.vocab_size", vocab_size),
        });
        let positions = self.learned_positions().map(|length| ("positions.length", length));
        [input, positions, self.d_out.map(|d_out| ("d_out", d_out))].into_iter().flatten()
    }

    pub fn learned_positions(&self) -> Option<usize> {
        if let Some(PositionKind::Learned { length }) = self.positions { Some(length) } else { None }
    }

    pub(super) fn check(&self) -> Result<()> {
        self.sizes().try_for_each(|(name, size)| limits::positive(name, size, limits::MAX_WIDTH))
    }
}
