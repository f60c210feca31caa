//! The settings of a generation, under the names of all the APIs.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::error::{ApiError, Result};
use crate::{
    conversation::Turn,
    limits::{MAX_CHOICES, MAX_REPLY_LOGPROBS},
    text::Sampling,
};

/// OpenAI's limit.
const MAX_ALTERNATIVES: usize = 20;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// `top_k`, `min_p` and `repetition_penalty` are not OpenAI's, but other servers have them.
#[derive(Deserialize)]
pub(super) struct Options {
    temperature: Option<f32>,
    top_p: Option<f32>,
    /// 0 and −1 turn it off.
    top_k: Option<i64>,
    min_p: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<String, f32>>,
    seed: Option<i64>,
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    max_output_tokens: Option<usize>,
    #[serde(alias = "stop_sequences")]
    stop: Option<Stop>,
    n: Option<usize>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
}

impl Options {
    pub fn is_streamed(&self) -> bool {
        self.stream == Some(true)
    }

    pub fn includes_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }

    pub fn max_tokens(&self) -> Option<usize> {
        self.max_output_tokens.or(self.max_completion_tokens).or(self.max_tokens)
    }

    /// For each prompt.
    pub fn choices(&self) -> Result<usize> {
        let choices = Some(self.n.unwrap_or(1)).filter(|n| (1..=MAX_CHOICES).contains(n));
        choices.ok_or_else(|| ApiError::invalid("n", format!("it must be from 1 to {MAX_CHOICES}")))
    }

    /// `sampling`, with the settings that the request has.
    pub fn over(&self, mut sampling: Sampling, vocab_size: usize, logprobs: Option<usize>) -> Result<Sampling> {
        type Set = fn(Sampling, f32) -> Sampling;
        let numbers: [(_, _, Set); 6] = [
            ("temperature", self.temperature, Sampling::with_temperature),
            // OpenAI takes 0 to mean the likeliest token.
            ("top_p", self.top_p.map(|p| if p == 0.0 { f32::MIN_POSITIVE } else { p }), Sampling::with_top_p),
            ("min_p", self.min_p, Sampling::with_min_p),
            ("presence_penalty", self.presence_penalty, Sampling::with_presence_penalty),
            ("frequency_penalty", self.frequency_penalty, Sampling::with_frequency_penalty),
            ("repetition_penalty", self.repetition_penalty, Sampling::with_repetition_penalty),
        ];
        for (name, value, set) in numbers {
            let Some(value) = value else { continue };
            set(Sampling::new(), value).check().map_err(|error| ApiError::invalid(name, error))?;
            sampling = set(sampling, value);
        }
        if let Some(top_k) = self.top_k {
            sampling =
                sampling.with_top_k(usize::try_from(top_k).ok().filter(|&top_k| top_k > 0).unwrap_or(usize::MAX));
        }
        for (id, &bias) in self.logit_bias.iter().flatten() {
            let known = id.parse().ok().filter(|&id: &u32| (id as usize) < vocab_size && bias.abs() <= 100.0);
            let rule = || format!("{id}: an id must be below {vocab_size}, and its bias from -100 to 100");
            sampling = sampling.with_logit_bias(known.ok_or_else(|| ApiError::invalid("logit_bias", rule()))?, bias);
        }
        if logprobs.is_some_and(|alternatives| alternatives > MAX_ALTERNATIVES) {
            return Err(ApiError::invalid("logprobs", format!("a token may have {MAX_ALTERNATIVES} alternatives")));
        }
        let stops = match &self.stop {
            Some(Stop::One(stop)) => std::slice::from_ref(stop),
            Some(Stop::Many(stops)) => stops,
            None => &[],
        };
        stops
            .iter()
            .fold(Sampling::new(), Sampling::with_stop)
            .check()
            .map_err(|error| ApiError::invalid("stop", error))?;
        Ok(logprobs.into_iter().fold(stops.iter().fold(sampling, Sampling::with_stop), Sampling::with_logprobs))
    }

    /// A copy of `turn` for each choice, with a seed of its own.
    pub fn copies(&self, turn: &Turn, max_tokens: usize) -> Result<Vec<Turn>> {
        turn.request.sampling.check()?;
        let copy = |choice: usize| {
            let (mut turn, seed) =
                (turn.clone(), self.seed.map(|seed| seed.cast_unsigned().wrapping_add(choice as u64)));
            turn.request.sampling =
                seed.into_iter().fold(turn.request.sampling.with_max_tokens(max_tokens), Sampling::with_seed);
            turn
        };
        Ok((0..self.choices()?).map(copy).collect())
    }
}

/// The memory that the log-probabilities of so many tokens take, as JSON.
pub(super) fn logprobs_bytes(tokens: usize, alternatives: Option<usize>) -> Result<usize> {
    const BYTES_EACH: usize = 100;
    let count = alternatives.map_or(0, |alternatives| tokens.saturating_mul(alternatives + 1));
    if count > MAX_REPLY_LOGPROBS {
        let reason = format!(
            "the reply could have {count}, above the limit of {MAX_REPLY_LOGPROBS}; ask for fewer tokens, choices or alternatives"
        );
        return Err(ApiError::invalid("logprobs", reason));
    }
    Ok(count * BYTES_EACH)
}
