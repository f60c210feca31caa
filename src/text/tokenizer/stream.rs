//! Turns generated ids into pieces of whole characters.

use std::{char::REPLACEMENT_CHARACTER, mem};

use tokenizers::{DecodeStreamError, step_decode_stream};

use super::{Tokenizer, failed};
use crate::Result;

/// How far back a prompt is searched for whole characters.
const CONTEXT_TOKENS: usize = 16;

/// The state of the tokenizers crate's stream decoder. Its own type borrows the tokenizer, which a
/// generation that outlives a call cannot.
#[derive(Default)]
pub(in crate::text) struct Detokenizer {
    /// Some tokens that were shown, since a token's text may depend on those before it, and then the rest.
    ids: Vec<u32>,
    /// The text of the former, and their number.
    shown_text: String,
    shown_ids: usize,
}

impl Detokenizer {
    /// For a stream that ends in `prompt`. With `follows_text`, it has had text before that.
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32], follows_text: bool) -> Result<Self> {
        let tails = (1..=prompt.len().min(CONTEXT_TOKENS)).map(|len| prompt[prompt.len() - len..].to_vec());
        // A saved stream does not keep its ids. Any text in their place keeps the next word's space.
        let has_text = follows_text || prompt.iter().any(|&id| !tokenizer.is_special(id));
        let stand_ins = (0..).take_while(|&id| has_text && tokenizer.spelling(id).is_some()).map(|id| vec![id]);
        for ids in tails.chain(stand_ins) {
            let text = tokenizer.decode(&ids)?;
            if !text.is_empty() && !text.contains(REPLACEMENT_CHARACTER) {
                return Ok(Self { shown_ids: ids.len(), ids, shown_text: text });
            }
        }
        Ok(Self::default())
    }

    /// The text that `id` completes, if any.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Result<Option<String>> {
        let Self { ids, shown_text, shown_ids } = self;
        match step_decode_stream(&tokenizer.pipeline, vec![id], true, ids, shown_text, shown_ids) {
            // A stray byte token spoils the whole run of them, with those that were shown already.
            Err(error) if error.is::<DecodeStreamError>() => {
                ids.drain(..*shown_ids);
                (*shown_text, *shown_ids) = (tokenizer.decode(ids)?, ids.len());
                Ok(Some(shown_text.clone()).filter(|text| !text.is_empty()))
            }
            result => result.map_err(failed),
        }
    }

    /// The text that was held back, without a last character that is incomplete.
    pub fn finish(&mut self, tokenizer: &Tokenizer) -> Result<String> {
        let Self { ids, shown_text, shown_ids } = mem::take(self);
        let rest = match tokenizer.decode(&ids)?.strip_prefix(&shown_text) {
            Some(rest) => rest.into(),
            None => tokenizer.decode(&ids[shown_ids..])?,
        };
        Ok(rest.trim_end_matches(REPLACEMENT_CHARACTER).into())
    }
}
