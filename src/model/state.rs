use std::fmt;

use crate::{Result, nn::Stream};

/// Everything that a model remembers of one stream. Its size is fixed, unless the model has softmax layers, whose
/// keys and values grow with the stream.
///
/// It comes from a model's `new_state` or from a file, and works only with a model of the same config and weights, on
/// any engine. A clone forks the stream: it copies the fixed part, and shares the keys and values so far.
#[derive(Clone)]
pub struct State {
    /// The fingerprint of the model.
    pub(crate) model: u128,
    pub(crate) stream: Stream,
}

impl State {
    /// How many tokens the stream has had.
    pub fn tokens(&self) -> u64 {
        self.stream.tokens
    }

    /// Starts the stream again.
    pub fn reset(&mut self) {
        self.stream.reset();
    }

    /// A clone, or an error if there is no memory for one.
    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self { model: self.model, stream: self.stream.try_clone()? })
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").field("tokens", &self.tokens()).finish_non_exhaustive()
    }
}
