//! The frequencies of rotary position embeddings, with the ways of stretching them over longer texts.

use std::f64::consts::TAU;

use serde::{Deserialize, de::IgnoredAny};

use super::Fields;
use crate::{Error, Result, nn::Rope, weights::Weights};

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Scaling {
    /// `mrope` gives images three positions. For text they are equal, and it is the plain kind.
    #[default]
    #[serde(alias = "mrope")]
    Default,
    Linear,
    Yarn,
    Llama3,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Parameters {
    rope_type: Option<Scaling>,
    /// The older name of `rope_type`.
    r#type: Option<Scaling>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    #[serde(rename = "mrope_section")]
    _mrope_section: Option<IgnoredAny>,
    #[serde(rename = "mrope_interleaved")]
    _mrope_interleaved: Option<IgnoredAny>,
}

/// Unscaled, on the first `width` columns of a head. The arithmetic is `f32`, as it was in training.
pub(super) fn plain(theta: f64, width: usize) -> Result<Rope> {
    if width == 0 || !width.is_multiple_of(2) {
        return Err(Error::invalid(format!(
            "rotary embeddings need a positive, even width, but the config gives {width}"
        )));
    }
    if !(theta as f32).is_finite() || theta <= 1.0 {
        return Err(Error::invalid(format!("rope_theta must be finite and above 1, but is {theta}")));
    }
    let frequency = |pair: usize| (theta as f32).powf((2 * pair) as f32 / width as f32).recip();
    Ok(Rope { frequencies: (0..width / 2).map(frequency).collect(), magnitude: 1.0 })
}

/// What a config from transformers says of positions.
pub(super) struct Positions {
    pub rope: Rope,
    pub context_length: u64,
    /// What latent attention multiplies its scores by, since only a part of its heads turns.
    pub latent_score_factor: f32,
}

/// `share` is the default of `partial_rotary_factor`, for an architecture that heeds it.
pub(super) fn read(fields: &mut Fields, head_dim: usize, share: Option<f64>, context_length: u64) -> Result<Positions> {
    let mut context_length = fields.context_length(context_length)?;
    // Before its version 5, transformers had `rope_scaling`, and the next two fields beside it.
    if fields.peek("rope_scaling").is_some_and(|old| old.as_object().is_some_and(|old| old.is_empty())) {
        fields.ignore(&["rope_scaling"]);
    }
    let (old, new) = (fields.take::<Option<Parameters>>("rope_scaling")?, fields.take("rope_parameters")?);
    let parameters: Parameters = old.flatten().or(new.flatten()).unwrap_or_default();
    let theta = parameters.rope_theta.or(fields.take("rope_theta")?.flatten()).unwrap_or(10_000.0);
    let partial = parameters.partial_rotary_factor.or(fields.take("partial_rotary_factor")?.flatten());
    let partial = partial.or(share).unwrap_or(1.0);
    if !(0.0..=1.0).contains(&partial) || (share.is_none() && partial != 1.0) {
        return Err(Error::invalid(format!("partial_rotary_factor {partial} is not supported for this model_type")));
    }
    let mut rope = plain(theta, (head_dim as f64 * partial).floor() as usize)?;

    let scaling = parameters.rope_type.or(parameters.r#type).unwrap_or_default();
    let trained = parameters.original_max_position_embeddings.unwrap_or(context_length as f64);
    let factor = match scaling {
        Scaling::Default => 1.0,
        Scaling::Yarn => parameters.factor.unwrap_or(context_length as f64 / trained),
        Scaling::Linear | Scaling::Llama3 => required("factor", parameters.factor)?,
    };
    // For each pair, how much of the way it goes from its own frequency to that divided by the factor.
    let stretched: Vec<f64> = match scaling {
        Scaling::Default | Scaling::Linear => vec![1.0; rope.frequencies.len()],
        Scaling::Llama3 => parameters.llama3(&rope, trained)?,
        Scaling::Yarn => {
            rope.magnitude = parameters.yarn_magnitude(factor) as f32;
            context_length = context_length.max((trained * factor) as u64);
            parameters.yarn(rope.frequencies.len(), theta, trained)
        }
    };
    for (frequency, stretched) in rope.frequencies.iter_mut().zip(stretched) {
        *frequency = (f64::from(*frequency) * (1.0 - stretched + stretched / factor)) as f32;
    }
    if !rope.frequencies.iter().chain([&rope.magnitude]).all(|&value| value.is_finite() && value > 0.0) {
        return Err(Error::invalid("rope_parameters give frequencies or a magnitude that are not positive and finite"));
    }

    // The settings, and not the frequencies, whose last bits depend on the system's `powf`.
    let Parameters { attention_factor, mscale, mscale_all_dim, beta_fast, beta_slow, truncate, .. } = parameters;
    let always = [f64::from(scaling as u8), theta, rope.frequencies.len() as f64, factor].map(Some);
    let bands = [parameters.low_freq_factor, parameters.high_freq_factor, truncate.map(f64::from)];
    let trained = matches!(scaling, Scaling::Yarn | Scaling::Llama3).then_some(trained);
    let settings =
        [&always[..], &bands, &[trained, attention_factor, mscale, mscale_all_dim, beta_fast, beta_slow]].concat();
    fields.remember("rope", settings.into_iter().flat_map(|value| value.unwrap_or(-1.0).to_le_bytes()));
    let latent_score_factor = yarn_growth(factor, mscale_all_dim.unwrap_or(0.0)).powi(2) as f32;
    Ok(Positions { rope, context_length, latent_score_factor })
}

/// A GGUF file may have a divisor for each frequency: Llama 3's scaling, or a huge one for a pair that does not turn.
pub(super) fn apply_stored_divisors(rope: &mut Rope, weights: &mut Weights<'_>) -> Result<()> {
    if weights.has("rope_freqs") {
        let divisors = weights.gain("rope_freqs", rope.frequencies.len())?;
        if divisors.iter().any(|&divisor| divisor < f32::MIN_POSITIVE) {
            return Err(Error::format("tensor \"rope_freqs.weight\" must be positive"));
        }
        rope.frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
    }
    Ok(())
}

fn yarn_growth(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

fn required(name: &str, value: Option<f64>) -> Result<f64> {
    value.ok_or_else(|| Error::format(format!("rope_parameters lack {name}, which their rope_type needs")))
}

impl Parameters {
    /// Pairs that turn few times in the trained context are stretched, and those that turn often are not.
    fn llama3(&self, rope: &Rope, trained: f64) -> Result<Vec<f64>> {
        let few = required("low_freq_factor", self.low_freq_factor)?;
        let many = required("high_freq_factor", self.high_freq_factor)?;
        let turns = rope.frequencies.iter().map(|&frequency| trained * f64::from(frequency) / TAU);
        Ok(turns.map(|turns| 1.0 - ((turns - few) / (many - few)).clamp(0.0, 1.0)).collect())
    }

    /// The same idea, but the ramp is straight in the pair's number (Peng and others, 2023).
    fn yarn(&self, pairs: usize, theta: f64, trained: f64) -> Vec<f64> {
        let pair_with = |turns: Option<f64>, default| {
            pairs as f64 * (trained / (TAU * turns.filter(|&turns| turns != 0.0).unwrap_or(default))).ln() / theta.ln()
        };
        let (mut first, mut last) = (pair_with(self.beta_fast, 32.0), pair_with(self.beta_slow, 1.0));
        if self.truncate.unwrap_or(true) {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min((2 * pairs - 1) as f64));
        let span = if first == last { 0.001 } else { last - first };
        (0..pairs).map(|pair| ((pair as f64 - first) / span).clamp(0.0, 1.0)).collect()
    }

    fn yarn_magnitude(&self, factor: f64) -> f64 {
        let growth = |weight| yarn_growth(factor, weight);
        let weights = self.mscale.zip(self.mscale_all_dim).filter(|&(own, all)| own != 0.0 && all != 0.0);
        self.attention_factor.unwrap_or_else(|| weights.map_or(growth(1.0), |(own, all)| growth(own) / growth(all)))
    }
}
