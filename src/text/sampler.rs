//! Draws a token from logits, without sorting the vocabulary.
//!
//! The logits are taken in blocks. A filter is a floor under the logits, and only blocks that reach above it are read.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    process,
};

use linattn_kernels::{Kernels, Random};

use super::Sampling;
use crate::{Error, Result};

const BLOCK: usize = 512;

/// A token this far below the likeliest, in nats, is never drawn. A whole vocabulary of them has a chance of 1e-12.
const NEGLIGIBLE: f32 = -40.0;

/// A token, and how likely the model found it and its likeliest alternatives. The settings of
/// [`Sampling`] do not change these.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token's id.
    pub id: u32,
    /// The natural log of its probability.
    pub logprob: f32,
    /// The same for the likeliest tokens, in falling order.
    pub top: Vec<(u32, f32)>,
}

#[cfg(any(test, feature = "api"))]
impl Logprobs {
    pub(crate) fn new(kernels: Kernels, logits: &[f32], id: u32, alternatives: usize) -> Self {
        Distribution::new(kernels, logits, alternatives).logprobs(id, logits[id as usize])
    }
}

/// What [`Logprobs`] need of the logits, taken before sampling spoils them.
pub(super) struct Distribution {
    log_sum_exp: f32,
    top: Vec<(u32, f32)>,
}

impl Distribution {
    pub fn new(kernels: Kernels, logits: &[f32], alternatives: usize) -> Self {
        let log_sum_exp = kernels.log_sum_exp(logits);
        let mut top = likeliest(logits, &maxima(kernels, logits), alternatives);
        top.sort_unstable_by(likelier_first(logits));
        Self { log_sum_exp, top: top.into_iter().map(|id| (id as u32, logits[id] - log_sum_exp)).collect() }
    }

    pub fn logprobs(self, id: u32, logit: f32) -> Logprobs {
        Logprobs { id, logprob: logit - self.log_sum_exp, top: self.top }
    }
}

/// The largest logit of each block.
fn maxima(kernels: Kernels, logits: &[f32]) -> Vec<f32> {
    logits.chunks(BLOCK).map(|block| kernels.largest(block)).collect()
}

/// Of equal logits, the lowest id counts as likeliest.
fn likelier_first(logits: &[f32]) -> impl Fn(&usize, &usize) -> std::cmp::Ordering {
    |&a, &b| logits[b].total_cmp(&logits[a]).then(a.cmp(&b))
}

/// The `count` likeliest tokens, of which the least likely is last.
fn likeliest(logits: &[f32], maxima: &[f32], count: usize) -> Vec<usize> {
    let Some(last) = count.min(logits.len()).checked_sub(1) else { return Vec::new() };
    let floor = match last < maxima.len() {
        true => *maxima.to_vec().select_nth_unstable_by(last, |a, b| b.total_cmp(a)).1,
        false => f32::NEG_INFINITY,
    };
    let blocks = (0..maxima.len()).filter(|&block| maxima[block] >= floor);
    let ids = blocks.flat_map(|block| block * BLOCK..logits.len().min((block + 1) * BLOCK));
    let mut ids: Vec<_> = ids.filter(|&id| logits[id] >= floor).collect();
    ids.select_nth_unstable_by(last, likelier_first(logits));
    ids.truncate(last + 1);
    ids
}

/// The weights `exp(scale · (logit − top))` of the tokens whose logits are above a floor.
struct Weights<'a> {
    kernels: Kernels,
    logits: &'a [f32],
    maxima: &'a [f32],
    top: f32,
    scale: f32,
}

impl Weights<'_> {
    fn log_weight(&self, logit: f32, floor: f32) -> f32 {
        if logit > floor { (logit - self.top) * self.scale } else { f32::MIN }
    }

    /// The running total of the weights, block by block.
    fn totals(&self, floor: f32) -> Vec<f64> {
        let mut total = 0.0;
        let add = |(block, &largest): (&[f32], _)| {
            if self.log_weight(largest, floor) > NEGLIGIBLE {
                total += f64::from(self.kernels.sum_exp_above(block, floor, self.top, self.scale));
            }
            total
        };
        self.logits.chunks(BLOCK).zip(self.maxima).map(add).collect()
    }

    fn draw(&self, floor: f32, totals: &[f64], random: &mut Random) -> usize {
        let mut pick = |totals: &[f64]| {
            const STEPS: usize = 1 << 31;
            let point = random.between(0, STEPS - 1) as f64 / STEPS as f64 * totals[totals.len() - 1];
            totals.partition_point(|&total| total <= point)
        };
        let (first, mut total) = (pick(totals) * BLOCK, 0.0);
        let add = |&logit: &f32| {
            total += f64::from(self.log_weight(logit, floor).exp());
            total
        };
        first + pick(&self.logits[first..].iter().take(BLOCK).map(add).collect::<Vec<_>>())
    }
}

/// The sampling of one generation.
pub(super) struct Sampler {
    pub settings: Sampling,
    random: Random,
    /// For the penalties: how often each token has been generated. Those of the prompt are there with 0.
    counts: HashMap<u32, u32>,
}

impl Sampler {
    pub fn new(settings: Sampling, prompt: &[u32]) -> Self {
        // A forked child has its parent's `RandomState`.
        let random = Random::new(settings.seed.unwrap_or_else(|| RandomState::new().hash_one(process::id())));
        let counts = prompt.iter().filter(|_| settings.repetition_penalty != 1.0).map(|&id| (id, 0)).collect();
        Self { settings, random, counts }
    }

    /// A token and its logit as it was given. `logits` are finite, or −∞ for tokens that are ruled out. They are spoilt.
    pub fn draw(&mut self, kernels: Kernels, logits: &mut [f32]) -> Result<(u32, f32)> {
        let Sampling { presence_penalty, frequency_penalty, repetition_penalty, .. } = self.settings;
        let changed = self.counts.keys().chain(self.settings.logit_bias.keys());
        let unpenalized: Vec<_> = changed.map(|&id| (id, logits[id as usize])).collect();
        self.settings.logit_bias.iter().for_each(|(&id, bias)| logits[id as usize] += bias);
        for (&id, &count) in &self.counts {
            let logit = &mut logits[id as usize];
            *logit =
                if *logit > 0.0 { (*logit / repetition_penalty).min(f32::MAX) } else { *logit * repetition_penalty };
            *logit -= presence_penalty * count.min(1) as f32 + frequency_penalty * count as f32;
        }
        let id = self.draw_filtered(kernels, logits)? as u32;
        if [presence_penalty, frequency_penalty, repetition_penalty] != [0.0, 0.0, 1.0] {
            *self.counts.entry(id).or_default() += 1;
        }
        Ok(unpenalized.into_iter().find(|&(own, _)| own == id).unwrap_or((id, logits[id as usize])))
    }

    fn draw_filtered(&mut self, kernels: Kernels, logits: &mut [f32]) -> Result<usize> {
        let (Sampling { temperature, top_k, top_p, min_p, .. }, mut maxima) = (&self.settings, maxima(kernels, logits));
        let best = likeliest(logits, &maxima, 1)[0];
        let top = logits[best];
        if top == f32::NEG_INFINITY {
            return Err(Error::invalid("every token is ruled out"));
        }
        if *temperature == 0.0 {
            return Ok(best);
        }
        if *top_k < logits.len() {
            let kept: Vec<_> = likeliest(logits, &maxima, *top_k).into_iter().map(|id| (id, logits[id])).collect();
            logits.fill(f32::NEG_INFINITY);
            maxima.fill(f32::NEG_INFINITY);
            for (id, logit) in kept {
                (logits[id], maxima[id / BLOCK]) = (logit, maxima[id / BLOCK].max(logit));
            }
        }

        let weights = Weights { kernels, logits, maxima: &maxima, top, scale: temperature.recip().min(f32::MAX) };
        let mut floor = (top + temperature * min_p.ln()).next_down();
        let mut totals = weights.totals(floor);
        if *top_p == 1.0 {
            return Ok(weights.draw(floor, &totals, &mut self.random));
        }
        let last = totals.len() - 1;
        let whole = if *min_p > 0.0 { weights.totals(f32::NEG_INFINITY)[last] } else { totals[last] };
        // A token is kept if those above it have less than top-p. If it is not, the next draw is among those.
        loop {
            let id = weights.draw(floor, &totals, &mut self.random);
            floor = logits[id];
            totals = weights.totals(floor);
            if totals[last] < f64::from(*top_p) * whole {
                return Ok(id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four tokens of a vocabulary of three blocks.
    const IDS: [usize; 4] = [3, 511, 512, 1099];

    fn logits() -> Vec<f32> {
        let mut logits = vec![-90.0; 1100];
        IDS.into_iter().zip([0.2f32, 0.4, 0.1, 0.3]).for_each(|(id, share)| logits[id] = share.ln());
        logits
    }

    #[track_caller]
    fn assert_shares(sampling: Sampling, weights: [f32; 4]) {
        const DRAWS: usize = 2000;
        let (mut sampler, logits) = (Sampler::new(sampling.with_seed(1), &[]), logits());
        let drawn: Vec<_> = (0..DRAWS).map(|_| sampler.draw(Kernels::best(), &mut logits.clone()).unwrap().0).collect();
        let counts = IDS.map(|id| drawn.iter().filter(|&&drawn| drawn as usize == id).count());
        assert_eq!(counts.iter().sum::<usize>(), DRAWS);
        for (count, weight) in counts.into_iter().zip(weights) {
            let error = count as f32 / DRAWS as f32 - weight / weights.iter().sum::<f32>();
            assert!(error.abs() < 0.035 && (count == 0) == (weight == 0.0), "{counts:?}");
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
        assert_shares(new().with_min_p(0.4).with_top_p(0.75), [2.0, 4.0, 0.0, 3.0]);
        assert_shares(new().with_min_p(1.0), [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn penalties_move_the_choice() {
        let greedy = |sampling: Sampling, prompt: &[u32]| {
            let mut sampler = Sampler::new(sampling.with_temperature(0.0), prompt);
            let drawn = [(); 4].map(|()| sampler.draw(Kernels::best(), &mut logits()).unwrap());
            assert!(drawn.iter().all(|&(id, logit)| logit == logits()[id as usize]));
            drawn.map(|(id, _)| id)
        };
        assert_eq!(greedy(Sampling::new().with_presence_penalty(0.5), &[511]), [511, 1099, 511, 511]);
        assert_eq!(greedy(Sampling::new().with_frequency_penalty(0.5), &[511]), [511, 1099, 511, 3]);
        assert_eq!(greedy(Sampling::new().with_repetition_penalty(2.0), &[511]), [1099, 3, 511, 511]);
    }

    #[test]
    fn logprobs_are_those_of_the_softmax() {
        let Logprobs { logprob, top, .. } = Logprobs::new(Kernels::best(), &logits(), 512, 5);
        assert!((logprob - 0.1f32.ln()).abs() < 1e-6 && (top[0].1 - 0.4f32.ln()).abs() < 1e-6);
        assert!(top.iter().map(|&(id, _)| id).eq([511, 1099, 3, 512, 0]));
    }
}
