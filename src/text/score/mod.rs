//! Log-likelihoods of documents.

mod continuations;

use std::{f64::consts::LN_2, iter::Sum, slice};

pub use self::continuations::TokenScores;
use super::{TextModel, batcher::of_item, model::check_text};
use crate::{Batch, Engine, Error, Output, Result, error::check_finite, limits};

/// Documents are packed until they have this many tokens, which bounds the memory for their ids.
const BATCH_TOKENS: usize = 1 << 20;
/// A longer document is scored as a stream, and its ids are never all in memory.
const LONG_DOCUMENT_BYTES: usize = 1 << 18;
/// The tokens of such a stream that are read at a time: whole blocks, as a single pass would take.
const PIECE_TOKENS: usize = limits::MAX_BLOCK_SIZE;

/// How well a model predicts a document. The sum of several is the score of them all.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Score {
    log_likelihood: f64,
    tokens: u64,
    bytes: u64,
    /// What the scored tokens spell.
    scored_bytes: u64,
}

impl Score {
    pub(super) fn add(&mut self, log_likelihoods: &[f32]) -> Result<()> {
        let (done, new) = (self.tokens as usize, log_likelihoods.len());
        check_finite("the model overflowed: a document's log-likelihoods", log_likelihoods, done, &[done + new])?;
        self.log_likelihood = log_likelihoods.iter().fold(self.log_likelihood, |sum, &nats| sum + f64::from(nats));
        self.tokens += new as u64;
        Ok(())
    }

    /// The natural log of the probability of the scored tokens. The end token is not among them.
    pub fn log_likelihood(&self) -> f64 {
        self.log_likelihood
    }

    /// How many tokens were scored: all of them or, for a model without a start token, all but the first.
    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// The length of the text in UTF-8.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// `exp(−log_likelihood / tokens)`, which is NaN without tokens.
    pub fn perplexity(&self) -> f64 {
        (-self.log_likelihood / self.tokens as f64).exp()
    }

    /// Over the bytes of the scored tokens. Unlike the perplexity, it compares models whose tokenizers differ. It is
    /// NaN without tokens.
    pub fn bits_per_byte(&self) -> f64 {
        if self.tokens == 0 { f64::NAN } else { -self.log_likelihood / LN_2 / self.scored_bytes as f64 }
    }
}

impl Sum for Score {
    fn sum<I: Iterator<Item = Self>>(scores: I) -> Self {
        scores.fold(Self::default(), |a, b| Self {
            log_likelihood: a.log_likelihood + b.log_likelihood,
            tokens: a.tokens + b.tokens,
            bytes: a.bytes + b.bytes,
            scored_bytes: a.scored_bytes + b.scored_bytes,
        })
    }
}

impl TextModel {
    /// Scores each document from its start. They are packed into batches, which changes no result.
    pub fn score(&self, engine: &Engine, documents: &[impl AsRef<str>]) -> Result<Vec<Score>> {
        for (index, document) in documents.iter().enumerate() {
            check_text(document.as_ref()).map_err(|error| of_item("document", index, error))?;
        }
        let mut scores = Vec::with_capacity(documents.len());
        while let rest @ [first, ..] = &documents[scores.len()..] {
            let done = scores.len();
            let among_all = |error| match error {
                Error::ContextLength { sequence, tokens, limit } => {
                    Error::ContextLength { sequence: done + sequence, tokens, limit }
                }
                other => other,
            };
            if first.as_ref().len() > LONG_DOCUMENT_BYTES {
                scores.push(self.score_long(engine, first.as_ref()).map_err(among_all)?);
                continue;
            }
            let (mut ids, mut offsets) = (Vec::new(), vec![0]);
            for document in rest.iter().map(AsRef::as_ref) {
                if document.len() > LONG_DOCUMENT_BYTES || ids.len().max(offsets.len()) >= BATCH_TOKENS {
                    break;
                }
                ids.extend(self.encode(document)?);
                offsets.push(ids.len());
            }
            let each = self
                .model()
                .forward(engine, Batch::packed(&ids, &offsets), Output::LogLikelihoods)
                .map_err(among_all)?;
            for (document, bounds) in rest.iter().zip(offsets.windows(2)) {
                let mut score = self.empty_score(document.as_ref(), document.as_ref().len(), self.unscored())?;
                score.add(each[bounds[0]..bounds[1]].get(self.unscored()..).unwrap_or_default())?;
                scores.push(score);
            }
        }
        Ok(scores)
    }

    fn score_long(&self, engine: &Engine, document: &str) -> Result<Score> {
        let (mut score, mut state) =
            (self.empty_score(document, document.len(), self.unscored())?, self.model().new_state()?);
        let mut read = |ids: &[u32]| {
            let unscored = if state.tokens() == 0 { self.unscored() } else { 0 };
            let (batch, states) = (Batch::new(ids, 1, ids.len()), slice::from_mut(&mut state));
            let each = self.model().advance(engine, batch, Output::LogLikelihoods, states)?;
            score.add(each.get(unscored..).unwrap_or_default())
        };
        let mut waiting = self.start_token_ids().to_vec();
        self.tokenizer.encode_in_parts(document, false, |ids| {
            waiting.extend(ids);
            let whole = waiting.len() - waiting.len() % PIECE_TOKENS;
            read(waiting.drain(..whole).as_slice())
        })?;
        read(&waiting)?;
        Ok(score)
    }

    /// The score, so far, of the last `bytes` of `whole`. Of its ids, the first `given` will not be scored.
    fn empty_score(&self, whole: &str, bytes: usize, given: usize) -> Result<Score> {
        let unscored_bytes = match given.saturating_sub(self.start_token_ids().len()) {
            0 => 0,
            tokens => self.tokenizer.offset_after(whole, tokens)?,
        };
        Ok(Score { bytes: bytes as u64, scored_bytes: (whole.len() - unscored_bytes) as u64, ..Score::default() })
    }

    /// The start tokens are given, and nothing predicts a stream's first.
    pub(super) fn unscored(&self) -> usize {
        self.start_token_ids().len().max(1)
    }
}
