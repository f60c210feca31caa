//! Generates text, in pieces of whole characters.

use std::{fmt, iter::FusedIterator, slice};

use linattn_kernels::Random;

use super::{Sampling, TextModel, tokenizer::Detokenizer};
use crate::{Batch, Engine, Error, Output, Result, State, error::check_finite};

impl TextModel {
    /// Continues `prompt`, which is read at once and is not repeated in the result.
    pub fn generate(&self, engine: &Engine, prompt: &str, sampling: &Sampling) -> Result<Generation> {
        self.generate_after(engine, self.model().new_state()?, prompt, sampling)
    }

    /// Continues a stream that has [`read`](Self::read) its prompt.
    pub fn generate_from(&self, engine: &Engine, state: State, sampling: &Sampling) -> Result<Generation> {
        self.generation(engine, state, &[], sampling)
    }

    /// [`generate`](Self::generate) for a `prompt` that continues a stream.
    pub fn generate_after(
        &self,
        engine: &Engine,
        mut state: State,
        prompt: &str,
        sampling: &Sampling,
    ) -> Result<Generation> {
        sampling.check()?;
        let prompt = self.read_prompt(engine, prompt, &mut state)?;
        self.generation(engine, state, &prompt, sampling)
    }

    /// `prompt` is what the stream has read last, as far as that is known.
    pub(crate) fn generation(
        &self,
        engine: &Engine,
        mut state: State,
        prompt: &[u32],
        sampling: &Sampling,
    ) -> Result<Generation> {
        sampling.check()?;
        self.read_ids(engine, &[], &mut state)?;
        let nothing = || Error::invalid("there is nothing to continue: neither a prompt nor a start token");
        let follows_text = self.has_text(state.tokens() - prompt.len() as u64);
        Ok(Generation {
            model: self.clone(),
            engine: engine.clone(),
            sampling: sampling.clone(),
            random: sampling.random(),
            tokens_left: sampling.max_tokens,
            unread: (state.tokens() == 0).then(|| self.tokens.opening.ok_or_else(nothing)).transpose()?,
            logits: vec![0.0; self.model().vocab_size()],
            text: Detokenizer::new(&self.tokenizer, prompt, follows_text)?,
            state,
        })
    }
}

/// The pieces of a generated text, each computed when it is asked for. They end at the model's end
/// token or at the limit of tokens; a character that is incomplete by then is left out.
#[must_use]
pub struct Generation {
    model: TextModel,
    engine: Engine,
    sampling: Sampling,
    random: Random,
    state: State,
    tokens_left: usize,
    /// The last token, which the state has yet to see.
    unread: Option<u32>,
    logits: Vec<f32>,
    text: Detokenizer,
}

impl Generation {
    fn draw(&mut self) -> Result<Option<u32>> {
        let (model, ids) = (self.model.model(), self.unread.as_slice());
        let states = slice::from_mut(&mut self.state);
        model.advance_into(
            &self.engine,
            Batch::new(ids, 1, ids.len()),
            Output::LastLogits,
            states,
            &mut self.logits,
        )?;
        check_finite("the model overflowed: its logits", &self.logits, 0, &[self.logits.len()])?;
        self.unread = Some(self.sampling.draw(&self.logits, &mut self.random));
        Ok(self.unread.filter(|id| !self.model.end_token_ids().contains(id)))
    }

    /// It is empty only at the end.
    fn piece(&mut self) -> Result<String> {
        while self.tokens_left > 0
            && let Some(id) = self.draw()?
        {
            self.tokens_left -= 1;
            if let Some(text) = self.text.push(&self.model.tokenizer, id)? {
                return Ok(text);
            }
        }
        self.tokens_left = 0;
        self.text.finish(&self.model.tokenizer)
    }

    fn stop(&mut self) {
        (self.tokens_left, self.text) = (0, Detokenizer::default());
    }
}

impl Iterator for Generation {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        self.piece().inspect_err(|_| self.stop()).map(|text| (!text.is_empty()).then_some(text)).transpose()
    }
}

impl FusedIterator for Generation {}

impl fmt::Debug for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generation").field("tokens_left", &self.tokens_left).finish_non_exhaustive()
    }
}
