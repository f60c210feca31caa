//! Timing on a noisy machine: contenders take turns, so that a slow spell hits all of them.

use std::time::{Duration, Instant};

use super::workload::Workload;
use crate::{Engine, Result};

const TURN: Duration = Duration::from_millis(50);

/// The fastest run of each of a contender's turns, in seconds, sorted.
#[derive(Default)]
pub(super) struct Times(Vec<f64>);

impl Times {
    /// Runs `workload` for a turn, and at least once.
    pub fn take_turn(&mut self, engine: &Engine, workload: &mut Workload<'_>) -> Result<()> {
        let in_pool = workload.in_pool;
        let mut turn = || -> Result<f64> {
            let (started, mut fastest) = (Instant::now(), Duration::MAX);
            while fastest == Duration::MAX || started.elapsed() < TURN {
                let run_started = Instant::now();
                (workload.run)(engine)?;
                fastest = fastest.min(run_started.elapsed());
            }
            Ok(fastest.as_secs_f64().max(1e-9))
        };
        self.0.push(if in_pool { engine.install(turn) } else { turn() }?);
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
