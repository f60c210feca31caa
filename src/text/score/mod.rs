//! Log-likelihoods of documents, continuations and labels.

pub(crate) mod continuations;
#[cfg(any(feature = "jobs", feature = "cli"))]
pub(crate) mod labels;
pub(crate) mod prefixes;

use std::{f64::consts::LN_2, iter::Sum, slice};

pub use self::continuations::TokenScores;
use super::{TextModel, batcher::of_item, model::check_text};
use crate::{Batch, Engine, Output, Result, error::check_finite, limits};

/// A longer document is scored as a stream, and its ids are never all in memory.
pub(crate) const LONG_DOCUMENT_BYTES: usize = 1 << 18;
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
    /// Of no token yet.
    fn of(text: &str, scored_bytes: usize) -> Self {
        Self { bytes: text.len() as u64, scored_bytes: scored_bytes as u64, ..Self::default() }
    }

    fn add(&mut self, log_likelihoods: &[f32]) -> Result<()> {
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
        let documents: Vec<&str> = documents.iter().map(AsRef::as_ref).collect();
        for (index, document) in documents.iter().enumerate() {
            check_text(document).map_err(|error| of_item("document", index, error))?;
        }
        let mut scores = Vec::with_capacity(documents.len());
        for run in documents.chunk_by(|one, next| one.len().max(next.len()) <= LONG_DOCUMENT_BYTES) {
            let first = scores.len();
            if run[0].len() > LONG_DOCUMENT_BYTES {
                scores.push(self.score_long(engine, run[0]).map_err(|error| of_item("document", first, error))?);
            } else {
                self.score_each(engine, (first..).zip(run.iter().map(|&text| ("", text))), |own| {
                    scores.push(own.score)
                })?;
            }
        }
        Ok(scores)
    }

    fn score_long(&self, engine: &Engine, document: &str) -> Result<Score> {
        let (mut score, mut state) = (Score::of(document, self.scored_bytes(document)?), self.model().new_state()?);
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

    /// How many of a document's bytes its scored tokens spell.
    fn scored_bytes(&self, document: &str) -> Result<usize> {
        let has_start = !self.start_token_ids().is_empty();
        Ok(document.len() - if has_start { 0 } else { self.tokenizer.offset_after(document, 1)? })
    }

    /// The start tokens are given, and nothing predicts a stream's first.
    fn unscored(&self) -> usize {
        self.start_token_ids().len().max(1)
    }
}
