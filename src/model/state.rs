use crate::AttentionState;

/// Everything that a model remembers of one stream. Its size is fixed.
///
/// It comes from [`Model::new_state`](crate::Model::new_state) or a file, and works only with a
/// model of the same config and weights, on any engine.
#[derive(Clone, Debug)]
pub struct State {
    /// The fingerprint of the model.
    pub(crate) model: u128,
    /// At least one.
    pub(crate) layers: Vec<AttentionState>,
}

impl State {
    /// How many tokens the stream has had.
    pub fn tokens(&self) -> u64 {
        self.layers[0].tokens()
    }

    /// Starts the stream again.
    pub fn reset(&mut self) {
        self.layers.iter_mut().for_each(AttentionState::reset);
    }
}
