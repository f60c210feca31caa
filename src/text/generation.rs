//! Generates text, in pieces of whole characters.

use std::{char::REPLACEMENT_CHARACTER, fmt, iter::FusedIterator, mem, slice};

use linattn_kernels::Random;

use super::{Sampling, TextModel};
use crate::{Batch, Engine, Error, Output, Result, State, error::check_finite};

impl TextModel {
    /// Continues `prompt`, which is read at once and is not repeated in the result.
    pub fn generate(&self, engine: &Engine, prompt: &str, sampling: &Sampling) -> Result<Generation> {
        sampling.check()?;
        let mut state = self.model().new_state()?;
        self.read(engine, prompt, &mut state)?;
        self.generate_from(engine, state, sampling)
    }

    /// Continues a stream that has [`read`](Self::read) its prompt.
    pub fn generate_from(&self, engine: &Engine, state: State, sampling: &Sampling) -> Result<Generation> {
        sampling.check()?;
        self.model().stack.check_states(1, slice::from_ref(&state))?;
        if state.tokens() == 0 {
            return Err(Error::invalid("there is nothing to continue: neither a prompt nor a start token"));
        }
        Ok(Generation {
            model: self.clone(),
            engine: engine.clone(),
            sampling: sampling.clone(),
            random: sampling.random(),
            tokens_left: sampling.max_tokens,
            unread: None,
            logits: vec![0.0; self.model().vocab_size()],
            shown: self.anchor(&state),
            pending: Vec::new(),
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
    /// The tokens of the last piece. A token's text may depend on those before it.
    shown: Vec<u32>,
    /// Tokens whose text ends inside a character.
    pending: Vec<u32>,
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
        Ok(self.unread.filter(|id| !model.eos_token_ids().contains(id)))
    }

    fn pending_text(&self) -> Result<String> {
        let whole = self.model.decode(&[&self.shown[..], &self.pending].concat())?;
        match whole.strip_prefix(&self.model.decode(&self.shown)?) {
            Some(new) => Ok(new.into()),
            None => self.model.decode(&self.pending),
        }
    }

    /// It is empty only at the end.
    fn piece(&mut self) -> Result<String> {
        while self.tokens_left > 0
            && let Some(id) = self.draw()?
        {
            self.tokens_left -= 1;
            self.pending.push(id);
            let text = self.pending_text()?;
            if !text.is_empty() && !text.ends_with(REPLACEMENT_CHARACTER) {
                self.shown = mem::take(&mut self.pending);
                return Ok(text);
            }
        }
        let rest = self.pending_text()?.trim_end_matches(REPLACEMENT_CHARACTER).into();
        self.stop();
        Ok(rest)
    }

    fn stop(&mut self) {
        (self.tokens_left, self.pending) = (0, Vec::new());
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
