//! Log-likelihoods of documents.

use std::{f64::consts::LN_2, iter::Sum};

use super::TextModel;
use crate::{Batch, Engine, Output, Result, error::check_finite};

/// Documents are packed until they have this many tokens, which bounds the memory for their ids.
const BATCH_TOKENS: usize = 1 << 20;

/// How well a model predicts a document. The sum of several is the score of them all.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Score {
    log_likelihood: f64,
    tokens: u64,
    bytes: u64,
}

impl Score {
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

    /// Unlike the perplexity, it compares models whose tokenizers differ. It is NaN without bytes.
    pub fn bits_per_byte(&self) -> f64 {
        -self.log_likelihood / LN_2 / self.bytes as f64
    }
}

impl Sum for Score {
    fn sum<I: Iterator<Item = Self>>(scores: I) -> Self {
        scores.fold(Self::default(), |a, b| Self {
            log_likelihood: a.log_likelihood + b.log_likelihood,
            tokens: a.tokens + b.tokens,
            bytes: a.bytes + b.bytes,
        })
    }
}

impl TextModel {
    /// Scores each document from its start. They are packed into batches, which changes no result.
    pub fn score(&self, engine: &Engine, documents: &[impl AsRef<str>]) -> Result<Vec<Score>> {
        let mut scores = Vec::with_capacity(documents.len());
        while scores.len() < documents.len() {
            let (rest, mut ids, mut offsets) = (&documents[scores.len()..], Vec::new(), vec![0]);
            while let Some(document) =
                rest.get(offsets.len() - 1).filter(|_| ids.len().max(offsets.len()) < BATCH_TOKENS)
            {
                ids.extend(self.encode(document.as_ref())?);
                offsets.push(ids.len());
            }
            let each = self.model().forward(engine, Batch::packed(&ids, &offsets), Output::LogLikelihoods)?;
            for (document, bounds) in rest.iter().zip(offsets.windows(2)) {
                let scored = each[bounds[0]..bounds[1]].get(1..).unwrap_or_default();
                check_finite("the model overflowed: a document's log-likelihoods", scored, 0, &[scored.len()])?;
                scores.push(Score {
                    log_likelihood: scored.iter().fold(0.0, |sum, &nats| sum + f64::from(nats)),
                    tokens: scored.len() as u64,
                    bytes: document.as_ref().len() as u64,
                });
            }
        }
        Ok(scores)
    }
}
