use std::fmt;

use crate::nn::LayerState;

/// Everything that a model remembers of one stream. Its size is fixed.
///
/// It comes from a model's `new_state` or from a file, and works only with a model of the same
/// config and weights, on any engine.
#[derive(Clone)]
pub struct State {
    /// The fingerprint of the model.
    pub(crate) model: u128,
    pub(crate) tokens: u64,
    /// At least one, and all of one size.
    pub(crate) layers: Vec<LayerState>,
    /// A language model's hidden row for the last token, or zeros before the first. Otherwise empty.
    pub(crate) last_hidden: Vec<f32>,
}

impl State {
    /// How many tokens the stream has had.
    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// Starts the stream again.
    pub fn reset(&mut self) {
        self.tokens = 0;
        self.layers.iter_mut().for_each(LayerState::reset);
        self.last_hidden.fill(0.0);
    }

    /// The plain form, which state files hold: that of each layer, and then the last hidden row.
    pub(crate) fn export(&self) -> Vec<f32> {
        let mut plain = Vec::new();
        self.layers.iter().for_each(|layer| layer.export(&mut plain));
        plain.extend(&self.last_hidden);
        plain
    }

    /// Replaces the state with a plain form.
    pub(crate) fn import(&mut self, plain: &[f32], tokens: u64) {
        let (layers, last_hidden) = plain.split_at(plain.len() - self.last_hidden.len());
        let layers = layers.chunks(layers.len() / self.layers.len());
        self.layers.iter_mut().zip(layers).for_each(|(layer, plain)| layer.import(plain, tokens));
        self.last_hidden.copy_from_slice(last_hidden);
        self.tokens = tokens;
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").field("tokens", &self.tokens).finish_non_exhaustive()
    }
}
