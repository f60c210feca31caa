//! A model, with the name and the limits under which it answers.

use super::{
    error::{ApiError, Result},
    options::Options,
};
use crate::{
    conversation::{Chat, Refusal, Turn},
    text::{Prompt, Sampling, TextModel},
};

/// By default, the most generations in one request.
const MAX_GENERATIONS: usize = 2048;

/// Checks requests for one model.
#[derive(Clone, Debug)]
pub struct Service {
    pub(crate) model: TextModel,
    pub(crate) name: String,
    pub(crate) context: usize,
    pub(crate) max_generations: usize,
}

/// What an API calls the fields of a [`Chat`], where it has other names.
pub(super) type Names = &'static [(&'static str, &'static str)];

impl Service {
    /// Answers carry `name`. A prompt and its reply may have `context` tokens, or as many as the model allows.
    pub fn new(model: TextModel, name: String, context: usize) -> Self {
        let context = model.model().context_length().unwrap_or(u64::MAX).min(context as u64).min(u32::MAX.into());
        Self { model, name, context: context as usize, max_generations: MAX_GENERATIONS }
    }

    /// The tokens of the field `param`, of any number.
    pub(super) fn encode(&self, param: &str, prompt: &Prompt) -> Result<Vec<u32>> {
        self.model.encode_any_length(prompt).map_err(|error| ApiError::invalid(param, error))
    }

    /// How many tokens can follow a prompt. There must be room for `least`.
    pub(super) fn room_after(&self, param: &str, tokens: usize, least: usize) -> Result<usize> {
        self.context.checked_sub(tokens).filter(|&room| room >= least).ok_or_else(|| {
            let reason = format!(
                "the prompt is too long: it has {tokens} tokens, but the maximum context length is {} in all",
                self.context
            );
            ApiError::invalid(param, reason).with_code("context_length_exceeded")
        })
    }

    pub(super) fn check_generations(&self, param: &str, count: usize) -> Result<()> {
        match self.max_generations {
            most if count > most => {
                Err(ApiError::invalid(param, format!("the request has {count} choices, but the queue holds {most}")))
            }
            _ => Ok(()),
        }
    }

    /// Its prompt may be past the context.
    pub(super) fn turn(&self, chat: &Chat, sampling: Sampling, names: Names) -> Result<Turn> {
        let refused = |Refusal { field, reason }| ApiError::invalid(renamed(field, names), reason);
        Turn::prepare(&self.model, chat, sampling).map_err(refused)
    }

    /// A turn for each choice, and the most tokens that each may have: up to `default_tokens`, unless the request says.
    pub(super) fn turns(
        &self,
        chat: &Chat,
        options: &Options,
        logprobs: Option<usize>,
        default_tokens: usize,
        names: Names,
    ) -> Result<(Vec<Turn>, usize)> {
        self.check_generations("n", options.choices()?)?;
        let sampling = options.over(self.model.chat_sampling(), self.model.model().vocab_size(), logprobs)?;
        let turn = self.turn(chat, sampling, names)?;
        let room = self.room_after(renamed("messages", names), turn.request.ids.len(), 1)?;
        let max_tokens = options.max_tokens().unwrap_or(default_tokens).min(room);
        Ok((options.copies(&turn, max_tokens)?, max_tokens))
    }
}

fn renamed(field: &'static str, names: Names) -> &'static str {
    names.iter().find(|(own, _)| *own == field).map_or(field, |(_, name)| name)
}
