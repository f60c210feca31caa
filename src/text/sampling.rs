//! Draws a token from logits.

use std::{
    hash::{BuildHasher, RandomState},
    process,
};

use linattn_kernels::Random;

use crate::{Error, Result, error::check_eps, limits};

/// How text is generated. The temperature applies first, then top-k, and then top-p.
///
/// The values are checked when they are used.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    seed: Option<u64>,
    pub(super) max_tokens: usize,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 1.0, top_k: usize::MAX, top_p: 1.0, seed: None, max_tokens: 256 }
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

    /// Makes the text repeatable, for one model and back end.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Stops after this many tokens, if the end token has not come.
    pub fn with_max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_eps("the temperature", self.temperature)?;
        limits::positive("top-k", self.top_k, usize::MAX)?;
        if self.top_p > 0.0 && self.top_p <= 1.0 {
            return Ok(());
        }
        Err(Error::invalid(format!("top-p must be above 0 and at most 1, but is {}", self.top_p)))
    }

    pub(super) fn random(&self) -> Random {
        // A forked child has its parent's `RandomState`.
        Random::new(self.seed.unwrap_or_else(|| RandomState::new().hash_one(process::id())))
    }

    /// `logits` are finite, and there is at least one. Of equal ones, the lowest id counts as likeliest.
    pub(super) fn draw(&self, logits: &[f32], random: &mut Random) -> u32 {
        let likeliest_first = |&a: &usize, &b: &usize| logits[b].total_cmp(&logits[a]).then(a.cmp(&b));
        let best = (0..logits.len()).min_by(likeliest_first).unwrap_or_default();
        if self.temperature == 0.0 {
            return best as u32;
        }
        let mut ids: Vec<_> = (0..logits.len()).collect();
        if self.top_k < ids.len() {
            ids.select_nth_unstable_by(self.top_k, likeliest_first);
            ids.truncate(self.top_k);
        }
        if ids.len() < logits.len() || self.top_p < 1.0 {
            ids.sort_unstable_by(likeliest_first);
        }
        let running_total = |total: &mut f64, &id: &usize| {
            *total += f64::from(((logits[id] - logits[best]) / self.temperature).exp());
            Some(*total)
        };
        let totals: Vec<_> = ids.iter().scan(0.0, running_total).collect();
        let last = totals.partition_point(|&total| total < f64::from(self.top_p) * totals[ids.len() - 1]);
        const STEPS: usize = 1 << 31;
        let point = random.between(0, STEPS - 1) as f64 / STEPS as f64 * totals[last];
        ids[totals.partition_point(|&total| total <= point)] as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_shares(sampling: Sampling, weights: [f32; 4]) {
        const DRAWS: usize = 20_000;
        let (logits, mut random, mut counts) = ([0.2f32, 0.4, 0.1, 0.3].map(f32::ln), Random::new(1), [0; 4]);
        (0..DRAWS).for_each(|_| counts[sampling.draw(&logits, &mut random) as usize] += 1);
        for (count, weight) in counts.into_iter().zip(weights) {
            let error = count as f32 / DRAWS as f32 - weight / weights.iter().sum::<f32>();
            assert!(error.abs() < 0.012 && (count == 0) == (weight == 0.0), "{counts:?}");
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let new = Sampling::new;
        assert_shares(new(), [2.0, 4.0, 1.0, 3.0]);
        assert_shares(new().with_temperature(0.5), [4.0, 16.0, 1.0, 9.0]);
        assert_shares(new().with_temperature(0.0), [0.0, 1.0, 0.0, 0.0]);
        assert_shares(new().with_temperature(1e-42), [0.0, 1.0, 0.0, 0.0]);
        assert_shares(new().with_top_k(3), [2.0, 4.0, 0.0, 3.0]);
        assert_shares(new().with_top_p(0.75), [2.0, 4.0, 0.0, 3.0]);
        assert_shares(new().with_top_k(3).with_top_p(0.75), [0.0, 4.0, 0.0, 3.0]);
    }
}
