//! The settings of a generation.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Grammar, tokenizer::Settings};
use crate::{Error, Result, error::check_eps, limits};

/// Settings of transformers and of GGUF files that linattn lacks, each with the value at which it does nothing.
const UNSUPPORTED: [(&str, f64); 18] = [
    ("num_beams", 1.0),
    ("typical_p", 1.0),
    ("top_h", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("penalty_alpha", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
    ("guidance_scale", 1.0),
    ("bad_words_ids", 0.0),
    ("sequence_bias", 0.0),
    ("begin_suppress_tokens", 0.0),
    ("forced_bos_token_id", -1.0),
    ("forced_eos_token_id", -1.0),
    ("exponential_decay_length_penalty", 0.0),
    ("mirostat", 0.0),
    ("xtc_probability", 0.0),
];

/// How text is generated. The biases and the penalties apply first, and then the temperature, top-k, top-p and min-p.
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
    pub(super) logit_bias: BTreeMap<u32, f32>,
    pub(super) grammar: Option<Grammar>,
    pub(super) thinking_budget: Option<usize>,
    /// The settings that the model recommends and that cannot be used, with the reasons. Setting one takes it out.
    unusable: BTreeMap<&'static str, String>,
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
            logit_bias: BTreeMap::new(),
            grammar: None,
            thinking_budget: None,
            unusable: BTreeMap::new(),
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
        Self { temperature, ..self.setting("temperature") }
    }

    /// Draws from only this many of the likeliest tokens.
    pub fn with_top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self.setting("top_k") }
    }

    /// Draws from only the fewest likeliest tokens that together have this probability.
    pub fn with_top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self.setting("top_p") }
    }

    /// Draws from only the tokens that have at least this share of the likeliest one's probability.
    pub fn with_min_p(self, min_p: f32) -> Self {
        Self { min_p, ..self.setting("min_p") }
    }

    /// Takes this from the logit of each token that has been generated.
    pub fn with_presence_penalty(self, presence_penalty: f32) -> Self {
        Self { presence_penalty, ..self.setting("presence_penalty") }
    }

    /// Takes this from a token's logit once for each time that it has been generated.
    pub fn with_frequency_penalty(self, frequency_penalty: f32) -> Self {
        Self { frequency_penalty, ..self.setting("frequency_penalty") }
    }

    /// For each token in the prompt or the text, divides a positive logit by this and multiplies a negative one.
    pub fn with_repetition_penalty(self, repetition_penalty: f32) -> Self {
        Self { repetition_penalty, ..self.setting("repetition_penalty") }
    }

    /// Makes the text repeatable, for one model and back end.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Stops after this many tokens, if the end token has not come.
    pub fn with_max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Adds a string at which the text ends. It is left out of the text. In a conversation, it does not end the
    /// model's thinking.
    pub fn with_stop(mut self, stop: impl Into<String>) -> Self {
        self.stop.push(stop.into());
        self
    }

    /// Reports each token's log-probability, with this many of the likeliest tokens in its place.
    pub fn with_logprobs(self, alternatives: usize) -> Self {
        Self { logprobs: Some(alternatives), ..self }
    }

    /// Adds `bias` to a token's logit at every step. −∞ rules the token out.
    pub fn with_logit_bias(mut self, id: u32, bias: f32) -> Self {
        self.logit_bias.insert(id, bias);
        self
    }

    /// Never draws a token that would break the grammar, so a text that ends by itself keeps to it. In a conversation,
    /// it binds the answer and not the thinking.
    pub fn with_grammar(self, grammar: Grammar) -> Self {
        Self { grammar: Some(grammar), ..self }
    }

    /// In a conversation, closes the model's thinking after this many tokens. With a budget, a model may also open its
    /// thinking itself before the answer that a grammar binds.
    pub fn with_thinking_budget(self, tokens: usize) -> Self {
        Self { thinking_budget: Some(tokens), ..self }
    }

    fn setting(mut self, name: &str) -> Self {
        self.unusable.remove(name);
        self
    }

    /// All the values, in a form that stays the same from release to release.
    pub(crate) fn settings(&self) -> String {
        let Self { temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty, .. } = *self;
        let numbers = [temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty];
        let usual = serde_json::json!([numbers, self.top_k, self.seed, self.max_tokens, self.stop, self.logprobs]);
        match (self.grammar.as_ref().map(Grammar::source), self.thinking_budget) {
            (None, None) if self.logit_bias.is_empty() => usual.to_string(),
            (grammar, budget) => serde_json::json!([usual, grammar, budget, self.logit_bias]).to_string(),
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if let Some((name, why)) = self.unusable.first_key_value() {
            let source = "the model's generation_config.json or GGUF file";
            return Err(Error::invalid(format!("{source} has a {name} that cannot be used: {why}")));
        }
        if let Some(bias) = self.logit_bias.values().find(|&&bias| bias.is_nan() || bias > 100.0) {
            return Err(Error::invalid(format!("a logit_bias must be at most 100, but is {bias}")));
        }
        if !self.stop.is_empty() && self.grammar.as_ref().is_some_and(Grammar::binds_text) {
            return Err(Error::invalid("a stop string could end the text before its JSON is whole"));
        }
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

    /// What a model's makers recommend. `number` looks up a setting by the name that transformers gives it, and gives
    /// NaN for what is no number. A bad value is an error only once it is used, since scoring does not need it.
    pub(super) fn recommended(number: impl Fn(&str) -> Option<f64>) -> Self {
        type Set = fn(Sampling, f32) -> Sampling;
        let settings: [(&str, Set); 7] = [
            ("temperature", Self::with_temperature),
            ("top_k", |sampling, count| match count {
                0.0 | -1.0 => sampling,
                _ => sampling.with_top_k(if count.fract() == 0.0 { count as usize } else { 0 }),
            }),
            ("top_p", Self::with_top_p),
            ("min_p", Self::with_min_p),
            ("presence_penalty", Self::with_presence_penalty),
            ("frequency_penalty", Self::with_frequency_penalty),
            ("repetition_penalty", Self::with_repetition_penalty),
        ];
        let mut sampling = Self::new().with_max_tokens(usize::MAX);
        for (name, set) in settings {
            let Some(value) = number(name) else { continue };
            match set(Self::new(), value as f32).check() {
                _ if value.is_nan() => drop(sampling.unusable.insert(name, "it is not a number".into())),
                Err(error) => drop(sampling.unusable.insert(name, format!("it is {value}, and {error}"))),
                Ok(()) => sampling = set(sampling, value as f32),
            }
        }
        let unsupported = UNSUPPORTED.iter().filter(|(name, idle)| number(name).is_some_and(|value| value != *idle));
        sampling.unusable.extend(unsupported.map(|(name, _)| (*name, "linattn has no such setting".into())));
        sampling
    }

    pub(super) fn from_generation_config(config: &Settings) -> Self {
        let given =
            |name: &str| Some(config.field(name)).filter(|value| !value.is_null() && **value != Value::Array(vec![]));
        let mut sampling = Self::recommended(|name| given(name).map(|value| value.as_f64().unwrap_or(f64::NAN)));
        for name in ["do_sample", "stop_strings", "suppress_tokens"] {
            let Some(value) = given(name) else { continue };
            for item in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
                match (name, item, item.as_u64().and_then(|id| u32::try_from(id).ok())) {
                    ("do_sample", Value::Bool(true), _) => {}
                    ("do_sample", Value::Bool(false), _) => sampling = sampling.with_temperature(0.0),
                    ("stop_strings", Value::String(stop), _) => sampling = sampling.with_stop(stop),
                    ("suppress_tokens", _, Some(id)) => sampling = sampling.with_logit_bias(id, f32::NEG_INFINITY),
                    _ => drop(sampling.unusable.insert(name, format!("{item} has the wrong type"))),
                }
            }
        }
        sampling
    }
}
