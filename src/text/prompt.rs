//! What a generation continues.

use super::{Conversation, TextModel};
use crate::{Error, Result};

/// A text, a conversation or token ids. `&str`, `String`, [`Conversation`] and `Vec<u32>` convert to it.
#[derive(Clone, Debug)]
pub struct Prompt(pub(super) Content);

#[derive(Clone, Debug)]
pub(super) enum Content {
    Text { text: String, special: bool },
    Chat(Conversation),
    Ids(Vec<u32>),
}

impl Prompt {
    /// A text in which the spelling of a special token, such as `<|im_end|>`, is that token. Do not use it for text
    /// that others wrote.
    pub fn with_markers(text: impl Into<String>) -> Self {
        Self(Content::Text { text: text.into(), special: true })
    }

    pub(crate) fn conversation(&self) -> Option<&Conversation> {
        if let Content::Chat(conversation) = &self.0 { Some(conversation) } else { None }
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self(Content::Text { text, special: false })
    }
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<Conversation> for Prompt {
    fn from(conversation: Conversation) -> Self {
        Self(Content::Chat(conversation))
    }
}

/// No start token is added.
impl From<Vec<u32>> for Prompt {
    fn from(ids: Vec<u32>) -> Self {
        Self(Content::Ids(ids))
    }
}

impl TextModel {
    /// All the ids that a new stream reads for `prompt`. There is at least one, and they fit the context.
    pub fn encode_prompt(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let ids = self.encode_any_length(prompt)?;
        self.check_ids(&ids).map(|()| ids)
    }

    pub(crate) fn encode_any_length(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let mut ids = match &prompt.0 {
            Content::Text { text, special } => self.encode_after(0, text, *special)?,
            Content::Chat(conversation) => self.encode_chat(conversation)?,
            Content::Ids(ids) => ids.clone(),
        };
        if ids.is_empty() {
            ids.push(self.opening()?);
        }
        self.check_vocabulary(&ids).map(|()| ids)
    }

    /// The token that begins a stream which has no prompt.
    pub(super) fn opening(&self) -> Result<u32> {
        let nothing = || Error::invalid("there is nothing to continue: neither a prompt nor a start token");
        self.tokens.opening.ok_or_else(nothing)
    }

    /// Checks all the ids of a stream.
    pub(crate) fn check_ids(&self, ids: &[u32]) -> Result<()> {
        self.check_vocabulary(ids).and(self.model().network.check_context(0, ids.len() as u64))
    }

    /// The text of `ids`, with their special tokens.
    #[cfg(feature = "api")]
    pub(crate) fn spell(&self, ids: &[u32]) -> String {
        let runs = ids.chunk_by(|&a, &b| !self.tokenizer.is_special(a) && !self.tokenizer.is_special(b));
        let text = |run: &[u32]| match self.tokenizer.is_special(run[0]) {
            true => self.tokenizer.spelling(run[0]),
            false => self.decode(run).ok(),
        };
        runs.filter_map(text).collect()
    }

    pub(crate) fn check_vocabulary(&self, ids: &[u32]) -> Result<()> {
        let vocab_size = self.model().vocab_size();
        let Some(at) = ids.iter().position(|&id| id as usize >= vocab_size) else { return Ok(()) };
        Err(Error::TokenId { id: ids[at].into(), position: vec![at], vocab_size })
    }
}
