//! What a batcher reports of a generation.

use std::fmt;

use crate::{
    Error, Result,
    text::{DraftCounts, Logprobs},
};

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// At an end token or a stop string.
    Stop,
    /// At the limit of tokens, or at the end of the model's context.
    Length,
}

impl fmt::Display for FinishReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Stop { "stop" } else { "length" })
    }
}

/// A finished generation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// Without the prompt, and without a stop string.
    pub text: String,
    /// The tokens that were drawn, without an end token.
    pub ids: Vec<u32>,
    /// One for each of `ids`, if [they were asked for](crate::text::Sampling::with_logprobs).
    pub logprobs: Vec<Logprobs>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The stop string that ended it, if one did.
    pub stop_string: Option<String>,
    /// Those of the end token, if one ended it and they were asked for.
    pub end_logprobs: Option<Logprobs>,
    /// How many of `ids` are the model's thinking, in a conversation.
    pub thinking_tokens: usize,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How many of those did not have to be read, because a cache had their state.
    pub cached_tokens: usize,
}

/// What one step did for one generation.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update {
    /// The generation's number, from [`Batcher::submit`](super::Batcher::submit).
    pub job: u64,
    /// The text that follows that of the earlier updates. It is whole characters, and may be empty.
    pub text: String,
    /// Of the token that was drawn, if they were asked for.
    pub logprobs: Option<Logprobs>,
    /// The result, in a generation's last update.
    pub end: Option<Result<Completion>>,
    /// Of the whole generation, with its result. Unlike the result, they may differ from run to run.
    pub drafts: DraftCounts,
}

impl Update {
    pub(super) fn empty(job: u64) -> Self {
        Self { job, text: String::new(), logprobs: None, end: None, drafts: DraftCounts::default() }
    }

    pub(super) fn failure(job: u64, error: Error) -> Self {
        Self { end: Some(Err(error)), ..Self::empty(job) }
    }
}
