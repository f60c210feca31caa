//! The arguments that say how to draw tokens.

use clap::Args;

use crate::{
    jobs::SamplingOptions,
    text::{Draft, Sampling},
};

#[derive(Args)]
pub(super) struct SamplingArgs {
    /// Stop after this many tokens, if the end token has not come [default: 256 for generate]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Divide the logits by this; 0 always takes the likeliest token [default: 1, or the model's own in a conversation]
    #[arg(long, value_name = "T", value_parser = checked(Sampling::with_temperature))]
    temperature: Option<f32>,
    /// The same as --temperature 0
    #[arg(long, conflicts_with = "temperature")]
    greedy: bool,
    /// Draw from only this many of the likeliest tokens
    #[arg(long, value_name = "K", value_parser = checked(Sampling::with_top_k))]
    top_k: Option<usize>,
    /// Draw from only the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", value_parser = checked(Sampling::with_top_p))]
    top_p: Option<f32>,
    /// Draw from only the tokens that have this share of the likeliest one's probability
    #[arg(long, value_name = "P", value_parser = checked(Sampling::with_min_p))]
    min_p: Option<f32>,
    /// Take this from the logit of each token that has been generated
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = checked(Sampling::with_presence_penalty))]
    presence_penalty: Option<f32>,
    /// Take this from a token's logit once for each time that it has been generated
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = checked(Sampling::with_frequency_penalty))]
    frequency_penalty: Option<f32>,
    /// Above 1, make the tokens of the prompt and the text less likely
    #[arg(long, value_name = "X", value_parser = checked(Sampling::with_repetition_penalty))]
    repetition_penalty: Option<f32>,
    /// End the text before this string. May be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = checked::<String>(Sampling::with_stop))]
    stop: Vec<String>,
    /// Make the text repeatable [default: a fresh seed]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

#[derive(Args)]
pub(in crate::cli) struct DraftArgs {
    /// Guess up to N tokens ahead, and check them in one pass. It never changes a text; auto guesses while that pays
    #[arg(long, value_name = "off|auto|N", default_value = "auto")]
    pub draft: Draft,
}

/// Makes a value that the library would refuse a usage error.
pub(super) fn checked<T>(set: fn(Sampling, T) -> Sampling) -> impl Fn(&str) -> Result<T, String> + Clone
where
    T: Clone + std::str::FromStr<Err: ToString>,
{
    move |text| {
        let value = text.parse::<T>().map_err(|error| error.to_string())?;
        set(Sampling::new(), value.clone()).check().map(|()| value).map_err(|error| error.to_string())
    }
}

impl SamplingArgs {
    pub fn options(&self) -> SamplingOptions {
        SamplingOptions {
            max_tokens: self.max_tokens,
            temperature: self.temperature.or(self.greedy.then_some(0.0)),
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            repetition_penalty: self.repetition_penalty,
            stop: self.stop.clone(),
            seed: self.seed,
        }
    }

    /// `base`, with the settings that were given.
    pub fn over(&self, base: Sampling) -> Sampling {
        self.options().over(base)
    }
}
