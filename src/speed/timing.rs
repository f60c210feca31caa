//! Timing on a noisy machine: contenders take turns, so that a slow spell hits all of them.

use std::{
    fmt,
    time::{Duration, Instant},
};

use super::workload::Workload;
use crate::{Engine, Result};

const TURN: Duration = Duration::from_millis(50);

/// The fewest and the most pairs of turns in a comparison, and the time after which it stops short of the most.
const PAIRS: [usize; 2] = [8, 40];
const COMPARISON_TIME: Duration = Duration::from_secs(15);

/// Runs `workload` for a turn, and at least once. Returns the seconds of its fastest run.
fn turn(engine: &Engine, workload: &mut Workload<'_>) -> Result<f64> {
    let (started, mut fastest) = (Instant::now(), Duration::MAX);
    while fastest == Duration::MAX || started.elapsed() < TURN {
        let run_started = Instant::now();
        (workload.run)(engine)?;
        fastest = fastest.min(run_started.elapsed());
    }
    Ok(fastest.as_secs_f64().max(1e-9))
}

/// The fastest run of each of a contender's turns, in seconds, sorted.
#[derive(Default)]
pub(crate) struct Times(Vec<f64>);

impl Times {
    pub fn take_turn(&mut self, engine: &Engine, workload: &mut Workload<'_>) -> Result<()> {
        self.0.push(turn(engine, workload)?);
        self.0.sort_by(f64::total_cmp);
        Ok(())
    }

    /// Infinite before the first turn.
    pub fn best(&self) -> f64 {
        self.0.first().copied().unwrap_or(f64::INFINITY)
    }

    /// Infinite before the first turn.
    pub fn median(&self) -> f64 {
        self.0.get(self.0.len() / 2).copied().unwrap_or(f64::INFINITY)
    }
}

/// How many times as fast one engine is as another, with a 95% confidence interval.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub(crate) struct Gain {
    median: f64,
    low: f64,
    high: f64,
}

impl Gain {
    /// Times both afresh, in pairs of turns whose order alternates.
    pub fn measure(workload: &mut Workload<'_>, [before, after]: [&Engine; 2]) -> Result<Self> {
        let (started, mut ratios) = (Instant::now(), Vec::new());
        while ratios.len() < PAIRS[usize::from(started.elapsed() < COMPARISON_TIME)] {
            let (first, mut seconds) = (ratios.len() % 2, [0.0; 2]);
            for who in [first, 1 - first] {
                seconds[who] = turn([before, after][who], workload)?;
            }
            ratios.push(seconds[0] / seconds[1]);
        }
        Ok(Self::of(ratios))
    }

    /// The interval is the sign test's, which assumes nothing about the shape of the noise.
    fn of(mut ratios: Vec<f64>) -> Self {
        ratios.sort_by(f64::total_cmp);
        let count = ratios.len();
        // The chance that exactly, and at most, `dropped` of the ratios lie below the true median.
        let (mut dropped, mut exactly) = (0, 0.5f64.powi(count as i32));
        let mut at_most = exactly;
        loop {
            exactly *= (count - dropped) as f64 / (dropped + 1) as f64;
            if at_most + exactly > 0.025 {
                break;
            }
            (dropped, at_most) = (dropped + 1, at_most + exactly);
        }
        let median = (ratios[(count - 1) / 2] * ratios[count / 2]).sqrt();
        Self { median, low: ratios[dropped], high: ratios[count - 1 - dropped] }
    }

    /// Whether it is more than noise, and at least 1%.
    pub fn is_real(self) -> bool {
        self.low > 1.0 && self.median >= 1.01
    }
}

impl fmt::Display for Gain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, low, high] = [self.median, self.low, self.high].map(|ratio| (ratio - 1.0) * 100.0);
        write!(f, "{median:+.1}%, with 95% confidence between {low:+.1}% and {high:+.1}%")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_has_the_sign_test_s_ranks() {
        for (count, low) in [(8, 1), (9, 2), (20, 6), (40, 14)] {
            let gain = Gain::of((1..=count).rev().map(f64::from).collect());
            assert_eq!([gain.low, gain.high], [low, count + 1 - low].map(f64::from));
        }
    }

    #[test]
    fn noise_is_no_gain() {
        assert!(!Gain::of([0.9, 1.5, 1.1, 0.97].repeat(5)).is_real());
        assert!(!Gain::of(vec![1.002; 20]).is_real());
        assert!(Gain::of([[1.05; 17].as_slice(), &[0.6; 3]].concat()).is_real());
    }
}
