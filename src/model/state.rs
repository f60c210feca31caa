use std::{collections::HashMap, fmt};

use crate::{Error, Result, limits, nn::Stream};

/// Everything that a model remembers of one stream. Its size is fixed, unless the model has softmax layers, whose
/// keys and values grow with the stream.
///
/// It comes from a model's `new_state` or from a file, and works only with a model of the same config and weights, on
/// any engine. A clone forks the stream: it copies the fixed part, and shares the keys and values so far.
#[derive(Clone)]
pub struct State {
    /// The fingerprint of the model.
    pub(crate) model: u128,
    pub(crate) id: Option<String>,
    pub(crate) stream: Stream,
}

impl State {
    /// How many tokens the stream has had.
    pub fn tokens(&self) -> u64 {
        self.stream.tokens
    }

    /// The name that tells this stream from the others in a state file, if it has one.
    pub fn id(&self) -> Option<&str> {
        self.id.as_deref()
    }

    /// Names the stream. An id is one line of text, with no white space around it.
    ///
    /// The streams that are saved in one file must all have different ids, or all have none.
    pub fn set_id(&mut self, id: &str) -> Result<()> {
        check_id(id).map(|()| self.id = Some(id.into()))
    }

    /// Starts the stream again. It keeps its id.
    pub fn reset(&mut self) {
        self.stream.reset();
    }

    /// A clone, or an error if there is no memory for one.
    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self { model: self.model, id: self.id.clone(), stream: self.stream.try_clone()? })
    }

    #[cfg(feature = "text")]
    pub(crate) fn try_clone_in(&self, arena: linattn_kernels::Arena) -> Result<Self> {
        Ok(Self { model: self.model, id: self.id.clone(), stream: self.stream.try_clone_in(arena)? })
    }
}

fn check_id(id: &str) -> Result<()> {
    limits::positive("the length of a stream's id, in bytes,", id.len(), limits::MAX_STREAM_ID_BYTES)?;
    if id.trim() != id || id.contains(char::is_control) {
        return Err(Error::invalid(format!("the stream id {id:?} has a control character, or white space around it")));
    }
    Ok(())
}

/// Checks the ids of a set of streams, and gives the place of each.
pub(crate) fn index_ids(ids: &[String]) -> Result<HashMap<&str, usize>> {
    let mut places = HashMap::new();
    for (stream, id) in ids.iter().enumerate() {
        check_id(id)?;
        if let Some(other) = places.insert(id.as_str(), stream) {
            return Err(Error::invalid(format!("streams {other} and {stream} have the same id, {id:?}")));
        }
    }
    Ok(places)
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").field("id", &self.id).field("tokens", &self.tokens()).finish_non_exhaustive()
    }
}
