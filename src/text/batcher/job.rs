//! One generation in a batcher.

use std::{fmt, mem, sync::Mutex};

use linattn_kernels::Kernels;

use super::transcript::Transcript;
use crate::{
    Error, Result, State,
    error::check_finite,
    text::{
        Conversation, Logprobs, Sampling, TextModel,
        sampler::{Distribution, Sampler},
        tokenizer::Detokenizer,
    },
};

/// Markers that are part of a reply's text, even where a tokenizer counts them as special.
const REPLY_MARKERS: [&str; 4] = ["<think>", "</think>", "<tool_call>", "</tool_call>"];

/// Is given the last token drawn, if any, and sets the logits of those that may not follow to −∞. The lock is
/// never taken: it keeps a batcher `Sync` and unwind-safe.
pub(crate) type Constraint = Mutex<Box<dyn FnMut(Option<u32>, &mut [f32]) -> Result<(), String> + Send>>;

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
    /// One for each of `ids`, if [they were asked for](Sampling::with_logprobs).
    pub logprobs: Vec<Logprobs>,
    /// Why it ended.
    pub finish_reason: FinishReason,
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
}

impl Update {
    pub(super) fn failure(job: u64, error: Error) -> Self {
        Self { job, text: String::new(), logprobs: None, end: Some(Err(error)) }
    }
}

/// A checked prompt, and how to continue it.
pub(crate) struct Request {
    pub ids: Vec<u32>,
    pub sampling: Sampling,
    /// What `ids` were made from, if this is a reply in a conversation.
    pub conversation: Option<Conversation>,
    pub constraint: Option<Constraint>,
}

pub(super) struct Job {
    pub number: u64,
    /// The prompt, and then the tokens that have been drawn.
    pub ids: Vec<u32>,
    pub prompt_tokens: usize,
    /// How many of `ids` its state has read.
    pub read: usize,
    pub cached_tokens: usize,
    /// Where snapshots are still to be taken, last first.
    pub snapshots: Vec<usize>,
    /// Where its next piece must end, because another job waits for the state there.
    pub pause: Option<usize>,
    pub conversation: Option<Conversation>,
    /// It only reads its prompt for the cache, when there is nothing else to do, and nobody hears of it.
    pub is_background: bool,
    sampler: Sampler,
    constraint: Option<Constraint>,
    transcript: Transcript,
    logprobs: Vec<Logprobs>,
}

impl Job {
    /// With `follows_text`, the stream had text before the prompt.
    pub fn new(model: &TextModel, number: u64, request: Request, follows_text: bool) -> Result<Self> {
        let Request { ids, sampling, conversation, constraint } = request;
        sampling.check()?;
        // A start token is no text, even where the tokenizer spells it as a word.
        let has_no_text = !follows_text && (ids == model.tokens.start.ids || ids == model.tokens.opening.as_slice());
        let prompt = if has_no_text { &[] } else { &ids[..] };
        Ok(Self {
            number,
            transcript: Transcript::new(Detokenizer::new(&model.tokenizer, prompt, follows_text)?),
            sampler: Sampler::new(sampling, &ids),
            prompt_tokens: ids.len(),
            ids,
            read: 0,
            cached_tokens: 0,
            snapshots: Vec::new(),
            pause: None,
            conversation,
            is_background: false,
            constraint,
            logprobs: Vec::new(),
        })
    }

    pub fn unread(&self) -> usize {
        self.ids.len() - self.read
    }

    /// How many tokens it must read before anyone gains from them.
    pub fn until_useful(&self) -> usize {
        self.pause.unwrap_or(self.ids.len()) - self.read
    }

    pub fn is_reading_prompt(&self) -> bool {
        self.read < self.prompt_tokens
    }

    /// Draws the next token from the `logits` that follow all of `ids`.
    pub fn advance(&mut self, model: &TextModel, kernels: Kernels, state: &State, logits: &mut [f32]) -> Update {
        self.try_advance(model, kernels, state, logits).unwrap_or_else(|error| Update::failure(self.number, error))
    }

    fn try_advance(
        &mut self,
        model: &TextModel,
        kernels: Kernels,
        state: &State,
        logits: &mut [f32],
    ) -> Result<Update> {
        let mut update = Update { job: self.number, text: String::new(), logprobs: None, end: None };
        let (drawn, max_tokens) = (self.ids.len() - self.prompt_tokens, self.sampler.settings.max_tokens);
        if max_tokens == 0 {
            return self.finish(model, update, FinishReason::Length);
        }
        check_finite("the model overflowed: its logits", logits, 0, &[logits.len()])?;
        let distribution =
            self.sampler.settings.logprobs.map(|alternatives| Distribution::new(kernels, logits, alternatives));
        if let Some(Ok(constraint)) = self.constraint.as_mut().map(Mutex::get_mut) {
            constraint(self.ids[self.prompt_tokens..].last().copied(), logits).map_err(Error::invalid)?;
        }
        let (id, logit) = self.sampler.draw(kernels, logits)?;
        let ends = if self.conversation.is_some() { &model.tokens.reply_ends[..] } else { model.end_token_ids() };
        if ends.contains(&id) {
            return self.finish(model, update, FinishReason::Stop);
        }

        self.ids.push(id);
        update.logprobs = distribution.map(|distribution| distribution.logprobs(id, logit));
        self.logprobs.extend(update.logprobs.clone());
        let (tokenizer, stops) = (&model.tokenizer, &self.sampler.settings.stop);
        let marker =
            (self.conversation.is_some() && tokenizer.is_special(id)).then(|| tokenizer.spelling(id)).flatten();
        update.text = match marker.filter(|marker| REPLY_MARKERS.contains(&marker.as_str())) {
            Some(marker) => self.transcript.push_text(&marker, stops),
            None => self.transcript.push(tokenizer, id, stops)?,
        };
        let is_full = Some(state.tokens()) == model.model().context_length();
        if self.transcript.has_stopped || drawn + 1 == max_tokens || is_full {
            return self.finish(model, update, FinishReason::Length);
        }
        Ok(update)
    }

    /// A stop string takes the place of `reason`.
    fn finish(&mut self, model: &TextModel, mut update: Update, reason: FinishReason) -> Result<Update> {
        update.text += &self.transcript.finish(&model.tokenizer, &self.sampler.settings.stop)?;
        update.end = Some(Ok(Completion {
            text: mem::take(&mut self.transcript.text),
            ids: self.ids[self.prompt_tokens..].to_vec(),
            logprobs: mem::take(&mut self.logprobs),
            finish_reason: if self.transcript.has_stopped { FinishReason::Stop } else { reason },
            prompt_tokens: self.prompt_tokens,
            cached_tokens: self.cached_tokens,
        }));
        Ok(update)
    }
}
