//! The settings of a generation.

use super::tokenizer::Settings;
use crate::{Error, Result, error::check_eps, limits};

/// How text is generated. The penalties apply first, and then the temperature, top-k, top-p and min-p.
///
/// The values are checked when they are used.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    pub(super) temperature: f32,
    pub(super) top_k: usize,
    pub(super) top_p: f32,
    pub(super) min_p: f32,
    pub(super) presence_penalty: f32,
    pub(super) frequency_penalty: f32,
    pub(super) repetition_penalty: f32,
    pub(super) seed: Option<u64>,
    pub(super) max_tokens: usize,
    pub(super) stop: Vec<String>,
    pub(super) logprobs: Option<usize>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: usize::MAX,
            top_p: 1.0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            seed: None,
            max_tokens: 256,
            stop: Vec::new(),
            logprobs: None,
        }
    }
}

impl Sampling {
    /// Up to 256 tokens from the model's own distribution, with a fresh seed.
    pub fn new() -> Self {
        Self::default()
    }

    /// Divides the logits. With 0, the likeliest token is always taken.
    pub fn with_temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Draws from only this many of the likeliest tokens.
    pub fn with_top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Draws from only the fewest likeliest tokens that together have this probability.
    pub fn with_top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self }
    }

    /// Draws from only the tokens that have at least this share of the likeliest one's probability.
    pub fn with_min_p(self, min_p: f32) -> Self {
        Self { min_p, ..self }
    }

    /// Takes this from the logit of each token that has been generated.
    pub fn with_presence_penalty(self, presence_penalty: f32) -> Self {
        Self { presence_penalty, ..self }
    }

    /// Takes this from a token's logit once for each time that it has been generated.
    pub fn with_frequency_penalty(self, frequency_penalty: f32) -> Self {
        Self { frequency_penalty, ..self }
    }

    /// For each token in the prompt or the text, divides a positive logit by this and multiplies a negative one.
    pub fn with_repetition_penalty(self, repetition_penalty: f32) -> Self {
        Self { repetition_penalty, ..self }
    }

    /// Makes the text repeatable, for one model and back end.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Stops after this many tokens, if the end token has not come.
    pub fn with_max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Adds a string at which the text ends. It is left out of the text.
    pub fn with_stop(mut self, stop: impl Into<String>) -> Self {
        self.stop.push(stop.into());
        self
    }

    /// Reports each token's log-probability, with this many of the likeliest tokens in its place.
    pub fn with_logprobs(self, alternatives: usize) -> Self {
        Self { logprobs: Some(alternatives), ..self }
    }

    /// All the values, in a form that stays the same from release to release.
    #[cfg(feature = "cli")]
    pub(crate) fn settings(&self) -> String {
        let Self { temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty, .. } = *self;
        let numbers = [temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty];
        serde_json::json!([numbers, self.top_k, self.seed, self.max_tokens, self.stop, self.logprobs]).to_string()
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_eps("the temperature", self.temperature)?;
        limits::positive("top-k", self.top_k, usize::MAX)?;
        let Self { top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty, .. } = *self;
        for (name, value, is_valid, rule) in [
            ("top-p", top_p, top_p > 0.0 && top_p <= 1.0, "above 0 and at most 1"),
            ("min-p", min_p, (0.0..=1.0).contains(&min_p), "from 0 to 1"),
            ("the presence penalty", presence_penalty, presence_penalty.abs() <= 100.0, "from -100 to 100"),
            ("the frequency penalty", frequency_penalty, frequency_penalty.abs() <= 100.0, "from -100 to 100"),
            (
                "the repetition penalty",
                repetition_penalty,
                (0.01..=100.0).contains(&repetition_penalty),
                "from 0.01 to 100",
            ),
        ] {
            if !is_valid {
                return Err(Error::invalid(format!("{name} must be {rule}, but is {value}")));
            }
        }
        limits::at_most(
            "the number of alternatives",
            self.logprobs.unwrap_or(0) as u64,
            limits::MAX_ALTERNATIVES as u64,
        )?;
        limits::at_most("the number of stop strings", self.stop.len() as u64, limits::MAX_STOPS as u64)?;
        self.stop
            .iter()
            .try_for_each(|stop| limits::positive("a stop string's size in bytes", stop.len(), limits::MAX_STOP_BYTES))
    }

    /// What a model's makers recommend. `number` looks up a setting by the name that transformers gives it. A value
    /// that makes no sense is passed over, since it must not keep the model from loading.
    pub(super) fn recommended(number: impl Fn(&str) -> Option<f64>) -> Self {
        type Set = fn(Sampling, f32) -> Sampling;
        let settings: [(&str, Set); 6] = [
            ("temperature", Self::with_temperature),
            ("top_k", |sampling, count| sampling.with_top_k(count as usize)),
            ("top_p", Self::with_top_p),
            ("min_p", Self::with_min_p),
            ("presence_penalty", Self::with_presence_penalty),
            ("repetition_penalty", Self::with_repetition_penalty),
        ];
        settings.into_iter().fold(Self::new().with_max_tokens(usize::MAX), |sampling, (name, set)| {
            let changed = number(name).map(|value| set(sampling.clone(), value as f32));
            changed.filter(|changed| changed.check().is_ok()).unwrap_or(sampling)
        })
    }

    pub(super) fn from_generation_config(config: &Settings) -> Self {
        let sampling = Self::recommended(|name| config.field(name).as_f64());
        if config.field("do_sample") == false { sampling.with_temperature(0.0) } else { sampling }
    }
}
